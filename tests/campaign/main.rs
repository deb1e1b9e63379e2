//! The fault campaign: five nodes under mixed load and seeded faults, healed and audited after each round.
//!
//! A request may fail while faults are injected. A broken guarantee is a panic, which ends the campaign.

mod audit;
mod faults;
mod loads;
mod machine;
mod shell;
#[path = "../shuffle_model.rs"]
mod shuffle_model;
mod site;
mod tally;

use clap::Parser;
use fastrand::Rng;
use shardmill_base::{Context, Result};
use site::Site;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const ISOLATED: &str = "SHARDMILL_CAMPAIGN_IS_ISOLATED";

/// Runs five nodes under load and faults, and checks the guarantees. It needs root, and $SHARDMILL with
/// shardmill-sql beside it.
#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 40)]
    faults: usize,
    /// How many come between two audits
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    round: u16,
    /// It fixes the faults and the clients' random choices, but not how they interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Gets a directory named by the seed, with the logs, and after a failure the disks
    #[arg(long, default_value = "target/campaign")]
    dir: PathBuf,
    #[arg(long, env = "SHARDMILL")]
    shardmill: PathBuf,
}

/// In namespaces of its own it reaches no other host, and its processes and mounts end with it. The shell reaps orphans.
fn isolate() -> std::io::Error {
    let namespaces = ["--net", "--mount", "--pid", "--kill-child", "--mount-proc"];
    let shell = ["sh", "-c", r#""$@"; exit $?"#, "sh"];
    Command::new("unshare").args(namespaces).args(shell).args(env::args_os()).env(ISOLATED, "1").exec()
}

#[tokio::main]
async fn main() -> Result<()> {
    let Options { faults, round, seed, dir, shardmill } = Options::parse();
    if env::var_os(ISOLATED).is_none() {
        return Err(isolate()).context(|| "unshare");
    }
    let directory = std::path::absolute(dir)?.join(seed.to_string());
    let shardmill = shardmill.canonicalize().context(|| shardmill.display())?;
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).and_then(|()| env::set_current_dir(&directory))?;
    std::os::unix::fs::symlink(shardmill, "shardmill")?;
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        tally::print();
        eprintln!("seed {seed} failed; see the logs in {}", directory.display());
        std::process::exit(1);
    }));

    let (site, mut random) = (Site::build().await?, Rng::with_seed(seed));
    let inputs = loads::Inputs::make(&mut random).await?;
    let baseline = audit::footprints(&site);
    for done in (0..faults).step_by(round.into()) {
        let (count, faults_random) = ((faults - done).min(round.into()), random.fork());
        let storm = async {
            faults::inject(&site, count, faults_random).await;
            audit::healed(&site).await;
        };
        tokio::select! {
            () = loads::run(&inputs, random.fork(), storm) => {}
            () = site.watch() => {}
        }
        let footprint = audit::emptied(&site, &baseline).await;
        println!("{} faults, and all is well; the node that is never restarted has {footprint}", done + count);
    }
    tally::print();
    site.dismantle().await;
    Ok(())
}
