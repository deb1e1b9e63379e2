//! Sorts any amount of records within a task's memory: in one go if they fit, and otherwise in runs that it merges.

use super::key_order::{BYTES_PER_RECORD, KeyOrder};
use crate::framing::{Framing, PairFraming};
use crate::partition::Sequence;
use crate::stash::Stash;
use crate::{Partition, Task};
use bytes::Bytes;
use shardmill_base::Result;
use shardmill_base::limits::MIB;
use std::cmp::Ordering;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::{marker::PhantomData, sync::Arc};

/// Leaves record numbers short enough to pack beside their keys.
const RUN_BYTES_MAX: usize = 2048 * MIB;
/// A run being merged holds the reply that it is reading and the next.
const REPLIES_PER_RUN: usize = 2;

/// Orders keys, given as their bytes.
pub type Comparator = Arc<dyn Fn(&[u8], &[u8]) -> Ordering + Send + Sync>;

/// Takes records in any order. It keeps within [`Task::state_bytes`].
pub struct Sorter<'t, F> {
    task: &'t Task,
    compare: Option<Comparator>,
    held: Vec<Bytes>,
    held_records: usize,
    held_bytes: usize,
    /// Records that came one by one, and how many.
    pending: (Vec<u8>, usize),
    runs: Vec<Stash<'t>>,
    longest_record: usize,
    framing: PhantomData<F>,
}

/// Records in the order of their keys. Those with equal keys come in no set order.
pub struct Sorted<'t, F> {
    /// It points into `_held`, and is dropped first.
    order: KeyOrder<'t>,
    position: usize,
    current: &'t [u8],
    _held: Vec<Bytes>,
    heads: BinaryHeap<Head<'t, F>>,
    _runs: Vec<Stash<'t>>,
}

/// A run's unread records. The one whose first is least is the greatest.
struct Head<'t, F>(Box<Sequence<'t, F>>, Option<Comparator>);

impl<'t, F: Framing> Sorter<'t, F> {
    /// Without `compare`, keys go in byte order.
    pub fn new(task: &'t Task, compare: Option<Comparator>) -> Self {
        let (held, held_records, held_bytes, pending, runs, longest_record, framing) = <_>::default();
        Self { task, compare, held, held_records, held_bytes, pending, runs, longest_record, framing }
    }

    /// Sorts what is left of a partition.
    pub fn sort(mut self, partition: &mut Partition) -> Result<Sorted<'t, F>> {
        partition.try_for_each(|batch| batch.and_then(|batch| self.add(batch.records, batch.count)))?;
        self.finish()
    }

    fn memory(&self) -> usize {
        self.task.state_bytes().min(RUN_BYTES_MAX)
    }

    /// Takes `count` whole records.
    pub fn add(&mut self, records: Bytes, count: usize) -> Result<()> {
        let cost = records.len() + count * BYTES_PER_RECORD + size_of::<Bytes>();
        if self.held_bytes + cost > self.memory() && !self.held.is_empty() {
            let sorted = self.sort_held();
            self.set_aside(sorted)?;
        }
        self.held.push(records);
        (self.held_records, self.held_bytes) = (self.held_records + count, self.held_bytes + cost);
        Ok(())
    }

    fn sort_held(&mut self) -> Sorted<'t, F> {
        let (held, count) = (std::mem::take(&mut self.held), std::mem::take(&mut self.held_records));
        self.held_bytes = 0;
        // SAFETY: what a `Bytes` points at neither moves nor changes. `Sorted` owns them all, and lends the slices out
        // only for as long as it is borrowed itself.
        let batches = held.iter().map(|batch| unsafe { std::slice::from_raw_parts(batch.as_ptr(), batch.len()) });
        let order = KeyOrder::new::<F>(batches, count, self.compare.as_ref());
        Sorted { order, position: 0, current: &[], _held: held, heads: BinaryHeap::new(), _runs: Vec::new() }
    }

    fn set_aside(&mut self, mut sorted: Sorted<'t, F>) -> Result<()> {
        let mut run = self.task.stash()?;
        while sorted.advance()? {
            self.longest_record = self.longest_record.max(sorted.record().len());
            run.write(sorted.record())?;
        }
        run.close().map(|()| self.runs.push(run))
    }

    fn merge(&self, runs: Vec<Stash<'t>>) -> Result<Sorted<'t, F>> {
        let mut heads = BinaryHeap::new();
        for run in &runs {
            let mut records = Box::new(run.read());
            heads.extend(records.advance()?.then(|| Head(records, self.compare.clone())));
        }
        Ok(Sorted { order: KeyOrder::default(), position: 0, current: &[], _held: Vec::new(), heads, _runs: runs })
    }

    pub fn finish(mut self) -> Result<Sorted<'t, F>> {
        self.add_pending()?;
        let last = self.sort_held();
        if self.runs.is_empty() {
            return Ok(last);
        }
        self.set_aside(last)?;
        let fan_in = (self.memory() / (REPLIES_PER_RUN * (self.task.stash_batch_bytes() + self.longest_record))).max(2);
        tracing::debug!(runs = self.runs.len(), fan_in, "merging records that exceed the task's memory");
        while self.runs.len() > fan_in {
            let group = self.runs.drain(..fan_in.min(self.runs.len() - fan_in + 1)).collect();
            self.merge(group).and_then(|merged| self.set_aside(merged))?;
        }
        let runs = std::mem::take(&mut self.runs);
        self.merge(runs)
    }

    fn add_pending(&mut self) -> Result<()> {
        let (records, count) = std::mem::take(&mut self.pending);
        if count == 0 { Ok(()) } else { self.add(records.into_boxed_slice().into(), count) }
    }
}

impl Sorter<'_, PairFraming> {
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        PairFraming::append(key, value, &mut self.pending.0);
        self.pending.1 += 1;
        if self.pending.0.len() < self.task.stash_batch_bytes() { Ok(()) } else { self.add_pending() }
    }
}

impl<F: Framing> Sorted<'_, F> {
    /// Moves to the next record, which at first is the least. False once there is none.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        self.position += 1;
        match self.order.get(self.position - 1) {
            Some(record) => self.current = record,
            None => return self.advance_merge(),
        }
        Ok(true)
    }

    fn advance_merge(&mut self) -> Result<bool> {
        if let Some(mut least) = self.heads.peek_mut().filter(|_| self.position > 1)
            && !least.0.advance()?
        {
            PeekMut::pop(least);
        }
        Ok(!self.heads.is_empty())
    }

    /// With its framing.
    #[inline]
    pub fn record(&self) -> &[u8] {
        self.heads.peek().map_or(self.current, |least| least.0.record())
    }
}

impl<F: Framing> Ord for Head<'_, F> {
    fn cmp(&self, other: &Self) -> Ordering {
        let [a, b] = [other, self].map(|head| F::key(head.0.record()));
        self.1.as_ref().map_or_else(|| a.cmp(b), |compare| compare(a, b))
    }
}

impl<F: Framing> PartialOrd for Head<'_, F> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<F: Framing> PartialEq for Head<'_, F> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<F: Framing> Eq for Head<'_, F> {}
