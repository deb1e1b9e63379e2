//! A shard's blocks, over all its disks: where each lies, and how it is started, read and deleted.

use crate::block_writer::BlockWriter;
use crate::segment::Kind;
use crate::segment_log::Record;
use crate::volume::{Damage, Extent, Volume};
use crate::{Event, ShardHealth};
use futures::channel::mpsc::UnboundedSender;
use futures::future::{join_all, try_join_all};
use shardmill_base::packet::DATA_BYTES;
use shardmill_base::{BlockId, Buffer, ErrorKind, Result, balance};
use shardmill_rpc::wire::{self, Condition};
use shardmill_shard::{Disk, spawn};
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::{ops::Range, rc::Rc};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Write,
    /// It may take the place of a replica that is short, damaged or on a disk that is going.
    Copy,
}

pub struct Blocks {
    shard: u16,
    volumes: Vec<Rc<Volume>>,
    /// What can be read.
    extents: RefCell<BTreeMap<BlockId, Extent>>,
    /// Second replicas that were found at the start. Until one of each pair is chosen, neither counts.
    pub(crate) twins: RefCell<Vec<(BlockId, Extent)>>,
    /// The blocks being written, and whether each is to be deleted when its writer has gone.
    writing: RefCell<HashMap<BlockId, bool>>,
    bytes: Cell<u64>,
    events: UnboundedSender<Event>,
}

impl Blocks {
    pub async fn open(
        disks: Vec<Option<Box<dyn Disk>>>,
        shard: u16,
        shards: u16,
        events: UnboundedSender<Event>,
    ) -> Result<Rc<Self>> {
        let volumes = disks.into_iter().zip(0..).map(|(disk, index)| Rc::new(Volume::new(disk, index, shard, shards)));
        let (extents, twins, writing, bytes) = <_>::default();
        let blocks = Rc::new(Self { shard, volumes: volumes.collect(), extents, twins, writing, bytes, events });
        let found = |block, extent: Extent| {
            if let Some(twin) = blocks.set(block, Some(extent.clone())) {
                blocks.set(block, Some(Extent { sound_length: 0, ..extent }));
                blocks.twins.borrow_mut().push((block, twin));
            }
        };
        try_join_all(blocks.volumes.iter().map(|volume| volume.recover(&found))).await?;
        Ok(blocks)
    }

    /// Returns what was there.
    pub(crate) fn set(&self, block: BlockId, extent: Option<Extent>) -> Option<Extent> {
        let (mut extents, length) =
            (self.extents.borrow_mut(), |it: &Option<Extent>| it.as_ref().map_or(0, |it| it.length));
        let added = length(&extent);
        let earlier = match extent {
            Some(extent) => extents.insert(block, extent),
            None => extents.remove(&block),
        };
        self.bytes.update(|bytes| bytes + u64::from(added) - u64::from(length(&earlier)));
        earlier
    }

    pub(crate) fn volume(&self, extent: &Extent) -> &Volume {
        &self.volumes[usize::from(extent.segment.volume)]
    }

    /// How many blocks there are, and their bytes.
    pub fn totals(&self) -> (usize, u64) {
        (self.extents.borrow().len(), self.bytes.get())
    }

    /// The block that is `skipped` on from the first after `block`, going round, with its sound length.
    pub fn next_after(&self, block: BlockId, skipped: usize) -> Option<(BlockId, u64)> {
        let (extents, after) = (self.extents.borrow(), (std::ops::Bound::Excluded(block), std::ops::Bound::Unbounded));
        extents.range(after).chain(&*extents).nth(skipped).map(|(&block, extent)| (block, extent.sound_length.into()))
    }

    /// Announces every block.
    pub fn report(&self) {
        self.extents.borrow().keys().for_each(|&block| self.announce(block));
    }

    /// Tells the node how the block stands now.
    pub(crate) fn announce(&self, block: BlockId) {
        let (length, disk, condition) = match self.extents.borrow().get(&block) {
            Some(Extent { segment, length, sound_length, .. }) => (
                *sound_length,
                segment.volume,
                if sound_length < length { Condition::Damaged } else { Condition::Whole },
            ),
            None => (0, 0, Condition::Gone),
        };
        let replica = wire::Replica { block: block.into(), length: length.into(), shard: self.shard, disk, condition };
        let _ = self.events.unbounded_send(Event::Replica(replica));
    }

