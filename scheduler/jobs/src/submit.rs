//! Submits a job and sees it through: uploads local inputs, watches the coordinator, and downloads a local output.

use crate::input::{InputFile, Resolver};
use crate::plan::{self, Arguments, Assembly, Sizing};
use crate::{Graph, Location};
use shardmill_base::limits::{PARTITIONS_MAX, REPLICAS_DEFAULT};
use shardmill_base::{Context, ErrorKind, Result, Token};
use shardmill_client::local::LocalOutput;
use shardmill_client::{Client, FileReader, WriteOptions};
use shardmill_rpc::wire;
use std::{path::PathBuf, sync::Arc};

const ATTEMPTS_ON_A_CLUSTER: u8 = 3;

pub enum Destination {
    Local(Arc<LocalOutput>),
    /// A path that ends in `/` takes a file per part.
    Cluster {
        path: String,
        replace: bool,
    },
}

/// Bytes on their way into or out of a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transfer {
    Load,
    Download,
}

/// Hears how a job is getting on.
pub trait Progress: Send + Sync {
    fn transferred(&self, _transfer: Transfer, _bytes: u64) {}
    fn stages(&self, _stages: &[wire::StageProgress]) {}
}

impl Progress for () {}

/// What a finished job did.
#[derive(Clone, Debug)]
pub struct Report {
    pub job: Token,
    pub input_files: usize,
    pub input_bytes: u64,
    pub output_bytes: u64,
    pub stages: Vec<wire::StageProgress>,
}

/// One run of a graph.
pub struct Submission {
    pub graph: Arc<Graph>,
    /// The executable that nodes start as the task host.
    pub program: String,
    pub inputs: Vec<Location>,
    pub destination: Destination,
    pub partitions: Option<u32>,
    /// Of an output in the cluster.
    pub replicas: Option<u8>,
    /// The most that the job's tasks may use on one node.
    pub memory: Option<u64>,
    /// Set if the tasks run in this process. They then read and write local files themselves,
    /// and inputs that can be read only once are copied to this directory.
    pub embedded_in: Option<PathBuf>,
    pub progress: Arc<dyn Progress>,
}

impl Submission {
    /// Runs the job to its end. Dropping the future cancels it.
    pub async fn run(self, client: &Client) -> Result<Report> {
        if self.partitions.is_some_and(|partitions| !(1..=PARTITIONS_MAX).contains(&partitions)) {
            return Err(ErrorKind::Invalid.because(format!("--partitions must be from 1 to {PARTITIONS_MAX}")));
        }
        let control = client.control();
        if let Some(destination) = self.cluster_destination() {
            control.call(wire::CheckDestination { destination, bytes: 0 }).await?;
        }
        let lease = control.lease().await?;
        let job = lease.token();
        let resolver =
            Resolver { client: client.clone(), job, spool: self.embedded_in.clone(), progress: self.progress.clone() };
        let files = resolver.resolve(&self.inputs).await?;
        let nodes = control.live_nodes().await?;
        let coordinator =
            fastrand::choice(&nodes).ok_or_else(|| ErrorKind::Unreachable.because("no node is running"))?;

        let (input_files, input_bytes) = (files.len(), files.iter().map(|file| file.length).sum());
        let inputs = files.iter().flat_map(InputFile::blocks).map(|block| block.name).collect();
        let proofs = Some(files.iter().flat_map(InputFile::proofs).collect());
        let plan = Box::new(self.plan(files, input_bytes, &nodes)?);
        control.call(wire::SubmitJob { lease: job.0, plan, inputs, proofs }).await?;
        let watched = self.watch(client, job, coordinator).await;
        // The record has the last word: the coordinator may have died just after publishing.
        let record = control.call(wire::GetJob { job: job.0 }).await?;
        if let Some(failure) = record.failure {
            return Err((*failure).into());
        }
        let published = record.finished && matches!(self.destination, Destination::Cluster { .. });
        let wire::JobProgress { stages, output, .. } = if published {
            watched.unwrap_or_default()
        } else {
            watched.context(|| "the job's coordinator is lost")?
        };
        let output_bytes = self.deliver(client.clone(), output).await?;
        Ok(Report { job, input_files, input_bytes, output_bytes, stages })
    }

