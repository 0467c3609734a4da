//! A spare reads the files that most commands start with. Some storage drivers cache them for each container anew.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::wire::message::TREE;

const LOADER_FILES: [&str; 4] = [
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/ld-linux-aarch64.so.1",
    "/etc/ld.so.cache",
    "/bin/sh",
];
const LIBRARY_DIRS: [&str; 2] = ["/lib/x86_64-linux-gnu", "/lib/aarch64-linux-gnu"];
const PYTHON_LIBRARIES: [&str; 3] = ["libm.so.6", "libz.so.1", "libexpat.so.1"];
const PYTHON_PACKAGES: [&str; 3] = ["re", "json", "collections"];
const PYTHON_MODULES: &str = "__future__ copyreg enum functools keyword operator reprlib sitecustomize types \
    encodings/__init__ encodings/aliases encodings/utf_8 _json";
const MOST_OF_A_FILE: u64 = 16 << 20;

/// Nothing is run. It stops as soon as the spare `is_wanted`.
pub fn read_ahead(is_wanted: impl Fn() -> bool) {
    let on_path = |name| {
        let path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&path)
            .map(|dir| dir.join(name))
            .find(|file| file.is_file())
    };
    let library = |name| LIBRARY_DIRS.map(|dir| Path::new(dir).join(name));
    let usual = LOADER_FILES
        .map(PathBuf::from)
        .into_iter()
        .chain(library("libc.so.6"))
        .chain(on_path("true"));
    // Only a package has a tree, and most are written in Python.
    let python = std::iter::once_with(|| {
        Path::new(TREE)
            .exists()
            .then(|| on_path("python3")?.canonicalize().ok())?
    });
    let python = python.flatten().flat_map(|program| {
        let modules = python_modules(&program);
        [program]
            .into_iter()
            .chain(PYTHON_LIBRARIES.into_iter().flat_map(library))
            .chain(modules)
    });
    for path in usual
        .chain(python)
        .take_while(|_| !is_wanted())
        .filter(|path| path.is_file())
    {
        let _ = File::open(path)
            .and_then(|file| io::copy(&mut io::Read::take(file, MOST_OF_A_FILE), &mut io::sink()));
    }
}

fn python_modules(program: &Path) -> Vec<PathBuf> {
    let library = program
        .with_file_name("../lib")
        .join(program.file_name().unwrap_or_default());
    let dirs = ["", "encodings", "lib-dynload"]
        .into_iter()
        .chain(PYTHON_PACKAGES);
    let listed = dirs.flat_map(|dir| {
        let places = [library.join(dir), library.join(dir).join("__pycache__")];
        let entries = places
            .into_iter()
            .flat_map(|place| place.read_dir().into_iter().flatten().flatten());
        entries.map(|entry| entry.path()).filter(move |path| {
            let stem = path
                .file_name()
                .and_then(|name| name.to_str()?.split('.').next())
                .unwrap_or_default();
            let name = if dir == "encodings" {
                format!("{dir}/{stem}")
            } else {
                stem.into()
            };
            PYTHON_PACKAGES.contains(&dir)
                || PYTHON_MODULES
                    .split_whitespace()
                    .any(|module| module == name)
        })
    });
    listed.collect()
}
