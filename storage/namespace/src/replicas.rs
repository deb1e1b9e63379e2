//! Where each block's replicas are, and which must go. It is soft state, rebuilt from the nodes' reports.

use shardmill_base::{BlockId, NodeId, Token};
use std::collections::{BTreeMap, HashMap};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replica {
    pub node: NodeId,
    pub shard: u16,
    pub length: u64,
}

/// What one node holds.
#[derive(Default)]
pub struct Holdings {
    pub blocks: u64,
    pub bytes: u64,
    /// Each block to delete, with its shard. It stays until the node reports it gone, so a lost order is repeated.
    pub doomed: BTreeMap<BlockId, u16>,
}

#[derive(Default)]
pub struct Replicas {
    blocks: BTreeMap<BlockId, Vec<Replica>>,
    nodes: HashMap<NodeId, Holdings>,
}

impl Replicas {
    pub fn holdings(&mut self, node: NodeId) -> &mut Holdings {
        self.nodes.entry(node).or_default()
    }

    /// Only copies that reach a block's sealed `length` count.
    pub fn complete(&self, block: BlockId, length: u64) -> impl Iterator<Item = &Replica> {
        self.blocks.get(&block).into_iter().flatten().filter(move |replica| replica.length >= length)
    }

    /// News of one replica may come from its node and from its writer in either order, so the longer length stands.
    pub fn add(&mut self, block: BlockId, mut replica: Replica) {
        if let Some(known) = self.remove(block, replica.node) {
            replica.length = replica.length.max(known.length);
        }
        let holdings = self.holdings(replica.node);
        (holdings.blocks, holdings.bytes) = (holdings.blocks + 1, holdings.bytes + replica.length);
        self.blocks.entry(block).or_default().push(replica);
    }

    pub fn remove(&mut self, block: BlockId, node: NodeId) -> Option<Replica> {
        self.holdings(node).doomed.remove(&block);
        let replicas = self.blocks.get_mut(&block)?;
        let replica = replicas.swap_remove(replicas.iter().position(|replica| replica.node == node)?);
        if replicas.is_empty() {
            self.blocks.remove(&block);
        }
        let holdings = self.holdings(node);
        (holdings.blocks, holdings.bytes) = (holdings.blocks - 1, holdings.bytes - replica.length);
        Some(replica)
    }

    /// Before a node reports everything anew.
    pub fn forget_node(&mut self, node: NodeId) {
        if self.nodes.remove(&node).is_some() {
            self.blocks.retain(|_, replicas| {
                replicas.retain(|replica| replica.node != node);
                !replicas.is_empty()
            });
        }
    }

    pub fn owned_by(&self, owner: Token) -> Vec<BlockId> {
        self.blocks
            .range(BlockId { owner, serial: 0 }..=BlockId { owner, serial: u64::MAX })
            .map(|(&id, _)| id)
            .collect()
    }

    /// Marks every known replica of `block` for deletion.
    pub fn doom(&mut self, block: BlockId) {
        for replica in self.blocks.get(&block).into_iter().flatten() {
            self.nodes.entry(replica.node).or_default().doomed.insert(block, replica.shard);
        }
    }
}
