//! A shard's front door: checks each call's grant, and hands it to the blocks or the shuffles.

use crate::blocks::Blocks;
use crate::copier::Copier;
use crate::pacer::Pacer;
use crate::shuffle::{Limits, Worker};
use crate::{receiver, scrubber, small_blocks, twins};
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender};
use futures::{StreamExt, stream};
use shardmill_base::limits::{HEARTBEAT_INTERVAL, MIB, REPLICAS_DEFAULT, REPLICAS_MAX, SEND_BYTES};
use shardmill_base::{BlockId, Budget, Error, ErrorKind, NodeId, Result, Token, packet};
use shardmill_rpc::wire::{self, Access, Request};
use shardmill_rpc::{Answer, Calls, Incoming, Keyring, Network, Outcome, Trace};
use shardmill_shard::{Disk, Local, Runtime, spawn};
use std::{cell::Cell, rc::Rc, time::Duration};

const READ_BYTES_MAX: usize = 16 * MIB;

/// One shard's identity and budgets.
#[derive(Clone)]
pub struct Settings {
    pub node: NodeId,
    /// Names this shard's data in errors.
    pub label: String,
    pub shard: u16,
    pub shards: u16,
    pub keyring: Keyring,
    pub shuffle_bytes: usize,
    /// For packets on their way in, up to a fifth more with copies, and as much again for replies on their way out.
    pub transfer_bytes: usize,
    /// How long the scrubber takes over all blocks.
    pub scrub_period: Duration,
}

/// What a shard tells its node's control side.
pub enum Event {
    Replica(wire::Replica),
    /// Every replica has been announced since the last [`Order::Report`].
    Reported,
    Copied(wire::CopyOutcome),
    Health(ShardHealth),
}

/// A shard's view of each disk, as of now.
#[derive(Clone, Default)]
pub struct ShardHealth {
    pub shard: u16,
    pub disks: Vec<wire::DiskHealth>,
    pub open_blocks: u32,
    /// The disks that it knows to be closed, and has no block open on.
    pub quiet_disks: Vec<u16>,
    pub shuffles: Vec<wire::HeldShuffle>,
    pub shuffle_memory_bytes: u64,
}

/// What a node's control side tells a shard.
pub enum Order {
    Report,
    Delete {
        term: u64,
        blocks: Vec<BlockId>,
    },
    Copy(wire::Copy),
    /// These disks, and no others, take no new blocks. A shard hears this at least once.
    CloseDisks(Vec<u16>),
    /// Free the space that damaged logs do not list.
    Reclaim,
    DropShufflesOf(Token),
    /// In order.
    DropShuffles(Vec<wire::ShuffleName>),
    LimitShuffles(Limits),
    Stop,
}

/// The state of one shard.
pub struct Store {
    settings: Settings,
    pub(crate) keyring: Keyring,
    pub(crate) network: Network,
    pub(crate) blocks: Rc<Blocks>,
    /// One per number of hops downstream. A stream waits only on a lower one, so crossing chains cannot deadlock.
    pub(crate) ingest: [Budget; REPLICAS_MAX as usize],
    /// Copies are slow while clients are busy, and must not keep their windows from them.
    pub(crate) copy_ingest: Budget,
    pub(crate) pacer: Pacer,
    pub(crate) small_blocks: small_blocks::Queues,
    copier: Copier,
    reads: Budget,
    shuffles: Rc<Worker>,
    pub(crate) events: UnboundedSender<Event>,
    term: Cell<u64>,
}

impl Store {
    /// Recovers the shard's blocks from `disks`. A disk that is missing or fails costs only its own.
    ///
    /// Must run on the shard.
    pub async fn open(
        settings: Settings,
        disks: Vec<Option<Box<dyn Disk>>>,
        events: UnboundedSender<Event>,
    ) -> Result<Rc<Self>> {
        let blocks = Blocks::open(disks, settings.shard, settings.shards, events.clone()).await?;
        Ok(Rc::new(Self {
            keyring: settings.keyring.clone(),
            network: Network::on_shard(settings.keyring.clone()),
            ingest: std::array::from_fn(|hops| {
                let share = if hops < REPLICAS_DEFAULT.into() { 4 } else { 64 };
                Budget::new(SEND_BYTES.max(settings.transfer_bytes / share))
            }),
            copy_ingest: Budget::new(SEND_BYTES.max(settings.transfer_bytes / 8)),
            pacer: Pacer::default(),
            small_blocks: <_>::default(),
            copier: Copier::new(settings.transfer_bytes / 8),
            reads: Budget::new(settings.transfer_bytes),
            shuffles: Worker::new(blocks.clone(), settings.shards, settings.shuffle_bytes),
            term: Cell::new(0),
            settings,
            blocks,
            events,
        }))
    }

    /// Serves until it is told to stop.
    pub async fn run(self: Rc<Self>, calls: Calls, mut orders: UnboundedReceiver<Order>) {
        let serve = calls.for_each(async |call| spawn(self.clone().handle(call)));
        let watch_disks = stream::repeat(()).for_each(async |()| {
            self.blocks.probe();
            Local::sleep(HEARTBEAT_INTERVAL).await;
            self.tell_health();
        });
        self.tell_health();
        let obey = async { while orders.next().await.is_some_and(|order| self.obey(order)) {} };
        let background = futures::future::join3(serve, watch_disks, scrubber::run(&self, self.settings.scrub_period));
        futures::future::select(std::pin::pin!(background), std::pin::pin!(obey)).await;
    }

