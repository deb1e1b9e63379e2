//! One shard's accounts for one shuffle: what each map attempt sent, and what each partition holds.

use shardmill_base::batch::{Header, Totals};
use shardmill_base::limits::PARTITIONS_MAX;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire::{self, MapAttempt};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
struct Writer {
    pushes: u32,
    totals: Totals,
    committed: bool,
}

#[derive(Default)]
pub struct Ledger {
    writers: BTreeMap<MapAttempt, Writer>,
    partitions: BTreeMap<u32, Totals>,
    /// Set once the shuffle is frozen.
    winners: Option<BTreeSet<MapAttempt>>,
    /// The partitions' totals count the winners only.
    settled: bool,
    pub has_losers: bool,
}

fn writer_of(batch: &Header) -> MapAttempt {
    MapAttempt { map: batch.map.get(), attempt: batch.attempt.get() }
}

impl Ledger {
    /// Counts a push. False if it has arrived before.
    pub fn admit<'a>(&mut self, push: &wire::Push, batches: impl Iterator<Item = &'a Header> + Clone) -> Result<bool> {
        let writer = self.writers.entry(push.writer).or_default();
        if push.sequence < writer.pushes {
            return Ok(false);
        }
        if self.winners.is_some() || writer.committed {
            return Err(ErrorKind::Conflict.because("the shuffle takes no more batches from this attempt"));
        }
        if push.sequence > writer.pushes {
            return Err(lost(&[push.writer.map]));
        }
        if batches.clone().any(|batch| writer_of(batch) != push.writer || batch.partition >= PARTITIONS_MAX) {
            return Err(ErrorKind::Invalid.because("a batch names another writer, or a partition out of range"));
        }
        writer.pushes += 1;
        for batch in batches {
            writer.totals.add(batch);
            self.partitions.entry(batch.partition.get()).or_default().add(batch);
        }
        Ok(true)
    }

    /// Checks that everything an attempt sent has arrived.
    pub fn commit(&mut self, attempt: MapAttempt, sent: wire::Tally) -> Result<()> {
        let writer = self.writers.entry(attempt).or_default();
        if sent != writer.totals.into() {
            return Err(lost(&[attempt.map]));
        }
        writer.committed = true;
        Ok(())
    }

    /// Fixes the winning attempts. True if losers' batches must still be passed to [`Self::discount`].
    pub fn freeze(&mut self, winners: &[MapAttempt]) -> Result<bool> {
        let missing = winners.iter().filter(|winner| !self.writers.get(winner).is_some_and(|writer| writer.committed));
        let missing: Vec<_> = missing.map(|winner| winner.map).collect();
        if !missing.is_empty() {
            return Err(lost(&missing));
        }
        let winners: BTreeSet<_> = winners.iter().copied().collect();
        if *self.winners.get_or_insert_with(|| winners.clone()) != winners {
            return Err(ErrorKind::Conflict.because("the shuffle was finalized with other winners"));
        }
        self.has_losers = self.writers.iter().any(|(attempt, writer)| writer.pushes > 0 && !winners.contains(attempt));
        self.settled |= !self.has_losers;
        Ok(!self.settled)
    }

    pub fn is_loser(&self, batch: &Header) -> bool {
        self.winners.as_ref().is_some_and(|winners| !winners.contains(&writer_of(batch)))
    }

    pub fn discount(&mut self, losers_batches: &[Header]) {
        for batch in losers_batches {
            self.partitions.entry(batch.partition.get()).or_default().remove(batch);
        }
        self.settled = true;
    }

    /// What a reader of `partition` must receive. `None` until the shuffle is finalized.
    pub fn tally(&self, partition: u32) -> Option<wire::Tally> {
        self.settled.then(|| self.partitions.get(&partition).copied().unwrap_or_default().into())
    }

    pub fn partitions(&self) -> Vec<wire::PartitionTally> {
        self.partitions
            .iter()
            .map(|(&partition, &totals)| wire::PartitionTally { partition, tally: totals.into() })
            .collect()
    }
}

fn lost(maps: &[u32]) -> shardmill_base::Error {
    const NAMED_MAX: usize = 20;
    let more = if maps.len() > NAMED_MAX { format!(" and {} more", maps.len() - NAMED_MAX) } else { String::new() };
    ErrorKind::DataLost.because(format!("the output of maps {:?}{more} is lost", &maps[..maps.len().min(NAMED_MAX)]))
}
