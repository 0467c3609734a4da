//! Packages, in the Python SDK's formats: archives, manifests, lockfiles, signatures and trust.
//! Nothing here starts a turn.
//!
//! An archive, a lockfile and a registry's reply are hostile until they are checked. Only the
//! user's own state can raise a package's trust. Start reading at `source.rs`, which gets a
//! package, and then at `gate/`, which decides whether it may run.

// Receipts are signed with these keys too, so every build has them.
pub mod keys;

#[cfg(feature = "packages")]
pub mod artifact;
#[cfg(feature = "packages")]
pub mod audit;
#[cfg(feature = "packages")]
pub mod consent;
#[cfg(feature = "packages")]
mod download;
#[cfg(feature = "packages")]
pub mod gate;
#[cfg(feature = "packages")]
mod integrity;
#[cfg(feature = "packages")]
mod lockfile;
#[cfg(feature = "packages")]
mod manifest;
#[cfg(feature = "packages")]
pub mod metadata;
#[cfg(feature = "packages")]
pub mod names;
#[cfg(feature = "packages")]
mod registry;
#[cfg(feature = "packages")]
mod server;
#[cfg(feature = "packages")]
pub mod signature;
#[cfg(feature = "packages")]
mod source;
#[cfg(feature = "packages")]
pub mod steps;
#[cfg(feature = "packages")]
mod store;
#[cfg(feature = "packages")]
pub mod trust;
#[cfg(feature = "packages")]
mod typos;

#[cfg(feature = "packages")]
pub use self::{
    integrity::Status,
    lockfile::{Lockfile, Report, Seals},
    names::parse_target,
    registry::Registry,
    source::{Candidate, SIGNATURE_ENDING, Source},
    store::{Installed, PINS},
};
