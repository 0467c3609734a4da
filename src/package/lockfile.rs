//! `agentnode.lock`: reading it, verifying it and sealing it. Fields that we don't know are kept.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::audit::{NO_PACKAGE, record};
use super::gate::Decision;
use super::integrity::{self, Status};
use super::registry::{KeyStatus, Registry};
use super::signature::{self, Verdict};
use crate::error::{Code, Context, Error, Result};
use crate::json::Json;
use crate::state::{self, State, audit, files};

const VERSION: &str = "0.1";
const MAX_SIZE: u64 = 32 << 20;

pub struct Lockfile(Json);

/// The layout of the SDK's `lock verify --json`.
#[derive(Serialize)]
pub struct Report {
    pub verified: Vec<String>,
    pub missing: Vec<String>,
    pub mismatch: Vec<String>,
    pub structure: Status,
    pub total: usize,
    pub ok: bool,
    pub signatures: BTreeMap<String, Verdict>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub invalid: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub signature_invalid: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_status: Option<BTreeMap<String, KeyStatus>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    key_status_failures: Vec<String>,
}

impl Report {
    /// Asks the registry about the key of each signed package that has a publisher there.
    pub async fn check_keys(&mut self, registry: &Registry) {
        let statuses = self.key_status.insert(BTreeMap::new());
        for (slug, verdict) in &self.signatures {
            let Some((publisher, key)) =
                verdict.publisher_slug.as_ref().zip(verdict.signer.as_ref())
            else {
                continue;
            };
            let status = registry.key_status(publisher, key).await;
            if status.status != "active" {
                self.key_status_failures.push(slug.clone());
            }
            statuses.insert(slug.clone(), status);
        }
        self.ok &= self.key_status_failures.is_empty();
    }
}

/// What a run needs to know of the seals.
#[derive(Clone, Copy, Serialize)]
pub struct Seals {
    pub entry_status: Status,
    structure_status: Status,
}

impl Seals {
    pub fn has_sound_entry(self) -> bool {
        self.entry_status == Status::Verified
    }

    pub fn fault(self) -> Option<&'static str> {
        match (self.entry_status, self.structure_status) {
            (Status::Verified, Status::Verified) => None,
            (Status::Missing, _) => Some("its entry is not sealed"),
            (Status::Verified, Status::Missing) => Some("the list of packages is not sealed"),
            (Status::Verified, _) => Some("the list of packages has changed since it was sealed"),
            _ => Some("its entry has changed since it was sealed"),
        }
    }
}

/// The SDK's writers take this lock too.
fn lock_for_writing(path: &Path) -> Result<File> {
    let step = || format!("cannot write `{}`", path.display());
    let lock = File::options()
        .append(true)
        .create(true)
        .open(path.with_added_extension("lk"))
        .context(Code::StateFailed, step)?;
    lock.lock().context(Code::StateFailed, step)?;
    Ok(lock)
}

impl Lockfile {
    pub fn entries(&self) -> &[(String, Json)] {
        self.0.get("packages").fields()
    }

    pub fn entry(&self, slug: &str) -> Option<&Json> {
        self.0.get("packages").find(slug)
    }

    pub fn seals(&self, entry: &Json) -> Seals {
        Seals {
            entry_status: integrity::entry_status(entry),
            structure_status: integrity::structure_status(&self.0),
        }
    }

    pub fn lacks(slug: &str) -> Error {
        Error::new(
            Code::NotInstalled,
            format!(
                "{slug} is not installed: `{}` doesn't list it",
                Self::path().display()
            ),
        )
        .fix("`agentnode list` shows what is, and `agentnode install` adds a package")
    }

