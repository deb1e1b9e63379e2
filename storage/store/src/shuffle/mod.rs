//! The shuffle worker: groups every map's batches by partition, in memory while they fit.

mod layer;
mod ledger;
mod memory;
mod reading;
mod runs;
mod spill;
#[cfg(test)]
mod tests;

use crate::blocks::Blocks;
use bytes::Bytes;
use futures::StreamExt;
use futures::channel::oneshot;
use futures::lock::Mutex;
use layer::Layer;
use ledger::Ledger;
use memory::Tenant;
use runs::{INDEX_BYTES_PER_BATCH, Runs};
use shardmill_base::buffer::{footprint, total_length};
use shardmill_base::limits::{CALL_DEADLINE, MIB, PAYLOAD_BYTES_MAX};
use shardmill_base::{Budget, Buffer, ErrorKind, Permit, Result, Token, batch};
use shardmill_rpc::wire::{self, Request, ShuffleName, ShuffleUsage};
use shardmill_rpc::{Incoming, Responder};
use shardmill_shard::{Local, Runtime};
use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, rc::Rc};

const LAYER_BYTES_MAX: usize = 256 * MIB;
/// A writer that has waited this long for memory is told to ask again, so that it can tell busy from dead.
const RESERVE_PATIENCE: Duration = Duration::from_secs(2);
/// Ledgers cannot be spilled. Past this and half of the memory, the worker takes no new shuffle.
const LEDGERS_BYTES_MIN: usize = 16 * MIB;

/// What the master allows.
#[derive(Clone, Default)]
pub struct Limits {
    pub disk_percent: u8,
    pub over_quota: Vec<u64>,
}

struct Shuffle {
    tenant: Rc<Tenant>,
    ledger: RefCell<Ledger>,
    ledger_memory: RefCell<Option<[Permit; 2]>>,
    /// The layer that takes new batches.
    open: RefCell<Runs>,
    /// Oldest first.
    sealed: RefCell<Vec<Layer>>,
    usage: Rc<RefCell<ShuffleUsage>>,
    freezing: Mutex<()>,
}

impl Shuffle {
    fn seal(&self) {
        let runs = self.open.take();
        self.sealed.borrow_mut().extend((runs.bytes() > 0).then(|| Layer::Memory(Rc::new(runs.grouped()))));
    }

    /// The bytes of the largest layer in memory, and its position once sealed.
    fn largest_in_memory(&self) -> (usize, usize) {
        let (sealed, open) = (self.sealed.borrow(), self.open.borrow().bytes());
        sealed.iter().map(Layer::memory_bytes).chain([open]).zip(0..).max().expect("one is open")
    }
}

pub struct Worker {
    blocks: Rc<Blocks>,
    /// Those that share its disks.
    shards: u16,
    memory: Budget,
    pub limits: RefCell<Limits>,
    shuffles: RefCell<BTreeMap<ShuffleName, Rc<Shuffle>>>,
    /// While a spill is under way, when it last got on.
    spill_progress: Cell<Option<Instant>>,
    spill_waiters: RefCell<Vec<oneshot::Sender<()>>>,
}

/// Memory for one push.
pub struct Room {
    worker: Rc<Worker>,
    shuffle: Rc<Shuffle>,
    permits: [Permit; 2],
    bytes: usize,
    batches: usize,
}

impl Worker {
    pub fn new(blocks: Rc<Blocks>, shards: u16, memory_bytes: usize) -> Rc<Self> {
        let (shuffles, spill_progress, spill_waiters) = <_>::default();
        let (memory, limits) = (Budget::new(memory_bytes), Limits { disk_percent: 100, ..Limits::default() }.into());
        Rc::new(Self { blocks, shards, memory, limits, shuffles, spill_progress, spill_waiters })
    }

    fn find(&self, name: ShuffleName) -> Result<Rc<Shuffle>> {
        self.shuffles
            .borrow()
            .get(&name)
            .cloned()
            .ok_or_else(|| ErrorKind::DataLost.because("the shuffle's data is gone"))
    }

    fn ledgers_bytes(&self) -> usize {
        self.shuffles.borrow().values().map(|shuffle| shuffle.ledger.borrow().memory_bytes()).sum()
    }

