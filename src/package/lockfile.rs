//! `agentnode.lock`: reading it, verifying it and sealing it. Fields that we don't know are kept.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::integrity::{self, Status};
use super::json::Json;
use super::signature::{self, Verdict};
use crate::error::{Code, Context, Error, Result};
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
}

impl Lockfile {
    pub fn path() -> PathBuf {
        state::variable("AGENTNODE_LOCKFILE").unwrap_or("agentnode.lock".into()).into()
    }

    /// `None` if there is none.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = files::read_text_within(path, MAX_SIZE)? else { return Ok(None) };
        let invalid = |cause: &str| {
            Error::new(Code::ConfigInvalid, format!("`{}` is not a valid lockfile: {cause}", path.display()))
                .fix("correct it, or restore it from version control")
        };
        let content = Json::parse(&text).map_err(|cause| invalid(&cause))?;
        let is_object = |value: &Json| matches!(value, Json::Object(_));
        if content.get("lockfile_version").as_str() != Some(VERSION) {
            return Err(invalid(&format!("its `lockfile_version` is not \"{VERSION}\"")));
        }
        if !is_object(content.get("packages"))
            || !content.get("packages").fields().iter().all(|(_, entry)| is_object(entry))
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
        let readable = entries.iter().filter(|(_, (_, status))| *status != Status::Invalid);
        let signatures: BTreeMap<_, _> =
            readable.map(|(slug, (entry, _))| (slug.to_string(), signature::check(slug, entry))).collect();
        let signature_invalid: Vec<_> =
            signatures.iter().filter(|(_, verdict)| verdict.error.is_some()).map(|(slug, _)| slug.clone()).collect();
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
        }
    }

    /// Seals what is unsealed; with `force`, everything as it now is. Returns the entries that were
    /// sealed, or `None` if there is no lockfile.
    pub fn seal(state: &State, path: &Path, force: bool) -> Result<Option<Vec<String>>> {
        let Ok(path) = path.canonicalize() else { return Ok(None) };
        let step = || format!("cannot write `{}`", path.display());
        // The SDK's writers take this lock too.
        let _lock = File::create(path.with_added_extension("lk"))
            .and_then(|lock| lock.lock().map(|()| lock))
            .context(Code::StateFailed, step)?;
        let Some(lockfile) = Self::read(&path)? else { return Ok(None) };
        let report = lockfile.verify(false);
        let broken = [report.mismatch, report.invalid].concat();
        if !force && (!broken.is_empty() || ![Status::Verified, Status::Missing].contains(&report.structure)) {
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

        let (mut content, mut sealed) = (lockfile.0, Vec::new());
        let mut entries = content.get("packages").fields().to_vec();
        for (slug, entry) in entries.iter_mut().filter(|(_, entry)| force || entry.find("_integrity").is_none()) {
            entry.set("_integrity", integrity::entry_seal(entry));
            sealed.push(slug.clone());
        }
        content.set("packages", Json::Object(entries));
        content.set("structure_digest", integrity::structure_seal(&content).unwrap_or(Json::Null));
        content.set("updated_at", state::now().as_str().into());
        audit::check_writable(state)?;
        let permissions = fs::metadata(&path).context(Code::StateFailed, step)?.permissions();
        files::write_atomically(&path, content.pretty().as_bytes())
            .and_then(|()| fs::set_permissions(&path, permissions))
            .context(Code::StateFailed, step)?;

        let (of_entry, of_all) = if force {
            ("entry force-resealed", "structure force-reseal")
        } else {
            ("entry sealed", "structure sealed")
        };
        for (slug, reason) in sealed.iter().map(|slug| (slug.as_str(), of_entry)).chain([("-", of_all)]) {
            let subject = audit::Subject::Package { slug, source: "lock_integrity" };
            audit::append(
                state,
                &audit::Record { event: "lock_seal", subject, allowed: true, reason: reason.into(), details: () },
            )?;
        }
        Ok(Some(sealed))
    }
}
