//! A job as a command: its options, its progress bars and its summary.

use crate::progress::Bar;
use crate::terminal::{Terminal, rate};
use crate::{Run, serve_if_task_host};
use bytesize::ByteSize;
use clap::Parser;
use shardmill_base::Result;
use shardmill_jobs::{Graph, Location};
use std::{sync::Arc, time::Instant};

#[derive(Parser)]
#[command(about = "A Shardmill job", long_about = None)]
struct Arguments {
    #[command(flatten)]
    run: Run,
    #[command(flatten)]
    terminal: Terminal,
}

/// The whole of a job program's `main`. It submits the job, serves as its task host, or embeds a node.
///
/// ```no_run
/// shardmill_sdk::main(shardmill_sdk::builtin::wordcount);
/// ```
pub fn main(graph: fn() -> Graph) -> ! {
    serve_if_task_host(|| vec![graph()]);
    let Arguments { run, terminal } = Arguments::parse();
    terminal.run("warn", async |terminal| run_at_terminal(graph(), &run, terminal).await)
}

/// Runs a job with progress bars, and reports on it. Local paths run embedded unless `--cluster` was typed.
pub async fn run_at_terminal(graph: Graph, run: &Run, terminal: &Terminal) -> Result<()> {
    let (started, name) = (Instant::now(), graph.name().to_owned());
    let cluster = (run.needs_cluster() || terminal.cluster.is_some()).then(|| terminal.client()).transpose()?;
    let to_standard_output = run.destination() == Location::Standard;
    let bar = Bar::new(to_standard_output);
    // The job's threads may keep their handle for a moment after it ends; ours wipes the bar at once.
    let report = run.start(graph, cluster.as_ref(), Arc::new(Bar(bar.0.clone()))).await?;
    drop(bar);

    let stage = |stage: &shardmill_rpc::wire::StageProgress| serde_json::json!({ "name": stage.name, "tasks": stage.tasks, "local_tasks": stage.tasks_local, "bytes": stage.bytes });
    let json = serde_json::json!({
        "job": report.job.to_string(),
        "name": name,
        "embedded": cluster.is_none(),
        "input_files": report.input_files,
        "input_bytes": report.input_bytes,
        "output_bytes": report.output_bytes,
        "seconds": started.elapsed().as_secs_f64(),
        "stages": report.stages.iter().map(stage).collect::<Vec<_>>(),
    });
    let (read, wrote) = (ByteSize(report.input_bytes), ByteSize(report.output_bytes));
    let line = format!("{name}: read {read} and wrote {wrote} {}", rate(report.input_bytes, started));
    terminal.summarize(&json, &line, to_standard_output)
}
