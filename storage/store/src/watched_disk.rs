//! A disk whose every operation is timed, and which is never trusted again once it has failed.

use bytes::Bytes;
use shardmill_base::Buffer;
use shardmill_shard::{Disk, DiskFile, Io};
use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, io, ops::Range, rc::Rc};

/// How long a slow operation is held against its disk. Traffic has left it meanwhile, so nothing else would tell.
const GRUDGE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Watch {
    /// When each unfinished operation began, in that order.
    unfinished: RefCell<BTreeMap<u64, Instant>>,
    operations: Cell<u64>,
    /// The longest recent operation, and when it ended.
    slowest: Cell<Option<(Duration, Instant)>>,
    failure: RefCell<Option<String>>,
    /// The failure is one that no restart mends.
    pub is_distrusted: Cell<bool>,
}

struct Timer<'a>(&'a Watch, u64);

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let (began, now) = (self.0.unfinished.borrow_mut().remove(&self.1).expect("it began"), Instant::now());
        if self.0.slowest.get().is_none_or(|(took, ended)| took <= now - began || now - ended > GRUDGE) {
            self.0.slowest.set(Some((now - began, now)));
        }
    }
}

impl Watch {
    pub fn latency(&self) -> Duration {
        let recent = self.slowest.get().filter(|(_, ended)| ended.elapsed() < GRUDGE).map(|(took, _)| took);
        recent.max(self.unfinished.borrow().values().next().map(Instant::elapsed)).unwrap_or_default()
    }

    fn distrust(&self, cause: impl std::fmt::Display) {
        self.is_distrusted.set(true);
        self.fail(cause);
    }

    /// Stops writes until the next start.
    pub fn fail(&self, cause: impl std::fmt::Display) {
        self.failure.borrow_mut().get_or_insert_with(|| {
            tracing::error!(%cause, "a disk has failed, and takes no more writes");
            cause.to_string()
        });
    }

    pub fn check(&self) -> io::Result<()> {
        self.failure
            .borrow()
            .as_ref()
            .map_or(Ok(()), |cause| Err(io::Error::other(format!("its disk has failed: {cause}"))))
    }

    fn time<'a, T: 'a>(&'a self, operation: Io<'a, T>) -> Io<'a, T> {
        Box::pin(async move {
            let timer = Timer(self, self.operations.replace(self.operations.get() + 1));
            self.unfinished.borrow_mut().insert(timer.1, Instant::now());
            operation.await
        })
    }

    /// A write that fails for any cause but space fails the disk.
    fn write<'a, T: 'a>(&'a self, operation: Io<'a, T>) -> Io<'a, T> {
        Box::pin(async move {
            self.check()?;
            self.time(operation).await.inspect_err(|cause| {
                use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
                if !matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge) {
                    self.distrust(format!("a write failed: {cause}"));
                }
            })
        })
    }

    /// After one sync fails the kernel may have dropped the writes, so no later one proves anything.
    fn sync<'a>(&'a self, operation: Io<'a, ()>) -> Io<'a, ()> {
        Box::pin(async move {
            self.time(operation).await.unwrap_or_else(|cause| self.distrust(format!("a sync failed: {cause}")));
            self.check()
        })
    }
}

pub struct Watched<T>(pub T, pub Rc<Watch>);

impl Disk for Watched<Box<dyn Disk>> {
    fn list(&self) -> Io<'_, Vec<String>> {
        self.1.time(self.0.list())
    }

    fn open<'a>(&'a self, name: &'a str) -> Io<'a, Rc<dyn DiskFile>> {
        let opened = self.1.time(self.0.open(name));
        Box::pin(async { Ok(Rc::new(Watched(opened.await?, self.1.clone())) as Rc<dyn DiskFile>) })
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        self.0.remove(name)
    }

    fn sync_names(&self) -> Io<'_, ()> {
        self.1.sync(self.0.sync_names())
    }

    fn free_bytes(&self) -> Io<'_, u64> {
        self.1.time(self.0.free_bytes())
    }
}

impl DiskFile for Watched<Rc<dyn DiskFile>> {
    fn length(&self) -> Io<'_, u64> {
        self.0.length()
    }

    fn read(&self, offset: u64, length: usize) -> Io<'_, Buffer> {
        self.1.time(self.0.read(offset, length))
    }

    fn write(&self, offset: u64, pieces: Vec<Bytes>) -> Io<'_, ()> {
        self.1.write(self.0.write(offset, pieces))
    }

    fn sync(&self) -> Io<'_, ()> {
        self.1.sync(self.0.sync())
    }

    fn allocate(&self, range: Range<u64>) -> Io<'_, ()> {
        self.1.write(self.0.allocate(range))
    }

    fn deallocate(&self, range: Range<u64>) -> Io<'_, ()> {
        self.0.deallocate(range)
    }
}
