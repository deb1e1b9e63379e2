//! The tree against a model that is a flat map of whole paths.

use super::*;
use crate::{File, FileBlock};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardmill_base::BlockId;
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq)]
enum Thing {
    /// Each block is 10 bytes.
    File {
        serials: Vec<u64>,
        replicas: u8,
    },
    Directory {
        quota: Option<u64>,
    },
}

type Things = BTreeMap<String, Thing>;

#[derive(Clone, Debug, Default)]
struct Model {
    things: Things,
    /// Each item's path, and its things by the rest of theirs.
    trash: Vec<(String, Things)>,
}

#[derive(Clone, Debug)]
enum Step {
    Put(String, u8, bool),
    MakeDirectory(String),
    Remove(String, bool, bool),
    Rename(String, String, bool),
    Join(Vec<String>, String, bool, bool),
    SetReplicas(String, u8),
    SetQuota(String, Option<u64>),
    Restore(usize),
    EmptyTrash,
}

fn below<'a>(things: &'a Things, path: &'a str) -> impl Iterator<Item = (&'a str, &'a Thing)> {
    let rests = things.iter().filter_map(move |(other, thing)| Some((other.strip_prefix(path)?, thing)));
    rests.filter(|(rest, _)| rest.is_empty() || rest.starts_with('/'))
}

fn stored(things: &Things, path: &str) -> u64 {
    let of_thing = |(_, thing): (_, &Thing)| match thing {
        Thing::File { serials, replicas } => 10 * serials.len() as u64 * u64::from(*replicas),
        Thing::Directory { .. } => 0,
    };
    below(things, path).map(of_thing).sum()
}

impl Model {
    fn file(&self, path: &str) -> Option<(Vec<u64>, u8)> {
        let Thing::File { serials, replicas } = self.things.get(path)? else { return None };
        Some((serials.clone(), *replicas))
    }

    fn cut(&mut self, path: &str) -> Option<Things> {
        let cut: Things = below(&self.things, path).map(|(rest, thing)| (rest.into(), thing.clone())).collect();
        cut.keys().for_each(|rest| drop(self.things.remove(&format!("{path}{rest}"))));
        Some(cut).filter(|cut| !cut.is_empty())
    }

    fn graft(&mut self, path: &str, things: Things, replace: bool) -> Option<()> {
        let replaces = replace && self.file(path).is_some() && matches!(things[""], Thing::File { .. });
        (replaces || !self.things.contains_key(path)).then_some(())?;
        for (end, _) in path.match_indices('/').skip(1) {
            let parent = self.things.entry(path[..end].into()).or_insert(Thing::Directory { quota: None });
            matches!(parent, Thing::Directory { .. }).then_some(())?;
        }
        self.things.extend(things.into_iter().map(|(rest, thing)| (format!("{path}{rest}"), thing)));
        Some(())
    }

