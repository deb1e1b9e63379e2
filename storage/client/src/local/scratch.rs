//! Temporary directories that do not outlive their process for long, even if it is killed.

use rustix::fs::{Mode, OFlags};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const PREFIX: &str = ".shardmill-scratch-";
/// Threads that are still winding down may create a file while the directory is being emptied.
const REMOVE_TRIES: usize = 10;

/// A private directory, removed on drop. It is locked while it is in use, so an unlocked one is a leftover.
pub struct Scratch {
    path: PathBuf,
    _lock: File,
    names: AtomicU64,
}

fn open_directory(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.into())
}

impl Scratch {
    /// Makes a directory in `parent`, and sweeps up those that killed processes left there.
    pub fn create(parent: &Path) -> io::Result<Self> {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if Self::is_named(&entry.file_name())
                && let Ok(leftover) = open_directory(&entry.path())
                && leftover.try_lock().is_ok()
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        // Asked first, because the next step's error names a directory that the user has never heard of.
        rustix::fs::access(parent, rustix::fs::Access::WRITE_OK)?;
        loop {
            let mut builder = tempfile::Builder::new();
            let path = builder.prefix(PREFIX).permissions(fs::Permissions::from_mode(0o700)).tempdir_in(parent)?.keep();
            // Another process may sweep it up before it is locked.
            let lock = match open_directory(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            // Where directories cannot be locked, nobody can sweep them either.
            let _ = lock.lock();
            if lock.metadata()?.nlink() > 0 {
                return Ok(Self { path, _lock: lock, names: AtomicU64::new(0) });
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A path in it that nothing else has been given.
    pub(super) fn new_name(&self) -> PathBuf {
        self.path.join(format!("output-{}", self.names.fetch_add(1, Relaxed)))
    }

    /// Whether a directory entry is one of these.
    pub fn is_named(name: &std::ffi::OsStr) -> bool {
        name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
    }

    /// Removes it now, even though others still hold it.
    pub fn remove(&self) {
        let _ = (0..REMOVE_TRIES).find(|_| fs::remove_dir_all(&self.path).is_ok() || !self.path.exists());
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.remove();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leftovers_are_swept_and_directories_in_use_are_not() {
        let parent = tempfile::tempdir().unwrap();
        let (in_use, leftover) = (Scratch::create(parent.path()).unwrap(), parent.path().join(format!("{PREFIX}old")));
        fs::create_dir_all(leftover.join("spills")).unwrap();
        drop(Scratch::create(parent.path()).unwrap());
        let left: Vec<_> = fs::read_dir(parent.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(left, [in_use.path()]);
    }
}