    /// Looks at each disk, without waiting for any.
    pub fn probe(&self) {
        self.volumes.iter().cloned().for_each(|volume| spawn(async move { volume.probe().await }));
    }

    pub fn health(&self) -> ShardHealth {
        let describe = |volume: &Rc<Volume>| wire::DiskHealth {
            free_bytes: volume.free_bytes.get(),
            latency_ms: volume.watch.latency().as_millis() as u32,
            has_failed: volume.watch.check().is_err(),
            is_distrusted: volume.watch.is_distrusted.get(),
        };
        let quiet = self.volumes.iter().filter(|volume| volume.is_closed.get() && volume.open_blocks.get() == 0);
        ShardHealth {
            shard: self.shard,
            disks: self.volumes.iter().map(describe).collect(),
            open_blocks: self.writing.borrow().len() as u32,
            quiet_disks: quiet.map(|volume| volume.index).collect(),
            ..ShardHealth::default()
        }
    }

    /// False if every disk has failed or is closed, as on a draining node.
    pub fn has_open_disk(&self) -> bool {
        self.volumes.iter().any(|volume| volume.takes_blocks())
    }

    /// Of all its disks that work.
    pub fn free_bytes(&self) -> u64 {
        self.volumes.iter().filter(|it| it.watch.check().is_ok()).map(|it| it.free_bytes.get()).sum()
    }

    pub fn close_disks(&self, closed: &[u16]) {
        self.volumes.iter().for_each(|volume| volume.is_closed.set(closed.contains(&volume.index)));
    }

    pub async fn reclaim(self: Rc<Self>) {
        join_all(self.volumes.iter().map(|volume| volume.reclaim())).await;
    }

    /// Starts a block of at most `capacity` bytes.
    pub async fn create(self: &Rc<Self>, block: BlockId, capacity: u64, purpose: Purpose) -> Result<BlockWriter> {
        Ok(self.create_together(&[(block, capacity)], purpose).await?.remove(0))
    }

    /// Starts blocks, each with its capacity, that lie one after another on one disk.
    pub async fn create_together(
        self: &Rc<Self>,
        blocks: &[(BlockId, u64)],
        purpose: Purpose,
    ) -> Result<Vec<BlockWriter>> {
        let mut capacities = Vec::new();
        let claim = async {
            for &(block, capacity) in blocks {
                let capacity =
                    u32::try_from(capacity).map_err(|_| ErrorKind::Invalid.because("the block is too large"))?;
                let must_stay = |it: &Extent| {
                    purpose != Purpose::Copy || (it.sound_length > capacity && self.volume(it).takes_blocks())
                };
                if self.extents.borrow().get(&block).is_some_and(must_stay)
                    || self.writing.borrow().contains_key(&block)
                {
                    return Err(ErrorKind::Conflict.because(format!("block {block} exists already")));
                }
                self.writing.borrow_mut().insert(block, false);
                capacities.push(capacity);
            }
            self.claim(Kind::Durable, &capacities).await
        };
        let claimed = claim.await;
        let extents =
            claimed.inspect_err(|_| blocks[..capacities.len()].iter().for_each(|it| self.end_writing(it.0)))?;
        Ok(blocks
            .iter()
            .zip(extents)
            .map(|(it, extent)| BlockWriter::new(self.clone(), it.0, extent, purpose))
            .collect())
    }

    /// Tries the disks in turn, the likeliest to have room and time first.
    pub(crate) async fn claim(&self, kind: Kind, capacities: &[u32]) -> Result<Vec<Extent>> {
        // A job that is running on a draining node may still spill.
        let mut volumes: Vec<_> = self.volumes.iter().filter(|it| kind == Kind::Spill || !it.is_closed.get()).collect();
        if volumes.len() > 1 {
            let (limit, mut random) =
                (balance::lag_limit(volumes.iter().map(|it| it.watch.latency())), fastrand::Rng::new());
            volumes.sort_by_cached_key(|it| {
                let lot = balance::lot(it.free_bytes.get(), it.open_blocks.get(), &mut random);
                (!it.takes_blocks(), it.watch.latency() > limit, lot)
            });
        }
        let mut first_error = None;
        for volume in volumes {
            volume.open_blocks.update(|open| open + capacities.len() as u32);
            match volume.claim(kind, capacities).await {
                Ok(extents) => return Ok(extents),
                Err(error) => drop(first_error.get_or_insert(error)),
            }
            volume.open_blocks.update(|open| open - capacities.len() as u32);
        }
        Err(first_error.unwrap_or_else(|| ErrorKind::Other.because("it is draining, or its disks are retired")))
    }

