//! Who has the terminal: the command, or a question of ours.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::modes::{Interlude, Modes};

/// Held for each read from the terminal and each write to it, so that a question can have it alone.
pub(super) static KEYS: Mutex<()> = Mutex::new(());
pub(super) static SCREEN: LazyLock<Mutex<Modes>> = LazyLock::new(Mutex::default);

pub(super) fn hold<T>(part: &'static Mutex<T>) -> MutexGuard<'static, T> {
    part.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Until this is dropped, no command's output is shown, and no key reaches one.
pub struct Floor {
    screen: MutexGuard<'static, Modes>,
    _keys: MutexGuard<'static, ()>,
}

impl Floor {
    pub fn interlude(&self) -> Interlude {
        self.screen.interlude()
    }
}

pub fn take_the_floor() -> Floor {
    Floor {
        screen: hold(&SCREEN),
        _keys: hold(&KEYS),
    }
}
