//! Job records. A job is named by a lease, which owns its shuffles and unpublished blocks.

use crate::state::Kept;
use serde::{Deserialize, Serialize};
use shardmill_base::{BlockId, ErrorKind, Result, Token};
use shardmill_rpc::wire::{self, Request};
use std::collections::{BTreeMap, VecDeque};

const FINISHED_JOBS_KEPT: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
enum Phase {
    Running { submission: Kept, fences: Vec<Token> },
    Succeeded,
    Failed { kind: u8, message: String },
}

#[derive(Clone, Serialize, Deserialize)]
struct Job {
    phase: Phase,
    /// Its inputs, in order, kept until its lease ends.
    pins: Vec<BlockId>,
    /// The key that submitted it, if one did.
    submitter: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Jobs {
    jobs: BTreeMap<Token, Job>,
    /// Those whose leases have ended, oldest first.
    past: VecDeque<Token>,
}

impl Jobs {
    pub fn start(
        &mut self,
        job: Token,
        submission: wire::SubmitJob,
        mut pins: Vec<BlockId>,
        fences: Vec<Token>,
        submitter: Option<String>,
    ) -> Result<()> {
        if self.jobs.contains_key(&job) {
            return Err(ErrorKind::Conflict.because(format!("job {job} exists already")));
        }
        pins.sort_unstable();
        let phase = Phase::Running { submission: Kept::new(submission), fences };
        self.jobs.insert(job, Job { phase, pins, submitter });
        Ok(())
    }

    pub fn submitter(&self, job: Token) -> Option<&str> {
        self.jobs.get(&job)?.submitter.as_deref()
    }

    pub fn has_input(&self, job: Token, block: BlockId) -> bool {
        self.jobs.get(&job).is_some_and(|job| job.pins.binary_search(&block).is_ok())
    }

    pub fn record(&self, job: Token) -> Result<wire::JobRecord> {
        let found = self.jobs.get(&job).ok_or_else(|| ErrorKind::NotFound.because(format!("there is no job {job}")))?;
        let (plan, failure) = match &found.phase {
            Phase::Running { submission, .. } => match submission.request() {
                Request::SubmitJob(submit) => (Some(submit.plan), None),
                _ => unreachable!("a submission was kept"),
            },
            Phase::Succeeded => (None, None),
            Phase::Failed { kind, message } => (None, Some(ErrorKind::from_code(*kind).because(message))),
        };
        Ok(wire::JobRecord { finished: plan.is_none(), plan, failure: failure.map(|error| Box::new(error.into())) })
    }

    /// The job's plan, and the fences that it was submitted under.
    pub fn running(&self, job: Token) -> Result<(Box<wire::Plan>, Vec<Token>)> {
        match (self.record(job)?.plan, &self.jobs[&job].phase) {
            (Some(plan), Phase::Running { fences, .. }) => Ok((plan, fences.clone())),
            _ => Err(ErrorKind::Fenced.because(format!("job {job} has ended"))),
        }
    }

    pub fn running_count(&self) -> u64 {
        self.jobs.values().filter(|job| matches!(job.phase, Phase::Running { .. })).count() as u64
    }

    /// The first outcome stands.
    pub fn finish(&mut self, job: Token, outcome: Result<()>) {
        if let Some(Job { phase: phase @ Phase::Running { .. }, .. }) = self.jobs.get_mut(&job) {
            *phase = match outcome {
                Ok(()) => Phase::Succeeded,
                Err(error) => Phase::Failed { kind: error.kind as u8, message: error.message },
            };
        }
    }

    /// Cancels the job of that lease, if there is one and it still runs. Returns its pins.
    pub fn lease_ended(&mut self, lease: Token) -> Vec<BlockId> {
        let Some(job) = self.jobs.get_mut(&lease) else { return Vec::new() };
        let pins = std::mem::take(&mut job.pins);
        self.finish(
            lease,
            Err(ErrorKind::Cancelled.because("the job was cancelled, because its submitter's session ended")),
        );
        self.past.push_back(lease);
        if self.past.len() > FINISHED_JOBS_KEPT {
            self.past.pop_front().and_then(|oldest| self.jobs.remove(&oldest));
        }
        pins
    }
}
