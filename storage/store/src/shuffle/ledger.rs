//! One shard's accounts for one shuffle: what each map attempt sent, and what each partition holds.

use shardmill_base::batch::{Header, Totals};
use shardmill_base::limits::PARTITIONS_MAX;
use shardmill_base::{Error, ErrorKind, Result};
use shardmill_rpc::wire::{self, MapAttempt};
use std::collections::BTreeMap;

const PAGE_PARTITIONS: usize = 64;
/// With its share of the map that holds it.
const BYTES_PER_WRITER: usize = 2 * size_of::<(MapAttempt, Writer)>();
const BYTES_PER_PUSH: usize = 2 * size_of::<(u32, Totals)>();

#[derive(Default)]
struct Writer {
    nonce: u64,
    /// By sequence number, in order. They are forgotten at the commit.
    pushes: Vec<(u32, Totals)>,
    has_batches: bool,
    commit: Option<Commit>,
    is_winner: bool,
}

struct Commit {
    totals: Totals,
    workers: u32,
    /// The pushes that are here, and that count on another worker.
    void: Vec<u32>,
}

#[derive(Clone, Copy, Default)]
struct Held {
    totals: Totals,
    /// With headers and losers.
    stored_bytes: u64,
    loser_bytes: u64,
}

#[derive(Clone, Default)]
pub struct Partitions(BTreeMap<usize, Box<[Held; PAGE_PARTITIONS]>>);

#[derive(Default)]
pub struct Ledger {
    writers: BTreeMap<MapAttempt, Writer>,
    open_pushes: usize,
    pub partitions: Partitions,
    /// Set once the shuffle is frozen.
    winners_digest: Option<u64>,
    /// The partitions' totals count the winners only.
    pub is_settled: bool,
    pub has_losers: bool,
}

fn attempt_of(batch: &Header) -> MapAttempt {
    MapAttempt { map: batch.map.get(), attempt: batch.attempt.get() }
}

fn lost(map: u32) -> Error {
    ErrorKind::DataLost.because(format!("the output of map {map} is lost"))
}

impl Partitions {
    fn get(&self, partition: u32) -> Held {
        let (page, place) = (partition as usize / PAGE_PARTITIONS, partition as usize % PAGE_PARTITIONS);
        self.0.get(&page).map_or_else(Held::default, |page| page[place])
    }

    fn of(&mut self, batch: &Header) -> &mut Held {
        let partition = batch.partition.get() as usize;
        let page = self.0.entry(partition / PAGE_PARTITIONS).or_insert_with(|| Box::new([<_>::default(); _]));
        &mut page[partition % PAGE_PARTITIONS]
    }

    pub fn discount(&mut self, loser: &Header) {
        let held = self.of(loser);
        held.totals.remove(loser);
        held.loser_bytes += loser.batch_bytes() as u64;
    }

    pub fn tally(&self, partition: u32) -> wire::Tally {
        self.get(partition).totals.into()
    }

    pub fn stored_bytes(&self, partition: u32) -> u64 {
        self.get(partition).stored_bytes
    }

    pub fn frozen(&self) -> wire::Frozen {
        let all = self.0.iter().flat_map(|(page, held)| ((page * PAGE_PARTITIONS) as u32..).zip(held.iter()));
        let filled = all.filter(|(_, held)| held.totals != Totals::default());
        wire::Frozen {
            spilled_bytes: 0,
            stored_bytes: filled.clone().map(|(_, held)| held.stored_bytes.saturating_sub(held.loser_bytes)).sum(),
            partitions: filled
                .map(|(partition, it)| wire::PartitionTally { partition, tally: it.totals.into() })
                .collect(),
        }
    }
}

impl Ledger {
    pub fn memory_bytes(&self) -> usize {
        self.writers.len() * BYTES_PER_WRITER
            + self.open_pushes * BYTES_PER_PUSH
            + self.partitions.0.len() * size_of::<[Held; PAGE_PARTITIONS]>()
    }

    pub fn is_frozen(&self) -> bool {
        self.winners_digest.is_some()
    }

    fn writer(&mut self, wire::Writer { attempt, nonce }: wire::Writer) -> Result<&mut Writer> {
        let is_frozen = self.is_frozen();
        let cause = match self.writers.entry(attempt).or_insert_with(|| Writer { nonce, ..Writer::default() }) {
            writer if writer.nonce != nonce => "another writer has used it; give each attempt a number of its own",
            writer if is_frozen && !writer.is_winner => "the shuffle has been finalized without it",
            writer => return Ok(writer),
        };
        Err(ErrorKind::Conflict.because(format!("attempt {} of map {}: {cause}", attempt.attempt, attempt.map)))
    }

