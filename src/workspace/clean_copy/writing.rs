//! Writes the `.git` of one copy: its objects, refs, index and settings.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::Path;

use super::CleanCopy;
use super::config::Config;
use super::history::{Chooser, RECENT};
use super::refs::BRANCHES;
use super::stand_in::StandIns;
use super::store::{LargeBlob, Object, Store};
use crate::policy::History;
use crate::text;
use crate::wire::message::WORKSPACE;
use crate::workspace::blob::algorithm_named;
use crate::workspace::contents::{Contents, StoredForms};
use crate::workspace::git::{git, line, output, path};
use crate::workspace::index::{self, Stat};
use crate::workspace::path::RelPath;
use crate::workspace::repository::Origin;
use crate::workspace::review::some_names;
use crate::workspace::tree_entry::{Difference, RAW_DIFF, parse_differences};

const OUTER_ATTRIBUTES: &str = "info/outer-attributes";
const SHORTEST_ID: usize = 7;

#[derive(Default)]
pub struct Written {
    pub origin: Origin,
    /// What the user has staged.
    pub staged: Vec<Difference>,
    pub stored_forms: Vec<StoredForms>,
    /// What the user should know that the copy lacks.
    pub notices: Vec<String>,
}

struct Writer<'a> {
    copy: &'a CleanCopy<'a>,
    store: Store<'a>,
    config: Config,
    /// The lines of `packed-refs`, by name.
    refs: BTreeMap<String, String>,
    written: Written,
}

impl CleanCopy<'_> {
    /// Fills the empty directory `dir`, for the files of `contents`.
    pub fn write(&self, dir: &Path, contents: &Contents) -> io::Result<Written> {
        let object_format = self.object_format()?;
        let config = Config::new(&object_format);
        let mut writer = Writer {
            copy: self,
            store: Store::create(dir, &self.repository, config.text())?,
            config,
            refs: BTreeMap::new(),
            written: Written::default(),
        };
        writer.written.origin.branch = self.refs.branch.as_ref().map(|name| short(name).into());
        if let Some(trouble) = &self.refs.trouble {
            writer.tell(format!(
                "the copy has no other branch and no tag, since {trouble}"
            ));
        }

        let roots = match &self.refs.head {
            Some(head) if self.has_stand_ins() => writer.add_stand_ins(head)?,
            Some(head) => writer.add_history(head)?,
            None => BTreeSet::new(),
        };
        writer.write_objects(&roots)?;
        writer.write_refs()?;
        self.write_index_as(&object_format, dir, contents)?;
        writer.write_settings()?;
        writer.note_staged()?;
        Ok(writer.written)
    }

    fn object_format(&self) -> io::Result<String> {
        line(git(&self.repository.dir).args(["rev-parse", "--show-object-format"]))
    }

    /// Replaces the index of a `dir` that `write` has filled.
    pub fn write_index(&self, dir: &Path, contents: &Contents) -> io::Result<()> {
        self.write_index_as(&self.object_format()?, dir, contents)
    }

    fn write_index_as(
        &self,
        object_format: &str,
        dir: &Path,
        contents: &Contents,
    ) -> io::Result<()> {
        let mut entries = self.checkout.index.clone();
        let mut changed = HashSet::new();
        if self.has_file_times() {
            changed = self.checkout.changed(&self.repository, self.session, dir)?;
        }
        for entry in &mut entries {
            entry.stat = Stat::default();
            // A file that the user's git calls unchanged is then unchanged for the copy's git too.
            if self.has_file_times()
                && entry.stage == 0
                && !changed.contains(&entry.path)
                && let Some(path) = self.in_workspace(&entry.path)
                && let Some(place) = contents.position_of(&path)
            {
                entry.stat.seconds = contents.files[place].modified_seconds as u32;
                entry.stat.size = contents.files[place].content.size as u32;
            }
        }
        std::fs::write(
            dir.join("index"),
            index::to_bytes(&entries, algorithm_named(object_format))?,
        )
    }
}

