//! Leased tasks: named repeating work that runs on one participant at a time.
//!
//! A task is a lock, and the value at the lock's own path says which slot was run last.

mod schedule;
mod spread;

pub use schedule::Schedule;
pub(crate) use spread::Queues;

use crate::lock::{is_contender, lock_path};
use crate::{Control, Hold, Lock};
use schedule::Progress;
use shardmill_base::{Error, ErrorKind, Result, Token};
use shardmill_rpc::wire::unix_ms;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// The wall clock may be set while a task waits.
const SLEEP_MAX: Duration = Duration::from_secs(1);
const STALL: Duration = Duration::from_millis(500);

/// One participant's part in a task.
pub struct LeasedTask {
    control: Control,
    path: String,
    schedule: Schedule,
    lock: Option<Lock>,
}

/// One run of a task.
#[derive(Clone)]
pub struct Run {
    control: Control,
    path: String,
    token: Token,
    hold: Hold,
    slot_unix_ms: u64,
    earlier: Progress,
}

impl Control {
    /// The task `name`, which is also the name of its lock. One client's tasks share its session.
    pub fn task(&self, name: &str, schedule: Schedule) -> Result<LeasedTask> {
        Ok(LeasedTask { control: self.clone(), path: lock_path(name)?, schedule, lock: None })
    }
}

impl Run {
    /// When it was due.
    pub fn slot(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.slot_unix_ms)
    }

    pub fn token(&self) -> Token {
        self.token
    }

    /// A handle whose changes are refused once the task has moved.
    pub fn control(&self) -> &Control {
        &self.control
    }

    /// For work that goes on outside the run's future, such as on a thread.
    pub fn hold(&self) -> &Hold {
        &self.hold
    }

    /// Leaves this slot due, for work that could not even begin.
    pub async fn give_back(&self) -> Result<()> {
        self.control.set_json(&self.path, &self.earlier).await.map(drop)
    }

    /// Makes the next run start at `time` instead of by the schedule, wherever the task is then.
    pub async fn start_next_at(&self, time: SystemTime) -> Result<()> {
        let unix_ms = shardmill_rpc::wire::unix_ms_of(time);
        let progress = Progress { last_slot_unix_ms: Some(self.slot_unix_ms), next_start_unix_ms: Some(unix_ms) };
        self.control.set_json(&self.path, &progress).await.map(drop)
    }
}

impl LeasedTask {
    /// Takes the task now, or fails as a `Conflict` if another has it.
    pub async fn claim(&mut self) -> Result<()> {
        self.control.try_lock(&self.path).await.map(|lock| self.lock = Some(lock))
    }

    /// Takes part until the future is dropped, and calls `work` in each slot that falls to this participant.
    ///
    /// A slot is recorded before its work starts, so one that is cut short is not repeated. The work's future is
    /// dropped if the lease is lost. Outages and lost sessions are outlasted: it returns only what they are not.
    pub async fn run<F: Future<Output = ()>>(mut self, mut work: impl FnMut(Run) -> F) -> Error {
        let (first, this) = (self.lock.take(), &self);
        let take_turns = async {
            let (mut first, mut handovers) = (first, Vec::new());
            loop {
                let lock = if let Some(lock) = first.take() { lock } else { this.control.lock(&this.path).await? };
                let Err(error) = lock.hold().during(this.serve(&lock, &mut handovers, &mut work)).await.flatten()
                else {
                    continue;
                };
                if lock.hold().is_held() && !this.control.can_outlast(Some(&lock.lease.session), &error).await {
                    return Err(error);
                }
                tracing::info!(task = this.path, %error, "gave up a task");
                // Work on other threads gets as long to stop as it would have had before the session expired.
                tokio::time::sleep(crate::hold::margin(this.control.shared.term)).await;
            }
        };
        let ended: Result<!> = tokio::select! {
            ended = take_turns => ended,
            ended = this.follow_queue() => ended,
        };
        let Err(error) = ended;
        error
    }

    async fn follow_queue(&self) -> Result<!> {
        let mut watch = self.control.watch_children(&self.path);
        loop {
            let contenders = watch.changed().await?.children.into_iter().filter(is_contender);
            let queue: Vec<_> = contenders.map(|entry| entry.session).collect();
            let note = |queues: &mut Queues| queues.insert(self.path.clone(), queue.clone()) != Some(queue);
            self.control.shared.task_queues.send_if_modified(note);
        }
    }

    async fn progress(&self, control: &Control) -> Result<Progress> {
        match control.get(&self.path).await?.filter(|value| !value.data.is_empty()) {
            Some(value) => value.json(),
            None => {
                let progress = self.schedule.begin(unix_ms());
                control.set_json(&self.path, &progress).await.map(|_| progress)
            }
        }
    }

    /// Returns when the task should pass to a participant that has fewer.
    async fn serve<F: Future<Output = ()>>(
        &self,
        lock: &Lock,
        handovers: &mut Vec<Instant>,
        work: &mut impl FnMut(Run) -> F,
    ) -> Result<()> {
        let (control, me, mut queues) =
            (lock.control(), lock.lease.session.token.0, self.control.shared.task_queues.subscribe());
        let mut has_skipped = false;
        loop {
            let progress = self.progress(control).await?;
            let slot_unix_ms = loop {
                handovers.retain(|when| when.elapsed() < spread::HANDOVER_PERIOD);
                let is_surplus = spread::surplus(&queues.borrow_and_update(), me) == Some(&self.path);
                if is_surplus && handovers.len() < spread::HANDOVERS_MAX {
                    handovers.push(Instant::now());
                    return Ok(());
                }
                let now = unix_ms();
                let over = || ErrorKind::Other.because(format!("{}: its schedule has no more slots", self.path));
                match self.schedule.next_slot(progress, now).ok_or_else(over)? {
                    slot if slot <= now => break slot,
                    slot => {
                        _ = tokio::time::timeout(SLEEP_MAX.min(Duration::from_millis(slot - now)), queues.changed())
                            .await
                    }
                }
            };
            let (earlier, began) = (progress, Instant::now());
            let progress = Progress { last_slot_unix_ms: Some(slot_unix_ms), next_start_unix_ms: None };
            control.set_json(&self.path, &progress).await?;
            // If the cluster was away meanwhile, this is one more missed slot.
            let is_next_due = || self.schedule.next_slot(progress, unix_ms()).is_some_and(|next| next <= unix_ms());
            if began.elapsed() > STALL && is_next_due() && !std::mem::replace(&mut has_skipped, true) {
                continue;
            }
            has_skipped = false;
            let (path, token, hold) = (self.path.clone(), lock.token(), lock.hold().clone());
            work(Run { control: control.clone(), path, token, hold, slot_unix_ms, earlier }).await;
        }
    }
}

impl Drop for LeasedTask {
    fn drop(&mut self) {
        self.control.shared.task_queues.send_modify(|queues| drop(queues.remove(&self.path)));
    }
}