    fn find_or_start(&self, name: ShuffleName) -> Result<Rc<Shuffle>> {
        if let Some(shuffle) = self.shuffles.borrow().get(&name) {
            return Ok(shuffle.clone());
        }
        if self.ledgers_bytes() > LEDGERS_BYTES_MIN.max(self.memory.capacity() / 2) {
            return Err(ErrorKind::NoSpace.because("it holds too many shuffles for its --memory"));
        }
        let mut shuffles = self.shuffles.borrow_mut();
        let sibling = shuffles.range(ShuffleName { owner: name.owner, ..<_>::default() }..).next();
        let tenant = sibling.filter(|(other, _)| other.owner == name.owner).map(|(_, it)| it.tenant.clone());
        let tenant = tenant.unwrap_or_else(|| Rc::new(Tenant::new(self.memory.capacity())));
        let (ledger, ledger_memory, open, sealed, usage, freezing) = <_>::default();
        let shuffle = Shuffle { tenant, ledger, ledger_memory, open, sealed, usage, freezing };
        Ok(shuffles.entry(name).or_insert(Rc::new(shuffle)).clone())
    }

    fn check_health(&self) -> Result<()> {
        match self.has_stalled() || !self.blocks.has_open_disk() {
            true => Err(ErrorKind::TooFewNodes.because("it is draining, or its disks have failed or stalled")),
            false => Ok(()),
        }
    }

    /// `None` if there is no memory yet.
    pub async fn reserve(self: &Rc<Self>, push: &wire::ReservePush) -> Result<Option<Room>> {
        let (bytes, batches) = (push.bytes as usize, push.batches as usize);
        if !(1..=PAYLOAD_BYTES_MAX).contains(&bytes) {
            return Err(ErrorKind::Invalid.because(format!("a push of {bytes} bytes is out of range")));
        } else if self.limits.borrow().over_quota.contains(&push.shuffle.owner) {
            return Err(wire::over_shuffle_quota(Token(push.shuffle.owner)));
        } else if !push.insists {
            self.check_health()?;
        }
        // Readers may be holding half of the memory, and may need this push to finish before they let go.
        let charge = (footprint(bytes) + batches * INDEX_BYTES_PER_BATCH).min(self.memory.capacity() / 3);
        let shuffle = self.find_or_start(push.shuffle)?;
        let permits = Local::timeout(RESERVE_PATIENCE, self.reserve_for(&shuffle, charge)).await.transpose()?;
        Ok(permits.map(|permits| Room { worker: self.clone(), shuffle, permits, bytes, batches }))
    }

    /// Ledgers get an eighth of the memory at most, so that pushes always find room.
    fn charge_ledger(&self, shuffle: &Shuffle) {
        let charged = |shuffle: &Shuffle| shuffle.ledger_memory.borrow().as_ref().map_or(0, |it| it[0].bytes());
        let bytes = shuffle.ledger.borrow().memory_bytes();
        if bytes > charged(shuffle) {
            shuffle.ledger_memory.take();
            let others = self.shuffles.borrow().values().map(|it| charged(it)).sum::<usize>();
            let room = (self.memory.capacity() / 8).saturating_sub(others);
            shuffle.ledger_memory.replace(self.try_reserve_for(shuffle, room.min(bytes + bytes / 4)));
        }
    }

    pub fn commit(&self, commit: &wire::CommitMap) -> Result<()> {
        if !commit.insists {
            self.check_health()?;
        }
        self.find_or_start(commit.shuffle)?.ledger.borrow_mut().commit(commit)
    }

    pub fn survey(&self, survey: &wire::SurveyShuffle) -> wire::Surveyed {
        let maps = self.find(survey.shuffle).map(|shuffle| shuffle.ledger.borrow().survey(&survey.winners));
        wire::Surveyed { maps: maps.unwrap_or_default() }
    }

