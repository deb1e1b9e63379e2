//! Copies a file down a bare three-hop packet chain and prints its speed as JSON.
//!
//! With no RPC, namespace or fault handling, this is the ceiling for `shardmill fs put`. The same chain runs on two
//! runtimes, so that the choice between them rests on a measurement.

mod allocator;
mod chain;
mod on_glommio;
mod on_monoio;
mod packet;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use shardmill_shard::cpu_time;

const MIB: f64 = (1 << 20) as f64;
const GIB: f64 = (1 << 30) as f64;

#[global_allocator]
static ALLOCATOR: allocator::Allocator = allocator::Allocator;

/// Copies a file down a bare three-hop packet chain and prints its speed as JSON.
#[derive(Parser)]
struct Arguments {
    /// What the hops run on.
    runtime: RuntimeName,
    /// The file to send.
    input: PathBuf,
    /// An existing directory on the disk to measure. The three replicas are left in it.
    directory: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum RuntimeName {
    Glommio,
    Monoio,
}

fn main() -> ExitCode {
    let Arguments { runtime, input, directory } = Arguments::parse();
    let (start, cpu_before) = (Instant::now(), cpu_time());
    let (runtime, outcome) = match runtime {
        RuntimeName::Glommio => ("glommio", chain::copy::<on_glommio::Glommio>(&input, &directory)),
        RuntimeName::Monoio => ("monoio", chain::copy::<on_monoio::Monoio>(&input, &directory)),
    };
    let (seconds, cpu_seconds) = (start.elapsed().as_secs_f64(), (cpu_time() - cpu_before).as_secs_f64());
    match outcome {
        Ok(bytes) => {
            let report = serde_json::json!({
                "runtime": runtime,
                "bytes": bytes,
                "seconds": seconds,
                "cpu_seconds": cpu_seconds,
                "mib_per_second": bytes as f64 / MIB / seconds,
                "cpu_seconds_per_gib": cpu_seconds / (bytes as f64 / GIB),
            });
            println!("{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("cannot copy {} into {}: {error}", input.display(), directory.display());
            ExitCode::FAILURE
        }
    }
}
