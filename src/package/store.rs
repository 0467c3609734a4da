//! Built packages in the state directory. A lockfile names one; what runs is what was checked at
//! its install.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::keys::PublicKey;
use super::metadata::Metadata;
use super::names::check_slug;
use crate::error::{Code, Context, Error, Result};
use crate::json::Json;
use crate::state::trees::Tree;
use crate::state::{State, files};

const DIR: &str = "packages";
const VERSION: u32 = 1;
const MAX_SIZE: u64 = 32 << 20;
/// The field of a lockfile's entry that pins its dependencies by hash.
pub const PINS: &str = "pinned_dependencies";

#[derive(Clone, Serialize, Deserialize)]
pub struct Installed {
    pub slug: String,
    /// The lockfile's entry as it was then, in canonical JSON.
    pub entry: String,
    pub fingerprint: String,
    pub signer: Option<PublicKey>,
    pub vouching_key: Option<PublicKey>,
    /// The image that it was built in, whose Python its native modules fit.
    pub image: String,
    pub tree: Tree,
    /// An MCP server's program and arguments.
    pub command: Vec<String>,
    /// As MCP describes tools.
    pub tools: Vec<Value>,
    /// It is kept while one of these lists it.
    pub lockfiles: BTreeSet<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    package: Installed,
}

fn path(state: &State, slug: &str, entry: &Json) -> PathBuf {
    let archive = Some(entry.get("artifact_hash"))
        .filter(|hash| hash.as_str().is_some_and(|hash| !hash.is_empty()));
    let key = Sha256::digest(
        archive.unwrap_or(entry.get("version")).canonical() + &entry.get(PINS).canonical(),
    );
    state
        .root()
        .join(DIR)
        .join(slug)
        .join(format!("{}.json", hex::encode(&key[..16])))
}

fn read(path: &Path) -> Result<Option<Installed>> {
    let Some(text) = files::read_text_within(path, MAX_SIZE)? else {
        return Ok(None);
    };
    let stored: Stored = files::parse_versioned(&text, path, VERSION)?;
    Ok(Some(stored.package))
}

impl Installed {
    /// The build for a lockfile's entry.
    pub fn find(state: &State, slug: &str, entry: &Json) -> Result<Option<Self>> {
        if check_slug(slug).is_ok() {
            read(&path(state, slug, entry))
        } else {
            Ok(None)
        }
    }

    pub fn entry(&self) -> Json {
        Json::parse(&self.entry).unwrap_or(Json::Null)
    }

    pub fn metadata(&self) -> Result<Metadata> {
        Metadata::of(&self.entry()).map_err(|cause| {
            Error::new(
                Code::PackageInvalid,
                format!("the record of {} is damaged: {cause}", self.slug),
            )
            .fix("run `agentnode install --refresh`")
        })
    }

    fn write(self, state: &State) -> Result<()> {
        state.dir(Path::new(DIR).join(&self.slug))?;
        files::write_json(
            &path(state, &self.slug, &self.entry()),
            &Stored {
                version: VERSION,
                package: self,
            },
        )
    }

    /// Stores it, for `lockfile` among others. Returns the tree of the build that it replaced.
    pub fn keep_for(mut self, state: &State, lockfile: &Path) -> Result<Option<Tree>> {
        let _lock = state.lock(DIR)?;
        let earlier = read(&path(state, &self.slug, &self.entry())).ok().flatten();
        if let Some(earlier) = &earlier {
            self.lockfiles.extend(earlier.lockfiles.clone());
        }
        self.lockfiles.insert(lockfile.into());
        self.write(state)?;
        Ok(earlier.map(|earlier| earlier.tree))
    }

    /// Forgets the build for `entry`, unless another lockfile still lists it. Returns its tree.
    pub fn release(
        state: &State,
        slug: &str,
        entry: &Json,
        lockfile: &Path,
    ) -> Result<Option<Tree>> {
        let _lock = state.lock(DIR)?;
        let Some(mut package) = Self::find(state, slug, entry)? else {
            return Ok(None);
        };
        package
            .lockfiles
            .retain(|other| other != lockfile && other.exists());
        if !package.lockfiles.is_empty() {
            package.write(state)?;
            return Ok(None);
        }
        let file = path(state, slug, entry);
        std::fs::remove_file(&file).context(Code::StateFailed, || {
            format!("cannot remove `{}`", file.display())
        })?;
        let _ = std::fs::remove_dir(file.with_file_name(""));
        Ok(Some(package.tree))
    }

    pub fn is_same_build(state: &State, slug: &str, [one, other]: [&Json; 2]) -> bool {
        path(state, slug, one) == path(state, slug, other)
    }

    /// A record that can't be read may use it too.
    pub fn any_uses(state: &State, tree: &Tree) -> bool {
        let list = |dir: PathBuf| {
            std::fs::read_dir(dir)
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
        };
        let mut records = list(state.root().join(DIR)).flat_map(list);
        records.any(|path| match read(&path) {
            Ok(Some(package)) => package.tree.sha256 == tree.sha256,
            Ok(None) => false,
            Err(_) => true,
        })
    }
}
