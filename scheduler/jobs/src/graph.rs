//! The job builder: stages, and the channels between them.

use crate::{Chunks, Input, Output, Partition, Records, Scatter, Task};
use shardmill_base::Result;
use shardmill_base::limits::BLOCK_BYTES_DEFAULT;

type Survey = dyn Fn(&Task, &Input) -> Result<Vec<u8>> + Send + Sync;
type Map = dyn Fn(&Task, &mut Chunks, &mut Scatter) -> Result<()> + Send + Sync;
type Reduce = dyn Fn(&Task, &mut Partition, &mut Output) -> Result<()> + Send + Sync;

/// The bytes that one stage hands to every task of later ones.
#[derive(Clone, Copy, Debug)]
pub struct Broadcast(pub(crate) u32);

/// The partitions that a map stage writes.
#[derive(Clone, Copy, Debug)]
pub struct Shuffled(pub(crate) u32);

/// What is known of a reduce stage's output before it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputSize {
    /// Each partition's output is exactly as long as its records, so tasks can write one file side by side.
    SameAsInput,
    Unknown,
}

pub(crate) enum Work {
    Survey(Box<Survey>),
    Map(Box<Map>),
    Reduce(Shuffled, OutputSize, Box<Reduce>),
}

pub(crate) struct Stage {
    pub name: String,
    pub broadcasts: Vec<Broadcast>,
    pub work: Work,
}

/// A job: stages that run in the order they were added, ending in one reduce stage.
///
/// The submitter and each task host build the same graph, so no code travels between them.
pub struct Graph {
    pub(crate) name: String,
    pub(crate) records: Records,
    pub(crate) split_bytes_max: u64,
    pub(crate) stages: Vec<Stage>,
}

impl Graph {
    /// A job whose input is cut into `records`.
    pub fn new(name: &str, records: Records) -> Self {
        Self { name: name.into(), records, split_bytes_max: BLOCK_BYTES_DEFAULT, stages: Vec::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Lets a map task take up to `bytes` of local input. A combiner gains from seeing more at once.
    pub fn prefer_splits_of(&mut self, bytes: u64) {
        self.split_bytes_max = bytes.max(1);
    }

    fn add(&mut self, name: &str, broadcasts: &[Broadcast], work: Work) -> u32 {
        self.stages.push(Stage { name: name.into(), broadcasts: broadcasts.into(), work });
        self.stages.len() as u32 - 1
    }

    /// A single task that may look anywhere in the input, and broadcasts what it returns.
    pub fn survey(
        &mut self,
        name: &str,
        run: impl Fn(&Task, &Input) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Broadcast {
        Broadcast(self.add(name, &[], Work::Survey(Box::new(run))))
    }

    /// A task per split of the input. Between them they see each record exactly once.
    pub fn map(
        &mut self,
        name: &str,
        broadcasts: &[Broadcast],
        run: impl Fn(&Task, &mut Chunks, &mut Scatter) -> Result<()> + Send + Sync + 'static,
    ) -> Shuffled {
        Shuffled(self.add(name, broadcasts, Work::Map(Box::new(run))))
    }

    /// Runs once per partition of `input`. The job's output is what the partitions write, in their order.
    pub fn reduce(
        &mut self,
        name: &str,
        input: Shuffled,
        broadcasts: &[Broadcast],
        size: OutputSize,
        run: impl Fn(&Task, &mut Partition, &mut Output) -> Result<()> + Send + Sync + 'static,
    ) {
        self.add(name, broadcasts, Work::Reduce(input, size, Box::new(run)));
    }
}
