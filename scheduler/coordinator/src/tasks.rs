//! One stage's tasks: which node gets which, under what lease, and what happens when an attempt fails.
//!
//! Time and events go in and decisions come out.

use shardmill_base::{Error, ErrorKind, NodeId, Result, Token};
use shardmill_coordination::{Leases, Terms};
use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

/// How long an attempt outlives its node's last word.
pub const TASK_TERM: Duration = Duration::from_secs(10);
/// How long a stage keeps tasks for the nodes that hold their data and have a slot free.
const LOCALITY_PATIENCE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attempt {
    pub task: u32,
    pub number: u32,
    pub node: NodeId,
}

#[derive(Debug, PartialEq)]
pub enum Claim {
    Run(Token, Attempt),
    /// What is left is kept for other nodes, for now.
    AskAgain,
    NoneLeft,
}

#[derive(Default)]
struct NodeLoad {
    slots: u16,
    running: u16,
    /// The waiting tasks whose data it holds.
    local: BTreeSet<u32>,
}

/// The task leases of one job. They run on from stage to stage, so a late attempt never passes for a new one.
pub struct TaskLeases {
    leases: Leases,
    terms: Terms,
}

impl Default for TaskLeases {
    fn default() -> Self {
        Self { leases: Leases::new(0), terms: Terms::default() }
    }
}

pub struct Tasks {
    pub leases: TaskLeases,
    holders: Vec<Vec<NodeId>>,
    attempts: Vec<u32>,
    attempts_max: u32,
    waiting: BTreeSet<u32>,
    running: HashMap<Token, Attempt>,
    nodes: HashMap<NodeId, NodeLoad>,
    started: Instant,
}

impl Tasks {
    /// `holders` names, for each task, the nodes that hold its data. `nodes` gives each live node's slots.
    pub fn new(
        leases: TaskLeases,
        holders: Vec<Vec<NodeId>>,
        nodes: &[(NodeId, u16)],
        attempts_max: u32,
        now: Instant,
    ) -> Self {
        let mut tasks = Self {
            leases,
            attempts: vec![0; holders.len()],
            holders,
            attempts_max,
            waiting: BTreeSet::new(),
            running: HashMap::new(),
            nodes: nodes.iter().map(|&(node, slots)| (node, NodeLoad { slots, ..NodeLoad::default() })).collect(),
            started: now,
        };
        (0..tasks.holders.len() as u32).for_each(|task| tasks.wait(task));
        tasks
    }

    fn wait(&mut self, task: u32) {
        self.waiting.insert(task);
        for holder in &self.holders[task as usize] {
            self.nodes.entry(*holder).or_default().local.insert(task);
        }
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn is_local(&self, attempt: &Attempt) -> bool {
        self.holders[attempt.task as usize].contains(&attempt.node)
    }

    /// On a single node tasks start in order, which an output written in turns relies on.
    pub fn claim(&mut self, node: NodeId, now: Instant) -> Claim {
        let Some(&first) = self.waiting.first() else { return Claim::NoneLeft };
        let has_free_slot = |holder| self.nodes.get(holder).is_some_and(|load: &NodeLoad| load.running < load.slots);
        let task = match self.nodes.get(&node).and_then(|load| load.local.first()) {
            Some(&local) => local,
            None if now - self.started < LOCALITY_PATIENCE
                && self.holders[first as usize].iter().any(has_free_slot) =>
            {
                return Claim::AskAgain;
            }
            None => first,
        };
        self.waiting.remove(&task);
        for holder in &self.holders[task as usize] {
            self.nodes.entry(*holder).or_default().local.remove(&task);
        }
        let attempt = Attempt { task, number: self.attempts[task as usize], node };
        self.attempts[task as usize] += 1;
        self.nodes.entry(node).or_default().running += 1;
        let lease = self.leases.leases.open_session(TASK_TERM, None);
        self.running.insert(lease, attempt);
        Claim::Run(lease, attempt)
    }

    pub fn renew(&mut self, lease: Token, now: Instant) -> Result<()> {
        self.leases.terms.renew(&self.leases.leases, lease, now)
    }

    /// Ends an attempt. It is refused if its lease has ended, so each task has one winner.
    pub fn end(&mut self, lease: Token) -> Result<Attempt> {
        self.leases.leases.check(lease)?;
        self.leases.leases.end(lease);
        let attempt = self.running.remove(&lease).expect("a held lease has an attempt");
        self.nodes.entry(attempt.node).or_default().running -= 1;
        Ok(attempt)
    }

    /// Lets a failed task be claimed again, unless that cannot help or it has been tried enough.
    pub fn retry(&mut self, attempt: Attempt, error: Error) -> Result<()> {
        let may_pass = matches!(error.kind, ErrorKind::Unreachable | ErrorKind::Corrupt | ErrorKind::Other);
        if !may_pass || attempt.number + 1 >= self.attempts_max {
            return Err(error);
        }
        tracing::info!(task = attempt.task, %error, "an attempt failed, so the task will run again");
        self.wait(attempt.task);
        Ok(())
    }

    /// Fails the attempts whose nodes have gone quiet.
    pub fn expire(&mut self, now: Instant) -> Result<()> {
        for lease in self.leases.terms.expired(&self.leases.leases, now) {
            let attempt = self.end(lease)?;
            self.retry(attempt, ErrorKind::Unreachable.because(format!("node {} stopped answering", attempt.node)))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: NodeId = NodeId(1);
    const B: NodeId = NodeId(2);

    fn tasks(holders: &[NodeId], now: Instant) -> Tasks {
        Tasks::new(TaskLeases::default(), holders.iter().map(|&node| vec![node]).collect(), &[(A, 1), (B, 1)], 2, now)
    }

    fn run(claim: Claim) -> (Token, Attempt) {
        let Claim::Run(lease, attempt) = claim else { panic!("{claim:?}") };
        (lease, attempt)
    }

    #[test]
    fn a_task_goes_beside_its_data_unless_that_node_is_busy_or_slow() {
        let now = Instant::now();
        let mut stage = tasks(&[A, B, A], now);
        assert_eq!(run(stage.claim(B, now)).1.task, 1);
        assert_eq!(stage.claim(B, now), Claim::AskAgain);
        assert_eq!(run(stage.claim(A, now)).1.task, 0);
        assert_eq!(run(stage.claim(B, now)).1.task, 2);
        assert_eq!(stage.claim(A, now), Claim::NoneLeft);
        assert_eq!(run(tasks(&[A], now).claim(B, now + LOCALITY_PATIENCE)).1.task, 0);
    }

    #[test]
    fn an_expired_attempt_is_fenced_and_its_task_runs_again() {
        let now = Instant::now();
        let mut stage = tasks(&[A], now);
        let (first, _) = run(stage.claim(A, now));
        (0..=TASK_TERM.as_secs() + 1).for_each(|second| stage.expire(now + Duration::from_secs(second)).unwrap());
        let (second, attempt) = run(stage.claim(B, now + TASK_TERM));
        assert_eq!(stage.end(first).unwrap_err().kind, ErrorKind::Fenced);
        assert_eq!((stage.end(second).unwrap(), attempt.number), (attempt, 1));
        assert!(stage.retry(attempt, ErrorKind::Other.because("again")).is_err());
    }

    #[test]
    fn bad_input_is_not_retried() {
        let now = Instant::now();
        let mut stage = tasks(&[A], now);
        let (_, attempt) = run(stage.claim(A, now));
        assert!(stage.retry(attempt, ErrorKind::Invalid.because("bad")).is_err());
    }
}
