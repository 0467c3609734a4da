//! `agentnode pack` and `key`

use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use super::console;
use crate::error::{Code, Context, Result};
use crate::package::artifact::{self, Artifact};
use crate::package::keys::SigningKey;
use crate::package::{SIGNATURE_ENDING, signature};
use crate::state::{State, files};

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
    console::say(&format!(
        "the key {} is in {}; its public half is:",
        key.public().id(),
        path.display()
    ));
    console::print(key.public().as_str());
    Ok(0)
}

pub fn pack(state: &State, options: &Options) -> Result<u8> {
    let key = (options.sign || options.key.key.is_some())
        .then(|| SigningKey::load(&options.key.path(state)))
        .transpose()?;
    let scratch = state.dir("scratch")?;
    let (archive, secrets) = artifact::pack(&options.dir, &scratch)?;
    secrets.iter().for_each(|name| {
        console::say(&format!("left out, as a likely secret: {}", name.display()))
    });
    let copy = archive
        .try_clone()
        .context(Code::StateFailed, || "cannot read a temporary file")?;
    let artifact = Artifact::read(copy, &options.dir.to_string_lossy(), &scratch)?;
    let manifest = artifact.manifest()?;
    manifest
        .typos()
        .iter()
        .for_each(|warning| console::say(warning));
    let path = options
        .output
        .clone()
        .unwrap_or(format!("{}-{}.tar.gz", manifest.slug(), manifest.version()).into());
    let beside = path.with_added_extension(SIGNATURE_ENDING);
    publish(&path, |out| copy_all(archive, out))?;
    console::print(&format!("{}  {}", artifact.hash, path.display()));
    if let Some(key) = key {
        let record = signature::sign(&key, manifest.slug(), &manifest.entry(&artifact.hash));
        publish(&beside, |out| {
            io::Write::write_all(out, record.pretty().as_bytes())
        })?;
        console::say(&format!(
            "signed by {}; keep {} beside the archive",
            key.public().id(),
            beside.display()
        ));
    } else if beside.exists() {
        console::say(&format!(
            "warning: {} is from an earlier archive; remove it, or add `--sign`",
            beside.display()
        ));
    }
    Ok(0)
}

fn copy_all(mut from: File, to: &mut File) -> io::Result<()> {
    from.rewind()
        .and_then(|()| io::copy(&mut from, to))
        .map(drop)
}

fn publish(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    files::write_for_user(path, write).context(Code::OutputFailed, || {
        format!("cannot write `{}`", path.display())
    })
}
