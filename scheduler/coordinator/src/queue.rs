//! Which job gets a node's next free slot. Time and events go in and decisions come out.

use shardmill_base::Token;
use std::collections::BTreeMap;
use std::time::Instant;

/// A slot is charged this many seconds in advance, so that slots which come free together go to different jobs.
const ADVANCE_SECONDS: f64 = 0.1;

/// How a node shares its slots.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Sharing {
    /// Each job gets slot time in proportion to its priority.
    #[default]
    Fair,
    /// The highest priority first, and among equals the oldest job.
    Fifo,
}

struct Standing {
    priority: u8,
    /// Counts offers, so that one which crosses a refusal is not forgotten.
    offers: u64,
    has_tasks: bool,
    not_before: Instant,
    slots: u32,
    /// Slot seconds over its priority, as of `reckoned`.
    served: f64,
    reckoned: Instant,
}

/// A slot that has been given to a job.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub job: Token,
    offers: u64,
}

#[derive(Default)]
pub struct Queue {
    sharing: Sharing,
    jobs: BTreeMap<Token, Standing>,
    /// What the last job to get a slot had been served. Nobody is owed for the time that they had no tasks.
    clock: f64,
}

impl Standing {
    fn reckon(&mut self, now: Instant) {
        let seconds = (now - std::mem::replace(&mut self.reckoned, now)).as_secs_f64();
        self.served += seconds * f64::from(self.slots) / f64::from(self.priority);
    }
}

impl Queue {
    pub fn new(sharing: Sharing) -> Self {
        Self { sharing, ..Self::default() }
    }

    pub fn offer(&mut self, job: Token, priority: u8, now: Instant) {
        let priority = priority.max(1);
        let new =
            Standing { priority, offers: 0, has_tasks: false, not_before: now, slots: 0, served: 0.0, reckoned: now };
        let it = self.jobs.entry(job).or_insert(new);
        it.reckon(now);
        if !std::mem::replace(&mut it.has_tasks, true) {
            it.served = it.served.max(self.clock);
        }
        (it.offers, it.not_before) = (it.offers + 1, now);
    }

    pub fn remove(&mut self, job: Token) {
        self.jobs.remove(&job);
    }

    /// Gives a slot to the job that is most owed one.
    pub fn take(&mut self, now: Instant) -> Option<Turn> {
        let ready = self.jobs.iter_mut().filter(|(_, it)| it.has_tasks && it.not_before <= now);
        let ranked = ready.map(|(&job, it)| {
            it.reckon(now);
            let rank = match self.sharing {
                Sharing::Fair => it.served + f64::from(it.slots + 1) * ADVANCE_SECONDS / f64::from(it.priority),
                Sharing::Fifo => -f64::from(it.priority),
            };
            (rank, job, it)
        });
        let (_, job, it) = ranked.min_by(|a, b| a.0.total_cmp(&b.0))?;
        (it.slots, self.clock) = (it.slots + 1, self.clock.max(it.served));
        Some(Turn { job, offers: it.offers })
    }

    /// When a job that was put off may next have a slot.
    pub fn next_due(&self) -> Option<Instant> {
        self.jobs.values().filter(|it| it.has_tasks).map(|it| it.not_before).min()
    }

    pub fn give_back(&mut self, turn: Turn, now: Instant) {
        if let Some(it) = self.jobs.get_mut(&turn.job) {
            it.reckon(now);
            it.slots = it.slots.saturating_sub(1);
        }
    }

    /// The job had no task for this turn. It may have one at `retry`, and otherwise not until its next offer.
    pub fn refused(&mut self, turn: Turn, retry: Option<Instant>, now: Instant) {
        self.give_back(turn, now);
        if let Some(it) = self.jobs.get_mut(&turn.job).filter(|it| it.offers == turn.offers) {
            (it.has_tasks, it.not_before) = (retry.is_some(), retry.unwrap_or(now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    /// The seconds of one slot that each job gets out of 600, given its priority and the length of its tasks.
    fn shares<const JOBS: usize>(sharing: Sharing, jobs: [(u8, u64); JOBS]) -> [u64; JOBS] {
        let (mut queue, mut shares, start) = (Queue::new(sharing), [0; JOBS], Instant::now());
        (0..).zip(jobs).for_each(|(job, (priority, _))| queue.offer(Token(job), priority, start));
        while shares.iter().sum::<u64>() < 600 {
            let now = start + Duration::from_secs(shares.iter().sum());
            let turn = queue.take(now).unwrap();
            let (_, seconds) = jobs[turn.job.0 as usize];
            queue.give_back(turn, now + Duration::from_secs(seconds));
            shares[turn.job.0 as usize] += seconds;
        }
        shares
    }

    #[test]
    fn slot_time_is_shared_by_priority_or_in_order() {
        assert_eq!(shares(Sharing::Fair, [(10, 1), (10, 10)]), [300, 300]);
        assert_eq!(shares(Sharing::Fair, [(10, 1), (30, 1)]), [150, 450]);
        assert_eq!(shares(Sharing::Fifo, [(10, 1), (20, 1), (20, 1)]), [0, 600, 0]);
    }

    #[test]
    fn an_offer_that_crosses_a_refusal_stands() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        queue.offer(Token(1), 1, now);
        let first = queue.take(now).unwrap();
        queue.offer(Token(1), 1, now);
        queue.refused(first, None, now);
        let second = queue.take(now).unwrap();
        queue.refused(second, None, now);
        assert!(queue.take(now).is_none());
    }
}
