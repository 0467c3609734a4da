//! `agentnode pack` and `key`

use std::fs::{File, Permissions};
use std::io::{self, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::console;
use crate::error::{Code, Context, Result};
use crate::package::artifact::{self, Artifact};
use crate::package::keys::SigningKey;
use crate::package::{SIGNATURE_ENDING, signature};
use crate::state::State;

#[derive(clap::Args)]
pub struct Options {
    /// The directory that has agentnode.yaml
    dir: PathBuf,
    /// Also write FILE.sig, a signature by your key
    #[arg(long)]
    sign: bool,
    #[command(flatten)]
    key: KeyFile,
    /// [default: SLUG-VERSION.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct KeyFile {
    /// The key's file [default: signing_key in the state directory]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
pub enum KeyCommand {
    /// Make a key to sign packages with, and print its public half
    New(KeyFile),
    /// Print the public half, for `trust add`
    Show(KeyFile),
}

impl KeyFile {
    fn path(&self, state: &State) -> PathBuf {
        self.key.clone().unwrap_or(SigningKey::usual_path(state))
    }
}

pub fn key(state: &State, command: &KeyCommand) -> Result<u8> {
    let (key, path) = match command {
        KeyCommand::New(file) => (SigningKey::create(&file.path(state))?, file.path(state)),
        KeyCommand::Show(file) => (SigningKey::load(&file.path(state))?, file.path(state)),
    };
    console::say(&format!("the key {} is in {}; its public half is:", key.public().id(), path.display()));
    console::print(key.public().as_str());
    Ok(0)
}

pub fn pack(state: &State, options: &Options) -> Result<u8> {
    let key =
        (options.sign || options.key.key.is_some()).then(|| SigningKey::load(&options.key.path(state))).transpose()?;
    let scratch = state.dir("scratch")?;
    let archive = artifact::pack(&options.dir, &scratch)?;
    let copy = archive.try_clone().context(Code::StateFailed, || "cannot read a temporary file")?;
    let artifact = Artifact::read(copy, &options.dir.to_string_lossy(), &scratch)?;
    let manifest = artifact.manifest()?;
    let path = options.output.clone().unwrap_or(format!("{}-{}.tar.gz", manifest.slug(), manifest.version()).into());
    let beside = path.with_added_extension(SIGNATURE_ENDING);
    publish(&path, |out| copy_all(archive, out))?;
    console::print(&format!("{}  {}", artifact.hash, path.display()));
    if let Some(key) = key {
        let record = signature::sign(&key, manifest.slug(), &manifest.entry(&artifact.hash));
        publish(&beside, |out| io::Write::write_all(out, record.pretty().as_bytes()))?;
        console::say(&format!("signed by {}; keep {} beside the archive", key.public().id(), beside.display()));
    } else if beside.exists() {
        console::say(&format!("warning: {} is from an earlier archive; remove it, or add `--sign`", beside.display()));
    }
    Ok(0)
}

fn copy_all(mut from: File, to: &mut File) -> io::Result<()> {
    from.rewind().and_then(|()| io::copy(&mut from, to)).map(drop)
}

/// Whole or not at all, and readable by others.
fn publish(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let publish = || {
        let dir = Path::new(".").join(path).with_file_name("");
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
        write(file.as_file_mut())?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    publish().context(Code::OutputFailed, || format!("cannot write `{}`", path.display()))
}
