//! The settings of the copy's git. Only listed keys are carried over, and none of them holds an
//! address, a credential or a command.

use std::fmt::Write;

use crate::workspace::settings::Settings;

/// These change what git prints, or how it merges and checks out.
const CARRIED: [&str; 32] = [
    "core.autocrlf",
    "core.commentchar",
    "core.eol",
    "core.filemode",
    "core.quotepath",
    "core.symlinks",
    "core.whitespace",
    "diff.algorithm",
    "diff.context",
    "diff.dstprefix",
    "diff.ignoresubmodules",
    "diff.indentheuristic",
    "diff.interhunkcontext",
    "diff.mnemonicprefix",
    "diff.noprefix",
    "diff.relative",
    "diff.renamelimit",
    "diff.renames",
    "diff.srcprefix",
    "diff.submodule",
    "merge.conflictstyle",
    "merge.ff",
    "merge.renames",
    "merge.renormalize",
    "rebase.autosquash",
    "status.aheadbehind",
    "status.branch",
    "status.relativepaths",
    "status.renames",
    "status.short",
    "status.showuntrackedfiles",
    "status.submodulesummary",
];
const OF_A_SPARSE_CHECKOUT: [&str; 3] = [
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "index.sparse",
];

/// The text of `.git/config`.
#[derive(Clone, Hash)]
pub struct Config(String);

impl Config {
    /// All that git needs to open the repository.
    pub fn new(object_format: &str) -> Self {
        let mut config = Self(String::new());
        config.set("core.bare", "false");
        if object_format == "sha256" {
            config.set("core.repositoryformatversion", "1");
            config.set("extensions.objectformat", object_format);
        } else {
            config.set("core.repositoryformatversion", "0");
        }
        config
    }

    pub fn carry(&mut self, settings: &Settings) {
        self.carry_keys(settings, &CARRIED);
        for name in settings.names_under("submodule.") {
            // Git takes a submodule that has an address for one in use.
            if settings.get(&format!("submodule.{name}.url")).is_some() {
                self.set(&format!("submodule.{name}.active"), "true");
            }
            self.carry_keys(settings, &[&format!("submodule.{name}.ignore")]);
        }
    }

    pub fn carry_sparse_checkout(&mut self, settings: &Settings) {
        self.carry_keys(settings, &OF_A_SPARSE_CHECKOUT);
    }

    fn carry_keys(&mut self, settings: &Settings, keys: &[&str]) {
        for key in keys {
            if let Some(value) = settings.get(key) {
                self.set(key, value);
            }
        }
    }

    /// `git status` then compares the two, though the copy has no remote.
    pub fn set_upstream(&mut self, branch: &str, upstream: &str) {
        self.set(&format!("branch.{branch}.remote"), ".");
        self.set(&format!("branch.{branch}.merge"), upstream);
    }

    pub fn set(&mut self, key: &str, value: &str) {
        let (section, name) = key.rsplit_once('.').unwrap_or_default();
        let section = match section.split_once('.') {
            Some((section, subsection)) => format!("{section} {}", quoted(subsection)),
            None => section.into(),
        };
        let _ = writeln!(self.0, "[{section}]\n\t{name} = {}", quoted(value));
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}

fn quoted(text: &str) -> String {
    let escaped = text
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n");
    format!("\"{escaped}\"")
}
