//! The role that a job's program plays when a node starts it.

use crate::terminal::Terminal;
use crate::{Job, Result};
use shardmill_base::buffer::set_pool_limit;
use shardmill_client::Client;
use shardmill_jobs::{Surroundings, serve_tasks};
use shardmill_node::{MemoryPlan, answer_node, is_task_host};
use shardmill_rpc::{Link, Trace, wire};
use shardmill_session::{ClusterFile, Control};
use std::sync::Arc;

fn connect(start: &wire::StartHost) -> Result<Client> {
    Trace(start.trace).adopt();
    set_pool_limit(MemoryPlan::task_pool_bytes(start.node.slots, start.task_memory as usize));
    Ok(Client::new(Control::connect(&ClusterFile::parse(start.cluster_file.as_deref().unwrap_or_default())?)))
}

/// If a node started this process, runs the tasks of the jobs that `build` describes, and exits. Otherwise it returns at once.
pub fn serve_if_task_host(build: fn(&Job) -> Result<()>) {
    if is_task_host() {
        Terminal::default().run("warn", async |_| {
            let (service, calls) = Link::new();
            let surroundings = Surroundings {
                build: Box::new(move |recipe| recipe.build(build).map(Arc::new)),
                connect: Box::new(connect),
                directory: std::env::current_dir()?,
                local_output: None,
                attempts: <_>::default(),
            };
            tokio::spawn(serve_tasks(calls, surroundings));
            answer_node(service).await
        })
    }
}
