//! The names of leases, nodes and blocks.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Names one grant of a lease, and is its fencing token. Sessions, open files and jobs are all leases.
///
/// Tokens only rise: the cluster's incarnation is in the top 16 bits, and a counter in the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Token(pub u64);

impl Token {
    const COUNTER_BITS: u32 = 48;

    /// An incarnation's first token has the count 1.
    pub fn new(incarnation: u16, count: u64) -> Self {
        Self(u64::from(incarnation) << Self::COUNTER_BITS | count)
    }

    pub fn count(self) -> u64 {
        self.0 & ((1 << Self::COUNTER_BITS) - 1)
    }

    pub fn incarnation(self) -> u16 {
        (self.0 >> Self::COUNTER_BITS) as u16
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.incarnation(), self.count())
    }
}

impl std::str::FromStr for Token {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        let parse =
            |(incarnation, count): (&str, &str)| Some(Self::new(incarnation.parse().ok()?, count.parse().ok()?));
        let invalid = || crate::ErrorKind::Invalid.because(format!("{text:?} is not an id such as 1.23"));
        text.split_once('.').and_then(parse).ok_or_else(invalid)
    }
}

/// Chosen at random when a data directory is first used, and kept in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A block carries the lease that it was written under, so allocating one needs no Raft entry:
/// it is garbage once that lease has ended and nothing refers to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BlockId {
    pub owner: Token,
    pub serial: u64,
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:x}", self.owner, self.serial)
    }
}

/// The file that holds part `index` of a job's output. Names sort in the order of the parts.
pub fn part_name(index: u32) -> String {
    if index < 100_000 { format!("part-{index:05}") } else { format!("part-99999-{index:010}") }
}
