//! Which of the user's filters each file goes through on its way into a commit.
//!
//! The user's own attributes come first. A file that has no filter there may have one by the
//! branch's attributes, as when the agent moved a directory with its `.gitattributes`.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;

use super::work::Work;
use crate::wire::files::FileKind;
use crate::workspace::git::{git, line, output};
use crate::workspace::path::RelPath;
use crate::workspace::settings::{Attribute, Settings, attributes};

/// The attributes with which git stores something other than the file, line endings aside.
const CONVERTING: [&str; 3] = ["filter", "ident", "working-tree-encoding"];

pub struct Filters<'a> {
    root: &'a Path,
    scratch: &'a Path,
    pub settings: Settings,
    converted: HashSet<Vec<u8>>,
    /// For each file that goes through a program.
    names: HashMap<Vec<u8>, String>,
}

impl<'a> Filters<'a> {
    /// For a branch that goes on the commit `onto`.
    pub fn of(work: &'a Work<'a>, onto: Option<&str>) -> io::Result<Self> {
        let root = work.repository.dir.as_path();
        let mut filters = Self {
            root,
            scratch: work.scratch,
            settings: Settings::of(root)?,
            converted: HashSet::new(),
            names: HashMap::new(),
        };
        let paths = work.paths.iter().map(RelPath::as_bytes);
        let mut found = attributes(
            git(root).arg("check-attr").args(CONVERTING),
            paths,
            work.scratch,
        )?;
        if filters.settings.has_filters() {
            found.extend(filters_on_branch(work, onto)?);
        }
        for Attribute { path, name, value } in found {
            if name != "filter" {
                filters.converted.insert(path);
            } else if filters.settings.cleans(&value) {
                filters.converted.insert(path.clone());
                filters.names.entry(path).or_insert(value);
            }
        }
        Ok(filters)
    }

    pub fn converts(&self, path: &RelPath) -> bool {
        self.converted.contains(path.as_bytes())
    }

    pub fn has_filter(&self, path: &RelPath) -> bool {
        self.names.contains_key(path.as_bytes())
    }

    /// Whether what git stores for it isn't the file at all, but a ciphertext or a pointer.
    pub fn hides(&self, path: &RelPath) -> bool {
        self.names
            .get(path.as_bytes())
            .is_some_and(|name| self.settings.smudges(name))
    }

    /// Returns the id of what `git add` would store. Without `is_kept`, that is only hashed.
    pub fn convert(
        &self,
        path: &RelPath,
        mut content: impl Read,
        is_kept: bool,
    ) -> io::Result<String> {
        let rule = tempfile::NamedTempFile::new_in(self.scratch)?;
        let mut command = git(self.root);
        if let Some(name) = self.names.get(path.as_bytes()) {
            // Otherwise git stores the bare file when the filter fails.
            command.env("AGENTNODE_TRUE", "true");
            command.arg(format!(
                "--config-env=filter.{name}.required=AGENTNODE_TRUE"
            ));
            if !self.is_named(&mut git(self.root), path, name)? {
                fs::write(&rule, format!("* filter={name}\n"))?;
                let mut check = git(self.root);
                for command in [&mut command, &mut check] {
                    command.env("AGENTNODE_RULE", rule.path());
                    command.arg("--config-env=core.attributesFile=AGENTNODE_RULE");
                }
                if !self.is_named(&mut check, path, name)? {
                    return Err(io::Error::other(format!(
                        "your attributes keep its filter `{name}` from running"
                    )));
                }
            }
        }
        command
            .args(["hash-object", "--stdin", "--path"])
            .arg(path.as_path());
        if is_kept {
            command.arg("-w");
        }
        let mut file = tempfile::tempfile_in(self.scratch)?;
        io::copy(&mut content, &mut file)?;
        file.rewind()?;
        line(command.stdin(file))
    }

    fn is_named(
        &self,
        git: &mut std::process::Command,
        path: &RelPath,
        filter: &str,
    ) -> io::Result<bool> {
        let found = attributes(
            git.args(["check-attr", "filter"]),
            [path.as_bytes()].into_iter(),
            self.scratch,
        )?;
        Ok(found.iter().any(|attribute| attribute.value == filter))
    }
}

/// By the attributes of `onto`, with those that the turn wrote on top. Git only reads them here.
fn filters_on_branch(work: &Work<'_>, onto: Option<&str>) -> io::Result<Vec<Attribute>> {
    let scratch = tempfile::tempdir_in(work.scratch)?;
    let top = scratch.path().join("top");
    let root = top.join(work.repository.prefix());
    fs::create_dir_all(&root)?;
    for change in work
        .review
        .chosen
        .iter()
        .filter(|change| change.path.name() == ".gitattributes")
    {
        if let Some(after) = change
            .after
            .as_ref()
            .filter(|after| after.kind != FileKind::Link)
        {
            let file = root.join(change.path.as_path());
            fs::create_dir_all(file.with_file_name(""))?;
            io::copy(
                &mut after.content.reader(&work.review.content),
                &mut File::create(file)?,
            )?;
        }
    }
    let in_scratch = || {
        let mut command = git(&root);
        command
            .env("GIT_DIR", &work.repository.git_dir)
            .env("GIT_WORK_TREE", &top);
        command.env("GIT_INDEX_FILE", scratch.path().join("index"));
        command.args([
            "-c",
            "core.splitIndex=false",
            "-c",
            "core.sparseCheckout=false",
            "-c",
            "core.bare=false",
        ]);
        command
    };
    if let Some(onto) = onto {
        output(in_scratch().args(["read-tree", onto]))?;
    }
    let paths = work.paths.iter().map(RelPath::as_bytes);
    attributes(
        in_scratch().args(["check-attr", "filter"]),
        paths,
        work.scratch,
    )
}
