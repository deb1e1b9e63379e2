//! How a file, or a series of blocks, is written.

use crate::writer::BLOCKS_IN_FLIGHT;
use shardmill_base::limits::*;
use shardmill_base::{Alignment, ErrorKind, Result};
use shardmill_rpc::wire;
use std::time::SystemTime;

#[derive(Clone, Copy, Debug)]
pub struct WriteOptions {
    pub replicas: u8,
    pub block_bytes: u64,
    /// Keeps each record within one block.
    pub alignment: Alignment,
    /// Whether an existing file is replaced.
    pub replace: bool,
    /// Keeps the replicas off the writer's own node, where there are enough others.
    pub elsewhere: bool,
    /// By default, the time of the close.
    pub modified: Option<SystemTime>,
    /// About the most that the writer holds of bytes not yet synced. An aligned one also holds its longest record.
    pub memory_bytes: usize,
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self {
            replicas: REPLICAS_DEFAULT,
            block_bytes: BLOCK_BYTES_DEFAULT,
            alignment: Alignment::None,
            replace: false,
            elsewhere: false,
            modified: None,
            memory_bytes: 64 * MIB,
        }
    }
}

impl WriteOptions {
    pub fn check(&self) -> Result<()> {
        if !(BLOCK_BYTES_MIN..=BLOCK_BYTES_MAX).contains(&self.block_bytes) {
            return Err(ErrorKind::Invalid.because("the block size must be from 64KiB to 1GiB"));
        }
        match self.alignment {
            Alignment::Fixed(width) if u64::from(width.get()) > self.block_bytes => {
                Err(ErrorKind::Invalid.because("a record must fit in a block; raise --block-size"))
            }
            _ => Ok(()),
        }
    }

    /// The most bytes of one block that its chain has not yet synced.
    pub(crate) fn window(&self) -> u64 {
        (self.memory_bytes / BLOCKS_IN_FLIGHT).max(2 * SEND_BYTES) as u64
    }

    /// Where a file with these options goes.
    pub fn destination(&self, path: &str) -> Box<wire::Destination> {
        let layout = wire::Layout {
            block_bytes: self.block_bytes as u32,
            alignment: self.alignment.code(),
            replicas: self.replicas,
        };
        Box::new(wire::Destination {
            path: path.into(),
            is_directory: false,
            replace: self.replace,
            layout,
            modified_unix_ms: self.modified.map(wire::unix_ms_of),
            object: None,
        })
    }
}
