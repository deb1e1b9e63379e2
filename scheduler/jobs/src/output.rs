//! A task's part of the job's output.

use crate::Task;
use shardmill_base::limits::MIB;
use shardmill_base::{Result, Token};
use shardmill_client::local::LocalPart;
use shardmill_client::{BlockWriter, WriteOptions};
use shardmill_rpc::wire;
use std::ops::DerefMut;
use std::sync::{Mutex, MutexGuard};
use tokio::runtime::Handle;

/// Other tasks keep the disk busy too, and a larger window would only fall out of the processor's cache.
const WRITE_BYTES_MAX: usize = 32 * MIB;

/// The job's output is what its tasks write, in their order.
pub struct Output {
    sink: Sink,
    /// For the job's report. Whoever writes records adds them.
    pub records: u64,
    bytes: u64,
}

enum Sink {
    Local(LocalPart),
    Blocks(BlockWriter, Handle),
    Nowhere,
}

/// The one handle to something that a task writes.
pub struct Exclusive<'t, T>(MutexGuard<'t, Option<T>>);

impl<T> std::ops::Deref for Exclusive<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("it was opened")
    }
}

impl<T> DerefMut for Exclusive<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it was opened")
    }
}

impl Task {
    /// Opens it on first use. Without a `place`, the stage did not declare it.
    pub(crate) fn exclusive<'t, T>(
        &self,
        place: Option<&'t Mutex<Option<T>>>,
        open: impl FnOnce() -> Result<T>,
    ) -> Result<Exclusive<'t, T>> {
        let place = place.ok_or_else(|| self.misuse("writes to something that it was not given with `writes`"))?;
        let mut held = place.try_lock().map_err(|_| self.misuse("has two writers for one target"))?;
        if held.is_none() {
            *held = Some(open()?);
        }
        Ok(Exclusive(held))
    }

    /// The output as bytes.
    pub fn output(&self) -> Result<Exclusive<'_, Output>> {
        self.exclusive(self.stage().writes_output.then_some(&self.output), || {
            let (wire::Task { input_offset, input_total, .. }, host) = (self.description.clone(), &self.host);
            let sink = match &host.local_output {
                _ if self.is_sample() => Sink::Nowhere,
                Some(output) => {
                    let placement = self.stage().keeps_length.then_some((input_offset, input_total));
                    Sink::Local(output.part(self.index(), placement)?.working_ahead(self.memory() / 4))
                }
                None => {
                    let memory_bytes = WRITE_BYTES_MAX.min(self.memory() / 8);
                    let options = WriteOptions { replicas: host.replicas, memory_bytes, ..<_>::default() };
                    Sink::Blocks(
                        BlockWriter::new(host.client.clone(), Token(host.job), options)?,
                        self.runtime().clone(),
                    )
                }
            };
            let mut output = Output { sink, records: 0, bytes: 0 };
            let starts_file = self.index() == 0 || host.has_file_per_task;
            output.write(if starts_file { &host.graph.output_header } else { &[] }).map(|()| output)
        })
    }

    pub(crate) fn finish_output(&self) -> Result<()> {
        drop(self.output()?);
        let Output { sink, records, bytes } = self.output.lock().unwrap().take().expect("it was opened");
        self.account(wire::TaskUsage { records_written: records, bytes_written: bytes, ..<_>::default() });
        let read = self.result.lock().unwrap().usage.bytes_read;
        if self.stage().keeps_length && !self.is_sample() && read != bytes {
            return Err(self.misuse(&format!("promised to write the {read} bytes that it read, and wrote {bytes}")));
        }
        match sink {
            Sink::Local(part) => part.finish().map(drop),
            Sink::Blocks(blocks, runtime) => {
                runtime.block_on(blocks.finish()).map(|it| *self.result.lock().unwrap().output = it)
            }
            Sink::Nowhere => Ok(()),
        }
    }
}

impl Output {
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        match &mut self.sink {
            Sink::Local(part) => part.write(bytes),
            Sink::Blocks(blocks, runtime) => {
                if blocks.try_write(bytes) {
                    Ok(())
                } else {
                    write_waiting(blocks, runtime, bytes)
                }
            }
            Sink::Nowhere => Ok(()),
        }
    }
}

#[cold]
fn write_waiting(blocks: &mut BlockWriter, runtime: &Handle, bytes: &[u8]) -> Result<()> {
    runtime.block_on(blocks.write(bytes))
}
