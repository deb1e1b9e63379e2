//! Joins: through two sorted channels, or by giving every task all of the smaller side.

use super::Flow;
use crate::cursor::Cursor;
use crate::framing::{Framing, PairFraming};
use crate::stash::Stash;
use crate::{Partition, Partitioner, Readable, Record, Task, Writer};
use bytes::Bytes;
use shardmill_base::{ErrorKind, Result};

/// What a broadcast's record costs beyond its bytes, with room for the table to double.
const ENTRY_BYTES: usize = 128;

/// One key's records of the right side. They go to a stash once they are too many to hold.
struct Matches<'t> {
    task: &'t Task,
    held: Vec<u8>,
    stash: Option<Stash<'t>>,
}

impl Matches<'_> {
    /// Takes the records at `place`.
    fn gather(&mut self, right: &mut Cursor, place: (u32, &[u8])) -> Result<()> {
        self.held.clear();
        self.stash = None;
        while right.place() == Some(place) {
            if self.stash.is_none() && self.held.len() > self.task.state_bytes() / 2 {
                self.stash = Some(self.task.stash()?);
            }
            match &mut self.stash {
                Some(stash) => stash.write(right.record())?,
                None => self.held.extend_from_slice(right.record()),
            }
            right.advance()?;
        }
        self.stash.as_mut().map_or(Ok(()), Stash::close)
    }

    fn for_each(&self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        PairFraming::split(&self.held).try_for_each(|record| visit(PairFraming::parts(record).1))?;
        if let Some(mut stashed) = self.stash.as_ref().map(Stash::read::<PairFraming>) {
            while stashed.advance()? {
                visit(PairFraming::parts(stashed.record()).1)?;
            }
        }
        Ok(())
    }
}

type Values<'a> = [Option<&'a [u8]>; 2];

/// Visits each pair of values that share a key, and with `keeps` each value of that side which has no partner.
fn merge(
    task: &Task,
    mut sides: [Cursor; 2],
    keeps: [bool; 2],
    mut visit: impl FnMut(&[u8], Values) -> Result<()>,
) -> Result<()> {
    let (mut matches, mut key) = (Matches { task, held: Vec::new(), stash: None }, Vec::new());
    sides.iter_mut().try_for_each(|side| side.advance().map(drop))?;
    loop {
        let alone = match sides.each_ref().map(Cursor::place) {
            [None, None] => return Ok(()),
            [Some(left), Some(right)] if left == right => {
                left.1.clone_into(&mut key);
                let (place, [left, right]) = ((left.0, &key[..]), &mut sides);
                matches.gather(right, place)?;
                while left.place() == Some(place) {
                    matches.for_each(|value| visit(&key, [Some(left.pair().1), Some(value)]))?;
                    left.advance()?;
                }
                continue;
            }
            [Some(left), Some(right)] => usize::from(right < left),
            [left, _] => usize::from(left.is_none()),
        };
        if keeps[alone] {
            let (key, value) = sides[alone].pair();
            visit(key, [0, 1].map(|side| (side == alone).then_some(value)))?;
        }
        sides[alone].advance()?;
    }
}

/// A broadcast's values, by key.
type Table = foldhash::HashMap<Bytes, Vec<Bytes>>;

fn load_table(partition: &mut Partition, memory: usize) -> Result<Table> {
    let (mut table, mut bytes) = (Table::default(), 0);
    for batch in partition {
        let batch = batch?;
        bytes += batch.records.len() + batch.count * (ENTRY_BYTES + size_of::<Bytes>());
        if bytes > memory {
            let cause = "the right side of a broadcast join does not fit in a task's memory; join without a broadcast";
            return Err(ErrorKind::Invalid.because(cause));
        }
        // A copy, so that it does not keep the reply around it.
        let records = Bytes::copy_from_slice(&batch.records);
        for (key, value) in PairFraming::split(&records).map(PairFraming::parts) {
            table.entry(records.slice_ref(key)).or_insert_with(|| Vec::with_capacity(1)).push(records.slice_ref(value));
        }
    }
    Ok(table)
}

