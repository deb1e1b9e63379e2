//! Raft's log and vote. One thread writes them, and changes that arrive together share a frame of the journal.
//!
//! The latest entries are also in memory, so they can be sent and applied while they are synced.

use crate::journal::{Journal, Place};
use crate::raft::{Types, decode, encode};
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::Secret;
use std::collections::VecDeque;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Mutex, mpsc};
use std::{io, path::Path, time::Duration};

const TAIL_BYTES: usize = 1 << 20;
/// One message to a follower holds about this much.
const BATCH_BYTES: usize = 4 << 20;
pub const FULL_DISK_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Marks {
    /// Drawn with the log and lost with it, so that a member which has forgotten its votes never passes for itself.
    member: u64,
    vote: Option<VoteOf<Types>>,
    purged: Option<LogIdOf<Types>>,
}

/// Its entries take the place of all that were logged from `first_index` on.
#[derive(Serialize, Deserialize)]
struct Frame {
    marks: Marks,
    first_index: u64,
    entries: Vec<Arc<ByteBuf>>,
}

#[derive(Default)]
struct Log {
    marks: Marks,
    /// By their first indexes. Each counts up to where the next one, or the tail, begins.
    frames: VecDeque<(u64, Place)>,
    /// With no gap, and up to the log's end.
    tail: VecDeque<Arc<ByteBuf>>,
    tail_start: u64,
    tail_bytes: usize,
    /// The next frame starts here. It is within the tail, or at its end.
    unwritten_from: u64,
}

type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

#[derive(Clone)]
pub struct LogStore {
    log: Arc<Mutex<Log>>,
    /// Without one, the log lives in memory.
    writer: Option<mpsc::Sender<Done>>,
}

impl Marks {
    fn first_index(&self) -> u64 {
        self.purged.map_or(0, |last| last.index + 1)
    }
}

impl Log {
    fn end(&self) -> u64 {
        self.tail_start + self.tail.len() as u64
    }

    /// Makes `index` the next. A gap before it is one that has been purged.
    fn continue_at(&mut self, index: u64) {
        if !(self.tail_start..=self.end()).contains(&index) {
            (self.tail_start, self.unwritten_from, self.tail_bytes) = (index, index, 0);
            self.tail.clear();
        }
        self.tail_bytes -= self.tail.drain((index - self.tail_start) as usize..).map(|it| it.len()).sum::<usize>();
        self.unwritten_from = self.unwritten_from.min(index);
    }

    fn add_frame(&mut self, first_index: u64, place: Place) {
        while self.frames.pop_back_if(|(first, _)| *first >= first_index).is_some() {}
        self.frames.push_back((first_index, place));
    }

    fn trim_tail(&mut self, may_go: impl Fn(&Self) -> bool) {
        while self.tail_start < self.unwritten_from && may_go(self) {
            self.tail_bytes -= self.tail.pop_front().map_or(0, |entry| entry.len());
            self.tail_start += 1;
        }
    }

    fn recover(directory: &Path) -> Result<(Self, Journal)> {
        let (mut log, mut whole_from) = (Self::default(), 0);
        let journal = Journal::open(directory, |place, body, follows| {
            let Frame { marks, first_index, entries } = decode(body)?;
            whole_from = if follows && first_index <= log.end() { first_index.min(whole_from) } else { first_index };
            log.add_frame(first_index, place);
            (log.marks, log.tail_start) = (marks, first_index + entries.len() as u64);
            Ok(())
        })?;
        if whole_from > log.marks.first_index() {
            return Err(ErrorKind::Corrupt.because(format!("the log has lost a segment before entry {whole_from}")));
        }
        Ok((Self { unwritten_from: log.tail_start, ..log }, journal))
    }
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn write_frame(log: &Mutex<Log>, journal: &mut Journal) -> io::Result<()> {
    let frame = {
        let log = &mut *log.lock().unwrap();
        let entries = log.tail.range((log.unwritten_from - log.tail_start) as usize..).cloned().collect();
        let (end, marks) = (log.end(), log.marks.clone());
        Frame { marks, first_index: std::mem::replace(&mut log.unwritten_from, end), entries }
    };
    let body = encode(&frame);
    let place = loop {
        match journal.append(&body) {
            Err(error) if is_full(&error) => {
                tracing::error!("the control plane's disk is full, so changes wait until something frees space there");
                journal.trim_ballast();
                std::thread::sleep(FULL_DISK_PAUSE);
            }
            place => break place?,
        }
    };
    let log = &mut *log.lock().unwrap();
    log.add_frame(frame.first_index, place);
    log.trim_tail(|log| log.tail_bytes > TAIL_BYTES);
    while log.frames.get(1).is_some_and(|(next, _)| *next <= frame.marks.first_index()) {
        log.frames.pop_front();
    }
    let spent = journal.let_go_before(log.frames[0].1.segment);
    if !spent.is_empty() {
        // The names go now, so that whoever opens the log next finds none vanishing. The space goes with the last
        // handle, and freeing it would hold up the entries behind it.
        let unlink = |path| (std::fs::File::open(&path), std::fs::remove_file(&path));
        let handles = Vec::from_iter(spent.into_iter().map(unlink));
        std::thread::spawn(|| drop(handles));
    }
    Ok(())
}

/// After one failure nothing more is written, because what the disk holds is unknown.
fn write_all(log: &Mutex<Log>, mut journal: Journal, waiting: &mpsc::Receiver<Done>) {
    let mut outcome = Ok(());
    while let Ok(first) = waiting.recv() {
        let waiters: Vec<_> = [first].into_iter().chain(waiting.try_iter()).collect();
        outcome = outcome.and_then(|()| write_frame(log, &mut journal).map_err(|error| error.to_string()));
        waiters.into_iter().for_each(|done| done(outcome.clone().map_err(io::Error::other)));
    }
}

impl LogStore {
    /// Without a directory, the log lives in memory.
    pub async fn open(directory: Option<&Path>) -> Result<Self> {
        let (log, journal) = directory.map(Log::recover).transpose()?.unzip();
        let mut store = Self { log: Arc::new(Mutex::new(log.unwrap_or_default())), writer: None };
        if let Some(journal) = journal {
            let (log, (writer, waiting)) = (store.log.clone(), mpsc::channel());
            std::thread::Builder::new().name("raft-log".into()).spawn(move || write_all(&log, journal, &waiting))?;
            store.writer = Some(writer);
        }
        if store.member_id() == 0 {
            store.change(|log| log.marks.member = Secret::random_number().max(1)).await?;
        }
        Ok(store)
    }

