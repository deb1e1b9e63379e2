//! A task's channels as batches of bytes, and the stash where it sets records aside.

use crate::framing::{Framing, PairFraming};
use crate::graph::Routing;
use crate::operators::{Ranges, Sampler};
use crate::output::Exclusive;
use crate::{Batch, Channel, Task};
use bytes::Bytes;
use shardmill_base::limits::MIB;
use shardmill_base::{ErrorKind, Result, Token};
use shardmill_client::shuffle::{
    Compression, ReaderOptions, Route, Shuffle, ShuffleReader, ShuffleWriter, WriterOptions,
};
use shardmill_rpc::wire;
use std::{marker::PhantomData, ops::Range, sync::Arc};
use tokio::runtime::Handle;

/// A partition of the usual size arrives in one reply.
const READ_BYTES_MAX: usize = 8 * MIB;
/// Fewer bytes than this wait for more before they are pushed.
const DIRECT_PUSH_BYTES_MIN: usize = 32 << 10;

/// Sends a task's records to their partitions.
pub struct Scatter {
    runtime: Handle,
    /// A task that samples has none.
    writer: Option<ShuffleWriter>,
    router: Router,
    partitions: u32,
    routes: Vec<Route>,
    /// Short records cost more to index than to hold, here and in the task that reads them.
    routes_max: usize,
    written: wire::TaskUsage,
}

enum Router {
    Hash,
    Ranges(Arc<Ranges>),
    Sample(Sampler),
}

/// Some partitions' batches, one partition at a time. Each ends only once it has been checked against what was written.
pub struct Partition<'t> {
    task: &'t Task,
    /// A stash is none.
    channel: Option<u32>,
    reader: ShuffleReader,
    /// Starts with the current one.
    left: Range<u32>,
    has_ended: bool,
}

/// Records that a task has set aside on its own node, which moves them to disk when its memory is short.
pub(crate) struct Stash<'t> {
    task: &'t Task,
    shuffle: Shuffle,
    scatter: Option<Scatter>,
}

/// One partition's records, in the order that they come.
pub(crate) struct Sequence<'t, F> {
    pub partition: Partition<'t>,
    batch: Bytes,
    record: Range<usize>,
    framing: PhantomData<F>,
}

impl Task {
    fn shuffle(&self, channel: u32) -> Option<Shuffle> {
        let layout = self.description.shuffles.iter().find(|layout| layout.name.number == u64::from(channel))?;
        Some(self.host.open(layout))
    }

    fn scatter_to(&self, shuffle: Option<Shuffle>, id: wire::MapAttempt, buffer_bytes: usize) -> Scatter {
        // Nodes share a machine, so copying is cheaper than compressing.
        let writer = shuffle.map(|it| it.writer(id, WriterOptions { buffer_bytes, compression: Compression::None }));
        let (partitions, routes_max) = (writer.as_ref().map_or(1, ShuffleWriter::partitions), self.chunk_bytes() / 16);
        let (runtime, (routes, written)) = (self.runtime().clone(), <_>::default());
        Scatter { runtime, writer, router: Router::Hash, partitions, routes, routes_max, written }
    }

