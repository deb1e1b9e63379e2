//! The `shardmill` command.

mod bench;
mod cluster;
mod fs;
mod node;
mod table;
mod up;

use clap::{Parser, Subcommand};
use shardmill_sdk::terminal::Terminal;
use shardmill_sdk::{Run, builtin, run_at_terminal, serve_if_task_host};

#[global_allocator]
static ALLOCATOR: shardmill_shard::Allocator = shardmill_shard::Allocator;

/// A storage and shuffle engine: sort a file on a laptop, or run a cluster.
#[derive(Parser)]
#[command(name = "shardmill", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    terminal: Terminal,
}

#[derive(Subcommand)]
enum Command {
    /// Run jobs, in this process or on a cluster
    #[command(subcommand)]
    Job(JobCommand),
    /// Work with a cluster's files
    #[command(subcommand)]
    Fs(fs::Command),
    /// Start a cluster on this machine, in the foreground
    Up(up::Options),
    /// Write a cluster file with a new credential
    Init(node::InitOptions),
    /// Run one node of a cluster
    Node(node::Options),
    /// Look after a cluster: its nodes, disks, control members and backups
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Measure a cluster's throughput, processor time and latency
    #[command(subcommand)]
    Bench(bench::Command),
}

#[derive(Subcommand)]
enum JobCommand {
    /// Run a job and wait for it. With only local paths it runs in this process, unless --cluster is typed
    #[command(subcommand)]
    Run(Job),
}

#[derive(Subcommand)]
enum Job {
    /// Sort whole lines by their bytes, as `LC_ALL=C sort` does
    Sort(Run),
    /// Count the words between ASCII white space, as "word<TAB>count" lines in byte order
    Wordcount(Run),
}

fn main() {
    serve_if_task_host(builtin::all);
    let Arguments { command, mut terminal } = Arguments::parse();
    terminal.handles_signals = matches!(command, Command::Node(_) | Command::Up(_));
    let log_filter = if terminal.handles_signals { "warn,shardmill=info" } else { "warn" };
    terminal.run(log_filter, async |terminal| match command {
        Command::Job(JobCommand::Run(Job::Sort(run))) => run_at_terminal(builtin::sort(), &run, terminal).await,
        Command::Job(JobCommand::Run(Job::Wordcount(run))) => {
            run_at_terminal(builtin::wordcount(), &run, terminal).await
        }
        Command::Fs(command) => fs::run(command, terminal).await,
        Command::Up(options) => up::run(options, terminal).await,
        Command::Init(options) => node::init(&options),
        Command::Node(options) => node::run(options, terminal).await,
        Command::Cluster(command) => cluster::run(command, terminal).await,
        Command::Bench(command) => bench::run(command, terminal).await,
    })
}
