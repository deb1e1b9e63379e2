//! Takes part in two tasks. Start it twice and each process runs one; stop either and the other runs both.

use shardmill_session::{ClusterFile, Control, Result, Run, Schedule};
use std::time::{Duration, SystemTime};

async fn report(run: Run) {
    println!("reporting, with fencing token {}", run.token().0);
}

async fn poll(run: Run) {
    println!("polling");
    if let Err(error) = run.start_next_at(SystemTime::now() + Duration::from_secs(3)).await {
        println!("the next poll comes by the schedule: {error}");
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let file = std::env::var_os("SHARDMILL_CLUSTER").expect("SHARDMILL_CLUSTER names a cluster file");
    let control = Control::connect(&ClusterFile::load(file.as_ref())?);
    let reports = control.task("example-report", Schedule::cron("*/2 * * * * *")?)?;
    let polls = control.task("example-poll", Schedule::every(Duration::from_mins(1))?)?;
    Err(tokio::select! {
        error = reports.run(report) => error,
        error = polls.run(poll) => error,
    })
}
