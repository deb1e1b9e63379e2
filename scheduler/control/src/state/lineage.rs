//! Which blocks this state's own history has named. No other is ever deleted as an orphan.
//!
//! A state that starts empty, or from an old copy, knows neither the reigns that came after it nor the leases that
//! were granted after it.

use serde::{Deserialize, Serialize};
use shardmill_base::{BlockId, ErrorKind, Result, Token};
use shardmill_rpc::wire;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// Random, so that nodes can tell this control plane from one that started empty in its place.
    /// The first is its own. The rest are those of the planes that it was restored over.
    histories: Vec<u64>,
    reign: Option<u32>,
    /// Each earlier reign, and the last lease that was granted in it.
    past_reigns: BTreeMap<u32, Token>,
    /// The leases that were open in a backup. Their files may have been closed after it.
    interrupted: BTreeSet<Token>,
}

impl Lineage {
    /// A serial is its reign, then a counter. So it is new without being logged.
    pub fn serial(reign: u32, count: u32) -> u64 {
        u64::from(reign) << u32::BITS | u64::from(count)
    }

    pub fn is_founded(&self) -> bool {
        !self.histories.is_empty()
    }

    /// Zero until it is founded.
    pub fn history(&self) -> u64 {
        self.histories.first().copied().unwrap_or(0)
    }

    pub fn includes(&self, history: u64) -> bool {
        self.histories.contains(&history)
    }

    pub fn reign(&self) -> Option<u32> {
        self.reign
    }

    pub fn begin_reign(&mut self, begin: &wire::BeginReign, last_lease: Token) -> Result<()> {
        if self.reign == Some(begin.reign) || self.past_reigns.contains_key(&begin.reign) {
            return Err(ErrorKind::Conflict.because("that reign has been used"));
        }
        self.past_reigns.extend(self.reign.replace(begin.reign).map(|ended| (ended, last_lease)));
        self.histories.extend((!self.is_founded()).then_some(begin.history));
        Ok(())
    }

    /// Makes a backup's lineage take the place of `replaced`.
    pub fn resume(&mut self, replaced: &Self, last_lease: Token, open_leases: impl Iterator<Item = Token>) {
        self.past_reigns.extend(self.reign.take().map(|ended| (ended, last_lease)));
        self.interrupted.extend(open_leases);
        let others: Vec<_> = replaced.histories.iter().filter(|&&history| !self.includes(history)).collect();
        self.histories.extend(others);
    }

    pub fn has_named(&self, block: BlockId) -> bool {
        let reign = (block.serial >> u32::BITS) as u32;
        let is_past = || self.past_reigns.get(&reign).is_some_and(|&last_lease| block.owner <= last_lease);
        (self.reign == Some(reign) || is_past()) && !self.interrupted.contains(&block.owner)
    }
}
