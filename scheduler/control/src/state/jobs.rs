//! Job records. A job is named by a lease, which owns its shuffles and unpublished blocks.

use super::{Effects, Kept, State};
use serde::{Deserialize, Serialize};
use shardmill_base::{BlockId, ErrorKind, NodeId, Result, Token};
use shardmill_rpc::wire::{self, JobState, Reply, Request};
use std::collections::{BTreeMap, VecDeque};

const FINISHED_JOBS_KEPT: usize = 1000;
/// A submitter starts its job's first coordinator itself, unless it dies first.
const FIRST_COORDINATOR_PATIENCE_MS: u64 = 2000;

#[derive(Clone, Serialize, Deserialize)]
enum Phase {
    Running {
        submission: Kept,
        fences: Vec<Token>,
    },
    /// `output` is a `FinishJob`, kept for the submitter to download.
    Succeeded {
        bytes: u64,
        output: Option<Kept>,
    },
    Failed {
        kind: u8,
        message: String,
    },
}

#[derive(Clone, Serialize, Deserialize)]
struct Coordinator {
    node: NodeId,
    address: String,
    lease: Token,
    /// Counts it and those before it.
    number: u32,
}

#[derive(Clone, Serialize, Deserialize)]
struct Job {
    name: String,
    phase: Phase,
    /// Its inputs, in order, kept until its lease ends.
    pins: Vec<BlockId>,
    /// The key that submitted it, if one did.
    submitter: Option<String>,
    priority: u8,
    submitted_unix_ms: u64,
    ended_unix_ms: u64,
    coordinator: Option<Coordinator>,
    /// A `RecordJob`.
    report: Kept,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Jobs {
    jobs: BTreeMap<Token, Job>,
    /// Those whose leases have ended, oldest first.
    past: VecDeque<Token>,
}

pub fn is_change(request: &Request) -> bool {
    use Request::*;
    matches!(request, SubmitJob(_) | TakeJob(_) | RecordJob(_) | FinishJob(_) | CancelJob(_))
}

impl Job {
    fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running { .. })
    }

    fn record(&self) -> wire::JobRecord {
        let Request::RecordJob(report) = self.report.request() else { unreachable!("a report was kept") };
        let mut record = wire::JobRecord {
            name: self.name.clone(),
            submitter: self.submitter.clone(),
            priority: self.priority,
            submitted_unix_ms: self.submitted_unix_ms,
            ended_unix_ms: self.ended_unix_ms,
            report,
            ..<_>::default()
        };
        if let Some(Coordinator { address, lease, number, .. }) = self.coordinator.clone() {
            (record.coordinator, record.coordinator_lease, record.coordinators) = (Some(address), lease.0, number);
        }
        match &self.phase {
            Phase::Running { .. } => {}
            Phase::Succeeded { bytes, output } => {
                (record.state, record.output_bytes) = (JobState::Succeeded, *bytes);
                if let Some(Request::FinishJob(finish)) = output.as_ref().map(Kept::request) {
                    record.output = finish.output;
                }
            }
            Phase::Failed { kind, message } => {
                let kind = ErrorKind::from_code(*kind);
                record.state = if kind == ErrorKind::Cancelled { JobState::Cancelled } else { JobState::Failed };
                record.failure = Some(Box::new(kind.because(message).into()));
            }
        }
        record
    }

    /// The first outcome stands.
    fn end(&mut self, outcome: Result<Phase>, now: u64) {
        if self.is_running() {
            self.phase =
                outcome.unwrap_or_else(|error| Phase::Failed { kind: error.kind as u8, message: error.message });
            self.ended_unix_ms = now;
        }
    }
}

impl Jobs {
    pub fn submitter(&self, job: Token) -> Option<&str> {
        self.jobs.get(&job)?.submitter.as_deref()
    }

    pub fn has_input(&self, job: Token, block: BlockId) -> bool {
        self.jobs.get(&job).is_some_and(|job| job.pins.binary_search(&block).is_ok())
    }

    pub fn record(&self, job: Token) -> Result<wire::JobRecord> {
        let missing = || ErrorKind::NotFound.because(format!("there is no job {job}; see `shardmill job list`"));
        self.jobs.get(&job).map(Job::record).ok_or_else(missing)
    }

