//! One map attempt's side of a shuffle: groups records by partition, and pushes many partitions at a time.

use super::sender::Sender;
use super::{Compression, MapAttempt, Shuffle};
use shardmill_base::batch::{HEADER_BYTES, Header};
use shardmill_base::limits::{MIB, PAYLOAD_BYTES_MAX};
use shardmill_base::{Budget, Buffer, Context, ErrorKind, Result};
use std::{collections::BTreeMap, sync::Arc};
use tokio_util::task::AbortOnDropHandle;
use zerocopy::IntoBytes;

/// Sends the next `length` bytes to `partition`, as one record.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub partition: u32,
    pub length: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct WriterOptions {
    /// About the most that the writer holds, whatever the partition count. A larger record goes alone.
    pub buffer_bytes: usize,
    /// It is left out while it does not pay.
    pub compression: Compression,
}

impl Default for WriterOptions {
    fn default() -> Self {
        Self { buffer_bytes: 16 * MIB, compression: Compression::default() }
    }
}

/// A record is any bytes. The service keeps each whole, and does not mark where it ends.
pub struct ShuffleWriter {
    sender: Arc<Sender>,
    /// The push that is on its way to each worker. One at a time keeps a partition's batches in order.
    in_flight: BTreeMap<usize, AbortOnDropHandle<Result<()>>>,
    in_flight_bytes: Budget,
    /// Taken from the pool at the first record.
    staged: Option<Buffer>,
    staged_bytes: usize,
    routes: Vec<Route>,
    staged_bytes_max: usize,
    records: u64,
}

/// The batches for one worker, without their checksums.
struct Grouped {
    worker: usize,
    headers: Vec<Header>,
    payload: Buffer,
}

impl Shuffle {
    /// No two writers of a generation may have the same `attempt`.
    pub fn writer(
        &self,
        attempt: MapAttempt,
        WriterOptions { buffer_bytes, compression }: WriterOptions,
    ) -> ShuffleWriter {
        let (in_flight, staged, routes) = <_>::default();
        let (sender, in_flight_bytes) =
            (Arc::new(Sender::new(self.clone(), attempt, compression)), Budget::new(buffer_bytes.max(2) / 2));
        ShuffleWriter {
            sender,
            in_flight,
            in_flight_bytes,
            staged,
            staged_bytes: 0,
            routes,
            staged_bytes_max: buffer_bytes / 4,
            records: 0,
        }
    }
}

impl Grouped {
    fn batches(&mut self) -> impl Iterator<Item = (&mut Header, &mut [u8])> {
        let mut rest = &mut self.payload[..];
        self.headers.iter_mut().map(move |header| {
            let batch = rest.split_off_mut(..header.batch_bytes()).expect("sized from the headers");
            (header, batch)
        })
    }
}

async fn settle(push: Option<AbortOnDropHandle<Result<()>>>) -> Result<()> {
    let Some(push) = push else { return Ok(()) };
    push.await.map_err(|cause| ErrorKind::Cancelled.because(cause))?
}

impl ShuffleWriter {
    pub fn partitions(&self) -> u32 {
        self.sender.shuffle.layout.partitions
    }

    /// Takes `record` if that needs no waiting.
    #[inline]
    pub fn try_write(&mut self, partition: u32, record: &[u8]) -> bool {
        let end = self.staged_bytes + record.len();
        let fits = end + size_of_val(&self.routes[..]) < self.staged_bytes_max;
        if fits {
            let staged = self.staged.get_or_insert_with(|| Buffer::new(self.staged_bytes_max));
            staged[std::mem::replace(&mut self.staged_bytes, end)..end].copy_from_slice(record);
            self.routes.push(Route { partition, length: record.len() as u32 });
            self.records += 1;
        }
        fits
    }

    /// After an error, or if the future is dropped, the attempt can no longer be committed.
    pub async fn write(&mut self, partition: u32, record: &[u8]) -> Result<()> {
        if self.try_write(partition, record) {
            return Ok(());
        }
        self.records += 1;
        self.flush().await?;
        self.records -= 1;
        match self.try_write(partition, record) {
            true => Ok(()),
            false => self.write_routed(record, &[Route { partition, length: record.len() as u32 }]).await,
        }
    }

    /// Pushes `records`, which `routes` cut up in order. It copies each byte once, and returns while they travel.
    pub async fn write_routed(&mut self, records: &[u8], routes: &[Route]) -> Result<()> {
        self.records += routes.len() as u64;
        self.flush().await?;
        self.send(records, routes).await
    }

