//! Tracks when a client last made progress. A trickle of bytes does not count.

use tokio::time::Instant;

const STEP_BYTES: usize = 16 << 10;

pub struct Pace {
    since: Instant,
    bytes: usize,
}

impl Pace {
    pub fn new() -> Self {
        Self { since: Instant::now(), bytes: 0 }
    }

    pub fn advance(&mut self, bytes: usize) {
        self.bytes += bytes;
        if self.bytes >= STEP_BYTES {
            *self = Self::new();
        }
    }

    pub fn since(&self) -> Instant {
        self.since
    }
}
