//! What a turn shares with those that it hands tasks to.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::approvals::Asking;

#[derive(Clone, Default)]
pub struct Lineage {
    /// How many hand-offs lie between this turn and the user.
    pub depth: usize,
    pub asking: Asking,
    family: Arc<Family>,
}

/// What one turn has seen, it can tell the others.
#[derive(Default)]
struct Family {
    hand_offs: AtomicUsize,
    saw_private: AtomicBool,
    saw_untrusted: AtomicBool,
}

impl Lineage {
    pub fn child(&self) -> Self {
        self.family.hand_offs.fetch_add(1, Relaxed);
        Self {
            depth: self.depth + 1,
            ..self.clone()
        }
    }

    /// Of all the turns together.
    pub fn hand_offs(&self) -> usize {
        self.family.hand_offs.load(Relaxed)
    }

    pub fn note_private_data(&self) {
        self.family.saw_private.store(true, Relaxed);
    }

    pub fn note_untrusted_data(&self) {
        self.family.saw_untrusted.store(true, Relaxed);
    }

    pub fn saw_private_data(&self) -> bool {
        self.family.saw_private.load(Relaxed)
    }

    pub fn saw_untrusted_data(&self) -> bool {
        self.family.saw_untrusted.load(Relaxed)
    }
}
