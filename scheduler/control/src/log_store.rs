//! Raft's log and vote. The latest entries are also in memory, so they can be sent and applied while they are synced.

use crate::database::{Change, Database, LOG};
use crate::raft::{Types, decode, encode};
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use redb::ReadableTable;
use shardmill_rpc::Secret;
use std::collections::VecDeque;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Mutex};
use std::{io, path::Path};

const TAIL_BYTES: usize = 1 << 20;
/// One message to a follower holds about this much.
const BATCH_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Tail {
    /// With no gap, and up to the log's end.
    entries: VecDeque<(u64, Arc<[u8]>)>,
    bytes: usize,
    /// The database may still have entries below this. They are purged.
    first_index: u64,
}

#[derive(Clone)]
pub struct LogStore {
    database: Database,
    tail: Arc<Mutex<Tail>>,
}

impl LogStore {
    /// Without a directory, the log lives in memory.
    pub async fn open(directory: Option<&Path>) -> io::Result<Self> {
        let database = Database::open(directory).await?;
        let first_index = database.get::<LogIdOf<Types>>("purged")?.map_or(0, |last| last.index + 1);
        database.queue(Change::PurgeBelow(first_index), drop);
        Ok(Self { database, tail: Arc::new(Mutex::new(Tail { first_index, ..Tail::default() })) })
    }

    /// Drawn with the log and lost with it, so that a member which has forgotten its votes never passes for itself.
    pub async fn member_id(&self) -> io::Result<u64> {
        if let Some(id) = self.database.get("member")? {
            return Ok(id);
        }
        let id = Secret::random_number();
        self.database.change(Change::Set("member", encode(&id))).await.map(|()| id)
    }

    /// Stops after the entry that takes it past `bytes_max`.
    fn read(&self, range: Range<u64>, bytes_max: usize) -> io::Result<Vec<EntryOf<Types>>> {
        let (stored, cached) = {
            let Tail { entries, first_index, .. } = &*self.tail.lock().unwrap();
            let (start, first_cached) = (range.start.max(*first_index), entries.front().map_or(u64::MAX, |it| it.0));
            let cached =
                entries.iter().skip(start.saturating_sub(first_cached) as usize).take_while(|it| it.0 < range.end);
            (start..range.end.min(first_cached), cached.map(|it| it.1.clone()).collect::<Vec<_>>())
        };
        let (mut entries, mut bytes) = (Vec::new(), 0);
        let mut take = |entry: &[u8]| {
            let has_room = bytes < bytes_max;
            entries.extend(has_room.then(|| decode(entry)));
            bytes += entry.len();
            has_room
        };
        if !stored.is_empty() {
            self.database.read(|transaction| {
                let (log, mut has_room) = (transaction.open_table(LOG)?, true);
                let mut rows = log.range(stored)?;
                while let Some(row) = rows.next().filter(|_| has_room) {
                    has_room = take(row?.1.value());
                }
                Ok(())
            })?;
        }
        cached.iter().for_each(|entry| _ = take(entry));
        entries.into_iter().collect()
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64>>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>> {
        let index = |bound: Bound<&u64>, is_end: bool| match bound {
            Bound::Included(index) => index.saturating_add(is_end.into()),
            Bound::Excluded(index) => index.saturating_add((!is_end).into()),
            Bound::Unbounded => u64::MAX * u64::from(is_end),
        };
        self.read(index(range.start_bound(), false)..index(range.end_bound(), true), usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start..end, BATCH_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.database.get("vote")
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let cached = self.tail.lock().unwrap().entries.back().map(|(index, _)| *index);
        let stored = self.database.read(|it| Ok(it.open_table(LOG)?.last()?.map(|(index, _)| index.value())))?;
        let last = cached.or(stored).map(|index| self.read(index..index + 1, usize::MAX)).transpose()?;
        let last_purged_log_id = self.database.get("purged")?;
        let last_log_id = last.into_iter().flatten().map(|entry| entry.log_id).next().or(last_purged_log_id);
        Ok(LogState { last_log_id, last_purged_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.database.change(Change::Set("vote", encode(vote))).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let rows: Vec<_> =
            entries.into_iter().map(|entry| (entry.log_id.index, Arc::<[u8]>::from(encode(&entry)))).collect();
        let (tail, last) = (self.tail.clone(), rows.last().map_or(0, |(index, _)| *index));
        {
            let tail = &mut *tail.lock().unwrap();
            tail.bytes += rows.iter().map(|(_, entry)| entry.len()).sum::<usize>();
            tail.entries.extend(rows.iter().cloned());
        }
        self.database.queue(Change::Append(rows), move |outcome| {
            let Tail { entries, bytes, .. } = &mut *tail.lock().unwrap();
            while let Some((_, entry)) = entries.pop_front_if(|(index, _)| *bytes > TAIL_BYTES && *index <= last) {
                *bytes -= entry.len();
            }
            flushed.io_completed(outcome);
        });
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index + 1);
        self.database.change(Change::TruncateFrom(first)).await?;
        // Everything that was queued before it is in the database now.
        let tail = &mut *self.tail.lock().unwrap();
        *tail = Tail { first_index: tail.first_index, ..Tail::default() };
        Ok(())
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.database.change(Change::Set("purged", encode(&last))).await?;
        self.database.queue(Change::PurgeBelow(last.index + 1), drop);
        *self.tail.lock().unwrap() = Tail { first_index: last.index + 1, ..Tail::default() };
        Ok(())
    }
}
