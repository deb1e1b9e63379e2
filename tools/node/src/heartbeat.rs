//! Keeps the control plane told of this node, and passes its orders on. It never waits for a shard.

use crate::data_directory::DataDirectory;
use crate::shards::ShardHandle;
use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use shardmill_base::limits::HEARTBEAT_INTERVAL;
use shardmill_base::{Context, Error, ErrorKind, Result, Token};
use shardmill_coordinator::Scheduler;
use shardmill_rpc::wire;
use shardmill_session::Control;
use shardmill_store::{Event, Order};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::SetOnce;

const REPLICAS_PER_HEARTBEAT: usize = 100_000;
/// A node that has run no job for this long gives its idle buffers back.
const IDLE_AFTER: Duration = Duration::from_secs(60);

pub struct Heartbeats {
    pub control: Control,
    pub node: wire::Node,
    pub directory: Option<DataDirectory>,
    pub shards: Vec<ShardHandle>,
    pub events: UnboundedReceiver<Event>,
    pub scheduler: Arc<Scheduler>,
    /// Set once the control plane knows the node and all that it holds.
    pub joined: Arc<SetOnce<()>>,
    pub books: Books,
}

#[derive(Default)]
pub struct Books {
    /// The next heartbeat, as far as it is known.
    beat: wire::Heartbeat,
    /// The shards that have yet to finish a report.
    reports_due: usize,
    shuffle_owners: BTreeSet<Token>,
}

impl Books {
    fn note(&mut self, event: Event) {
        match event {
            Event::Replica(replica) => self.beat.replicas.push(replica),
            Event::Reported => {
                self.reports_due -= 1;
                self.beat.report_ends = self.reports_due == 0;
            }
            Event::Owner(owner) => drop(self.shuffle_owners.insert(owner)),
            Event::FreeBytes(bytes) => self.beat.free_bytes = bytes,
        }
    }
}

impl Heartbeats {
    /// Returns only if the cluster will never take this node.
    pub async fn run(mut self) -> Error {
        let mut last_complaint = String::new();
        loop {
            let Err(error) = self.join_and_beat().await;
            if !matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Fenced) {
                return error;
            }
            if error.message != last_complaint {
                tracing::warn!(%error, "out of touch with the control plane; trying again");
                last_complaint = error.message;
            }
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    async fn join_and_beat(&mut self) -> Result<std::convert::Infallible> {
        let session = self.control.session().await?.0;
        let history = self.directory.as_ref().map_or(0, DataDirectory::history);
        let joined = self.control.call(wire::Join { node: Box::new(self.node.clone()), session, history }).await;
        let history = joined.context(|| "this node cannot join")?.history;
        self.directory.iter_mut().try_for_each(|directory| directory.belong_to(history))?;
        // A heartbeat that failed took its news with it, so every fresh start reports everything.
        self.begin_report();
        let mut last_job = Instant::now();
        loop {
            self.gather().await;
            let owners: Vec<_> =
                self.books.shuffle_owners.iter().copied().chain(self.scheduler.jobs()).map(|job| job.0).collect();
            if !owners.is_empty() {
                last_job = Instant::now();
            } else if last_job.elapsed() > IDLE_AFTER {
                shardmill_base::buffer::release_idle();
                last_job = Instant::now();
            }
            let next = wire::Heartbeat { free_bytes: self.books.beat.free_bytes, ..<_>::default() };
            let beat = wire::Heartbeat {
                node: self.node.id,
                session,
                owners,
                ..std::mem::replace(&mut self.books.beat, next)
            };
            let ends_report = beat.report_ends;
            let orders = self.control.call(beat).await?;
            if ends_report && !orders.send_report {
                let _ = self.joined.set(());
            }
            self.obey(orders);
        }
    }

    fn begin_report(&mut self) {
        (self.books.beat.report_begins, self.books.beat.report_ends) = (true, false);
        self.books.reports_due += self.shards.len();
        self.shards.iter().for_each(|shard| shard.order(Order::Report));
    }

    /// Takes in the shards' news until the next heartbeat is due.
    async fn gather(&mut self) {
        let Self { events, books, .. } = self;
        let until_urgent = async {
            while !books.beat.report_ends && books.beat.replicas.len() < REPLICAS_PER_HEARTBEAT {
                match events.next().await {
                    Some(event) => books.note(event),
                    None => std::future::pending().await,
                }
            }
        };
        let _ = tokio::time::timeout(HEARTBEAT_INTERVAL, until_urgent).await;
    }

    fn obey(&mut self, orders: wire::Orders) {
        if orders.send_report {
            self.begin_report();
        }
        for (index, shard) in (0..).zip(&self.shards) {
            let blocks: Vec<_> =
                orders.delete.iter().filter(|doomed| doomed.shard == index).map(|doomed| doomed.block.into()).collect();
            if !blocks.is_empty() {
                shard.order(Order::Delete { term: orders.term, blocks });
            }
        }
        for owner in orders.ended_owners.into_iter().map(Token) {
            self.books.shuffle_owners.remove(&owner);
            self.scheduler.forget(owner);
            self.shards.iter().for_each(|shard| shard.order(Order::DropShuffles(owner)));
        }
    }
}
