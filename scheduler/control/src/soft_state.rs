//! What the leader learns from heartbeats: which nodes answer, and what they hold. Each reign starts with none.

use crate::state::{Effects, State};
use shardmill_base::limits::{HEARTBEAT_INTERVAL, SESSION_TERM};
use shardmill_base::{ErrorKind, NodeId, Result, Token};
use shardmill_coordination::{Terms, Watches};
use shardmill_namespace::{Healer, Hold, Presence, Replica, SiteDisk};
use shardmill_rpc::wire::{self, Condition};
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

/// A node that is quiet for this long gets no new work.
const SILENCE_MAX: Duration = HEARTBEAT_INTERVAL.saturating_mul(6);
/// How long a new leader holds back the answers that need to know which nodes are up.
const CONTACT_PATIENCE: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);

pub struct Contact {
    pub node: wire::Node,
    session: Token,
    /// Its last heartbeat in this reign, or else when the reign began.
    heard: Instant,
    /// The last heartbeat since it began a report, without its news, and the orders that answered it.
    pub latest: Option<(wire::Heartbeat, wire::Orders)>,
}

pub struct SoftState {
    pub term: u64,
    pub reign: Option<u32>,
    pub blocks_named: u32,
    pub terms: Terms,
    pub watches: Watches<tokio::sync::oneshot::Sender<()>>,
    pub healer: Healer,
    pub contacts: BTreeMap<NodeId, Contact>,
    /// Why each address was last refused, and when.
    pub refusals: HashMap<String, (Instant, String)>,
    over_quota: Vec<u64>,
    /// The jobs that the next node to call in is asked to coordinate.
    vacancies: Vec<wire::Vacancy>,
    began: Instant,
    /// Nodes' silence is measured against this, not the clock, so a stalled leader blames nobody.
    latest_tick: Instant,
    pub is_starting: bool,
}

impl SoftState {
    pub fn new(state: &State, term: u64, now: Instant) -> Self {
        let (terms, watches, healer, contacts, refusals) = <_>::default();
        let reign = state.lineage.reign();
        let mut soft = Self {
            term,
            reign,
            blocks_named: 0,
            terms,
            watches,
            healer,
            contacts,
            refusals,
            over_quota: Vec::new(),
            vacancies: Vec::new(),
            began: now,
            latest_tick: now,
            is_starting: true,
        };
        soft.follow(state, Effects { nodes_changed: true, ..Effects::default() });
        soft
    }

    /// Keeps up with a change that has been applied.
    pub fn follow(&mut self, state: &State, effects: Effects) {
        let Effects { ended_leases, blocks, nodes_changed, values, key_revoked } = effects;
        values.iter().for_each(|path| self.watches.changed(path));
        ended_leases.iter().for_each(|&lease| self.watches.session_ended(lease));
        if key_revoked {
            self.watches.wake_all();
        }
        if nodes_changed {
            for (gone, _) in self.contacts.extract_if(.., |&node, _| state.nodes.get(node).is_none()) {
                self.healer.remove_site(gone);
            }
            for (node, member) in state.nodes.iter() {
                if self.contacts.get(&node).is_none_or(|contact| contact.session != member.session) {
                    let (description, heard) = (member.description.node(), self.latest_tick);
                    self.refusals.remove(&description.address);
                    self.contacts
                        .insert(node, Contact { node: description, session: member.session, heard, latest: None });
                    self.healer.begin_report(node);
                }
            }
        }
        if nodes_changed || self.contacts.values().any(|contact| ended_leases.contains(&contact.session)) {
            self.refresh_all(state);
        }
        blocks.into_iter().for_each(|block| self.healer.touch(block));
        ended_leases.into_iter().for_each(|lease| self.healer.lease_ended(lease));
    }

    /// Returns the sessions that have expired.
    pub fn tick(&mut self, state: &State, now: Instant) -> Vec<Token> {
        let gap = now - std::mem::replace(&mut self.latest_tick, now);
        if gap > SILENCE_MAX / 3 {
            for (node, contact) in &mut self.contacts {
                if self.healer.sites()[node].presence != Presence::Dead {
                    contact.heard = now.min(contact.heard + gap);
                }
            }
        }
        self.refusals.retain(|_, (when, _)| now - *when < SILENCE_MAX);
        self.refresh_all(state);
        self.over_quota = crate::shuffle_master::over_quota(state, self);
        // A new leader has heard nobody yet, and gives each coordinator time to call in.
        let answers = |node| self.contacts.get(&node).is_some_and(|contact| now - contact.heard < SILENCE_MAX);
        self.vacancies = state.vacancies(answers, wire::unix_ms());
        self.terms.expired(&state.leases, now)
    }

