//! Replaces the state with a backup's. The backup travels through the log, so every member does the same.

use super::{Effects, State};
use crate::snapshot;
use shardmill_base::limits::RESERVED_VALUES;
use shardmill_base::{Context, ErrorKind, Result};
use shardmill_coordination::Leases;
use shardmill_rpc::wire;
use std::{collections::VecDeque, io, sync::Arc};

/// Pieces as one stream of bytes.
struct Pieces<'a>(VecDeque<&'a [u8]>);

impl io::Read for Pieces<'_> {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        while self.0.pop_front_if(|piece| piece.is_empty()).is_some() {}
        self.0.front_mut().map_or(Ok(0), |piece| piece.read(target))
    }
}

impl State {
    pub(super) fn restore(&mut self, piece: wire::RestorePiece, now: u64) -> Result<()> {
        let mut pieces = std::mem::take(&mut self.restoring);
        if !piece.replace && self.has_users_data() {
            let cause = "the cluster has files, values or keys; pass --force to go back to the backup, and lose all \
                         that came after it";
            return Err(ErrorKind::Conflict.because(cause));
        }
        pieces.retain(|_| piece.offset > 0);
        if pieces.iter().map(|piece| piece.len() as u64).sum::<u64>() != piece.offset {
            return Err(ErrorKind::Conflict.because("the leader changed or another restore began meanwhile; try again"));
        }
        let is_last = piece.offset + piece.bytes.len() as u64 >= piece.length;
        pieces.push(Arc::new(piece.bytes.into()));
        if !is_last {
            self.restoring = pieces;
            return Ok(());
        }
        let backup = snapshot::read(|| Pieces(pieces.iter().map(|piece| &piece[..]).collect()));
        self.adopt(Self { restored_unix_ms: now, ..backup.context(|| "the backup")?.1 })
    }

    fn has_users_data(&self) -> bool {
        self.tree.usage() != <_>::default()
            || self.tree.references.block_count() > 0
            || self.values.view("/", true).children.iter().any(|value| value.path != RESERVED_VALUES)
            || !self.keys.list().is_empty()
    }

    fn adopt(&mut self, mut backup: Self) -> Result<()> {
        let incarnation = self.leases.last().max(backup.leases.last()).incarnation().checked_add(1);
        let incarnation =
            incarnation.ok_or_else(|| ErrorKind::Other.because("the cluster has been restored too often"))?;
        let open: Vec<_> = backup.leases.held().collect();
        backup.lineage.resume(&self.lineage, backup.leases.last(), open.iter().copied());
        backup.values.resume(&self.values, incarnation);
        open.into_iter().for_each(|lease| backup.end_lease(lease, backup.restored_unix_ms, &mut Effects::default()));
        // What is known of a node now, such as that a disk has failed, is newer than the backup.
        for (node, member) in self.nodes.iter() {
            backup.nodes.insert(node, member.clone());
        }
        backup.keys.resume(&self.keys);
        let (leases, replies) = (Leases::new(incarnation), std::mem::take(&mut self.replies));
        *self = Self { leases, replies, restoring: Vec::new(), is_in_safe_mode: false, ..backup };
        Ok(())
    }
}
