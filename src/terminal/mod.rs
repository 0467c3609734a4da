//! Between a command's streams and the user's terminal, pipe or log.
//!
//! A command's output is hostile: it must not reach past the screen, or pass for a question of ours.
//! Start reading at `pumps.rs`, and then `filter.rs`.

pub mod ci_log;
mod filter;
mod floor;
mod modes;
mod output;
mod pumps;
mod raw_mode;
pub mod status;

pub use filter::ScreenFilter;
pub use floor::take_the_floor;
pub use output::Output;
pub use pumps::Pumps;
pub use raw_mode::{RawMode, terminal_size};
