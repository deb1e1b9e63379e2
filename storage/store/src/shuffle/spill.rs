//! Runs on disk, written in one sequential pass: the batches in partition order, a copy of each one's header, and a table
//! of where each partition starts in both. Nothing here is synced or checksummed: readers check the batches and totals.

use super::runs::Runs;
use crate::blocks::Blocks;
use crate::segment::Kind;
use crate::volume::Extent;
use bytes::Bytes;
use futures::{StreamExt, stream};
use shardmill_base::batch::{self, HEADER_BYTES, Header};
use shardmill_base::limits::{MIB, SECTOR_BYTES};
use shardmill_base::{BlockId, Error, ErrorKind, Result};
use shardmill_rpc::wire::ShuffleUsage;
use std::cell::RefCell;
use std::{ops::Range, rc::Rc};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

const WRITE_BYTES: usize = MIB;
const WRITES_AT_ONCE: usize = 8;
/// The table is kept in memory too if the spill is this many times larger, so a spill costs little at any fan-out.
const BYTES_PER_KEPT_TABLE_BYTE: usize = 2048;

/// A partition's first byte and first batch.
type Row = [U32; 2];

/// Where some partitions lie in a layer.
#[derive(Clone, Default)]
pub struct Stretch {
    pub bytes: Range<u64>,
    pub batches: Range<usize>,
}

/// Its space is freed on drop.
pub struct Spill {
    blocks: Rc<Blocks>,
    extent: Extent,
    usage: Rc<RefCell<ShuffleUsage>>,
    partitions: Range<u32>,
    headers_start: u64,
    table_start: u64,
    table: Option<Vec<Row>>,
}

fn damaged() -> Error {
    ErrorKind::Corrupt.because("a spill is damaged")
}

/// Cuts a series of pieces into writes.
fn writes(mut pieces: impl Iterator<Item = Bytes>) -> impl Iterator<Item = Vec<Bytes>> {
    let mut rest = Bytes::new();
    std::iter::from_fn(move || {
        let (mut write, mut room) = (Vec::new(), WRITE_BYTES);
        while let Some(mut piece) =
            Some(std::mem::take(&mut rest)).filter(|it| !it.is_empty()).or_else(|| pieces.next())
        {
            if piece.len() >= room {
                rest = piece.split_off(room);
                write.push(piece);
                break;
            }
            room -= piece.len();
            write.push(piece);
        }
        (!write.is_empty()).then_some(write)
    })
}

