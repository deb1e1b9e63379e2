//! Each change to the tree, with the checks that come before it.

use super::{Tree, conflict, path_bytes};
use crate::{Directory, File, Inode, TreePath};
use bytesize::ByteSize;
use shardmill_base::limits::{FILE_BLOCKS_MAX, PATH_BYTES_MAX, REPLICAS_MAX};
use shardmill_base::{ErrorKind, Result};
use std::collections::HashSet;

pub(super) fn check_block_count(path: &TreePath, blocks: usize) -> Result<()> {
    match blocks {
        ..=FILE_BLOCKS_MAX => Ok(()),
        _ => Err(ErrorKind::Invalid
            .because(format!("{path}: a file may have at most {FILE_BLOCKS_MAX} blocks; use a larger --block-size"))),
    }
}

impl Tree {
    pub fn check_replicas(replicas: u8) -> Result<()> {
        match replicas {
            1..=REPLICAS_MAX => Ok(()),
            _ => Err(ErrorKind::Invalid.because(format!("a file has from 1 to {REPLICAS_MAX} replicas"))),
        }
    }

    /// Checks the quotas of the directories down to `path`, if it gains `added` bytes while each of `freed` goes.
    fn check_quotas(&self, path: &TreePath, added: u64, freed: &[(&TreePath, u64)]) -> Result<()> {
        let spot = self.find(path)?;
        let own = spot.inode.as_ref().and_then(|it| if let Inode::Directory(own) = it { Some(own) } else { None });
        for (depth, directory) in spot.parents.iter().chain(own).enumerate() {
            let Some(quota) = directory.quota_bytes else { continue };
            let (ancestor, used) = (path.ancestor(depth), directory.contents.stored_bytes);
            let within = freed.iter().filter(|(freed, _)| freed.is_within(&ancestor));
            let growth = added.saturating_sub(within.map(|(_, bytes)| bytes).sum());
            if growth > 0 && used.saturating_add(growth) > quota {
                let [growth, used, quota] = [growth, used, quota].map(ByteSize);
                return Err(ErrorKind::OverQuota.because(format!(
                    "{path} needs {growth} with its replicas, and {ancestor} has used {used} of its quota of {quota}; \
                     remove files or see `shardmill fs quota`"
                )));
            }
        }
        Ok(())
    }

    /// Checks that `path` is free or may be replaced, and returns the stored bytes that replacing it frees.
    fn check_free(&self, path: &TreePath, replace: bool) -> Result<u64> {
        match self.find(path)?.inode {
            Some(Inode::Directory(_)) => {
                Err(conflict(path, "it is a directory, which no file replaces; end a destination with / to go into it"))
            }
            Some(Inode::File(_)) if !replace => Err(conflict(path, "the file exists; pass --force to replace it")),
            Some(Inode::File(file)) => Ok(file.stored_bytes()),
            None => Ok(0),
        }
    }

    /// Checks that `inode` may move to `to`, out of `from` or out of the trash.
    pub(super) fn check_move(
        &self,
        inode: &Inode,
        from: Option<&TreePath>,
        to: &TreePath,
        replace: bool,
    ) -> Result<()> {
        if matches!((inode, self.find(to)?.inode), (Inode::Directory(_), Some(_))) {
            return Err(conflict(to, "it exists, and a directory replaces nothing; remove it or choose another"));
        }
        if path_bytes(to.names()) + inode.reach_bytes() > PATH_BYTES_MAX {
            return Err(ErrorKind::Invalid.because(format!("{to}: a path below it would pass {PATH_BYTES_MAX} bytes")));
        }
        let bytes = inode.usage().stored_bytes;
        let freed: Vec<_> =
            from.map(|from| (from, bytes)).into_iter().chain([(to, self.check_free(to, replace)?)]).collect();
        self.check_quotas(to, bytes, &freed)
    }

    fn file(&self, path: &TreePath) -> Result<File> {
        match self.get(path)? {
            Inode::File(file) => Ok(file),
            Inode::Directory(_) => Err(ErrorKind::Other.because(format!("{path}: it is a directory"))),
        }
    }

    /// Creates parents too, and accepts a directory that exists.
    pub fn make_directory(&mut self, path: &TreePath, now: u64) -> Result<()> {
        match self.find(path)?.inode {
            Some(Inode::File(_)) => return Err(conflict(path, "a file of that name exists")),
            Some(Inode::Directory(_)) => {}
            None => {
                let directory = self.new_directory(now);
                self.set(path, Some(Inode::Directory(directory)), now);
            }
        }
        Ok(())
    }

