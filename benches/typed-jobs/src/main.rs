//! `typed-jobs ORDERS` sums each customer's orders. With `--set customers=FILE` it joins the two instead.

use serde::{Deserialize, Serialize};
use shardmill_sdk::{Job, Result, formats::Csv};

#[derive(Deserialize)]
struct Order {
    id: u64,
    customer: u64,
    cents: u64,
}

#[derive(Deserialize)]
struct Customer {
    customer: u64,
    name: String,
}

#[derive(Serialize, Deserialize)]
struct Named {
    id: u64,
    name: String,
    cents: u64,
}

fn build(job: &Job) -> Result<()> {
    let orders = job.read(job.inputs()?, Csv::<Order>::new());
    let Some(customers) = job.setting::<String>("customers")? else {
        return orders
            .flat_map(|order, out| out.pair(&order.customer, &(1u64, order.cents)))
            .aggregate(|total, more| *total = (total.0 + more.0, total.1 + more.1))
            .map_pairs(|&customer, &(count, cents)| (customer, count, cents))
            .write(Csv::new());
    };
    let names =
        job.read([customers], Csv::<Customer>::new()).flat_map(|it, out| out.pair(&it.customer, it.name.as_str()));
    orders
        .flat_map(|order, out| out.pair(&order.customer, &(order.id, order.cents)))
        .join(names, |_, &(id, cents), name, out| out.emit(&Named { id, name: name.into(), cents }))
        .write(Csv::new().without_header())
}

fn main() {
    shardmill_sdk::main("typed-jobs", build)
}
