//! The writing end of a channel, as bytes.

use crate::framing::{Framing, PairFraming};
use crate::graph::Routing;
use crate::operators::{Ranges, Sampler};
use crate::output::Exclusive;
use crate::{Channel, Task};
use shardmill_base::{ErrorKind, Result};
use shardmill_client::shuffle::{Compression, Route, Shuffle, ShuffleWriter, WriterOptions};
use shardmill_rpc::wire;
use std::sync::Arc;
use tokio::runtime::Handle;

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

impl Task {
    pub(crate) fn shuffle(&self, channel: u32) -> Option<Shuffle> {
        let layout = self.description.shuffles.iter().find(|layout| layout.name.number == u64::from(channel))?;
        Some(self.host.open(layout))
    }

    pub(crate) fn scatter_to(&self, shuffle: Option<Shuffle>, id: wire::MapAttempt, buffer_bytes: usize) -> Scatter {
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
        // The run that takes the sample has no ranges yet.
        if partitions == 1 || (self.is_sample() && self.scatters.contains_key(&channel)) {
            return Ok(Arc::new(Ranges::new(Vec::new(), 1)));
        }
        self.load_once(sample, |partition| {
            let batches = partition.collect::<Result<Vec<_>>>()?;
            let keys = batches.iter().flat_map(|batch| PairFraming::split(&batch.records)).map(PairFraming::key);
            Ok(Ranges::new(keys.collect(), partitions))
        })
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
    pub(crate) fn write(&mut self, partition: u32, length: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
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

    pub(crate) fn commit(self) -> Result<wire::TaskUsage> {
        self.writer.map_or(Ok(()), |writer| self.runtime.block_on(writer.commit())).map(|()| self.written)
    }
}

#[cold]
fn write_waiting(writer: &mut ShuffleWriter, runtime: &Handle, partition: u32, record: &[u8]) -> Result<()> {
    runtime.block_on(writer.write(partition, record))
}