    /// Its real path, and the file if there is one.
    pub fn for_change() -> Result<(PathBuf, Option<Self>)> {
        let path = Path::new(".").join(Self::path());
        let real = path.canonicalize().or_else(|_| {
            let dir = path.with_file_name("").canonicalize();
            dir.map(|dir| dir.join(path.file_name().unwrap_or_default()))
        });
        let real = real.context(Code::ConfigInvalid, || {
            format!("cannot find the directory of `{}`", path.display())
        })?;
        Self::read_sound(&real).map(|lockfile| (real, lockfile))
    }

    /// Writing a file seals it, which would hide an edit.
    fn read_sound(path: &Path) -> Result<Option<Self>> {
        let Some(lockfile) = Self::read(path)? else {
            return Ok(None);
        };
        let unsound = lockfile
            .entries()
            .iter()
            .filter(|(_, entry)| integrity::entry_status(entry) != Status::Verified);
        let unsound: Vec<_> = unsound.map(|(slug, _)| slug.clone()).collect();
        if unsound.is_empty()
            && [Status::Verified, Status::Missing]
                .contains(&integrity::structure_status(&lockfile.0))
        {
            return Ok(Some(lockfile));
        }
        Err(Error::new(
            Code::ConfigInvalid,
            format!("`{}` is not as it was sealed", path.display()),
        )
        .details(unsound)
        .fix("review it; then restore it, or accept it with `agentnode lock seal --force`"))
    }

    /// Adds, replaces or removes an entry, and returns the one that was there.
    pub fn put(path: &Path, slug: &str, mut entry: Option<Json>) -> Result<Option<Json>> {
        let _lock = lock_for_writing(path)?;
        let empty = || {
            Json::object([
                ("lockfile_version", VERSION.into()),
                ("updated_at", Json::Null),
                ("packages", Json::object([])),
            ])
        };
        let content = Self::read_sound(path)?.map_or_else(empty, |lockfile| lockfile.0);
        let mut packages = content.get("packages").clone();
        let earlier = packages.find(slug).cloned();
        if let Some(entry) = &mut entry {
            entry.set("_integrity", integrity::entry_seal(entry));
        }
        if entry.as_ref().map(Json::canonical) == earlier.as_ref().map(Json::canonical) {
            return Ok(earlier);
        }
        match entry {
            Some(entry) => packages.set(slug, entry),
            None => drop(packages.take(slug)),
        }
        Self::write(path, content, packages)?;
        Ok(earlier)
    }

    fn write(path: &Path, mut content: Json, packages: Json) -> Result<()> {
        content.set("packages", packages);
        content.set(
            "structure_digest",
            integrity::structure_seal(&content).unwrap_or(Json::Null),
        );
        content.set("updated_at", state::now().as_str().into());
        let written = content.pretty();
        if written.len() as u64 > MAX_SIZE || Json::parse(&written).is_err() {
            let cause = format!(
                "`{}` would grow past 32 MiB or 500,000 values",
                path.display()
            );
            return Err(Error::new(Code::ConfigInvalid, cause).fix("remove a package first"));
        }
        let usual = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        let permissions = fs::metadata(path).map_or(usual, |file| file.permissions());
        files::write_atomically(path, written.as_bytes())
            .and_then(|()| fs::set_permissions(path, permissions))
            .context(Code::StateFailed, || {
                format!("cannot write `{}`", path.display())
            })
    }

    pub fn path() -> PathBuf {
        state::variable("AGENTNODE_LOCKFILE")
            .unwrap_or("agentnode.lock".into())
            .into()
    }