    pub fn member_id(&self) -> u64 {
        self.log.lock().unwrap().marks.member
    }

    /// `done` is called once this change and all before it are durable.
    fn queue(&self, change: impl FnOnce(&mut Log), done: impl FnOnce(io::Result<()>) + Send + 'static) {
        let mut log = self.log.lock().unwrap();
        change(&mut log);
        let Some(writer) = &self.writer else {
            log.unwritten_from = log.end();
            drop(log);
            return done(Ok(()));
        };
        drop(log);
        writer.send(Box::new(done)).expect("the writer outlives its senders");
    }

    async fn change(&self, change: impl FnOnce(&mut Log)) -> io::Result<()> {
        let (done, outcome) = tokio::sync::oneshot::channel();
        self.queue(change, |result| drop(done.send(result)));
        outcome.await.map_err(io::Error::other)?
    }

    /// Stops after the entry that takes it past `bytes_max`.
    fn read(&self, Range { start: mut next, end }: Range<u64>, bytes_max: usize) -> io::Result<Vec<EntryOf<Types>>> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while next < end && bytes < bytes_max {
            let log = self.log.lock().unwrap();
            if next < log.marks.first_index() && !entries.is_empty() {
                break;
            }
            next = next.max(log.marks.first_index());
            let later = log.frames.partition_point(|(first, _)| *first <= next);
            let found: Vec<_> = match later.checked_sub(1).filter(|_| next < log.tail_start) {
                Some(frame) => {
                    let (first, place) = log.frames[frame].clone();
                    let until =
                        log.frames.get(later).map_or(u64::MAX, |(first, _)| *first).min(log.tail_start).min(end);
                    drop(log);
                    let mut stored = decode::<Frame>(&place.read()?)?.entries;
                    stored.truncate((until - first) as usize);
                    if next - first >= stored.len() as u64 {
                        next = until;
                        continue;
                    }
                    stored.split_off((next - first) as usize)
                }
                None => {
                    next = next.max(log.tail_start);
                    let cached = log.tail.iter().skip((next - log.tail_start) as usize);
                    cached.zip(next..end).map(|(entry, _)| entry.clone()).collect()
                }
            };
            if found.is_empty() {
                break;
            }
            for entry in found {
                if bytes < bytes_max {
                    entries.push(decode(&entry)?);
                    (next, bytes) = (next + 1, bytes + entry.len());
                }
            }
        }
        Ok(entries)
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
        Ok(self.log.lock().unwrap().marks.vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let (end, last_purged_log_id) = self.log.lock().map(|log| (log.end(), log.marks.purged)).unwrap();
        let last = self.read(end.saturating_sub(1)..end, usize::MAX)?.pop();
        Ok(LogState { last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id), last_purged_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.change(|log| log.marks.vote = Some(*vote)).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let rows: Vec<_> = entries.into_iter().map(|entry| (entry.log_id.index, encode(&entry))).collect();
        let add = |log: &mut Log| {
            for (index, entry) in rows {
                log.continue_at(index);
                log.tail_bytes += entry.len();
                log.tail.push_back(Arc::new(entry.into()));
            }
        };
        self.queue(add, |outcome| flushed.io_completed(outcome));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = last.map_or(0, |last| last.index + 1);
        self.change(|log| log.continue_at(first.min(log.end()).max(log.marks.first_index()))).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.change(|log| {
            log.marks.purged = Some(last);
            log.continue_at(log.end().max(last.index + 1));
        })
        .await?;
        self.log.lock().unwrap().trim_tail(|log| log.tail_start <= last.index);
        Ok(())
    }
}