    /// Those whose submitters `is_shown` accepts.
    pub fn list(&self, is_shown: impl Fn(Option<&str>) -> bool) -> wire::JobList {
        let mut jobs: Vec<_> =
            self.jobs.values().filter(|job| is_shown(job.submitter.as_deref())).map(Job::record).collect();
        jobs.iter_mut().for_each(|job| (job.report.log, job.report.profile, job.output) = <_>::default());
        wire::JobList { jobs }
    }

    /// With its plan, and the fences that it was submitted under.
    fn running(&mut self, id: Token) -> Result<(&mut Job, Box<wire::Plan>, Vec<Token>)> {
        match self.jobs.get_mut(&id).map(|job| (job.phase.clone(), job)) {
            Some((Phase::Running { submission, fences }, job)) => {
                let Request::SubmitJob(submit) = submission.request() else { unreachable!("a submission was kept") };
                Ok((job, submit.plan, fences))
            }
            _ => Err(ErrorKind::Fenced.because(format!("job {id} has ended"))),
        }
    }

    pub fn running_count(&self) -> u64 {
        self.jobs.values().filter(|job| job.is_running()).count() as u64
    }
}

impl State {
    /// The running jobs that have no coordinator, or one whose node `answers` no longer.
    pub fn vacancies(&self, answers: impl Fn(NodeId) -> bool, now: u64) -> Vec<wire::Vacancy> {
        let is_vacant = |job: &Job| match &job.coordinator {
            Some(coordinator) => !self.leases.is_held(coordinator.lease) || !answers(coordinator.node),
            None => job.submitted_unix_ms.abs_diff(now) > FIRST_COORDINATOR_PATIENCE_MS,
        };
        let vacant = self.jobs.jobs.iter().filter(|(_, job)| job.is_running() && is_vacant(job));
        vacant
            .map(|(id, job)| wire::Vacancy { job: id.0, replaces: job.coordinator.as_ref().map_or(0, |it| it.lease.0) })
            .collect()
    }

    pub(super) fn change_jobs(
        &mut self,
        request: Request,
        fences: Vec<Token>,
        now: u64,
        effects: &mut Effects,
    ) -> Result<Reply> {
        match request {
            Request::SubmitJob(submit) => self.submit(*submit, fences, now).map(Into::into),
            Request::TakeJob(take) => self.take_job(*take, now, effects).map(Into::into),
            Request::RecordJob(report) => {
                let running = self.jobs.jobs.get_mut(&Token(report.job)).filter(|job| job.is_running());
                running.into_iter().for_each(|job| job.report = Kept::new((*report).clone()));
                Ok(().into())
            }
            Request::FinishJob(finish) => self.finish(*finish, now, effects).map(Into::into),
            Request::CancelJob(cancel) => {
                let id = Token(cancel.job);
                self.cancel(id, "", now, effects);
                self.jobs.record(id).map(Into::into)
            }
            other => Err(wire::unsupported(&other)),
        }
    }

    fn cancel(&mut self, id: Token, cause: &str, now: u64, effects: &mut Effects) {
        if let Some(job) = self.jobs.jobs.get_mut(&id).filter(|job| job.is_running()) {
            job.end(Err(ErrorKind::Cancelled.because(format!("job {id} was cancelled{cause}"))), now);
            self.end_lease(id, now, effects);
        }
    }