    /// `None` if there is none.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = files::read_text_within(path, MAX_SIZE)? else {
            return Ok(None);
        };
        let invalid = |cause: &str| {
            Error::new(
                Code::ConfigInvalid,
                format!("`{}` is not a valid lockfile: {cause}", path.display()),
            )
            .fix("correct it, or restore it from version control")
        };
        let content = Json::parse(&text).map_err(|cause| invalid(&cause))?;
        let is_object = |value: &Json| matches!(value, Json::Object(_));
        if content.get("lockfile_version").as_str() != Some(VERSION) {
            return Err(invalid(&format!(
                "its `lockfile_version` is not \"{VERSION}\""
            )));
        }
        if !is_object(content.get("packages"))
            || !content
                .get("packages")
                .fields()
                .iter()
                .all(|(_, entry)| is_object(entry))
        {
            return Err(invalid("`packages` must be an object of objects"));
        }
        Ok(Some(Self(content)))
    }

    /// With `strict`, whatever is unsealed fails too.
    pub fn verify(&self, strict: bool) -> Report {
        let entries: BTreeMap<_, _> = self
            .0
            .get("packages")
            .fields()
            .iter()
            .map(|(slug, entry)| (slug, (entry, integrity::entry_status(entry))))
            .collect();
        let having = |wanted| {
            entries
                .iter()
                .filter(|(_, (_, status))| *status == wanted)
                .map(|(slug, _)| slug.to_string())
                .collect::<Vec<_>>()
        };
        let readable = entries
            .iter()
            .filter(|(_, (_, status))| *status != Status::Invalid);
        let signatures: BTreeMap<_, _> = readable
            .map(|(slug, (entry, _))| (slug.to_string(), signature::check(slug, entry)))
            .collect();
        let signature_invalid: Vec<_> = signatures
            .iter()
            .filter(|(_, verdict)| verdict.error.is_some())
            .map(|(slug, _)| slug.clone())
            .collect();
        let structure = integrity::structure_status(&self.0);
        let passes = |status| status == Status::Verified || (status == Status::Missing && !strict);
        Report {
            ok: passes(structure)
                && entries.values().all(|(_, status)| passes(*status))
                && signature_invalid.is_empty(),
            verified: having(Status::Verified),
            missing: having(Status::Missing),
            mismatch: having(Status::Mismatch),
            invalid: having(Status::Invalid),
            total: entries.len(),
            structure,
            signatures,
            signature_invalid,
            key_status: None,
            key_status_failures: Vec::new(),
        }
    }

    /// Seals what is unsealed; with `force`, everything as it now is. Returns the entries that were
    /// sealed, or `None` if there is no lockfile.
    pub fn seal(state: &State, path: &Path, force: bool) -> Result<Option<Vec<String>>> {
        let Ok(path) = path.canonicalize() else {
            return Ok(None);
        };
        let _lock = lock_for_writing(&path)?;
        let Some(lockfile) = Self::read(&path)? else {
            return Ok(None);
        };
        let report = lockfile.verify(false);
        let broken = [report.mismatch, report.invalid].concat();
        if !force
            && (!broken.is_empty()
                || ![Status::Verified, Status::Missing].contains(&report.structure))
        {
            return Err(Error::new(
                Code::ConfigInvalid,
                format!("`{}` has changed since it was sealed", path.display()),
            )
            .details(broken)
            .fix("review the change; to accept it, run `agentnode lock seal --force`"));
        }
        if !force && report.missing.is_empty() && report.structure == Status::Verified {
            return Ok(Some(Vec::new()));
        }

        let content = lockfile.0;
        let mut sealed = Vec::new();
        let mut entries = content.get("packages").fields().to_vec();
        for (slug, entry) in entries
            .iter_mut()
            .filter(|(_, entry)| force || entry.find("_integrity").is_none())
        {
            entry.set("_integrity", integrity::entry_seal(entry));
            sealed.push(slug.clone());
        }
        audit::check_writable(state)?;
        Self::write(&path, content, Json::Object(entries))?;

        let (of_entry, of_all) = if force {
            ("entry force-resealed", "structure force-reseal")
        } else {
            ("entry sealed", "structure sealed")
        };
        let decision = |reason| Decision::new(true.into(), "lock_integrity", reason);
        for slug in &sealed {
            record(state, "lock_seal", slug, None, &decision(of_entry))?;
        }
        record(state, "lock_seal", NO_PACKAGE, None, &decision(of_all))?;
        Ok(Some(sealed))
    }
}