    fn tell_health(&self) {
        let (shuffles, shuffle_memory_bytes) = (self.shuffles.held(), self.shuffles.memory_bytes() as u64);
        let _ = self.events.unbounded_send(Event::Health(ShardHealth {
            shuffles,
            shuffle_memory_bytes,
            ..self.blocks.health()
        }));
    }

    fn obey(self: &Rc<Self>, order: Order) -> bool {
        match order {
            Order::Report => {
                // Each leader gets a report first, and one that was restored counts its terms anew.
                self.term.set(0);
                self.blocks.report();
                let _ = self.events.unbounded_send(Event::Reported);
            }
            Order::Delete { term, .. } if term < self.term.get() => {
                tracing::warn!(term, "refused a former leader's delete")
            }
            Order::Delete { term, blocks: doomed } => {
                self.term.set(term);
                spawn(self.blocks.delete(doomed));
            }
            Order::Copy(copy) => {
                let store = self.clone();
                spawn(async move { store.copier.copy(&store, copy).await });
            }
            Order::CloseDisks(closed) => {
                self.blocks.close_disks(&closed);
                spawn(twins::choose_among_twins(self.blocks.clone()));
            }
            Order::Reclaim => spawn(self.blocks.clone().reclaim()),
            Order::DropShufflesOf(owner) => self.shuffles.drop_where(|name| name.owner == owner.0),
            Order::DropShuffles(names) => self.shuffles.drop_where(|name| names.binary_search(name).is_ok()),
            Order::LimitShuffles(limits) => drop(self.shuffles.limits.replace(limits)),
            Order::Stop => return false,
        }
        true
    }

    /// Names this shard in an error that no other node has claimed.
    pub(crate) fn own(&self, mut error: Error) -> Error {
        if error.node.is_none() {
            error.message = format!("{}: {error}", self.settings.label);
        }
        error.blame(self.settings.node)
    }

    async fn handle(self: Rc<Self>, Incoming { envelope, responder, .. }: Incoming) {
        if responder.is_abandoned() {
            return responder.answer(Err(ErrorKind::Unreachable.because("the call waited past its deadline")));
        }
        if let Err(error) = envelope.check_holder() {
            return responder.answer(Err(error));
        }
        let (grant, trace) = (envelope.grant, Trace(envelope.trace));
        let outcome = match envelope.request {
            Request::OpenBlock(open) => return receiver::receive(self, *open, grant, trace, responder).await,
            Request::StoreBlocks(blocks) => return small_blocks::receive(self, *blocks, trace, responder).await,
            Request::ReservePush(push) => match self.reserve_push(&push, grant.as_deref()).await {
                Ok(Some(room)) => return room.receive(responder).await,
                Ok(None) => Ok(Answer::new(())),
                Err(error) => Err(error),
            },
            request => self.answer(request, grant.as_deref()).await,
        };
        responder.answer(outcome.map_err(|error| self.own(error)));
    }

    fn shuffles(&self, name: wire::ShuffleName, grant: Option<&wire::Grant>) -> Result<&Rc<Worker>> {
        self.keyring.check(grant, Access::Shuffle, name.granted_object())?;
        Ok(&self.shuffles)
    }

    async fn reserve_push(
        &self,
        push: &wire::ReservePush,
        grant: Option<&wire::Grant>,
    ) -> Result<Option<crate::shuffle::Room>> {
        self.shuffles(push.shuffle, grant)?.reserve(push).await
    }

    async fn answer(&self, request: Request, grant: Option<&wire::Grant>) -> Outcome {
        match request {
            Request::VerifyBlock(verify) => {
                self.keyring.check(grant, Access::ReadBlock, verify.name)?;
                let _permit = self.reads.reserve(SEND_BYTES).await;
                scrubber::verify(self, verify.name.into(), verify.length, false).await.map(Answer::new)
            }
            Request::ReadPackets(read) => {
                self.pacer.client_is_active();
                self.keyring.check(grant, Access::ReadBlock, read.name)?;
                if read.offset != packet::floor(read.offset) || read.length as usize > READ_BYTES_MAX {
                    return Err(ErrorKind::Invalid.because("a read is too long, or does not start a packet"));
                }
                let permit = Some(self.reads.reserve(packet::framed_length(read.length.into()) as usize).await);
                let range = read.offset..read.offset.saturating_add(read.length.into());
                let packets = self.blocks.read_packets(read.name.into(), range).await?;
                Ok(Answer { payload: vec![packets.freeze()], permit, ..Answer::new(()) })
            }
            Request::ReadPartitions(read) => {
                self.pacer.client_is_active();
                let (shuffles, bytes) = (self.shuffles(read.shuffle, grant)?, READ_BYTES_MAX.min(read.bytes as usize));
                let permit = Some(self.reads.reserve(bytes).await);
                let (data, payload) = shuffles.read(&read, bytes).await?;
                Ok(Answer { payload, permit, ..Answer::new(data) })
            }
            Request::CommitMap(commit) => self.shuffles(commit.shuffle, grant)?.commit(&commit).map(Answer::new),
            Request::SurveyShuffle(survey) => Ok(Answer::new(self.shuffles(survey.shuffle, grant)?.survey(&survey))),
            Request::FreezeShuffle(freeze) => {
                self.shuffles(freeze.shuffle, grant)?.freeze(&freeze).await.map(Answer::new)
            }
            Request::DropShuffle(doomed) => {
                self.shuffles(doomed.shuffle, grant)?.drop_where(|name| *name == doomed.shuffle);
                Ok(Answer::new(()))
            }
            other => Err(wire::unsupported(&other)),
        }
    }
}