    pub(crate) fn end_writing(&self, block: BlockId) {
        self.writing.borrow_mut().remove(&block);
    }

    pub(crate) fn is_deleted(&self, block: BlockId) -> bool {
        self.writing.borrow().get(&block) == Some(&true)
    }

    pub(crate) fn extent(&self, block: BlockId) -> Option<Extent> {
        self.extents.borrow().get(&block).cloned()
    }

    fn find(&self, block: BlockId, range: &Range<u64>) -> Result<Extent> {
        let extent = self.extent(block).filter(|extent| range.end <= extent.length.into());
        extent.ok_or_else(|| ErrorKind::NotFound.because(format!("block {block} is not here up to byte {}", range.end)))
    }

    /// How much data the packets have that hold the block's first `length` bytes.
    pub fn whole_packets(&self, block: BlockId, length: u64) -> Result<u64> {
        Ok(length.next_multiple_of(DATA_BYTES as u64).min(self.find(block, &(0..length))?.length.into()))
    }

    /// The checked packets that hold `range`, which starts a packet. Damage is announced, so that it is repaired.
    pub async fn read_packets(&self, block: BlockId, range: Range<u64>) -> Result<Buffer> {
        let extent = self.find(block, &range)?;
        let (position, damage) = match extent.read(block, range).await {
            Ok(packets) => return Ok(packets),
            Err(damage) => damage,
        };
        let Some(current) = self.extent(block).filter(|current| current.is(&extent)) else {
            return Err(ErrorKind::NotFound.because(format!("block {block} has just been deleted or moved")));
        };
        let cause = match damage {
            Damage::Checksum => format!("fails its checksum at byte {position}"),
            Damage::Unreadable(cause) => format!("cannot be read at byte {position}: {cause}"),
        };
        if position < current.sound_length.into() {
            tracing::warn!(%block, cause, "a replica is damaged");
            self.judge(block, Extent { sound_length: position as u32, ..current }).await;
        }
        Err(ErrorKind::Corrupt.because(format!("block {block} {cause}")))
    }

    /// Announces how much of a replica is sound, and logs it, so that a restart does not trust it again.
    pub(crate) async fn judge(&self, block: BlockId, extent: Extent) {
        self.set(block, Some(extent.clone()));
        self.announce(block);
        let mut record = Record::new(block, extent.offset, extent.length);
        record.unsound_bytes = (extent.length - extent.sound_length).into();
        // An open block's writer may have logged more than can be read yet.
        if extent.capacity > 0 {
            let _ = extent.segment.log([record]).await;
        }
    }

    /// The blocks are gone for readers and reports at once. The future that it returns frees their space.
    pub fn delete(self: &Rc<Self>, blocks: Vec<BlockId>) -> impl Future<Output = ()> + use<> {
        let mut doomed = Vec::new();
        for block in blocks {
            let extent = self.set(block, None);
            self.announce(block);
            let is_open = self.writing.borrow_mut().get_mut(&block).map(|is_deleted| *is_deleted = true).is_some();
            // An open block's writer frees its own extent, which it may still be writing to.
            doomed.extend(extent.filter(|extent| !is_open || extent.capacity > 0).map(|extent| (block, extent)));
        }
        let blocks = self.clone();
        async move { blocks.discard(doomed).await }
    }

    /// Logs the end of extents that nothing refers to any more, and frees them.
    pub(crate) async fn discard(&self, mut doomed: Vec<(BlockId, Extent)>) {
        doomed.sort_by_key(|(_, extent)| Rc::as_ptr(&extent.segment));
        let by_segment = doomed.chunk_by(|(_, a), (_, b)| Rc::ptr_eq(&a.segment, &b.segment));
        join_all(by_segment.map(|doomed| self.volume(&doomed[0].1).delete(&doomed[0].1.segment, doomed))).await;
    }
}
