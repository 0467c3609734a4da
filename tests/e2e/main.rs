//! The built binary, on the real engine. `make test` builds the images that these need.

mod agent_packages;
mod agents;
mod auth;
mod clients;
mod compatibility;
mod death;
mod docs;
mod egress;
mod governing;
mod harness;
mod images;
mod installing;
mod isolation;
mod limits;
mod mcp;
mod policies;
mod refusals;
mod secrets;
mod stdio;
mod terminal;
mod toolpacks;
mod workspace;