    /// A detached job has no session that would expire.
    pub(super) fn cancel_jobs_of_revoked_keys(&mut self, now: u64, effects: &mut Effects) {
        let is_revoked = |job: &Job| job.submitter.as_ref().is_some_and(|key| self.keys.get(key).is_err());
        let ids: Vec<_> = self.jobs.jobs.iter().filter(|(_, job)| is_revoked(job)).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.cancel(id, ", because its key was revoked", now, effects));
    }

    fn submit(&mut self, mut submit: wire::SubmitJob, fences: Vec<Token>, now: u64) -> Result<()> {
        let (id, plan) = (Token(submit.lease), &submit.plan);
        self.leases.check(id)?;
        plan.destination.iter().try_for_each(|destination| self.check_destination(destination, 0).map(drop))?;
        // The job's own blocks last as long as it does.
        let mut pins: Vec<_> = submit.inputs.drain(..).map(BlockId::from).filter(|block| block.owner != id).collect();
        if self.jobs.jobs.contains_key(&id) {
            return Err(ErrorKind::Conflict.because(format!("job {id} exists already")));
        } else if pins.iter().any(|&block| !self.tree.references.contains(block)) {
            return Err(
                ErrorKind::NotFound.because("an input was removed or replaced while the job was being submitted")
            );
        } else if plan.launch.program.iter().flat_map(|it| &it.file.blocks).any(|block| block.name.owner != id.0) {
            return Err(ErrorKind::Invalid.because("a job's program must be written under the job's own lease"));
        }
        self.shuffles.register_application(id, plan.name.clone(), None)?;
        if submit.is_detached {
            self.leases.detach(id)?;
        }
        pins.sort_unstable();
        pins.iter().for_each(|&block| self.tree.references.pin(block));
        let job = Job {
            name: plan.name.clone(),
            pins,
            submitter: plan.launch.submitter.clone(),
            priority: plan.priority,
            submitted_unix_ms: now,
            ended_unix_ms: 0,
            coordinator: None,
            report: Kept::new(wire::RecordJob { job: id.0, stages: plan.first_progress(), ..<_>::default() }),
            phase: Phase::Running { submission: Kept::new(submit), fences },
        };
        self.jobs.jobs.insert(id, job);
        Ok(())
    }

    fn take_job(&mut self, take: wire::TakeJob, now: u64, effects: &mut Effects) -> Result<wire::JobRecord> {
        let (job, plan, _) = self.jobs.running(Token(take.job))?;
        let (last, number) = job.coordinator.as_ref().map_or((Token(0), 0), |it| (it.lease, it.number));
        // A node may have taken the job, and never have heard so.
        let is_repeated = job.coordinator.as_ref().is_some_and(|it| it.node == NodeId(take.node));
        if last.0 != take.replaces && !is_repeated {
            return Err(ErrorKind::Conflict.because(format!("job {} has another coordinator", Token(take.job))));
        }
        let lease = self.leases.grant(Token(take.session))?;
        job.coordinator =
            Some(Coordinator { node: NodeId(take.node), address: take.address, lease, number: number + 1 });
        let record = wire::JobRecord { plan: Some(plan), ..job.record() };
        self.end_lease(last, now, effects);
        Ok(record)
    }

    /// Publishing the output and marking success are this one change.
    fn finish(&mut self, mut finish: wire::FinishJob, now: u64, effects: &mut Effects) -> Result<wire::JobRecord> {
        let (id, report) = (Token(finish.report.job), Kept::new(*std::mem::take(&mut finish.report)));
        let (_, plan, fences) = self.jobs.running(id)?;
        let outcome = finish.failure.take().map_or(Ok(()), |failure| Err((*failure).into())).and_then(|()| {
            self.check_fences(&fences)?;
            plan.destination.iter().try_for_each(|destination| self.publish(id, destination, &finish.output, now))
        });
        let bytes = finish.output.iter().map(wire::Part::length).sum();
        let awaits_download = outcome.is_ok() && plan.destination.is_none() && bytes > 0;
        let job = self.jobs.jobs.get_mut(&id).expect("it is running");
        job.report = report;
        job.end(outcome.map(|()| Phase::Succeeded { bytes, output: Some(Kept::new(finish)) }), now);
        let (record, coordinator) = (job.record(), job.coordinator.as_ref().map(|it| it.lease));
        self.end_lease(if awaits_download { coordinator.unwrap_or_default() } else { id }, now, effects);
        Ok(record)
    }

    /// Cancels the job of that lease, if there is one and it still runs, and lets go of all that it holds.
    pub(super) fn job_lease_ended(&mut self, lease: Token, now: u64, effects: &mut Effects) {
        let Some(job) = self.jobs.jobs.get_mut(&lease) else { return };
        job.end(
            Err(ErrorKind::Cancelled.because(format!("job {lease} was cancelled, because its submitter has gone"))),
            now,
        );
        if let Phase::Succeeded { output, .. } = &mut job.phase {
            *output = None;
        }
        std::mem::take(&mut job.pins).into_iter().for_each(|block| self.tree.references.unpin(block));
        let coordinator = job.coordinator.as_ref().map(|it| it.lease);
        coordinator.into_iter().for_each(|lease| self.end_lease(lease, now, effects));
        self.jobs.past.push_back(lease);
        if self.jobs.past.len() > FINISHED_JOBS_KEPT {
            self.jobs.past.pop_front().and_then(|oldest| self.jobs.jobs.remove(&oldest));
        }
    }
}