    pub fn check_put_file(&self, path: &TreePath, stored_bytes: u64, replace: bool) -> Result<()> {
        self.check_quotas(path, stored_bytes, &[(path, self.check_free(path, replace)?)])
    }

    pub fn put_file(&mut self, path: &TreePath, file: File, replace: bool, now: u64) -> Result<()> {
        check_block_count(path, file.blocks.len())?;
        self.check_put_file(path, file.stored_bytes(), replace)?;
        self.place_file(path, file, now);
        Ok(())
    }

    fn place_file(&mut self, path: &TreePath, file: File, now: u64) {
        self.references.add_file(&file);
        let replaced = self.set(path, Some(Inode::File(file)), now);
        self.discard(replaced);
    }

    /// A directory of parts must be new or empty, so that two outputs never mix.
    pub fn check_put_parts(&self, path: &TreePath, stored_bytes: u64) -> Result<()> {
        match self.find(path)?.inode {
            Some(Inode::Directory(directory)) if directory.is_empty() => {}
            Some(_) => {
                return Err(conflict(path, "it exists and is not an empty directory; remove it or choose another"));
            }
            None => {}
        }
        self.check_quotas(path, stored_bytes, &[])
    }

    pub fn put_parts(&mut self, path: &TreePath, parts: Vec<(String, File)>, now: u64) -> Result<()> {
        parts.iter().try_for_each(|(_, file)| check_block_count(path, file.blocks.len()))?;
        self.check_put_parts(path, parts.iter().map(|(_, file)| file.stored_bytes()).sum())?;
        self.make_directory(path, now)?;
        parts.into_iter().for_each(|(name, file)| self.place_file(&path.join(&name), file, now));
        Ok(())
    }

    pub fn rename(&mut self, from: &TreePath, to: &TreePath, replace: bool, now: u64) -> Result<()> {
        let inode = self.get(from)?;
        if from == to {
            return Ok(());
        }
        if to.is_within(from) {
            return Err(ErrorKind::Invalid.because(format!("{from} cannot move into itself")));
        }
        self.check_move(&inode, Some(from), to, replace)?;
        self.set(from, None, now);
        self.drop_uploads_if_bucket(from);
        let replaced = self.set(to, Some(inode), now);
        self.discard(replaced);
        Ok(())
    }

    /// The file that shares the blocks of `sources`, in order. It has the first one's layout and time.
    pub fn joined(&self, sources: &[TreePath]) -> Result<File> {
        let (first, rest) =
            sources.split_first().ok_or_else(|| ErrorKind::Invalid.because("there is no file to join"))?;
        let mut joined = self.file(first)?;
        for source in rest {
            joined.append(self.file(source)?);
            check_block_count(first, joined.blocks.len())?;
        }
        Ok(joined)
    }

    /// Puts `file` at `to`, and removes the files `sources` in the same step.
    pub fn put_in_place_of(
        &mut self,
        sources: &[TreePath],
        to: &TreePath,
        file: File,
        replace: bool,
        now: u64,
    ) -> Result<()> {
        let mut seen = HashSet::from([to.names()]);
        let others: Vec<_> = sources.iter().filter(|source| seen.insert(source.names())).collect();
        let freed = others.iter().map(|&source| Ok((source, self.file(source)?.stored_bytes())));
        let freed = freed.chain([self.check_free(to, replace).map(|bytes| (to, bytes))]);
        self.check_quotas(to, file.stored_bytes(), &freed.collect::<Result<Vec<_>>>()?)?;
        self.place_file(to, file, now);
        for source in others {
            let removed = self.set(source, None, now);
            self.discard(removed);
        }
        Ok(())
    }

    pub fn set_replicas(&mut self, path: &TreePath, replicas: u8) -> Result<()> {
        Self::check_replicas(replicas)?;
        let earlier = self.file(path)?;
        let file = File { replicas, ..earlier.clone() };
        self.check_put_file(path, file.stored_bytes(), true)?;
        self.references.add_file(&file);
        self.references.remove_file(&earlier);
        self.amend(path, Inode::File(file));
        Ok(())
    }

    /// A quota below what is used removes nothing, and lets nothing more in.
    pub fn set_quota(&mut self, path: &TreePath, quota_bytes: Option<u64>) -> Result<()> {
        let Inode::Directory(directory) = self.get(path)? else {
            return Err(ErrorKind::Other.because(format!("{path}: only a directory has a quota")));
        };
        self.amend(path, Inode::Directory(Directory { quota_bytes, ..directory }));
        Ok(())
    }
}
