//! Starts a shard: one thread with its own single-threaded runtime.

use crate::ring;
use glommio::LocalExecutorBuilder;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use std::{cell::Cell, fmt, io, sync::mpsc, thread, time::Duration};

/// glommio goes to sleep with tasks ready to run if it is due to preempt just as it is about to start them.
/// That is rare with its default time slice, and a timer this short ends the nap.
const WAKE_INTERVAL: Duration = Duration::from_millis(20);

/// What a shard runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// glommio, with io_uring.
    Uring,
    /// tokio, with epoll and a pool of threads for the disk.
    Portable,
}

thread_local! {
    static BACKEND: Cell<Backend> = const { Cell::new(Backend::Portable) };
}

/// Says why this process may not use io_uring.
pub fn check_uring() -> Result<(), String> {
    let made = LocalExecutorBuilder::default().io_memory(0).make();
    made.map(drop).map_err(|cause| cause.to_string().lines().next().unwrap_or_default().into())
}

impl Backend {
    /// io_uring where this process may use it. Otherwise the portable backend, with one log line.
    pub fn detect() -> Self {
        match check_uring() {
            Ok(()) => Self::Uring,
            Err(cause) => {
                tracing::warn!("io_uring is not available, so shards use the portable backend: {cause}");
                Self::Portable
            }
        }
    }

    pub(crate) fn current() -> Self {
        BACKEND.get()
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Uring => "uring",
            Self::Portable => "portable",
        })
    }
}

/// The cores that this process may run on.
pub fn allowed_cores() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect())
}

/// A running shard. It ends when its main future does.
pub struct Shard(thread::JoinHandle<()>);

impl Shard {
    /// Runs `main` on a new thread, pinned to `core` if one is given.
    pub fn start<F: Future<Output = ()>>(
        name: &str,
        backend: Backend,
        core: Option<usize>,
        main: impl FnOnce() -> F + Send + 'static,
    ) -> io::Result<Self> {
        let (started, outcome) = mpsc::channel();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let report = |result| drop(started.send(result));
            let main = async {
                report(Ok(()));
                main().await
            };
            if let Err(error) = run(backend, core, main) {
                report(Err(error));
            }
        })?;
        outcome.recv().map_err(|_| io::Error::other("the shard's runtime panicked"))??;
        Ok(Self(thread))
    }

    pub fn join(self) {
        // The panic hook has reported any panic already.
        let _ = self.0.join();
    }
}

fn run(backend: Backend, core: Option<usize>, main: impl Future<Output = ()>) -> io::Result<()> {
    BACKEND.set(backend);
    if let Some(core) = core {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only)?;
    }
    match backend {
        Backend::Uring => LocalExecutorBuilder::default().io_memory(0).make()?.run(async {
            let _driver = ring::Driver::start()?;
            let _alarm = glommio::spawn_local(async {
                loop {
                    glommio::timer::sleep(WAKE_INTERVAL).await;
                }
            });
            main.await;
            Ok(())
        }),
        Backend::Portable => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            tokio::task::LocalSet::new().block_on(&runtime, main);
            Ok(())
        }
    }
}

/// The processor time that this process has used, in all its threads.
pub fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