    /// A channel that the stage writes, as bytes. Its readers must expect the framing that is used.
    pub fn scatter<K: ?Sized, V: ?Sized>(&self, channel: &Channel<K, V>) -> Result<Exclusive<'_, Scatter>> {
        self.scatter_of(channel.id)
    }

    fn scatter_of(&self, channel: u32) -> Result<Exclusive<'_, Scatter>> {
        self.exclusive(self.scatters.get(&channel), || {
            let shuffle = self.shuffle(channel).filter(|_| !self.is_sample());
            let scatter = self.scatter_to(shuffle, self.description.id, 6 * self.chunk_bytes() / self.scatters.len());
            let router = match (&self.step().sample, &self.host.graph.channels[channel as usize].routing) {
                (Some(it), _) if it.channel == channel => {
                    Router::Sample(Sampler::new(it.keys_per_task, it.key_bytes_max))
                }
                (None, Routing::Range) => Router::Ranges(self.ranges_of(channel)?),
                _ => Router::Hash,
            };
            Ok(Scatter { router, ..scatter })
        })
    }

    /// Commits each channel that the stage writes, whether or not its code has opened it.
    pub(crate) fn commit_channels(&self) -> Result<()> {
        for (&channel, scatter) in &self.scatters {
            drop(self.scatter_of(channel)?);
            let mut scatter = scatter.lock().unwrap().take().expect("it was opened");
            if let Router::Sample(Sampler { keys, .. }) = std::mem::replace(&mut scatter.router, Router::Hash) {
                scatter = self.scatter_to(
                    self.shuffle(self.host.graph.sample_of(channel)),
                    self.description.id,
                    self.chunk_bytes(),
                );
                keys.iter().try_for_each(|key| scatter.write_pair_to(0, key, &[]))?;
            }
            self.account(scatter.commit()?);
        }
        Ok(())
    }

    /// Of a channel with ranges that the stage writes, or that it was given with `knows_ranges_of`.
    pub fn ranges<K: ?Sized, V: ?Sized>(&self, channel: &Channel<K, V>) -> Result<Arc<Ranges>> {
        self.ranges_of(channel.id)
    }

    fn ranges_of(&self, channel: u32) -> Result<Arc<Ranges>> {
        let (sample, partitions) = (self.host.graph.sample_of(channel), self.host.channels[channel as usize]);
        if partitions == 1 {
            return Ok(Arc::new(Ranges::new(Vec::new(), 1)));
        }
        self.load_once(sample, |partition| {
            let batches = partition.collect::<Result<Vec<_>>>()?;
            let keys = batches.iter().flat_map(|batch| PairFraming::split(&batch.records)).map(PairFraming::key);
            Ok(Ranges::new(keys.collect(), partitions))
        })
    }

    /// What `load` makes of a broadcast. The host's tasks share it.
    pub(crate) fn load_once<T: Send + Sync + 'static>(
        &self,
        channel: u32,
        load: impl FnOnce(&mut Partition) -> Result<T>,
    ) -> Result<Arc<T>> {
        let shuffle = self.shuffle(channel).ok_or_else(|| self.misuse("reads a broadcast that it was not given"))?;
        self.host
            .load_once(shuffle.layout().name, || load(&mut self.read(Some(channel), shuffle, 0..1, self.chunk_bytes())))
    }

    fn read(&self, channel: Option<u32>, shuffle: Shuffle, left: Range<u32>, read_bytes: usize) -> Partition<'_> {
        let reader = shuffle.reader(left.clone(), ReaderOptions { buffer_bytes: 2 * read_bytes, maps: None });
        Partition { task: self, channel, reader, left, has_ended: false }
    }

    /// The task's share of a channel that the stage reads, at its first partition.
    pub fn partitions<K: ?Sized, V: ?Sized>(&self, channel: &Channel<K, V>) -> Result<Partition<'_>> {
        let (stage, id) = (self.stage(), channel.id);
        let shuffle = self.shuffle(id).filter(|_| stage.reads.contains(&id));
        let shuffle = shuffle.ok_or_else(|| self.misuse("reads a channel that it was not given with `reads`"))?;
        let is_broadcast = matches!(self.host.graph.channels[id as usize].routing, Routing::Broadcast);
        let left = if is_broadcast { 0..1 } else { self.description.partitions.range() };
        Ok(self.read(Some(id), shuffle, left, READ_BYTES_MAX.min(self.memory() / 8 / stage.reads.len())))
    }

    pub(crate) fn stash_batch_bytes(&self) -> usize {
        self.chunk_bytes() / 4
    }

    pub(crate) fn stash(&self) -> Result<Stash<'_>> {
        let wire::Node { id: node, address, shards, .. } = self.host.node.clone();
        let (place, number) =
            (wire::Place { node, address, shard: fastrand::u16(..shards) }, shardmill_rpc::Secret::random_number());
        let shuffle = self.runtime().block_on(Shuffle::scratch(
            self.host.client.control(),
            Token(self.host.job),
            number,
            place,
        ))?;
        let scatter = Some(self.scatter_to(Some(shuffle.clone()), <_>::default(), 4 * self.stash_batch_bytes()));
        Ok(Stash { task: self, shuffle, scatter })
    }
}

impl Router {
    #[inline]
    fn route(&mut self, key: &[u8], record_bytes: usize, partitions: u32) -> u32 {
        match self {
            Self::Hash => (((xxhash_rust::xxh3::xxh3_64(key) >> 32) * u64::from(partitions)) >> 32) as u32,
            Self::Ranges(ranges) => ranges.partition(key),
            Self::Sample(sampler) => {
                sampler.see(key, record_bytes);
                0
            }
        }
    }
}

impl Scatter {
    pub fn partitions(&self) -> u32 {
        self.partitions
    }

    /// The partition of a record that has this key and about this many bytes, by the channel's ranges or else by a hash.
    #[inline]
    pub fn route(&mut self, key: &[u8], record_bytes: usize) -> u32 {
        self.router.route(key, record_bytes, self.partitions)
    }

    #[inline]
    pub fn write_pair(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let partition = self.route(key, key.len() + value.len() + 2);
        self.write_pair_to(partition, key, value)
    }

    #[inline]
    pub fn write_pair_to(&mut self, partition: u32, key: &[u8], value: &[u8]) -> Result<()> {
        self.write(partition, PairFraming::framed_length(key, value), |place| PairFraming::write(key, value, place))
    }

    #[inline]
    fn write(&mut self, partition: u32, length: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        self.written.records_written += 1;
        self.written.bytes_written += length as u64;
        if let Some(place) = writer.try_place(partition, length) {
            fill(place);
            return Ok(());
        }
        let mut record = vec![0; length];
        fill(&mut record);
        write_waiting(writer, &self.runtime, partition, &record)
    }

