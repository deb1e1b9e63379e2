//! Raft's log, vote and snapshot, in one redb database.

use crate::raft::{Types, decode, encode};
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use redb::backends::InMemoryBackend;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use serde::de::DeserializeOwned;
use std::ops::{Bound, RangeBounds};
use std::{io, path::Path, sync::Arc};

const FORMAT_VERSION: u32 = 1;
const CACHE_BYTES: usize = 16 << 20;
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");

#[derive(Clone)]
pub struct LogStore(Arc<Database>);

impl LogStore {
    /// Without a path, the log lives in memory.
    pub async fn open(path: Option<&Path>) -> io::Result<Self> {
        let database = match path {
            Some(path) => Database::builder().set_cache_size(CACHE_BYTES).create(path),
            None => Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(InMemoryBackend::new()),
        };
        let store = Self(Arc::new(database.map_err(io::Error::other)?));
        store
            .change(|transaction| {
                transaction.open_table(LOG)?;
                let mut values = transaction.open_table(VALUES)?;
                if values.get("format")?.is_none() {
                    values.insert("format", &encode(&FORMAT_VERSION)[..])?;
                }
                Ok(())
            })
            .await?;
        match store.get("format")?.unwrap_or(0) {
            FORMAT_VERSION => Ok(store),
            other => {
                Err(io::Error::other(format!("it has format version {other}, and this release reads {FORMAT_VERSION}")))
            }
        }
    }

    /// Returns once the change is durable.
    async fn change(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), redb::Error> + Send + 'static,
    ) -> io::Result<()> {
        let database = self.0.clone();
        let commit = move || {
            let transaction = database.begin_write()?;
            change(&transaction)?;
            Ok::<_, redb::Error>(transaction.commit()?)
        };
        tokio::task::spawn_blocking(commit).await?.map_err(io::Error::other)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> io::Result<Option<T>> {
        let read = || {
            Ok::<_, redb::Error>(self.0.begin_read()?.open_table(VALUES)?.get(key)?.map(|value| decode(value.value())))
        };
        read().map_err(io::Error::other)?.transpose()
    }

    pub async fn set(&self, key: &'static str, value: Vec<u8>) -> io::Result<()> {
        self.change(move |transaction| Ok(transaction.open_table(VALUES)?.insert(key, &value[..]).map(drop)?)).await
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64>>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>> {
        let range: (Bound<u64>, Bound<u64>) = (range.start_bound().cloned(), range.end_bound().cloned());
        let read = || -> Result<Vec<_>, redb::Error> {
            self.0.begin_read()?.open_table(LOG)?.range(range)?.map(|row| Ok(decode(row?.1.value())?)).collect()
        };
        read().map_err(io::Error::other)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.get("vote")
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let read = || {
            Ok::<_, redb::Error>(self.0.begin_read()?.open_table(LOG)?.last()?.map(|(_, entry)| decode(entry.value())))
        };
        let last: Option<EntryOf<Types>> = read().map_err(io::Error::other)?.transpose()?;
        let last_purged_log_id = self.get("purged")?;
        Ok(LogState { last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id), last_purged_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.set("vote", encode(vote)).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let rows: Vec<_> = entries.into_iter().map(|entry| (entry.log_id.index, encode(&entry))).collect();
        self.change(move |transaction| {
            let mut log = transaction.open_table(LOG)?;
            Ok(rows.iter().try_for_each(|(index, entry)| log.insert(index, &entry[..]).map(drop))?)
        })
        .await?;
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index + 1);
        self.change(move |transaction| Ok(transaction.open_table(LOG)?.retain_in(first.., |_, _| false)?)).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.change(move |transaction| {
            transaction.open_table(VALUES)?.insert("purged", &encode(&last)[..])?;
            Ok(transaction.open_table(LOG)?.retain_in(..=last.index, |_, _| false)?)
        })
        .await
    }
}
