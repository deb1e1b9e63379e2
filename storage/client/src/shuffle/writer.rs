//! One map attempt's side of a shuffle: groups records by partition, and pushes many partitions at a time.

use super::Shuffle;
use bytes::Bytes;
use shardmill_base::batch::{HEADER_BYTES, Header, Totals};
use shardmill_base::limits::PAYLOAD_BYTES_MAX;
use shardmill_base::{Buffer, ErrorKind, Result};
use shardmill_rpc::{Call, wire};
use std::time::Duration;
use tokio_util::task::AbortOnDropHandle;

const TRIES_PER_PUSH: usize = 3;
/// A push may wait behind many others for a spill to make room.
const RESERVE_DEADLINE: Duration = Duration::from_secs(300);

/// Sends the next `length` bytes to `partition`, as one record.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub partition: u32,
    pub length: u32,
}

#[derive(Default)]
struct Destination {
    pushes: u32,
    totals: Totals,
    /// One at a time, so that a partition keeps each attempt's batches in order.
    in_flight: Option<AbortOnDropHandle<Result<()>>>,
}

impl Destination {
    async fn settle(&mut self) -> Result<()> {
        match self.in_flight.take() {
            Some(push) => push.await.map_err(|cause| ErrorKind::Cancelled.because(cause))?,
            None => Ok(()),
        }
    }
}

/// Holds the records of two writes at most, whatever the partition count.
pub struct ShuffleWriter {
    shuffle: Shuffle,
    writer: wire::MapAttempt,
    destinations: Vec<Destination>,
}

impl ShuffleWriter {
    pub fn new(shuffle: Shuffle, writer: wire::MapAttempt) -> Self {
        let destinations = shuffle.layout.shards.iter().map(|_| Destination::default()).collect();
        Self { shuffle, writer, destinations }
    }

    pub fn partitions(&self) -> u32 {
        self.shuffle.layout.partitions
    }

    /// Pushes `records`, which `routes` cut up in order. It copies each byte once, and returns while they travel.
    pub async fn write(&mut self, records: &[u8], routes: &[Route]) -> Result<()> {
        for (shard, batches, payload) in self.group(records, routes)? {
            let destination = &mut self.destinations[shard];
            destination.settle().await?;
            let push = wire::Push { writer: self.writer, sequence: destination.pushes };
            let push = self.shuffle.control.runtime().spawn(self.shuffle.clone().push(shard, push, batches, payload));
            (destination.pushes, destination.in_flight) = (destination.pushes + 1, Some(AbortOnDropHandle::new(push)));
        }
        Ok(())
    }

    /// A counting sort of the records into batches. Gives each shard's batch count and payload.
    fn group(&mut self, mut records: &[u8], routes: &[Route]) -> Result<Vec<(usize, u32, Bytes)>> {
        let layout = &self.shuffle.layout;
        if records.len() + routes.len().min(layout.partitions as usize) * HEADER_BYTES > PAYLOAD_BYTES_MAX {
            return Err(ErrorKind::Invalid.because(format!("{} bytes are too many for one push", records.len())));
        }
        let mut sizes = vec![(0u32, 0u32); layout.partitions as usize];
        for route in routes {
            let Some((count, bytes)) = sizes.get_mut(route.partition as usize) else {
                let (partition, partitions) = (route.partition, layout.partitions);
                return Err(
                    ErrorKind::Invalid.because(format!("a record went to partition {partition} of {partitions}"))
                );
            };
            (*count, *bytes) = (*count + 1, *bytes + route.length);
        }
        let filled = (0u32..).zip(&sizes).filter(|(_, (count, _))| *count > 0);
        let mut headers: Vec<_> = filled
            .map(|(partition, &(count, bytes))| Header {
                length: bytes.into(),
                records: count.into(),
                partition: partition.into(),
                map: self.writer.map.into(),
                attempt: self.writer.attempt.into(),
                sequence: self.destinations[layout.shard_of(partition)].pushes.into(),
                ..Header::default()
            })
            .collect();
        let shard_of = |header: &Header| layout.shard_of(header.partition.get());
        let mut pushes: Vec<_> = headers
            .chunk_by_mut(|a, b| shard_of(a) == shard_of(b))
            .map(|headers| (Buffer::new(headers.iter().map(Header::batch_bytes).sum()), headers))
            .collect();

        let mut unfilled: Vec<&mut [u8]> = sizes.iter().map(|_| <_>::default()).collect();
        for (header, batch) in pushes.iter_mut().flat_map(|(payload, headers)| batches(payload, headers)) {
            unfilled[header.partition.get() as usize] = &mut batch[HEADER_BYTES..];
        }
        for route in routes {
            let record = records.split_off(..route.length as usize).expect("the routes cover the records exactly");
            unfilled[route.partition as usize].split_off_mut(..record.len()).expect("counted").copy_from_slice(record);
        }

        let finish = |(mut payload, headers): (Buffer, &mut [Header])| {
            let shard = shard_of(&headers[0]);
            for (header, batch) in batches(&mut payload, headers) {
                header.stamp(batch);
                self.destinations[shard].totals.add(header);
            }
            (shard, headers.len() as u32, payload.freeze())
        };
        Ok(pushes.into_iter().map(finish).collect())
    }

    /// Waits for every push, and has each shard confirm that it holds what was sent to it.
    pub async fn commit(mut self) -> Result<()> {
        for destination in &mut self.destinations {
            destination.settle().await?;
        }
        let (shuffle, writer) = (self.shuffle.layout.name, self.writer);
        let commit = |shard: usize| wire::CommitMap { shuffle, writer, tally: self.destinations[shard].totals.into() };
        self.shuffle.call_each(commit).await.map(drop)
    }
}

fn batches<'a>(
    mut payload: &'a mut [u8],
    headers: &'a mut [Header],
) -> impl Iterator<Item = (&'a mut Header, &'a mut [u8])> {
    headers.iter_mut().map(move |header| {
        let batch = payload.split_off_mut(..header.batch_bytes()).expect("sized from the headers");
        (header, batch)
    })
}

impl Shuffle {
    /// At least once: the shard drops a push that it has seen.
    async fn push(self, shard: usize, push: wire::Push, batches: u32, payload: Bytes) -> Result<()> {
        let reserve = wire::ReservePush { shuffle: self.layout.name, bytes: payload.len() as u32, batches };
        let mut tries = 1;
        loop {
            let pushed = async {
                let stream = self.link(shard).open(self.granted(reserve.clone()).deadline(RESERVE_DEADLINE)).await?;
                stream.exchange(Call::from(push.clone()).payload(vec![payload.clone()])).await
            };
            match pushed.await {
                Err(error)
                    if tries < TRIES_PER_PUSH && matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Corrupt) =>
                {
                    tracing::debug!(%error, "pushing again");
                    tries += 1;
                }
                outcome => return outcome.map(drop),
            }
        }
    }
}
