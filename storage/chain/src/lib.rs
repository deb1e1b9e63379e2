//! The sender of the packet pipeline. A writer and each forwarding replica use it alike.

use bytes::Bytes;
use futures::FutureExt;
use shardmill_base::{ErrorKind, NodeId, Result};
use shardmill_rpc::wire::{self, IsRequest};
use shardmill_rpc::{Answer, Call, Link, Network};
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

/// The way to a chain's replicas. `places` must not be empty.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub network: &'a Network,
    pub places: &'a [wire::Place],
}

impl Route<'_> {
    fn deadline(&self) -> Duration {
        DEADLINE_BASE + DEADLINE_PER_HOP * self.places.len() as u32
    }

    async fn call<R: IsRequest>(&self, call: Call<R>) -> Result<Answer<R::Reply>> {
        let answer = self.network.shard(&self.places[0]).exchange(call.deadline(self.deadline())).await;
        answer.map_err(|error| error.blame(NodeId(self.places[0].node)))
    }

    /// Opens a block of at most `capacity` bytes. Under a grant to copy it yields to clients, and may replace a replica.
    pub async fn open(&self, name: wire::BlockName, grant: Option<&wire::Grant>, capacity: u64) -> Result<Chain> {
        let is_copy = grant.is_some_and(|grant| grant.access == wire::Access::CopyBlock);
        let open = Call::from(wire::OpenBlock { name, capacity, downstream: self.places[1..].to_vec(), is_copy });
        let stream = self.call(open.grant(grant.cloned().map(Box::new))).await?.stream;
        let stream = stream.ok_or_else(|| ErrorKind::Other.because("the reply opened no stream"))?;
        Ok(Chain { stream, first: NodeId(self.places[0].node), deadline: self.deadline() })
    }

    /// Writes blocks of one packet each, and ends when every replica has synced them.
    pub async fn store(&self, blocks: Vec<wire::SmallBlock>) -> Result<()> {
        self.call(wire::StoreBlocks { blocks, downstream: self.places[1..].to_vec() }.into()).await.map(drop)
    }
}

impl Chain {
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