    /// The model after the step, or `None` if it is refused.
    fn after(&self, step: &Step, serial: u64) -> Option<Self> {
        let (mut next, one) = (self.clone(), |thing| Things::from([(String::new(), thing)]));
        match step.clone() {
            Step::Put(path, replicas, replace) => {
                next.graft(&path, one(Thing::File { serials: vec![serial], replicas }), replace)?;
            }
            Step::MakeDirectory(path) if matches!(self.things.get(&path), Some(Thing::Directory { .. })) => {}
            Step::MakeDirectory(path) => next.graft(&path, one(Thing::Directory { quota: None }), false)?,
            Step::Remove(path, recursive, skip_trash) => {
                let cut = next.cut(&path).filter(|cut| recursive || cut.len() == 1)?;
                next.trash.extend((!skip_trash).then_some((path, cut)));
            }
            Step::Rename(from, to, _) if to.starts_with(&format!("{from}/")) => return None,
            Step::Rename(from, to, replace) => {
                let cut = next.cut(&from)?;
                next.graft(&to, cut, replace)?;
            }
            Step::Join(sources, to, replace, remove) => {
                let files = sources.iter().map(|source| self.file(source)).collect::<Option<Vec<_>>>()?;
                let (replicas, serials) = (files.iter().map(|it| it.1).max()?, files.into_iter().flat_map(|it| it.0));
                next.graft(&to, one(Thing::File { serials: serials.collect(), replicas }), replace)?;
                sources.iter().filter(|source| remove && **source != to).for_each(|source| drop(next.cut(source)));
            }
            Step::SetReplicas(path, replicas) => {
                next.things.insert(path.clone(), Thing::File { serials: self.file(&path)?.0, replicas });
            }
            Step::SetQuota(path, new) => {
                let Thing::Directory { quota } = next.things.get_mut(&path)? else { return None };
                *quota = new;
            }
            Step::Restore(index) => {
                let (path, things) = (index < next.trash.len()).then(|| next.trash.remove(index))?;
                next.graft(&path, things, false)?;
            }
            Step::EmptyTrash => next.trash.clear(),
        }
        let is_over = |(path, thing): (&String, &Thing)| {
            matches!(thing, Thing::Directory { quota: Some(quota) }
                if stored(&next.things, path) > stored(&self.things, path).max(*quota))
        };
        (!self.things.iter().any(is_over)).then_some(next)
    }
}

fn path(text: &str) -> TreePath<'_> {
    TreePath::parse(text).unwrap()
}

fn block(serial: u64) -> BlockId {
    BlockId { serial, ..BlockId::default() }
}

fn file(serial: u64, replicas: u8) -> File {
    File { blocks: vec![FileBlock { id: block(serial), length: 10, crc: 0 }], replicas, ..File::default() }
}

fn apply(tree: &mut Tree, step: &Step, serial: u64) -> Result<()> {
    match step {
        Step::Put(to, replicas, replace) => tree.put_file(&path(to), file(serial, *replicas), *replace, serial),
        Step::MakeDirectory(to) => tree.make_directory(&path(to), serial),
        Step::Remove(from, recursive, skip_trash) => tree.remove(&path(from), *recursive, *skip_trash, serial),
        Step::Rename(from, to, replace) => tree.rename(&path(from), &path(to), *replace, serial),
        Step::Join(sources, to, replace, remove) => {
            let sources: Vec<_> = sources.iter().map(|source| path(source)).collect();
            let joined = tree.joined(&sources)?;
            tree.put_in_place_of(if *remove { &sources } else { &[] }, &path(to), joined, *replace, serial)
        }
        Step::SetReplicas(of, replicas) => tree.set_replicas(&path(of), *replicas),
        Step::SetQuota(of, quota) => tree.set_quota(&path(of), *quota),
        Step::Restore(index) => {
            let id = tree.trash_after(0).nth(*index).map_or(0, |(id, _)| id);
            tree.restore(id, None, serial).map(drop)
        }
        Step::EmptyTrash => {
            tree.empty_trash(None);
            Ok(())
        }
    }
}

/// Lists the tree as the model would hold it, and checks each directory's totals on the way.
fn flatten(tree: &Tree, directory: &Directory, prefix: &str, things: &mut Things) {
    let mut contents = Usage::default();
    for (name, inode) in tree.children(directory, "") {
        contents.add(inode.usage());
        let path = format!("{prefix}/{name}");
        let thing = match inode {
            Inode::File(File { blocks, replicas, .. }) => {
                Thing::File { serials: blocks.iter().map(|block| block.id.serial).collect(), replicas }
            }
            Inode::Directory(child) => {
                flatten(tree, &child, &path, things);
                Thing::Directory { quota: child.quota_bytes }
            }
        };
        things.insert(path, thing);
    }
    assert_eq!(directory.contents, contents, "{prefix}");
}

