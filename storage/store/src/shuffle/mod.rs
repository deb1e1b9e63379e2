//! The shuffle worker: groups every map's batches by partition, in memory while they fit.
//!
//! A shuffle's batches lie in layers, oldest first. When memory runs short a whole layer becomes a spill, with its
//! bytes in the same order, so a reader's cursor stays valid.

mod layer;
mod ledger;

use crate::Event;
use crate::blocks::Blocks;
use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc::UnboundedSender;
use futures::lock::Mutex;
use layer::{Layer, MemoryLayer};
use ledger::Ledger;
use shardmill_base::buffer::{footprint, total_length};
use shardmill_base::limits::{CALL_DEADLINE, MIB, PAYLOAD_BYTES_MAX};
use shardmill_base::{BlockId, Budget, Buffer, ErrorKind, Permit, Result, Token, batch};
use shardmill_rpc::wire::{self, Request};
use shardmill_rpc::{Incoming, Responder};
use shardmill_shard::{Local, Runtime, spawn};
use std::cell::{Cell, RefCell};
use std::{collections::BTreeMap, rc::Rc, time::Duration};

const LAYER_BYTES_MAX: usize = 256 * MIB;
/// What a batch costs in the index of a layer, with room for its lists to double.
const INDEX_BYTES_PER_BATCH: usize = 3 * size_of::<Bytes>();
const RETRY_SPILL_AFTER: Duration = Duration::from_millis(5);
/// Spills are named by their shard, in a range that the control plane never reaches.
const FIRST_SPILL_SERIAL: u64 = 1 << 63;

#[derive(Default)]
struct Shuffle {
    ledger: Ledger,
    /// The layer that takes new batches.
    open: MemoryLayer,
    sealed: Vec<Layer>,
}

impl Shuffle {
    fn seal(&mut self) {
        if self.open.bytes() > 0 {
            self.sealed.push(Layer::Memory(Rc::new(std::mem::take(&mut self.open))));
        }
    }

    /// The largest layer in memory, and its position once sealed.
    fn largest_in_memory(&self) -> (usize, usize) {
        self.sealed.iter().map(Layer::memory_bytes).chain([self.open.bytes()]).zip(0..).max().expect("one is open")
    }
}

pub struct Worker {
    blocks: Rc<Blocks>,
    memory: Budget,
    shuffles: RefCell<BTreeMap<wire::ShuffleName, Rc<RefCell<Shuffle>>>>,
    /// Pushes get memory in the order that they asked.
    admission: Mutex<()>,
    spilling: Mutex<()>,
    finalizing: Mutex<()>,
    next_spill: Cell<u64>,
    events: UnboundedSender<Event>,
}

/// Memory for one push.
pub struct Room {
    worker: Rc<Worker>,
    shuffle: Rc<RefCell<Shuffle>>,
    permit: Permit,
    bytes: usize,
}

impl Worker {
    pub fn new(blocks: Rc<Blocks>, memory_bytes: usize, events: UnboundedSender<Event>) -> Rc<Self> {
        Rc::new(Self {
            blocks,
            memory: Budget::new(memory_bytes),
            shuffles: RefCell::default(),
            admission: Mutex::default(),
            spilling: Mutex::default(),
            finalizing: Mutex::default(),
            next_spill: Cell::new(FIRST_SPILL_SERIAL),
            events,
        })
    }

    fn find_or_start(&self, name: wire::ShuffleName) -> Rc<RefCell<Shuffle>> {
        let start = || {
            let _ = self.events.unbounded_send(Event::Owner(Token(name.owner)));
            Rc::default()
        };
        self.shuffles.borrow_mut().entry(name).or_insert_with(start).clone()
    }

    pub async fn reserve(self: &Rc<Self>, push: &wire::ReservePush) -> Result<Room> {
        let bytes = push.bytes as usize;
        if !(1..=PAYLOAD_BYTES_MAX).contains(&bytes) {
            return Err(ErrorKind::Invalid.because(format!("a push of {bytes} bytes is out of range")));
        }
        // Readers may be holding half of the memory, and may need this push to finish before they let go.
        let charge = (footprint(bytes) + push.batches as usize * INDEX_BYTES_PER_BATCH).min(self.memory.capacity() / 2);
        let _turn = self.admission.lock().await;
        let permit = loop {
            if let Some(permit) = self.memory.try_reserve(charge) {
                break permit;
            }
            if !self.spill_unless_free(charge).await? {
                Local::sleep(RETRY_SPILL_AFTER).await;
            }
        };
        // Spilling ahead of need lets writers go on meanwhile. If it fails, the push that needs it says so.
        let (worker, headroom) = (self.clone(), self.memory.capacity() / 8);
        if self.memory.available() < headroom {
            spawn(async move { drop(worker.spill_unless_free(headroom).await) });
        }
        Ok(Room { worker: self.clone(), shuffle: self.find_or_start(push.shuffle), permit, bytes })
    }

