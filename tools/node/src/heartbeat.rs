//! Keeps the control plane told of this node, and passes its orders on. It never waits for a shard.

use crate::data_directory::DataDirectories;
use crate::gate::Gate;
use crate::shards::ShardHandle;
use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use shardmill_base::limits::HEARTBEAT_INTERVAL;
use shardmill_base::{Context, Error, ErrorKind, Result, Token};
use shardmill_coordinator::Scheduler;
use shardmill_rpc::{Keyring, wire};
use shardmill_session::Control;
use shardmill_store::{Event, Order, ShardHealth, ShuffleLimits};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::{sync::watch, task::spawn_blocking};

const REPLICAS_PER_HEARTBEAT: usize = 5_000;
/// News that repairs wait for goes out this soon.
const URGENT_DELAY: Duration = Duration::from_millis(10);
/// A node that has run no job for this long gives its idle buffers back.
const IDLE_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct Standing {
    /// The control plane knows the node and all that it holds.
    pub has_joined: bool,
    pub is_stopping: bool,
    /// The control plane knows that it is stopping, and it has no work left.
    pub is_finished: bool,
}

pub struct Heartbeats {
    pub control: Control,
    pub node: wire::Node,
    pub directories: Option<Arc<Mutex<DataDirectories>>>,
    /// Of the control plane that its blocks belong to, or zero.
    pub history: u64,
    pub shards: Vec<ShardHandle>,
    pub events: UnboundedReceiver<Event>,
    pub scheduler: Arc<Scheduler>,
    pub standing: watch::Sender<Standing>,
    pub gate: Gate,
    pub keyring: Keyring,
    pub books: Books,
}

#[derive(Default)]
pub struct Books {
    /// The next heartbeat, as far as it is known.
    beat: wire::Heartbeat,
    /// The shards that have yet to finish a report.
    reports_due: usize,
    health: BTreeMap<u16, ShardHealth>,
    closed_disks: Option<Vec<u16>>,
    /// The retirements that it has been told of, and those that its directories have recorded.
    retirements: (Vec<u64>, Arc<Mutex<Vec<u64>>>),
    /// How many revoked keys this leader has told of.
    revoked_keys: Option<u64>,
    /// Damaged logs are found only at the start, so once is enough.
    has_reclaimed: bool,
}

impl Books {
    fn note(&mut self, event: Event) {
        match event {
            Event::Replica(replica) => self.beat.replicas.push(replica),
            Event::Reported => {
                self.reports_due -= 1;
                self.beat.report_ends = self.reports_due == 0;
            }
            Event::Copied(outcome) => self.beat.copies.push(outcome),
            Event::Health(health) => drop(self.health.insert(health.shard, health)),
        }
    }

    /// The news so far, and the disks as the worst placed shard sees them.
    fn take_beat(&mut self) -> wire::Heartbeat {
        let next = wire::Heartbeat { sequence: self.beat.sequence + 1, ..<_>::default() };
        let mut beat = std::mem::replace(&mut self.beat, next);
        beat.quiet_disks = self.closed_disks.clone().unwrap_or_default();
        beat.revoked_keys = self.revoked_keys;
        beat.retired_disks = self.retirements.1.lock().unwrap().clone();
        let mut shuffles = BTreeMap::<_, wire::ShuffleUsage>::new();
        for shard in self.health.values() {
            shard.shuffles.iter().for_each(|held| shuffles.entry(held.name).or_default().add(held.usage));
            beat.shuffle_memory_bytes += shard.shuffle_memory_bytes;
            beat.open_blocks += shard.open_blocks;
            beat.quiet_disks.retain(|disk| shard.quiet_disks.contains(disk));
            beat.disks.resize_with(shard.disks.len(), <_>::default);
            for (disk, seen) in beat.disks.iter_mut().zip(&shard.disks) {
                *disk = wire::DiskHealth {
                    free_bytes: disk.free_bytes.max(seen.free_bytes),
                    latency_ms: disk.latency_ms.max(seen.latency_ms),
                    has_failed: disk.has_failed || seen.has_failed,
                    is_distrusted: disk.is_distrusted || seen.is_distrusted,
                };
            }
        }
        beat.shuffles = Some(shuffles.into_iter().map(|(name, usage)| wire::HeldShuffle { name, usage }).collect());
        beat
    }
}

