//! The redb database under Raft's log. One thread writes it, and changes that arrive together share a sync.

use crate::raft::{decode, encode};
use redb::backends::InMemoryBackend;
use redb::{ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use rustix::fs::{FallocateFlags, fallocate};
use serde::de::DeserializeOwned;
use shardmill_base::check_version;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock, mpsc};
use std::{io, time::Duration};

/// In a member's directory.
pub const DATABASE_FILE: &str = "raft.redb";
const FORMAT_VERSION: u32 = 1;
const CACHE_BYTES: usize = 4 << 20;
/// Held while the disk has room, and given up when something else has filled it, so that deletes can still be logged.
const BALLAST_BYTES: u64 = 8 << 20;
const FULL_DISK_PAUSE: Duration = Duration::from_millis(250);
/// Removing a long log at once would hold up the entries behind it.
const PURGES_PER_COMMIT: usize = 256;

pub const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");

pub enum Change {
    Append(Vec<(u64, Arc<[u8]>)>),
    Set(&'static str, Vec<u8>),
    TruncateFrom(u64),
    /// Lets later commits remove the entries below this index.
    PurgeBelow(u64),
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

struct Shared {
    /// Empty while it is opened anew, which redb needs after a failed write.
    database: RwLock<Option<redb::Database>>,
    directory: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Database {
    shared: Arc<Shared>,
    changes: mpsc::Sender<(Change, Done)>,
}

fn open(directory: Option<&Path>) -> Result<redb::Database, redb::Error> {
    let mut builder = redb::Database::builder();
    builder.set_cache_size(CACHE_BYTES);
    Ok(match directory {
        Some(directory) => builder.create(directory.join(DATABASE_FILE))?,
        None => builder.create_with_backend(InMemoryBackend::new())?,
    })
}

impl Database {
    /// Without a directory, it lives in memory.
    pub async fn open(directory: Option<&Path>) -> io::Result<Self> {
        let database = RwLock::new(Some(open(directory).map_err(io::Error::other)?));
        let (shared, (changes, queued)) =
            (Arc::new(Shared { database, directory: directory.map(Into::into) }), mpsc::channel());
        let writer = shared.clone();
        std::thread::Builder::new().name("raft-log".into()).spawn(move || writer.write_all(&queued))?;
        let database = Self { shared, changes };
        match database.get::<u32>("format") {
            Ok(Some(format)) => check_version("its log", format, FORMAT_VERSION)?,
            Ok(None) => database.change(Change::Set("format", encode(&FORMAT_VERSION))).await?,
            Err(error) => return Err(error),
        }
        directory.map_or(Ok(()), |directory| File::open(directory)?.sync_all())?;
        Ok(database)
    }

    pub fn read<T>(&self, read: impl FnOnce(ReadTransaction) -> Result<T, redb::Error>) -> io::Result<T> {
        let database = self.shared.database.read().unwrap();
        let database = database.as_ref().ok_or_else(|| io::Error::other("the log cannot be opened"))?;
        read(database.begin_read().map_err(io::Error::other)?).map_err(io::Error::other)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> io::Result<Option<T>> {
        let read = |transaction: ReadTransaction| match transaction.open_table(VALUES) {
            Err(redb::TableError::TableDoesNotExist(_)) => Ok(None),
            values => Ok(values?.get(key)?.map(|value| decode(value.value()))),
        };
        self.read(read)?.transpose()
    }

    /// Changes are made in order. `done` is called once this one is durable.
    pub fn queue(&self, change: Change, done: impl FnOnce(io::Result<()>) + Send + 'static) {
        self.changes.send((change, Box::new(done))).expect("the writer outlives its senders");
    }

    pub async fn change(&self, change: Change) -> io::Result<()> {
        let (done, outcome) = tokio::sync::oneshot::channel();
        self.queue(change, |result| drop(done.send(result)));
        outcome.await.map_err(io::Error::other)?
    }
}

impl Shared {
    fn write_all(&self, queued: &mpsc::Receiver<(Change, Done)>) {
        let (mut has_ballast, mut purge_below) = (None, 0);
        while let Ok(first) = queued.recv() {
            let (changes, waiters): (Vec<_>, Vec<_>) = [first].into_iter().chain(queued.try_iter()).unzip();
            let outcome = loop {
                self.trim_ballast(&mut has_ballast);
                match self.commit(&changes, &mut purge_below) {
                    Err(redb::Error::Io(error)) if error.kind() == io::ErrorKind::StorageFull => {
                        self.outwait_full_disk()
                    }
                    outcome => break outcome,
                }
            };
            waiters
                .into_iter()
                .for_each(|done| done(outcome.as_ref().copied().map_err(|it| io::Error::other(it.to_string()))));
        }
    }

    fn commit(&self, changes: &[Change], purge_below: &mut u64) -> Result<(), redb::Error> {
        let full = || io::Error::from(io::ErrorKind::StorageFull);
        let database = self.database.read().unwrap();
        let transaction: WriteTransaction = database.as_ref().ok_or_else(full)?.begin_write()?;
        let mut log = transaction.open_table(LOG)?;
        for change in changes {
            match change {
                Change::Append(rows) => {
                    rows.iter().try_for_each(|(index, entry)| log.insert(index, &**entry).map(drop))?
                }
                Change::Set(key, value) => drop(transaction.open_table(VALUES)?.insert(key, &value[..])?),
                Change::TruncateFrom(first) => log.retain_in(*first.., |_, _| false)?,
                Change::PurgeBelow(end) => *purge_below = *end,
            }
        }
        if *purge_below > 0 {
            let first = log.first()?.map_or(u64::MAX, |(index, _)| index.value());
            let end = first.saturating_add((PURGES_PER_COMMIT + 2 * changes.len()) as u64).min(*purge_below);
            log.retain_in(..end, |_, _| false)?;
            if end == *purge_below {
                *purge_below = 0;
            }
        }
        drop(log);
        Ok(transaction.commit()?)
    }

    fn trim_ballast(&self, has_ballast: &mut Option<bool>) {
        let Some((directory, space)) = self.directory.as_ref().and_then(|it| Some((it, rustix::fs::statvfs(it).ok()?)))
        else {
            return;
        };
        let wants = space.f_bavail * space.f_frsize
            > if *has_ballast == Some(false) { 3 * BALLAST_BYTES } else { BALLAST_BYTES / 8 };
        if has_ballast.replace(wants) != Some(wants) {
            let path = directory.join("ballast");
            let claim = || fallocate(File::create(&path).ok()?, FallocateFlags::empty(), 0, BALLAST_BYTES).ok();
            let _ = if wants { claim() } else { fs::remove_file(&path).ok() };
        }
    }

    fn outwait_full_disk(&self) {
        tracing::error!("the control plane's disk is full, so changes wait until something frees space there");
        let mut database = self.database.write().unwrap();
        *database = None;
        *database = open(self.directory.as_deref()).ok();
        drop(database);
        std::thread::sleep(FULL_DISK_PAUSE);
    }
}
