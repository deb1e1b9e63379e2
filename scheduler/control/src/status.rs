//! The cluster's status, as the leader sees it.

use crate::soft_state::{Contact, SoftState};
use crate::state::State;
use shardmill_base::NodeId;
use shardmill_namespace::Presence;
use shardmill_rpc::wire::{self, SafeMode};

/// Its members are left for the service to fill in.
pub fn of(state: &State, soft: &SoftState) -> wire::Status {
    let health = soft.healer.health();
    wire::Status {
        nodes: soft.contacts.iter().map(|(&node, contact)| of_node(state, soft, node, contact)).collect(),
        members: Vec::new(),
        safe_mode: match (state.is_in_safe_mode, soft.is_starting) {
            (true, _) => SafeMode::On,
            (false, true) => SafeMode::Starting,
            (false, false) => SafeMode::Off,
        },
        files: state.tree.usage().files,
        blocks: state.tree.references.block_count(),
        healthy: health.is_current && health.short + health.missing == 0 && soft.refusals.is_empty(),
        blocks_short: health.short,
        blocks_missing: health.missing,
        blocks_quarantined: health.quarantined,
        trash_bytes: state.tree.trash_bytes(),
        refusals: soft.refusals.values().map(|(_, reason)| reason.clone()).collect(),
        leases: (state.leases.held().count() - state.leases.sessions().count()) as u64,
        running_jobs: state.jobs.running_count(),
    }
}

fn of_node(state: &State, soft: &SoftState, node: NodeId, contact: &Contact) -> wire::NodeStatus {
    let (site, record) = (&soft.healer.sites()[&node], &state.nodes.get(node).expect("it has joined").description);
    let (beat, live) = (contact.latest.as_ref().map(|(beat, _)| beat), site.is_up() && site.has_reported);
    // Until a node has heard that a disk is closed, and its writers have left, new blocks may still appear there.
    let is_quiet = |index: u16| live && beat.is_some_and(|beat| beat.quiet_disks.contains(&index));
    let of_disk = |(index, disk): (u16, &wire::Disk)| {
        let (held, is_retired) = (soft.healer.holdings(node, index), record.retired_disks.contains(&disk.id));
        let health = beat.and_then(|beat| beat.disks.get(usize::from(index)).copied()).unwrap_or_default();
        wire::DiskStatus {
            health: wire::DiskHealth {
                has_failed: health.has_failed || record.failed_disks.contains(&disk.id),
                ..health
            },
            is_retired,
            is_emptied: beat.is_some_and(|beat| beat.retired_disks.contains(&disk.id))
                && is_quiet(index)
                && soft.healer.can_lose(node, Some(index)),
            blocks: held.blocks,
            used_bytes: held.bytes,
        }
    };
    let is_idle = beat.is_some_and(|beat| beat.owners.is_empty() && beat.shuffles.iter().all(Vec::is_empty));
    // Nothing says which blocks rely on a node that is down, so it is drained only once none is short.
    let is_spared = || match live {
        true => is_idle && (0..site.disks.len() as u16).all(is_quiet) && soft.healer.can_lose(node, None),
        false => soft.healer.health().is_current && soft.healer.health().short + soft.healer.health().missing == 0,
    };
    wire::NodeStatus {
        node: Box::new(contact.node.clone()),
        live,
        presence: match site.presence {
            Presence::Up => wire::Presence::Up,
            Presence::Away => wire::Presence::Away,
            Presence::Dead => wire::Presence::Dead,
        },
        draining: site.is_draining,
        stopping: live && site.is_stopping,
        drained: site.is_draining && is_spared(),
        disks: (0..).zip(&contact.node.disks).map(of_disk).collect(),
        programs: beat.and_then(|beat| beat.programs.clone()),
    }
}
