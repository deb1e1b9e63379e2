//! Building changes to coordination values, and reading the values. Clients and the control plane share these.

use crate::wire::{Change, ChangeKind, ChangeValues, Stamp, Value};
use serde::de::DeserializeOwned;
use shardmill_base::limits::{CHANGES_BYTES_MAX, CHANGES_MAX, MIB, VALUE_BYTES_MAX};
use shardmill_base::{ErrorKind, Result, Token};

impl Change {
    /// Creates or replaces a value. Missing parents are created too.
    pub fn set(path: impl Into<String>, data: impl Into<Vec<u8>>) -> Self {
        Self { path: path.into(), data: data.into(), ..Self::default() }
    }

    /// Like [`Self::set`], with `data` as JSON.
    pub fn set_json(path: impl Into<String>, data: &impl serde::Serialize) -> Result<Self> {
        let path = path.into();
        let data = serde_json::to_vec(data).map_err(|cause| ErrorKind::Invalid.because(format!("{path}: {cause}")))?;
        Ok(Self::set(path, data))
    }

    /// Like [`Self::set`], but a conflict if the value exists.
    pub fn create(path: impl Into<String>, data: impl Into<Vec<u8>>) -> Self {
        Self::set(path, data).if_version(0)
    }

    /// The value must have no children.
    pub fn delete(path: impl Into<String>) -> Self {
        Self { kind: ChangeKind::Delete, ..Self::set(path, []) }
    }

    /// Changes nothing, and fails unless the value exists, or has the version that [`Self::if_version`] adds.
    pub fn check(path: impl Into<String>) -> Self {
        Self { kind: ChangeKind::Check, ..Self::set(path, []) }
    }

    /// A conflict unless the value has this version. Zero stands for no value.
    pub fn if_version(self, version: u64) -> Self {
        Self { if_version: Some(version), ..self }
    }

    /// Creates a value that goes when `owner`, a session or a lease, ends.
    pub fn ephemeral(self, owner: Token) -> Self {
        Self { owner: owner.0, ..self.if_version(0) }
    }

    /// Creates a value with 16 digits added to its path. A later one sorts after it.
    pub fn sequential(self) -> Self {
        Self { is_sequential: true, ..self.if_version(0) }
    }

    /// Creates a value that lasts exactly as long as a new lease under `parent`, which becomes its owner.
    pub fn granted_under(self, parent: Token) -> Self {
        Self { is_grant: true, ..self.ephemeral(parent) }
    }
}

impl ChangeValues {
    /// Refuses what is too large to be logged.
    pub fn check_size(&self) -> Result<()> {
        if let Some(Change { path, data, .. }) = self.changes.iter().find(|it| it.data.len() > VALUE_BYTES_MAX) {
            let (bytes, limit) = (data.len(), VALUE_BYTES_MAX / MIB);
            return Err(ErrorKind::Invalid
                .because(format!("{path}: a value may have at most {limit} MiB, not {bytes} bytes; use a file")));
        }
        let bytes: usize = self.changes.iter().map(|change| change.path.len() + change.data.len()).sum();
        if self.changes.len() > CHANGES_MAX || bytes > CHANGES_BYTES_MAX {
            let limit = CHANGES_BYTES_MAX / MIB;
            return Err(ErrorKind::Invalid
                .because(format!("at most {CHANGES_MAX} changes, of {limit} MiB in all, can be made at once")));
        }
        Ok(())
    }
}

impl Value {
    /// The last name in its path.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Its data, read as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.data)
            .map_err(|cause| ErrorKind::Other.because(format!("{}: it is not the expected JSON: {cause}", self.path)))
    }
}

impl Stamp {
    pub fn shows_same_as(self, other: Self) -> bool {
        (self.value, self.children) == (other.value, other.children)
    }
}
