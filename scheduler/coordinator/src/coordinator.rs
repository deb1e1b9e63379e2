//! One job's coordinator: runs the plan's stages, does lost work again, and commits the outcome under its lease.

use crate::recovery::{self, Standing};
use crate::sites::Sites;
use crate::stage_plan;
use crate::stages::{Setback, Stages};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use shardmill_base::{Error, ErrorKind, NodeId, Result, Token};
use shardmill_client::shuffle::{Application, Shuffle, ShuffleOptions};
use shardmill_rpc::{Call, wire};
use shardmill_session::Control;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use tokio::sync::{Notify, SetOnce};
use tokio::time::{sleep, timeout};

pub const TICK: Duration = Duration::from_millis(250);
const SITES_INTERVAL: Duration = Duration::from_secs(1);
/// A finished stage is recorded at the next tick, and a longer log or profile after this long.
const RECORD_INTERVAL: Duration = Duration::from_secs(3);
/// How long a watcher waits for the job to end before it gets progress instead.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How long a finished stage's output may take to answer before it counts as lost.
const AUDIT_PATIENCE: Duration = Duration::from_secs(10);
const NO_NODE_PATIENCE: Duration = Duration::from_secs(30);
/// Of one coordinator, and of one stage's lost maps.
const LOSSES_MAX: u32 = 8;

pub struct Coordinator {
    pub reign: wire::Reign,
    pub plan: wire::Plan,
    /// Fenced by its lease.
    control: Control,
    address: String,
    record: wire::JobRecord,
    stages: Mutex<Stages>,
    /// There are tasks to offer.
    pub has_news: Notify,
    /// The job's last record, or why this coordinator has given way.
    outcome: SetOnce<Result<wire::JobRecord>>,
}

/// What finished stages have left.
struct Results {
    standings: Vec<Standing>,
    channels: BTreeMap<u32, (Shuffle, Vec<wire::Tally>)>,
    output: Vec<wire::Part>,
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error.kind {
            ErrorKind::DataLost | ErrorKind::Corrupt | ErrorKind::Unreachable => Self::Loss(None, error),
            _ => Self::Fatal(error),
        }
    }
}

async fn sites(control: &Control) -> Result<Arc<Sites>> {
    Ok(Arc::new(Sites::new(control.call(wire::GetStatus {}).await?.nodes)))
}

/// For a change that would leave the job with nobody to end it, if it were given up in doubt.
async fn insist<R: wire::IsRequest + Clone>(control: &Control, change: R) -> Result<R::Reply> {
    loop {
        match control.call(change.clone()).await {
            Err(error) if error.kind == ErrorKind::Unreachable => {}
            outcome => return outcome,
        }
    }
}

impl Coordinator {
    /// Fails if another node was quicker.
    pub async fn take(control: Control, node: wire::Node, vacancy: wire::Vacancy) -> Result<Arc<Self>> {
        let (wire::Vacancy { job, replaces }, session) = (vacancy, control.session().await?.0);
        let take = wire::TakeJob { job, replaces, node: node.id, address: node.address.clone(), session };
        let (record, sites) = futures::join!(insist(&control, take), sites(&control));
        let mut record = record?;
        let (plan, report) = (*record.plan.take().unwrap_or_default(), std::mem::take(&mut record.report));
        let age = Duration::from_millis(wire::unix_ms().saturating_sub(record.submitted_unix_ms));
        Ok(Arc::new(Self {
            reign: wire::Reign { job, coordinator: record.coordinator_lease },
            control: control.fenced_by(Token(record.coordinator_lease)),
            address: node.address,
            stages: Mutex::new(Stages::new(sites.unwrap_or_default(), &plan, *report, age)),
            plan,
            record,
            has_news: Notify::new(),
            outcome: SetOnce::new(),
        }))
    }

    fn job(&self) -> Token {
        Token(self.reign.job)
    }

