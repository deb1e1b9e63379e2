//! Reads a task's share of a channel, sorted if it must be.

use crate::framing::PairFraming;
use crate::operators::{Comparator, Sorted, Sorter};
use crate::partition::Sequence;
use crate::reader::{Readable, Reader, Records};
use crate::stage::Port;
use crate::{Channel, Record, Task};
use shardmill_base::Result;

/// A task's share of a channel, as encoded keys and values.
pub(crate) struct Cursor<'t> {
    task: &'t Task,
    unsorted: Sequence<'t, PairFraming>,
    /// Whether each partition is sorted, and how.
    sorts: Option<Option<Comparator>>,
    sorted: Option<Sorted<'t, PairFraming>>,
    pub has_ended: bool,
}

impl Task {
    pub(crate) fn cursor<K: ?Sized, V: ?Sized>(&self, channel: &Channel<K, V>) -> Result<Cursor<'_>> {
        let (unsorted, sorts) =
            (Sequence::new(self.partitions(channel)?), channel.is_sorted.then(|| channel.compare.clone()));
        Ok(Cursor { task: self, unsorted, sorts, sorted: None, has_ended: false })
    }
}

impl Cursor<'_> {
    /// Moves to the next record, which at first is the first. False once there is none.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        self.task.keep_alive()?;
        while !self.has_ended {
            let has_next = match (&mut self.sorted, &self.sorts) {
                (Some(sorted), _) => sorted.advance()?,
                (None, None) => self.unsorted.advance()?,
                (None, Some(compare)) => self
                    .sorted
                    .insert(Sorter::new(self.task, compare.clone()).sort(&mut self.unsorted.partition)?)
                    .advance()?,
            };
            if has_next {
                return Ok(true);
            }
            (self.sorted, self.has_ended) = (None, !self.unsorted.partition.advance()?);
        }
        Ok(false)
    }

    #[inline]
    pub fn record(&self) -> &[u8] {
        self.sorted.as_ref().map_or_else(|| self.unsorted.record(), Sorted::record)
    }

    #[inline]
    pub fn pair(&self) -> (&[u8], &[u8]) {
        PairFraming::parts(self.record())
    }

    /// The partition and the key, which rise together. `None` at the end.
    #[inline]
    pub fn place(&self) -> Option<(u32, &[u8])> {
        (!self.has_ended).then(|| (self.unsorted.partition.index(), self.pair().0))
    }
}

impl<K: Record + ?Sized, V: Record + ?Sized> Records<K, V> for (Cursor<'_>, K::Slot, V::Slot) {
    fn next(&mut self) -> Result<Option<(&K, &V)>> {
        let Some((key, value)) = self.0.advance()?.then(|| self.0.pair()) else { return Ok(None) };
        Ok(Some((K::decode_key(key, &mut self.1)?, V::decode(value, &mut self.2)?)))
    }
}

impl<K: Record + ?Sized, V: Record + ?Sized> Readable for Channel<K, V> {
    type Key = K;
    type Value = V;

    fn port(&self) -> Port {
        Port::Channel { id: self.id, is_sorted: self.is_sorted }
    }

    fn open<'t>(&self, task: &'t Task) -> Result<Reader<'t, K, V>> {
        Ok(Reader { task, records: Box::new((task.cursor(self)?, K::Slot::default(), V::Slot::default())) })
    }
}