    /// Spills the largest layer, unless `bytes` are free. False if there is nothing to spill.
    async fn spill_unless_free(&self, bytes: usize) -> Result<bool> {
        let _alone = self.spilling.lock().await;
        if self.memory.available() >= bytes {
            return Ok(true);
        }
        let candidates = self.shuffles.borrow().clone().into_iter();
        let Some((name, shuffle)) = candidates.max_by_key(|(_, shuffle)| shuffle.borrow().largest_in_memory().0) else {
            return Ok(false);
        };
        let (_, position) = shuffle.borrow().largest_in_memory();
        if position == shuffle.borrow().sealed.len() {
            shuffle.borrow_mut().seal();
        }
        let Some(Layer::Memory(layer)) = shuffle.borrow().sealed.get(position).cloned() else { return Ok(false) };
        let block = BlockId { owner: Token(name.owner), serial: self.next_spill.replace(self.next_spill.get() + 1) };
        tracing::debug!(%block, bytes = layer.bytes(), "spilling");
        let spill = layer.spill(&self.blocks, block).await?;
        shuffle.borrow_mut().sealed[position] = spill;
        if !self.shuffles.borrow().get(&name).is_some_and(|current| Rc::ptr_eq(current, &shuffle)) {
            self.blocks.delete(vec![block]).await;
        }
        Ok(true)
    }

    pub fn commit(&self, commit: &wire::CommitMap) -> Result<()> {
        self.find_or_start(commit.shuffle).borrow_mut().ledger.commit(commit.writer, commit.tally)
    }

    pub async fn finalize(&self, finalize: &wire::FinalizeShuffle) -> Result<wire::Finalized> {
        let (shuffle, _alone) = (self.find_or_start(finalize.shuffle), self.finalizing.lock().await);
        shuffle.borrow_mut().seal();
        if shuffle.borrow_mut().ledger.freeze(&finalize.winners)? {
            let (layers, mut headers) = (shuffle.borrow().sealed.clone(), Vec::new());
            for layer in layers {
                let all = layer.headers(&self.blocks).await?;
                headers.extend(all.into_iter().filter(|header| shuffle.borrow().ledger.is_loser(header)));
            }
            shuffle.borrow_mut().ledger.discount(&headers);
        }
        Ok(wire::Finalized { partitions: shuffle.borrow().ledger.partitions() })
    }

    /// About `bytes` of the winners' batches.
    pub async fn read(&self, read: &wire::ReadPartition, bytes: usize) -> Result<(wire::PartitionData, Vec<Bytes>)> {
        let shuffle = self.shuffles.borrow().get(&read.shuffle).cloned();
        let found = shuffle.and_then(|shuffle| Some((shuffle.clone().borrow().ledger.tally(read.partition)?, shuffle)));
        let (tally, shuffle) = found.ok_or_else(|| ErrorKind::DataLost.because("the shuffle's data is gone"))?;
        let (mut cursor, mut payload, mut room) = (read.from, Vec::new(), bytes);
        let next = loop {
            let Some(layer) = shuffle.borrow().sealed.get(cursor.layer as usize).cloned() else { break None };
            let (mut batches, more) =
                layer.read(&self.blocks, read.partition, cursor.offset, room, room == bytes).await?;
            cursor.offset += total_length(&batches) as u64;
            room = room.saturating_sub(total_length(&batches));
            if shuffle.borrow().ledger.has_losers {
                batches
                    .retain(|batch| batch::Header::peek(batch).is_none_or(|it| !shuffle.borrow().ledger.is_loser(&it)));
            }
            // A slice keeps its whole push in memory, so slices are lent only while memory is plentiful.
            if layer.memory_bytes() > 0 && !batches.is_empty() && self.memory.available() < self.memory.capacity() / 2 {
                batches = vec![Buffer::concat(&batches).freeze()];
            }
            payload.append(&mut batches);
            if more {
                break Some(cursor);
            }
            cursor = wire::Cursor { layer: cursor.layer + 1, offset: 0 };
        };
        Ok((wire::PartitionData { next, tally }, payload))
    }

    pub fn drop_where(&self, doomed: impl Fn(&wire::ShuffleName) -> bool) {
        let mut spills = Vec::new();
        for (_, shuffle) in self.shuffles.borrow_mut().extract_if(.., |name, _| doomed(name)) {
            spills.extend(shuffle.borrow().sealed.iter().filter_map(Layer::block));
        }
        spawn(self.blocks.delete(spills));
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
            (other, _) => Err(wire::unsupported(&other)),
        });
    }

    fn take(self, push: &wire::Push, batches: Bytes) -> Result<()> {
        let mut rest = self.permit.attach(batches);
        let batches = std::iter::from_fn(|| (!rest.is_empty()).then(|| batch::take(&mut rest)));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let mut shuffle = self.shuffle.borrow_mut();
        if shuffle.ledger.admit(push, batches.iter().map(|(header, _)| header))? {
            batches.into_iter().for_each(|(header, batch)| shuffle.open.add(header.partition.get(), batch));
            if shuffle.open.bytes() >= LAYER_BYTES_MAX.min(self.worker.memory.capacity() / 4) {
                shuffle.seal();
            }
        }
        Ok(())
    }
}
