//! Shares a worker's memory and disk among applications: who gets room, and what is spilled to make it.

use super::layer::Layer;
use super::spill::Spill;
use super::{Shuffle, Worker};
use futures::channel::oneshot;
use futures::lock::Mutex;
use shardmill_base::{Budget, Context, Error, ErrorKind, Permit, Result};
use shardmill_shard::{Local, Runtime, spawn};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Readers give memory back from other threads, and tell nobody.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
const RETRY_SPILL_AFTER: Duration = Duration::from_secs(1);
/// Room for a push of the usual size.
const RESERVE_BYTES: usize = 6 << 20;
/// A disk that has finished no write of a spill for this long has stalled.
const STALL: Duration = Duration::from_secs(5);

/// One application's standing on this worker.
pub struct Tenant {
    /// Less than the worker has, so that one whose data cannot be spilled leaves room for the others.
    memory: Budget,
    /// Its pushes get memory in the order that they asked, and compete with other applications' as one.
    admission: Mutex<()>,
    spill_failure: RefCell<Option<(Instant, Error)>>,
}

impl Tenant {
    pub fn new(worker_bytes: usize) -> Self {
        let memory = Budget::new(worker_bytes - (worker_bytes / 16).max(RESERVE_BYTES.min(worker_bytes / 4)));
        Self { memory, admission: Mutex::default(), spill_failure: RefCell::default() }
    }

    fn recent_failure(&self) -> Option<Error> {
        self.spill_failure.borrow().clone().filter(|(when, _)| when.elapsed() < RETRY_SPILL_AFTER).map(|it| it.1)
    }
}

impl Worker {
    pub(super) fn has_stalled(&self) -> bool {
        self.spill_progress.get().is_some_and(|latest| latest.elapsed() > STALL)
    }

    pub(super) fn try_reserve_for(&self, shuffle: &Shuffle, bytes: usize) -> Option<[Permit; 2]> {
        Some([shuffle.tenant.memory.try_reserve(bytes)?, self.memory.try_reserve(bytes)?])
    }

    /// Waits for `bytes`, and spills to make room.
    pub(super) async fn reserve_for(self: &Rc<Self>, shuffle: &Shuffle, bytes: usize) -> Result<[Permit; 2]> {
        let (tenant, mut has_waited) = (&shuffle.tenant, false);
        let _turn = tenant.admission.lock().await;
        loop {
            if let Some(permits) = self.try_reserve_for(shuffle, bytes) {
                self.spill_if_due();
                return Ok(permits);
            }
            shuffle.usage.borrow_mut().stalls += u64::from(!std::mem::replace(&mut has_waited, true));
            tenant.recent_failure().map_or(Ok(()), Err)?;
            if !self.start_spill() {
                let failure = self.shuffles.borrow().values().find_map(|it| it.tenant.recent_failure());
                failure
                    .map_or(Ok(()), Err)
                    .context(|| "its memory is full of another application, which cannot spill")?;
            }
            let (waiter, spilled) = oneshot::channel();
            self.spill_waiters.borrow_mut().retain(|waiter| !waiter.is_canceled());
            self.spill_waiters.borrow_mut().push(waiter);
            Local::timeout(POLL_INTERVAL, spilled).await;
        }
    }

    /// Spilling ahead of need lets writers go on meanwhile. A shuffle that has overflowed once keeps the disk busy.
    pub(super) fn spill_if_due(self: &Rc<Self>) {
        let (free, capacity) = (self.memory.available(), self.memory.capacity());
        let overflows = |shuffle: &Rc<Shuffle>| {
            shuffle.usage.borrow().spills > 0
                && !shuffle.ledger.borrow().is_frozen()
                && shuffle.sealed.borrow().last().is_some_and(|layer| layer.memory_bytes() > 0)
        };
        let is_filling = || free < capacity * 2 / 3 && self.shuffles.borrow().values().any(overflows);
        if self.spill_progress.get().is_none() && (free < capacity / 8 || is_filling()) {
            self.start_spill();
        }
    }

    /// Spills the largest layer of the application that has the most memory. False if there is nothing to spill.
    fn start_spill(self: &Rc<Self>) -> bool {
        if self.spill_progress.get().is_some() {
            return true;
        }
        let shuffles = self.shuffles.borrow();
        let candidates =
            shuffles.values().filter(|it| it.largest_in_memory().0 > 0 && it.tenant.recent_failure().is_none());
        let rank = |it: &&Rc<Shuffle>| (std::cmp::Reverse(it.tenant.memory.available()), it.largest_in_memory().0);
        let Some(shuffle) = candidates.max_by_key(rank).cloned() else { return false };
        let (worker, (_, position)) = (self.clone(), shuffle.largest_in_memory());
        if position == shuffle.sealed.borrow().len() {
            shuffle.seal();
        }
        self.spill_progress.set(Some(Instant::now()));
        spawn(async move {
            let spilled = worker.spill(&shuffle, position).await;
            worker.spill_progress.set(None);
            worker.spill_waiters.take();
            match spilled {
                Ok(()) => worker.spill_if_due(),
                Err(error) => drop(shuffle.tenant.spill_failure.replace(Some((Instant::now(), error)))),
            }
        });
        true
    }

    async fn spill(&self, shuffle: &Shuffle, position: usize) -> Result<()> {
        let Layer::Memory(runs) = shuffle.sealed.borrow()[position].clone() else { return Ok(()) };
        self.check_disk_share(shuffle, runs.bytes() as u64)?;
        let progress = || self.spill_progress.set(Some(Instant::now()));
        let spill = Spill::write(&runs, &self.blocks, &shuffle.usage, progress).await?;
        shuffle.sealed.borrow_mut()[position] = Layer::Spilled(Rc::new(spill));
        Ok(())
    }

    /// The last quarter of shuffle's share is for the applications that have less than an equal part of it.
    fn check_disk_share(&self, shuffle: &Shuffle, bytes: u64) -> Result<()> {
        let (percent, mut used) = (self.limits.borrow().disk_percent, BTreeMap::<_, u64>::new());
        for other in self.shuffles.borrow().values() {
            *used.entry(Rc::as_ptr(&other.tenant)).or_default() += other.usage.borrow().disk_bytes;
        }
        let (total, own) = (used.values().sum::<u64>(), used.get(&Rc::as_ptr(&shuffle.tenant)).copied().unwrap_or(0));
        let limit = (self.blocks.free_bytes() / u64::from(self.shards) + total) / 100 * u64::from(percent);
        let is_modest = own + bytes <= limit / used.len().max(1) as u64;
        if percent >= 100 || total + bytes <= if is_modest || used.len() == 1 { limit } else { limit / 4 * 3 } {
            return Ok(());
        }
        Err(ErrorKind::NoSpace.because(format!(
            "shuffles may take {percent}% of the space that files leave, and the application has its part of that; \
             free some space, or see `shardmill shuffle quota`"
        )))
    }
}
