//! What a client has learnt of the nodes: which to keep away from, and how long a read should take.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long a node that failed or lagged is the last to be read from.
const READ_GRUDGE: Duration = Duration::from_secs(10);
/// A read that takes this many times the usual goes to a second replica too.
const HEDGE_FACTOR: u32 = 5;
const HEDGE_DELAY_MIN: Duration = Duration::from_millis(25);
const HEDGE_DELAY_MAX: Duration = Duration::from_secs(1);
const FIRST_READ_TIME: Duration = Duration::from_millis(40);

#[derive(Default)]
pub(crate) struct Nodes {
    /// Each until when.
    failed_writes: Mutex<HashMap<u64, Instant>>,
    failed_reads: Mutex<HashMap<u64, Instant>>,
    usual_read_time: Mutex<Option<Duration>>,
}

impl Nodes {
    pub fn avoid(&self, node: u64, time: Duration) {
        self.failed_writes.lock().unwrap().insert(node, Instant::now() + time);
    }

    pub fn avoided(&self) -> Vec<u64> {
        let mut nodes = self.failed_writes.lock().unwrap();
        nodes.retain(|_, until| *until > Instant::now());
        nodes.keys().copied().collect()
    }

    pub fn avoid_none(&self) {
        self.failed_writes.lock().unwrap().clear();
    }

    pub fn read_badly(&self, node: u64) {
        self.failed_reads.lock().unwrap().insert(node, Instant::now() + READ_GRUDGE);
    }

    pub fn reads_badly(&self, node: u64) -> bool {
        self.failed_reads.lock().unwrap().get(&node).is_some_and(|until| *until > Instant::now())
    }

    pub fn read_took(&self, time: Duration) {
        let mut usual = self.usual_read_time.lock().unwrap();
        *usual = Some((usual.unwrap_or(FIRST_READ_TIME) * 7 + time) / 8);
    }

    pub fn hedge_delay(&self) -> Duration {
        (self.usual_read_time.lock().unwrap().unwrap_or(FIRST_READ_TIME) * HEDGE_FACTOR)
            .clamp(HEDGE_DELAY_MIN, HEDGE_DELAY_MAX)
    }
}
