//! The signals that reach the runner.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal as Host;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::sandbox::{Control, Signal};
use crate::terminal::terminal_size;

const FORWARDED: [(Host, Signal); 6] = [
    (Host::HUP, Signal::Hangup),
    (Host::INT, Signal::Interrupt),
    (Host::QUIT, Signal::Quit),
    (Host::USR1, Signal::User1),
    (Host::USR2, Signal::User2),
    (Host::TERM, Signal::Terminate),
];

static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn on(number: Host, action: impl Fn() + Send + 'static) {
    if let Ok(mut arrivals) = signal(SignalKind::from_raw(number.as_raw())) {
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                WAS_INTERRUPTED.fetch_or(number == Host::INT, Ordering::Relaxed);
                action();
            }
        });
    }
}

/// From here on, no signal but SIGKILL ends this process: they go to the turn instead.
pub fn forward() -> mpsc::Receiver<Control> {
    let (sender, controls) = mpsc::channel(16);
    for (number, signal) in FORWARDED {
        // `nohup` asks for a hang-up to be ignored, by the command too.
        if number == Host::HUP && is_ignored(number) {
            continue;
        }
        let sender = sender.clone();
        on(number, move || _ = sender.try_send(Control::Signal(signal)));
    }
    on(Host::WINCH, move || {
        _ = sender.try_send(Control::Resize(terminal_size(io::stdout())))
    });
    controls
}

/// For work that must clean up before it ends.
pub fn on_stop() -> CancellationToken {
    let stop = CancellationToken::new();
    for number in [Host::HUP, Host::INT, Host::TERM]
        .into_iter()
        .filter(|number| !is_ignored(*number))
    {
        let stop = stop.clone();
        on(number, move || stop.cancel());
    }
    stop
}

/// Lets a short piece of work that changes the user's files run to its end.
pub fn hold_off() {
    for number in [Host::HUP, Host::INT, Host::TERM] {
        on(number, || ());
    }
}

/// Ends this process by SIGINT, if it got one. A shell goes on with its script unless its child
/// died that way.
pub fn raise_interrupt_again() {
    if WAS_INTERRUPTED.load(Ordering::Relaxed) {
        // SAFETY: plain system calls, with no pointer.
        unsafe {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            libc::raise(libc::SIGINT);
        }
    }
}

pub async fn interrupt() {
    let _ = tokio::signal::ctrl_c().await;
    WAS_INTERRUPTED.store(true, Ordering::Relaxed);
}

fn is_ignored(number: Host) -> bool {
    // SAFETY: with no new action, `sigaction` only fills in `current`, for which all zeros is
    // valid.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number.as_raw(), std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
