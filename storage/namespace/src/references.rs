//! Who refers to each block, and how many replicas they want of it. Copies and joins share blocks.

use crate::File;
use crate::block_key::{block_key, block_of_key};
use serde::{Deserialize, Serialize};
use shardmill_base::{BlockId, Table};

/// A pin keeps a block, and asks for no replicas of its own.
const PIN: u8 = 0;

#[derive(Debug, Default, Serialize, Deserialize)]
struct Referrers {
    length: u32,
    /// How many want each number of replicas.
    counts: Vec<(u8, u64)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct References {
    blocks: Table<Referrers>,
    /// The blocks whose referrers have changed since [`Self::take_changed`].
    #[serde(skip)]
    changed: Vec<BlockId>,
}

impl References {
    pub fn block_count(&self) -> u64 {
        self.blocks.len()
    }

    pub fn contains(&self, block: BlockId) -> bool {
        self.blocks.contains(&block_key(block))
    }

    /// A block's length, and the most replicas that any file wants of it.
    pub fn wanted(&self, block: BlockId) -> Option<(u64, u8)> {
        let Referrers { length, counts } = self.blocks.get(&block_key(block))?;
        Some((length.into(), counts.iter().map(|&(replicas, _)| replicas).max()?))
    }

    pub fn starting_at(&self, block: BlockId) -> impl Iterator<Item = BlockId> {
        self.blocks.starting_at(&block_key(block)).map(|(key, _)| block_of_key(key))
    }

    pub fn take_changed(&mut self) -> Vec<BlockId> {
        std::mem::take(&mut self.changed)
    }

    /// Keeps a block of some file, even if the file goes.
    pub fn pin(&mut self, block: BlockId) {
        self.add(block, 0, PIN);
    }

    pub fn unpin(&mut self, block: BlockId) {
        self.remove(block, PIN);
    }

    pub fn add_file(&mut self, file: &File) {
        file.blocks.iter().for_each(|block| self.add(block.id, block.length, file.replicas));
    }

    pub fn remove_file(&mut self, file: &File) {
        file.blocks.iter().for_each(|block| self.remove(block.id, file.replicas));
    }

    fn add(&mut self, block: BlockId, length: u32, replicas: u8) {
        self.changed.push(block);
        self.blocks.update(&block_key(block), |referrers| {
            let referrers = referrers.get_or_insert_default();
            referrers.length = referrers.length.max(length);
            match referrers.counts.iter_mut().find(|(wanted, _)| *wanted == replicas) {
                Some((_, count)) => *count += 1,
                None => referrers.counts.push((replicas, 1)),
            }
        });
    }

    fn remove(&mut self, block: BlockId, replicas: u8) {
        self.changed.push(block);
        self.blocks.update(&block_key(block), |referrers| {
            let counts = &mut referrers.as_mut().expect("the block was referred to").counts;
            counts.iter_mut().find(|(wanted, _)| *wanted == replicas).expect("so many were wanted").1 -= 1;
            counts.retain(|&(_, count)| count > 0);
            referrers.take_if(|referrers| referrers.counts.is_empty());
        });
    }
}
