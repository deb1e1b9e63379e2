//! Serves a backup, piece by piece. `state/restore.rs` takes one back in.

use crate::ControlPlane;
use crate::raft::unavailable;
use crate::snapshot::Image;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::{Secret, wire};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A backup that nobody has read from for this long is dropped.
const IDLE_MAX: Duration = Duration::from_secs(60);

/// The backups that are being read, and when each last was.
#[derive(Default)]
pub struct Backups(HashMap<u64, (Image, Instant)>);

/// Checks that a backup is whole and that this release can restore it, and counts its files.
pub fn files_in_backup(backup: std::fs::File) -> Result<u64> {
    Ok(Image(backup.into()).read()?.1.tree.usage().files)
}

impl Backups {
    pub fn expire(&mut self) {
        self.0.retain(|_, (_, read)| read.elapsed() < IDLE_MAX);
    }
}

impl ControlPlane {
    pub(crate) async fn read_backup(
        &self,
        wire::ReadBackup { mut backup, offset }: wire::ReadBackup,
    ) -> Result<wire::BackupPiece> {
        let image = if backup == 0 {
            let ((meta, state), file) = (self.machine.freeze(), self.machine.scratch_file()?);
            backup = Secret::random_number().max(1);
            tokio::task::spawn_blocking(move || Image::write(file, &meta, &state)).await.map_err(unavailable)??
        } else {
            let found = self.backups.lock().unwrap().0.get(&backup).map(|(image, _)| image.clone());
            found.ok_or_else(|| ErrorKind::Other.because("the leader changed during the backup; try again"))?
        };
        self.backups.lock().unwrap().0.insert(backup, (image.clone(), Instant::now()));
        Ok(wire::BackupPiece { backup, length: image.length()?, bytes: image.piece(offset).await? })
    }
}
