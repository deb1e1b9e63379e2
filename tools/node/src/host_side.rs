//! A task host's own side of its link to the node.

use crate::task_hosts::{ROLE_VARIABLE, adopt};
use shardmill_base::{Result, processes};
use shardmill_rpc::{Credential, Link, serve_calls};
use shardmill_shard::Tokio;
use std::io;
use std::os::fd::AsFd;
use tokio_util::compat::TokioAsyncReadCompatExt;

/// Whether a node started this process as a task host. One that a task starts has another parent.
pub fn is_task_host() -> bool {
    std::env::var(ROLE_VARIABLE).is_ok_and(|node| node == std::os::unix::process::parent_id().to_string())
}

/// Feeds the node's calls to `service`. When the node hangs up, it kills all that it has started.
pub async fn answer_node(service: Link) -> Result<()> {
    let socket = adopt(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?).map_err(io::Error::from)?;
    // What its commands leave behind then counts towards its memory, and can be found after it has died.
    let ours = rustix::process::setsid().and_then(|ours| rustix::process::set_child_subreaper(Some(ours)));
    ours.map_err(io::Error::from)?;
    let _ = serve_calls::<Tokio>(socket.compat(), Credential::CLUSTER, service).await;
    processes::kill_session(std::process::id());
    Ok(())
}
