//! The shuffle's clients: map attempts push batches, a coordinator picks the winners, and readers pull partitions.

mod reader;
mod writer;

pub use reader::{Batch, ShuffleReader};
pub use writer::{Route, ShuffleWriter};

use futures::future::try_join_all;
use shardmill_base::limits::PARTITIONS_MAX;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire::{self, IsRequest};
use shardmill_rpc::{Call, Link};
use shardmill_session::Control;
use std::sync::Arc;

/// A handle to one shuffle. It lasts until it is discarded or the lease that owns it ends.
#[derive(Clone)]
pub struct Shuffle {
    control: Control,
    layout: Arc<wire::Shuffle>,
}

impl Shuffle {
    /// Spreads `partitions` over the shards of `nodes`.
    pub async fn create(
        control: &Control,
        name: wire::ShuffleName,
        partitions: u32,
        nodes: &[wire::Node],
    ) -> Result<Self> {
        if !(1..=PARTITIONS_MAX).contains(&partitions) {
            return Err(ErrorKind::Invalid.because(format!("a shuffle has from 1 to {PARTITIONS_MAX} partitions")));
        }
        let place = |node: &wire::Node, shard| wire::Place { node: node.id, address: node.address.clone(), shard };
        let mut shards: Vec<_> =
            nodes.iter().flat_map(|node| (0..node.shards).map(|shard| place(node, shard))).collect();
        if shards.is_empty() {
            return Err(ErrorKind::Unreachable.because("no node is running to hold a shuffle"));
        }
        // Shuffles with few partitions should not all land on the first shards.
        let turn = (name.owner.wrapping_add(name.number) % shards.len() as u64) as usize;
        shards.rotate_left(turn);
        shards.truncate(partitions as usize);
        let grant = Box::new(control.call(wire::GrantShuffle { owner: name.owner }).await?);
        Ok(Self::open(control, wire::Shuffle { name, partitions, shards, grant }))
    }

    /// The shuffle that another process created.
    pub fn open(control: &Control, layout: wire::Shuffle) -> Self {
        Self { control: control.clone(), layout: Arc::new(layout) }
    }

    pub fn layout(&self) -> &wire::Shuffle {
        &self.layout
    }

    fn link(&self, shard: usize) -> Link {
        self.control.network().shard(&self.layout.shards[shard])
    }

    fn granted<R: IsRequest>(&self, request: R) -> Call<R> {
        Call::from(request).grant(Some(self.layout.grant.clone()))
    }

    async fn call_each<R: IsRequest>(&self, request: impl Fn(usize) -> R) -> Result<Vec<R::Reply>> {
        let call = async |shard, request| Ok(self.link(shard).exchange(self.granted(request)).await?.reply);
        let calls: Vec<_> = (0..self.layout.shards.len()).map(|shard| call(shard, request(shard))).collect();
        try_join_all(calls).await
    }

    /// Freezes the shuffle with one attempt of each map, and returns what each partition holds.
    pub async fn finalize(&self, winners: &[wire::MapAttempt]) -> Result<Vec<wire::Tally>> {
        let shards = self.call_each(|_| wire::FinalizeShuffle { shuffle: self.layout.name, winners: winners.to_vec() });
        let mut tallies = vec![wire::Tally::default(); self.layout.partitions as usize];
        for wire::PartitionTally { partition, tally } in shards.await?.into_iter().flat_map(|shard| shard.partitions) {
            let slot = tallies.get_mut(partition as usize);
            *slot.ok_or_else(|| {
                ErrorKind::Invalid.because(format!("a map wrote to the unknown partition {partition}"))
            })? = tally;
        }
        Ok(tallies)
    }

    /// Frees the shuffle's memory and disk now.
    pub async fn discard(&self) -> Result<()> {
        self.call_each(|_| wire::DropShuffle { shuffle: self.layout.name }).await.map(drop)
    }
}
