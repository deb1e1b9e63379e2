//! What a stage's code sees: its task, the shuffle at either end, and the output. Every call here may block.

use crate::{Batch, Broadcast};
use shardmill_base::limits::{KIB, MIB, RECORD_BYTES_MAX};
use shardmill_base::{ErrorKind, Result, Token};
use shardmill_client::BlockWriter;
use shardmill_client::local::LocalPart;
use shardmill_client::shuffle::{
    Compression, ReaderOptions, Route, Shuffle, ShuffleReader, ShuffleWriter, WriterOptions,
};
use shardmill_rpc::wire;
use shardmill_session::Control;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use tokio::runtime::Handle;

/// Large enough that a push's batches are worth sending, and small enough to stay in the processor's cache.
const CHUNK_BYTES_MAX: usize = 2 * MIB;
const CHUNK_BYTES_MIN: usize = 64 * KIB;

/// One attempt at one task.
pub struct Task {
    pub(crate) control: Control,
    pub(crate) job: u64,
    pub(crate) node: wire::Node,
    pub(crate) description: wire::Task,
    pub(crate) memory: usize,
    pub(crate) partitions: u32,
    pub(crate) scratch_shuffles: AtomicU32,
}

impl Task {
    /// The bytes that the task may use. Its input and output take up to half; the rest is for its own state.
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// A good size for one write to a shuffle.
    pub fn chunk_bytes(&self) -> usize {
        (self.memory / 16).clamp(CHUNK_BYTES_MIN, CHUNK_BYTES_MAX)
    }

    /// A record is held up to four times on its way through a task.
    pub fn record_bytes_max(&self) -> usize {
        (self.memory / 4).min(RECORD_BYTES_MAX)
    }

    /// The number of partitions in the job's shuffles.
    pub fn partitions(&self) -> u32 {
        self.partitions
    }

    /// What an earlier stage returned. This stage must have asked for it when it was added.
    pub fn broadcast(&self, from: Broadcast) -> Result<&[u8]> {
        let found = self.description.broadcasts.iter().find(|broadcast| broadcast.stage == from.0);
        found
            .map(|broadcast| &broadcast.data[..])
            .ok_or_else(|| ErrorKind::Invalid.because("the stage did not ask for that broadcast"))
    }

    /// Sets lines aside on the task's own node, which moves them to disk when its memory is short.
    pub fn stash(&self, write: impl FnOnce(&mut Scatter) -> Result<()>) -> Result<Stash> {
        let number = self.description.lease << 32 | u64::from(self.scratch_shuffles.fetch_add(1, Relaxed));
        let (wire::Node { id: node, address, shards, .. }, runtime) = (self.node.clone(), self.control.runtime());
        let place = wire::Place { node, address, shard: fastrand::u16(..shards) };
        let shuffle = runtime.block_on(Shuffle::scratch(&self.control, Token(self.job), number, place))?;
        let (mut stash, writer) = (Stash { shuffle, runtime: runtime.clone() }, wire::MapAttempt::default());
        let mut scatter = Scatter::new(self, stash.shuffle.clone(), writer);
        write(&mut scatter)?;
        scatter.commit()?;
        runtime.block_on(stash.shuffle.finalize(&[writer]))?;
        Ok(stash)
    }
}

/// Lines that a task has set aside. They are freed on drop.
pub struct Stash {
    shuffle: Shuffle,
    runtime: Handle,
}

impl Stash {
    /// The lines in the order that they were written, about `read_bytes` at a time.
    pub fn read(&self, read_bytes: usize) -> Partition {
        Partition::new(self.runtime.clone(), self.shuffle.clone(), 0..1, read_bytes)
    }
}

impl Drop for Stash {
    fn drop(&mut self) {
        // If this fails, they go with the job.
        let _ = self.runtime.block_on(self.shuffle.remove());
    }
}

/// Sends a map task's records to their partitions.
pub struct Scatter {
    runtime: Handle,
    writer: ShuffleWriter,
    routes: Vec<Route>,
    /// Short records cost more to index than to hold, here and in the task that reads them.
    routes_max: usize,
}

