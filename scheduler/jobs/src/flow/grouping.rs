//! The steps that bring equal keys together. All of them spill, so no key can outgrow a task's memory.

use super::{Flow, Input};
use crate::cursor::Cursor;
use crate::framing::PairFraming;
use crate::operators::{Combiner, Sorter};
use crate::{Channel, Job, Partitioner, Readable, Record, Task, Writer};
use shardmill_base::Result;
use std::sync::Arc;

/// One key's values, in no set order. Each is lent until the next is read.
pub struct Values<'a, 't, V: Record + ?Sized> {
    cursor: &'a mut Cursor<'t>,
    place: (u32, &'a [u8]),
    has_begun: bool,
    has_ended: bool,
    slot: V::Slot,
}

impl<V: Record + ?Sized> Values<'_, '_, V> {
    #[inline]
    fn advance(&mut self) -> Result<bool> {
        if std::mem::replace(&mut self.has_begun, true) && !self.has_ended {
            self.has_ended = !self.cursor.advance()? || self.cursor.place() != Some(self.place);
        }
        Ok(!self.has_ended)
    }

    #[inline]
    pub fn next_value(&mut self) -> Result<Option<&V>> {
        self.advance()?.then(|| V::decode(self.cursor.pair().1, &mut self.slot)).transpose()
    }
}

impl Job {
    fn reduce<K: Record + ?Sized, V: Record + ?Sized, K2: ?Sized, V2: ?Sized>(
        &self,
        name: &'static str,
        channel: Channel<K, V>,
        step: impl Fn(&K, &mut Values<V>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        let channel = channel.sorted();
        self.start(name, vec![channel.port()], move |task, out| {
            let (mut cursor, mut key, mut slot) = (task.cursor(&channel)?, Vec::new(), K::Slot::default());
            cursor.advance()?;
            while let Some((partition, bytes)) = cursor.place() {
                bytes.clone_into(&mut key);
                let (has_begun, has_ended, value) = <_>::default();
                let mut values =
                    Values { cursor: &mut cursor, place: (partition, &key), has_begun, has_ended, slot: value };
                step(K::decode_key(&key, &mut slot)?, &mut values, out)?;
                while values.advance()? {}
            }
            Ok(())
        })
    }
}

impl<K: Record + ?Sized, V: Record + ?Sized> Flow<K, V> {
    /// Calls `step` once for each key, with its values.
    pub fn reduce<K2: ?Sized, V2: ?Sized>(
        self,
        step: impl Fn(&K, &mut Values<V>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        let (job, channel) = self.send(Partitioner::Hash);
        job.reduce("reduce", channel, step)
    }

    /// Gives all the pairs of a key to one task, in the order of their keys within each partition.
    pub fn group(self) -> Self {
        let (job, channel) = self.send(Partitioner::Hash);
        job.flow(&channel.sorted())
    }

    /// Puts the whole flow in the order of its keys.
    pub fn sort(self) -> Self {
        let (job, channel) = self.send(Partitioner::Range);
        job.flow(&channel.sorted())
    }

    /// Sorts what each task has, with no channel.
    pub fn sort_within_task(mut self) -> Self {
        self.outline.holders += 1;
        self.then("sort", |task, input: Input<K, V>, out| {
            let (mut sorter, mut scratch) = (Sorter::<PairFraming>::new(task, None), (Vec::new(), Vec::new()));
            input.for_each_pair(|key, value| {
                sorter.push(key.encode_key(&mut scratch.0)?, value.encode(&mut scratch.1)?)
            })?;
            let (mut sorted, mut slots) = (sorter.finish()?, <(K::Slot, V::Slot)>::default());
            while sorted.advance()? {
                let (key, value) = PairFraming::parts(sorted.record());
                out.pair(K::decode_key(key, &mut slots.0)?, V::decode(value, &mut slots.1)?)?;
            }
            Ok(())
        })
    }
}

impl<K: Record + ?Sized, V: Record + Clone> Flow<K, V> {
    /// Gives each key once, with its values combined: first within each task, and then across them.
    ///
    /// `combine` must give the same result in any order and any grouping, as a sum or a maximum does.
    pub fn aggregate(self, combine: impl Fn(&mut V, &V) + Send + Sync + 'static) -> Self {
        self.combine(Partitioner::Hash, combine)
    }

    /// [`Self::aggregate`] and [`Self::sort`], through one channel.
    pub fn sort_combining(self, combine: impl Fn(&mut V, &V) + Send + Sync + 'static) -> Self {
        self.combine(Partitioner::Range, combine)
    }

    fn combine(self, partitioner: Partitioner<K>, combine: impl Fn(&mut V, &V) + Send + Sync + 'static) -> Self {
        let (Self { outline, run }, combine) = (self, Arc::new(combine));
        let (job, locally) = (outline.job.clone(), combine.clone());
        let channel = job.channel::<K, V>(partitioner);
        let written = channel.clone();
        outline.stage("combine").writes(&channel).holds(1).combines().run(move |task| {
            let (mut combiner, mut scratch) = (Combiner::new(task.state_bytes(), &*locally), Vec::new());
            run(
                task,
                &mut Writer::new(|key: &K, value: &V| {
                    let key = key.encode_key(&mut scratch)?;
                    combiner.add(key, value);
                    if combiner.is_full() { task.send_combined(&mut combiner, &written) } else { Ok(()) }
                }),
            )?;
            task.send_combined(&mut combiner, &written)
        });
        job.combined(channel, move |total, value| combine(total, value))
    }
}

impl Task {
    /// Empties a combiner of encoded keys into a channel.
    pub fn send_combined<K: ?Sized, V: Record + Clone>(
        &self,
        combiner: &mut Combiner<V, impl Fn(&mut V, &V)>,
        channel: &Channel<K, V>,
    ) -> Result<()> {
        let (mut scatter, mut scratch) = (self.scatter(channel)?, Vec::new());
        combiner.drain(|key, value| {
            let value = value.encode(&mut scratch)?;
            self.check_length(key, value).and_then(|()| scatter.write_pair(key, value))
        })
    }
}

impl Job {
    /// The second half of [`Flow::aggregate`], for a channel that a stage has written.
    pub fn combined<K: Record + ?Sized, V: Record + Clone>(
        &self,
        channel: Channel<K, V>,
        combine: impl Fn(&mut V, &V) + Send + Sync + 'static,
    ) -> Flow<K, V> {
        self.reduce("aggregate", channel, move |key, values, out| {
            let mut total = values.next_value()?.expect("a key has a value").clone();
            while let Some(value) = values.next_value()? {
                combine(&mut total, value);
            }
            out.pair(key, &total)
        })
    }
}
