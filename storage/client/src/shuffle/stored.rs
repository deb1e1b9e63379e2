//! A source in the block store, as two files of blocks, so that any replica serves it and the cluster repairs it.
//!
//! The data is the winners' batches in partition order. The index is a copy of each one's header, a row for each
//! partition, and the format's version.

use super::feed::{Chunk, Feed, Order, Outlet};
use super::{Shuffle, Tally};
use crate::{BlockWriter, FileReader, WriteOptions};
use bytes::Bytes;
use shardmill_base::batch::{self, HEADER_BYTES, Header, Totals};
use shardmill_base::limits::KIB;
use shardmill_base::{ErrorKind, Result, Token, check_version};
use shardmill_rpc::wire;
use shardmill_session::Control;
use std::ops::Range;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const VERSION: u64 = 1;
const ROWS_PER_READ: usize = 4096;
const HEADERS_PER_READ: u64 = 16 << 10;
/// Wanted batches that lie closer than this are fetched in one read.
const GAP_BYTES_MAX: u64 = 128 * KIB as u64;

/// Where a partition lies in the data and among the headers, and what it holds.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Row {
    data: [U64; 2],
    headers: [U64; 2],
    tally: [U64; 3],
}

impl Row {
    fn tally(&self) -> Tally {
        let [records, bytes, digest] = self.tally.map(U64::get);
        Tally { records, bytes, digest }
    }
}

/// Copies one source of a sealed shuffle into the block store, in about `memory_bytes`. The node that has it does this.
pub async fn store_source(control: &Control, name: wire::ShuffleName, source: u32, memory_bytes: usize) -> Result<()> {
    let shuffle = Shuffle::find(control, Token(name.owner), name.number).await?;
    let found = shuffle.layout.sources.get(source as usize).filter(|_| shuffle.layout.name == name);
    let found = found.ok_or_else(|| ErrorKind::Conflict.because(format!("shuffle {name} has been registered anew")))?;
    if found.data.is_some() || shuffle.layout.is_final {
        return Ok(());
    }
    let (lease, partitions) = (control.lease().await?, found.partitions.range());
    let options = WriteOptions { replicas: shuffle.layout.replicas, memory_bytes: memory_bytes / 2, ..<_>::default() };
    let client = shuffle.client.clone();
    let writer = || BlockWriter::new(client.clone(), lease.token(), options);
    let (mut data, mut index, mut keep) =
        (writer()?, Vec::new(), wire::KeepSource { shuffle: name, source, lease: lease.token().0, ..<_>::default() });
    // The two files take turns, because a small node has room for only one open block.
    let mut store = async |data: BlockWriter, index: &[u8]| {
        keep.data.blocks.extend(data.finish().await?.blocks);
        let mut blocks = writer()?;
        blocks.write(index).await?;
        blocks.finish().await.map(|part| keep.index.blocks.extend(part.blocks))
    };
    let order =
        Order { shuffle, source: source as usize, partitions: partitions.clone(), maps: None, bytes: memory_bytes / 8 };
    let (mut feed, mut rows, mut ends) = (Feed::start(order), Vec::new(), [0; 2]);
    for _ in partitions {
        let (starts, mut totals) = (ends, Totals::default());
        while let Some((header, batch)) = feed.next().await? {
            data.write(&batch).await?;
            index.extend_from_slice(header.as_bytes());
            if index.len() >= memory_bytes / 8 {
                store(std::mem::replace(&mut data, writer()?), &std::mem::take(&mut index)).await?;
            }
            totals.add(&header);
            ends = [ends[0] + batch.len() as u64, ends[1] + HEADER_BYTES as u64];
        }
        let [data, headers] = [0, 1].map(|it| [starts[it], ends[it]].map(U64::new));
        rows.push(Row { data, headers, tally: [totals.records, totals.bytes, totals.digest].map(U64::new) });
    }
    store(data, &[&index, rows.as_bytes(), &VERSION.to_le_bytes()].concat()).await?;
    control.call(keep).await.map(|_| lease.ended())
}

struct Stored<'a> {
    data: FileReader,
    index: FileReader,
    bytes: u64,
    outlet: &'a Outlet,
}

fn damaged() -> shardmill_base::Error {
    ErrorKind::DataLost.because("its stored files do not agree")
}

