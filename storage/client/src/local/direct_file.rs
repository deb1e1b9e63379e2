//! A local file written with direct IO, at any offsets, behind its writers' backs.
//!
//! The disk works while they do, and the final sync has almost nothing left to wait for.

use shardmill_base::limits::SECTOR_BYTES;
use shardmill_base::{Budget, Buffer, Result};
use shardmill_shard::{bypass_cache, preallocate};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};
use std::{ops::Range, path::Path};
use tokio::runtime::Handle;

pub struct DirectFile {
    direct: File,
    cached: File,
    runtime: Handle,
    in_flight: Budget,
    /// The partial sectors where two writers meet. They go through the cache, once direct IO is over.
    edges: Mutex<Vec<(u64, Vec<u8>)>>,
    allocation: OnceLock<Result<()>>,
    failure: OnceLock<shardmill_base::Error>,
    pub modified: OnceLock<std::time::SystemTime>,
}

impl DirectFile {
    pub fn create(path: &Path, runtime: Handle, in_flight_bytes: usize) -> Result<Arc<Self>> {
        let (cached, direct) = (File::create_new(path)?, File::options().write(true).open(path)?);
        bypass_cache(&direct)?;
        let (edges, allocation, failure, modified) = <_>::default();
        Ok(Arc::new(Self {
            direct,
            cached,
            runtime,
            in_flight: Budget::new(in_flight_bytes),
            edges,
            allocation,
            failure,
            modified,
        }))
    }

    /// Claims the file's whole space, once. Writes that extend a file cannot overlap each other.
    pub fn allocate(&self, length: u64) -> Result<()> {
        self.allocation.get_or_init(|| Ok(preallocate(&self.direct, 0..length)?)).clone()
    }

    /// Starts writing the `filled` part of `buffer`, whose first byte belongs at the sector boundary `base`.
    pub fn write(self: &Arc<Self>, buffer: Buffer, base: u64, filled: Range<usize>) -> Result<()> {
        let start = filled.start.next_multiple_of(SECTOR_BYTES).min(filled.end);
        let end = start.max(filled.end - filled.end % SECTOR_BYTES);
        let edges = [filled.start..start, end..filled.end].into_iter().filter(|edge| !edge.is_empty());
        self.edges.lock().unwrap().extend(edges.map(|edge| (base + edge.start as u64, buffer[edge].to_vec())));
        if start < end {
            let (file, permit) = (self.clone(), futures::executor::block_on(self.in_flight.reserve(buffer.len())));
            self.runtime.spawn_blocking(move || {
                if let Err(error) = file.direct.write_all_at(&buffer[start..end], base + start as u64) {
                    let _ = file.failure.set(error.into());
                }
                drop((buffer, permit));
            });
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits for every write, and makes the file durable.
    pub fn sync(&self) -> Result<()> {
        let _idle = futures::executor::block_on(self.in_flight.reserve(usize::MAX));
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        for (offset, bytes) in self.edges.lock().unwrap().drain(..) {
            self.cached.write_all_at(&bytes, offset)?;
        }
        self.modified.get().map_or(Ok(()), |&time| self.cached.set_modified(time))?;
        Ok(self.cached.sync_all()?)
    }
}
