//! One job's coordinator: runs the plan's stages in order, then commits the outcome under its lease.

use crate::stage_plan::{self, Share};
use crate::tasks::{Claim, TaskLeases, Tasks};
use shardmill_base::limits::RESERVED_VALUES;
use shardmill_base::{Context, ErrorKind, NodeId, Result, Token};
use shardmill_client::shuffle::{Application, Shuffle, ShuffleOptions};
use shardmill_rpc::wire;
use shardmill_session::Control;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use tokio::sync::{Notify, SetOnce};

const TICK: Duration = Duration::from_millis(250);
const ASK_AGAIN_MS: u32 = 20;
/// How long a watcher waits for the job to end before it gets progress instead.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

struct RunningStage {
    index: usize,
    /// What all its tasks share.
    common: wire::Task,
    shares: Vec<Share>,
    tasks: Tasks,
    /// Each task's winning attempt, and its result.
    results: Vec<Option<(u32, wire::TaskResult)>>,
    /// Set by the last result, or by the first failure that no retry can mend.
    outcome: Option<Result<()>>,
}

#[derive(Default)]
struct FinishedStage {
    shuffle: Option<(Shuffle, Vec<wire::Tally>)>,
    results: Vec<wire::TaskResult>,
}

#[derive(Default)]
struct Live {
    stage: Option<RunningStage>,
    progress: Vec<wire::StageProgress>,
}

pub struct Coordinator {
    job: Token,
    control: Control,
    address: String,
    live: Mutex<Live>,
    /// A stage has ended, or has a task to offer again.
    changed: Notify,
    /// The output's parts, once the job's record holds its outcome.
    committed: SetOnce<Result<Vec<wire::Part>>>,
}

impl Coordinator {
    pub fn new(job: Token, control: Control, address: String) -> Arc<Self> {
        Arc::new(Self {
            job,
            control,
            address,
            live: Mutex::default(),
            changed: Notify::new(),
            committed: SetOnce::new(),
        })
    }

    #[tracing::instrument(name = "coordinator", skip_all, fields(job = %self.job))]
    pub async fn run(self: Arc<Self>) {
        let _ = self.committed.set(self.coordinate().await);
    }

    async fn coordinate(&self) -> Result<Vec<wire::Part>> {
        let job = self.job.0;
        let lock = self.control.try_lock(&format!("{RESERVED_VALUES}/coordinators/{}", self.job)).await?;
        let Some(plan) = self.control.call(wire::GetJob { job }).await?.plan else {
            return Err(ErrorKind::Conflict.because(format!("job {} has ended already", self.job)));
        };
        let nodes = self.control.live_nodes().await?;
        let (output, failure) = match self.run_stages(&plan, &nodes).await {
            Ok(output) => (output, None),
            Err(error) => (Vec::new(), Some(Box::new(error.into()))),
        };
        self.live.lock().unwrap().stage = None;
        self.tell(&nodes, wire::EndJob { job }).await;
        lock.control().call(wire::FinishJob { job, output: output.clone(), failure }).await?;
        Ok(output)
    }

    /// Nobody waits for the answers: an offer is repeated, and heartbeats end a job that a node did not hear of.
    async fn tell(&self, nodes: &[wire::Node], request: impl wire::IsRequest + Clone) {
        for node in nodes {
            drop(self.control.network().control(&node.address).send(shardmill_rpc::Call::from(request.clone())).await);
        }
    }

    async fn run_stages(&self, plan: &wire::Plan, nodes: &[wire::Node]) -> Result<Vec<wire::Part>> {
        let not_started = |stage: &wire::Stage| wire::StageProgress { name: stage.name.clone(), ..<_>::default() };
        self.live.lock().unwrap().progress = plan.stages.iter().map(not_started).collect();
        let (mut finished, mut output) = (Vec::new(), Vec::new());
        for stage in &plan.stages {
            let started = Instant::now();
            let done = self.run_stage(plan, stage, &finished, nodes).await?;
            tracing::debug!(stage = stage.name, tasks = done.results.len(), took = ?started.elapsed(), "stage finished");
            if stage.writes_output {
                output.extend(done.results.iter().map(|result| (*result.output).clone()));
            }
            finished.push(done);
        }
        Ok(output)
    }

    async fn run_stage(
        &self,
        plan: &wire::Plan,
        stage: &wire::Stage,
        finished: &[FinishedStage],
        nodes: &[wire::Node],
    ) -> Result<FinishedStage> {
        let index = finished.len();
        let unknown = |from| ErrorKind::Invalid.because(format!("stage {} cannot read from stage {from}", stage.name));
        let mut common = wire::Task { stage: index as u32, ..<_>::default() };
        for &from in &stage.broadcasts_from {
            let results = &finished.get(from as usize).ok_or_else(|| unknown(from))?.results;
            common
                .broadcasts
                .extend(results.iter().map(|result| wire::Broadcast { stage: from, data: result.broadcast.clone() }));
        }
        let shares = match stage.shuffle_from {
            None => stage_plan::of_splits(&stage.splits),
            Some(from) => {
                let (input, tallies) =
                    finished.get(from as usize).and_then(|it| it.shuffle.as_ref()).ok_or_else(|| unknown(from))?;
                common.input = Some(Box::new(input.layout().clone()));
                stage_plan::of_partitions(input.layout(), tallies, stage.task_bytes)
            }
        };
        let mut written = None;
        if stage.partitions > 0 {
            let application = Application::under(&self.control, self.job, &plan.name, None).await?;
            let shuffle =
                written.insert(application.shuffle(index as u64, ShuffleOptions::new(stage.partitions)).await?);
            common.output = Some(Box::new(shuffle.layout().clone()));
        }
        self.start_stage(index, common, shares, nodes, plan.attempts.into());

        let (attempts, results): (Vec<_>, Vec<_>) = self.finish_stage(nodes).await?.into_iter().unzip();
        let Some(mut shuffle) = written else { return Ok(FinishedStage { shuffle: None, results }) };
        let winners: Vec<_> = (0..).zip(attempts).map(|(map, attempt)| wire::MapAttempt { map, attempt }).collect();
        let tallies = shuffle.finalize(&winners).await.context(|| format!("stage {}", stage.name))?;
        Ok(FinishedStage { shuffle: Some((shuffle, tallies)), results })
    }

