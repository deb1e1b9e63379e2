//! A node's task slots. Jobs take them in turn, and each job's tasks run in a task host that stays warm.

use crate::tasks::TASK_TERM;
use futures::future::{BoxFuture, Shared, join_all};
use shardmill_base::{ErrorKind, Result, Token};
use shardmill_rpc::{Call, Link, wire};
use shardmill_session::Control;
use std::{sync::Arc, time::Duration};
use tokio::sync::{Mutex, Notify, Semaphore};

const RENEWALS_PER_TERM: u32 = 5;
/// How long a lost task host may take to say how it ended.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// Where a job's program runs. It stops when its link is dropped.
#[derive(Clone)]
pub struct TaskHost {
    pub link: Link,
    /// How it ended, once it has.
    pub exit: Shared<BoxFuture<'static, String>>,
}

/// Starts a task host for a job's program.
pub type Launcher = Box<dyn Fn(Token, &str) -> Result<TaskHost> + Send + Sync>;

pub struct Slots {
    pub control: Control,
    pub node: wire::Node,
    launcher: Launcher,
    /// First come, first served: a job that has just run a task goes to the back.
    free: Semaphore,
}

/// One job's presence on this node.
pub struct Guest {
    slots: Arc<Slots>,
    job: Token,
    coordinator: String,
    host: Mutex<Option<TaskHost>>,
    pub offered: Notify,
}

impl Slots {
    pub fn new(control: Control, node: wire::Node, launcher: Launcher) -> Arc<Self> {
        Arc::new(Self { control, free: Semaphore::new(node.slots.into()), node, launcher })
    }

    pub fn admit(self: &Arc<Self>, job: Token, coordinator: String) -> Arc<Guest> {
        Arc::new(Guest { slots: self.clone(), job, coordinator, host: Mutex::default(), offered: Notify::new() })
    }
}

impl Guest {
    /// Claims and runs the job's tasks, in as many slots as it can get, until it is dropped.
    #[tracing::instrument(name = "slots", skip_all, fields(job = %self.job))]
    pub async fn run(self: Arc<Self>) {
        join_all((0..self.slots.node.slots).map(|_| self.work())).await;
    }

    fn coordinator(&self) -> Link {
        self.slots.control.network().control(&self.coordinator)
    }

    async fn work(&self) {
        loop {
            // Made before asking, so that an offer which crosses the answer is not missed.
            let offered = self.offered.notified();
            let slot = self.slots.free.acquire().await;
            match self.coordinator().call(wire::ClaimTask { job: self.job.0, node: self.slots.node.id }).await {
                Ok(wire::Claim { task: Some(task), .. }) => self.attempt(task).await,
                Ok(wire::Claim { retry_ms: retry_ms @ 1.., .. }) => {
                    drop(slot);
                    tokio::time::sleep(Duration::from_millis(retry_ms.into())).await;
                }
                _ => {
                    drop(slot);
                    offered.await;
                }
            }
        }
    }

    async fn attempt(&self, task: Box<wire::Task>) {
        let (job, lease) = (self.job.0, task.lease);
        let renew = async {
            loop {
                tokio::time::sleep(TASK_TERM / RENEWALS_PER_TERM).await;
                drop(self.coordinator().send(wire::RenewTask { job, lease }.into()).await);
            }
        };
        let (result, failure) = tokio::select! {
            outcome = self.run_in_host(task) => match outcome {
                Ok(result) => (Some(Box::new(result)), None),
                Err(error) => (None, Some(Box::new(error.into()))),
            },
            never = renew => never,
        };
        if let Err(error) = self.coordinator().call(wire::FinishTask { job, lease, result, failure }).await {
            tracing::debug!(%error, "the coordinator did not take a task's result");
        }
    }

    async fn run_in_host(&self, task: Box<wire::Task>) -> Result<wire::TaskResult> {
        let host = self.host().await?;
        self.call(&host, wire::RunTask { task }).await
    }

    /// Waits as long as the host lives. If it dies, the error says how.
    async fn call<R: wire::IsRequest>(&self, host: &TaskHost, request: R) -> Result<R::Reply> {
        match host.link.exchange(Call::from(request).deadline(Duration::ZERO)).await {
            Err(error) if host.link.is_closed() => {
                let how = tokio::time::timeout(EXIT_PATIENCE, host.exit.clone()).await.unwrap_or(error.message);
                Err(ErrorKind::Other.because(format!("the task host on {} ended: {how}", self.slots.node.address)))
            }
            outcome => Ok(outcome?.reply),
        }
    }

    /// The job's task host, started on first use and again if it has died.
    async fn host(&self) -> Result<TaskHost> {
        let mut current = self.host.lock().await;
        if let Some(host) = current.as_ref().filter(|host| !host.link.is_closed()) {
            return Ok(host.clone());
        }
        let Slots { control, node, launcher, .. } = &*self.slots;
        let plan = control.call(wire::GetJob { job: self.job.0 }).await?.plan;
        let plan = plan.ok_or_else(|| ErrorKind::Cancelled.because("the job has ended"))?;
        let host = launcher(self.job, &plan.program)?;
        let task_memory = node.task_memory_within(plan.memory);
        self.call(
            &host,
            wire::StartHost { job: self.job.0, arguments: plan.arguments, node: Box::new(node.clone()), task_memory },
        )
        .await?;
        Ok(current.insert(host).clone())
    }
}
