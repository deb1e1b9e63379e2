//! Reads a range of a finalized shuffle's partitions, one reply ahead, and checks that each is complete.

use super::Shuffle;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use shardmill_base::batch::{self, HEADER_BYTES, Totals};
use shardmill_base::{Context, ErrorKind, Result};
use shardmill_rpc::{Answer, wire};
use std::{collections::VecDeque, ops::Range};

/// Whole records, checked against their producer's checksum.
pub struct Batch {
    pub records: Bytes,
    pub count: usize,
}

pub struct ShuffleReader {
    shuffle: Shuffle,
    /// Starts with the one being read.
    partitions: Range<u32>,
    read_bytes: u32,
    asked: Option<BoxFuture<'static, Result<Answer<wire::PartitionData>>>>,
    arrived: VecDeque<Bytes>,
    received: Totals,
    /// Known once the partition's last reply has arrived.
    expected: Option<wire::Tally>,
}

impl ShuffleReader {
    /// It holds two replies of about `read_bytes`.
    pub fn new(shuffle: Shuffle, partitions: Range<u32>, read_bytes: usize) -> Self {
        let (read_bytes, received) = (read_bytes.try_into().unwrap_or(u32::MAX), Totals::default());
        Self { shuffle, partitions, read_bytes, asked: None, arrived: VecDeque::new(), received, expected: None }
    }

    /// The next batch of the current partition. `None` says that it was complete, and moves on to the next one.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        let partition = self.partitions.start;
        self.advance().await.context(|| format!("shuffle partition {partition}"))
    }

    async fn advance(&mut self) -> Result<Option<Batch>> {
        while !self.partitions.is_empty() {
            if let Some(batches) = self.arrived.front_mut() {
                let (header, batch) = batch::take(batches)?;
                self.arrived.pop_front_if(|batches| batches.is_empty());
                self.received.add(&header);
                return Ok(Some(Batch { records: batch.slice(HEADER_BYTES..), count: header.records.get() as usize }));
            }
            if let Some(expected) = self.expected {
                if expected != self.received.into() {
                    let (got, sent) = (self.received.records, expected.records);
                    return Err(
                        ErrorKind::DataLost.because(format!("its {got} records are not the {sent} that were written"))
                    );
                }
                (self.partitions.start, self.received, self.expected) =
                    (self.partitions.start + 1, Totals::default(), None);
                break;
            }
            if self.asked.is_none() {
                self.ask(self.partitions.start, wire::Cursor::default()).await;
            }
            let Answer { reply, payload, .. } = self.asked.take().expect("just asked").await?;
            self.arrived = payload.into();
            match reply.next {
                Some(cursor) => self.ask(self.partitions.start, cursor).await,
                None => {
                    self.expected = Some(reply.tally);
                    if self.partitions.len() > 1 {
                        self.ask(self.partitions.start + 1, wire::Cursor::default()).await;
                    }
                }
            }
        }
        Ok(None)
    }

    async fn ask(&mut self, partition: u32, from: wire::Cursor) {
        let Self { shuffle, read_bytes, .. } = self;
        let read = wire::ReadPartition { shuffle: shuffle.layout.name, partition, from, bytes: *read_bytes };
        self.asked = Some(shuffle.link(shuffle.layout.shard_of(partition)).send(shuffle.granted(read)).await.boxed());
    }
}
