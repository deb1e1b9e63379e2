//! What `put`, `get`, `cp` and `sync` share: which files to copy, how many at once, and the summary.

use crate::table::printable;
use bytesize::ByteSize;
use serde_json::json;
use shardmill_base::limits::{MIB, SMALL_BLOCK_BYTES_MAX};
use shardmill_base::packet::Hasher;
use shardmill_base::{Budget, Context, Error, ErrorKind, Permit, Result};
use shardmill_client::{Entry, unblock};
use shardmill_sdk::Bar;
use shardmill_sdk::terminal::{Terminal, rate};
use std::cell::{Cell, RefCell};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::time::Instant;

/// For all the files that are on their way at once.
const MEMORY_BYTES: usize = 192 * MIB;
/// The most that one of them holds.
pub const FILE_MEMORY_BYTES: usize = 64 * MIB;
/// They share syncs, so more are quicker.
pub const SMALL_FILES_AT_ONCE: usize = 256;

pub fn is_small(length: u64) -> bool {
    length <= SMALL_BLOCK_BYTES_MAX as u64
}

/// Which files that exist at the destination are copied all the same.
#[derive(Clone, Copy, PartialEq)]
enum Replace {
    /// None: it is an error.
    Never,
    Always,
    IfTimeDiffers,
    IfChecksumDiffers,
}

pub struct Transfer {
    replace: Replace,
    /// Set for a dry run: the destinations that would be written.
    planned: Option<RefCell<Vec<String>>>,
    pub bar: Bar,
    memory: Budget,
    started: Instant,
    files: Cell<u64>,
    bytes: Cell<u64>,
    skipped: Cell<u64>,
    failures: Cell<u64>,
    /// The first, which is the command's own message unless another follows.
    failure: RefCell<Option<Error>>,
}

fn crc_of(path: &Path) -> Result<u32> {
    let (mut file, mut crc) = (BufReader::with_capacity(MIB, std::fs::File::open(path)?), Hasher::new());
    while let bytes @ [_, ..] = file.fill_buf()? {
        let length = bytes.len();
        crc.update(bytes);
        file.consume(length);
    }
    Ok(crc.finalize())
}

impl Transfer {
    pub fn new(force: bool) -> Self {
        let (replace, memory) = (if force { Replace::Always } else { Replace::Never }, Budget::new(MEMORY_BYTES));
        let (files, bytes, skipped, failures, failure) = <_>::default();
        Self {
            replace,
            planned: None,
            bar: Bar::new(false),
            memory,
            started: Instant::now(),
            files,
            bytes,
            skipped,
            failures,
            failure,
        }
    }

    pub fn for_sync(by_checksum: bool, is_dry_run: bool) -> Self {
        let replace = if by_checksum { Replace::IfChecksumDiffers } else { Replace::IfTimeDiffers };
        Self { replace, planned: is_dry_run.then(RefCell::default), ..Self::new(true) }
    }

    pub fn replaces(&self) -> bool {
        self.replace != Replace::Never
    }

    /// A sync keeps times, and skips what is there already.
    pub fn is_sync(&self) -> bool {
        matches!(self.replace, Replace::IfTimeDiffers | Replace::IfChecksumDiffers)
    }

    pub fn is_dry_run(&self) -> bool {
        self.planned.is_some()
    }

    pub fn is_same(&self, a: &Entry, b: &Entry) -> bool {
        let same_time = a.modified_unix_ms == b.modified_unix_ms || self.replace == Replace::IfChecksumDiffers;
        !a.is_directory && !b.is_directory && (a.length, a.crc) == (b.length, b.crc) && same_time
    }

