//! Embeds the data directories, and compiles the guest and the jailer as static Linux programs to embed too.
//!
//! A second binary target would not be linked statically by a plain `cargo install --git`, so
//! `rustc` is called directly. That is why they and the wire use only the standard library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use sha2::{Digest, Sha256};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    embed(
        &["policies/agents"],
        "policies/agents",
        &out.join("agents.rs"),
    )?;
    embed(
        &["policies/named"],
        "policies/named",
        &out.join("named_policies.rs"),
    )?;
    embed(&["images"], "images", &out.join("images.rs"))?;
    let mut hash = embed(
        &["src/guest", "src/wire"],
        "",
        &out.join("guest_sources.rs"),
    )?;

    println!("cargo::rerun-if-changed=src/engine/native/jailer");
    println!("cargo::rerun-if-changed=src/engine/native/plan.rs");

    for (name, source) in [
        ("guest", "src/guest/main.rs"),
        ("assembler", "src/guest/assembler.rs"),
        ("jailer", "src/engine/native/jailer/main.rs"),
    ] {
        let program = out.join(name);
        if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
            compile(source, &program)?;
        } else {
            // `sandbox pull` compiles the embedded source on the engine instead.
            fs::write(&program, [])?;
        }
        hash.update(fs::read(&program)?);
    }
    println!(
        "cargo::rustc-env=GUEST_HASH={}",
        hex::encode(hash.finalize())
    );
    Ok(())
}

/// Writes a table of the files under `dirs`, named from `root`, and returns the hash of their content.
fn embed(dirs: &[&str], root: &str, table: &Path) -> Result<Sha256, Box<dyn std::error::Error>> {
    let mut files = Vec::new();
    for dir in dirs {
        println!("cargo::rerun-if-changed={dir}");
        list(Path::new(dir), &mut files)?;
    }
    files.sort();
    let (mut rows, mut hash) = (String::new(), Sha256::new());
    for file in files {
        let content = fs::read_to_string(&file)?;
        rows += &format!("({:?}, {content:?}),\n", file.strip_prefix(root)?);
        hash.update(content);
    }
    fs::write(table, format!("&[\n{rows}]"))?;
    Ok(hash)
}

fn list(dir: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            list(&entry.path(), files)?;
        } else if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            files.push(entry.path());
        }
    }
    Ok(())
}

fn compile(source: &str, program: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["@src/guest/rustc-flags", source]);
    rustc
        .args(["--target", &env::var("TARGET")?, "-o"])
        .arg(program);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if rustc.status()?.success() {
        return Ok(());
    }
    Err("the guest did not compile. It needs the static C library: \
         install libc6-dev (Debian, Ubuntu) or glibc-static (Fedora)"
        .into())
}
