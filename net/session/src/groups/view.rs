//! A group as the tree holds it, and what each server should do about it.
//!
//! | Value | Holds |
//! |---|---|
//! | The group's path | Its [`Settings`] |
//! | `server-NAME` | A grant under the server's session |
//! | `plan` | Who should own what. One server writes it |
//! | `owner-N` | A grant that names the owner, so nobody else can have one until that ends |

use super::{Assignment, Policy, Server};
use crate::{Change, View};
use serde::{Deserialize, Serialize};
use shardmill_base::limits::GROUP_PARTITIONS_MAX;
use shardmill_base::{ErrorKind, Result, Token};
use std::collections::{BTreeMap, HashMap};

pub(super) const SERVER: &str = "server-";
const OWNER: &str = "owner-";
pub(super) const PLAN: &str = "plan";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    pub partitions: u32,
    pub policy: Policy,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    #[serde(flatten)]
    pub server: Server,
    pub has_policy: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Plan {
    settings_version: u64,
    /// By each server's token. It lists all that were there, so it shows when it is out of date.
    shares: BTreeMap<u64, Vec<u32>>,
}

/// The server that has a partition. It may have left the group, and be finishing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub name: String,
    pub address: String,
    /// It rises with each new owner, and is the fencing token of the partition.
    #[serde(skip)]
    pub generation: Token,
}

/// A group at one moment.
#[derive(Clone, Debug)]
pub struct GroupView {
    pub policy: Policy,
    /// Oldest first.
    pub servers: Vec<Server>,
    /// For each partition. One has no owner while it is being handed over.
    pub owners: Vec<Option<Owner>>,
    path: String,
    settings_version: u64,
    /// Of each server, and whether it has brought a policy.
    tokens: Vec<(u64, bool)>,
    plan: Plan,
    plan_version: u64,
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        if !(1..=GROUP_PARTITIONS_MAX).contains(&self.partitions) {
            return Err(ErrorKind::Invalid.because(format!("a group has from 1 to {GROUP_PARTITIONS_MAX} partitions")));
        }
        let (Policy::Static(shares), mut seen) = (&self.policy, std::collections::HashSet::new()) else {
            return Ok(());
        };
        shares.keys().try_for_each(|name| super::check_server_name(name))?;
        shares.values().flatten().find(|&&it| it >= self.partitions || !seen.insert(it)).map_or(Ok(()), |partition| {
            let last = self.partitions - 1;
            Err(ErrorKind::Invalid.because(format!("partition {partition} is given twice, or is not from 0 to {last}")))
        })
    }
}

impl GroupView {
    pub(super) fn of(path: &str, View { value, children, .. }: View) -> Result<Self> {
        let missing = || ErrorKind::NotFound.because(format!("{path}: no such group; see `shardmill group create`"));
        let value = value.filter(|value| !value.data.is_empty()).ok_or_else(missing)?;
        let Settings { partitions, policy } = value.json::<Settings>().and_then(|it| it.check().map(|()| it))?;
        let grants = |prefix| children.iter().filter(move |it| it.is_grant && it.name().starts_with(prefix));
        let mut entries = grants(SERVER).map(|it| Ok((it.owner, it.json()?))).collect::<Result<Vec<(_, Entry)>>>()?;
        entries.sort_by_key(|(token, _)| *token);
        let mut owners = vec![None; partitions as usize];
        for grant in grants(OWNER) {
            let owner = grant.name()[OWNER.len()..].parse().ok().and_then(|index: usize| owners.get_mut(index));
            if let Some(owner) = owner {
                *owner = Some(Owner { generation: Token(grant.owner), ..grant.json()? });
            }
        }
        let plan = children.iter().find(|child| child.name() == PLAN);
        let (servers, tokens) = entries.into_iter().map(|(token, it)| (it.server, (token, it.has_policy))).unzip();
        let (plan, plan_version) =
            (plan.and_then(|it| it.json().ok()).unwrap_or_default(), plan.map_or(0, |it| it.version));
        Ok(Self {
            policy,
            servers,
            owners,
            path: path.into(),
            settings_version: value.version,
            tokens,
            plan,
            plan_version,
        })
    }

    fn is_planned(&self) -> bool {
        self.plan.settings_version == self.settings_version
            && self.plan.shares.keys().eq(self.tokens.iter().map(|(token, _)| token))
    }

    /// The change that brings the plan up to date, if it is out of date and that falls to `me`.
    pub(super) fn replan(
        &self,
        me: Token,
        custom: impl FnOnce(&[Server], &Assignment) -> Assignment,
    ) -> Result<Option<Change>> {
        let planner = self.tokens.iter().find(|(_, has_policy)| *has_policy || self.policy != Policy::Custom);
        if self.is_planned() || planner.is_none_or(|&(token, _)| token != me.0) {
            return Ok(None);
        }
        let index: HashMap<_, _> = self.servers.iter().enumerate().map(|(index, it)| (&it.name, index)).collect();
        let mut present: Assignment =
            self.owners.iter().map(|owner| index.get(&owner.as_ref()?.name).copied()).collect();
        // One that is on its way to a server costs no move if it goes on there.
        for (server, (token, _)) in self.tokens.iter().enumerate() {
            for &partition in self.plan.shares.get(token).into_iter().flatten() {
                present.get_mut(partition as usize).map(|owner| owner.get_or_insert(server));
            }
        }
        let next = match self.policy {
            Policy::Custom => custom(&self.servers, &present),
            _ => self.policy.assign(&self.servers, &present),
        };
        if next.len() != present.len() || next.iter().flatten().any(|&server| server >= self.servers.len()) {
            let cause = "the policy must give each partition the index of a server, or none";
            return Err(ErrorKind::Invalid.because(format!("{}: {cause}", self.path)));
        }
        let mut shares = vec![Vec::new(); self.servers.len()];
        (0..).zip(next).for_each(|(partition, owner)| owner.into_iter().for_each(|it| shares[it].push(partition)));
        let shares = self.tokens.iter().map(|(token, _)| *token).zip(shares).collect();
        let plan = Change::set_json(self.plan_path(), &Plan { settings_version: self.settings_version, shares })?;
        Ok(Some(plan.if_version(self.plan_version)))
    }

    fn plan_path(&self) -> String {
        format!("{}/{PLAN}", self.path)
    }

    /// The partitions that `me` should have, in order. `None` until a plan says.
    pub(super) fn share(&self, me: Token) -> Option<&[u32]> {
        self.plan.shares.get(&me.0).map(Vec::as_slice)
    }

    /// Takes partitions that have no owner, unless the plan has changed. The values follow that of the check.
    pub(super) fn claim(&self, me: &Server, lease: Token, partitions: &[u32]) -> Result<Vec<Change>> {
        let owner = Owner { name: me.name.clone(), address: me.address.clone(), generation: Token::default() };
        let claim = |it| Ok(Change::set_json(format!("{}/{OWNER}{it}", self.path), &owner)?.granted_under(lease));
        let check = Change::check(self.plan_path()).if_version(self.plan_version);
        [Ok(check)].into_iter().chain(partitions.iter().map(claim)).collect()
    }
}
