//! Many small local files. Each is synced and then renamed like any output, and they share those syncs.

use super::{Scratch, Staging};
use crate::unblock;
use shardmill_base::{Context, Error, Result, SharedSync};
use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::{path::Path, rc::Rc, sync::Arc, time::SystemTime};

/// ext4, XFS, Btrfs, ZFS, overlayfs and tmpfs. On others, such as FUSE, `syncfs` may do nothing.
const SYNCED_WHOLE: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0x794c_7630, 0x0102_1994];

#[derive(Default)]
pub struct SmallOutputs(RefCell<HashMap<u64, Rc<FileSystem>>>);

struct FileSystem {
    /// It was opened before the first write, and so hears of every error since.
    handle: Arc<File>,
    syncs: SharedSync,
    /// The kernel tells of it only once.
    failure: OnceCell<Error>,
}

impl FileSystem {
    async fn sync(&self) -> Result<()> {
        let sync = async {
            self.failure.get().cloned().map_or(Ok(()), Err)?;
            let handle = self.handle.clone();
            let synced = unblock(move || Ok(rustix::fs::syncfs(&handle).map_err(std::io::Error::from)?)).await;
            synced.map_err(|error| self.failure.get_or_init(|| error).clone())
        };
        self.syncs.run(sync).await
    }
}

impl SmallOutputs {
    /// Whether it can serve the directory that `scratch` is in.
    pub fn serves(scratch: &Scratch) -> bool {
        rustix::fs::statfs(scratch.path()).is_ok_and(|it| SYNCED_WHOLE.contains(&(it.f_type as u32)))
    }

    fn file_system(&self, scratch: &Scratch) -> Result<Rc<FileSystem>> {
        let (device, mut known) = (scratch.path().metadata()?.dev(), self.0.borrow_mut());
        if let Some(found) = known.get(&device) {
            return Ok(found.clone());
        }
        let handle = File::open(scratch.path())?.into();
        let new = Rc::new(FileSystem { handle, syncs: SharedSync::default(), failure: OnceCell::new() });
        known.insert(device, new.clone());
        Ok(new)
    }

    /// `path` is beside `scratch`.
    pub async fn write(
        &self,
        scratch: &Arc<Scratch>,
        path: &Path,
        bytes: &[u8],
        replace: bool,
        modified: Option<SystemTime>,
    ) -> Result<()> {
        let write = async {
            let (file_system, staging) = (self.file_system(scratch)?, Staging::beside(path, replace, Some(scratch))?);
            let mut file = File::create_new(&staging.path)?;
            file.write_all(bytes).and_then(|()| modified.map_or(Ok(()), |time| file.set_modified(time)))?;
            drop(file);
            file_system.sync().await?;
            staging.rename()?;
            file_system.sync().await
        };
        write.await.context(|| format!("cannot write {}", path.display()))
    }
}