fn short(name: &str) -> &str {
    name.strip_prefix(BRANCHES).unwrap_or(name)
}

impl Writer<'_> {
    fn tell(&mut self, notice: String) {
        self.written.notices.push(match &self.copy.place {
            Some(place) => format!("in {place}, {notice}"),
            None => notice,
        });
    }

    /// Returns the commits, tags and trees that the copy gets.
    fn add_history(&mut self, head: &str) -> io::Result<BTreeSet<String>> {
        let CleanCopy {
            repository,
            refs,
            operation,
            selection,
            ..
        } = self.copy;
        let chooser = Chooser {
            repository,
            refs,
            operation,
            scratch: self.store.dir,
        };
        let chosen = chooser.choose(head, selection.history.unwrap_or(History::Commits(RECENT)))?;
        if !chosen.shallow.is_empty() {
            let lines: String = chosen.shallow.iter().map(|id| format!("{id}\n")).collect();
            self.store.write("shallow", lines)?;
        }
        if !chosen.out_of_reach.is_empty() {
            let names: Vec<_> = chosen.out_of_reach.iter().map(|name| short(name)).collect();
            self.tell(format!(
                "the copy's history doesn't lead to these, which are over 10,000 commits away; `--history all` does: {}",
                some_names(&names)
            ));
        }

        let mut roots = chosen.commits;
        for (name, found) in refs.chosen.iter().chain(&refs.tags) {
            if roots.contains(&found.commit) {
                roots.insert(found.id.clone());
                self.refs.insert(name.clone(), found.id.clone());
            }
        }
        for (name, found) in &refs.chosen {
            if let Some(branch) = name.strip_prefix(BRANCHES)
                && let Some(upstream) = &found.upstream
            {
                self.config.set_upstream(branch, upstream);
            }
        }
        roots.extend(operation.trees.iter().cloned());
        for (name, content) in &operation.files {
            self.store.write(name, content)?;
        }
        // Git shortens an id less in a larger repository.
        let short_id = line(git(&repository.dir).args(["rev-parse", "--short", head]))?;
        if short_id.len() != SHORTEST_ID {
            self.config.set("core.abbrev", &short_id.len().to_string());
        }

        let tips: BTreeSet<_> = refs
            .tips()
            .chain(&operation.tips)
            .chain(&operation.picks)
            .cloned()
            .collect();
        let origin = &mut self.written.origin;
        origin.base = Some(head.into());
        origin.start = Some(head.into());
        origin.tips = tips.into_iter().collect();
        origin.has_operation = operation.fills_the_index;
        Ok(roots)
    }

    fn add_stand_ins(&mut self, head: &str) -> io::Result<BTreeSet<String>> {
        let CleanCopy {
            repository,
            refs,
            selection,
            ..
        } = self.copy;
        if matches!(
            selection.history,
            Some(History::All | History::Commits(RECENT..))
        ) {
            self.tell("`--history` brings nothing to a subdirectory, or with `--exclude`; `--workdir` sends a whole repository".into());
        }
        let stand_ins = StandIns {
            store: &self.store,
            repository,
            selection,
        }
        .write(head, refs)?;
        for (name, found) in &refs.chosen {
            self.refs
                .insert(name.clone(), stand_ins[&found.commit].clone());
        }
        let origin = &mut self.written.origin;
        origin.base = Some(head.into());
        origin.start = Some(stand_ins[head].clone());
        origin.tips = stand_ins.values().cloned().collect();
        Ok(stand_ins.into_values().collect())
    }

    fn write_objects(&mut self, roots: &BTreeSet<String>) -> io::Result<()> {
        let copy = self.copy;
        let mut objects = Vec::new();
        if !roots.is_empty() {
            objects = self.store.objects_of(roots)?;
        }
        let files = copy
            .checkout
            .index
            .iter()
            .filter(|entry| !entry.version.is_submodule());
        let in_index: HashSet<_> = files.map(|entry| &entry.version.id).collect();

        // A ceiling may lower the history, which asks for nothing more.
        if matches!(
            copy.selection.history,
            None | Some(History::Commits(..RECENT))
        ) {
            let large =
                self.store
                    .take_large_blobs(&mut objects, &in_index, &self.written.origin.tips)?;
            self.add_placeholders(&large)?;
        }
        if copy.checkout.is_converted {
            self.written.stored_forms = self.stored_forms(&objects)?;
        }

        let listed: HashSet<_> = objects.iter().map(|object| &object.id).collect();
        let staged = self.store.sizes_of(in_index.difference(&listed).copied())?;
        let pack = self
            .store
            .pack(objects.iter().map(|object| &object.id).chain(staged.keys()))?;
        if !copy.has_stand_ins() {
            // `git gc` then leaves it alone, so these objects are never sent back.
            self.store
                .write(format!("objects/pack/pack-{pack}.keep"), "")?;
        }
        if copy.checkout.settings.is_partial_clone() {
            // Git then allows for the objects that the pack lacks.
            self.store
                .write(format!("objects/pack/pack-{pack}.promisor"), "")?;
            self.config.set(
                "extensions.partialclone",
                "this copy has no remote to fetch from",
            );
        }
        self.written.origin.pack = Some(pack);
        Ok(())
    }

    fn add_placeholders(&mut self, large: &[LargeBlob]) -> io::Result<()> {
        let mut sizes = BTreeMap::<_, u64>::new();
        for blob in large {
            let placeholder = self.store.add_placeholder(blob)?;
            self.refs
                .insert(format!("refs/replace/{}", blob.object.id), placeholder);
            *sizes
                .entry(String::from_utf8_lossy(&blob.object.path))
                .or_default() += blob.size;
        }
        if !sizes.is_empty() {
            // It would fail on the missing objects.
            self.config.set("gc.auto", "0");
            let names: Vec<_> = sizes
                .iter()
                .map(|(path, size)| format!("{path} ({})", text::size(*size)))
                .collect();
            self.tell(format!(
                "left out of the copy's history, as large old versions that `--history all` would bring: {}",
                some_names(&names)
            ));
        }
        Ok(())
    }

    fn write_refs(&mut self) -> io::Result<()> {
        let refs = &self.copy.refs;
        let mut packed = String::new();
        for (name, id) in &self.refs {
            match refs
                .chosen
                .get(name)
                .and_then(|found| found.points_to.as_ref())
            {
                Some(target) => self.store.write(name, format!("ref: {target}\n"))?,
                None => packed += &format!("{id} {name}\n"),
            }
            if let Some(branch) = name.strip_prefix(BRANCHES) {
                self.written
                    .origin
                    .branches
                    .insert(branch.into(), id.clone());
            }
        }
        self.store.write("packed-refs", packed)?;
        match (&refs.branch, &self.written.origin.start) {
            (Some(branch), _) => self.store.write("HEAD", format!("ref: {branch}\n")),
            (None, Some(start)) => {
                self.store.write("HEAD", format!("{start}\n"))?;
                self.write_last_checkout()
            }
            (None, None) => Ok(()),
        }
    }

    /// `git status` says where HEAD was detached by this one line of its log.
    fn write_last_checkout(&self) -> io::Result<()> {
        if self.copy.has_stand_ins() {
            return Ok(());
        }
        let mut log = git(&self.copy.repository.dir);
        log.args([
            "log",
            "--walk-reflogs",
            "-1",
            "--no-show-signature",
            "--date=unix",
        ]);
        log.args([
            "--format=%H %gd %gs",
            "--grep-reflog=^checkout: moving from ",
            "HEAD",
            "--",
        ]);
        // There may be no log.
        let last = line(&mut log).unwrap_or_default();
        let [id, selector, .., name] = last.split(' ').collect::<Vec<_>>()[..] else {
            return Ok(());
        };
        let time = selector.trim_matches(|letter: char| !letter.is_ascii_digit());
        let entry = format!(
            "{id} {id} agentnode <agentnode@localhost> {time} +0000\tcheckout: moving from HEAD to {name}\n"
        );
        self.store.write("logs/HEAD", entry)
    }

    fn write_settings(&mut self) -> io::Result<()> {
        let CleanCopy {
            checkout,
            repository,
            place,
            ..
        } = self.copy;
        let rules = &checkout.outer_rules;
        self.config.carry(&checkout.settings);
        if self.copy.has_file_times() {
            // Of a file in the copy, we know only the size and the time.
            self.config.set("core.checkstat", "minimal");
        }
        self.store.write("info/exclude", &rules.excludes)?;
        if !rules.info_attributes.is_empty() {
            self.store
                .write("info/attributes", &rules.info_attributes)?;
        }
        if !rules.attributes.is_empty() {
            self.store.write(OUTER_ATTRIBUTES, &rules.attributes)?;
            let place = place
                .as_ref()
                .map(|place| format!("/{place}"))
                .unwrap_or_default();
            self.config.set(
                "core.attributesfile",
                &format!("{WORKSPACE}{place}/.git/{OUTER_ATTRIBUTES}"),
            );
        }
        if repository.dir == repository.top && checkout.settings.is_on("core.sparsecheckout") {
            let file = path(git(&repository.dir).args([
                "rev-parse",
                "--git-path",
                "info/sparse-checkout",
            ]))?;
            if let Ok(patterns) = std::fs::read(repository.dir.join(file)) {
                self.store.write("info/sparse-checkout", patterns)?;
                self.config.carry_sparse_checkout(&checkout.settings);
            }
        }
        self.store.write("config", self.config.text())
    }

    fn note_staged(&mut self) -> io::Result<()> {
        let copy = self.copy;
        if let Some(head) = &copy.refs.head
            && copy.place.is_none()
            && copy.session.is_none()
        {
            let mut diff = git(&copy.repository.dir);
            diff.args(["diff-index", "--cached", "--relative"])
                .args(RAW_DIFF)
                .args([head, "--"]);
            // A path that can't be applied can't come back either.
            self.written.staged = parse_differences(&output(&mut diff)?)
                .into_iter()
                .flatten()
                .collect();
        }
        Ok(())
    }

    /// What a checkout in the copy could write for the files that have a filter.
    fn stored_forms(&self, objects: &[Object]) -> io::Result<Vec<StoredForms>> {
        let copy = self.copy;
        let current = copy
            .checkout
            .index
            .iter()
            .map(|entry| (&entry.path, &entry.version.id));
        let earlier = objects.iter().map(|object| (&object.path, &object.id));
        let all = current.clone().chain(earlier.clone());
        let paths: HashSet<_> = all
            .map(|(path, _)| path.as_slice())
            .filter(|path| RelPath::new(*path).is_some())
            .collect();
        let filters =
            copy.checkout
                .filters_of(&copy.repository.dir, paths.into_iter(), self.store.dir)?;

        let mut forms = HashMap::<&[u8], Vec<String>>::new();
        for (path, id) in current.filter(|(path, _)| filters.contains_key(*path)) {
            forms.entry(path).or_default().push(id.clone());
        }
        for (path, id) in earlier {
            // Where a filter only strips something, an earlier version is a proper file to go back to.
            if filters
                .get(path)
                .is_some_and(|name| copy.checkout.settings.smudges(name))
            {
                forms.entry(path).or_default().push(id.clone());
            }
        }
        let forms = forms.into_iter().filter_map(|(path, ids)| {
            Some(StoredForms {
                path: copy.in_workspace(path)?,
                ids,
            })
        });
        Ok(forms.collect())
    }
}
