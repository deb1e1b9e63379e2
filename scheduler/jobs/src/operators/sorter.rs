//! Sorts any amount of lines within a task's memory: in one go if they fit, and otherwise in runs that it merges.

use super::line_sort::{BYTES_PER_LINE, SortedLines};
use crate::{Batch, Partition, Scatter, Stash, Task};
use bytes::Bytes;
use shardmill_base::Result;
use shardmill_base::limits::MIB;
use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};

/// Leaves line numbers short enough to pack beside their keys.
const RUN_BYTES_MAX: usize = 2048 * MIB;
/// A run being merged holds the reply that it is reading and the next.
const REPLIES_PER_RUN: usize = 2;

/// Calls `emit` with each line of `batches`, newline included, in the byte order of the text before the newline.
pub fn sort_lines(
    task: &Task,
    batches: impl Iterator<Item = Result<Batch>>,
    emit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let memory = (task.memory() / 2).min(RUN_BYTES_MAX);
    let mut runs = Runs { task, stashes: Vec::new(), batch_bytes: task.chunk_bytes() / 4, longest_line: 0 };
    let (mut held, mut held_bytes) = (Vec::new(), 0);
    for batch in batches {
        let batch = batch?;
        let cost = batch.records.len() + batch.count * BYTES_PER_LINE + size_of::<Batch>();
        if held_bytes + cost > memory && !held.is_empty() {
            runs.add_sorted(&std::mem::take(&mut held))?;
            held_bytes = 0;
        }
        held.push(batch);
        held_bytes += cost;
    }
    if runs.stashes.is_empty() {
        return SortedLines::new(&held).iter().try_for_each(emit);
    }
    runs.add_sorted(&std::mem::take(&mut held))?;
    let fan_in = (memory / (REPLIES_PER_RUN * (runs.batch_bytes + runs.longest_line))).max(2);
    tracing::debug!(runs = runs.stashes.len(), fan_in, "merging a partition that exceeds the task's memory");
    while runs.stashes.len() > fan_in {
        let group: Vec<_> = runs.stashes.drain(..fan_in.min(runs.stashes.len() - fan_in + 1)).collect();
        let read_bytes = runs.batch_bytes;
        runs.add(|run| merge(&group, read_bytes, |line| run.push(line)))?;
    }
    merge(&runs.stashes, runs.batch_bytes, emit)
}

struct Runs<'a> {
    task: &'a Task,
    stashes: Vec<Stash>,
    batch_bytes: usize,
    longest_line: usize,
}

struct RunWriter<'a> {
    stash: &'a mut Scatter,
    pending: Vec<u8>,
    longest_line: &'a mut usize,
}

impl Runs<'_> {
    fn add_sorted(&mut self, batches: &[Batch]) -> Result<()> {
        self.add(|run| SortedLines::new(batches).iter().try_for_each(|line| run.push(line)))
    }

    fn add(&mut self, write: impl FnOnce(&mut RunWriter) -> Result<()>) -> Result<()> {
        self.stashes.push(self.task.stash(|stash| {
            let mut run = RunWriter {
                stash,
                pending: Vec::with_capacity(self.batch_bytes),
                longest_line: &mut self.longest_line,
            };
            write(&mut run)?;
            run.stash.write_lines(&run.pending, |_| 0)
        })?);
        Ok(())
    }
}

impl RunWriter<'_> {
    fn push(&mut self, line: &[u8]) -> Result<()> {
        *self.longest_line = line.len().max(*self.longest_line);
        if self.pending.len() + line.len() > self.pending.capacity() {
            self.stash.write_lines(&self.pending, |_| 0)?;
            self.pending.clear();
        }
        if line.len() > self.pending.capacity() {
            return self.stash.write_lines(line, |_| 0);
        }
        self.pending.extend_from_slice(line);
        Ok(())
    }
}

/// A run's unread lines, ordered by the first of them.
struct Head {
    batch: Bytes,
    start: usize,
    newline: usize,
    rest: Box<Partition>,
}

impl Head {
    fn text(&self) -> &[u8] {
        &self.batch[self.start..self.newline]
    }

    /// Moves to the line at `start`, or else to the next batch. False at the end of the run.
    fn seek(&mut self, mut start: usize) -> Result<bool> {
        while start >= self.batch.len() {
            let Some(next) = self.rest.next() else { return Ok(false) };
            (self.batch, start) = (next?.records, 0);
        }
        (self.start, self.newline) =
            (start, start + memchr::memchr(b'\n', &self.batch[start..]).expect("batches hold whole lines"));
        Ok(true)
    }
}

impl Ord for Head {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.text().cmp(other.text())
    }
}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Head {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl Eq for Head {}

fn merge(runs: &[Stash], read_bytes: usize, mut emit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut heads = BinaryHeap::new();
    for run in runs {
        let mut head = Head { batch: Bytes::new(), start: 0, newline: 0, rest: Box::new(run.read(read_bytes)) };
        if head.seek(0)? {
            heads.push(Reverse(head));
        }
    }
    while let Some(mut least) = heads.peek_mut() {
        let Reverse(head) = &mut *least;
        emit(&head.batch[head.start..=head.newline])?;
        if !head.seek(head.newline + 1)? {
            PeekMut::pop(least);
        }
    }
    Ok(())
}
