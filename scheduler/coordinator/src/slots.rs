//! A node's task slots. Each asks the queue whose turn it is, claims a task of that job, and runs it.

use crate::guest::{CALL_PATIENCE, Guest, Home};
use crate::queue::{Queue, Sharing, Turn};
use shardmill_base::Token;
use shardmill_rpc::{Call, wire};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::Notify;

struct Guests {
    queue: Queue,
    all: HashMap<Token, Arc<Guest>>,
}

pub struct Slots {
    pub home: Arc<Home>,
    guests: Mutex<Guests>,
    offered: Notify,
}

impl Slots {
    pub fn new(home: Home, sharing: Sharing) -> Self {
        let guests = Mutex::new(Guests { queue: Queue::new(sharing), all: HashMap::new() });
        Self { home: Arc::new(home), guests, offered: Notify::new() }
    }

    /// A later coordinator's offer ends all that was done for an earlier one.
    pub fn offer(&self, offer: &wire::OfferTasks) {
        let (job, Guests { queue, all }) = (Token(offer.reign.job), &mut *self.guests.lock().unwrap());
        if all.get(&job).is_none_or(|guest| guest.reign < offer.reign) {
            all.insert(job, Arc::new(Guest::new(self.home.clone(), offer))).inspect(|earlier| earlier.end());
        }
        queue.offer(job, offer.priority, Instant::now());
        self.offered.notify_waiters();
    }

    pub fn jobs(&self) -> Vec<Token> {
        self.guests.lock().unwrap().all.keys().copied().collect()
    }

    pub fn end(&self, job: Token) {
        let Guests { queue, all } = &mut *self.guests.lock().unwrap();
        queue.remove(job);
        all.remove(&job).inspect(|guest| guest.end());
    }

    fn take_turn(&self) -> Result<(Turn, Arc<Guest>), Option<Instant>> {
        let Guests { queue, all } = &mut *self.guests.lock().unwrap();
        queue.take(Instant::now()).map(|turn| (turn, all[&turn.job].clone())).ok_or_else(|| queue.next_due())
    }

    /// One slot's work.
    pub async fn serve(self: Arc<Self>) {
        let mut unreported: Option<(Arc<Guest>, wire::FinishTask)> = None;
        loop {
            let offered = self.offered.notified();
            let next = self.take_turn();
            // A result travels with the next claim, if that goes to the same coordinator.
            let is_another =
                |(last, _): &mut (Arc<Guest>, _)| !next.as_ref().is_ok_and(|(_, it)| Arc::ptr_eq(it, last));
            if let Some((guest, finish)) = unreported.take_if(is_another) {
                drop(guest.coordinator().send(finish.into()).await);
            }
            let (turn, guest) = match next {
                Ok(next) => next,
                Err(None) => {
                    offered.await;
                    continue;
                }
                Err(Some(due)) => {
                    let _ = tokio::time::timeout_at(due.into(), offered).await;
                    continue;
                }
            };
            let (claim, coordinator) =
                (wire::ClaimTask { reign: guest.reign, node: self.home.node.id }, guest.coordinator());
            let answer = match unreported.take() {
                None => coordinator.exchange(Call::from(claim).deadline(CALL_PATIENCE)).await,
                Some((_, finish)) => {
                    let finish = wire::FinishTask { next: Some(Box::new(claim)), ..finish };
                    coordinator.exchange(Call::from(finish).deadline(CALL_PATIENCE)).await
                }
            };
            match answer.map(|answer| answer.reply).unwrap_or_default() {
                wire::Claim { task: Some(task), .. } => {
                    let finish = guest.attempt(task).await;
                    self.guests.lock().unwrap().queue.give_back(turn, Instant::now());
                    unreported = Some((guest, finish));
                }
                wire::Claim { retry_ms, .. } => {
                    let retry = (retry_ms > 0).then(|| Instant::now() + Duration::from_millis(retry_ms.into()));
                    self.guests.lock().unwrap().queue.refused(turn, retry, Instant::now());
                }
            }
        }
    }
}
