//! Where each block's replicas are. It is soft state, rebuilt from the nodes' reports.

use crate::block_key::{block_key, block_of_key};
use serde::{Deserialize, Serialize};
use shardmill_base::{BlockId, NodeId, Table};
use std::collections::HashMap;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Replica {
    pub node: NodeId,
    pub shard: u16,
    pub disk: u16,
    /// The bytes before any damage. Only a replica that reaches its block's sealed length counts.
    pub length: u64,
    /// Its node has been told to delete it.
    pub is_doomed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Holdings {
    pub blocks: u64,
    pub bytes: u64,
}

/// One shard's part of one disk. A row names it by number, so a node is forgotten without a visit to its rows.
struct Holder {
    node: NodeId,
    shard: u16,
    disk: u16,
    holdings: Holdings,
}

#[derive(Serialize, Deserialize)]
struct Row {
    longest: u64,
    /// Each replica's holder, and then its shortfall from `longest`, doubled, plus one if it is doomed.
    replicas: Vec<(usize, u64)>,
}

#[derive(Default)]
pub(crate) struct Replicas {
    rows: Table<Row>,
    holders: Vec<Option<Holder>>,
    holders_of: HashMap<NodeId, Vec<usize>>,
}

/// The replicas whose holders are not forgotten, each with its holder's number.
fn unpack(row: Row, holders: &[Option<Holder>]) -> impl Iterator<Item = (usize, Replica)> {
    row.replicas.into_iter().filter_map(move |(number, packed)| {
        let Holder { node, shard, disk, .. } = *holders[number].as_ref()?;
        Some((number, Replica { node, shard, disk, length: row.longest - packed / 2, is_doomed: packed % 2 == 1 }))
    })
}

impl Replicas {
    pub fn of(&self, block: BlockId) -> Vec<Replica> {
        let row = self.rows.get(&block_key(block));
        row.into_iter().flat_map(|row| unpack(row, &self.holders)).map(|(_, replica)| replica).collect()
    }

    pub fn starting_at(&self, block: BlockId) -> impl Iterator<Item = BlockId> {
        self.rows.starting_at(&block_key(block)).map(|(key, _)| block_of_key(key))
    }

    /// On one of a node's disks, or on all.
    pub fn holdings(&self, node: NodeId, disk: Option<u16>) -> Holdings {
        let holders = self.holders_of.get(&node).into_iter().flatten().flat_map(|&number| &self.holders[number]);
        holders.filter(|holder| disk.is_none_or(|disk| disk == holder.disk)).fold(Holdings::default(), |sum, it| {
            Holdings { blocks: sum.blocks + it.holdings.blocks, bytes: sum.bytes + it.holdings.bytes }
        })
    }

    pub fn forget_node(&mut self, node: NodeId) {
        self.holders_of.remove(&node).into_iter().flatten().for_each(|number| self.holders[number] = None);
    }

    /// Changes a block's replicas, and drops those of forgotten holders.
    pub fn change(&mut self, block: BlockId, change: impl FnOnce(&mut Vec<Replica>)) {
        let Self { rows, holders, holders_of } = self;
        rows.update(&block_key(block), |row| {
            let earlier: Vec<_> = row.take().into_iter().flat_map(|row| unpack(row, holders)).collect();
            let mut replicas = Vec::with_capacity(earlier.len() + 1);
            for (number, replica) in earlier {
                let held = &mut holders[number].as_mut().expect("it was unpacked").holdings;
                (held.blocks, held.bytes) = (held.blocks - 1, held.bytes - replica.length);
                replicas.push(replica);
            }
            change(&mut replicas);
            let Some(longest) = replicas.iter().map(|replica| replica.length).max() else { return };
            let pack = |Replica { node, shard, disk, length, is_doomed }| {
                let numbers = holders_of.entry(node).or_default();
                let is_its =
                    |&number: &usize| holders[number].as_ref().is_some_and(|it| (it.shard, it.disk) == (shard, disk));
                let number = numbers.iter().copied().find(is_its).unwrap_or_else(|| {
                    numbers.push(holders.len());
                    holders.push(Some(Holder { node, shard, disk, holdings: Holdings::default() }));
                    holders.len() - 1
                });
                let held = &mut holders[number].as_mut().expect("just found").holdings;
                (held.blocks, held.bytes) = (held.blocks + 1, held.bytes + length);
                (number, (longest - length) * 2 + u64::from(is_doomed))
            };
            *row = Some(Row { longest, replicas: replicas.into_iter().map(pack).collect() });
        });
    }
}
