//! Reads a range of a finalized shuffle's partitions from all their sources, and checks that each is complete.

use super::feed::{Feed, Order};
use super::{Shuffle, Tally, codec, with_advice};
use bytes::{Buf, Bytes};
use shardmill_base::batch::{HEADER_BYTES, Totals};
use shardmill_base::limits::MIB;
use shardmill_base::{Context, ErrorKind, Result};
use std::{ops::Range, sync::Arc};

/// Whole records of one map, checked against their producer's checksum.
pub struct Batch {
    pub partition: u32,
    pub map: u32,
    pub records: Bytes,
    pub count: usize,
}

#[derive(Clone, Debug)]
pub struct ReaderOptions {
    /// About the most that the reader holds, half of it read ahead. It also holds any batch that is larger.
    pub buffer_bytes: usize,
    /// Only these maps' records, so that several tasks can share a skewed partition.
    pub maps: Option<Range<u32>>,
}

impl Default for ReaderOptions {
    fn default() -> Self {
        Self { buffer_bytes: 8 * MIB, maps: None }
    }
}

/// Gives partitions in order. Within one, batches come in no set order.
pub struct ShuffleReader {
    shuffle: Shuffle,
    options: ReaderOptions,
    /// Starts with the one being read.
    partitions: Range<u32>,
    /// The first source that has not been looked at.
    next_source: usize,
    feeds: Vec<Feed>,
    /// A batch may have been lost with the first failure, so every later call repeats it.
    failure: Result<()>,
}

impl Shuffle {
    pub fn reader(&self, partitions: Range<u32>, options: ReaderOptions) -> ShuffleReader {
        ShuffleReader { shuffle: self.clone(), options, partitions, next_source: 0, feeds: Vec::new(), failure: Ok(()) }
    }

    /// A handle that knows its sources, though this one may be from before the shuffle was finalized.
    async fn finalized(&self) -> Result<Self> {
        let layout = if self.layout.is_final { self.layout.clone() } else { Arc::new(self.present_layout().await?) };
        match layout.is_final {
            true => Ok(Self { layout, ..self.clone() }),
            false => Err(ErrorKind::Conflict.because("it has not been finalized")),
        }
    }

    /// What each partition of a finalized shuffle holds. The bytes are uncompressed.
    pub async fn sizes(&self) -> Result<Vec<Tally>> {
        let (shuffle, mut totals) = (self.finalized().await?, vec![Totals::default(); self.layout.partitions as usize]);
        let order = |(source, it): (usize, &shardmill_rpc::wire::Source)| Order {
            shuffle: shuffle.clone(),
            source,
            partitions: it.partitions.range(),
            maps: None,
            bytes: 0,
        };
        let feeds: Vec<_> = shuffle.layout.sources.iter().enumerate().map(order).map(Feed::start).collect();
        for mut feed in feeds {
            for partition in feed.partitions.clone() {
                totals[partition as usize].merge(feed.next_tally().await?.into());
            }
        }
        Ok(totals.into_iter().map(Into::into).collect())
    }
}

impl ShuffleReader {
    /// `None` says that every partition was complete. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        while !self.partitions.is_empty() {
            if let Some(batch) = self.next_of_partition().await? {
                return Ok(Some(batch));
            }
        }
        Ok(None)
    }

    /// The next batch of the current partition. `None` says that it was complete, and moves on to the next one.
    pub async fn next_of_partition(&mut self) -> Result<Option<Batch>> {
        self.failure.clone()?;
        let outcome = self.advance().await.map_err(with_advice);
        let outcome =
            outcome.context(|| format!("shuffle {}, partition {}", self.shuffle.layout.name, self.partitions.start));
        outcome.inspect_err(|error| self.failure = Err(error.clone()))
    }

    async fn advance(&mut self) -> Result<Option<Batch>> {
        let partition = self.partitions.start;
        if self.partitions.is_empty() {
            return Ok(None);
        } else if self.partitions.end > self.shuffle.layout.partitions {
            return Err(
                ErrorKind::Invalid.because(format!("it has only {} partitions", self.shuffle.layout.partitions))
            );
        } else if !self.shuffle.layout.is_final {
            self.shuffle = Box::pin(self.shuffle.finalized()).await?;
        }
        self.start_feeds();
        for feed in self.feeds.iter_mut().filter(|feed| feed.partitions.start == partition) {
            if let Some((header, mut body)) = feed.next().await? {
                body.advance(HEADER_BYTES);
                let (map, count) = (header.map.get(), header.records.get() as usize);
                return Ok(Some(Batch { partition, map, records: codec::records(&header, body)?, count }));
            }
        }
        self.feeds.retain(|feed| !feed.partitions.is_empty());
        self.partitions.start += 1;
        Ok(None)
    }

    /// Starts on the sources that begin by the current partition. Those that overlap share the buffer.
    fn start_feeds(&mut self) {
        let (sources, Range { start, end }) = (&self.shuffle.layout.sources, self.partitions.clone());
        while let Some(span) = sources.get(self.next_source).map(|it| it.partitions).filter(|it| it.start <= start) {
            let (source, partitions) = (self.next_source, start..end.min(span.end));
            self.next_source += 1;
            if !partitions.is_empty() {
                let overlaps =
                    sources.iter().filter(|it| it.partitions.start < partitions.end && it.partitions.end > start);
                let (maps, bytes) =
                    (self.options.maps.clone(), (self.options.buffer_bytes / 2 / overlaps.count()).max(1));
                self.feeds.push(Feed::start(Order { shuffle: self.shuffle.clone(), source, partitions, maps, bytes }));
            }
        }
    }
}
