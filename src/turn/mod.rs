//! One turn, from its grants to its receipt. It starts no other turn.
//!
//! It trusts its [`Request`], whose grants have passed the ceiling, and nothing that its sandbox
//! sends. Start reading at [`run`] in `lifecycle.rs`, which lists the steps.

mod connect;
mod execute;
mod handling;
mod io;
pub mod join;
mod kept_copy;
mod lifecycle;
mod plan;
mod prepare;
mod recording;
pub mod remote;
mod report;
mod request;
mod results;
#[cfg(test)]
pub mod rig;
mod session;
mod steps;
#[cfg(test)]
mod tests;
mod transfers;

pub use execute::Alongside;
pub use io::{Handover, Io};
pub use lifecycle::{Turn, run};
pub use plan::{Joining, Plan, inherited_variables, path_prefix};
pub use prepare::SetUp;
pub use recording::{Recording, running};
pub use report::{LIMIT_REACHED, OUR_FAILURE, Report};
pub use request::{
    Contents, Grants, Handling, Lasting, MAX_PROMPT, Main, McpServer, Request, prompt_too_long,
};
pub use results::destination;
pub use session::{Session, check_not_elsewhere, is_of_session, pending_of_session, session_of};
pub use steps::Progress;