    pub fn stages(&self) -> MutexGuard<'_, Stages> {
        self.stages.lock().unwrap()
    }

    #[tracing::instrument(name = "coordinator", skip_all, fields(job = %self.job()))]
    pub async fn run(&self) {
        let outcome = tokio::select! {
            outcome = self.run_stages() => outcome,
            error = self.keep_in_touch() => Err(error),
            never = self.offer_tasks() => never,
        };
        self.stages().end_all();
        let (output, failure) =
            outcome.map_or_else(|error| (Vec::new(), Some(Box::new(error.into()))), |it| (it, None));
        let finish = wire::FinishJob { report: self.stages().report(self.job(), true), output, failure };
        let record = insist(&self.control, finish).await;
        // If it was refused, the job is another coordinator's now.
        if record.is_ok() {
            let all = self.stages().tasks.sites().all().collect();
            self.tell(all, wire::EndJob { job: self.reign.job }).await;
        }
        let _ = self.outcome.set(record);
    }

    /// Nobody waits for the answers: an offer is repeated, and heartbeats end a job that a node did not hear of.
    async fn tell(&self, nodes: Vec<NodeId>, request: impl wire::IsRequest + Clone) {
        let sites = self.stages().tasks.sites().clone();
        for node in nodes.into_iter().filter_map(|node| sites.get(node)) {
            drop(self.control.network().control(&node.address).send(Call::from(request.clone())).await);
        }
    }

    async fn offer_tasks<Never>(&self) -> Never {
        let offer = wire::OfferTasks { reign: self.reign, address: self.address.clone(), priority: self.plan.priority };
        loop {
            let _ = timeout(TICK, self.has_news.notified()).await;
            let nodes = {
                let mut stages = self.stages();
                stages.tick(Instant::now());
                if self.plan.speculates {
                    stages.tasks.speculate(Instant::now());
                }
                stages.tasks.offers(&mut fastrand::Rng::new())
            };
            self.tell(nodes, offer.clone()).await;
        }
    }

    /// Records the job's progress, and follows the nodes. Returns why the job cannot go on here.
    async fn keep_in_touch(&self) -> Error {
        let marks = || {
            let stages = self.stages();
            let details = (stages.log_length(), stages.profiler.ended);
            (Vec::from_iter(stages.progress.iter().map(|it| (it.is_done, it.runs))), details)
        };
        let (mut recorded, [mut recorded_at, mut looked_at, mut had_nodes_at]) = (marks(), [Instant::now(); 3]);
        // It has no successor, and no other node.
        if self.plan.is_embedded {
            return std::future::pending().await;
        }
        loop {
            sleep(TICK).await;
            let present = marks();
            if present.0 != recorded.0 || (present.1 != recorded.1 && recorded_at.elapsed() > RECORD_INTERVAL) {
                let report = *self.stages().report(self.job(), true);
                match self.control.call(report).await {
                    Ok(_) => (recorded, recorded_at) = (present, Instant::now()),
                    Err(error) if error.kind == ErrorKind::Fenced => return error,
                    Err(_) => {}
                }
            }
            if looked_at.elapsed() > SITES_INTERVAL
                && let Ok(sites) = sites(&self.control).await
            {
                looked_at = Instant::now();
                if !sites.usable.is_empty() {
                    had_nodes_at = looked_at;
                } else if had_nodes_at.elapsed() > NO_NODE_PATIENCE {
                    return ErrorKind::Unreachable.because("no node is left to run the job's tasks");
                }
                self.stages().tasks.set_sites(sites);
            }
        }
    }

    async fn run_stages(&self) -> Result<Vec<wire::Part>> {
        recovery::check(&self.plan)?;
        let mut results = self.inherit().await;
        for losses in 1.. {
            let (channel, cause) = match self.advance(&mut results).await {
                Ok(()) => break,
                Err(Setback::Loss(channel, cause)) if !self.plan.is_embedded && losses < LOSSES_MAX => (channel, cause),
                Err(Setback::Loss(_, error) | Setback::Fatal(error)) => return Err(error),
            };
            self.stages().end_all();
            self.stages().note(format_args!("some work is lost: {cause}"));
            channel.map(|channel| results.channels.remove(&channel));
            self.audit(&mut results).await;
        }
        Ok(results.output)
    }

    /// The stages that an earlier coordinator finished, where their output is still there.
    async fn inherit(&self) -> Results {
        let standings = vec![Standing::ToRun; self.plan.stages.len()];
        let mut results = Results { standings, channels: BTreeMap::new(), output: Vec::new() };
        if self.record.coordinators == 1 {
            return results;
        }
        self.stages().note(format_args!("{} has taken the job over", self.address));
        let recorded = self.stages().progress.clone();
        for ((stage, recorded), standing) in self.plan.stages.iter().zip(recorded).zip(&mut results.standings) {
            if recorded.is_done && !stage.writes_output {
                *standing = Standing::Done;
                for (&channel, generation) in stage.writes.iter().zip(recorded.generations) {
                    let found = Shuffle::find(&self.control, self.job(), channel.into()).await.ok();
                    let same = found.filter(|shuffle| shuffle.layout().name.generation == generation);
                    results.channels.extend(same.map(|shuffle| (channel, (shuffle, Vec::new()))));
                }
            }
        }
        self.audit(&mut results).await;
        results
    }

    /// Finds out which channels can still be read, and so which stages must run again.
    async fn audit(&self, Results { standings, channels, .. }: &mut Results) {
        let sites = sites(&self.control).await.unwrap_or_else(|_| self.stages().tasks.sites().clone());
        self.stages().tasks.set_sites(sites.clone());
        let measure = async |(channel, (shuffle, _)): (u32, (Shuffle, Vec<wire::Tally>))| {
            let shuffle = Some(shuffle).filter(|it| !sites.lack_part_of(it.layout()))?;
            let sizes = timeout(AUDIT_PATIENCE, shuffle.sizes()).await.ok()?.ok()?;
            Some((channel, (shuffle, sizes)))
        };
        *channels = join_all(std::mem::take(channels).into_iter().map(measure)).await.into_iter().flatten().collect();
        for (stage, standing) in self.plan.stages.iter().zip(&mut *standings) {
            if *standing == Standing::Done && !stage.writes.iter().all(|channel| channels.contains_key(channel)) {
                *standing = Standing::Lost;
            }
        }
        recovery::revise(&self.plan.stages, standings);
        for (progress, standing) in self.stages().progress.iter_mut().zip(&*standings) {
            progress.is_done = *standing != Standing::ToRun;
        }
    }

    /// Runs each stage that has yet to finish, as soon as it can start.
    async fn advance(&self, results: &mut Results) -> Result<(), Setback> {
        let (stages, mut started, mut running) = (&self.plan.stages, BTreeSet::new(), FuturesUnordered::new());
        loop {
            for index in (0..stages.len()).filter(|&it| recovery::is_ready(stages, &results.standings, it)) {
                if started.insert(index) {
                    let channel = |channel| &results.channels[&channel];
                    let reads = stages[index].reads.iter().map(|&it| channel(it)).map(|it| (it.0.layout(), &it.1[..]));
                    let shares = stage_plan::shares(&stages[index], &reads.collect::<Vec<_>>());
                    let inputs = stages[index].inputs().map(|it| channel(it).0.layout().clone()).collect();
                    running.push(async move { (index, self.run_stage(index as u32, inputs, shares).await) });
                }
            }
            let Some((index, written)) = running.next().await else { return Ok(()) };
            let (written, mut live) = (written?, self.stages());
            for (&channel, (_, partitions)) in stages[index].writes.iter().zip(&written) {
                live.profiler.channel_written(index as u32, channel, partitions);
            }
            let (output, progress) = (live.end(index as u32), &mut live.progress[index]);
            progress.usage.spilled_bytes += written.iter().map(|(shuffle, _)| shuffle.spilled_bytes()).sum::<u64>();
            progress.generations = written.iter().map(|(shuffle, _)| shuffle.layout().name.generation).collect();
            (progress.is_done, results.standings[index]) = (true, Standing::Done);
            tracing::debug!(
                stage = progress.name,
                tasks = progress.tasks,
                micros = progress.elapsed_micros,
                "finished"
            );
            results.channels.extend(stages[index].writes.iter().copied().zip(written));
            if stages[index].writes_output {
                results.output = output;
            }
        }
    }

    /// Returns the channels that it has written, and what their partitions hold.
    async fn run_stage(
        &self,
        index: u32,
        mut shuffles: Vec<wire::Shuffle>,
        shares: Vec<stage_plan::Share>,
    ) -> Result<Vec<(Shuffle, Vec<wire::Tally>)>, Setback> {
        let (application, started) = (Application::of_job(&self.control, self.job()), Instant::now());
        let register = |&channel: &u32| {
            let (partitions, replicas) = (self.plan.channels[channel as usize], self.plan.shuffle_replicas.max(1));
            application.shuffle(channel.into(), ShuffleOptions { replicas, ..ShuffleOptions::new(partitions) })
        };
        let written = try_join_all(self.plan.stages[index as usize].writes.iter().map(register)).await?;
        shuffles.extend(written.iter().map(|shuffle| shuffle.layout().clone()));
        let mut ending = self.stages().start(index, shuffles, shares, started);
        for _ in 0..LOSSES_MAX {
            self.has_news.notify_one();
            ending.await.expect("a running stage keeps its sender")?;
            let winners = self.stages().winners(index);
            let surveys = try_join_all(written.iter().map(|shuffle| shuffle.survey(&winners))).await?;
            let lost = Vec::from_iter(BTreeSet::from_iter(surveys.iter().flat_map(|it| it.lost.iter().copied())));
            if lost.is_empty() || self.plan.is_embedded {
                let finalize =
                    async |(mut it, survey): (Shuffle, _)| it.finalize_surveyed(survey).await.map(|sizes| (it, sizes));
                return Ok(try_join_all(written.into_iter().zip(surveys).map(finalize)).await?);
            }
            let mut stages = self.stages();
            stages.note(format_args!(
                "stage {}: the output of {} of {} tasks is lost",
                index + 1,
                lost.len(),
                winners.len()
            ));
            ending = stages.rerun(index, &lost);
        }
        Err(ErrorKind::DataLost.because(format!("stage {} keeps losing its output", index + 1)).into())
    }

    pub async fn watch(&self, with_profile: bool) -> Result<wire::JobRecord> {
        match timeout(PROGRESS_INTERVAL, self.outcome.wait()).await {
            Ok(outcome) => outcome.clone(),
            Err(_) => {
                Ok(wire::JobRecord { report: self.stages().report(self.job(), with_profile), ..self.record.clone() })
            }
        }
    }
}