    fn cluster_destination(&self) -> Option<Box<wire::Destination>> {
        let Destination::Cluster { path, replace } = &self.destination else { return None };
        let replicas = self.replicas.unwrap_or(REPLICAS_DEFAULT);
        let file = WriteOptions { replicas, replace: *replace, ..<_>::default() }.destination(path);
        Some(Box::new(wire::Destination { is_directory: path.ends_with('/'), ..*file }))
    }

    fn plan(&self, files: Vec<InputFile>, input_bytes: u64, nodes: &[wire::Node]) -> Result<wire::Plan> {
        let (destination, memory, embedded) =
            (self.cluster_destination(), self.memory.unwrap_or(0), self.embedded_in.is_some());
        let (is_directory, is_stream) = match &self.destination {
            Destination::Local(output) => (output.is_directory(), output.is_stream()),
            Destination::Cluster { path, .. } => (path.ends_with('/'), false),
        };
        let assembly = match (is_directory, embedded) {
            (true, _) if self.partitions.is_some() => Assembly::TaskPerPartition,
            (false, true) if is_stream => Assembly::TaskPerPartition,
            (false, true) => Assembly::AtOffsets,
            _ => Assembly::Free,
        };
        let task_memory = nodes.iter().map(|node| node.task_memory_within(memory)).min().unwrap_or(0);
        if task_memory < shardmill_base::limits::TASK_MEMORY_MIN as u64 {
            return Err(ErrorKind::Invalid.because("--memory leaves too little for each of a node's tasks; raise it"));
        }
        let sizing =
            Sizing { input_bytes, slots: nodes.iter().map(|node| u64::from(node.slots)).sum(), task_memory, assembly };
        let partitions = self.partitions.unwrap_or_else(|| sizing.partitions());
        let stages = sizing.stages(&self.graph, &files, partitions)?;
        // An output that is only on its way to the submitter needs no second copy.
        let replicas = destination.as_ref().map_or(1, |destination| destination.layout.replicas);
        let arguments = plan::encode(&Arguments { graph: self.graph.name.clone(), files, partitions, replicas });
        // A task that has written to a local output cannot take it back.
        let attempts = if embedded { 1 } else { ATTEMPTS_ON_A_CLUSTER };
        Ok(wire::Plan {
            name: self.graph.name.clone(),
            program: self.program.clone(),
            arguments,
            stages,
            destination,
            memory,
            attempts,
        })
    }

    async fn watch(&self, client: &Client, job: Token, coordinator: &wire::Node) -> Result<wire::JobProgress> {
        let grant = client.control().call(wire::GrantShuffle { owner: job.0 }).await?;
        let call = shardmill_rpc::Call::from(wire::WatchJob { job: job.0 }).grant(Some(Box::new(grant)));
        loop {
            let progress = client.control().network().control(&coordinator.address).exchange(call.clone()).await?.reply;
            self.progress.stages(&progress.stages);
            if progress.finished {
                return Ok(progress);
            }
        }
    }

    /// Publishes a local output, first downloading it if the tasks could not write it. Returns the output's length.
    async fn deliver(self, client: Client, parts: Vec<wire::Part>) -> Result<u64> {
        let length = |parts: &[wire::Part]| parts.iter().flat_map(|part| &part.blocks).map(|block| block.length).sum();
        let Destination::Local(output) = self.destination else { return Ok(length(&parts)) };
        let files = match (self.embedded_in, output.is_directory()) {
            (Some(_), _) => Vec::new(),
            (None, true) => parts.into_iter().map(|part| part.blocks).collect(),
            (None, false) => vec![parts.into_iter().flat_map(|part| part.blocks).collect()],
        };
        shardmill_client::unblock(move || {
            for (index, blocks) in (0..).zip(files) {
                let file = FileReader::new(client.clone(), "the job's output".into(), blocks);
                output.download(index, &file, 0..file.length(), |bytes| {
                    self.progress.transferred(Transfer::Download, bytes)
                })?;
            }
            output.publish()
        })
        .await
    }
}