impl Scatter {
    pub(crate) fn new(task: &Task, shuffle: Shuffle, writer: wire::MapAttempt) -> Self {
        let (runtime, routes_max) = (task.control.runtime().clone(), task.chunk_bytes() / 16);
        // Nodes share a machine, so copying is cheaper than compressing.
        let options = WriterOptions { buffer_bytes: 6 * task.chunk_bytes(), compression: Compression::None };
        Self { runtime, writer: shuffle.writer(writer, options), routes: Vec::new(), routes_max }
    }

    /// Sends each of `lines`, which all end in a newline, to the partition that `route` picks for its text.
    pub fn write_lines(&mut self, lines: &[u8], mut route: impl FnMut(&[u8]) -> u32) -> Result<()> {
        if lines.last().is_some_and(|&last| last != b'\n') {
            return Err(ErrorKind::Invalid.because("the last line written to a shuffle has no newline"));
        }
        let mut rest = lines;
        while !rest.is_empty() {
            let mut end = 0;
            let measure = |newline: usize| Route {
                partition: 0,
                length: (newline + 1 - std::mem::replace(&mut end, newline + 1)) as u32,
            };
            self.routes.clear();
            self.routes.extend(memchr::memchr_iter(b'\n', rest).take(self.routes_max).map(measure));
            // A loop of its own, in which the processor overlaps one line's search with the next's.
            let mut start = 0;
            for Route { partition, length } in &mut self.routes {
                *partition = route(&rest[start..start + *length as usize - 1]);
                start += *length as usize;
            }
            self.runtime.block_on(self.writer.write_routed(&rest[..end], &self.routes))?;
            rest = &rest[end..];
        }
        Ok(())
    }

    pub(crate) fn commit(self) -> Result<()> {
        self.runtime.block_on(self.writer.commit())
    }
}

/// One partition's batches. It ends only once they have been checked against what the maps wrote.
pub struct Partition {
    runtime: Handle,
    reader: ShuffleReader,
    index: u32,
    ended: bool,
    bytes_read: u64,
}

impl Partition {
    pub(crate) fn new(runtime: Handle, shuffle: Shuffle, partitions: Range<u32>, read_bytes: usize) -> Self {
        Self {
            runtime,
            index: partitions.start,
            reader: shuffle.reader(partitions, ReaderOptions { buffer_bytes: 2 * read_bytes, maps: None }),
            ended: false,
            bytes_read: 0,
        }
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    /// Counts the task's earlier partitions too.
    pub(crate) fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// Checks what the stage's code left unread, and moves on.
    pub(crate) fn advance(&mut self) -> Result<()> {
        self.try_for_each(|batch| batch.map(drop))?;
        (self.index, self.ended) = (self.index + 1, false);
        Ok(())
    }
}

impl Iterator for Partition {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let batch = if self.ended { None } else { self.runtime.block_on(self.reader.next_of_partition()).transpose() };
        self.ended = batch.is_none();
        self.bytes_read += batch.iter().flatten().map(|batch| batch.records.len() as u64).sum::<u64>();
        batch
    }
}

/// A task's part of the job's output.
pub struct Output(pub(crate) Sink);

pub(crate) enum Sink {
    Local(LocalPart),
    Blocks(BlockWriter, Handle),
}

impl Output {
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match &mut self.0 {
            Sink::Local(part) => part.write(bytes),
            Sink::Blocks(blocks, runtime) => {
                if blocks.try_write(bytes) {
                    Ok(())
                } else {
                    write_waiting(blocks, runtime, bytes)
                }
            }
        }
    }

    /// The part's length, and its blocks if it is in the cluster.
    pub(crate) fn finish(self) -> Result<(u64, wire::Part)> {
        match self.0 {
            Sink::Local(part) => Ok((part.finish()?, wire::Part::default())),
            Sink::Blocks(blocks, runtime) => {
                let part = runtime.block_on(blocks.finish())?;
                Ok((part.blocks.iter().map(|block| block.length).sum(), part))
            }
        }
    }
}

#[cold]
fn write_waiting(blocks: &mut BlockWriter, runtime: &Handle, bytes: &[u8]) -> Result<()> {
    runtime.block_on(blocks.write(bytes))
}
