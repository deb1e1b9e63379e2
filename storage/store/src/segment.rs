//! A segment: a preallocated file that holds many blocks as extents, and the log beside it.

use crate::segment_log::{self, Record};
use bytes::Bytes;
use futures::channel::oneshot;
use futures::lock::Mutex;
use shardmill_base::limits::{GIB, KIB, MIB, PACKET_BYTES, SECTOR_BYTES};
use shardmill_base::{ErrorKind, Result, SharedSync, packet};
use shardmill_shard::{Disk, DiskFile};
use std::cell::{Cell, RefCell};
use std::{collections::HashMap, io, ops::Range, rc::Rc};

/// A segment takes no new blocks once either of its files has grown this far.
const DATA_BYTES_MAX: u64 = 16 * GIB as u64;
const LOG_BYTES_MAX: u64 = 16 * MIB as u64;
/// A write to new space takes three times as long to sync, so a log is filled with zeros this far ahead.
const LOG_GROWTH_BYTES: u64 = 128 * KIB as u64;
/// Allocating stalls the file's other writes, so a segment doubles, up to this much at a time.
const GROWTH_BYTES_MAX: u64 = 256 * MIB as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Written directly, synced and logged.
    Durable,
    /// Never synced, and with no log. A restart discards it.
    Spill,
}

/// Proof that a block's bytes and its log record are on the disk.
#[derive(Clone)]
pub struct Synced(());

/// Proof of the first half of that.
pub struct DataSynced(());

/// Proof of the second.
#[derive(Clone)]
pub struct Logged(());

impl Synced {
    pub fn of(_: DataSynced, _: Logged) -> Self {
        Self(())
    }
}

pub struct Segment {
    pub id: u64,
    pub kind: Kind,
    pub data: Rc<dyn DiskFile>,
    log: Option<Rc<dyn DiskFile>>,
    /// Held by the one task that is committing a group.
    log_length: Mutex<u64>,
    log_is_full: Cell<bool>,
    uncommitted: RefCell<Vec<(Record, oneshot::Sender<Result<Logged>>)>>,
    data_sync: SharedSync,
    /// Allocated and not yet claimed.
    spare: RefCell<Range<u64>>,
    /// The blocks here, open ones included.
    pub blocks: Cell<usize>,
    /// Set if the log may have lost records: the space that may hold blocks which we do not know of.
    unlisted: RefCell<Option<Vec<Range<u64>>>>,
    /// The index of its volume.
    pub volume: u16,
}

/// The space that a block of `length` bytes takes.
pub fn extent_bytes(length: u64) -> u64 {
    packet::framed_length(length).next_multiple_of(SECTOR_BYTES as u64)
}

impl Kind {
    fn file_name(self, id: u64) -> String {
        format!("{id:08}.{}", if self == Self::Durable { "blocks" } else { "spill" })
    }

    /// The segment that a file belongs to.
    pub fn of_file(name: &str) -> Option<(u64, Self)> {
        let (id, kind) = match name.split_once('.')? {
            (id, "blocks" | "log") => (id, Self::Durable),
            (id, "spill") => (id, Self::Spill),
            _ => return None,
        };
        Some((id.parse().ok()?, kind))
    }
}

fn log_name(id: u64) -> String {
    format!("{id:08}.log")
}

impl Segment {
    /// Opens a segment's files, creating any that is missing.
    pub async fn open(disk: &dyn Disk, id: u64, kind: Kind, volume: u16) -> Result<Self> {
        let (data, log) = match kind {
            Kind::Spill => (disk.open(&kind.file_name(id)).await?, None),
            Kind::Durable => {
                let data = disk.open(&kind.file_name(id)).await?;
                (data, Some(disk.open(&log_name(id)).await?))
            }
        };
        Ok(Self {
            id,
            kind,
            data,
            log,
            log_length: Mutex::new(0),
            log_is_full: Cell::new(false),
            uncommitted: RefCell::default(),
            data_sync: SharedSync::default(),
            spare: RefCell::new(0..0),
            blocks: Cell::new(0),
            unlisted: RefCell::default(),
            volume,
        })
    }

