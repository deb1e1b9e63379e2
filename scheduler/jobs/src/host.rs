//! A task host: rebuilds the job's graph, and runs whichever stage a node asks for.

use crate::graph::Work;
use crate::plan::Arguments;
use crate::task::Sink;
use crate::{Graph, Input, Output, OutputSize, Partition, Scatter, Task};
use futures::{Stream, StreamExt};
use shardmill_base::limits::MIB;
use shardmill_base::{ErrorKind, NodeId, Result, Token};
use shardmill_client::local::LocalOutput;
use shardmill_client::shuffle::Shuffle;
use shardmill_client::{BlockWriter, Client, WriteOptions};
use shardmill_rpc::Incoming;
use shardmill_rpc::wire::{self, Request};
use std::sync::Arc;

/// A partition of the usual size arrives in one reply.
const READ_BYTES_MAX: usize = 8 * MIB;
/// Other tasks keep the disk busy too, and a larger window would only fall out of the processor's cache.
const WRITE_BYTES_MAX: usize = 32 * MIB;

struct Host {
    client: Client,
    start: wire::StartHost,
    read_bytes: usize,
    graph: Arc<Graph>,
    input: Input,
    partitions: u32,
    replicas: u8,
    local_output: Option<Arc<LocalOutput>>,
}

/// Serves a node's calls until it hangs up. `graph_named` gives the graph of the job that was submitted.
///
/// Tasks write to `local_output` if there is one, which is so only in the submitter's own process.
pub async fn serve_tasks(
    mut calls: impl Stream<Item = Incoming> + Unpin,
    client: Client,
    graph_named: impl Fn(&str) -> Option<Arc<Graph>>,
    local_output: Option<Arc<LocalOutput>>,
) {
    let mut host = None;
    while let Some(Incoming { envelope, responder, .. }) = calls.next().await {
        match (envelope.request, host.clone()) {
            (Request::StartHost(start), None) => {
                let started = Host::start(*start, client.clone(), &graph_named, local_output.clone());
                responder.reply(started.map(|started| host = Some(Arc::new(started))));
            }
            (Request::RunTask(run), Some(host)) => {
                let task = tokio::task::spawn_blocking(move || host.run(*run.task));
                tokio::spawn(async {
                    responder.reply(task.await.unwrap_or_else(|panic| Err(ErrorKind::Other.because(panic))))
                });
            }
            (other, _) => responder.answer(Err(wire::unsupported(&other))),
        }
    }
}

impl Host {
    fn start(
        start: wire::StartHost,
        client: Client,
        graph_named: impl Fn(&str) -> Option<Arc<Graph>>,
        local_output: Option<Arc<LocalOutput>>,
    ) -> Result<Self> {
        let Arguments { graph, files, partitions, replicas } = crate::plan::decode(&start.arguments)?;
        let graph =
            graph_named(&graph).ok_or_else(|| ErrorKind::Invalid.because(format!("the program has no job {graph}")))?;
        let client = Client::new(client.control().near(NodeId(start.node.id)));
        let read_bytes = READ_BYTES_MAX.min(start.task_memory as usize / 8);
        let input = Input::new(&client, files, graph.records, read_bytes);
        Ok(Self { client, start, read_bytes, graph, input, partitions, replicas, local_output })
    }

    #[tracing::instrument(name = "task", level = "debug", skip_all, fields(stage = description.stage, index = description.id.map))]
    fn run(&self, description: wire::Task) -> Result<wire::TaskResult> {
        let mismatch = || ErrorKind::Invalid.because("the program's stages are not those of the submitted plan");
        let stage = self.graph.stages.get(description.stage as usize).ok_or_else(mismatch)?;
        let control = self.client.control();
        let open = |layout: &Option<Box<wire::Shuffle>>| {
            layout.clone().map(|it| Shuffle::open(control, *it)).ok_or_else(mismatch)
        };
        let task = &Task {
            control: control.clone(),
            job: self.start.job,
            node: (*self.start.node).clone(),
            description,
            memory: self.start.task_memory as usize,
            partitions: self.partitions,
            scratch_shuffles: 0.into(),
        };
        let mut result = wire::TaskResult::default();
        match &stage.work {
            Work::Survey(run) => result.broadcast = run(task, &self.input)?,
            Work::Map(run) => {
                let split = crate::plan::decode(&task.description.split)?;
                let mut shuffle = Scatter::new(task, open(&task.description.output)?, task.description.id);
                run(task, &mut self.input.chunks(split, task.chunk_bytes(), task.record_bytes_max()), &mut shuffle)?;
                shuffle.commit()?;
            }
            Work::Reduce(_, size, run) => {
                let wire::Task { first_partition: first, partition_count: count, .. } = task.description;
                let (input, read_bytes) = (open(&task.description.input)?, self.read_bytes);
                let mut partition = Partition::new(control.runtime().clone(), input, first..first + count, read_bytes);
                let mut output = self.output(task, *size)?;
                for _ in 0..count {
                    run(task, &mut partition, &mut output)?;
                    partition.advance()?;
                }
                let (length, part) = output.finish()?;
                if *size == OutputSize::SameAsInput && length != partition.bytes_read() {
                    let (name, read) = (&stage.name, partition.bytes_read());
                    return Err(ErrorKind::Invalid.because(format!(
                        "stage {name} promised to write the {read} bytes that it read, and wrote {length}"
                    )));
                }
                *result.output = part;
            }
        }
        Ok(result)
    }

    fn output(&self, task: &Task, size: OutputSize) -> Result<Output> {
        let wire::Task { id, input_offset, input_total, .. } = task.description;
        Ok(Output(match &self.local_output {
            Some(output) => Sink::Local(
                output.part(id.map, (size == OutputSize::SameAsInput).then_some((input_offset, input_total)))?,
            ),
            None => {
                let options = WriteOptions {
                    replicas: self.replicas,
                    memory_bytes: WRITE_BYTES_MAX.min(task.memory / 8),
                    ..<_>::default()
                };
                Sink::Blocks(
                    BlockWriter::new(self.client.clone(), Token(task.job), options)?,
                    task.control.runtime().clone(),
                )
            }
        }))
    }
}
