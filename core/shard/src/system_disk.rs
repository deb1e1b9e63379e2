//! A real directory. Direct IO goes through the shard's io_uring if it has one, and all else to a pool of threads.

use crate::disk::Io;
use crate::{Backend, Disk, DiskFile, ring};
use blocking::unblock;
use bytes::Bytes;
use futures::FutureExt;
use io_uring::{opcode, types};
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl};
use rustix::io::Errno;
use shardmill_base::buffer::{gather, total_length};
use shardmill_base::limits::{MIB, SECTOR_BYTES};
use shardmill_base::{Budget, Buffer};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::{ops::Range, path::PathBuf, rc::Rc, sync::Arc};

/// A smaller disk keeps a twentieth of itself.
const RESERVE_BYTES_MAX: u64 = 256 * MIB as u64;
const IN_FLIGHT_BYTES: usize = 12 * MIB;

/// A directory on the calling thread's shard.
pub struct SystemDisk {
    directory: PathBuf,
    /// Bounds the aligned copies that direct IO makes.
    in_flight: Budget,
}

impl SystemDisk {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, in_flight: Budget::new(IN_FLIGHT_BYTES) }
    }
}

impl Disk for SystemDisk {
    fn list(&self) -> Io<'_, Vec<String>> {
        let names = |entries: fs::ReadDir| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let directory = self.directory.clone();
        unblock(move || names(fs::read_dir(directory)?).collect()).boxed_local()
    }

    fn open<'a>(&'a self, name: &'a str) -> Io<'a, Rc<dyn DiskFile>> {
        Box::pin(async move {
            let path = self.directory.join(name);
            let file = unblock(|| File::options().read(true).write(true).create(true).truncate(false).open(path));
            let file = Arc::new(file.await?);
            let uses_ring = bypass_cache(&file)? && Backend::current() == Backend::Uring;
            Ok(Rc::new(SystemFile { file, uses_ring, in_flight: self.in_flight.clone() }) as Rc<dyn DiskFile>)
        })
    }

    fn remove<'a>(&'a self, name: &'a str) -> Io<'a, ()> {
        let path = self.directory.join(name);
        unblock(|| fs::remove_file(path)).boxed_local()
    }

    fn sync_names(&self) -> Io<'_, ()> {
        let directory = self.directory.clone();
        unblock(|| File::open(directory)?.sync_all()).boxed_local()
    }

    fn free_bytes(&self) -> Io<'_, u64> {
        let directory = self.directory.clone();
        Box::pin(unblock(move || {
            let space = rustix::fs::statvfs(&directory)?;
            let reserve = RESERVE_BYTES_MAX.min(space.f_blocks * space.f_frsize / 20);
            Ok((space.f_bavail * space.f_frsize).saturating_sub(reserve))
        }))
    }
}

/// Turns on O_DIRECT. False if the file system has none.
pub fn bypass_cache(file: &File) -> io::Result<bool> {
    match fcntl_setfl(file, OFlags::DIRECT) {
        Err(Errno::INVAL) => Ok(false),
        result => Ok(result.map(|()| true)?),
    }
}

/// Claims `range` of a file, where the file system can.
pub fn preallocate(file: &File, range: Range<u64>) -> io::Result<()> {
    change_space(file, FallocateFlags::empty(), range)
}

fn change_space(file: &File, how: FallocateFlags, range: Range<u64>) -> io::Result<()> {
    if range.is_empty() {
        return Ok(());
    }
    match fallocate(file, how, range.start, range.end - range.start) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        result => Ok(result?),
    }
}

struct SystemFile {
    file: Arc<File>,
    uses_ring: bool,
    in_flight: Budget,
}

impl SystemFile {
    fn descriptor(&self) -> types::Fd {
        types::Fd(self.file.as_raw_fd())
    }

    fn on_pool<T: Send + 'static>(&self, work: impl FnOnce(&File) -> io::Result<T> + Send + 'static) -> Io<'_, T> {
        let file = self.file.clone();
        unblock(move || work(&file)).boxed_local()
    }
}

/// The one piece, if direct IO can take it from where it lies.
fn in_place(pieces: &[Bytes]) -> Option<Bytes> {
    let [piece] = pieces else { return None };
    (piece.as_ptr().addr() | piece.len()).is_multiple_of(SECTOR_BYTES).then(|| piece.clone())
}

