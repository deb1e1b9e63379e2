//! Task hosts as child processes. A host's standard input is a socket, which carries the node's calls.

use crate::programs::Programs;
use crate::task_user::{TaskUser, make_passage};
use bytesize::ByteSize;
use futures::FutureExt;
use futures::future::BoxFuture;
use shardmill_base::limits::{JOB_LOG_BYTES_MAX, KIB, MIB};
use shardmill_base::{Context, ErrorKind, Result, Tail, Token, processes};
use shardmill_client::{Client, local::Scratch};
use shardmill_coordinator::{HostProcess, Launcher, TaskHost};
use shardmill_rpc::{Calls, Credential, Keyring, Link, carry_calls, wire};
use shardmill_session::{ClusterFile, Control};
use shardmill_shard::Tokio;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::{fs::DirBuilderExt, net::UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::Notify;
use tokio_util::compat::TokioAsyncReadCompatExt;

pub const ROLE_VARIABLE: &str = "SHARDMILL_TASK_HOST";
/// The rest of a node's environment may hold its secrets.
const INHERITED: [&str; 7] = ["PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "RUST_BACKTRACE", "SHARDMILL_LOG"];
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// For code, stacks and an interpreter or two, on top of one and a half times what the tasks were given.
const MEMORY_ALLOWANCE: u64 = 128 * MIB as u64;
/// A program that was just written is busy while another thread's child has yet to close it.
const BUSY_RETRIES: u32 = 20;
const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// A host that writes without pause must not keep the thread that reads it.
const READS_AT_ONCE: usize = 16;

pub(crate) struct Processes {
    cluster: ClusterFile,
    keyring: Keyring,
    user: Option<TaskUser>,
    control: Control,
    programs: Programs,
    /// Each host works in a directory below it.
    directory: PathBuf,
    _scratch: Option<Scratch>,
}

struct Process {
    errors: pipe::Receiver,
    tail: Mutex<Tail>,
    memory_max: AtomicU64,
    killed: Notify,
}

pub fn adopt(socket: UnixStream) -> Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    Ok(tokio::net::UnixStream::from_std(socket)?)
}

impl Process {
    /// Reads what is there, whether or not the runtime has heard of it. Fails as `WouldBlock` once there is no more.
    fn drain(&self) -> io::Result<bool> {
        let (mut tail, mut buffer) = (self.tail.lock().unwrap(), [0; 4 * KIB]);
        for _ in 0..READS_AT_ONCE {
            match rustix::io::read(&self.errors, &mut buffer)? {
                0 => return Ok(false),
                length => tail.push(&buffer[..length]),
            }
        }
        Ok(true)
    }

    /// Returns how the host ended. Nothing that it started outlives it.
    async fn keep(&self, mut child: Child, socket: tokio::net::UnixStream, calls: Calls) -> String {
        let id = child.id().expect("it has not been waited for");
        let follow_errors = async {
            while self.errors.readable().await.is_ok() && !matches!(self.errors.try_io(|| self.drain()), Ok(false)) {
                tokio::task::yield_now().await;
            }
            std::future::pending().await
        };
        let outgrow = async {
            loop {
                tokio::time::sleep(MEMORY_CHECK_INTERVAL).await;
                let (used, limit) = (processes::family_memory(id), self.memory_max.load(Relaxed));
                if used > limit {
                    let [used, limit] = [used, limit].map(ByteSize);
                    return format!("was killed for using {used} of memory, over its limit of {limit} (see --memory)");
                }
            }
        };
        let cause = tokio::select! {
            () = carry_calls::<Tokio>(socket.compat(), "the task host", calls) => None,
            () = self.killed.notified() => None,
            cause = outgrow => Some(cause),
            never = follow_errors => never,
        };
        // A host that has died keeps the status that it died with.
        let _ = child.start_kill();
        processes::kill_session(id);
        let status = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        cause.unwrap_or(format!("ended with {status}"))
    }
}

impl HostProcess for Process {
    fn with_errors(&self, read: &mut dyn FnMut(&Tail)) {
        let _ = self.drain();
        read(&self.tail.lock().unwrap());
    }

    fn limit_memory(&self, bytes: u64) {
        self.memory_max.store(bytes + bytes / 2 + MEMORY_ALLOWANCE, Relaxed);
    }

    fn kill(&self) {
        self.killed.notify_one();
    }
}

impl Processes {
    /// It keeps programs and hosts' files below `directory`.
    pub fn new(
        cluster: ClusterFile,
        keyring: Keyring,
        control: Control,
        directory: PathBuf,
        user: Option<TaskUser>,
    ) -> Result<Self> {
        let (directory, _scratch) = match user {
            Some(user) => user.directory(directory)?,
            None => (directory, None),
        };
        let _ = std::fs::remove_dir_all(directory.join("hosts"));
        let programs = Programs::new(Client::new(control.clone()), directory.join("programs"));
        Ok(Self { cluster, keyring, user, control, programs, directory: directory.join("hosts"), _scratch })
    }

    async fn start(&self, program: &Path) -> Result<TaskHost> {
        let directory = self.directory.join(format!("{:x}", fastrand::u64(..)));
        let ((ours, theirs), (errors, errors_writer)) = (UnixStream::pair()?, io::pipe()?);
        make_passage(&self.directory)?;
        std::fs::DirBuilder::new().mode(0o700).create(&directory)?;
        let mut command = Command::new(program);
        if let Some(user) = self.user {
            user.give(&directory)?;
            command.uid(user.user).gid(user.group);
        }
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| INHERITED.iter().any(|it| name == it)));
        command
            .env(ROLE_VARIABLE, std::process::id().to_string())
            .env("TMPDIR", &directory)
            .env("HOME", std::env::home_dir().filter(|_| self.user.is_none()).as_ref().unwrap_or(&directory))
            .current_dir(&directory)
            .kill_on_drop(true);
        command.stdin(OwnedFd::from(theirs)).stdout(errors_writer.try_clone()?).stderr(errors_writer);
        let mut child = command.spawn();
        for _ in 0..BUSY_RETRIES {
            if child.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ExecutableFileBusy) {
                tokio::time::sleep(BUSY_PAUSE).await;
                child = command.spawn();
            }
        }
        let child = child
            .inspect_err(|_| _ = std::fs::remove_dir(&directory))
            .map_err(|cause| ErrorKind::Other.because(cause))?;
        let process = Arc::new(Process {
            errors: pipe::Receiver::from_owned_fd(errors.into())?,
            tail: Mutex::new(Tail::new(JOB_LOG_BYTES_MAX)),
            memory_max: u64::MAX.into(),
            killed: Notify::new(),
        });
        let (kept, socket, (link, calls)) = (process.clone(), adopt(ours)?, Link::new());
        let exit = tokio::spawn(async move {
            let ending = kept.keep(child, socket, calls).await;
            tokio::task::spawn_blocking(|| std::fs::remove_dir_all(directory));
            ending
        });
        Ok(TaskHost { link, exit: exit.map(Result::unwrap_or_default).boxed().shared(), process: Some(process) })
    }
}

impl Launcher for Processes {
    fn launch<'a>(&'a self, program: Option<&'a wire::Program>) -> BoxFuture<'a, Result<TaskHost>> {
        let launch = async move {
            match program {
                Some(program) => self.start(&self.programs.path(program).await?).await,
                // This is the running executable even after an upgrade has replaced its file.
                None => self.start("/proc/self/exe".as_ref()).await,
            }
        };
        launch.map(|started| started.context(|| "cannot start the job's program")).boxed()
    }

    fn cluster_file(&self, job: Token) -> Option<String> {
        let secrets = self.keyring.generations().clone();
        let credential = secrets.credential(&Credential::of_job(job));
        let mut file = self.cluster.with_secrets(secrets).with_credential(credential);
        file.control = self.control.members();
        Some(file.to_text())
    }

    fn cached_programs(&self) -> Vec<u64> {
        self.programs.marks()
    }
}