    fn refresh_all(&mut self, state: &State) {
        self.contacts.keys().copied().collect::<Vec<_>>().into_iter().for_each(|node| self.refresh(state, node));
        let is_early = self.latest_tick - self.began < SESSION_TERM;
        self.is_starting &= self.healer.sites().values().any(|site| match site.presence {
            Presence::Up => !site.has_reported,
            Presence::Away => !site.has_reported && is_early,
            Presence::Dead => false,
        });
        self.healer.set_hold(match (state.is_in_safe_mode, self.is_starting) {
            (true, _) => Hold::Frozen,
            (false, true) => Hold::Starting,
            (false, false) => Hold::None,
        });
    }

    /// Brings the healer's view of a node up to date.
    fn refresh(&mut self, state: &State, id: NodeId) {
        let (contact, record) = (&self.contacts[&id], &state.nodes.get(id).expect("contacts follow nodes").description);
        let (node, beat) = (&contact.node, contact.latest.as_ref().map(|(beat, _)| beat));
        let silence = self.latest_tick.saturating_duration_since(contact.heard);
        let presence = match silence {
            _ if beat.is_some() && silence < SILENCE_MAX && state.leases.is_held(contact.session) => Presence::Up,
            _ if silence < SILENCE_MAX.max(Duration::from_millis(node.dead_after_ms)) => Presence::Away,
            _ => Presence::Dead,
        };
        let disk = |(index, disk): (usize, &wire::Disk)| {
            let health = beat.and_then(|beat| beat.disks.get(index).copied()).unwrap_or_default();
            let is_leaving = health.has_failed || record.has_given_up(disk);
            SiteDisk {
                free_bytes: health.free_bytes,
                latency: Duration::from_millis(health.latency_ms.into()),
                is_leaving,
            }
        };
        let is_spent = node.disks.iter().all(|disk| record.retired_disks.contains(&disk.id));
        self.healer.update_site(id, |site| {
            site.rack.clone_from(&node.rack);
            site.is_stopping = beat.is_some_and(|beat| beat.is_stopping);
            (site.host, site.shards, site.presence, site.is_draining) =
                (node.host, node.shards, presence, record.is_draining || is_spent);
            (site.disks, site.load) =
                (node.disks.iter().enumerate().map(disk).collect(), beat.map_or(0, |it| it.open_blocks));
        });
    }

    /// Whether a node that may be up has yet to be heard by this leader, which has only just begun.
    pub fn awaits_contact(&self, state: &State, now: Instant) -> bool {
        let is_awaited = |(node, contact): (&NodeId, &Contact)| {
            !self.healer.sites()[node].has_reported && state.leases.is_held(contact.session)
        };
        now - self.began < CONTACT_PATIENCE && self.contacts.iter().any(is_awaited)
    }

    /// The disks that have failed, and that the log does not yet say so of.
    pub fn newly_failed_disks(&self, state: &State) -> Vec<wire::RetireDisk> {
        let mut failed = Vec::new();
        for (&node, contact) in &self.contacts {
            let (record, health) = (&state.nodes.get(node).expect("it has joined").description, contact.latest.iter());
            let broken = contact.node.disks.iter().zip(health.flat_map(|(beat, _)| &beat.disks));
            let broken = broken.filter(|(disk, it)| it.is_distrusted && !record.has_given_up(disk));
            failed.extend(broken.map(|(disk, _)| wire::RetireDisk { node: node.0, disk: disk.id, has_failed: true }));
        }
        failed
    }

    /// Whether every node that still serves keys has heard of every revocation.
    pub fn revocations_are_known(&self, state: &State) -> bool {
        self.contacts.values().filter(|contact| state.leases.is_held(contact.session)).all(|contact| {
            contact.latest.as_ref().and_then(|(beat, _)| beat.revoked_keys) == Some(state.keys.revoked().len() as u64)
        })
    }

    pub fn place(&self, node: NodeId, shard: u16) -> wire::Place {
        wire::Place { node: node.0, address: self.contacts[&node].node.address.clone(), shard }
    }

