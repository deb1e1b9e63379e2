//! The `shardmill` command.

mod bench;
mod cluster;
mod coord;
mod doctor;
mod fs;
mod group;
mod init;
mod job;
mod key;
mod lease;
mod manuals;
mod node;
mod node_settings;
mod portal;
mod s3;
mod shuffle;
mod spark_conf;
mod sql;
mod table;
mod up;
mod web;

use clap::{CommandFactory, Parser, Subcommand};
use shardmill_sdk::terminal::{Terminal, complain};
use shardmill_sdk::{builtin, serve_if_task_host};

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
    Job(Box<job::Command>),
    /// Query Parquet, CSV and JSON Lines files, local or in a cluster
    Sql(sql::Options),
    /// Work with a cluster's files
    #[command(subcommand)]
    Fs(fs::Command),
    /// Read, change and watch small shared values
    #[command(subcommand)]
    Coord(coord::Command),
    /// Run a command on one machine at a time, once or on a schedule
    #[command(subcommand)]
    Lease(lease::Command),
    /// Deal partitions out among a group of servers
    #[command(subcommand)]
    Group(group::Command),
    /// See the shuffles that applications hold, and limit them
    #[command(subcommand)]
    Shuffle(shuffle::Command),
    /// Print the lines for spark-defaults.conf that make Spark use a cluster
    SparkConf(spark_conf::Options),
    /// Give others limited access to a cluster
    #[command(subcommand)]
    Key(key::Command),
    /// Start a cluster on this machine, in the foreground
    Up(up::Options),
    /// Write a cluster file with a new credential
    Init(init::Options),
    /// Run one node of a cluster
    Node(Box<node::Options>),
    /// Look after a cluster: its nodes, disks, control members and backups
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Print a link that signs a browser in to the cluster's portal
    Portal(portal::Options),
    /// Measure a cluster's throughput, processor time and latency
    #[command(subcommand)]
    Bench(bench::Command),
    /// Check this machine, its disks and the way to a cluster, and say how to fix what is wrong
    Doctor(doctor::Options),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write man pages into a directory
    Man { directory: std::path::PathBuf },
}

fn main() {
    serve_if_task_host(builtin::build);
    lease::keeper::serve_if_keeper();
    let arguments = node_settings::arguments(Arguments::command).unwrap_or_else(|it| std::process::exit(complain(&it)));
    let Arguments { command, mut terminal } = Arguments::parse_from(arguments);
    let is_server = matches!(command, Command::Node(_) | Command::Up(_));
    terminal.handles_signals = is_server
        || matches!(command, Command::Lease(lease::Command::Run(_)) | Command::Group(group::Command::Join(_)));
    let log_filter = if is_server { "warn,shardmill=info,openraft=error,s3s=off" } else { "warn" };
    terminal.run(log_filter, async |terminal| match command {
        Command::Job(command) => job::run(*command, terminal).await,
        Command::Sql(options) => sql::run(options, terminal),
        Command::Fs(command) => fs::run(command, terminal).await,
        Command::Coord(command) => coord::run(command, terminal).await,
        Command::Lease(command) => lease::run(command, terminal).await,
        Command::Group(command) => group::run(command, terminal).await,
        Command::Shuffle(command) => shuffle::run(command, terminal).await,
        Command::SparkConf(options) => spark_conf::run(options, terminal),
        Command::Key(command) => key::run(command, terminal).await,
        Command::Up(options) => up::run(options, terminal).await,
        Command::Init(options) => init::run(options),
        Command::Node(options) => node::run(*options, terminal).await,
        Command::Cluster(command) => cluster::run(command, terminal).await,
        Command::Portal(options) => portal::run(options, terminal).await,
        Command::Bench(command) => bench::run(command, terminal).await,
        Command::Doctor(options) => doctor::run(options, terminal).await,
        Command::Completions { shell } => manuals::completions(shell, Arguments::command()),
        Command::Man { directory } => manuals::man_pages(&directory, Arguments::command()),
    })
}