    /// Routes each of `lines`, which all end in a newline, by its text. Returns how many there were.
    pub fn write_lines(&mut self, mut lines: &[u8]) -> Result<u64> {
        if lines.last().is_some_and(|&last| last != b'\n') {
            return Err(ErrorKind::Invalid.because("the last line written to a channel has no newline"));
        }
        let mut count = 0;
        while !lines.is_empty() {
            let (mut routes, mut start, mut end) = (std::mem::take(&mut self.routes), 0, 0);
            let measure = |newline: usize| Route {
                partition: 0,
                length: (newline + 1 - std::mem::replace(&mut end, newline + 1)) as u32,
            };
            routes.clear();
            routes.extend(memchr::memchr_iter(b'\n', lines).take(self.routes_max).map(measure));
            // A loop of its own, in which the processor overlaps one line's search with the next's.
            for Route { partition, length } in &mut routes {
                *partition = self.route(&lines[start..start + *length as usize - 1], *length as usize);
                start += *length as usize;
            }
            let mut routed = lines.split_off(..end).expect("they were measured");
            if let Some(writer) = self.writer.as_mut().filter(|_| end >= DIRECT_PUSH_BYTES_MIN) {
                self.runtime.block_on(writer.write_routed(routed, &routes))?;
                self.written.add(wire::TaskUsage {
                    records_written: routes.len() as u64,
                    bytes_written: end as u64,
                    ..<_>::default()
                });
            } else {
                for &Route { partition, length } in &routes {
                    let line = routed.split_off(..length as usize).expect("they were measured");
                    self.write(partition, line.len(), |place| place.copy_from_slice(line))?;
                }
            }
            (count, self.routes) = (count + routes.len() as u64, routes);
        }
        Ok(count)
    }

    fn commit(self) -> Result<wire::TaskUsage> {
        self.writer.map_or(Ok(()), |writer| self.runtime.block_on(writer.commit())).map(|()| self.written)
    }
}

#[cold]
fn write_waiting(writer: &mut ShuffleWriter, runtime: &Handle, partition: u32, record: &[u8]) -> Result<()> {
    runtime.block_on(writer.write(partition, record))
}

impl Partition<'_> {
    pub fn index(&self) -> u32 {
        self.left.start
    }

    /// Checks what is left unread of this partition, and moves to the task's next one. False if there is none.
    pub fn advance(&mut self) -> Result<bool> {
        self.try_for_each(|batch| batch.map(drop))?;
        self.has_ended = self.left.len() <= 1;
        self.left.start += u32::from(!self.has_ended);
        Ok(!self.has_ended)
    }
}

impl Iterator for Partition<'_> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        if let Err(cancelled) = self.task.keep_alive() {
            return Some(Err(cancelled));
        }
        let batch = if self.has_ended {
            None
        } else {
            self.task.runtime().block_on(self.reader.next_of_partition()).transpose()
        };
        self.has_ended = batch.is_none();
        let result = &mut *self.task.result.lock().unwrap();
        match (&batch, self.channel) {
            (Some(Ok(batch)), Some(channel)) if self.task.stage().reads.contains(&channel) => {
                result.usage.records_read += batch.count as u64;
                result.usage.bytes_read += batch.records.len() as u64;
            }
            (Some(Err(error)), Some(channel)) if error.kind != ErrorKind::Denied => result.lost_channel = Some(channel),
            _ => {}
        }
        batch
    }
}

impl<'t> Stash<'t> {
    /// A whole record, with its framing.
    #[inline]
    pub fn write(&mut self, record: &[u8]) -> Result<()> {
        self.task.keep_alive()?;
        self.scatter.as_mut().expect("it is open").write(0, record.len(), |place| place.copy_from_slice(record))
    }

    pub fn close(&mut self) -> Result<()> {
        let spilled_bytes = self.scatter.take().expect("it is open").commit()?.bytes_written;
        self.task.account(wire::TaskUsage { spilled_bytes, ..<_>::default() });
        self.task.runtime().block_on(self.shuffle.finalize(&[<_>::default()])).map(drop)
    }

    /// The records of a closed stash, in the order that they were written.
    pub fn read<F>(&self) -> Sequence<'t, F> {
        Sequence::new(self.task.read(None, self.shuffle.clone(), 0..1, self.task.stash_batch_bytes()))
    }
}

impl Drop for Stash<'_> {
    fn drop(&mut self) {
        // If this fails, it goes with the job.
        let _ = self.task.runtime().block_on(self.shuffle.remove());
    }
}

impl<'t, F> Sequence<'t, F> {
    pub fn new(partition: Partition<'t>) -> Self {
        Self { partition, batch: Bytes::new(), record: 0..0, framing: PhantomData }
    }
}

impl<F: Framing> Sequence<'_, F> {
    /// False at the end of the partition.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        while self.record.end >= self.batch.len() {
            let Some(next) = self.partition.next() else { return Ok(false) };
            (self.batch, self.record) = (next?.records, 0..0);
        }
        self.record = self.record.end..self.record.end + F::length(&self.batch[self.record.end..]);
        Ok(true)
    }

    #[inline]
    pub fn record(&self) -> &[u8] {
        &self.batch[self.record.clone()]
    }
}
