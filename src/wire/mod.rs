//! The protocol between the host and the guest, carried by the container's stdin and stdout.
//!
//! Every byte from the guest is hostile, so each frame, stream and buffer has a bound. Start reading
//! at `frame.rs`, then `message.rs`; `link.rs` is the host's end.
//!
//! Everything but `link` and `bundle` is also compiled into the guest, and uses only the standard
//! library.

pub mod bundle;
pub mod codec;
pub mod errand;
pub mod etc;
pub mod files;
pub mod frame;
pub mod link;
pub mod message;
pub mod pod;
pub mod window;

#[cfg(test)]
mod tests;
