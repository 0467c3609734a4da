//! Finds the turn or the session that a user means by a name, a prefix or `last`.
//!
//! It trusts the state directory. A wrong guess would apply or drop other work, so a name that
//! could mean two things is an error. Start reading at [`pending`].

mod sessions;
mod turns;

use std::path::PathBuf;

use crate::error::{Code, Context, Result};
use crate::policy::Name;
use crate::state::State;
use crate::workspace::Pending;
pub use sessions::{NamedSession, SessionFor, session, session_for_turn};
pub use turns::{LAST, expand, newest_filed, turn};

/// The changes of the turn with exactly this id, or else the latest of the session of this name.
pub fn pending(state: &State, name: &Name) -> Result<Option<Pending>> {
    if let Some(pending) = Pending::of_turn(state, name)? {
        return Ok(Some(pending));
    }
    let Some(session) = session(state, name)? else {
        return Ok(None);
    };
    let mut all = Pending::all(state)?.into_iter();
    Ok(all.rfind(|pending| NamedSession::of_pending(pending).as_ref() == Some(&session)))
}

/// What to tell the user to type for these changes: their session, if that finds them from here.
pub fn name_for(state: &State, changes: &Pending) -> Name {
    if let Some(session) = changes.session()
        && let Ok(Some(found)) = pending(state, session)
        && found.turn == changes.turn
    {
        return session.clone();
    }
    changes.turn.clone()
}

/// The real path of the current directory.
pub fn here() -> Result<PathBuf> {
    std::env::current_dir()
        .and_then(|dir| dir.canonicalize())
        .context(
            Code::WorkspaceInvalid,
            || "cannot find the current directory",
        )
}
