//! The types that openraft works with, and how they are stored.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use shardmill_base::{Error, ErrorKind};
use std::{fmt, io};

/// Requests as they arrived, and the leader's clock, so that applying them needs none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    pub requests: Vec<ByteBuf>,
    pub unix_ms: u64,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} requests", self.requests.len())
    }
}

openraft::declare_raft_types!(
    /// A command's result is the encoded reply to each request.
    pub Types: D = Command, R = Vec<ByteBuf>,
);

/// MessagePack with field names, so that stored values can gain fields.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("plain data always serializes")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(io::Error::other)
}

/// What a caller hears when Raft cannot go on just now. It tries again, perhaps elsewhere.
pub fn unavailable(cause: impl fmt::Display) -> Error {
    ErrorKind::Unreachable.because(format!("the control plane cannot serve: {cause}"))
}