impl Heartbeats {
    /// Returns only if the cluster will never take this node.
    pub async fn run(mut self) -> Error {
        let mut last_complaint = String::new();
        loop {
            let Err(error) = self.join_and_beat().await;
            self.standing.send_modify(|it| (it.has_joined, it.is_finished) = (false, it.is_stopping));
            match error.kind {
                ErrorKind::Fenced => self.control.close().await,
                // An operator mends a conflict with a command, and the node then joins.
                ErrorKind::Unreachable | ErrorKind::Conflict => {}
                _ => return error,
            }
            if error.message != last_complaint {
                tracing::warn!(%error, "out of touch with the control plane; trying again");
                last_complaint = error.message;
            }
            // The shards' news must not pile up meanwhile. The next report tells of every replica anyway.
            std::iter::from_fn(|| self.events.try_recv().ok()).for_each(|event| self.books.note(event));
            self.books.beat.replicas = Vec::new();
            self.scheduler.tidy(std::iter::empty());
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    async fn join_and_beat(&mut self) -> Result<!> {
        let session = self.control.session().await?.0;
        let history = self.history;
        let joined = self.control.call(wire::Join { node: Box::new(self.node.clone()), session, history }).await;
        let history = joined.context(|| "this node cannot join")?.history;
        if let Some(directories) = self.directories.clone().filter(|_| history != self.history) {
            spawn_blocking(move || directories.lock().unwrap().belong_to(history))
                .await
                .map_err(std::io::Error::from)??;
        }
        self.history = history;
        // A heartbeat that failed took its news with it, so every fresh start reports everything.
        self.begin_report();
        let (control, gate) = (self.control.clone(), self.gate.clone());
        // Once the session may have expired, a revocation no longer waits for this node.
        let lapse = async {
            control.hold().await?.lost().await;
            gate.set(None);
            Err(ErrorKind::Unreachable.because("this node's session has not been renewed in time"))
        };
        tokio::select! {
            biased;
            lapsed = lapse => lapsed,
            failed = self.beat(session) => failed.inspect_err(|_| gate.set(None)),
        }
    }

    async fn beat(&mut self, session: u64) -> Result<!> {
        let (mut last_job, mut has_told_of_stop) = (Instant::now(), false);
        loop {
            self.gather().await;
            let owners: Vec<_> = self.scheduler.leases().iter().map(|job| job.0).collect();
            let has_jobs = !owners.is_empty() || self.books.health.values().any(|shard| !shard.shuffles.is_empty());
            if has_jobs {
                last_job = Instant::now();
            } else if last_job.elapsed() > IDLE_AFTER {
                shardmill_base::buffer::release_idle();
                last_job = Instant::now();
            }
            let (programs, is_stopping) = (Some(self.scheduler.cached_programs()), self.standing.borrow().is_stopping);
            let generation = self.keyring.generations().number() as u64;
            let beat = wire::Heartbeat {
                node: self.node.id,
                session,
                owners,
                programs,
                is_stopping,
                generation,
                ..self.books.take_beat()
            };
            let (ends_report, is_finished) = (beat.report_ends, has_told_of_stop && !has_jobs && beat.open_blocks == 0);
            let orders = self.control.call(beat).await?;
            let has_joined = ends_report && !orders.send_report;
            self.obey(orders);
            has_told_of_stop = is_stopping;
            self.standing
                .send_modify(|it| (it.has_joined, it.is_finished) = (it.has_joined || has_joined, is_finished));
        }
    }

    /// It does not wait, because a disk may hang.
    fn record_retirements(&mut self, retired: Vec<u64>) {
        let (told, recorded) = &mut self.books.retirements;
        if let Some(directories) = self.directories.clone().filter(|_| *told != retired) {
            let recorded = recorded.clone();
            told.clone_from(&retired);
            spawn_blocking(move || {
                directories
                    .lock()
                    .unwrap()
                    .let_go(&retired)
                    .unwrap_or_else(|error| tracing::warn!(%error, "cannot record a retirement"));
                recorded.lock().unwrap().extend(retired);
            });
        }
    }

    fn begin_report(&mut self) {
        (self.books.beat.report_begins, self.books.beat.report_ends) = (true, false);
        self.books.revoked_keys = None;
        self.books.reports_due += self.shards.len();
        self.shards.iter().for_each(|shard| shard.order(Order::Report));
    }

    /// Takes in the shards' news until the next heartbeat is due.
    async fn gather(&mut self) {
        let (Self { events, books, .. }, mut due) = (self, tokio::time::Instant::now() + HEARTBEAT_INTERVAL);
        while !books.beat.report_ends && books.beat.replicas.len() < REPLICAS_PER_HEARTBEAT {
            let Ok(event) = tokio::time::timeout_at(due, events.next()).await else { return };
            let Some(event) = event else { return tokio::time::sleep_until(due).await };
            if matches!(
                event,
                Event::Copied(_) | Event::Replica(wire::Replica { condition: wire::Condition::Damaged, .. })
            ) {
                due = due.min(tokio::time::Instant::now() + URGENT_DELAY);
            }
            books.note(event);
        }
    }

    fn obey(&mut self, orders: wire::Orders) {
        self.control.learn_members(&orders.members);
        if orders.send_report {
            return self.begin_report();
        }
        if let Some(revoked) = orders.revoked_keys {
            self.books.revoked_keys = Some(revoked.len() as u64);
            self.gate.set(Some(revoked));
        }
        if self.books.closed_disks.as_ref() != Some(&orders.closed_disks) {
            self.shards.iter().for_each(|shard| shard.order(Order::CloseDisks(orders.closed_disks.clone())));
            self.books.closed_disks = Some(orders.closed_disks);
        }
        self.record_retirements(orders.retired_disks);
        if orders.reclaim && !std::mem::replace(&mut self.books.has_reclaimed, true) {
            self.shards.iter().for_each(|shard| shard.order(Order::Reclaim));
        }
        for copy in orders.copy {
            match self.shards.get(usize::from(copy.shard)) {
                Some(shard) => shard.order(Order::Copy(copy)),
                None => self.books.note(Event::Copied(wire::CopyOutcome { block: copy.block, succeeded: false })),
            }
        }
        for (index, shard) in (0..).zip(&self.shards) {
            let blocks: Vec<_> =
                orders.delete.iter().filter(|doomed| doomed.shard == index).map(|doomed| doomed.block.into()).collect();
            if !blocks.is_empty() {
                shard.order(Order::Delete { term: orders.term, blocks });
            }
        }
        self.scheduler.tidy(orders.ended_owners.into_iter().map(Token));
        orders.vacancies.into_iter().flatten().for_each(|vacancy| drop(self.scheduler.apply_for(vacancy)));
        // An embedded job may fill its temporary directory.
        let disk_percent = if self.directories.is_some() { orders.shuffle_disk_percent } else { 100 };
        let limits = ShuffleLimits { disk_percent, over_quota: orders.over_quota.unwrap_or_default() };
        for shard in &self.shards {
            shard.order(Order::LimitShuffles(limits.clone()));
            shard.order(Order::DropShuffles(orders.drop_shuffles.clone().unwrap_or_default()));
        }
    }
}