impl DiskFile for SystemFile {
    fn length(&self) -> Io<'_, u64> {
        self.on_pool(|file| Ok(file.metadata()?.len()))
    }

    fn read(&self, offset: u64, length: usize) -> Io<'_, Buffer> {
        let mut buffer = Buffer::new(length.next_multiple_of(SECTOR_BYTES));
        Box::pin(async move {
            let (count, mut buffer) = if self.uses_ring {
                let read =
                    opcode::Read::new(self.descriptor(), buffer.as_mut_ptr(), buffer.len() as u32).offset(offset);
                // SAFETY: it holds the file and the buffer, whose pages do not move with it.
                let (count, (buffer, _)) = unsafe { ring::perform(read.build(), (buffer, self.file.clone())) }.await?;
                (count, buffer)
            } else {
                self.on_pool(move |file| file.read_exact_at(&mut buffer, offset).map(|()| (length, buffer))).await?
            };
            buffer.truncate(length);
            if count < length { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(buffer) }
        })
    }

    fn write(&self, offset: u64, pieces: Vec<Bytes>) -> Io<'_, ()> {
        Box::pin(async move {
            let padded = total_length(&pieces).next_multiple_of(SECTOR_BYTES);
            let _permit = self.in_flight.reserve(padded).await;
            let aligned = in_place(&pieces).unwrap_or_else(|| {
                let mut copy = Buffer::new(padded);
                gather(&pieces, &mut copy);
                copy.freeze()
            });
            drop(pieces);
            if !self.uses_ring {
                return self.on_pool(move |file| file.write_all_at(&aligned, offset)).await;
            }
            let write = opcode::Write::new(self.descriptor(), aligned.as_ptr(), padded as u32).offset(offset);
            // SAFETY: it holds the file and the bytes, which do not move with it.
            let (count, _) = unsafe { ring::perform(write.build(), (aligned, self.file.clone())) }.await?;
            if count < padded { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
        })
    }

    fn sync(&self) -> Io<'_, ()> {
        if !self.uses_ring {
            return self.on_pool(File::sync_data);
        }
        let sync = opcode::Fsync::new(self.descriptor()).flags(types::FsyncFlags::DATASYNC);
        // SAFETY: it holds the file.
        unsafe { ring::perform(sync.build(), self.file.clone()) }.map(|synced| synced.map(drop)).boxed_local()
    }

    fn allocate(&self, range: Range<u64>) -> Io<'_, ()> {
        self.on_pool(|file| preallocate(file, range))
    }

    fn deallocate(&self, range: Range<u64>) -> Io<'_, ()> {
        self.on_pool(|file| change_space(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shard;
    use futures::future::try_join_all;

    #[test]
    fn every_backend_reads_back_what_it_wrote() {
        for backend in [Backend::detect(), Backend::Portable] {
            let directory = tempfile::tempdir().unwrap();
            let (done, results) = std::sync::mpsc::channel();
            let shard = Shard::start("test", backend, None, move || async move {
                let disk = SystemDisk::new(directory.path().into());

                let file = disk.open("file").await.unwrap();
                file.allocate(0..8192).await.unwrap();
                file.write(4096, vec![Bytes::from_static(b"ab"); 2000]).await.unwrap();
                file.sync().await.unwrap();
                assert!(file.read(8192, 1).await.is_err());
                done.send(file.read(4096, 4000).await.unwrap().to_vec()).unwrap();
            });
            shard.unwrap().join();
            assert_eq!(results.recv().unwrap(), b"ab".repeat(2000));
        }
    }

    #[test]
    fn more_operations_than_the_ring_holds_all_end_and_abandoned_writes_keep_their_bytes() {
        const SECTORS: u64 = 1000;
        let sector = |number: u64| Bytes::from(number.to_le_bytes().repeat(SECTOR_BYTES / 8));
        let offset = |number: u64| number * SECTOR_BYTES as u64;
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().to_owned();
        let shard = Shard::start("test", Backend::detect(), None, move || async move {
            let file = SystemDisk::new(path).open("file").await.unwrap();
            try_join_all((0..SECTORS).map(|it| file.write(offset(it), vec![sector(it)]))).await.unwrap();
            // A buffer that went back to the pool too soon would be filled again by the next of these.
            (0..100).for_each(|it| drop(file.write(offset(it), vec![sector(it)]).now_or_never()));
        });
        shard.unwrap().join();
        assert!(fs::read(directory.path().join("file")).unwrap() == Vec::from_iter((0..SECTORS).flat_map(sector)));
    }
}
