//! Answers a reader from a finalized shuffle's layers, with one disk read per layer for any number of partitions.

use super::Shuffle;
use super::layer::{Layer, Loaded};
use super::runs::{Entry, Runs};
use super::spill::Stretch;
use bytes::Bytes;
use futures::future::try_join_all;
use shardmill_base::batch::{Header, Totals};
use shardmill_base::limits::{CACHE_LINE_BYTES, KIB};
use shardmill_base::{Buffer, Result, prefetch};
use shardmill_rpc::wire::{self, Cursor};
use std::ops::Range;

const PARTITIONS_PER_REPLY: usize = 8192;
const LOOKAHEAD: usize = 4;
const LAYERS_AT_ONCE: usize = 32;
/// Shorter batches are cheaper to copy than to send from where they lie.
const LENT_BYTES_MIN: usize = 2 * KIB;

struct Reading<'a> {
    shuffle: &'a Shuffle,
    partitions: Range<u32>,
    maps: Option<Range<u32>>,
    cursor: Cursor,
    room: u64,
    loaded: Vec<Loaded>,
    skipped: Totals,
}

impl Reading<'_> {
    fn is_wanted(&self, batch: &Header) -> bool {
        self.maps.as_ref().is_none_or(|maps| maps.contains(&batch.map.get()))
    }

    /// A spill that has none of the wanted maps is passed on its headers alone. Then it also gives their totals.
    async fn find(&self, layer: &Layer, may_pass: bool) -> Result<(Stretch, Totals)> {
        let (stretch, mut passed, mut has_any) = (layer.find(&self.partitions).await?, Totals::default(), false);
        if may_pass && self.maps.is_some() && layer.memory_bytes() == 0 {
            let visit = |batch: &Header| {
                if !self.shuffle.ledger.borrow().is_loser(batch) {
                    has_any |= self.is_wanted(batch);
                    passed.add(batch);
                }
            };
            layer.visit_headers(&stretch, visit).await?;
            if !has_any {
                return Ok((Stretch::default(), passed));
            }
        }
        Ok((stretch, Totals::default()))
    }

    /// Loads from the next layers. Returns false once there are no more.
    async fn advance(&mut self) -> Result<bool> {
        let (first, mut skip) = (self.cursor.layer as usize, self.cursor.offset);
        let layers: Vec<_> = self.shuffle.sealed.borrow().iter().skip(first).take(LAYERS_AT_ONCE).cloned().collect();
        let found =
            try_join_all(layers.iter().zip(0..).map(|(layer, index)| self.find(layer, index > 0 || skip == 0))).await?;
        let mut loads = Vec::new();
        for (layer, (stretch, passed)) in layers.iter().zip(&found) {
            let left = (stretch.bytes.end - stretch.bytes.start).saturating_sub(skip);
            let has_begun = !self.loaded.is_empty() || !loads.is_empty();
            if left > self.room && has_begun {
                self.room = 0;
                break;
            }
            self.skipped.merge(*passed);
            loads.extend((left > 0).then(|| layer.load(stretch, skip, self.room)));
            if left > self.room {
                let part = loads.pop().expect("just added").await?;
                (self.cursor.offset, self.room) = (skip + part.bytes, 0);
                self.loaded.push(part);
                break;
            }
            (self.cursor, self.room, skip) = (Cursor { layer: self.cursor.layer + 1, offset: 0 }, self.room - left, 0);
        }
        self.loaded.extend(try_join_all(loads).await?);
        Ok(!layers.is_empty())
    }

    /// The winners' wanted batches, in partition order.
    fn assemble(&mut self, may_lend: bool) -> Vec<Bytes> {
        let (ledger, loaded) = (self.shuffle.ledger.borrow(), std::mem::take(&mut self.loaded));
        let mut batches: Vec<(&Runs, Entry)> = Vec::with_capacity(loaded.iter().map(|it| it.entries.len()).sum());
        batches.extend(
            loaded.iter().flat_map(|it| it.runs.entries()[it.entries.clone()].iter().map(|&entry| (&*it.runs, entry))),
        );
        if ledger.has_losers || self.maps.is_some() {
            batches.retain(|&(runs, entry)| match runs.header(entry) {
                batch if ledger.is_loser(&batch) => false,
                batch if self.is_wanted(&batch) => true,
                batch => {
                    self.skipped.add(&batch);
                    false
                }
            });
        }
        if self.partitions.len() > 1 {
            batches.sort_by_key(|(_, entry)| entry.partition);
        }
        let bytes = batches.iter().map(|(_, entry)| entry.length as usize).sum();
        if bytes >= batches.len() * LENT_BYTES_MIN && (may_lend || loaded.iter().all(|it| !it.is_resident)) {
            return batches.into_iter().map(|(runs, entry)| runs.lend(entry)).collect();
        }
        let mut payload = Buffer::new(bytes);
        let mut rest = &mut payload[..];
        for (index, &(runs, entry)) in batches.iter().enumerate() {
            // Each is in another push, and too short for the processor to see it coming.
            if let Some(&(runs, soon)) = batches.get(index + LOOKAHEAD) {
                runs.batch(soon)
                    .iter()
                    .step_by(CACHE_LINE_BYTES)
                    .take(LENT_BYTES_MIN / CACHE_LINE_BYTES)
                    .for_each(prefetch);
            }
            rest.split_off_mut(..entry.length as usize).expect("it was measured").copy_from_slice(runs.batch(entry));
        }
        vec![payload.freeze()]
    }
}

/// About `room` bytes. With `may_lend`, the payload may keep the pushes that it is cut from.
pub async fn read(
    shuffle: &Shuffle,
    read: &wire::ReadPartitions,
    room: usize,
    may_lend: bool,
) -> Result<(wire::PartitionData, Vec<Bytes>)> {
    let (first, mut stored_bytes) = (read.partitions.start, 0);
    let tallies = |partitions: Range<u32>| partitions.map(|it| shuffle.ledger.borrow().partitions.tally(it)).collect();
    let fits = |&partition: &u32| {
        stored_bytes += shuffle.ledger.borrow().partitions.stored_bytes(partition);
        room == 0 || (stored_bytes <= room as u64 && read.from == Cursor::default() && read.maps.is_none())
    };
    let whole = read.partitions.range().take(PARTITIONS_PER_REPLY).take_while(fits).count() as u32;
    if room == 0 || read.partitions.range().is_empty() {
        return Ok((wire::PartitionData { tallies: tallies(first..first + whole), ..<_>::default() }, Vec::new()));
    }
    let mut reading = Reading {
        shuffle,
        partitions: first..first + whole.max(1),
        maps: read.maps.map(wire::Span::range),
        cursor: read.from,
        room: if whole > 0 { u64::MAX } else { room as u64 },
        loaded: Vec::new(),
        skipped: Totals::default(),
    };
    while reading.room > 0 && reading.advance().await? {}
    let payload = reading.assemble(may_lend);
    let is_complete = reading.cursor.layer as usize >= shuffle.sealed.borrow().len();
    let (tallies, next) =
        if is_complete { (tallies(reading.partitions), Cursor::default()) } else { (Vec::new(), reading.cursor) };
    Ok((wire::PartitionData { tallies, next, skipped: reading.skipped.into() }, payload))
}
