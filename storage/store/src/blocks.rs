//! A shard's blocks: where each lies, and how it is written, read and deleted.

use crate::Event;
use crate::segment::{Distrust, Kind, Segment, Synced, extent_bytes};
use crate::segment_log::Record;
use bytes::Bytes;
use futures::FutureExt;
use futures::channel::mpsc::UnboundedSender;
use futures::future::{LocalBoxFuture, Shared, join_all};
use futures::lock::Mutex;
use shardmill_base::buffer::total_length;
use shardmill_base::packet::{self, DATA_BYTES};
use shardmill_base::{BlockId, Buffer, Context, ErrorKind, Result};
use shardmill_rpc::wire;
use shardmill_shard::Disk;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::{ops::Range, rc::Rc};

#[derive(Clone)]
struct Extent {
    segment: Rc<Segment>,
    offset: u64,
    /// The data that may be read: for a durable block, what is synced.
    length: u64,
    /// The space that it takes, once its writer has gone.
    closed_bytes: Option<u64>,
}

pub struct Blocks {
    pub disk: Box<dyn Disk>,
    shard: u16,
    shards: u16,
    next_segment: Cell<u64>,
    /// The segment that takes new blocks, for each [`Kind`].
    active: [Mutex<Option<Rc<Segment>>>; 2],
    extents: RefCell<HashMap<BlockId, Extent>>,
    distrust: Distrust,
    events: UnboundedSender<Event>,
}

impl Blocks {
    /// Recovers the segments whose id is `shard` modulo `shards`, so the shard count may change between runs.
    pub async fn open(
        disk: Box<dyn Disk>,
        shard: u16,
        shards: u16,
        events: UnboundedSender<Event>,
    ) -> Result<Rc<Self>> {
        let files = disk.list().await?;
        let mine = |&(id, _): &(u64, Kind)| id % u64::from(shards) == u64::from(shard);
        let segments: BTreeSet<_> = files.iter().filter_map(|name| Kind::of_file(name)).filter(mine).collect();
        let (mut extents, distrust) = (HashMap::new(), Distrust::default());
        for &(id, kind) in &segments {
            let mut segment = Segment::open(&*disk, id, kind, distrust.clone()).await?;
            let records = segment.recover().await.context(|| format!("segment {id}"))?;
            if records.is_empty() && !segment.damaged {
                segment.remove_files(&*disk).await?;
            }
            let segment = Rc::new(segment);
            extents.extend(records.iter().map(|record| {
                let (offset, length) = (record.offset.get(), record.length.get());
                (
                    record.block(),
                    Extent { segment: segment.clone(), offset, length, closed_bytes: Some(extent_bytes(length)) },
                )
            }));
        }
        let next_segment = Cell::new(segments.last().map_or(shard.into(), |(id, _)| id + u64::from(shards)));
        let extents = RefCell::new(extents);
        Ok(Rc::new(Self { disk, shard, shards, next_segment, active: <_>::default(), extents, distrust, events }))
    }

    /// Announces every durable block.
    pub fn report(&self) {
        for (&block, extent) in self.extents.borrow().iter() {
            if extent.segment.kind == Kind::Durable && extent.length > 0 {
                self.announce(block, extent.length);
            }
        }
    }

    fn announce(&self, block: BlockId, length: u64) {
        let _ = self.events.unbounded_send(Event::Replica(wire::Replica {
            block: block.into(),
            length,
            shard: self.shard,
        }));
    }

    /// Starts a block of at most `capacity` bytes.
    pub async fn create(self: &Rc<Self>, block: BlockId, capacity: u64, kind: Kind) -> Result<BlockWriter> {
        let mut active = self.active[kind as usize].lock().await;
        self.distrust.borrow().clone().map_or(Ok(()), Err)?;
        if self.extents.borrow().contains_key(&block) {
            return Err(ErrorKind::Conflict.because(format!("block {block} exists already")));
        }
        if let Some(full) = active.take_if(|segment| segment.is_full()) {
            full.retire().await;
        }
        let segment = match &*active {
            Some(segment) => segment.clone(),
            None => active.insert(self.new_segment(kind).await?).clone(),
        };
        let offset = segment.claim(&*self.disk, extent_bytes(capacity)).await?;
        segment.blocks.update(|blocks| blocks + 1);
        let extent = Extent { segment: segment.clone(), offset, length: 0, closed_bytes: None };
        self.extents.borrow_mut().insert(block, extent);
        let open = OpenBlock { blocks: self.clone(), segment, block, offset, capacity, length: Cell::new(0) };
        Ok(BlockWriter { open: Rc::new(open), unfinished: Vec::new() })
    }

