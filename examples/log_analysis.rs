//! Ranks countries by the server errors that their users met: joins a web log with a table of users, sums, and sorts.

use serde::{Deserialize, Serialize};
use shardmill_sdk::formats::{Csv, JsonLines};
use shardmill_sdk::{Job, Result};

#[derive(Deserialize)]
struct Request {
    user: u64,
    status: u16,
}

#[derive(Deserialize)]
struct User {
    id: u64,
    country: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Tally {
    requests: u64,
    errors: u64,
}

#[derive(Serialize, Deserialize)]
struct Row {
    country: String,
    requests: u64,
    errors: u64,
}

fn add(total: &mut Tally, more: &Tally) {
    total.requests += more.requests;
    total.errors += more.errors;
}

pub fn log_analysis(job: &Job) -> Result<()> {
    let least_error = job.setting("least-error")?.unwrap_or(500);
    let strangers = job.counter("unknown users");
    let countries = job
        .read([job.required::<String>("users")?], Csv::<User>::new())
        .flat_map(|user, out| out.pair(&user.id, user.country.as_str()));

    job.read(job.inputs()?, JsonLines::<Request>::new())
        .flat_map(move |it, out| out.pair(&it.user, &Tally { requests: 1, errors: (it.status >= least_error).into() }))
        .aggregate(add)
        .left_join(countries, move |_, tally, country, out| {
            strangers.add(country.is_none().into());
            out.pair(country.unwrap_or("unknown"), tally)
        })
        .aggregate(add)
        .flat_map_pairs(|country, tally, out| out.pair(&(u64::MAX - tally.errors, country.to_owned()), tally))
        .sort()
        .map_pairs(|(_, country), &Tally { requests, errors }| Row { country: country.clone(), requests, errors })
        .write(Csv::new().for_spreadsheets())
}

fn main() {
    shardmill_sdk::main("log-analysis", log_analysis)
}
