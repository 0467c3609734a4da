//! Packages, in the Python SDK's formats. Nothing here starts a turn.

pub mod artifact;
pub mod consent;
mod download;
pub mod gate;
mod integrity;
pub mod keys;
mod lockfile;
mod manifest;
mod registry;
mod server;
pub mod signature;
mod source;
pub mod steps;
mod store;
pub mod terms;
pub mod trust;
mod typos;

pub use integrity::Status;
pub use lockfile::{Lockfile, Report, Seals};
pub use registry::Registry;
pub use source::{Candidate, SIGNATURE_ENDING, Source};
pub use store::{Installed, PINS};

/// Splits `SLUG[:TOOL]`.
pub fn parse_target(text: &str) -> Result<(&str, Option<&str>), String> {
    let (slug, tool) = text
        .trim()
        .split_once(':')
        .map_or((text.trim(), None), |(slug, tool)| (slug, Some(tool)));
    terms::check_slug(slug)
        .and(tool.map_or(Ok(()), terms::check_tool_name))
        .map(|()| (slug, tool))
}
