//! Task hosts as child processes. A host's standard input is a socket: first its cluster file, then the node's calls.

use futures::FutureExt;
use shardmill_base::{Context, Error, Result};
use shardmill_coordinator::{Launcher, TaskHost};
use shardmill_rpc::{Credential, Link, carry_calls, serve_calls};
use shardmill_session::{ClusterFile, Control};
use shardmill_shard::Tokio;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use tokio::io::AsyncReadExt;
use tokio_util::compat::TokioAsyncReadCompatExt;

const ROLE_VARIABLE: &str = "SHARDMILL_TASK_HOST";

fn adopt(socket: UnixStream) -> Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    Ok(tokio::net::UnixStream::from_std(socket)?)
}

/// Each host gets a credential of its job's own, never the node's.
pub(crate) fn launcher(cluster: ClusterFile, control: Control) -> Launcher {
    Box::new(move |job, program| {
        let launch = || {
            let mut file = cluster.for_principal(&Credential::of_job(job));
            file.control = control.members();
            let file = file.to_text();
            let (mut ours, theirs) = UnixStream::pair()?;
            ours.write_all(&[&(file.len() as u32).to_le_bytes(), file.as_bytes()].concat())?;
            let mut command = tokio::process::Command::new(program);
            command
                .env(ROLE_VARIABLE, "1")
                .env_remove("SHARDMILL_CLUSTER")
                .env_remove(shardmill_session::FENCE_VARIABLE)
                .stdin(OwnedFd::from(theirs))
                .kill_on_drop(true);
            let (mut child, socket, (link, calls)) = (command.spawn()?, adopt(ours)?.compat(), Link::new());
            let exit = tokio::spawn(async move {
                carry_calls::<Tokio>(socket, "the task host", calls).await;
                // A host that has died keeps the status that it died with.
                let _ = child.start_kill();
                child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string())
            });
            Ok::<_, Error>(TaskHost { link, exit: exit.map(Result::unwrap_or_default).boxed().shared() })
        };
        launch().context(|| format!("cannot start {program} as a task host"))
    })
}

/// Whether a node started this process as a task host.
pub fn is_task_host() -> bool {
    std::env::var_os(ROLE_VARIABLE).is_some()
}

/// The host's side: its cluster file, and a future that feeds the node's calls to `service` until the node hangs up.
pub async fn answer_node(service: Link) -> Result<(ClusterFile, impl Future<Output = Result<()>>)> {
    let mut socket = adopt(std::io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let (length, mut file) = (socket.read_u32_le().await?, String::new());
    (&mut socket).take(length.into()).read_to_string(&mut file).await?;
    Ok((ClusterFile::parse(&file)?, serve_calls::<Tokio>(socket.compat(), Credential::CLUSTER, service)))
}
