//! Files that are kept out of a workspace and of a package, since they look like secrets.

use std::path::Path;

/// Names that usually hold a secret. A file that git tracks is sent whatever its name.
const SECRET_NAMES: [&str; 6] = [
    ".netrc",
    ".pypirc",
    ".npmrc",
    ".pgpass",
    ".git-credentials",
    "credentials.json",
];
/// Alone, or with more after `.`, `-` or `_`.
const SECRET_STEMS: [&str; 6] = [
    ".env",
    ".envrc",
    "id_rsa",
    "id_dsa",
    "id_ecdsa",
    "id_ed25519",
];
const SECRET_ENDINGS: [&str; 6] = [".pem", ".key", ".p12", ".pfx", ".env", ".tfvars"];
const HARMLESS_ENDINGS: [&str; 5] = [".pub", ".example", ".sample", ".template", ".dist"];

pub fn is_likely_secret(file: &Path) -> bool {
    looks_secret(file) && !is_public_pem(file)
}

fn looks_secret(file: &Path) -> bool {
    let name = file
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_ascii_lowercase();
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    SECRET_NAMES.contains(&name.as_str())
        || ends_in(&SECRET_ENDINGS)
        || (SECRET_STEMS
            .iter()
            .filter_map(|stem| name.strip_prefix(stem))
            .any(|rest| rest.is_empty() || rest.starts_with(['.', '-', '_']))
            && !ends_in(&HARMLESS_ENDINGS))
}

/// Most PEM files are certificates, and programs break without them.
fn is_public_pem(file: &Path) -> bool {
    let is_small_pem = file.extension().is_some_and(|ending| ending == "pem")
        && file
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_file() && metadata.len() < 4 << 20);
    is_small_pem
        && std::fs::read_to_string(file)
            .is_ok_and(|text| text.contains("BEGIN CERTIFICATE") && !text.contains("PRIVATE KEY"))
}