    pub async fn freeze(&self, freeze: &wire::FreezeShuffle) -> Result<wire::Frozen> {
        let shuffle = self.find(freeze.shuffle)?;
        let _alone = shuffle.freezing.lock().await;
        shuffle.ledger.borrow_mut().freeze(freeze)?;
        shuffle.seal();
        if !shuffle.ledger.borrow().is_settled {
            let (mut partitions, layers) = (shuffle.ledger.borrow().partitions.clone(), shuffle.sealed.borrow().len());
            for index in 0..layers {
                let layer = shuffle.sealed.borrow()[index].clone();
                let discount = |batch: &_| {
                    if shuffle.ledger.borrow().is_loser(batch) {
                        partitions.discount(batch);
                    }
                };
                layer.visit_headers(&layer.find(&(0..u32::MAX)).await?, discount).await?;
            }
            shuffle.ledger.borrow_mut().settle(partitions)?;
        }
        Ok(wire::Frozen {
            spilled_bytes: shuffle.usage.borrow().disk_written_bytes,
            ..shuffle.ledger.borrow().partitions.frozen()
        })
    }

    /// About `bytes` of the winners' batches.
    pub async fn read(&self, read: &wire::ReadPartitions, bytes: usize) -> Result<(wire::PartitionData, Vec<Bytes>)> {
        let shuffle = self.find(read.shuffle)?;
        if !shuffle.ledger.borrow().is_settled {
            return Err(ErrorKind::DataLost.because("the shuffle's data is gone"));
        }
        // A slice keeps its whole push in memory, so slices are lent only while memory is plentiful.
        let may_lend = self.memory.available() >= self.memory.capacity() / 2;
        let (data, payload) = reading::read(&shuffle, read, bytes, may_lend).await?;
        shuffle.usage.borrow_mut().read_bytes += total_length(&payload) as u64;
        Ok((data, payload))
    }

    pub fn drop_where(&self, doomed: impl Fn(&ShuffleName) -> bool) {
        self.shuffles.borrow_mut().retain(|name, _| !doomed(name));
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory.capacity()
    }

    pub fn held(&self) -> Vec<wire::HeldShuffle> {
        let describe = |(&name, shuffle): (_, &Rc<Shuffle>)| {
            let sealed: usize = shuffle.sealed.borrow().iter().map(Layer::memory_bytes).sum();
            let memory_bytes = (sealed + shuffle.open.borrow().bytes()) as u64;
            wire::HeldShuffle { name, usage: ShuffleUsage { memory_bytes, ..*shuffle.usage.borrow() } }
        };
        self.shuffles.borrow().iter().map(describe).collect()
    }
}

impl Room {
    /// Grants credit for the push, and takes it.
    pub async fn receive(self, responder: Responder) {
        let mut calls = responder.open_stream(self.bytes);
        let Some(Some(Incoming { envelope, payload, responder })) = Local::timeout(CALL_DEADLINE, calls.next()).await
        else {
            return;
        };
        responder.reply(match (envelope.request, &payload[..]) {
            (Request::Push(push), [batches]) => self.take(&push, batches.clone()),
            // Within one process they are still slices of the writer's buffer.
            (Request::Push(push), pieces) => self.take(&push, Buffer::concat(pieces).freeze()),
            (other, _) => Err(wire::unsupported(&other)),
        });
    }

    fn take(self, push: &wire::Push, payload: Bytes) -> Result<wire::Pushed> {
        let (Self { worker, shuffle, permits, batches, .. }, mut rest) = (self, &payload[..]);
        let mut headers = Vec::with_capacity(batches.min(rest.len() / batch::HEADER_BYTES));
        while !rest.is_empty() {
            if headers.len() == batches {
                return Err(ErrorKind::Invalid.because("a push has more batches than it asked room for"));
            }
            rest = &rest[headers.push_mut(batch::check(rest)?).batch_bytes()..];
        }
        let Some(oversized) = shuffle.ledger.borrow_mut().admit(push, &headers)? else { return Ok(<_>::default()) };
        let (pushed_bytes, switches) = (payload.len() as u64, push.has_switched.into());
        shuffle.usage.borrow_mut().add(ShuffleUsage { pushed_bytes, switches, ..<_>::default() });
        let payload = permits.into_iter().fold(payload, |payload, permit| permit.attach(payload));
        shuffle.open.borrow_mut().add(payload, headers.into_iter());
        worker.charge_ledger(&shuffle);
        // One layer fills while another is written.
        if shuffle.open.borrow().bytes() >= LAYER_BYTES_MAX.min(worker.memory.capacity() * 2 / 5) {
            shuffle.seal();
            worker.spill_if_due();
        }
        Ok(wire::Pushed { oversized })
    }
}
