//! `rewind`: takes a session's last turn back, with its files and its part of the conversation.

use super::{of_session, read};
use crate::app::naming;
use crate::error::{Code, Error, Result};
use crate::policy::Name;
use crate::state::sessions::Rewound;
use crate::state::{State, agents, audit};
use crate::turn::pending_of_session;

pub struct TakenBack {
    pub turn: Name,
    pub files: usize,
    /// The turn that the session goes on from.
    pub earlier: Option<Name>,
    /// Whether commits are among what is still pending.
    pub has_commits: bool,
}

pub fn rewind(state: &State, typed: &str) -> Result<TakenBack> {
    let name = Name::parse(typed.trim())?;
    let unknown = || {
        Error::new(
            Code::SessionInvalid,
            format!("there is no session `{name}`"),
        )
        .fix("`agentnode ps` lists them")
    };
    let named = naming::session(state, &name)?.ok_or_else(unknown)?;
    let found = named.record(state)?.ok_or_else(unknown)?;
    let _lock = found.lock(state)?;
    let mut session = found.reload(state)?.ok_or_else(unknown)?;
    if session.is_unfinished {
        return Err(Error::new(
            Code::SessionInvalid,
            format!("the last turn of `{name}` crashed"),
        )
        .fix(format!(
            "gather its changes first, with `agentnode exec {name} -- true`"
        )));
    }

    let mut turns = of_session(state, &named)?;
    turns.retain(|turn| !session.taken_back.contains(&turn.id));
    let Some(last) = turns.pop() else {
        let cause = format!("the session `{name}` has no recorded turn left to take back");
        return Err(Error::new(Code::NoRecord, cause).fix(format!(
            "`agentnode discard {name}` drops all that is pending"
        )));
    };
    let record = read(state, &last.id)?;
    let mut conversation = Vec::new();
    if let Some(agent) = &session.agent {
        conversation = agents::named(state, agent)?.conversation;
    }
    let earlier = turns.pop().map(|turn| turn.id);
    // Stored first: with this alone, the next turn only gets the pending files again.
    let rewound = Rewound {
        to: Some(last.id.clone()),
        conversation,
    };
    let was_rewound = session.rewound.replace(rewound.clone());
    session.save(state)?;

    let mut files = 0;
    if last.directory.is_some() {
        let pending = pending_of_session(state, &session)?.pop();
        let scratch = state.temporary_dir()?;
        match record
            .timeline()?
            .take_back(state, &session, pending.as_ref(), scratch.path())
        {
            Ok(count) => files = count,
            Err(error) => {
                session.rewound = was_rewound;
                session.save(state)?;
                return Err(error);
            }
        }
    }
    session.taken_back.insert(last.id.clone());
    session.rewound = Some(Rewound {
        to: earlier.clone(),
        ..rewound
    });
    session.save(state)?;

    let entry = audit::Record {
        event: "rewind",
        subject: audit::Subject::Turn(&last.id),
        action: true.into(),
        reason: "done".into(),
        details: serde_json::json!({"session": session.name}),
    };
    audit::append(state, &entry)?;
    let pending = pending_of_session(state, &session)?.pop();
    Ok(TakenBack {
        turn: last.id,
        files,
        earlier,
        has_commits: pending.is_some_and(|pending| pending.has_commits()),
    })
}
