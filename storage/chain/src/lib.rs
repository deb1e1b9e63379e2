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

/// A new block, and the word that lets it be written to `places`, which must not be empty.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub network: &'a Network,
    pub name: wire::BlockName,
    pub grant: Option<&'a wire::Grant>,
    pub places: &'a [wire::Place],
}

impl Route<'_> {
    fn deadline(&self) -> Duration {
        DEADLINE_BASE + DEADLINE_PER_HOP * self.places.len() as u32
    }

    async fn call<R: IsRequest>(&self, request: impl FnOnce(Vec<wire::Place>) -> R) -> Result<Answer<R::Reply>> {
        let (first, downstream) = self.places.split_first().expect("a chain has a replica");
        let call = Call::from(request(downstream.to_vec())).grant(self.grant.cloned().map(Box::new));
        let answer = self.network.shard(first).exchange(call.deadline(self.deadline())).await;
        answer.map_err(|error| error.blame(NodeId(first.node)))
    }

    /// Opens a block of at most `capacity` bytes. A copy yields to clients, and may take a bad replica's place.
    pub async fn open(&self, capacity: u64, is_copy: bool) -> Result<Chain> {
        let opened = self.call(|downstream| wire::OpenBlock { name: self.name, capacity, downstream, is_copy }).await?;
        let stream = opened.stream.ok_or_else(|| ErrorKind::Other.because("the reply opened no stream"))?;
        Ok(Chain { stream, first: NodeId(self.places[0].node), deadline: self.deadline() })
    }

    /// Writes a block of one packet, and ends when every replica has synced it.
    pub async fn store(&self, packet: &[u8]) -> Result<()> {
        self.call(|downstream| wire::StoreBlock { name: self.name, packet: packet.to_vec(), downstream })
            .await
            .map(drop)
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