    /// Starts a new segment's log before it takes any data, so that data beside an empty log shows that the log was lost.
    pub async fn begin_log(&self, disk: &dyn Disk) -> Result<()> {
        self.write_group(&mut *self.log_length.lock().await, &[]).await?;
        Ok(disk.sync_names().await?)
    }

    /// Replays the log, and frees the space between the blocks that it finds.
    pub async fn recover(&mut self) -> Result<Vec<Record>> {
        let Some(log) = &self.log else { return Ok(Vec::new()) };
        // A killed process may have left records that were written and not synced.
        log.sync().await?;
        let length = log.length().await?;
        let whole_sectors = length - length % SECTOR_BYTES as u64;
        let (mut damaged, mut end) = (whole_sectors < length, 0);
        let mut blocks = HashMap::<u64, Record>::new();
        for start in (0..whole_sectors).step_by(MIB) {
            let sectors = log.read(start, MIB.min((whole_sectors - start) as usize)).await?;
            for (sector, position) in sectors.chunks(SECTOR_BYTES).zip((start..).step_by(SECTOR_BYTES)) {
                if sector.iter().all(|&byte| byte == 0) {
                    continue;
                }
                // Zeros are space that the log has yet to reach, unless something follows them.
                damaged |= std::mem::replace(&mut end, position + SECTOR_BYTES as u64) != position;
                match segment_log::decode(self.id, position, sector)? {
                    Some(records) => blocks.extend(records.iter().map(|record| (record.offset.get(), *record))),
                    None => damaged = true,
                }
            }
        }
        damaged |= end == 0;
        // A log ends in zeros unless the disk was full.
        let may_lack_deletes = damaged || end == length;
        // A log with no first sector must still look damaged after it has been added to.
        let end = end.max(SECTOR_BYTES as u64);
        *self.log_length.get_mut() = if whole_sectors < length { whole_sectors + SECTOR_BYTES as u64 } else { end };
        let mut blocks: Vec<_> = blocks.into_values().filter(|record| record.length != 0).collect();
        blocks.sort_by_key(|record| record.offset.get());
        self.blocks.set(blocks.len());
        let (mut gaps, mut gap_start, data_length) = (Vec::new(), 0, self.data.length().await?);
        for record in &mut blocks {
            // The file may have been cut short or lost.
            let (length, stored) = (u64::from(record.length.get()), data_length.saturating_sub(record.offset.get()));
            if stored < packet::framed_length(length) || (may_lack_deletes && !self.starts_intact(record).await) {
                record.unsound_bytes = record.length;
            }
            gaps.push(gap_start..record.offset.get());
            gap_start = record.offset.get() + extent_bytes(record.length.get().into());
        }
        gaps.push(gap_start..data_length);
        gaps.retain(|gap| !gap.is_empty());
        self.unlisted.replace(Some(gaps));
        if damaged && data_length > 0 {
            tracing::warn!(segment = self.id, "a log is damaged, so unlisted space is kept until no block is missing");
        } else {
            self.reclaim().await;
        }
        Ok(blocks)
    }

    async fn starts_intact(&self, record: &Record) -> bool {
        let length = packet::framed_length(record.length.get().into()).min(PACKET_BYTES as u64);
        let first = self.data.read(record.offset.get(), length as usize).await;
        first.is_ok_and(|first| packet::verify(&first, record.block(), 0).is_ok())
    }

