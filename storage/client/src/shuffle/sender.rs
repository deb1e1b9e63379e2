//! Gets one map attempt's pushes to some worker, and commits the attempt on each that has any.
//!
//! A push that fails on one worker may have arrived all the same. So the commit tells that worker to void it.

use super::codec::{self, Compression};
use super::{MapAttempt, Shuffle};
use bytes::Bytes;
use futures::future::try_join_all;
use shardmill_base::batch::{self, Totals};
use shardmill_base::buffer::total_length;
use shardmill_base::limits::MIB;
use shardmill_base::{Error, ErrorKind, Result};
use shardmill_rpc::{Call, wire};
use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// A busy worker answers well within this.
const CALL_PATIENCE: Duration = Duration::from_secs(10);
const SLOWEST_BYTES_PER_SECOND: usize = 10 * MIB;
/// How long a push waits for one busy worker's memory, while it has others to try and when it has none.
const ROOM_PATIENCE: [Duration; 2] = [Duration::from_secs(20), Duration::from_secs(300)];
const AVOID_FOR: Duration = Duration::from_secs(30);
/// The first round leaves out the workers that have lately failed. From the third on, the writer insists.
const ROUNDS: usize = 5;
const FIRST_INSISTENT_ROUND: usize = 2;
const ROUND_PAUSE: Duration = Duration::from_millis(500);
/// After a push that compression shortened by less than a tenth, this many go without.
const PLAIN_PUSHES: u32 = 63;

/// Where pushes go instead of their homes.
#[derive(Default)]
pub struct Detours {
    failed: HashMap<usize, Instant>,
    /// The worker of each partition that has been split.
    pub moved: HashMap<u32, usize>,
    plain_pushes: u32,
}

#[derive(Default)]
struct Account {
    /// Of the pushes that it has acknowledged.
    totals: Option<Totals>,
    void: Vec<u32>,
}

pub struct Sender {
    pub shuffle: Shuffle,
    pub attempt: MapAttempt,
    nonce: u64,
    compression: Compression,
    accounts: Mutex<BTreeMap<usize, Account>>,
    sequence: AtomicU32,
}

/// Whether another worker, or another try, may do better.
fn is_the_workers(error: &Error) -> bool {
    !matches!(error.kind, ErrorKind::Invalid | ErrorKind::Denied | ErrorKind::OverQuota | ErrorKind::Conflict)
}

impl Sender {
    pub fn new(shuffle: Shuffle, attempt: MapAttempt, compression: Compression) -> Self {
        let (nonce, (accounts, sequence)) = (shardmill_rpc::Secret::random_number(), <_>::default());
        Self { shuffle, attempt, nonce, compression, accounts, sequence }
    }

    pub fn next_sequence(&self) -> u32 {
        self.sequence.fetch_add(1, Relaxed)
    }

    /// Whether the next push should go through [`Self::compress`].
    pub fn compresses(&self) -> bool {
        let plain = &mut self.shuffle.detours.lock().unwrap().plain_pushes;
        self.compression != Compression::None && std::mem::replace(plain, plain.saturating_sub(1)) == 0
    }

    pub async fn compress(&self, batches: Vec<Bytes>) -> Result<Bytes> {
        let (compression, length) = (self.compression, total_length(&batches));
        let compressed = crate::unblock(move || codec::compress(&batches, compression)).await?;
        if compressed.len() > length - length / 10 {
            self.shuffle.detours.lock().unwrap().plain_pushes = PLAIN_PUSHES;
        }
        Ok(compressed)
    }

