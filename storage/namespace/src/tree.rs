//! Directories, files, and the count of references to each block.

use crate::TreePath;
use serde::{Deserialize, Serialize};
use shardmill_base::{BlockId, Error, ErrorKind, Result};
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileBlock {
    pub id: BlockId,
    pub length: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub blocks: Box<[FileBlock]>,
    pub replicas: u8,
    pub modified_unix_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Directory {
    children: BTreeMap<Box<str>, Inode>,
    pub modified_unix_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Inode {
    File(File),
    Directory(Directory),
}

/// The namespace. A change that fails changes nothing, and one that succeeds returns the blocks that it set free.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    root: Inode,
    files: u64,
    /// From files, and from pins.
    references: HashMap<BlockId, u32>,
}

impl File {
    pub fn length(&self) -> u64 {
        self.blocks.iter().map(|block| block.length).sum()
    }
}

impl Directory {
    /// In byte order.
    pub fn children_after(&self, name: &str) -> impl Iterator<Item = (&str, &Inode)> {
        self.children.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(name, inode)| (&**name, inode))
    }
}

impl Default for Tree {
    fn default() -> Self {
        Self { root: Inode::Directory(Directory::default()), files: 0, references: HashMap::new() }
    }
}

fn conflict(path: &TreePath, cause: &str) -> Error {
    ErrorKind::Conflict.because(format!("{path}: {cause}"))
}

impl Tree {
    pub fn file_count(&self) -> u64 {
        self.files
    }

    pub fn block_count(&self) -> u64 {
        self.references.len() as u64
    }

    pub fn is_referenced(&self, block: BlockId) -> bool {
        self.references.contains_key(&block)
    }

    pub fn get(&self, path: &TreePath) -> Result<&Inode> {
        self.find(path)
            .ok()
            .flatten()
            .ok_or_else(|| ErrorKind::NotFound.because(format!("{path}: no such file or directory")))
    }

    /// `None` if the path is free, and an error if a file is in its way.
    fn find(&self, path: &TreePath) -> Result<Option<&Inode>> {
        let mut inode = &self.root;
        for &name in path.names() {
            let Inode::Directory(directory) = inode else { return Err(conflict(path, "one of its parents is a file")) };
            let Some(child) = directory.children.get(name) else { return Ok(None) };
            inode = child;
        }
        Ok(Some(inode))
    }

    /// Creates what is missing. The caller has checked that no file is in the way.
    fn directory_mut(&mut self, names: &[&str], now: u64) -> &mut Directory {
        fn directory(inode: &mut Inode) -> &mut Directory {
            let Inode::Directory(directory) = inode else { unreachable!("checked by the caller") };
            directory
        }
        names.iter().fold(directory(&mut self.root), |parent, &name| {
            let create = || {
                parent.modified_unix_ms = now;
                Inode::Directory(Directory { modified_unix_ms: now, ..Directory::default() })
            };
            directory(parent.children.entry(name.into()).or_insert_with(create))
        })
    }

    /// Creates parents too, and accepts a directory that exists.
    pub fn make_directory(&mut self, path: &TreePath, now: u64) -> Result<()> {
        if let Some(Inode::File(_)) = self.find(path)? {
            return Err(conflict(path, "a file of that name exists"));
        }
        self.directory_mut(path.names(), now);
        Ok(())
    }

    pub fn check_put_file(&self, path: &TreePath, replace: bool) -> Result<()> {
        match self.find(path)? {
            Some(Inode::Directory(_)) => Err(conflict(path, "it is a directory; end the path with / to write into it")),
            Some(Inode::File(_)) if !replace => Err(conflict(path, "the file exists; pass --force to replace it")),
            _ => Ok(()),
        }
    }

    pub fn put_file(&mut self, path: &TreePath, file: File, replace: bool, now: u64) -> Result<Vec<BlockId>> {
        self.check_put_file(path, replace)?;
        let (&name, parents) = path.names().split_last().expect("the root is a directory");
        self.pin(file.blocks.iter().map(|block| block.id));
        self.files += 1;
        let parent = self.directory_mut(parents, now);
        parent.modified_unix_ms = now;
        let replaced = parent.children.insert(name.into(), Inode::File(file));
        Ok(self.discard(replaced))
    }

    /// A directory of parts must be new or empty, so that two outputs never mix.
    pub fn check_put_parts(&self, path: &TreePath) -> Result<()> {
        match self.find(path)? {
            Some(Inode::Directory(directory)) if directory.children.is_empty() => Ok(()),
            Some(_) => Err(conflict(path, "it exists and is not an empty directory; remove it or choose another")),
            None => Ok(()),
        }
    }