    /// Counts a push. `None` if it has arrived before, and otherwise the partitions that it has found oversized.
    pub fn admit(&mut self, push: &wire::Push, batches: &[Header]) -> Result<Option<Vec<u32>>> {
        let is_its_own = |it: &Header| (attempt_of(it), it.sequence.get()) == (push.writer, push.sequence);
        if !batches.iter().all(|batch| is_its_own(batch) && batch.partition < PARTITIONS_MAX) {
            return Err(ErrorKind::Invalid.because("a batch names another push, or a partition out of range"));
        }
        let writer = self.writer(wire::Writer { attempt: push.writer, nonce: push.nonce })?;
        if writer.commit.is_some() {
            return Err(ErrorKind::Conflict.because("the attempt has been committed"));
        }
        let Err(place) = writer.pushes.binary_search_by_key(&push.sequence, |it| it.0) else { return Ok(None) };
        let mut totals = Totals::default();
        batches.iter().for_each(|batch| totals.add(batch));
        writer.pushes.insert(place, (push.sequence, totals));
        writer.has_batches = true;
        self.open_pushes += 1;
        let count = |batch: &Header| {
            let held = self.partitions.of(batch);
            held.totals.add(batch);
            held.stored_bytes += batch.batch_bytes() as u64;
            (push.split_bytes > 0 && held.stored_bytes > push.split_bytes).then(|| batch.partition.get())
        };
        Ok(Some(batches.iter().filter_map(count).collect()))
    }

    /// Checks that everything an attempt sent here has arrived.
    pub fn commit(&mut self, commit: &wire::CommitMap) -> Result<()> {
        let writer = self.writer(commit.writer)?;
        if writer.commit.is_some() {
            return Ok(());
        }
        let (mut totals, mut void) = (Totals::default(), Vec::new());
        for &(sequence, push) in &writer.pushes {
            if commit.void.contains(&sequence) { void.push(sequence) } else { totals.merge(push) }
        }
        if commit.tally != totals.into() {
            return Err(lost(commit.writer.attempt.map));
        }
        writer.commit = Some(Commit { totals, workers: commit.workers, void });
        self.open_pushes -= std::mem::take(&mut writer.pushes).len();
        Ok(())
    }

    pub fn survey(&self, winners: &[MapAttempt]) -> Vec<wire::CommittedMap> {
        let find = |&attempt: &MapAttempt| {
            let Writer { nonce, commit, .. } = self.writers.get(&attempt)?;
            Some(wire::CommittedMap {
                writer: wire::Writer { attempt, nonce: *nonce },
                workers: commit.as_ref()?.workers,
            })
        };
        winners.iter().filter_map(find).collect()
    }

    /// Fixes the winning attempts. Unless it is then settled, the losers must be discounted.
    pub fn freeze(&mut self, freeze: &wire::FreezeShuffle) -> Result<()> {
        let is_missing = |winner: &&MapAttempt| self.writers.get(winner).is_none_or(|writer| writer.commit.is_none());
        freeze.winners.iter().find(is_missing).map_or(Ok(()), |winner| Err(lost(winner.map)))?;
        if *self.winners_digest.get_or_insert(freeze.winners_digest) != freeze.winners_digest {
            return Err(wire::other_winners());
        }
        freeze.winners.iter().for_each(|winner| self.writers.get_mut(winner).expect("found above").is_winner = true);
        let has_void = |writer: &Writer| writer.commit.as_ref().is_some_and(|commit| !commit.void.is_empty());
        self.has_losers = self.writers.values().any(|it| it.has_batches && (!it.is_winner || has_void(it)));
        self.is_settled |= !self.has_losers;
        Ok(())
    }

    /// Takes the partitions' totals without the losers, if they add up to what the winners committed.
    pub fn settle(&mut self, partitions: Partitions) -> Result<()> {
        let (mut committed, mut left) = (Totals::default(), Totals::default());
        self.writers
            .values()
            .filter(|it| it.is_winner)
            .flat_map(|it| &it.commit)
            .for_each(|it| committed.merge(it.totals));
        partitions.0.values().flat_map(|page| page.iter()).for_each(|held| left.merge(held.totals));
        if committed != left {
            return Err(ErrorKind::Corrupt.because("a spill is damaged"));
        }
        (self.partitions, self.is_settled) = (partitions, true);
        Ok(())
    }

    /// Of a frozen shuffle.
    pub fn is_loser(&self, batch: &Header) -> bool {
        let counts = |commit: &Commit| !commit.void.contains(&batch.sequence.get());
        let is_winner = |writer: &Writer| writer.is_winner && writer.commit.as_ref().is_some_and(counts);
        self.has_losers && !self.writers.get(&attempt_of(batch)).is_some_and(is_winner)
    }
}
