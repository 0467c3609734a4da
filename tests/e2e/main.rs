//! The built binary, on the real engine. `make test` builds the images that these need.

mod agent_packages;
mod agents;
mod approvals;
mod auth;
mod batch;
mod bounds;
mod chooser;
mod ci;
mod clients;
mod compatibility;
mod completions;
mod conformance;
mod connectors;
mod conversations;
mod copying;
mod death;
mod differential;
mod docs;
mod egress;
mod embedding;
mod engines;
mod environments;
mod file_encodings;
mod footprint;
mod front_ends;
mod git_inside;
mod governing;
mod harness;
mod hostile;
mod images;
mod inside;
mod installing;
mod isolation;
mod joining;
mod kept_copies;
mod kubernetes;
mod limits;
mod live_changes;
mod live_copying;
mod mcp;
mod naming;
mod native;
mod native_images;
mod ordinary_user;
mod pauses;
mod policies;
mod ports;
mod presets;
mod projects;
mod promises;
mod prompts;
mod providers;
mod pull_requests;
mod receipts;
mod recovery;
mod refusals;
mod review;
mod seccomp;
mod secrets;
mod services;
mod sessions;
mod settings;
mod sharing;
mod shims;
mod soak;
mod spares;
mod stdio;
mod stored;
mod terminal;
mod tidying;
mod toolpacks;
mod triggers;
mod undo;
mod untidy_repositories;
mod widening;
mod workspace;

/// For the peer of `hostile.rs`.
#[path = "../../src/wire"]
#[expect(dead_code)]
mod wire {
    pub mod codec;
    pub mod files;
    pub mod frame;
    pub mod message;
}
