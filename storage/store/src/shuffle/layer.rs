//! A layer: the batches that arrived in one stretch of time, grouped by partition, in memory or in a spill.
//!
//! A spill keeps the bytes in the same order, so a reader's cursor stays valid when its layer is spilled.

use super::runs::Runs;
use super::spill::{Spill, Stretch};
use shardmill_base::Result;
use shardmill_base::batch::Header;
use std::{ops::Range, rc::Rc};

const HEADERS_PER_READ: usize = 32 << 10;

#[derive(Clone)]
pub enum Layer {
    Memory(Rc<Runs>),
    Spilled(Rc<Spill>),
}

/// Some of a layer's batches, at hand.
pub struct Loaded {
    pub runs: Rc<Runs>,
    pub entries: Range<usize>,
    pub bytes: u64,
    /// Lending from it would keep the worker's own memory.
    pub is_resident: bool,
}

impl Layer {
    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Memory(runs) => runs.bytes(),
            Self::Spilled(_) => 0,
        }
    }

    pub async fn find(&self, partitions: &Range<u32>) -> Result<Stretch> {
        match self {
            Self::Memory(runs) => {
                let batches = runs.find(partitions);
                let bytes = runs.entries()[batches.clone()].iter().map(|entry| u64::from(entry.length)).sum();
                Ok(Stretch { bytes: 0..bytes, batches })
            }
            Self::Spilled(spill) => spill.find(partitions).await,
        }
    }

    pub async fn visit_headers(&self, stretch: &Stretch, mut visit: impl FnMut(&Header)) -> Result<()> {
        let Range { start, end } = stretch.batches;
        match self {
            Self::Memory(runs) => runs.entries()[start..end].iter().for_each(|&entry| visit(&runs.header(entry))),
            Self::Spilled(spill) => {
                for first in (start..end).step_by(HEADERS_PER_READ) {
                    spill.headers(first..end.min(first + HEADERS_PER_READ)).await?.iter().for_each(&mut visit);
                }
            }
        }
        Ok(())
    }

    /// The batches from `skip` bytes into the stretch, which has more: those that fit in `room`, and at least one.
    pub async fn load(&self, stretch: &Stretch, skip: u64, room: u64) -> Result<Loaded> {
        match self {
            Self::Memory(runs) => {
                let (Range { mut start, end }, mut skipped) = (stretch.batches.clone(), 0);
                let length = |entry: usize| u64::from(runs.entries()[entry].length);
                while skipped < skip && start < end {
                    (start, skipped) = (start + 1, skipped + length(start));
                }
                let (mut last, mut bytes) = (start, 0);
                while last < end && (bytes == 0 || bytes + length(last) <= room) {
                    (last, bytes) = (last + 1, bytes + length(last));
                }
                Ok(Loaded { runs: runs.clone(), entries: start..last, bytes, is_resident: true })
            }
            Self::Spilled(spill) => {
                let runs = Rc::new(spill.load(stretch.bytes.start + skip..stretch.bytes.end, room).await?);
                Ok(Loaded { entries: 0..runs.entries().len(), bytes: runs.bytes() as u64, runs, is_resident: false })
            }
        }
    }
}
