//! What reaches a command from outside while it runs.

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Control {
    Signal(Signal),
    /// Rows and columns.
    Resize((u16, u16)),
    Kill,
    /// The proper end of an idle turn. For any other it is SIGTERM.
    Stop,
}

/// With Linux's numbers, whatever the host's are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    Hangup = 1,
    Interrupt = 2,
    Quit = 3,
    User1 = 10,
    User2 = 12,
    Terminate = 15,
}

impl Control {
    /// The signal that it amounts to, if it asks for the command's end.
    pub fn as_stop(self) -> Option<Signal> {
        match self {
            Self::Signal(Signal::User1 | Signal::User2) | Self::Resize(_) => None,
            Self::Signal(signal) => Some(signal),
            Self::Kill | Self::Stop => Some(Signal::Terminate),
        }
    }
}

impl Signal {
    /// The status that a shell gives a command which this signal ended.
    pub fn exit_status(self) -> u8 {
        128 + self as u8
    }
}

/// Waits for a control that asks for an end.
pub async fn next_stop(controls: &mut mpsc::Receiver<Control>) -> Signal {
    while let Some(control) = controls.recv().await {
        if let Some(signal) = control.as_stop() {
            return signal;
        }
    }
    std::future::pending().await
}