    pub async fn is_same_as_local(&self, entry: &Entry, local: &Path) -> Result<bool> {
        let Some(about) =
            local.metadata().ok().filter(|it| it.is_file() && !entry.is_directory && it.len() == entry.length)
        else {
            return Ok(false);
        };
        // Earlier times are all stored as zero.
        if self.replace == Replace::IfTimeDiffers && entry.modified_unix_ms > 0 {
            return Ok(shardmill_rpc::wire::unix_ms_of(about.modified()?) == entry.modified_unix_ms);
        }
        let (path, _permit) = (local.to_owned(), self.reserve(entry.length).await);
        Ok(unblock(move || crc_of(&path)).await.context(|| format!("cannot read {}", local.display()))? == entry.crc)
    }

    /// A file of `length` waits here while enough others are on their way.
    async fn reserve(&self, length: u64) -> Permit {
        let least = MEMORY_BYTES / if is_small(length) { SMALL_FILES_AT_ONCE } else { super::FILES_AT_ONCE };
        self.memory.reserve(length.clamp(least as u64, FILE_MEMORY_BYTES as u64) as usize).await
    }

    /// One file's failure stops no other, so that a second run gets further. One that all would meet ends the transfer.
    pub async fn attempt(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        use ErrorKind::{Cancelled, Fenced, NoSpace, OverQuota, TooFewNodes, Unreachable};
        let Err(error) = work.await else { return Ok(()) };
        let is_general = matches!(error.kind, Cancelled | Fenced | NoSpace | OverQuota | TooFewNodes)
            || (error.kind == Unreachable && error.node.is_none());
        let show = |error: &Error| {
            self.bar.0.suspend(|| _ = writeln!(std::io::stderr(), "shardmill: {}", printable(&error.message)))
        };
        if self.failures.replace(self.failures.get() + 1) == 1 {
            self.failure.borrow().iter().for_each(show);
        }
        match (is_general, self.failures.get()) {
            (true, _) => return Err(error),
            (false, 1) => *self.failure.borrow_mut() = Some(error),
            (false, _) => show(&error),
        }
        Ok(())
    }

    /// Runs `copy`, which returns its bytes, once there is memory for it. Unless it `is_same`, or this is a dry run.
    pub async fn file(
        &self,
        destination: &str,
        length: u64,
        is_same: bool,
        copy: impl Future<Output = Result<u64>>,
    ) -> Result<()> {
        let bytes = match &self.planned {
            _ if is_same => {
                self.bar.0.inc(length);
                self.skipped.update(|skipped| skipped + 1);
                return Ok(());
            }
            Some(planned) => {
                planned.borrow_mut().push(destination.into());
                length
            }
            None => {
                let _permit = self.reserve(length).await;
                copy.await?
            }
        };
        self.files.update(|files| files + 1);
        self.bytes.update(|total| total + bytes);
        Ok(())
    }

    pub fn summarize(self, verb: &str, path: &str, output_is_taken: bool, terminal: &Terminal) -> Result<()> {
        drop(self.bar);
        let (files, bytes, skipped) = (self.files.get(), self.bytes.get(), self.skipped.get());
        if let Some(first) = self.failure.take() {
            return Err(match (self.failures.get(), files + skipped) {
                (1, 0) => first,
                (1, _) => first.kind.because(format!("{first}. The other files were copied")),
                (failures, _) => first.kind.because(format!("{failures} files were not copied, and {files} were")),
            });
        }
        let mut json = json!({ "path": path, "files": files, "bytes": bytes, "skipped": skipped, "seconds": self.started.elapsed().as_secs_f64() });
        let count = if files == 1 { String::new() } else { format!("{files} files, ") };
        let unchanged = if skipped == 0 { String::new() } else { format!("; {skipped} unchanged") };
        let Some(mut planned) = self.planned.map(RefCell::into_inner) else {
            let line = format!(
                "{verb} {}: {count}{} {}{unchanged}",
                printable(path),
                ByteSize(bytes),
                rate(bytes, self.started)
            );
            return terminal.summarize(&json, &line, output_is_taken);
        };
        planned.sort();
        json["planned"] = planned.clone().into();
        terminal.report(&json, planned.iter().map(|path| printable(path)))
    }
}
