//! Appends to one replica, with many writes in flight, and makes it readable as it is synced.

use crate::blocks::{Blocks, Purpose};
use crate::segment::{Synced, extent_bytes};
use crate::segment_log::Record;
use crate::volume::Extent;
use bytes::Bytes;
use futures::future::{LocalBoxFuture, Shared, join, join_all, ready};
use futures::{FutureExt, TryFutureExt};
use shardmill_base::buffer::total_length;
use shardmill_base::limits::SECTOR_BYTES;
use shardmill_base::{BlockId, Error, ErrorKind, Result, packet};
use std::{cell::Cell, rc::Rc};

/// Shared by a block's writer and its unfinished writes, so it closes only when the disk is done with it.
struct OpenBlock {
    blocks: Rc<Blocks>,
    block: BlockId,
    claimed: Extent,
    purpose: Purpose,
    written: Cell<u32>,
    /// The most that the log may say of it.
    logged: Cell<u32>,
}

impl OpenBlock {
    /// Lets `length` bytes be read, and returns the replica that they take the place of.
    fn publish(&self, length: u32) -> Result<Option<Extent>> {
        if self.blocks.is_deleted(self.block) {
            return Err(ErrorKind::NotFound.because(format!("block {} was deleted while it was written", self.block)));
        }
        let earlier = self.blocks.extent(self.block).filter(|earlier| earlier.is(&self.claimed));
        let sound_length = earlier.filter(|it| it.sound_length < it.length).map_or(length, |it| it.sound_length);
        let extent = Extent { length, sound_length, capacity: 0, ..self.claimed.clone() };
        Ok(self.blocks.set(self.block, Some(extent)).filter(|earlier| !earlier.is(&self.claimed)))
    }
}

impl Drop for OpenBlock {
    fn drop(&mut self) {
        let (blocks, block, claimed, capacity) =
            (self.blocks.clone(), self.block, self.claimed.clone(), self.written.get());
        blocks.end_writing(block);
        blocks.volume(&claimed).open_blocks.update(|open| open - 1);
        let kept = blocks.extent(block).filter(|extent| extent.is(&claimed));
        let doomed = kept.is_none().then(|| (block, Extent { length: self.logged.get(), capacity, ..claimed.clone() }));
        kept.map(|extent| blocks.set(block, Some(Extent { capacity, ..extent })));
        let unused =
            claimed.offset + extent_bytes(capacity.into())..claimed.offset + extent_bytes(claimed.capacity.into());
        if !unused.is_empty() || doomed.is_some() {
            shardmill_shard::spawn(async move {
                claimed.segment.unclaim(unused).await;
                blocks.discard(Vec::from_iter(doomed)).await;
            });
        }
    }
}

/// Makes blocks of one segment durable and readable, each up to its length, once they are `written`.
///
/// A power cut may leave the records without the data. That is harmless for a writer's block, because no file has what
/// was never acknowledged. But a copy's record alone would count as a replica, so it waits.
async fn commit(blocks: &[(Rc<OpenBlock>, u32)], written: impl Future<Output = Result<()>>) -> Result<Synced> {
    let OpenBlock { claimed: Extent { segment, .. }, purpose, .. } = &*blocks[0].0;
    let data = async {
        written.await?;
        segment.sync_data().await
    };
    let log = async {
        blocks.iter().for_each(|(open, length)| open.logged.set(*length));
        segment.log(blocks.iter().map(|(open, length)| Record::new(open.block, open.claimed.offset, *length))).await
    };
    let synced = match purpose {
        Purpose::Copy => Synced::of(data.await?, log.await?),
        _ => join(data, log).map(|(data, log)| Ok::<_, Error>(Synced::of(data?, log?))).await?,
    };
    for (open, length) in blocks {
        if let Some(replaced) = open.publish(*length)? {
            open.blocks.discard(vec![(open.block, replaced)]).await;
        }
        open.blocks.announce(open.block);
    }
    Ok(synced)
}

/// Fills blocks that were created together, each with its one packet, in one write. Then it syncs them.
pub async fn write_together(writers: Vec<BlockWriter>, packets: impl Iterator<Item = Bytes>) -> Result<Synced> {
    static PADDING: [u8; SECTOR_BYTES] = [0; SECTOR_BYTES];
    let pad =
        |packet: Bytes| Bytes::from_static(&PADDING[..packet.len().next_multiple_of(SECTOR_BYTES) - packet.len()]);
    let pieces = packets.flat_map(|packet| [packet.clone(), pad(packet)]).collect();
    let blocks: Vec<_> =
        writers.into_iter().map(|BlockWriter { open, .. }| (open.clone(), open.claimed.capacity)).collect();
    blocks.iter().for_each(|(open, length)| open.written.set(*length));
    let first = &blocks[0].0.claimed;
    commit(&blocks, first.segment.data.write(first.offset, pieces).err_into()).await
}

type Step<T> = Shared<LocalBoxFuture<'static, Result<T>>>;

/// Dropping it ends the block at its last sync.
pub struct BlockWriter {
    open: Rc<OpenBlock>,
    /// What the next sync must wait for.
    unfinished: Vec<Step<()>>,
}

impl BlockWriter {
    pub(crate) fn new(blocks: Rc<Blocks>, block: BlockId, claimed: Extent, purpose: Purpose) -> Self {
        let open = OpenBlock { blocks, block, claimed, purpose, written: Cell::new(0), logged: Cell::new(0) };
        Self { open: Rc::new(open), unfinished: Vec::new() }
    }

    pub fn length(&self) -> u64 {
        self.open.written.get().into()
    }

    /// Writes the packets that follow those written so far.
    pub fn append(&mut self, packets: Vec<Bytes>) -> Result<Step<()>> {
        let (open, start) = (self.open.clone(), self.length());
        let end = start + packet::data_length(total_length(&packets)) as u64;
        if start != packet::floor(start) || end > open.claimed.capacity.into() {
            return Err(ErrorKind::Invalid.because(format!("block {} has ended at byte {start}", open.block)));
        }
        open.written.set(end as u32);
        let position = open.claimed.offset + packet::framed_length(start);
        let write = async move { Ok(open.claimed.segment.data.write(position, packets).await?) };
        self.unfinished.push(write.boxed_local().shared());
        Ok(self.unfinished.last().expect("just pushed").clone())
    }

    /// Makes everything appended so far durable and readable. It fails if any earlier step has.
    pub fn sync(&mut self) -> Step<Synced> {
        let (open, length, earlier) =
            (self.open.clone(), self.open.written.get(), std::mem::take(&mut self.unfinished));
        let sync = async move {
            join_all(earlier).await.into_iter().collect::<Result<()>>()?;
            if open.purpose == Purpose::Copy && length < open.claimed.capacity {
                return Err(ErrorKind::Invalid.because(format!("the copy of block {} is not whole", open.block)));
            }
            commit(&[(open, length)], ready(Ok(()))).await
        };
        let sync = sync.boxed_local().shared();
        self.unfinished.push(sync.clone().map(|synced| synced.map(drop)).boxed_local().shared());
        sync
    }
}
