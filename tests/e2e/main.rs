//! The built binary, on the real engine. `make test` builds the images that these need.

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
mod isolation;
mod limits;
mod policies;
mod refusals;
mod secrets;
mod stdio;
mod terminal;
mod workspace;
