//! The built binary, on the real engine. `make test` builds the images that these need.

mod agents;
mod death;
mod docs;
mod harness;
mod images;
mod isolation;
mod limits;
mod refusals;
mod stdio;
mod terminal;
mod workspace;