    /// Frees the space that the log does not list.
    pub async fn reclaim(&self) {
        for gap in self.unlisted.take().into_iter().flatten() {
            self.free(gap).await;
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.unlisted.borrow().is_some()
    }

    pub fn file_names(&self) -> impl Iterator<Item = String> {
        [self.kind.file_name(self.id)].into_iter().chain(self.log.as_ref().map(|_| log_name(self.id)))
    }

    pub fn is_full(&self) -> bool {
        self.spare.borrow().start >= DATA_BYTES_MAX || self.log_is_full.get()
    }

    /// Claims an extent. The caller runs one claim at a time.
    pub async fn claim(&self, disk: &dyn Disk, bytes: u64) -> Result<u64> {
        let Range { start, end } = self.spare.borrow().clone();
        if start + bytes > end {
            let (needed, free) = (start + bytes - end, disk.free_bytes().await?);
            let ahead = end.min(GROWTH_BYTES_MAX).min(free / 8).next_multiple_of(SECTOR_BYTES as u64);
            let grown = end..end + needed.max(ahead);
            let allocate = async {
                // Checked again afterwards, because other shards may have claimed the same free space.
                let fits = needed < free && {
                    self.data.allocate(grown.clone()).await?;
                    disk.free_bytes().await? > 0
                };
                if fits { Ok(()) } else { Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is full")) }
            };
            if let Err(error) = allocate.await {
                self.free(grown).await;
                return Err(error.into());
            }
            self.spare.borrow_mut().end = grown.end;
        }
        let mut spare = self.spare.borrow_mut();
        spare.start += bytes;
        Ok(spare.start - bytes)
    }

    /// Takes back the end of an extent, which was never written.
    pub async fn unclaim(&self, unused: Range<u64>) {
        let is_last = self.spare.borrow().start == unused.end && !self.is_full();
        if is_last { self.spare.borrow_mut().start = unused.start } else { self.free(unused).await }
    }

    /// Frees the space that was allocated ahead, once the segment takes no more blocks.
    pub async fn retire(&self) {
        let spare = self.spare.replace(u64::MAX..u64::MAX);
        self.free(spare).await;
    }

    pub async fn free(&self, range: Range<u64>) {
        if !range.is_empty()
            && let Err(error) = self.data.deallocate(range).await
        {
            tracing::warn!(segment = self.id, %error, "cannot free space until the next start");
        }
    }

    /// Makes the data written so far durable. Those who ask meanwhile share the next sync.
    pub async fn sync_data(&self) -> Result<DataSynced> {
        self.data_sync.run(async { Ok(self.data.sync().await?) }).await?;
        Ok(DataSynced(()))
    }

    /// Makes `records` durable. Those that arrive meanwhile share the next write and sync.
    pub async fn log(&self, records: impl IntoIterator<Item = Record>) -> Result<Logged> {
        let mut outcome = None;
        for record in records {
            let (sender, receiver) = oneshot::channel();
            self.uncommitted.borrow_mut().push((record, sender));
            outcome = Some(receiver);
        }
        let mut outcome = outcome.expect("a commit has a record");
        let mut log_length = self.log_length.lock().await;
        match outcome.try_recv() {
            Ok(None) => {}
            Ok(Some(outcome)) => return outcome,
            Err(_) => return Err(ErrorKind::Other.because("the task that was writing the log was cancelled")),
        }
        let (records, waiters): (Vec<_>, Vec<_>) = self.uncommitted.take().into_iter().unzip();
        let outcome = self.write_group(&mut log_length, &records).await;
        waiters.into_iter().for_each(|waiter| drop(waiter.send(outcome.clone())));
        outcome
    }

    async fn write_group(&self, log_length: &mut u64, records: &[Record]) -> Result<Logged> {
        let log = self.log.as_ref().expect("only durable segments have a log");
        let (position, sectors) = (*log_length, Bytes::from(segment_log::encode(self.id, *log_length, records)));
        *log_length += sectors.len() as u64;
        self.log_is_full.set(*log_length >= LOG_BYTES_MAX);
        let zeros_end = |end: u64| (end + 1).next_multiple_of(LOG_GROWTH_BYTES);
        let needs_zeros = position == 0 || zeros_end(position) < zeros_end(*log_length);
        let zeros = || vec![0; (zeros_end(*log_length) - *log_length) as usize].into();
        // A full disk may still have room for the sectors themselves.
        if (!needs_zeros || log.write(position, vec![sectors.clone(), zeros()]).await.is_err())
            && let Err(error) = log.write(position, vec![sectors]).await
        {
            // If zeros are left, spoiling them tells the next start that records are missing.
            if log.write(position, vec![vec![u8::MAX; SECTOR_BYTES].into()]).await.is_ok() {
                log.sync().await?;
            }
            return Err(error.into());
        }
        log.sync().await?;
        Ok(Logged(()))
    }

    pub async fn remove_files(&self, disk: &dyn Disk) -> Result<()> {
        disk.remove(&self.kind.file_name(self.id)).await?;
        if self.log.is_some() {
            disk.sync_names().await?;
            disk.remove(&log_name(self.id)).await?;
        }
        Ok(())
    }
}
