//! One module for each thing that users do. Only here does one turn start another.
//!
//! A front end reads a request, calls this, and renders the answer. Every policy passes the ceiling
//! in `grants.rs`. Start reading at `run/mod.rs`.

pub mod attempts;
pub mod auth;
pub mod batch;
mod carried;
pub mod collect;
pub mod config;
pub mod detached;
pub mod doctor;
pub mod environment;
pub mod gc;
pub mod grants;
pub mod images;
pub mod init;
pub mod joining;
pub mod listing;
pub mod naming;
mod own_turns;
#[cfg(feature = "packages")]
pub mod packages;
pub mod policies;
pub mod presets;
pub mod project;
pub mod receipts;
pub mod recovery;
pub mod review;
pub mod run;
pub mod sessions;
mod setup;
pub mod shim;
pub mod steps;
pub mod triggers;
