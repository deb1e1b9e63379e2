//! Plans moves from the nodes that hold more than their share to those that hold less.
//!
//! A move is a copy, after which the surplus replica that goes is the one that was moved.

use super::{Catalog, Healer};
use shardmill_base::{BlockId, NodeId};
use std::collections::HashMap;

const BLOCKS_PER_CALL: usize = 5000;
const MOVES_MAX: usize = 50_000;
/// Nodes within this fraction of their share are left alone.
const TOLERANCE: f64 = 0.05;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rebalancing {
    /// Since the plan began.
    pub planned_bytes: u64,
    pub moving_bytes: u64,
    pub is_done: bool,
}

struct Move {
    from: NodeId,
    to: NodeId,
    bytes: u64,
}

#[derive(Default)]
pub struct Moves {
    moves: HashMap<BlockId, Move>,
    /// Each node's share, and what it will hold above that once the moves are made.
    excess: HashMap<NodeId, (f64, f64)>,
    /// The next block to consider.
    next: Option<BlockId>,
    planned_bytes: u64,
}

impl Moves {
    pub fn source(&self, block: BlockId) -> Option<NodeId> {
        self.moves.get(&block).map(|planned| planned.from)
    }

    pub fn target(&self, block: BlockId) -> Option<NodeId> {
        self.moves.get(&block).map(|planned| planned.to)
    }

    pub fn end(&mut self, block: BlockId) {
        self.moves.remove(&block);
    }
}

impl Healer {
    /// What a node holds, and could.
    fn space(&self, node: NodeId) -> (f64, f64) {
        let used = self.replicas.holdings(node, None).bytes;
        (used as f64, (used + self.sites[&node].free_bytes() + 1) as f64)
    }

    /// A key that is greatest for the fullest node.
    pub(super) fn fullness(&self, node: NodeId) -> u64 {
        let (used, capacity) = self.space(node);
        (used / capacity).to_bits()
    }

    /// Plans the next part of one pass over the blocks, or with `resume` unset begins a pass.
    pub fn rebalance(&mut self, catalog: &impl Catalog, resume: bool) -> Rebalancing {
        if (!resume && self.moves.moves.is_empty()) || self.moves.excess.is_empty() {
            let nodes = self.sites.iter().filter(|(_, site)| site.takes_blocks());
            let spaces: Vec<_> = nodes.map(|(&node, _)| (node, self.space(node))).collect();
            let (used, capacity) = spaces.iter().fold((0.0, 0.0), |sum, (_, it)| (sum.0 + it.0, sum.1 + it.1));
            let excess =
                spaces.iter().map(|&(node, it)| (node, (it.1 * used / capacity, it.0 - it.1 * used / capacity)));
            self.moves = Moves { excess: excess.collect(), next: Some(BlockId::default()), ..<_>::default() };
        }
        if let Some(next) = self.moves.next.filter(|_| self.moves.moves.len() < MOVES_MAX) {
            let mut blocks: Vec<_> = catalog.references().starting_at(next).take(BLOCKS_PER_CALL + 1).collect();
            let is_uneven = self.moves.excess.values().any(|(share, excess)| excess.abs() > share * TOLERANCE);
            self.moves.next = (is_uneven && blocks.len() > BLOCKS_PER_CALL).then(|| blocks.pop()).flatten();
            blocks.into_iter().filter(|_| is_uneven).for_each(|block| _ = self.plan_move(catalog, block));
        }
        let Moves { moves, next, planned_bytes, .. } = &self.moves;
        let moving_bytes = moves.values().map(|planned| planned.bytes).sum();
        Rebalancing { planned_bytes: *planned_bytes, moving_bytes, is_done: next.is_none() && moves.is_empty() }
    }

    fn plan_move(&mut self, catalog: &impl Catalog, block: BlockId) -> Option<()> {
        let standing = self.standing(catalog, block).filter(|standing| self.classify(block, standing).is_none())?;
        let (good, bytes) = (standing.good_nodes(), standing.length);
        let excess = |node: &NodeId| self.moves.excess.get(node).map_or(0, |it| it.1 as i64);
        let from = *good.iter().max_by_key(|node| excess(node))?;
        let spans_racks =
            |nodes: &[NodeId]| nodes.iter().any(|node| self.sites[node].rack != self.sites[&nodes[0]].rack);
        let can_take = |&&to: &&NodeId| {
            let after: Vec<_> = good.iter().map(|&node| if node == from { to } else { node }).collect();
            !good.contains(&to) && self.sites.contains_key(&to) && (spans_racks(&after) || !spans_racks(&good))
        };
        let to = *self.moves.excess.keys().filter(can_take).min_by_key(|node| excess(node))?;
        (excess(&from) > 0 && excess(&to) < 0 && excess(&from) - excess(&to) > bytes as i64).then_some(())?;
        self.moves.excess.get_mut(&from)?.1 -= bytes as f64;
        self.moves.excess.get_mut(&to)?.1 += bytes as f64;
        self.moves.planned_bytes += bytes;
        self.moves.moves.insert(block, Move { from, to, bytes });
        self.touch(block);
        Some(())
    }
}
