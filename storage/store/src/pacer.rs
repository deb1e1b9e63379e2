//! Client IO outranks repair, scrubbing and rebalancing, and never starves them.

use shardmill_base::limits::{KIB, MIB};
use shardmill_shard::{Local, Runtime};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// A shard counts as serving clients for this long after one's request.
const BUSY_FOR: Duration = Duration::from_millis(200);
/// What background work gets of a shard that is serving clients. Otherwise it gets all.
const BUSY_BYTES_PER_SECOND: usize = 64 * MIB;
/// What a smaller operation counts as.
const OPERATION_BYTES_MIN: usize = 32 * KIB;

#[derive(Default)]
pub struct Pacer {
    last_client: Cell<Option<Instant>>,
    next_turn: Cell<Option<Instant>>,
}

impl Pacer {
    pub fn client_is_active(&self) {
        self.last_client.set(Some(Instant::now()));
    }

    pub fn is_busy(&self) -> bool {
        self.last_client.get().is_some_and(|last| last.elapsed() < BUSY_FOR)
    }

    /// Waits until background work may move `bytes`.
    pub async fn admit(&self, bytes: usize) {
        if self.is_busy() {
            let (now, seconds) = (Instant::now(), bytes.max(OPERATION_BYTES_MIN) as f64 / BUSY_BYTES_PER_SECOND as f64);
            let turn = self.next_turn.get().map_or(now, |turn| turn.max(now));
            self.next_turn.set(Some(turn + Duration::from_secs_f64(seconds)));
            Local::sleep(turn - now).await;
        }
    }
}
