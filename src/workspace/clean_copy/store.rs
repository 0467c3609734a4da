//! The directory that becomes the copy's `.git`, while it is being filled.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use crate::text;
use crate::workspace::git::{git, output_given};
use crate::workspace::repository::Repository;

/// A larger version that no branch of the copy has any more is left out.
const MAX_OLD_BLOB: u64 = 10 << 20;
/// Starts the text that takes its place.
pub const PLACEHOLDER: &str = "agentnode left this old version out of the copy";
const ALTERNATES: &str = "objects/info/alternates";

pub struct Store<'a> {
    pub dir: &'a Path,
}

/// An object, and the first path at which git met it.
pub struct Object {
    pub id: String,
    pub path: Vec<u8>,
}

pub struct LargeBlob {
    pub object: Object,
    pub size: u64,
}

impl<'a> Store<'a> {
    /// Until [`Self::pack`], it borrows the user's objects.
    pub fn create(dir: &'a Path, repository: &Repository, config: &str) -> io::Result<Self> {
        let store = Self { dir };
        for inner in ["objects/pack", "refs/heads", "refs/tags"] {
            fs::create_dir_all(dir.join(inner))?;
        }
        store.write("HEAD", "ref: refs/heads/main\n")?;
        store.write("config", config)?;
        store.write(
            ALTERNATES,
            repository.git_dir.join("objects").as_os_str().as_bytes(),
        )?;
        Ok(store)
    }

    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> io::Result<()> {
        let file = self.dir.join(name);
        fs::create_dir_all(file.parent().unwrap_or(self.dir))?;
        fs::write(file, content)
    }

    pub fn git(&self) -> Command {
        let mut git = git(self.dir);
        git.env("GIT_DIR", self.dir);
        for setting in [
            "core.splitIndex=false",
            "core.sparseCheckout=false",
            "core.bigFileThreshold=16m",
            "core.packedGitLimit=128m",
            "core.packedGitWindowSize=16m",
            "user.name=agentnode",
            "user.email=agentnode@localhost",
        ] {
            git.args(["-c", setting]);
        }
        git
    }

    /// Returns the line that git printed.
    pub fn given(&self, input: &[u8], arguments: &[&str]) -> io::Result<String> {
        let printed = output_given(self.git().args(arguments), input, self.dir)?;
        Ok(String::from_utf8_lossy(&printed).trim_end().to_owned())
    }

    /// These commits, tags and trees, with all that they hold. A partial clone may lack some.
    pub fn objects_of<'i>(
        &self,
        ids: impl IntoIterator<Item = &'i String>,
    ) -> io::Result<Vec<Object>> {
        let mut list = self.git();
        list.args([
            "rev-list",
            "--objects",
            "--no-walk",
            "--missing=allow-any",
            "--stdin",
        ]);
        let listing = output_given(&mut list, lines(ids).as_bytes(), self.dir)?;
        let mut objects = Vec::new();
        for row in listing
            .split(|byte| *byte == b'\n')
            .filter(|row| !row.is_empty())
        {
            let mut fields = row.splitn(2, |byte| *byte == b' ');
            objects.push(Object {
                id: String::from_utf8_lossy(fields.next().unwrap_or_default()).into(),
                path: fields.next().unwrap_or_default().into(),
            });
        }
        Ok(objects)
    }

    /// The sizes of those that exist.
    pub fn sizes_of<'i>(
        &self,
        ids: impl IntoIterator<Item = &'i String>,
    ) -> io::Result<BTreeMap<String, u64>> {
        let input = lines(ids);
        if input.is_empty() {
            return Ok(BTreeMap::new());
        }
        let check = [
            "cat-file",
            "--buffer",
            "--batch-check=%(objectname) %(objectsize)",
        ];
        let answers = self.given(input.as_bytes(), &check)?;
        let sizes = answers.lines().filter_map(|row| {
            let (id, size) = row.split_once(' ')?;
            Some((id.to_owned(), size.parse().ok()?))
        });
        Ok(sizes.collect())
    }

    /// Takes out of `objects` the large files that only old commits have.
    pub fn take_large_blobs<'i>(
        &self,
        objects: &mut Vec<Object>,
        in_index: &HashSet<&String>,
        tips: impl IntoIterator<Item = &'i String>,
    ) -> io::Result<Vec<LargeBlob>> {
        let others = objects
            .iter()
            .filter(|object| !object.path.is_empty() && !in_index.contains(&object.id));
        let mut large = self.sizes_of(others.map(|object| &object.id))?;
        large.retain(|_, size| *size > MAX_OLD_BLOB);
        if large.is_empty() {
            return Ok(Vec::new());
        }
        for current in self.objects_of(tips)? {
            large.remove(&current.id);
        }
        let taken = objects.extract_if(.., |object| large.contains_key(&object.id));
        Ok(taken
            .map(|object| LargeBlob {
                size: large[&object.id],
                object,
            })
            .collect())
    }

    /// Returns the id of a short text, which git shows in the blob's place.
    pub fn add_placeholder(&self, blob: &LargeBlob) -> io::Result<String> {
        let text = format!(
            "{PLACEHOLDER}, as it has {}; `--history all` brings it. Its id is {}.\n",
            text::size(blob.size),
            blob.object.id
        );
        self.given(text.as_bytes(), &["hash-object", "-w", "--stdin"])
    }

    /// Copies these objects in, and borrows no more. Returns the pack's name.
    pub fn pack<'i>(&self, ids: impl IntoIterator<Item = &'i String>) -> io::Result<String> {
        // No search for new deltas: the pack only crosses a local pipe.
        let pack = [
            "-c",
            "pack.packSizeLimit=0",
            "pack-objects",
            "--quiet",
            "--window=0",
            "--compression=1",
            "objects/pack/pack",
        ];
        let name = self.given(lines(ids).as_bytes(), &pack)?;
        fs::remove_file(self.dir.join(ALTERNATES))?;
        Ok(name)
    }
}

fn lines<'i>(ids: impl IntoIterator<Item = &'i String>) -> String {
    let mut lines = String::new();
    for id in ids {
        lines.push_str(id);
        lines.push('\n');
    }
    lines
}
