//! Paths of the cluster's files, and of its coordination values.

use crate::limits::{NAME_BYTES_MAX, PATH_BYTES_MAX};
use crate::{ErrorKind, Result};
use std::fmt;

/// An absolute path within the limits, with no empty or `.` names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TreePath<'a>(Vec<&'a str>);

impl<'a> TreePath<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        if text.len() > PATH_BYTES_MAX {
            return Err(ErrorKind::Invalid.because(format!("a path may have at most {PATH_BYTES_MAX} bytes")));
        }
        let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        let fault = if !text.starts_with('/') {
            "a cluster path starts with /".into()
        } else if names.contains(&"..") || text.contains('\0') {
            "a cluster path has no .. and no NUL".into()
        } else if names.iter().any(|name| name.len() > NAME_BYTES_MAX) {
            format!("a name may have at most {NAME_BYTES_MAX} bytes")
        } else {
            return Ok(Self(names));
        };
        Err(ErrorKind::Invalid.because(format!("{text:?}: {fault}")))
    }

    pub fn names(&self) -> &[&'a str] {
        &self.0
    }

    /// The path of its first `depth` names.
    pub fn ancestor(&self, depth: usize) -> Self {
        Self(self.0[..depth].to_vec())
    }

    /// Whether it is `ancestor`, or below it.
    pub fn is_within(&self, ancestor: &TreePath) -> bool {
        self.0.starts_with(&ancestor.0)
    }

    pub fn join(&self, name: &'a str) -> Self {
        Self([&self.0[..], &[name]].concat())
    }
}

impl fmt::Display for TreePath<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.is_empty() {
            true => f.write_str("/"),
            false => self.0.iter().try_for_each(|name| f.write_str("/").and_then(|()| f.write_str(name))),
        }
    }
}
