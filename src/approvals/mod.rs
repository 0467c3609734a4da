//! Questions that a turn puts to the user, such as whether it may reach a host, and their answers.
//!
//! An answer is trusted because it comes through the state directory, which no turn can reach. A
//! question's words may be the agent's. Start reading at [`Asker`].

mod asker;
mod store;

pub use asker::{Asker, Asking, Decided};
pub use store::*;
