//! The role that a job's program plays when a node starts it.

use crate::terminal::Terminal;
use futures::StreamExt;
use shardmill_base::buffer::set_pool_limit;
use shardmill_client::Client;
use shardmill_jobs::{Graph, serve_tasks};
use shardmill_node::{MemoryPlan, task_hosts};
use shardmill_rpc::{Link, wire::Request};
use shardmill_session::Control;
use std::sync::Arc;

/// If a node started this process, runs the tasks of `graphs` for it, and exits. Otherwise it returns at once.
pub fn serve_if_task_host(graphs: impl FnOnce() -> Vec<Graph>) {
    if task_hosts::is_task_host() {
        let graphs: Vec<_> = graphs().into_iter().map(Arc::new).collect();
        Terminal::default().run("warn", async |_| {
            let (service, calls) = Link::new();
            let (cluster, node_hangs_up) = task_hosts::answer_node(service).await?;
            let graph_named = move |name: &str| graphs.iter().find(|graph| graph.name() == name).cloned();
            let calls = calls.inspect(|call| {
                if let Request::StartHost(start) = &call.envelope.request {
                    set_pool_limit(MemoryPlan::task_pool_bytes(start.node.slots, start.task_memory as usize));
                }
            });
            tokio::spawn(serve_tasks(calls, Client::new(Control::connect(&cluster)), graph_named, None));
            let _ = node_hangs_up.await;
            Ok(())
        })
    }
}
