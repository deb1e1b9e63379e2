//! `shardmill cluster`.

use crate::table::align;
use bytesize::ByteSize;
use serde_json::json;
use shardmill_base::{ErrorKind, NodeId, Result};
use shardmill_rpc::wire;
use shardmill_sdk::terminal::Terminal;
use shardmill_session::Control;
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the nodes and what they hold
    Status,
    /// Wait until enough nodes are up
    Wait {
        #[arg(long, value_name = "N")]
        nodes: usize,
        #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
}

fn live(status: &wire::Status) -> usize {
    status.nodes.iter().filter(|node| node.live).count()
}

pub async fn wait_for_nodes(control: &Control, count: usize) -> Result<wire::Status> {
    loop {
        match control.call(wire::GetStatus {}).await {
            Ok(status) if live(&status) >= count => return Ok(status),
            Err(error) if error.kind != ErrorKind::Unreachable => return Err(error),
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

pub async fn run(command: Command, terminal: &Terminal) -> Result<()> {
    let status = match command {
        Command::Status => terminal.client()?.control().call(wire::GetStatus {}).await?,
        Command::Wait { nodes, timeout } => {
            let wait = async {
                loop {
                    match terminal.client() {
                        // `up` writes the file only when it is ready.
                        Err(missing) if missing.kind == ErrorKind::NotFound => tokio::time::sleep(POLL_INTERVAL).await,
                        client => return wait_for_nodes(client?.control(), nodes).await,
                    }
                }
            };
            let Ok(status) = tokio::time::timeout(timeout, wait).await else {
                terminal.cluster_file()?;
                let timeout = humantime::format_duration(timeout);
                return Err(ErrorKind::Unreachable
                    .because(format!("{nodes} nodes were not up within {timeout}; see `shardmill cluster status`")));
            };
            status?
        }
    };
    show(status, terminal)
}

fn show(mut status: wire::Status, terminal: &Terminal) -> Result<()> {
    status.nodes.sort_by(|a, b| a.node.address.cmp(&b.node.address));
    let as_json = |it: &wire::NodeStatus| {
        json!({
            "id": NodeId(it.node.id).to_string(), "address": it.node.address, "live": it.live, "rack": it.node.rack,
            "pool": it.node.pool, "io": it.node.backend, "shards": it.node.shards, "pid": it.node.pid,
            "blocks": it.blocks, "used_bytes": it.used_bytes, "free_bytes": it.free_bytes,
        })
    };
    let as_row = |it: &wire::NodeStatus| {
        let (node, state) = (&it.node, if it.live { "up" } else { "down" });
        let cells: [&dyn ToString; 10] = [
            &NodeId(node.id),
            &node.address,
            &state,
            &node.rack,
            &node.pool,
            &node.backend,
            &node.shards,
            &it.blocks,
            &ByteSize(it.used_bytes),
            &ByteSize(it.free_bytes),
        ];
        cells.map(ToString::to_string)
    };
    let wire::Status { nodes, files, blocks, running_jobs } = &status;
    let header =
        ["NODE", "ADDRESS", "STATE", "RACK", "POOL", "IO", "SHARDS", "BLOCKS", "USED", "FREE"].map(String::from);
    let mut lines = align([header].into_iter().chain(nodes.iter().map(as_row)));
    lines.push(format!(
        "nodes up: {} of {}, files: {files}, blocks: {blocks}, running jobs: {running_jobs}",
        live(&status),
        nodes.len()
    ));
    let nodes: Vec<_> = nodes.iter().map(as_json).collect();
    terminal.report(&json!({ "nodes": nodes, "files": files, "blocks": blocks, "running_jobs": running_jobs }), lines)
}
