//! A layer: the batches that arrived in one stretch of time, as one run per partition, in memory or in a spill.
//!
//! A spill holds the runs in partition order, then a copy of each batch's header, then the offset of each run.
//! Its index stays on disk, so a spill costs the same memory whatever the partition count.

use crate::blocks::{Blocks, Purpose};
use bytes::Bytes;
use shardmill_base::batch::{HEADER_BYTES, Header};
use shardmill_base::buffer::total_length;
use shardmill_base::limits::KIB;
use shardmill_base::{BlockId, ErrorKind, Result, packet};
use std::{collections::BTreeMap, ops::Range, rc::Rc};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

const OFFSET_BYTES: u64 = size_of::<U64>() as u64;
/// A shorter run would waste most of a pooled buffer.
const POOLED_BYTES_MIN: usize = 16 * KIB;

#[derive(Clone)]
pub enum Layer {
    Memory(Rc<MemoryLayer>),
    Spilled(Spill),
}

#[derive(Default)]
pub struct MemoryLayer {
    runs: BTreeMap<u32, Vec<Bytes>>,
    bytes: usize,
}

#[derive(Clone)]
pub struct Spill {
    block: BlockId,
    partitions: Range<u32>,
    headers: Range<u64>,
}

impl MemoryLayer {
    pub fn add(&mut self, partition: u32, batch: Bytes) {
        self.bytes += batch.len();
        self.runs.entry(partition).or_default().push(batch);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn headers(&self) -> Vec<Header> {
        self.runs.values().flatten().filter_map(|batch| Header::peek(batch)).collect()
    }

    /// Writes the layer, which must not be empty, as one block.
    pub async fn spill(&self, blocks: &Rc<Blocks>, block: BlockId) -> Result<Layer> {
        let (first, last) = self.runs.keys().next().zip(self.runs.keys().next_back()).expect("the layer has a batch");
        let partitions = *first..last + 1;
        let mut index = self.headers().as_bytes().to_vec();
        let headers = self.bytes as u64..(self.bytes + index.len()) as u64;
        let mut offset = 0;
        for partition in partitions.start..=partitions.end {
            index.extend_from_slice(U64::new(offset).as_bytes());
            offset += self.runs.get(&partition).map_or(0, |run| total_length(run) as u64);
        }
        let writer = blocks.create(block, (self.bytes + index.len()) as u64, Purpose::Spill).await?;
        writer
            .write_spill(packet::interleave(block, self.runs.values().flatten().cloned().chain([index.into()])))
            .await?;
        Ok(Layer::Spilled(Spill { block, partitions, headers }))
    }

    fn read(&self, partition: u32, mut skip: u64, mut room: usize, at_least_one: bool) -> (Vec<Bytes>, bool) {
        let mut batches = Vec::new();
        for batch in self.runs.get(&partition).into_iter().flatten() {
            if skip > 0 {
                skip = skip.saturating_sub(batch.len() as u64);
            } else if batch.len() <= room || (at_least_one && batches.is_empty()) {
                room = room.saturating_sub(batch.len());
                batches.push(batch.clone());
            } else {
                return (batches, true);
            }
        }
        (batches, false)
    }
}

impl Spill {
    fn damaged(&self) -> shardmill_base::Error {
        ErrorKind::Corrupt.because(format!("the spill {} is damaged", self.block))
    }

    async fn run(&self, blocks: &Blocks, partition: u32) -> Result<Range<u64>> {
        if !self.partitions.contains(&partition) {
            return Ok(0..0);
        }
        let entry = self.headers.end + u64::from(partition - self.partitions.start) * OFFSET_BYTES;
        let offsets = blocks.read_spill(self.block, entry..entry + 2 * OFFSET_BYTES).await?;
        let [start, end] = <[U64; 2]>::read_from_bytes(&offsets).expect("two offsets were read").map(U64::get);
        if start <= end && end <= self.headers.start { Ok(start..end) } else { Err(self.damaged()) }
    }

    async fn read(
        &self,
        blocks: &Blocks,
        run: Range<u64>,
        room: usize,
        at_least_one: bool,
    ) -> Result<(Vec<Bytes>, bool)> {
        if run.is_empty() {
            return Ok((Vec::new(), false));
        }
        let mut wanted = room.max(HEADER_BYTES) as u64;
        loop {
            let read = blocks.read_spill(self.block, run.start..run.end.min(run.start + wanted)).await?;
            let mut rest = if read.len() < POOLED_BYTES_MIN { Bytes::copy_from_slice(&read) } else { read.freeze() };
            let mut batches = Vec::new();
            while let Some(header) = Header::peek(&rest).filter(|header| header.batch_bytes() <= rest.len()) {
                batches.push(rest.split_to(header.batch_bytes()));
            }
            if !batches.is_empty() || !at_least_one {
                let more = run.start + (total_length(&batches) as u64) < run.end;
                return Ok((batches, more));
            }
            let first = Header::peek(&rest).map(|header| header.batch_bytes() as u64);
            wanted = first.filter(|&bytes| bytes <= run.end - run.start).ok_or_else(|| self.damaged())?;
        }
    }
}

impl Layer {
    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Memory(layer) => layer.bytes,
            Self::Spilled(_) => 0,
        }
    }

    pub fn block(&self) -> Option<BlockId> {
        match self {
            Self::Memory(_) => None,
            Self::Spilled(spill) => Some(spill.block),
        }
    }

    pub async fn headers(&self, blocks: &Blocks) -> Result<Vec<Header>> {
        match self {
            Self::Memory(layer) => Ok(layer.headers()),
            Self::Spilled(spill) => {
                let headers = blocks.read_spill(spill.block, spill.headers.clone()).await?;
                Ok(headers.chunks(HEADER_BYTES).filter_map(Header::peek).collect())
            }
        }
    }

    /// The whole batches that fit in `room`, from `offset` of a partition's run, and whether the run has more.
    pub async fn read(
        &self,
        blocks: &Blocks,
        partition: u32,
        offset: u64,
        room: usize,
        at_least_one: bool,
    ) -> Result<(Vec<Bytes>, bool)> {
        match self {
            Self::Memory(layer) => Ok(layer.read(partition, offset, room, at_least_one)),
            Self::Spilled(spill) => {
                let run = spill.run(blocks, partition).await?;
                spill.read(blocks, run.start.saturating_add(offset)..run.end, room, at_least_one).await
            }
        }
    }
}
