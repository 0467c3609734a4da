//! `agentnode pack` and `key`

use std::path::PathBuf;

use crate::app::packages::publish;
use crate::cli::console;
use crate::error::Result;
use crate::package::keys::SigningKey;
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
    /// Where to write the archive [default: SLUG-VERSION.tar.gz]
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
    let mut key = None;
    if options.sign || options.key.key.is_some() {
        key = Some(SigningKey::load(&options.key.path(state))?);
    }
    let output = options.output.clone();
    let packed = publish::pack(state, &options.dir, output, key.as_ref(), console::say)?;
    console::print(&format!("{}  {}", packed.hash, packed.archive.display()));
    let signature = packed.signature.display();
    if let Some(key) = key {
        let id = key.public().id();
        console::say(&format!(
            "signed by {id}; keep {signature} beside the archive"
        ));
    } else if packed.signature.exists() {
        console::say(&format!(
            "warning: {signature} is from an earlier archive; remove it, or add `--sign`"
        ));
    }
    Ok(0)
}
