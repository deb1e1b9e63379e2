//! A shard's io_uring for its disks.
//!
//! glommio's own files take only its own buffers, which cannot leave the shard, so every byte would be copied.
//! This ring works on ours, and wakes glommio through an eventfd.

use futures::channel::oneshot;
use glommio::io::BufferedFile;
use io_uring::{IoUring, squeue};
use rustix::event::{EventfdFlags, eventfd};
use shardmill_base::Budget;
use std::cell::RefCell;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::{io, time::Duration};

const ENTRIES: u32 = 128;
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// Takes an operation's result. Until then it owns all that the kernel may touch.
type Completion = Box<dyn FnOnce(i32)>;

struct Ring {
    queues: IoUring,
    /// One for each operation that is under way, so neither queue can overflow.
    slots: Budget,
    under_way: usize,
}

thread_local! {
    static RING: RefCell<Option<Ring>> = const { RefCell::new(None) };
}

fn with_ring<T>(work: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with_borrow_mut(|ring| work(ring.as_mut().expect("an io_uring shard has started its ring")))
}

impl Ring {
    fn complete(&mut self) {
        for entry in self.queues.completion() {
            // SAFETY: `perform` made the pointer from this type, and the kernel returns each one once.
            let completion = unsafe { Box::<Completion>::from_raw(entry.user_data() as *mut _) };
            completion(entry.result());
            self.under_way -= 1;
        }
    }
}

/// Hands the calling shard's operations their results, for as long as it lasts.
pub(crate) struct Driver {
    _task: glommio::Task<()>,
}

impl Driver {
    pub(crate) fn start() -> io::Result<Self> {
        let (queues, bell) = (IoUring::new(ENTRIES)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        queues.submitter().register_eventfd(bell.as_raw_fd())?;
        RING.set(Some(Ring { queues, slots: Budget::new(ENTRIES as usize), under_way: 0 }));
        // SAFETY: `into_raw_fd` gives up an open descriptor that nothing else owns.
        let bell = unsafe { BufferedFile::from_raw_fd(bell.into_raw_fd()) };
        let _task = glommio::spawn_local(async move {
            loop {
                if bell.read_at(0, size_of::<u64>()).await.is_err() {
                    glommio::timer::sleep(RETRY_INTERVAL).await;
                }
                with_ring(Ring::complete);
            }
        });
        Ok(Self { _task })
    }
}

/// No write may outlast its shard, or it could land after whoever opens the disk next has read it.
impl Drop for Driver {
    fn drop(&mut self) {
        with_ring(|ring| {
            while ring.under_way > 0 {
                let _ = ring.queues.submit_and_wait(1);
                ring.complete();
            }
        });
    }
}

/// Runs one operation, and returns its count of bytes. If the caller stops waiting, `held` is kept until it has ended.
///
/// # Safety
///
/// `held` must own the descriptor and the memory that `operation` names, and moving it must not move that memory.
pub(crate) async unsafe fn perform<T: 'static>(operation: squeue::Entry, held: T) -> io::Result<(usize, T)> {
    let slot = with_ring(|ring| ring.slots.clone()).reserve(1).await;
    let (done, outcome) = oneshot::channel();
    let completion: Completion = Box::new(move |result| drop((done.send((result, held)), slot)));
    let operation = operation.user_data(Box::into_raw(Box::new(completion)) as u64);
    with_ring(|ring| {
        ring.under_way += 1;
        // SAFETY: the caller's promise, and `held` is freed only by the completion.
        unsafe { ring.queues.submission().push(&operation) }.expect("it has a slot");
    });
    // The kernel may be short of memory for a moment. The entry stays queued.
    while with_ring(|ring| ring.queues.submit().is_err() || !ring.queues.submission().is_empty()) {
        glommio::timer::sleep(RETRY_INTERVAL).await;
    }
    let (result, held) = outcome.await.expect("a completion is never dropped");
    Ok((usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?, held))
}