    fn start_stage(&self, index: usize, common: wire::Task, shares: Vec<Share>, nodes: &[wire::Node], attempts: u32) {
        let live = &mut *self.live.lock().unwrap();
        let progress = &mut live.progress[index];
        (progress.tasks, progress.bytes) = (shares.len() as u32, shares.iter().map(|share| share.bytes).sum());
        let leases = live.stage.take().map_or_else(TaskLeases::default, |earlier| earlier.tasks.leases);
        let slots: Vec<_> = nodes.iter().map(|node| (NodeId(node.id), node.slots)).collect();
        let tasks = Tasks::new(
            leases,
            shares.iter().map(|share| share.holders.clone()).collect(),
            &slots,
            attempts,
            Instant::now(),
        );
        let (results, outcome) = (vec![None; shares.len()], shares.is_empty().then_some(Ok(())));
        live.stage = Some(RunningStage { index, common, shares, tasks, results, outcome });
    }

    /// Offers the running stage's tasks until each has a result.
    async fn finish_stage(&self, nodes: &[wire::Node]) -> Result<Vec<(u32, wire::TaskResult)>> {
        loop {
            let has_waiting = {
                let mut live = self.live.lock().unwrap();
                let stage = live.stage.as_mut().expect("a stage is running");
                if let Some(outcome) = stage.outcome.clone() {
                    return outcome.map(|()| stage.results.drain(..).flatten().collect());
                }
                stage.tasks.expire(Instant::now())?;
                stage.tasks.has_waiting()
            };
            if has_waiting {
                self.tell(nodes, wire::OfferTasks { job: self.job.0, coordinator: self.address.clone() }).await;
            }
            let _ = tokio::time::timeout(TICK, self.changed.notified()).await;
        }
    }

    pub fn claim(&self, node: NodeId) -> wire::Claim {
        let mut live = self.live.lock().unwrap();
        let Some(stage) = live.stage.as_mut().filter(|stage| stage.outcome.is_none()) else { return <_>::default() };
        match stage.tasks.claim(node, Instant::now()) {
            Claim::NoneLeft => wire::Claim::default(),
            Claim::AskAgain => wire::Claim { task: None, retry_ms: ASK_AGAIN_MS },
            Claim::Run(lease, attempt) => {
                let wire::Task { stage: index, input, output, broadcasts, .. } = stage.common.clone();
                let (id, own) = (
                    wire::MapAttempt { map: attempt.task, attempt: attempt.number },
                    &stage.shares[attempt.task as usize],
                );
                let task =
                    wire::Task { lease: lease.0, stage: index, id, input, output, broadcasts, ..own.task.clone() };
                wire::Claim { task: Some(Box::new(task)), retry_ms: 0 }
            }
        }
    }

    pub fn renew(&self, lease: Token) -> Result<()> {
        self.live.lock().unwrap().stage.as_mut().ok_or_else(no_stage)?.tasks.renew(lease, Instant::now())
    }

    pub fn finish_task(&self, finish: wire::FinishTask) -> Result<()> {
        let live = &mut *self.live.lock().unwrap();
        let stage = live.stage.as_mut().filter(|stage| stage.outcome.is_none()).ok_or_else(no_stage)?;
        let (attempt, progress) = (stage.tasks.end(Token(finish.lease))?, &mut live.progress[stage.index]);
        if let Some(result) = finish.result {
            stage.results[attempt.task as usize] = Some((attempt.number, *result));
            progress.tasks_done += 1;
            progress.tasks_local += u32::from(stage.tasks.is_local(&attempt));
            progress.bytes_done += stage.shares[attempt.task as usize].bytes;
            if progress.tasks_done < progress.tasks {
                return Ok(());
            }
            stage.outcome = Some(Ok(()));
        } else {
            stage.outcome = stage.tasks.retry(attempt, (*finish.failure.unwrap_or_default()).into()).err().map(Err);
        }
        self.changed.notify_one();
        Ok(())
    }

    pub async fn watch(&self) -> Result<wire::JobProgress> {
        let committed =
            tokio::time::timeout(PROGRESS_INTERVAL, self.committed.wait()).await.ok().cloned().transpose()?;
        let stages = self.live.lock().unwrap().progress.clone();
        Ok(wire::JobProgress { stages, finished: committed.is_some(), output: committed.unwrap_or_default() })
    }
}

fn no_stage() -> shardmill_base::Error {
    ErrorKind::Fenced.because("the task's stage has ended")
}
