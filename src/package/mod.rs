//! Packages, in the Python SDK's formats. Nothing here starts a turn.

mod integrity;
mod json;
mod lockfile;
mod signature;

pub use integrity::Status;
pub use lockfile::Lockfile;
