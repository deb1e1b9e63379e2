//! Turns a graph and its inputs into the plan that a coordinator runs: splits, partitions and task sizes.

use crate::graph::Work;
use crate::input::{FileRange, InputFile};
use crate::{Graph, OutputSize};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shardmill_base::limits::{BLOCK_BYTES_DEFAULT, KIB, MIB};
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire;

/// Smaller splits cost more to schedule than they gain.
const SPLIT_BYTES_MIN: u64 = MIB as u64;
/// A partition of this size is sorted within the processor's cache.
const PARTITION_BYTES: u64 = 4 * MIB as u64;
/// With more, each push would hold too little for each of them.
const PARTITIONS_DEFAULT_MAX: u64 = 4096;
const TASK_MEMORY_PER_PARTITION_MIN: u64 = 4 * KIB as u64;

/// What a task host needs besides the graph.
#[derive(Serialize, Deserialize)]
pub struct Arguments {
    pub graph: String,
    pub files: Vec<InputFile>,
    pub partitions: u32,
    pub replicas: u8,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("plain data always serializes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|cause| ErrorKind::Invalid.because(format!("the job's plan is of another program: {cause}")))
}

/// How the reduce tasks' parts come together.
#[derive(Clone, Copy, PartialEq)]
pub enum Assembly {
    /// Tasks may write in any order.
    Free,
    /// One local file: tasks take turns unless their sizes are known.
    AtOffsets,
    /// Tasks take turns, or the user asked for a file per partition.
    TaskPerPartition,
}

pub struct Sizing {
    pub input_bytes: u64,
    pub slots: u64,
    pub task_memory: u64,
    pub assembly: Assembly,
}

impl Sizing {
    pub fn partitions(&self) -> u32 {
        let most = PARTITIONS_DEFAULT_MAX.min(self.task_memory / TASK_MEMORY_PER_PARTITION_MIN).max(1);
        self.input_bytes.div_ceil(PARTITION_BYTES.min(self.task_memory / 8).max(1)).clamp(1, most) as u32
    }

    /// Equal splits that give every slot the same number.
    fn split_bytes(&self, most: u64) -> u64 {
        let count = self.input_bytes.div_ceil(most).next_multiple_of(self.slots).max(1);
        self.input_bytes.div_ceil(count).max(SPLIT_BYTES_MIN.min(most))
    }

    pub fn stages(&self, graph: &Graph, files: &[InputFile], partitions: u32) -> Result<Vec<wire::Stage>> {
        let reduces = graph.stages.iter().filter(|stage| matches!(stage.work, Work::Reduce(..))).count();
        if reduces != 1 {
            return Err(
                ErrorKind::Invalid.because(format!("job {} must have one reduce stage, and has {reduces}", graph.name))
            );
        }
        let share = self.input_bytes.div_ceil(self.slots);
        let split_bytes = match files.iter().any(InputFile::is_in_cluster) && share >= BLOCK_BYTES_DEFAULT {
            true => BLOCK_BYTES_DEFAULT,
            false => self.split_bytes(graph.split_bytes_max),
        };
        let describe = |stage: &crate::graph::Stage| {
            let broadcasts_from = stage.broadcasts.iter().map(|broadcast| broadcast.0).collect();
            let common = wire::Stage { name: stage.name.clone(), broadcasts_from, ..<_>::default() };
            match stage.work {
                Work::Survey(_) => wire::Stage { splits: vec![wire::Split::default()], ..common },
                Work::Map(_) => wire::Stage { splits: splits(files, split_bytes), partitions, ..common },
                Work::Reduce(input, size, _) => {
                    // A task that waits for its turn should have done all its other work by then.
                    let packed = self.assembly == Assembly::Free
                        || (self.assembly, size) == (Assembly::AtOffsets, OutputSize::SameAsInput);
                    let task_bytes = if packed { BLOCK_BYTES_DEFAULT.min(share / 8) } else { 0 };
                    wire::Stage { shuffle_from: Some(input.0), task_bytes, writes_output: true, ..common }
                }
            }
        };
        Ok(graph.stages.iter().map(describe).collect())
    }
}

/// Cuts each file every `split_bytes`, which keeps the cuts on its blocks' edges, and packs short pieces together.
fn splits(files: &[InputFile], split_bytes: u64) -> Vec<wire::Split> {
    let mut packed = Vec::<(Vec<FileRange>, wire::Split)>::new();
    for (file, input) in files.iter().enumerate() {
        let mut blocks = input.holders().peekable();
        for start in (0..input.length).step_by(split_bytes as usize) {
            let range = start..input.length.min(start + split_bytes);
            let bytes = range.end - start;
            while blocks.next_if(|(block_end, _)| *block_end <= start + bytes / 2).is_some() {}
            if packed.last().is_none_or(|(_, split)| split.bytes + bytes > split_bytes) {
                let nodes = blocks.peek().map_or(Vec::new(), |(_, nodes)| nodes.to_vec());
                packed.push((Vec::new(), wire::Split { nodes, ..<_>::default() }));
            }
            let (ranges, split) = packed.last_mut().expect("just pushed");
            ranges.push(FileRange { file, range });
            split.bytes += bytes;
        }
    }
    packed.into_iter().map(|(ranges, split)| wire::Split { description: encode(&ranges), ..split }).collect()
}
