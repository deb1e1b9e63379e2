//! What the leader learns from heartbeats: which nodes answer, what they hold, and what they should delete.

use crate::state::{Released, State};
use shardmill_base::limits::HEARTBEAT_INTERVAL;
use shardmill_base::{BlockId, ErrorKind, NodeId, Result, Token};
use shardmill_coordination::Terms;
use shardmill_namespace::{Replica, Replicas};
use shardmill_rpc::wire::{self, Request};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A node that is quiet for this long gets no new work.
const SILENCE_MAX: Duration = HEARTBEAT_INTERVAL.saturating_mul(10);
const DELETES_PER_HEARTBEAT: usize = 10_000;

pub struct Contact {
    session: Token,
    pub node: wire::Node,
    heard: Instant,
    /// Its report of everything that it holds is complete.
    reported: bool,
    pub free_bytes: u64,
}

#[derive(Default)]
pub struct SoftState {
    pub terms: Terms,
    pub replicas: Replicas,
    pub contacts: HashMap<NodeId, Contact>,
    /// Nodes' silence is measured against this, not the clock, so a stalled leader blames nobody.
    latest_tick: Option<Instant>,
    pub blocks_named: u64,
}

pub fn describe(state: &State, node: NodeId) -> wire::Node {
    match state.nodes.get(node).map(|member| member.description.request()) {
        Some(Request::Join(join)) => *join.node,
        _ => unreachable!("the node has joined"),
    }
}

impl SoftState {
    /// Returns the sessions that have expired.
    pub fn tick(&mut self, state: &State, now: Instant) -> Vec<Token> {
        if self.latest_tick.replace(now).is_some_and(|last| now - last > SILENCE_MAX / 2) {
            self.contacts.values_mut().for_each(|contact| contact.heard = now);
        }
        self.terms.expired(&state.leases, now)
    }

    pub fn is_live(&self, state: &State, node: NodeId) -> bool {
        self.contacts.get(&node).is_some_and(|contact| {
            let silence = self.latest_tick.map_or(Duration::ZERO, |now| now - contact.heard);
            contact.reported && silence < SILENCE_MAX && state.leases.is_held(contact.session)
        })
    }

    /// Whether a node that may be up has yet to say what it holds.
    pub fn awaits_reports(&self, state: &State) -> bool {
        state.nodes.iter().any(|(node, member)| {
            let has_reported = |contact: &Contact| contact.session == member.session && contact.reported;
            state.leases.is_held(member.session) && !self.contacts.get(&node).is_some_and(has_reported)
        })
    }

    pub fn heartbeat(
        &mut self,
        state: &State,
        beat: &wire::Heartbeat,
        term: u64,
        now: Instant,
    ) -> Result<wire::Orders> {
        let (node, session) = (NodeId(beat.node), Token(beat.session));
        if state.nodes.get(node).is_none_or(|member| member.session != session) {
            return Err(ErrorKind::Fenced.because(format!("node {node} must join again")));
        }
        self.terms.renew(&state.leases, session, now)?;
        if beat.report_begins {
            self.replicas.forget_node(node);
            self.contacts.insert(
                node,
                Contact { session, node: describe(state, node), heard: now, reported: false, free_bytes: 0 },
            );
        }
        let ended_owners = beat.owners.iter().copied().filter(|&owner| state.leases.has_ended(Token(owner))).collect();
        let Some(contact) = self.contacts.get_mut(&node).filter(|contact| contact.session == session) else {
            return Ok(wire::Orders { term, send_report: true, delete: Vec::new(), ended_owners });
        };
        (contact.heard, contact.free_bytes, contact.reported) =
            (now, beat.free_bytes, contact.reported || beat.report_ends);
        for &wire::Replica { block, length, shard } in &beat.replicas {
            match length {
                0 => drop(self.replicas.remove(block.into(), node)),
                _ => self.found(state, block.into(), Replica { node, shard, length }),
            }
        }
        let doomed = self.replicas.holdings(node).doomed.iter().take(DELETES_PER_HEARTBEAT);
        let delete = doomed.map(|(&block, &shard)| wire::Replica { block: block.into(), length: 0, shard }).collect();
        Ok(wire::Orders { term, send_report: false, delete, ended_owners })
    }

    fn found(&mut self, state: &State, block: BlockId, replica: Replica) {
        self.replicas.add(block, replica);
        if state.is_garbage(block) {
            self.replicas.doom(block);
        }
    }

    /// Takes a writer's word for where its blocks are, so that they can be read before the next heartbeats.
    pub fn written(&mut self, state: &State, blocks: &[wire::Block]) {
        for block in blocks {
            for place in block.places.iter().filter(|place| state.nodes.get(NodeId(place.node)).is_some()) {
                let (id, node) = (block.name.into(), NodeId(place.node));
                // The node may have restarted with other shards since, and its own report is then the newer.
                let shard = self.replicas.complete(id, 0).find(|it| it.node == node).map_or(place.shard, |it| it.shard);
                self.found(state, id, Replica { node, shard, length: block.length });
            }
        }
    }

    pub fn collect_garbage(&mut self, state: &State, Released { leases, mut blocks }: Released) {
        blocks.extend(leases.into_iter().flat_map(|lease| self.replicas.owned_by(lease)));
        blocks.into_iter().filter(|&block| state.is_garbage(block)).for_each(|block| self.replicas.doom(block));
    }
}
