//! The requests that change the namespace.

use super::{Effects, State};
use shardmill_base::limits::BLOCK_BYTES_MAX;
use shardmill_base::{Alignment, ErrorKind, Result, Token, part_name};
use shardmill_namespace::{File, FileBlock, Tree, TreePath};
use shardmill_rpc::wire::{self, Reply, Request};

pub fn is_change(request: &Request) -> bool {
    use Request::*;
    matches!(request, MakeDirectory(_) | CloseFile(_) | Rename(_) | Concatenate(_) | SetReplicas(_) | SetQuota(_))
        || matches!(request, Remove(_) | RestoreTrashed(_) | EmptyTrash(_) | Reap(_))
        || super::objects::is_change(request)
}

pub(super) fn file_block(block: &wire::Block) -> FileBlock {
    FileBlock { id: block.name.into(), length: block.length as u32, crc: block.crc }
}

impl State {
    pub fn check_writable(&self) -> Result<()> {
        match self.is_in_safe_mode {
            false => Ok(()),
            true => Err(ErrorKind::Conflict
                .because("the cluster is in safe mode, so no file changes; `shardmill cluster safemode off` ends it")),
        }
    }

    pub(super) fn change_files(&mut self, request: Request, now: u64, effects: &mut Effects) -> Result<Reply> {
        self.check_writable()?;
        let (tree, path) = (&mut self.tree, TreePath::parse);
        match &request {
            Request::MakeDirectory(make) => tree.make_directory(&path(&make.path)?, now)?,
            Request::Rename(rename) => tree.rename(&path(&rename.from)?, &path(&rename.to)?, rename.replace, now)?,
            Request::SetReplicas(set) => tree.set_replicas(&path(&set.path)?, set.replicas)?,
            Request::SetQuota(set) => tree.set_quota(&path(&set.path)?, set.bytes)?,
            Request::Remove(remove) => tree.remove(&path(&remove.path)?, remove.recursive, remove.skip_trash, now)?,
            Request::EmptyTrash(empty) => {
                tree.empty_trash((empty.age_ms > 0).then(|| now.saturating_sub(empty.age_ms)))
            }
            Request::Reap(_) => tree.reap(),
            Request::RestoreTrashed(restore) => {
                let restored = tree.restore(restore.id, restore.to.as_deref(), now)?;
                return Ok(crate::queries::describe(restored.clone(), &tree.get(&TreePath::parse(&restored)?)?).into());
            }
            Request::Concatenate(join) => {
                let sources = join.sources.iter().map(|source| path(source)).collect::<Result<Vec<_>>>()?;
                let file = tree.joined(&sources)?;
                let file = File { modified_unix_ms: if join.keep_time { file.modified_unix_ms } else { now }, ..file };
                let removed = if join.remove_sources { &sources[..] } else { &[] };
                tree.put_in_place_of(removed, &path(&join.to)?, file, join.replace, now)?;
            }
            Request::CloseFile(close) => {
                self.publish(Token(close.lease), &close.destination, std::slice::from_ref(&close.part), now)?;
                if !close.keep_lease {
                    self.end_lease(Token(close.lease), now, effects);
                }
            }
            _ => return self.change_objects(request, now),
        }
        Ok(().into())
    }

    /// Whether `bytes` could be published there now.
    pub fn check_destination<'a>(&self, destination: &'a wire::Destination, bytes: u64) -> Result<TreePath<'a>> {
        let (path, replicas) = (TreePath::parse(&destination.path)?, destination.layout.replicas);
        self.check_writable()?;
        Tree::check_replicas(replicas)?;
        let stored_bytes = bytes.saturating_mul(replicas.into());
        if let Some(write) = &destination.object {
            self.check_object_write(&destination.path, write, stored_bytes)?;
        } else if destination.is_directory {
            TreePath::parse(&path.join(&part_name(0)).to_string())?;
            self.tree.check_put_parts(&path, stored_bytes)?;
        } else {
            self.tree.check_put_file(&path, stored_bytes, destination.replace)?;
        }
        Ok(path)
    }

    /// Makes the blocks written under `owner` into one file, or into a file per part.
    pub(super) fn publish(
        &mut self,
        owner: Token,
        to: &wire::Destination,
        parts: &[wire::Part],
        now: u64,
    ) -> Result<()> {
        self.leases.check(owner)?;
        let path = self.check_destination(to, 0)?;
        let is_valid =
            |block: &wire::Block| block.name.owner == owner.0 && (1..=BLOCK_BYTES_MAX).contains(&block.length);
        if !parts.iter().flat_map(|part| &part.blocks).all(is_valid) {
            let cause = "a block's length is out of range, or it was written under another lease";
            return Err(ErrorKind::Invalid.because(format!("{path}: {cause}")));
        }
        let file = |parts: &[wire::Part]| {
            let blocks = parts.iter().flat_map(|part| &part.blocks);
            File {
                blocks: blocks.map(file_block).collect(),
                replicas: to.layout.replicas,
                block_bytes: to.layout.block_bytes,
                alignment: Alignment::from_code(to.layout.alignment),
                modified_unix_ms: to.modified_unix_ms.unwrap_or(now),
                attributes: None,
            }
        };
        if let Some(write) = &to.object {
            return self.publish_object(&to.path, write, file(parts), now);
        }
        match to.is_directory {
            true => self.tree.put_parts(&path, (0..).map(part_name).zip(parts.chunks(1).map(file)).collect(), now),
            false => self.tree.put_file(&path, file(parts), to.replace, now),
        }
    }
}