pub async fn fetch(Order { shuffle, source, partitions, maps, bytes }: Order, outlet: &Outlet) -> Result<()> {
    let wire::Source { partitions: all, data, index, .. } = &shuffle.layout.sources[source];
    let open = |part: &Option<Box<wire::Part>>| {
        let blocks = part.iter().flat_map(|part| part.blocks.clone()).collect();
        FileReader::new(shuffle.client.clone(), "its replicas".into(), blocks).read_ahead_at_most(bytes)
    };
    let stored = Stored { data: open(data), index: open(index), bytes: bytes as u64, outlet };
    let rows_end = stored.index.length().saturating_sub(size_of::<u64>() as u64);
    let position = |partition: u32| rows_end.saturating_sub(u64::from(all.end - partition) * size_of::<Row>() as u64);
    let version = stored.index.read_range(rows_end..u64::MAX).await?;
    check_version("it", U64::read_from_bytes(&version).map_err(|_| damaged())?.get(), VERSION)?;
    for first in partitions.clone().step_by(ROWS_PER_READ) {
        let end = partitions.end.min(first + ROWS_PER_READ as u32);
        let rows = stored.index.read_range(position(first)..position(end)).await?;
        let rows = <[Row]>::ref_from_bytes_with_elems(&rows, (end - first) as usize).map_err(|_| damaged())?;
        match &maps {
            _ if bytes == 0 => {
                outlet.send(Chunk { tallies: rows.iter().map(Row::tally).collect(), ..<_>::default() }).await?
            }
            None => stored.send_partitions(rows).await?,
            Some(maps) => {
                for row in rows {
                    stored.send_maps(row, maps).await?;
                }
            }
        }
    }
    Ok(())
}

impl Stored<'_> {
    /// The whole batches that start `range` and fit the buffer, and at least one.
    async fn batches(&self, range: Range<u64>) -> Result<Bytes> {
        let read = |range| async { self.data.read_range(range).await.map(Bytes::from) };
        batch::read_whole(range, self.bytes, read).await?.ok_or_else(damaged)
    }

    async fn send_partitions(&self, mut rows: &[Row]) -> Result<()> {
        let (mut position, end) = (rows[0].data[0].get(), rows[rows.len() - 1].data[1].get());
        while !rows.is_empty() {
            let batches = if position < end { self.batches(position..end).await? } else { Bytes::new() };
            position += batches.len() as u64;
            let complete = rows.iter().take_while(|row| row.data[1].get() <= position).count();
            let tallies = rows.split_off(..complete).expect("counted").iter().map(Row::tally).collect();
            self.outlet.send(Chunk { payload: [batches].into(), tallies, ..<_>::default() }).await?;
        }
        Ok(())
    }

    /// Goes by the headers, and reads little else than the wanted batches.
    async fn send_maps(&self, row: &Row, maps: &Range<u32>) -> Result<()> {
        let ([first, end], mut position, mut skipped) =
            (row.headers.map(U64::get), row.data[0].get(), Totals::default());
        let (step, mut wanted) = (HEADERS_PER_READ * HEADER_BYTES as u64, Vec::<Range<u64>>::new());
        for start in (first..end).step_by(step as usize) {
            let headers = self.index.read_range(start..end.min(start + step)).await?;
            for header in <[Header]>::ref_from_bytes(&headers).map_err(|_| damaged())? {
                let batch = position..position + header.batch_bytes() as u64;
                position = batch.end;
                if !maps.contains(&header.map.get()) {
                    skipped.add(header);
                    continue;
                }
                if wanted.last().is_some_and(|last| {
                    batch.start - last.end > GAP_BYTES_MAX || batch.end - wanted[0].start > self.bytes
                }) {
                    self.send_ranges(std::mem::take(&mut wanted)).await?;
                }
                wanted.push(batch);
            }
        }
        self.send_ranges(wanted).await?;
        self.outlet.send(Chunk { payload: [].into(), tallies: [row.tally()].into(), skipped }).await
    }

    async fn send_ranges(&self, ranges: Vec<Range<u64>>) -> Result<()> {
        let Some((start, end)) = ranges.first().zip(ranges.last()).map(|(first, last)| (first.start, last.end)) else {
            return Ok(());
        };
        let read = Bytes::from(self.data.read_range(start..end).await?);
        if read.len() as u64 != end - start {
            return Err(damaged());
        }
        let payload =
            ranges.iter().map(|range| read.slice((range.start - start) as usize..(range.end - start) as usize));
        self.outlet.send(Chunk { payload: payload.collect(), ..<_>::default() }).await
    }
}