    pub fn put_parts(&mut self, path: &TreePath, parts: Vec<(String, File)>, now: u64) -> Result<()> {
        self.check_put_parts(path)?;
        self.make_directory(path, now)?;
        parts.into_iter().try_for_each(|(name, file)| self.put_file(&path.join(&name), file, false, now).map(drop))
    }

    pub fn remove(&mut self, path: &TreePath, recursive: bool, now: u64) -> Result<Vec<BlockId>> {
        let Some((&name, parents)) = path.names().split_last() else {
            return Err(ErrorKind::Invalid.because("/: the root cannot be removed"));
        };
        if !recursive && matches!(self.get(path)?, Inode::Directory(directory) if !directory.children.is_empty()) {
            return Err(conflict(path, "the directory is not empty; pass -r to remove everything in it"));
        }
        self.get(path)?;
        let parent = self.directory_mut(parents, now);
        parent.modified_unix_ms = now;
        let removed = parent.children.remove(name);
        Ok(self.discard(removed))
    }

    fn discard(&mut self, inode: Option<Inode>) -> Vec<BlockId> {
        let (mut rest, mut freed) = (Vec::from_iter(inode), Vec::new());
        while let Some(inode) = rest.pop() {
            match inode {
                Inode::Directory(directory) => rest.extend(directory.children.into_values()),
                Inode::File(file) => {
                    self.files -= 1;
                    freed.append(&mut self.unpin(file.blocks.iter().map(|block| block.id)));
                }
            }
        }
        freed
    }

    /// Keeps blocks even if their files go.
    pub fn pin(&mut self, blocks: impl IntoIterator<Item = BlockId>) {
        blocks.into_iter().for_each(|block| *self.references.entry(block).or_default() += 1);
    }

    pub fn unpin(&mut self, blocks: impl IntoIterator<Item = BlockId>) -> Vec<BlockId> {
        let is_last = |block: &BlockId| {
            let references = self.references.get_mut(block).expect("the block was pinned");
            *references -= 1;
            *references == 0 && self.references.remove(block).is_some()
        };
        blocks.into_iter().filter(is_last).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> TreePath<'_> {
        TreePath::parse(text).unwrap()
    }

    fn block(serial: u64) -> BlockId {
        BlockId { serial, ..BlockId::default() }
    }

    fn file(serial: u64) -> File {
        File { blocks: [FileBlock { id: block(serial), length: 1 }].into(), ..File::default() }
    }

    #[test]
    fn a_refused_change_changes_nothing() {
        let mut tree = Tree::default();
        tree.put_file(&path("/a/b"), file(1), false, 1).unwrap();
        let before = tree.clone();
        let refusals = [
            tree.put_file(&path("/a//b/."), file(2), false, 2).map(drop),
            tree.put_file(&path("/a"), file(2), true, 2).map(drop),
            tree.put_file(&path("/"), file(2), true, 2).map(drop),
            tree.put_file(&path("/a/b/c"), file(2), true, 2).map(drop),
            tree.put_parts(&path("/a"), vec![("part".into(), file(2))], 2),
            tree.make_directory(&path("/a/b"), 2),
            tree.remove(&path("/a"), false, 2).map(drop),
        ];
        assert!(refusals.into_iter().all(|refusal| refusal.unwrap_err().kind == ErrorKind::Conflict));
        assert_eq!(tree.remove(&path("/x/y"), true, 2).unwrap_err().kind, ErrorKind::NotFound);
        assert_eq!(tree, before);
    }

    #[test]
    fn a_block_is_freed_by_its_last_reference() {
        let mut tree = Tree::default();
        tree.put_file(&path("/a/b"), file(1), false, 0).unwrap();
        assert_eq!(tree.put_file(&path("/a/b"), file(2), true, 0).unwrap(), [block(1)]);
        tree.pin([block(2)]);
        assert_eq!(tree.remove(&path("/a"), true, 0).unwrap(), []);
        assert_eq!(tree.unpin([block(2)]), [block(2)]);
        assert_eq!((tree.file_count(), tree.block_count()), (0, 0));
    }

    #[test]
    fn paths_past_the_limits_are_refused() {
        for text in ["a", "/a/../b", "/a\0", &format!("/{}", "n".repeat(256)), &"/d".repeat(129)] {
            assert_eq!(TreePath::parse(text).unwrap_err().kind, ErrorKind::Invalid);
        }
    }
}
