//! Flow control, as the receiver of one stream sees it.
//!
//! Every stream starts with a small window that is its own, so a stalled reader holds up no other.
//! A stream whose reader keeps up borrows more from a pool that all share, which bounds the total.

use std::io;

use super::codec::malformed;

/// What a sender may send on a new stream before any credit.
pub const INITIAL_WINDOW: u32 = 8 * 1024;
const MAX_WINDOW: u32 = 1024 * 1024;

pub struct Window {
    size: u32,
    /// What the sender may still send.
    open: u32,
    /// Passed on to the reader, and not yet credited.
    consumed: u32,
    borrowed: u32,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            size: INITIAL_WINDOW,
            open: INITIAL_WINDOW,
            consumed: 0,
            borrowed: 0,
        }
    }
}

impl Window {
    pub fn receive(&mut self, bytes: usize) -> io::Result<()> {
        let left = u32::try_from(bytes)
            .ok()
            .and_then(|bytes| self.open.checked_sub(bytes));
        self.open = left.ok_or_else(|| malformed("more data than the stream has credit for"))?;
        Ok(())
    }

    /// Records bytes that left the buffer, and returns the credit to send now, if any.
    pub fn consume(&mut self, bytes: usize, reader_kept_up: bool, pool: &mut u32) -> Option<u32> {
        self.consumed += bytes as u32;
        if self.consumed < self.size / 4 {
            return None;
        }
        let room = MAX_WINDOW.saturating_sub(self.size);
        // Half of what is left at most, so that late streams find some too.
        let growth = if reader_kept_up {
            self.size.min(room).min(*pool / 2)
        } else {
            0
        };
        *pool -= growth;
        self.borrowed += growth;
        let consumed = std::mem::take(&mut self.consumed);
        self.open += consumed;
        Some(consumed + self.widen(growth))
    }

    /// Enlarges the window, and returns the credit to send.
    pub fn widen(&mut self, bytes: u32) -> u32 {
        self.size += bytes;
        self.open += bytes;
        bytes
    }

    pub fn release(&self, pool: &mut u32) {
        *pool += self.borrowed;
    }
}
