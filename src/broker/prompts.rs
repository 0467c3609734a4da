//! Holds the model call that begins a new prompt, while the turn takes the user's edits in.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

/// After this the call goes on, and the edits come a little late.
const HELD_FOR: Duration = Duration::from_secs(30);

/// The call goes on when the sender that the listener gets is dropped.
#[derive(Clone)]
pub struct PromptListener(mpsc::Sender<oneshot::Sender<()>>);

impl PromptListener {
    pub fn new() -> (Self, mpsc::Receiver<oneshot::Sender<()>>) {
        let (sender, prompts) = mpsc::channel(16);
        (Self(sender), prompts)
    }

    pub(super) async fn tell(&self) {
        let (hold, released) = oneshot::channel();
        if self.0.try_send(hold).is_ok() {
            let _ = tokio::time::timeout(HELD_FOR, released).await;
        }
    }
}
