//! Hands out copies, the most endangered blocks first. Repair, drains and rebalancing all come through here.

use super::examine::{Class, Standing};
use super::{Catalog, GRACE, Healer, Hold};
use crate::{Replica, placement};
use shardmill_base::limits::{KIB, MIB};
use shardmill_base::{BlockId, NodeId};
use std::{collections::HashMap, time::Instant};

/// Enough that a node never idles between heartbeats, and little enough that an urgent block waits only seconds.
const QUEUED_BYTES_MAX: u64 = 256 * MIB as u64;
const BLOCKS_PER_PLAN: usize = 500;
/// After so many blocks in a row whose sources are busy, the rest wait. Each heartbeat with news plans again.
const MISSES_MAX: usize = 32;
/// What a small block counts as.
const COPY_BYTES_MIN: u64 = 256 * KIB as u64;

/// An order to send the first `length` bytes of a replica to another shard.
#[derive(Clone, Copy, Debug)]
pub struct Copy {
    pub block: BlockId,
    pub length: u64,
    pub from: Replica,
    pub to: Replica,
}

#[derive(Default)]
pub struct Copies {
    under_way: HashMap<BlockId, Copy>,
    sending_bytes: HashMap<NodeId, u64>,
    receiving: HashMap<NodeId, u32>,
    /// Where planning goes on in each class.
    cursors: [BlockId; Class::COUNT],
}

impl Copies {
    pub fn is_under_way(&self, block: BlockId) -> bool {
        self.under_way.contains_key(&block)
    }

    fn sending_bytes(&self, node: NodeId) -> u64 {
        self.sending_bytes.get(&node).copied().unwrap_or(0)
    }

    fn begin(&mut self, copy: Copy) {
        *self.sending_bytes.entry(copy.from.node).or_default() += copy.length.max(COPY_BYTES_MIN);
        *self.receiving.entry(copy.to.node).or_default() += 1;
        self.under_way.insert(copy.block, copy);
    }

    fn end(&mut self, block: BlockId) -> Copy {
        let copy = self.under_way.remove(&block).expect("it was under way");
        *self.sending_bytes.entry(copy.from.node).or_default() -= copy.length.max(COPY_BYTES_MIN);
        *self.receiving.entry(copy.to.node).or_default() -= 1;
        copy
    }
}

impl Healer {
    pub(super) fn plan_copies(&mut self, catalog: &impl Catalog, only_endangered: bool) {
        let classes = [Class::Endangered, Class::Short, Class::Misplaced];
        let classes = classes.into_iter().take(if only_endangered { 1 } else { classes.len() });
        for class in classes.filter(|_| self.hold == Hold::None).collect::<Vec<_>>() {
            // Round and round, so that blocks whose sources are busy hold up no others.
            let (all, next) = (&self.classes[class as usize], self.copies.cursors[class as usize]);
            let mut misses = 0;
            for block in all.range(next..).chain(all.range(..next)).take(BLOCKS_PER_PLAN).copied().collect::<Vec<_>>() {
                let has_room = |(&node, site): (&NodeId, &crate::Site)| {
                    site.is_up() && self.copies.sending_bytes(node) < QUEUED_BYTES_MAX
                };
                if !self.sites.iter().any(has_room) {
                    return;
                }
                self.copies.cursors[class as usize] = block;
                match self.standing(catalog, block).filter(|standing| self.classify(block, standing) == Some(class)) {
                    Some(standing) => self.plan_copy(block, class, &standing),
                    None => drop(self.examine(catalog, block, false)),
                }
                misses = if self.classes[class as usize].contains(&block) { misses + 1 } else { 0 };
                if misses == MISSES_MAX {
                    break;
                }
            }
        }
    }

    fn plan_copy(&mut self, block: BlockId, class: Class, standing: &Standing) {
        let Self { sites, copies, random, moves, .. } = self;
        let Standing { length, wanted, ref replicas, ref sources, .. } = *standing;
        // Most calls end here, and so are spared a look at every node.
        if sources.iter().all(|source| copies.sending_bytes(source.node) >= QUEUED_BYTES_MAX) {
            return;
        }
        let lag_limit = placement::lag_limit(sites);
        let lags =
            |it: &Replica| sites[&it.node].disks.get(usize::from(it.disk)).is_some_and(|disk| disk.latency > lag_limit);
        let from =
            sources.iter().min_by_key(|source| (lags(source), copies.sending_bytes(source.node), random.u32(..)));
        let Some(&from) = from.filter(|from| copies.sending_bytes(from.node) < QUEUED_BYTES_MAX) else { return };
        let (good, planned) = (standing.good_nodes(), moves.target(block).filter(|_| class == Class::Misplaced));
        let can_take = |&(node, site): &placement::Candidate| {
            // The order to delete there may not have been obeyed yet.
            let is_deleting = replicas.iter().any(|replica| replica.node == node && replica.is_doomed);
            let is_of_use = match (class, planned) {
                (_, Some(to)) => node == to,
                (Class::Misplaced, None) => good.iter().all(|other| sites[other].rack != site.rack),
                _ => true,
            };
            site.takes_blocks() && site.has_reported && site.free_bytes() > length && !is_deleting && is_of_use
        };
        let load = |(node, site): placement::Candidate| site.load + copies.receiving.get(&node).copied().unwrap_or(0);
        let Some(node) = placement::choose_next(
            (sites, lag_limit),
            sites.iter().map(|(&node, site)| (node, site)).filter(can_take),
            &good,
            (wanted, length),
            load,
            random,
        ) else {
            moves.end(block);
            // While it was to move, its surplus replicas were kept.
            self.unexamined.extend(planned.map(|_| block));
            return self.file_under(block, (class != Class::Misplaced).then_some(Class::Waiting));
        };
        // A shard that has a bad replica swaps the new one in.
        let shard = replicas.iter().find(|replica| replica.node == node).map(|replica| replica.shard);
        let shard = shard.unwrap_or_else(|| random.u16(..sites[&node].shards.max(1)));
        let disk = sites[&node].disks.iter().position(|disk| !disk.is_leaving).unwrap_or(0) as u16;
        let copy = Copy { block, length, from, to: Replica { node, shard, disk, length, is_doomed: false } };
        copies.begin(copy);
        self.orders.entry(from.node).or_default().copy.push(copy);
        self.file_under(block, Some(Class::Copying));
    }

    /// Takes in the sender's word on a copy.
    pub fn copy_ended(&mut self, sender: NodeId, block: BlockId, succeeded: bool, now: Instant) {
        if self.copies.under_way.get(&block).is_none_or(|copy| copy.from.node != sender) {
            return;
        }
        let copy = self.copies.end(block);
        if succeeded {
            self.written(block, [copy.to], now);
            self.touch(block);
        } else {
            self.file_under(block, Some(Class::Waiting));
            self.later.push_back((now + GRACE, block));
        }
    }

    pub(super) fn abandon_copies(&mut self, node: NodeId) {
        let involved = self.copies.under_way.values().filter(|copy| copy.from.node == node || copy.to.node == node);
        for block in involved.map(|copy| copy.block).collect::<Vec<_>>() {
            self.copies.end(block);
            self.touch(block);
        }
    }
}