    async fn flush(&mut self) -> Result<()> {
        let (staged, mut routes) = (self.staged.take(), std::mem::take(&mut self.routes));
        let length = std::mem::take(&mut self.staged_bytes);
        self.send(&staged.as_deref().unwrap_or_default()[..length], &routes).await?;
        routes.clear();
        (self.staged, self.routes) = (staged, routes);
        Ok(())
    }

    async fn send(&mut self, records: &[u8], routes: &[Route]) -> Result<()> {
        let bytes = records.len() + routes.len().min(self.partitions() as usize) * HEADER_BYTES;
        if bytes > PAYLOAD_BYTES_MAX {
            return Err(ErrorKind::Invalid.because(format!("{} bytes are too many for one push", records.len())));
        } else if bytes == 0 {
            return Ok(());
        }
        let memory = Arc::new(self.in_flight_bytes.reserve(bytes).await);
        for mut grouped in self.group(records, routes)? {
            let (sender, memory, compresses) = (self.sender.clone(), memory.clone(), self.sender.compresses());
            for (header, batch) in grouped.batches() {
                if compresses { batch[..HEADER_BYTES].copy_from_slice(header.as_bytes()) } else { header.stamp(batch) }
            }
            let (worker, sequence, payload) = (grouped.worker, grouped.headers[0].sequence.get(), grouped.payload);
            settle(self.in_flight.remove(&worker)).await?;
            let push = self.sender.shuffle.client.control.runtime().spawn(async move {
                let (_memory, payload) =
                    (memory, if compresses { sender.compress(payload).await? } else { payload.freeze() });
                sender.push(worker, sequence, payload).await
            });
            self.in_flight.insert(worker, AbortOnDropHandle::new(push));
        }
        Ok(())
    }

    /// A counting sort of the records into batches.
    fn group(&self, mut records: &[u8], routes: &[Route]) -> Result<Vec<Grouped>> {
        let (Sender { shuffle, attempt, .. }, partitions) = (&*self.sender, self.partitions());
        let mut sizes = vec![(0u32, 0u32); partitions as usize];
        for &Route { partition, length } in routes {
            let Some((count, bytes)) = sizes.get_mut(partition as usize) else {
                return Err(
                    ErrorKind::Invalid.because(format!("a record went to partition {partition} of {partitions}"))
                );
            };
            (*count, *bytes) = (*count + 1, bytes.saturating_add(length));
        }
        if sizes.iter().map(|&(_, bytes)| bytes as usize).sum::<usize>() != records.len() {
            return Err(ErrorKind::Invalid.because("the routes do not cover the records exactly"));
        }
        let (mut by_worker, detours) =
            (vec![Vec::new(); shuffle.layout.workers.len()], shuffle.detours.lock().unwrap());
        for (partition, &(count, bytes)) in (0u32..).zip(&sizes).filter(|(_, (count, _))| *count > 0) {
            let worker = detours.moved.get(&partition).copied().unwrap_or_else(|| shuffle.layout.home_of(partition));
            let [length, records, partition, map, attempt] =
                [bytes, count, partition, attempt.map, attempt.attempt].map(Into::into);
            by_worker[worker].push(Header { length, records, partition, map, attempt, ..Header::default() });
        }
        drop(detours);
        let number = |(worker, mut headers): (usize, Vec<Header>)| {
            let sequence = self.sender.next_sequence().into();
            headers.iter_mut().for_each(|header| header.sequence = sequence);
            Grouped { worker, payload: Buffer::new(headers.iter().map(Header::batch_bytes).sum()), headers }
        };
        let mut pushes: Vec<_> = by_worker.into_iter().enumerate().filter(|it| !it.1.is_empty()).map(number).collect();

        let mut unfilled: Vec<&mut [u8]> = sizes.iter().map(|_| <_>::default()).collect();
        for (header, batch) in pushes.iter_mut().flat_map(Grouped::batches) {
            unfilled[header.partition.get() as usize] = &mut batch[HEADER_BYTES..];
        }
        for route in routes {
            let record = records.split_off(..route.length as usize).expect("the routes cover the records");
            unfilled[route.partition as usize].split_off_mut(..record.len()).expect("counted").copy_from_slice(record);
        }
        Ok(pushes)
    }

    /// Waits for every push, and has each worker confirm that it holds what was sent to it.
    ///
    /// If it fails, run the map again as another attempt.
    pub async fn commit(mut self) -> Result<()> {
        let (name, map) = (self.sender.shuffle.layout.name, self.sender.attempt.map);
        let commit = async {
            self.flush().await?;
            while let Some((_, push)) = self.in_flight.pop_first() {
                settle(Some(push)).await?;
            }
            self.sender.commit(self.records).await
        };
        commit.await.context(|| format!("shuffle {name}, map {map}"))
    }
}
