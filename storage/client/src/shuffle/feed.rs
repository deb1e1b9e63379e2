//! One source's part of a read, fetched a reply ahead.

use super::{Shuffle, Tally, stored};
use bytes::Bytes;
use shardmill_base::batch::{self, Header, Totals};
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::{Answer, wire};
use std::time::{Duration, Instant};
use std::{collections::VecDeque, ops::Range};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

/// How long a reader waits for a worker that cannot be reached.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// What to fetch. With no `bytes`, only tallies.
#[derive(Clone)]
pub struct Order {
    pub shuffle: Shuffle,
    pub source: usize,
    pub partitions: Range<u32>,
    pub maps: Option<Range<u32>>,
    pub bytes: usize,
}

/// Whole batches in partition order, and the tally of each partition that they complete.
#[derive(Default)]
pub struct Chunk {
    pub payload: VecDeque<Bytes>,
    pub tallies: VecDeque<Tally>,
    /// The first partition's batches that are from other maps.
    pub skipped: Totals,
}

/// Takes one chunk at a time, so that a fetch starts only when there is room for it.
pub struct Outlet(mpsc::Sender<Result<Chunk>>);

impl Outlet {
    pub async fn send(&self, chunk: Chunk) -> Result<()> {
        let sent = async { self.0.send(Ok(chunk)).await.ok().and(self.0.reserve().await.ok()) };
        sent.await.map(drop).ok_or_else(|| ErrorKind::Cancelled.because("the reader has gone"))
    }
}

pub struct Feed {
    /// Starts with the one being read.
    pub partitions: Range<u32>,
    chunks: mpsc::Receiver<Result<Chunk>>,
    chunk: Chunk,
    received: Totals,
    _task: AbortOnDropHandle<()>,
}

async fn fetch_from_worker(
    Order { shuffle, source, mut partitions, maps, bytes }: Order,
    outlet: &Outlet,
) -> Result<()> {
    let (worker, mut from) = (shuffle.layout.sources[source].worker as usize, wire::Cursor::default());
    let (maps, bytes) = (maps.map(Into::into), bytes.try_into().unwrap_or(u32::MAX));
    while !partitions.is_empty() {
        let read = wire::ReadPartitions {
            shuffle: shuffle.layout.name,
            partitions: partitions.clone().into(),
            from,
            bytes,
            maps,
        };
        let started = Instant::now();
        let Answer { reply, payload, .. } = loop {
            match shuffle.call(worker, shuffle.granted(read.clone())).await {
                Err(error) if error.kind == ErrorKind::Unreachable && started.elapsed() < PATIENCE => {}
                answer => break answer?,
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        (partitions.start, from) = (partitions.start + reply.tallies.len() as u32, reply.next);
        outlet
            .send(Chunk { payload: payload.into(), tallies: reply.tallies.into(), skipped: reply.skipped.into() })
            .await?;
    }
    Ok(())
}

impl Feed {
    pub fn start(order: Order) -> Self {
        let ((outlet, chunks), partitions) = (mpsc::channel(1), order.partitions.clone());
        let task = order.shuffle.client.control.runtime().clone().spawn(async move {
            let outlet = Outlet(outlet);
            let fetched = match order.shuffle.layout.sources[order.source].data {
                Some(_) => stored::fetch(order, &outlet).await,
                None => fetch_from_worker(order, &outlet).await,
            };
            if let Err(error) = fetched {
                let _ = outlet.0.send(Err(error)).await;
            }
        });
        Self {
            partitions,
            chunks,
            chunk: Chunk::default(),
            received: Totals::default(),
            _task: AbortOnDropHandle::new(task),
        }
    }

    async fn refill(&mut self) -> Result<()> {
        self.chunk = Chunk::default();
        self.chunk =
            self.chunks.recv().await.unwrap_or_else(|| Err(ErrorKind::Other.because("an earlier read failed")))?;
        self.received.merge(self.chunk.skipped);
        Ok(())
    }

    /// The current partition's next batch, checked. `None` says that it was complete, and moves on to the next.
    pub async fn next(&mut self) -> Result<Option<(Header, Bytes)>> {
        loop {
            while self.chunk.payload.pop_front_if(|batches| batches.is_empty()).is_some() {}
            let is_current =
                |batches: &&mut Bytes| Header::peek(batches).is_none_or(|it| it.partition == self.partitions.start);
            if let Some(batches) = self.chunk.payload.front_mut().filter(is_current) {
                let (header, batch) = batch::take(batches)?;
                self.received.add(&header);
                return Ok(Some((header, batch)));
            }
            match self.chunk.tallies.front() {
                Some(&tally) if tally == self.received.into() => {
                    self.chunk.tallies.pop_front();
                    (self.partitions.start, self.received) = (self.partitions.start + 1, Totals::default());
                    return Ok(None);
                }
                None if self.chunk.payload.is_empty() => self.refill().await?,
                _ => return Err(ErrorKind::DataLost.because("its batches are not those that were written")),
            }
        }
    }

    /// For an order of tallies only.
    pub async fn next_tally(&mut self) -> Result<Tally> {
        loop {
            match self.chunk.tallies.pop_front() {
                Some(tally) => return Ok(tally),
                None => self.refill().await?,
            }
        }
    }
}
