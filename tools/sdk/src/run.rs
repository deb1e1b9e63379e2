//! Runs a job: on a cluster, or on a node that it starts inside this process.

use crate::terminal::parse_size;
use futures::FutureExt;
use shardmill_base::limits::{MIB, REPLICAS_MAX};
use shardmill_base::{Context, ErrorKind, Result};
use shardmill_client::Client;
use shardmill_client::local::{LocalOutput, LocalTarget, Scratch};
use shardmill_coordinator::{Launcher, TaskHost};
use shardmill_jobs::{Destination, Graph, Location, Progress, Report, Submission, serve_tasks};
use shardmill_node::{MemoryPlan, Node, default_memory};
use shardmill_rpc::Link;
use shardmill_session::Control;
use std::{ffi::OsString, path::PathBuf, sync::Arc};
use tokio::runtime::Handle;

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
const DOWNLOAD_BYTES: usize = 32 * MIB;

/// What to run a job on, and where its output goes.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Run {
    /// Files, directories or globs; mill:/PATH for those in a cluster; - for standard input
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<OsString>,
    /// One file, or DIR/ for part files [default: standard output]
    #[arg(short, long, value_name = "PATH")]
    pub output: Option<OsString>,
    /// Replace the output file if it exists
    #[arg(long)]
    pub force: bool,
    /// Shuffle partitions, and the number of files in DIR/ [default: by the input's size]
    #[arg(long, value_name = "N")]
    pub partitions: Option<u32>,
    /// Replicas of an output in the cluster [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(REPLICAS_MAX)))]
    pub replicas: Option<u8>,
    /// Memory for the whole process [default: half of RAM]; on a cluster, for the job's tasks on each node
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// Where an embedded job spills [default: the first of $TMPDIR, /tmp, /var/tmp and . that is on a disk]
    #[arg(long, value_name = "DIR")]
    pub temp_dir: Option<PathBuf>,
}

/// Removes an unpublished output when its job or download ends, whatever threads still hold it.
pub struct AbandonOnDrop(pub Arc<LocalOutput>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl Run {
    pub fn destination(&self) -> Location {
        self.output.as_ref().map_or(Location::Standard, Location::from)
    }

    /// Whether any path is in a cluster.
    pub fn needs_cluster(&self) -> bool {
        self.inputs
            .iter()
            .map(Location::from)
            .chain([self.destination()])
            .any(|path| matches!(path, Location::Cluster(_)))
    }

    /// Runs `graph` on `cluster`, or embedded if there is none. Dropping the future cancels the job and cleans up.
    ///
    /// On a cluster, nodes start this same executable, which must call [`crate::serve_if_task_host`] first thing.
    pub async fn start(&self, graph: Graph, cluster: Option<&Client>, progress: Arc<dyn Progress>) -> Result<Report> {
        if cluster.is_none() && self.needs_cluster() {
            return Err(ErrorKind::Invalid.because("a mill: path needs a cluster"));
        }
        let memory = MemoryPlan::new(self.memory.unwrap_or_else(default_memory), None)?;
        let write_behind =
            if cluster.is_some() { DOWNLOAD_BYTES } else { memory.transfer_bytes * usize::from(memory.shards) };
        let local =
            |target| LocalOutput::create(&target, self.force, write_behind, Handle::current()).map(Destination::Local);
        let destination = match (self.destination().ends_with_slash(), self.destination()) {
            (_, Location::Cluster(path)) => Destination::Cluster { path, replace: self.force },
            (_, Location::Standard) => local(LocalTarget::StandardOutput)?,
            (true, Location::Local(path)) => local(LocalTarget::Directory(path))?,
            (false, Location::Local(path)) => local(LocalTarget::File(path))?,
        };
        let output = match &destination {
            Destination::Local(output) => Some(output.clone()),
            Destination::Cluster { .. } => None,
        };
        let _unpublished = output.clone().map(AbandonOnDrop);
        let submission = Submission {
            graph: Arc::new(graph),
            program: String::new(),
            inputs: self.inputs.iter().map(Location::from).collect(),
            destination,
            partitions: self.partitions,
            replicas: self.replicas,
            memory: None,
            embedded_in: None,
            progress,
        };
        if let Some(client) = cluster {
            let program = std::env::current_exe()?.to_string_lossy().into_owned();
            return Submission { program, memory: self.memory, ..submission }.run(client).await;
        }
        let (scratch, graph) = (self.scratch()?, submission.graph.clone());
        let node = Node::embed(scratch.path().into(), memory, |control| threads(control, graph, output)).await?;
        Submission { embedded_in: Some(scratch.path().into()), ..submission }
            .run(&Client::new(node.control().clone()))
            .await
    }

    fn scratch(&self) -> Result<Scratch> {
        if let Some(chosen) = &self.temp_dir {
            return Scratch::create(chosen).context(|| format!("cannot use --temp-dir {}", chosen.display()));
        }
        // Spilling to tmpfs would take the memory that spilling is meant to save.
        let candidates = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), ".".into()];
        let mut on_disk =
            candidates.iter().filter(|path| rustix::fs::statfs(*path).is_ok_and(|it| it.f_type != TMPFS_MAGIC));
        let scratch = on_disk.find_map(|path| Scratch::create(path).ok());
        scratch.ok_or_else(|| {
            ErrorKind::Other.because("found no writable directory on a disk to spill to; pass --temp-dir")
        })
    }
}

/// Task hosts that are threads of this process.
fn threads(control: Control, graph: Arc<Graph>, output: Option<Arc<LocalOutput>>) -> Launcher {
    Box::new(move |_, _| {
        let ((link, calls), graph) = (Link::new(), graph.clone());
        let host = tokio::spawn(serve_tasks(
            calls,
            Client::new(control.clone()),
            move |_| Some(graph.clone()),
            output.clone(),
        ));
        Ok(TaskHost { link, exit: host.map(|_| "it stopped".to_owned()).boxed().shared() })
    })
}
