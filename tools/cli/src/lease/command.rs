//! Runs the user's command once, under a keeper, for as long as a lease is held.

use super::keeper;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, getpgrp, kill_process_group};
use shardmill_base::{Context, Result};
use shardmill_session::{Control, FENCE_VARIABLE, Hold};
use std::io::{self, IsTerminal};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::{ffi::OsString, path::PathBuf, time::Duration};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// How long a command has to stop after a signal to this process.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

pub struct UserCommand {
    pub words: Vec<OsString>,
    pub cluster_file: PathBuf,
    /// Whether it may have the terminal, and so take Ctrl-C for itself.
    pub may_interact: bool,
    /// Gives the signal that tells this process to stop.
    pub stop: Shared<BoxFuture<'static, i32>>,
}

pub enum Ending {
    Exited(i32),
    /// The keeper has said why.
    NotStarted(i32),
    Lost,
}

impl UserCommand {
    pub fn is_in_foreground(&self) -> bool {
        // In a pipeline, a pager may want the terminal.
        self.may_interact && io::stdout().is_terminal() && rustix::termios::tcgetpgrp(io::stdin()) == Ok(getpgrp())
    }

    fn start_keeper(&self, fenced: &Control) -> io::Result<(tokio::process::Child, tokio::net::UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let fences = Vec::from_iter(fenced.fences().map(|fence| fence.0.to_string())).join(",");
        let keeper = tokio::process::Command::new("/proc/self/exe")
            .arg0(keeper::NAME)
            .args([theirs.as_raw_fd().to_string(), self.is_in_foreground().to_string()])
            .args(&self.words)
            .env(FENCE_VARIABLE, fences)
            .env("SHARDMILL_CLUSTER", &self.cluster_file)
            .process_group(0)
            .spawn()?;
        ours.set_nonblocking(true)?;
        Ok((keeper, tokio::net::UnixStream::from_std(ours)?))
    }

    /// Dropping the future has the keeper end the command too.
    pub async fn run(&self, fenced: &Control, hold: &Hold) -> Result<Ending> {
        let (mut keeper, mut socket) = self.start_keeper(fenced).context(|| "cannot start the command's keeper")?;
        let (mut from_keeper, mut to_keeper) = socket.split();
        let steer = async {
            let (mut deadline, mut stop) = (hold.deadline(), self.stop.clone().fuse());
            while let Some(known) = deadline {
                let _ = to_keeper.write_u64_le(known.as_micros() as u64).await;
                tokio::select! {
                    next = hold.next_deadline(known) => deadline = next,
                    signal = &mut stop => drop(to_keeper.write_u64_le(signal as u64).await),
                }
            }
        };
        let mut group = None;
        let follow = async {
            group = from_keeper.read_i32_le().await.ok().and_then(Pid::from_raw);
            keeper.wait().await
        };
        tokio::select! {
            () = steer => {}
            _ = follow => {}
            () = self.stop.clone().then(|_| tokio::time::sleep(STOP_PATIENCE)) => {}
        }
        drop(socket);
        let status = keeper.wait().await?;
        if status.code().is_none() {
            // The keeper was killed, and only the command itself has gone with it.
            group.map(|group| kill_process_group(group, Signal::KILL));
        }
        Ok(match (keeper::exit_code(status), self.stop.clone().now_or_never()) {
            (keeper::LOST, _) if !hold.is_held() => Ending::Lost,
            (keeper::LOST, Some(signal)) => Ending::Exited(128 + signal),
            (code, _) if group.is_none() => Ending::NotStarted(code),
            (code, _) => Ending::Exited(code),
        })
    }
}
