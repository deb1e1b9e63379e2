//! The clients. Each checks every answer that it gets against a model of its own.

mod files;
mod jobs;
mod keys;
mod leases;
mod s3;
mod shuffles;
mod tickets;

pub use jobs::Inputs;

use crate::tally;
use fastrand::Rng;
use futures::FutureExt;
use futures::future::{join, join_all};
use shardmill_base::{Error, ErrorKind, Result};
use shardmill_session::Control;
use std::cell::Cell;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// A request that has neither ended nor failed after this long hangs.
const PATIENCE: Duration = Duration::from_secs(240);
/// Each client must then work without an error, on the connections that it had.
const STEPS_AFTER_HEALING: usize = 5;
const RECOVERY: Duration = Duration::from_secs(3);

trait Load {
    const NAME: &str;
    /// The longest rest between steps.
    const REST_MS: u64;

    /// The client whose leases its steps rely on.
    fn control(&self) -> Option<Control> {
        None
    }

    /// Makes one request, or a few, and says what it was.
    async fn step(&mut self, random: &mut Rng) -> Result<&'static str>;

    /// Checks all that its steps have left, on a cluster that has healed.
    async fn audit(self) -> Result<()>;
}

async fn patiently<T>(what: &str, work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("{what} hang"))
}

async fn drive<L: Load>(mut load: L, mut random: Rng, is_healed: &Cell<bool>) {
    let mut step = async |random: &mut Rng| {
        sleep(Duration::from_millis(random.u64(..L::REST_MS))).await;
        let hold = match load.control() {
            Some(control) => patiently(L::NAME, control.hold()).await.ok(),
            None => None,
        };
        let outcome = patiently(L::NAME, load.step(random)).await;
        if let Err(error @ Error { kind: ErrorKind::Fenced | ErrorKind::NotFound, .. }) = &outcome {
            assert!(!hold.is_some_and(|hold| hold.is_held()), "a client that still has its session heard: {error}");
        }
        match &outcome {
            Ok(what) => tally::count(format!("{}: {what}", L::NAME)),
            Err(error) => {
                tally::count(format!("{} that failed as {:?}", L::NAME, error.kind));
                tally::log(format!("{} failed as {:?}: {error}", L::NAME, error.kind));
            }
        }
        outcome
    };
    while !is_healed.get() {
        let _ = step(&mut random).await;
    }
    for _ in 0..STEPS_AFTER_HEALING {
        step(&mut random).await.unwrap_or_else(|error| panic!("{} fail on a healed cluster: {error}", L::NAME));
    }
    patiently(L::NAME, load.audit()).await.unwrap_or_else(|error| panic!("the audit of {} failed: {error}", L::NAME));
}

/// Loads the cluster until `storm` has ended with it healed, and then audits what each client did.
pub async fn run(inputs: &Inputs, mut random: Rng, storm: impl Future<Output = ()>) {
    inputs.upload().await;
    let (gateway, ledger, is_healed) =
        (s3::Gateway::open(&mut random).await, leases::Ledger::default(), &Cell::new(false));
    let mut loads = vec![
        drive(jobs::Jobs::new(inputs, jobs::Kind::Builtin), random.fork(), is_healed).boxed_local(),
        drive(jobs::Jobs::new(inputs, jobs::Kind::Sql), random.fork(), is_healed).boxed_local(),
        drive(shuffles::Shuffles::new(), random.fork(), is_healed).boxed_local(),
        drive(tickets::Tickets::new(), random.fork(), is_healed).boxed_local(),
        drive(keys::Keys::default(), random.fork(), is_healed).boxed_local(),
    ];
    for number in 0..3 {
        loads.push(drive(files::Files::new(number, &gateway), random.fork(), is_healed).boxed_local());
        loads.push(drive(leases::Contender::new(&ledger), random.fork(), is_healed).boxed_local());
    }
    let storm = async {
        storm.await;
        sleep(RECOVERY).await;
        is_healed.set(true);
    };
    join(join_all(loads), storm).await;
}