    async fn new_segment(&self, kind: Kind) -> Result<Rc<Segment>> {
        let id = self.next_segment.replace(self.next_segment.get() + u64::from(self.shards));
        let segment = Segment::open(&*self.disk, id, kind, self.distrust.clone()).await?;
        if kind == Kind::Durable {
            segment.begin_log(&*self.disk).await?;
        }
        Ok(Rc::new(segment))
    }

    fn find(&self, block: BlockId, range: &Range<u64>) -> Result<Extent> {
        let extent = self.extents.borrow().get(&block).filter(|extent| range.end <= extent.length).cloned();
        extent.ok_or_else(|| ErrorKind::NotFound.because(format!("block {block} is not here up to byte {}", range.end)))
    }

    /// The checked packets that hold `range`, which starts a packet.
    pub async fn read_packets(&self, block: BlockId, range: Range<u64>) -> Result<Buffer> {
        let extent = self.find(block, &range)?;
        let start = packet::framed_length(range.start);
        let end = packet::framed_length(range.end.next_multiple_of(DATA_BYTES as u64).min(extent.length));
        let packets = extent.segment.data.read(extent.offset + start, (end - start) as usize).await;
        let packets =
            packets.map_err(|cause| ErrorKind::Corrupt.because(format!("cannot read block {block}: {cause}")))?;
        packet::verify(&packets, block, range.start)?;
        Ok(packets)
    }

    /// Exactly the bytes `range` of a spill, unchecked: its batches have their producers' checksums.
    pub async fn read_spill(&self, block: BlockId, range: Range<u64>) -> Result<Buffer> {
        let extent = self.find(block, &range)?;
        let (start, end) = (packet::framed_position(range.start), packet::framed_length(range.end));
        let mut bytes = extent.segment.data.read(extent.offset + start, end.saturating_sub(start) as usize).await?;
        let mut length = 0;
        for span in packet::spans(range).filter(|span| !span.is_empty()) {
            bytes.copy_within((span.start - start) as usize..(span.end - start) as usize, length);
            length += (span.end - span.start) as usize;
        }
        bytes.truncate(length);
        Ok(bytes)
    }

    /// Deletes blocks and frees their space. One that is still being written is left for a later order.
    pub async fn delete(&self, blocks: impl IntoIterator<Item = BlockId>) {
        let mut by_segment = HashMap::<_, Vec<_>>::new();
        for block in blocks {
            let found = self.extents.borrow().get(&block).cloned();
            match found {
                Some(Extent { closed_bytes: None, .. }) => {}
                Some(extent) => {
                    self.extents.borrow_mut().remove(&block);
                    by_segment.entry(Rc::as_ptr(&extent.segment)).or_default().push((block, extent));
                }
                None => self.announce(block, 0),
            }
        }
        for doomed in by_segment.into_values() {
            let segment = &doomed[0].1.segment;
            let logged = doomed.iter().filter(|(_, extent)| segment.kind == Kind::Durable && extent.length > 0);
            let records: Vec<_> = logged.map(|(block, extent)| Record::new(*block, extent.offset, 0)).collect();
            if !records.is_empty()
                && let Err(error) = segment.commit(records.clone()).await
            {
                // A full disk must still delete. After a restart the block is back, unreadable, and is deleted again.
                tracing::warn!(%error, "cannot log a delete");
            }
            self.release(segment, doomed.iter().map(|(_, extent)| extent)).await;
            records.iter().for_each(|record| self.announce(record.block(), 0));
        }
    }

