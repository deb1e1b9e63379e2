//! What is logged of nodes: that they joined, and what operators have said of them.

use super::{Effects, Kept, State};
use serde::{Deserialize, Serialize};
use shardmill_base::limits::{DISKS_MAX, RESERVED_VALUES};
use shardmill_base::{Error, ErrorKind, NodeId, Result, Token};
use shardmill_coordination::Member;
use shardmill_rpc::wire::{self, Request};
use std::collections::BTreeSet;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeRecord {
    join: Kept,
    pub is_draining: bool,
    /// By id. Neither kind is ever written to again.
    pub failed_disks: BTreeSet<u64>,
    pub retired_disks: BTreeSet<u64>,
}

impl NodeRecord {
    pub fn has_given_up(&self, disk: &wire::Disk) -> bool {
        self.failed_disks.contains(&disk.id) || self.retired_disks.contains(&disk.id)
    }

    pub fn node(&self) -> wire::Node {
        let Request::Join(join) = self.join.request() else { unreachable!("a join was kept") };
        *join.node
    }
}

fn unknown(node: NodeId) -> Error {
    ErrorKind::NotFound.because(format!("there is no node {node}; see `shardmill cluster status`"))
}

impl State {
    /// Checked before it is logged too, because a node that is refused keeps asking.
    pub fn check_join(&self, join: &wire::Join) -> Result<()> {
        let wire::Node { id, address, disks, .. } = &*join.node;
        if disks.len() > DISKS_MAX {
            return Err(ErrorKind::Invalid.because(format!("a node may have at most {DISKS_MAX} data directories")));
        }
        if join.history != 0 && !self.lineage.includes(join.history) {
            return Err(ErrorKind::Conflict.because(format!(
                "the blocks of {address} belong to a control plane whose own data is gone; nothing was deleted; \
                 put its control directory back, or run `shardmill cluster restore`"
            )));
        }
        let is_its_past = |other: &wire::Node| {
            other.id != *id
                && other.address == *address
                && other.disks.iter().any(|old| disks.iter().any(|it| it.path == old.path))
        };
        let mut others = self.nodes.iter().filter(|_| join.history == 0).map(|(_, member)| member.description.node());
        others.find(is_its_past).map_or(Ok(()), |past| {
            let (id, path) = (NodeId(past.id), &past.disks[0].path);
            Err(ErrorKind::Conflict.because(format!(
                "the data of {address} has vanished from {path}; mount it again, or give it up with \
                 `shardmill cluster forget {id}`"
            )))
        })
    }

    pub(super) fn join(&mut self, join: wire::Join, now: u64, effects: &mut Effects) -> Result<wire::Joined> {
        self.check_join(&join)?;
        let (node, session) = (NodeId(join.node.id), Token(join.session));
        let wire::Node { address, rack, pool, .. } = &*join.node;
        let listing = serde_json::json!({ "address": address, "rack": rack, "pool": pool });
        let earlier = self.nodes.get(node).map(|member| member.description.clone()).unwrap_or_default();
        let description = NodeRecord { join: Kept::new(join), ..earlier };
        if let Some(earlier) = self.nodes.join(&self.leases, node, Member { session, description })? {
            self.end_lease(earlier, now, effects);
        }
        // It is there already if the node joins again under the same session.
        let listing = wire::Change::set_json(format!("{RESERVED_VALUES}/nodes/{node}"), &listing)?;
        let _ = self.values.change(vec![listing.granted_under(session)], &mut self.leases);
        Ok(wire::Joined { history: self.lineage.history() })
    }

    fn record(&mut self, node: NodeId) -> Result<&mut NodeRecord> {
        Ok(&mut self.nodes.get_mut(node).ok_or_else(|| unknown(node))?.description)
    }

    pub(super) fn set_draining(&mut self, node: NodeId, draining: bool) -> Result<()> {
        self.record(node)?;
        if draining && self.nodes.iter().all(|(other, member)| other == node || member.description.is_draining) {
            return Err(ErrorKind::Conflict.because(format!("node {node} has no other to drain to; add one first")));
        }
        self.record(node).map(|record| record.is_draining = draining)
    }

    pub(super) fn forget_node(&mut self, node: NodeId, now: u64, effects: &mut Effects) -> Result<()> {
        let session = self.nodes.remove(node).ok_or_else(|| unknown(node))?.session;
        self.end_lease(session, now, effects);
        Ok(())
    }

    pub(super) fn retire_disk(&mut self, retire: &wire::RetireDisk) -> Result<()> {
        let record = self.record(NodeId(retire.node))?;
        if retire.has_failed { &mut record.failed_disks } else { &mut record.retired_disks }.insert(retire.disk);
        Ok(())
    }
}