impl<K: Record + ?Sized, L: Record + ?Sized> Flow<K, L> {
    /// Calls `step` for each two values, one of each side, that share a key.
    pub fn join<R: Record + ?Sized, K2: ?Sized, V2: ?Sized>(
        self,
        right: Flow<K, R>,
        step: impl Fn(&K, &L, &R, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        self.merge(right, [false, false], move |key, left, right, out| {
            left.zip(right).map_or(Ok(()), |(l, r)| step(key, l, r, out))
        })
    }

    /// Like [`Self::join`], and for each of its own values that has no partner.
    pub fn left_join<R: Record + ?Sized, K2: ?Sized, V2: ?Sized>(
        self,
        right: Flow<K, R>,
        step: impl Fn(&K, &L, Option<&R>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        self.merge(right, [true, false], move |key, left, right, out| {
            left.map_or(Ok(()), |left| step(key, left, right, out))
        })
    }

    /// Like [`Self::join`], and for each value of either side that has no partner.
    pub fn outer_join<R: Record + ?Sized, K2: ?Sized, V2: ?Sized>(
        self,
        right: Flow<K, R>,
        step: impl Fn(&K, Option<&L>, Option<&R>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        self.merge(right, [true, true], step)
    }

    fn merge<R: Record + ?Sized, K2: ?Sized, V2: ?Sized>(
        self,
        right: Flow<K, R>,
        keeps: [bool; 2],
        step: impl Fn(&K, Option<&L>, Option<&R>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        let ((job, left), (_, right)) = (self.send(Partitioner::Hash), right.send(Partitioner::Hash));
        let (left, right) = (left.sorted(), right.sorted());
        let mut joined = job.start("join", vec![left.port(), right.port()], move |task, out| {
            let mut slots = <(K::Slot, L::Slot, R::Slot)>::default();
            merge(task, [task.cursor(&left)?, task.cursor(&right)?], keeps, |key, [left, right]| {
                let left = left.map(|bytes| L::decode(bytes, &mut slots.1)).transpose()?;
                let right = right.map(|bytes| R::decode(bytes, &mut slots.2)).transpose()?;
                task.keep_alive().and_then(|()| step(K::decode_key(key, &mut slots.0)?, left, right, out))
            })
        });
        joined.outline.holders += 1;
        joined
    }
}

impl<K: Record + ?Sized, L: ?Sized + 'static> Flow<K, L> {
    /// Like [`Self::join`], for a `right` that fits in a task's memory. This side crosses no channel.
    pub fn broadcast_join<R: Record + ?Sized, K2: ?Sized, V2: ?Sized>(
        self,
        right: Flow<K, R>,
        step: impl Fn(&K, &L, &R, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        self.broadcast_left_join(right, move |key, left, right, out| {
            right.map_or(Ok(()), |right| step(key, left, right, out))
        })
    }

    /// Like [`Self::left_join`], by broadcast.
    pub fn broadcast_left_join<R: Record + ?Sized, K2: ?Sized, V2: ?Sized>(
        mut self,
        right: Flow<K, R>,
        step: impl Fn(&K, &L, Option<&R>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        let (_, right) = right.send(Partitioner::Broadcast);
        self.outline.ports.push(right.port());
        self.outline.holders += 1;
        self.then("broadcast join", move |task, input, out| {
            let table = task.load_once(right.id, |partition| load_table(partition, task.state_bytes()))?;
            let (mut scratch, mut slot) = (Vec::new(), R::Slot::default());
            input.for_each_pair(|key, left| match table.get(key.encode_key(&mut scratch)?) {
                Some(values) => {
                    values.iter().try_for_each(|value| step(key, left, Some(R::decode(value, &mut slot)?), out))
                }
                None => step(key, left, None, out),
            })
        })
    }
}
