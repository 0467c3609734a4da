//! Tells the user of a denied host as it happens, and how to allow it.

use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::broadcast;

use crate::events::{Event, Events};
use crate::policy::network::{Denial, HTTPS, Host, Pattern};

/// The names are the agent's, so it could fill the screen with them. The receipt has the rest.
const MOST_TOLD: usize = 20;

/// `chatter` are the hosts that the agent works without.
pub fn announce(events: Events, chatter: Vec<String>) -> (Events, broadcast::Sender<String>) {
    let denials = broadcast::Sender::new(MOST_TOLD);
    let sender = denials.clone();
    let told = AtomicUsize::new(0);
    let events = events.heard_by(move |turn, event| {
        let Event::Denial { host, port, reason } = event else {
            return;
        };
        let Ok(denial) = serde_json::from_value::<Denial>(reason.as_str().into()) else {
            return;
        };
        if !chatter.contains(host) && told.fetch_add(1, Ordering::Relaxed) < MOST_TOLD {
            let _ = sender.send(describe(turn, host, *port, denial));
        }
    });
    (events, denials)
}

fn describe(turn: &str, host: &str, port: Option<u16>, denial: Denial) -> String {
    let Ok(name) = Host::parse(host) else {
        return "denied a name that is not a valid host name".into();
    };
    let grant = Pattern::exact(name, port.unwrap_or(HTTPS)).as_grant();
    match denial {
        Denial::NotAllowed => {
            format!("denied {grant}; `agentnode allow {turn} {grant}` lets this turn reach it")
        }
        _ => format!("denied {grant}: {}", denial.explanation()),
    }
}
