//! `shardmill bench`.

use crate::table::align;
use shardmill_base::Result;
use shardmill_base::limits::{MIB, REPLICAS_DEFAULT};
use shardmill_bench::{Load, Measurement, ShuffleShape, coordination};
use shardmill_sdk::terminal::{Terminal, parse_size};
use std::num::{NonZeroU16, NonZeroU32};

#[derive(clap::Args)]
pub struct Amount {
    /// Bytes in all
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: u64,
    /// Clients at once
    #[arg(long, value_name = "N", default_value = "2")]
    clients: NonZeroU16,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write replicated, synced blocks. An operation is one file's worth
    Write {
        #[command(flatten)]
        amount: Amount,
        #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = parse_size)]
        file_size: u64,
        #[arg(long, value_name = "N", default_value_t = REPLICAS_DEFAULT)]
        replicas: u8,
    },
    /// Create small files, synced and named, in a directory that is removed afterwards. An operation is one file
    Create {
        #[arg(long, value_name = "N", default_value = "20000")]
        files: NonZeroU32,
        #[arg(long, value_name = "SIZE", default_value = "1KiB", value_parser = parse_size)]
        file_size: u64,
        /// Clients at once
        #[arg(long, value_name = "N", default_value = "16")]
        clients: NonZeroU16,
        #[arg(long, value_name = "N", default_value_t = REPLICAS_DEFAULT)]
        replicas: u8,
    },
    /// Write a file, then read all of it in ranges, in random order. An operation is one range
    Read {
        #[command(flatten)]
        amount: Amount,
        #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = parse_size)]
        read_size: u64,
        /// Read this file, and write none
        #[arg(long)]
        path: Option<String>,
        /// Go on reading for this long
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        duration: Option<std::time::Duration>,
    },
    /// Shuffle 100-byte records. An operation is one map's output, then one reducer's input
    Shuffle {
        #[command(flatten)]
        amount: Amount,
        #[command(flatten)]
        shape: ShuffleShape,
    },
    /// Set 100-byte values from many clients, then time how soon a watcher sees a write
    Coord(coordination::Amount),
}

pub async fn run(command: Command, terminal: &Terminal) -> Result<()> {
    let client = terminal.client()?;
    let load = |Amount { size, clients }| Load { client, bytes: size, clients: clients.get().into() };
    let phases = match command {
        Command::Write { amount, file_size, replicas } => vec![load(amount).write(file_size, replicas).await?],
        Command::Create { files, file_size, clients, replicas } => {
            let amount = Amount { size: file_size.saturating_mul(files.get().into()), clients };
            vec![load(amount).create(&terminal.cluster_file()?, file_size, replicas).await?]
        }
        Command::Read { amount, read_size, path, duration } => {
            vec![load(amount).read(read_size, path.as_deref(), duration).await?]
        }
        Command::Shuffle { amount, shape } => load(amount).shuffle(shape).await?.into(),
        Command::Coord(amount) => coordination::run_on_cluster(&terminal.cluster_file()?, amount).await?.into(),
    };
    let as_row = |it: &Measurement| {
        let [p50, p90, p99, p999, max] =
            [it.p50_ms, it.p90_ms, it.p99_ms, it.p999_ms, it.max_ms].map(|ms| format!("{ms:.2}"));
        let (speed, cpu) = (format!("{:.0}", it.mib_per_second), format!("{:.2}", it.cpu_seconds_per_gib));
        [
            it.phase.into(),
            (it.bytes / MIB as u64).to_string(),
            speed,
            cpu,
            it.operations.to_string(),
            format!("{:.0}", it.operations as f64 / it.seconds),
            p50,
            p90,
            p99,
            p999,
            max,
        ]
    };
    let header = ["PHASE", "MiB", "MiB/s", "CPU s/GiB", "OPERATIONS", "PER s", "p50 ms", "p90", "p99", "p99.9", "max"]
        .map(String::from);
    terminal
        .report(&serde_json::json!({ "phases": phases }), align([header].into_iter().chain(phases.iter().map(as_row))))
}