fn steps() -> impl Strategy<Value = Step> {
    let (path, flag) = (|| "(/(a|ab|é)){1,2}(/a)?", any::<bool>);
    prop_oneof![
        6 => (path(), 1..4u8, flag()).prop_map(|(to, replicas, replace)| Step::Put(to, replicas, replace)),
        1 => path().prop_map(Step::MakeDirectory),
        3 => (path(), flag(), flag()).prop_map(|(from, recursive, skip)| Step::Remove(from, recursive, skip)),
        4 => (path(), path(), flag()).prop_map(|(from, to, replace)| Step::Rename(from, to, replace)),
        4 => (prop::collection::vec(path(), 1..3), path(), flag(), flag())
            .prop_map(|(sources, to, replace, remove)| Step::Join(sources, to, replace, remove)),
        1 => (path(), 1..4u8).prop_map(|(of, replicas)| Step::SetReplicas(of, replicas)),
        2 => (path(), prop::option::of(0..80u64)).prop_map(|(of, quota)| Step::SetQuota(of, quota)),
        2 => (0..2usize).prop_map(Step::Restore),
        1 => Just(Step::EmptyTrash),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_tree_does_what_the_model_does(steps in prop::collection::vec(steps(), 1..80)) {
        let (mut tree, mut model) = (Tree::default(), Model::default());
        for (step, serial) in steps.iter().zip(1..) {
            let (outcome, expected) = (apply(&mut tree, step, serial), model.after(step, serial));
            prop_assert_eq!(outcome.is_ok(), expected.is_some(), "{:?}: {:?}", step, outcome);
            model = expected.unwrap_or(model);
            let mut things = Things::new();
            flatten(&tree, &tree.root, "", &mut things);
            prop_assert_eq!(&things, &model.things);
            prop_assert_eq!(tree.trash_bytes(), model.trash.iter().map(|(_, it)| stored(it, "")).sum::<u64>());

            let mut wanted = BTreeMap::new();
            for thing in model.trash.iter().flat_map(|(_, things)| things.values()).chain(things.values()) {
                let Thing::File { serials, replicas } = thing else { continue };
                for &serial in serials {
                    wanted.entry(block(serial)).and_modify(|most: &mut u8| *most = *replicas.max(most)).or_insert(*replicas);
                }
            }
            let references = &tree.references;
            let actual = references.starting_at(block(0)).map(|id| (id, references.wanted(id).unwrap().1));
            prop_assert_eq!(actual.collect::<BTreeMap<_, _>>(), wanted);
        }
    }
}

#[test]
fn the_trash_expires_by_age_and_a_large_tree_is_reaped_in_steps() {
    let mut tree = Tree::default();
    (0..5000).for_each(|serial| tree.put_file(&path(&format!("/old/{serial}")), file(serial, 1), false, 0).unwrap());
    tree.put_file(&path("/new"), file(5000, 1), false, 0).unwrap();
    tree.references.pin(block(7));
    tree.remove(&path("/old"), true, false, 10).unwrap();
    tree.remove(&path("/new"), false, false, 20).unwrap();
    tree.empty_trash(Some(19));
    assert!(tree.needs_reaping());
    (0..2).for_each(|_| tree.reap());
    assert!(!tree.needs_reaping() && tree.entries.is_empty());
    assert!(tree.references.starting_at(block(0)).eq([block(7), block(5000)]));
    assert!(tree.trash_after(0).map(|(_, trashed)| trashed.path).eq(["/new"]));
}

#[test]
fn paths_past_the_limits_are_refused_even_by_a_move() {
    for text in ["a", "/a/../b", "/a\0", &format!("/{}", "n".repeat(256)), &"/d".repeat(2049)] {
        assert_eq!(TreePath::parse(text).unwrap_err().kind, ErrorKind::Invalid);
    }
    let mut tree = Tree::default();
    tree.make_directory(&path(&"/d".repeat(2048)), 0).unwrap();
    assert_eq!(tree.rename(&path("/d"), &path("/dd"), false, 0).unwrap_err().kind, ErrorKind::Invalid);
    tree.rename(&path("/d"), &path("/e"), false, 0).unwrap();
}