    /// Tries the workers in turn from `first`.
    pub async fn push(&self, first: usize, sequence: u32, payload: Vec<Bytes>) -> Result<()> {
        let (mut totals, workers, mut error) = (Totals::default(), self.shuffle.layout.workers.len(), None);
        let batches =
            payload.iter().flat_map(|piece| batch::headers(piece)).map(|header| totals.add(&header)).count() as u32;
        for round in 0..ROUNDS {
            for worker in (first..workers).chain(0..first) {
                let has_failed = self.shuffle.detours.lock().unwrap().failed.get(&worker).map(Instant::elapsed);
                if round == 0 && has_failed.is_some_and(|since| since < AVOID_FOR) {
                    continue;
                }
                let (shuffle, bytes) = (self.shuffle.layout.name, total_length(&payload) as u32);
                let reserve = wire::ReservePush { shuffle, bytes, batches, insists: round >= FIRST_INSISTENT_ROUND };
                let (writer, nonce, split_bytes) = (self.attempt, self.nonce, self.shuffle.layout.split_bytes);
                let push = wire::Push { writer, sequence, nonce, split_bytes, has_switched: worker != first };
                match self.offer(worker, reserve, push, &payload).await {
                    Ok(pushed) => {
                        self.acknowledged(worker, sequence, totals, pushed);
                        return Ok(());
                    }
                    Err(fault) if is_the_workers(&fault) => {
                        tracing::info!(%shuffle, %fault, "a worker did not take a push");
                        self.shuffle.detours.lock().unwrap().failed.insert(worker, Instant::now());
                        error = Some(fault.blame(self.shuffle.node(worker)));
                    }
                    Err(error) => return Err(error),
                }
            }
            if (FIRST_INSISTENT_ROUND..ROUNDS - 1).contains(&round) {
                tokio::time::sleep(ROUND_PAUSE).await;
            }
        }
        Err(error.expect("a shuffle has a worker"))
    }

    async fn offer(
        &self,
        worker: usize,
        reserve: wire::ReservePush,
        push: wire::Push,
        payload: &[Bytes],
    ) -> Result<wire::Pushed> {
        let (started, patience) = (Instant::now(), ROOM_PATIENCE[usize::from(reserve.insists)]);
        let reserve = self.shuffle.granted(reserve).deadline(CALL_PATIENCE);
        let stream = loop {
            match self.shuffle.call(worker, reserve.clone()).await?.stream {
                Some(stream) => break stream,
                None if started.elapsed() < patience => {}
                None => return Err(ErrorKind::Unreachable.because("a worker has had no memory for too long")),
            }
        };
        self.accounts.lock().unwrap().entry(worker).or_default().void.push(push.sequence);
        let deadline = CALL_PATIENCE + Duration::from_secs((total_length(payload) / SLOWEST_BYTES_PER_SECOND) as u64);
        Ok(stream.exchange(Call::from(push).payload(payload.to_vec()).deadline(deadline)).await?.reply)
    }

    fn acknowledged(&self, worker: usize, sequence: u32, totals: Totals, pushed: wire::Pushed) {
        let mut accounts = self.accounts.lock().unwrap();
        let account = accounts.entry(worker).or_default();
        account.void.retain(|&tried| tried != sequence);
        account.totals.get_or_insert_default().merge(totals);
        let next = (worker + 1) % self.shuffle.layout.workers.len();
        self.shuffle
            .detours
            .lock()
            .unwrap()
            .moved
            .extend(pushed.oversized.into_iter().map(|partition| (partition, next)));
    }

    /// Has each worker confirm that it holds what it acknowledged. `records` is how many the attempt has written.
    pub async fn commit(&self, records: u64) -> Result<()> {
        let accounts = std::mem::take(&mut *self.accounts.lock().unwrap());
        let used: Vec<_> =
            accounts.into_iter().filter_map(|(worker, it)| Some((worker, it.totals?, it.void))).collect();
        if used.iter().map(|(_, totals, _)| totals.records).sum::<u64>() != records {
            return Err(ErrorKind::Invalid.because("an earlier write failed or was cancelled; start another attempt"));
        }
        let (shuffle, writer) = (self.shuffle.layout.name, wire::Writer { attempt: self.attempt, nonce: self.nonce });
        let workers = used.len().max(1) as u32;
        let commit = async |(worker, totals, void): (usize, Totals, Vec<u32>), insists| {
            let commit =
                self.shuffle.granted(wire::CommitMap { shuffle, writer, tally: totals.into(), void, workers, insists });
            self.shuffle.call_anew(worker, || self.shuffle.link(worker), commit).await.map(drop)
        };
        if !used.is_empty() {
            return try_join_all(used.into_iter().map(|it| commit(it, true))).await.map(drop);
        }
        // A map with no records must still be known somewhere.
        let (count, mut outcome) = (self.shuffle.layout.workers.len(), Ok(()));
        for turn in 0..2 * count {
            let worker = (self.attempt.map as usize + turn) % count;
            let has_failed = self.shuffle.detours.lock().unwrap().failed.contains_key(&worker);
            if turn < count && has_failed {
                continue;
            }
            outcome = commit((worker, Totals::default(), Vec::new()), turn >= count).await;
            if !outcome.as_ref().is_err_and(is_the_workers) {
                break;
            }
        }
        outcome
    }
}
