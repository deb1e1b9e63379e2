//! Serves a backup, piece by piece. `state/restore.rs` takes one back in.

use crate::ControlPlane;
use crate::raft::unavailable;
use crate::snapshot::Image;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::{Secret, wire};

/// Checks that a backup is whole and that this release can restore it, and counts its files.
pub fn files_in_backup(backup: std::fs::File) -> Result<u64> {
    Ok(Image(backup.into()).read()?.1.tree.usage().files)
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
            let found = self.backups.lock().unwrap().resume(backup);
            found.ok_or_else(|| ErrorKind::Other.because("the leader changed during the backup; try again"))?
        };
        self.backups.lock().unwrap().begin(backup, image.clone());
        Ok(wire::BackupPiece { backup, length: image.length()?, bytes: image.piece(offset).await? })
    }
}
