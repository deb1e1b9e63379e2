//! What is logged of shuffles: the applications that own them, their workers and sources, and the operator's limits.

use super::{Effects, Kept, State};
use serde::{Deserialize, Serialize};
use shardmill_base::limits::{APPLICATION_SHUFFLES_MAX, NAME_BYTES_MAX, PARTITIONS_MAX, SHUFFLE_DISK_PERCENT};
use shardmill_base::{BlockId, ErrorKind, Result, Token};
use shardmill_namespace::{File, References, Tree};
use shardmill_rpc::wire::{self, Request, ShuffleName};
use std::collections::BTreeMap;

const RULES_MAX: usize = 1000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Rule {
    pub quota_bytes: Option<u64>,
    pub pool: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ShuffleRecord {
    generation: u32,
    registration: Kept,
    seal: Option<Kept>,
    /// By source. Each is a `KeepSource`.
    stored: BTreeMap<u32, Kept>,
    /// Once it is sealed.
    pub stored_bytes: u64,
    /// It is all in the block store, so its workers need not keep it.
    pub has_left_workers: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Application {
    pub name: String,
    pool: Option<String>,
    /// Generations are never reused, so no cleaner can take a new shuffle for an old one.
    last_generation: u32,
    pub shuffles: BTreeMap<u64, ShuffleRecord>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Shuffles {
    pub applications: BTreeMap<Token, Application>,
    pub rules: BTreeMap<String, Rule>,
    disk_percent: Option<u8>,
}

pub fn is_change(request: &Request) -> bool {
    use Request::*;
    matches!(request, RegisterApplication(_) | RegisterShuffle(_) | SealShuffle(_) | KeepSource(_) | RemoveShuffle(_))
        || matches!(request, SetShuffleLimits(_))
}

fn check_name(name: &str) -> Result<()> {
    match (1..=NAME_BYTES_MAX).contains(&name.len()) {
        true => Ok(()),
        false => Err(ErrorKind::Invalid
            .because(format!("the name of a job, application or pool has from 1 to {NAME_BYTES_MAX} bytes"))),
    }
}

/// The blocks of some of a shuffle's sources, as a file that refers to them.
fn as_file<'a>(sources: impl Iterator<Item = &'a Option<Box<wire::Part>>>, replicas: u8) -> File {
    let blocks = sources.flatten().flat_map(|part| &part.blocks);
    File { blocks: blocks.map(super::files::file_block).collect(), replicas, ..File::default() }
}

impl ShuffleRecord {
    /// Without a grant, or the places of its blocks.
    pub fn layout(&self) -> wire::Shuffle {
        let Request::RegisterShuffle(register) = self.registration.request() else { unreachable!("one was kept") };
        let mut layout = *register.shuffle;
        if let Some(Request::SealShuffle(seal)) = self.seal.as_ref().map(Kept::request) {
            (layout.sources, layout.winners_digest, layout.stored_bytes) =
                (seal.sources, seal.winners_digest, seal.stored_bytes);
            layout.is_final = layout.replicas == 1 || self.has_left_workers;
        }
        for (&source, kept) in &self.stored {
            let (Request::KeepSource(keep), source) = (kept.request(), &mut layout.sources[source as usize]) else {
                continue;
            };
            (source.data, source.index) = (Some(keep.data), Some(keep.index));
        }
        layout
    }

    fn let_go(self, references: &mut References) {
        let layout = self.layout();
        references.remove_file(&as_file(layout.sources.iter().flat_map(|it| [&it.data, &it.index]), layout.replicas));
    }
}

impl Shuffles {
    pub fn disk_percent(&self) -> u8 {
        self.disk_percent.unwrap_or(SHUFFLE_DISK_PERCENT)
    }

    /// The application's quota and pool, each from the closest rule that gives one.
    pub fn rule_for(&self, Application { name, pool, .. }: &Application) -> Rule {
        let closeness = |pattern: &String| match pattern.strip_suffix('*') {
            _ if pattern == name => Some(usize::MAX),
            prefix => prefix.filter(|prefix| name.starts_with(prefix)).map(str::len),
        };
        let mut rules: Vec<_> =
            self.rules.iter().filter_map(|(pattern, rule)| Some((closeness(pattern)?, rule))).collect();
        rules.sort_by_key(|&(closeness, _)| std::cmp::Reverse(closeness));
        Rule {
            quota_bytes: rules.iter().find_map(|(_, rule)| rule.quota_bytes),
            pool: rules.iter().find_map(|(_, rule)| rule.pool.as_ref()).or(pool.as_ref()).cloned(),
        }
    }

    pub fn application(&self, id: Token) -> Result<&Application> {
        let missing =
            || ErrorKind::NotFound.because(format!("there is no application {id}: it has ended, or never registered"));
        self.applications.get(&id).ok_or_else(missing)
    }

    pub fn get(&self, name: ShuffleName) -> Option<&ShuffleRecord> {
        self.applications
            .get(&Token(name.owner))?
            .shuffles
            .get(&name.number)
            .filter(|it| it.generation == name.generation)
    }

    pub fn has_block(&self, application: Token, block: BlockId) -> bool {
        let shuffles = self.applications.get(&application).into_iter().flat_map(|it| it.shuffles.values());
        let sources = shuffles.filter(|it| !it.stored.is_empty()).flat_map(|it| it.layout().sources);
        sources.flat_map(|it| [it.data, it.index]).flatten().flat_map(|it| it.blocks).any(|it| block == it.name.into())
    }

    fn get_mut(&mut self, name: ShuffleName) -> Result<&mut ShuffleRecord> {
        let found = self.applications.get_mut(&Token(name.owner)).and_then(|it| it.shuffles.get_mut(&name.number));
        let gone =
            || ErrorKind::Conflict.because("it has been removed or registered anew, or its application has ended");
        found.filter(|it| it.generation == name.generation).ok_or_else(gone)
    }

    pub(super) fn lease_ended(&mut self, lease: Token, references: &mut References) {
        self.applications
            .remove(&lease)
            .into_iter()
            .flat_map(|it| it.shuffles)
            .for_each(|(_, it)| it.let_go(references));
    }

    pub(super) fn register_application(&mut self, lease: Token, name: String, pool: Option<String>) -> Result<()> {
        check_name(&name).and(pool.as_deref().map_or(Ok(()), check_name))?;
        self.applications.entry(lease).or_insert(Application {
            name,
            pool,
            last_generation: 0,
            shuffles: BTreeMap::new(),
        });
        Ok(())
    }

    fn register(&mut self, mut register: wire::RegisterShuffle, references: &mut References) -> Result<()> {
        let wire::Shuffle { name, partitions, replicas, .. } = *register.shuffle;
        Tree::check_replicas(replicas)?;
        if !(1..=PARTITIONS_MAX).contains(&partitions) {
            return Err(ErrorKind::Invalid.because(format!("a shuffle has from 1 to {PARTITIONS_MAX} partitions")));
        }
        let present = &self.application(Token(name.owner))?.shuffles;
        if present.len() >= APPLICATION_SHUFFLES_MAX && !present.contains_key(&name.number) {
            let message =
                format!("an application may have {APPLICATION_SHUFFLES_MAX} shuffles; remove those that are done");
            return Err(ErrorKind::OverQuota.because(message));
        }
        let application = self.applications.get_mut(&Token(name.owner)).expect("found above");
        application.last_generation += 1;
        let generation = application.last_generation;
        register.shuffle.name.generation = generation;
        let (registration, (seal, stored)) = (Kept::new(register), <_>::default());
        let record = ShuffleRecord { generation, registration, seal, stored, stored_bytes: 0, has_left_workers: false };
        application.shuffles.insert(name.number, record).into_iter().for_each(|earlier| earlier.let_go(references));
        Ok(())
    }

    fn seal(&mut self, seal: wire::SealShuffle) -> Result<()> {
        let (id, layout) = (Token(seal.shuffle.owner), self.get_mut(seal.shuffle)?.layout());
        if layout.winners_digest != 0 {
            return (layout.winners_digest == seal.winners_digest).ok_or_else(wire::other_winners);
        }
        let is_sound = |it: &wire::Source| {
            let wire::Span { start, end } = it.partitions;
            (it.worker as usize) < layout.workers.len()
                && start < end
                && end <= layout.partitions
                && it.data.is_none()
                && it.index.is_none()
        };
        if seal.winners_digest == 0 || !seal.sources.iter().all(is_sound) {
            return Err(ErrorKind::Invalid.because("its sources are out of range"));
        }
        let application = self.application(id)?;
        let total =
            application.shuffles.values().fold(seal.stored_bytes, |sum, it| sum.saturating_add(it.stored_bytes));
        if self.rule_for(application).quota_bytes.is_some_and(|quota| total > quota) {
            return Err(wire::over_shuffle_quota(id));
        }
        let record = self.get_mut(seal.shuffle)?;
        (record.stored_bytes, record.has_left_workers) = (seal.stored_bytes, seal.sources.is_empty());
        record.seal = Some(Kept::new(seal));
        Ok(())
    }

    fn keep_source(&mut self, keep: wire::KeepSource, references: &mut References) -> Result<()> {
        let record = self.get_mut(keep.shuffle)?;
        let layout = record.layout();
        if layout.sources.get(keep.source as usize).is_some_and(|source| source.data.is_none()) {
            references.add_file(&as_file([Some(keep.data.clone()), Some(keep.index.clone())].iter(), layout.replicas));
            record.stored.insert(keep.source, Kept::new(keep));
            record.has_left_workers = record.stored.len() == layout.sources.len();
        }
        Ok(())
    }

    fn set_limits(&mut self, wire::SetShuffleLimits { rule, disk_percent }: wire::SetShuffleLimits) -> Result<()> {
        if disk_percent.is_some_and(|percent| percent > 100) {
            return Err(ErrorKind::Invalid.because("a share of the disks is from 0 to 100"));
        }
        match rule.map(|rule| *rule) {
            None => {}
            Some(wire::ShuffleRule { pattern, quota_bytes: None, pool: None }) => drop(self.rules.remove(&pattern)),
            Some(rule) if self.rules.len() >= RULES_MAX && !self.rules.contains_key(&rule.pattern) => {
                return Err(ErrorKind::OverQuota.because(format!("there may be {RULES_MAX} rules; end names with *")));
            }
            Some(wire::ShuffleRule { pattern, quota_bytes, pool }) => {
                check_name(&pattern).and(pool.as_deref().map_or(Ok(()), check_name))?;
                self.rules.insert(pattern, Rule { quota_bytes, pool });
            }
        }
        self.disk_percent = disk_percent.or(self.disk_percent);
        Ok(())
    }
}

impl State {
    pub(super) fn change_shuffles(&mut self, request: Request, now: u64, effects: &mut Effects) -> Result<()> {
        let (shuffles, references) = (&mut self.shuffles, &mut self.tree.references);
        match request {
            Request::RegisterApplication(register) => {
                let wire::RegisterApplication { lease, name, pool } = *register;
                self.leases
                    .check(Token(lease))
                    .and_then(|()| shuffles.register_application(Token(lease), name, pool))?;
            }
            Request::RegisterShuffle(register) => shuffles.register(*register, references)?,
            Request::SealShuffle(seal) => shuffles.seal(*seal)?,
            Request::KeepSource(keep) => {
                let lease = Token(keep.lease);
                self.leases.check(lease).and_then(|()| shuffles.keep_source(*keep, references))?;
                self.end_lease(lease, now, effects);
            }
            Request::RemoveShuffle(remove) if shuffles.get(remove.shuffle).is_some() => {
                let application =
                    shuffles.applications.get_mut(&Token(remove.shuffle.owner)).expect("it has a shuffle");
                application.shuffles.remove(&remove.shuffle.number).expect("found above").let_go(references);
            }
            Request::RemoveShuffle(_) => {}
            Request::SetShuffleLimits(set) => shuffles.set_limits(*set)?,
            other => return Err(wire::unsupported(&other)),
        }
        Ok(())
    }
}
