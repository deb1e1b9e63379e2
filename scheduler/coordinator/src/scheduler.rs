//! A node's part in every job: the coordinators that it runs, and the jobs that use its slots.

use crate::coordinator::Coordinator;
use crate::slots::{Guest, Launcher, Slots};
use shardmill_base::{ErrorKind, NodeId, Result, Token};
use shardmill_rpc::wire::{self, Reply, Request};
use shardmill_session::Control;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio_util::task::AbortOnDropHandle;

type Running<T> = Mutex<HashMap<Token, (Arc<T>, AbortOnDropHandle<()>)>>;

pub struct Scheduler {
    slots: Arc<Slots>,
    /// Each stays until its job's lease ends, so that the submitter can fetch the outcome.
    coordinators: Running<Coordinator>,
    guests: Running<Guest>,
}

fn find_or_start<T, F>(
    running: &Running<T>,
    job: u64,
    new: impl FnOnce(Token) -> Arc<T>,
    run: fn(Arc<T>) -> F,
) -> Arc<T>
where
    F: Future<Output = ()> + Send + 'static,
{
    let start = || {
        let started = new(Token(job));
        (started.clone(), AbortOnDropHandle::new(tokio::spawn(run(started))))
    };
    running.lock().unwrap().entry(Token(job)).or_insert_with(start).0.clone()
}

impl Scheduler {
    pub fn new(control: Control, node: wire::Node, launcher: Launcher) -> Self {
        Self { slots: Slots::new(control, node, launcher), coordinators: Mutex::default(), guests: Mutex::default() }
    }

    pub fn serves(request: &Request) -> bool {
        use Request::*;
        matches!(request, WatchJob(_) | OfferTasks(_) | ClaimTask(_) | RenewTask(_) | FinishTask(_))
    }

    pub async fn handle(&self, request: Request) -> Result<Reply> {
        match request {
            Request::WatchJob(watch) => {
                let new = |job| Coordinator::new(job, self.slots.control.clone(), self.slots.node.address.clone());
                find_or_start(&self.coordinators, watch.job, new, Coordinator::run).watch().await.map(Into::into)
            }
            Request::OfferTasks(offer) => {
                let new = |job| self.slots.admit(job, offer.coordinator.clone());
                find_or_start(&self.guests, offer.job, new, Guest::run).offered.notify_waiters();
                Ok(().into())
            }
            Request::ClaimTask(claim) => Ok(self.coordinator(claim.job)?.claim(NodeId(claim.node)).into()),
            Request::RenewTask(renew) => self.coordinator(renew.job)?.renew(Token(renew.lease)).map(Into::into),
            Request::FinishTask(finish) => self.coordinator(finish.job)?.finish_task(*finish).map(Into::into),
            other => Err(wire::unsupported(&other)),
        }
    }

    fn coordinator(&self, job: u64) -> Result<Arc<Coordinator>> {
        let found = self.coordinators.lock().unwrap().get(&Token(job)).map(|(coordinator, _)| coordinator.clone());
        found.ok_or_else(|| ErrorKind::Fenced.because(format!("this node does not coordinate job {}", Token(job))))
    }

    /// The jobs that hold anything here.
    pub fn jobs(&self) -> Vec<Token> {
        let mut jobs: Vec<_> = self.coordinators.lock().unwrap().keys().copied().collect();
        jobs.extend(self.guests.lock().unwrap().keys());
        jobs
    }

    /// Frees the job's slots and stops its task host.
    pub fn stop_tasks(&self, job: Token) {
        self.guests.lock().unwrap().remove(&job);
    }

    /// For a job whose lease has ended.
    pub fn forget(&self, job: Token) {
        self.stop_tasks(job);
        self.coordinators.lock().unwrap().remove(&job);
    }
}