    pub fn heartbeat(&mut self, state: &State, mut beat: wire::Heartbeat, now: Instant) -> Result<wire::Orders> {
        let (node, session) = (NodeId(beat.node), Token(beat.session));
        let Some(contact) = self.contacts.get_mut(&node).filter(|contact| contact.session == session) else {
            return Err(ErrorKind::Fenced.because(format!("node {node} must join again")));
        };
        self.terms.renew(&state.leases, session, now)?;
        match &contact.latest {
            Some((latest, orders)) if beat.sequence <= latest.sequence => return Ok(orders.clone()),
            None if !beat.report_begins => {
                return Ok(wire::Orders { term: self.term, send_report: true, ..<_>::default() });
            }
            _ => {}
        }
        let (replicas, copies) = (std::mem::take(&mut beat.replicas), std::mem::take(&mut beat.copies));
        let has_news = !replicas.is_empty() || !copies.is_empty() || beat.report_ends;
        (contact.heard, contact.latest) = (now, Some((beat.clone(), wire::Orders::default())));
        if beat.report_begins {
            self.healer.begin_report(node);
        }
        self.refresh(state, node);
        for wire::Replica { block, length, shard, disk, condition } in replicas {
            if condition != Condition::Whole {
                self.healer.doubt(block.into(), node);
            }
            let replica = Replica { node, shard, disk, length, is_doomed: false };
            self.healer.report(block.into(), replica, condition == Condition::Gone);
        }
        if beat.report_ends {
            self.healer.update_site(node, |site| site.has_reported = true);
            self.refresh_all(state);
        }
        copies.iter().for_each(|copy| self.healer.copy_ended(node, copy.block.into(), copy.succeeded, now));
        if has_news {
            self.healer.work(state, now);
        }
        let ended_owners = beat.owners.iter().copied().filter(|&owner| state.leases.has_ended(Token(owner))).collect();
        let revoked = Some(state.keys.revoked()).filter(|revoked| beat.revoked_keys != Some(revoked.len() as u64));
        let revoked_keys = revoked.map(|revoked| revoked.iter().cloned().collect());
        let orders = wire::Orders {
            ended_owners,
            revoked_keys,
            drop_shuffles: Some(crate::shuffle_master::unneeded(state, &beat)),
            over_quota: Some(self.over_quota.clone()),
            vacancies: Some(std::mem::take(&mut self.vacancies)),
            shuffle_disk_percent: state.shuffles.disk_percent(),
            ..self.orders(state, node)
        };
        self.contacts.get_mut(&node).expect("found above").latest = Some((beat, orders.clone()));
        Ok(orders)
    }

    fn orders(&mut self, state: &State, node: NodeId) -> wire::Orders {
        let (orders, health) = (self.healer.take_orders(state, node), self.healer.health());
        let (site, record) = (&self.healer.sites()[&node], &state.nodes.get(node).expect("it has joined").description);
        let copy = |copy: &shardmill_namespace::Copy| {
            let to =
                Box::new(self.contacts.contains_key(&copy.to.node).then(|| self.place(copy.to.node, copy.to.shard))?);
            Some(wire::Copy { block: copy.block.into(), length: copy.length, shard: copy.from.shard, to })
        };
        wire::Orders {
            term: self.term,
            delete: orders.delete.iter().map(|&(block, shard)| wire::Deletion { block: block.into(), shard }).collect(),
            copy: orders.copy.iter().filter_map(copy).collect(),
            closed_disks: (0..)
                .zip(&site.disks)
                .filter(|(_, it)| it.is_leaving || site.is_draining)
                .map(|it| it.0)
                .collect(),
            retired_disks: record.retired_disks.iter().copied().collect(),
            reclaim: health.is_current && health.missing + health.quarantined == 0 && !state.is_in_safe_mode,
            ..<_>::default()
        }
    }

    /// Takes a writer's word for where its blocks are.
    pub fn written(&mut self, blocks: &[wire::Block], now: Instant) {
        for block in blocks.iter().filter(|block| !block.places.is_empty()) {
            let replica = |place: &wire::Place| {
                let (node, sites) = (NodeId(place.node), self.healer.sites());
                // Which disk has it is not known yet, but a shard writes only to sound ones.
                let disk = sites.get(&node)?.disks.iter().position(|disk| !disk.is_leaving)? as u16;
                Some(Replica { node, shard: place.shard, disk, length: block.length, is_doomed: false })
            };
            let replicas: Vec<_> = block.places.iter().filter_map(replica).collect();
            self.healer.written(block.name.into(), replicas, now);
        }
    }
}