impl Spill {
    /// `runs` are grouped, and not empty. `progress` is called after each write.
    pub async fn write(
        runs: &Runs,
        blocks: &Rc<Blocks>,
        usage: &Rc<RefCell<ShuffleUsage>>,
        progress: impl Fn(),
    ) -> Result<Self> {
        let entries = runs.entries();
        let partitions = entries[0].partition..entries[entries.len() - 1].partition + 1;
        let (mut table, mut offset) = (Vec::<Row>::new(), 0);
        for (batch, entry) in (0..).zip(entries) {
            table.resize((entry.partition - partitions.start) as usize + 1, [offset, batch].map(U32::new));
            offset += entry.length;
        }
        table.push([offset, entries.len() as u32].map(U32::new));
        let table_start = runs.bytes() + entries.len() * HEADER_BYTES;
        let (length, rows) = (table_start + table.as_bytes().len(), Bytes::copy_from_slice(table.as_bytes()));
        let capacity = u32::try_from(length).map_err(|_| ErrorKind::Invalid.because("a spill is too large"))?;
        let extent = blocks.claim(Kind::Spill, &[capacity]).await?.remove(0);
        blocks.volume(&extent).open_blocks.update(|open| open - 1);
        usage.borrow_mut().disk_bytes += length as u64;
        let spill = Self {
            blocks: blocks.clone(),
            extent,
            usage: usage.clone(),
            partitions,
            headers_start: runs.bytes() as u64,
            table_start: table_start as u64,
            table: (rows.len() * BYTES_PER_KEPT_TABLE_BYTE <= length).then_some(table),
        };
        let headers = entries.chunks(WRITE_BYTES / HEADER_BYTES).map(|entries| {
            Bytes::copy_from_slice(Vec::from_iter(entries.iter().map(|&entry| runs.header(entry))).as_bytes())
        });
        let pieces = entries.iter().map(|&entry| runs.lend(entry)).chain(headers).chain([rows]);
        let write =
            async |(pieces, position)| spill.extent.segment.data.write(position, pieces).await.map(|()| progress());
        let writes = writes(pieces).zip((spill.extent.offset..).step_by(WRITE_BYTES));
        // Every write is waited for, so that none is under way when the space is freed.
        stream::iter(writes)
            .map(write)
            .buffer_unordered(WRITES_AT_ONCE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .collect::<std::io::Result<()>>()?;
        let (disk_writes, disk_written_bytes) = (length.div_ceil(WRITE_BYTES) as u64, length as u64);
        usage.borrow_mut().add(ShuffleUsage { spills: 1, disk_writes, disk_written_bytes, ..<_>::default() });
        Ok(spill)
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let skipped = range.start as usize % SECTOR_BYTES;
        let length = skipped + (range.end - range.start) as usize;
        let read = self.extent.segment.data.read(self.extent.offset + range.start - skipped as u64, length).await?;
        self.usage.borrow_mut().add(ShuffleUsage { disk_reads: 1, disk_read_bytes: length as u64, ..<_>::default() });
        // A short read would otherwise keep several times its size.
        Ok(if length < 4 * SECTOR_BYTES {
            Bytes::copy_from_slice(&read[skipped..])
        } else {
            read.freeze().slice(skipped..)
        })
    }

    pub async fn find(&self, partitions: &Range<u32>) -> Result<Stretch> {
        let Range { start: lowest, end: highest } = self.partitions;
        let [first, last] = [partitions.start, partitions.end].map(|it| (it.clamp(lowest, highest) - lowest) as usize);
        let [start, end] = match &self.table {
            _ if first >= last => return Ok(Stretch::default()),
            Some(table) => [table[first], table[last]],
            None => {
                let position = |row: usize| self.table_start + (row * size_of::<Row>()) as u64;
                let rows = self.read(position(first)..position(last + 1)).await?;
                let rows = <[Row]>::ref_from_bytes(&rows).expect("whole rows were read");
                [rows[0], rows[last - first]]
            }
        };
        let [[start, first], [end, last]] = [start, end].map(|row| row.map(|it| u64::from(it.get())));
        let headers_end = self.headers_start + last * HEADER_BYTES as u64;
        let is_sound = start <= end && end <= self.headers_start && first <= last && headers_end <= self.table_start;
        is_sound.then_some(Stretch { bytes: start..end, batches: first as usize..last as usize }).ok_or_else(damaged)
    }

    pub async fn headers(&self, batches: Range<usize>) -> Result<Vec<Header>> {
        let position = |batch: usize| self.headers_start + (batch * HEADER_BYTES) as u64;
        let headers = self.read(position(batches.start)..position(batches.end)).await?;
        Ok(headers.chunks(HEADER_BYTES).filter_map(Header::peek).collect())
    }

    /// The whole batches that start `bytes` and fit in `room`, and at least one.
    pub async fn load(&self, bytes: Range<u64>, room: u64) -> Result<Runs> {
        let read = batch::read_whole(bytes, room, |range| self.read(range)).await?.ok_or_else(damaged)?;
        let mut runs = Runs::default();
        runs.add(read.clone(), batch::headers(&read));
        Ok(runs)
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        self.usage.borrow_mut().disk_bytes -= u64::from(self.extent.capacity);
        let (blocks, extent) = (self.blocks.clone(), self.extent.clone());
        shardmill_shard::spawn(async move { blocks.discard(vec![(BlockId::default(), extent)]).await });
    }
}