    async fn release(&self, segment: &Rc<Segment>, extents: impl ExactSizeIterator<Item = &Extent>) {
        // Held so that no block is placed in a segment that is going.
        let mut active = self.active[segment.kind as usize].lock().await;
        segment.blocks.update(|blocks| blocks - extents.len());
        let is_empty = segment.blocks.get() == 0 && !segment.damaged;
        active.take_if(|active| is_empty && Rc::ptr_eq(active, segment));
        drop(active);
        if !is_empty {
            for extent in extents {
                segment.free(extent.offset..extent.offset + extent.closed_bytes.unwrap_or(0)).await;
            }
        } else if let Err(error) = segment.remove_files(&*self.disk).await {
            tracing::debug!(%error, "cannot remove an empty segment until the next start");
        }
    }
}

/// Shared by a block's writer and its unfinished writes, so it closes only when the disk is done with it.
struct OpenBlock {
    blocks: Rc<Blocks>,
    segment: Rc<Segment>,
    block: BlockId,
    offset: u64,
    capacity: u64,
    length: Cell<u64>,
}

impl OpenBlock {
    fn change<T>(&self, change: impl FnOnce(&mut Extent) -> T) -> T {
        change(self.blocks.extents.borrow_mut().get_mut(&self.block).expect("open blocks are never deleted"))
    }
}

impl Drop for OpenBlock {
    fn drop(&mut self) {
        let used = extent_bytes(self.length.get());
        let unused = self.offset + used..self.offset + extent_bytes(self.capacity);
        let is_empty = self.change(|extent| {
            extent.closed_bytes = Some(used);
            extent.length == 0
        });
        let (blocks, segment, block) = (self.blocks.clone(), self.segment.clone(), self.block);
        shardmill_shard::spawn(async move {
            segment.unclaim(unused).await;
            if is_empty {
                blocks.delete([block]).await;
            }
        });
    }
}

type Step<T> = Shared<LocalBoxFuture<'static, Result<T>>>;

/// Appends to a block, with many writes in flight. Dropping it ends the block at its last sync.
pub struct BlockWriter {
    open: Rc<OpenBlock>,
    /// What the next sync must wait for.
    unfinished: Vec<Step<()>>,
}

impl BlockWriter {
    pub fn length(&self) -> u64 {
        self.open.length.get()
    }

    /// Writes the packets that follow those written so far.
    pub fn append(&mut self, packets: Vec<Bytes>) -> Result<Step<()>> {
        let (open, start) = (self.open.clone(), self.length());
        let end = start + packet::data_length(total_length(&packets)) as u64;
        if start != packet::floor(start) || end > open.capacity {
            return Err(ErrorKind::Invalid.because(format!("block {} has ended at byte {start}", open.block)));
        }
        open.length.set(end);
        let write =
            async move { Ok(open.segment.data.write(open.offset + packet::framed_length(start), packets).await?) };
        self.unfinished.push(write.boxed_local().shared());
        Ok(self.unfinished.last().expect("just pushed").clone())
    }

    /// Makes everything appended so far durable and readable. It fails if any earlier step has.
    pub fn sync(&mut self) -> Step<Synced> {
        let (open, length, earlier) = (self.open.clone(), self.length(), std::mem::take(&mut self.unfinished));
        let sync = async move {
            join_all(earlier).await.into_iter().collect::<Result<()>>()?;
            let synced = open.segment.commit([Record::new(open.block, open.offset, length)]).await?;
            open.change(|extent| extent.length = length);
            open.blocks.announce(open.block, length);
            Ok(synced)
        };
        let sync = sync.boxed_local().shared();
        self.unfinished.push(sync.clone().map(|synced| synced.map(drop)).boxed_local().shared());
        sync
    }

    /// Writes a whole spill, and makes it readable without a sync.
    pub async fn write_spill(mut self, packets: Vec<Bytes>) -> Result<()> {
        self.append(packets)?.await?;
        self.open.change(|extent| extent.length = self.length());
        Ok(())
    }
}
