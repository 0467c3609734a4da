//! The signals that reach the runner.

use std::io;

use rustix::process::Signal as Host;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::console;
use crate::turn::{Control, Signal, terminal_size};

const FORWARDED: [(Host, Signal); 6] = [
    (Host::HUP, Signal::Hangup),
    (Host::INT, Signal::Interrupt),
    (Host::QUIT, Signal::Quit),
    (Host::USR1, Signal::User1),
    (Host::USR2, Signal::User2),
    (Host::TERM, Signal::Terminate),
];

fn on(number: Host, action: impl Fn() + Send + 'static) {
    if let Ok(mut arrivals) = signal(SignalKind::from_raw(number.as_raw())) {
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                action();
            }
        });
    }
}

/// From here on, no signal but SIGKILL ends this process: they go to the turn instead.
pub fn forward() -> mpsc::Receiver<Control> {
    let (sender, controls) = mpsc::channel(16);
    // `nohup` asks for a hang-up to be ignored, by the command too.
    for (number, signal) in FORWARDED.into_iter().filter(|(number, _)| *number != Host::HUP || !is_ignored(Host::HUP)) {
        let sender = sender.clone();
        on(number, move || _ = sender.try_send(Control::Signal(signal)));
    }
    on(Host::WINCH, move || _ = sender.try_send(Control::Resize(terminal_size(io::stdout()))));
    // The guest would take a stopped runner for a dead one, and the turn's changes would be lost.
    on(Host::TSTP, || console::say("a turn can't be suspended; Ctrl-C ends it and keeps its changes"));
    controls
}

/// For work that must tidy up before it ends.
pub fn on_stop() -> CancellationToken {
    let stop = CancellationToken::new();
    for number in [Host::HUP, Host::INT, Host::TERM].into_iter().filter(|number| !is_ignored(*number)) {
        let stop = stop.clone();
        on(number, move || stop.cancel());
    }
    stop
}

/// Lets a short piece of work that changes the user's files run to its end.
pub fn hold_off() {
    [Host::HUP, Host::INT, Host::TERM].into_iter().for_each(|number| on(number, || ()));
}

fn is_ignored(number: Host) -> bool {
    // SAFETY: with no new action, `sigaction` only fills in `current`, for which all zeros is valid.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number.as_raw(), std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
