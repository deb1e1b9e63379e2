//! The sender of the packet pipeline. A writer and each forwarding replica use it alike.

use bytes::Bytes;
use futures::FutureExt;
use shardmill_base::{NodeId, Result};
use shardmill_rpc::wire::{self, IsRequest};
use shardmill_rpc::{Call, Link, Network};
use std::time::Duration;

/// Each hop waits this much longer than the next, so that a stall is blamed on the replica that stalled.
const DEADLINE_PER_HOP: Duration = Duration::from_secs(5);
const DEADLINE_BASE: Duration = Duration::from_secs(15);

/// An open block on a chain of replicas. Dropping it ends the block at its last sync.
///
/// Each error blames the replica at fault.
pub struct Chain {
    stream: Link,
    first: NodeId,
    deadline: Duration,
}

impl Chain {
    /// Opens a block of at most `capacity` bytes on `places`, which must not be empty.
    pub async fn open(
        network: &Network,
        name: wire::BlockName,
        grant: Option<Box<wire::Grant>>,
        capacity: u64,
        places: &[wire::Place],
    ) -> Result<Self> {
        let (place, downstream) = places.split_first().expect("a chain has a replica");
        let (first, deadline) = (NodeId(place.node), DEADLINE_BASE + DEADLINE_PER_HOP * places.len() as u32);
        let open = Call::from(wire::OpenBlock { name, capacity, downstream: downstream.to_vec() });
        let stream = network.shard(place).open(open.grant(grant).deadline(deadline)).await;
        Ok(Self { stream: stream.map_err(|error| error.blame(first))?, first, deadline })
    }

    /// Waits for credit and sends. The future that it returns ends when every replica has written the packets.
    pub async fn send(&self, offset: u64, packets: Bytes) -> impl Future<Output = Result<()>> + use<> {
        self.call(Call::from(wire::WritePackets { offset }).payload(vec![packets])).await
    }

    /// The future that it returns ends when every replica has synced all `length` bytes sent so far.
    pub async fn sync(&self, length: u64) -> impl Future<Output = Result<()>> + use<> {
        self.call(wire::SyncBlock { length }.into()).await
    }

    async fn call<R: IsRequest>(&self, call: Call<R>) -> impl Future<Output = Result<()>> + use<R> {
        let first = self.first;
        let answer = self.stream.send(call.deadline(self.deadline)).await;
        answer.map(move |answer| answer.map(drop).map_err(|error| error.blame(first)))
    }
}
