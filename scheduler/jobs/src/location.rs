//! Where a job's input or output is, as a user spells it.

use std::ffi::OsStr;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    /// `-`: standard input or output.
    Standard,
    Local(PathBuf),
    /// `mill:/a/b`.
    Cluster(String),
}

impl<T: AsRef<OsStr>> From<T> for Location {
    fn from(text: T) -> Self {
        match text.as_ref().to_str().map(|text| (text, text.strip_prefix("mill:"))) {
            Some(("-", _)) => Self::Standard,
            Some((_, Some(path))) => Self::Cluster(path.into()),
            _ => Self::Local(text.as_ref().into()),
        }
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Standard => f.write_str("-"),
            Self::Local(path) => path.display().fmt(f),
            Self::Cluster(path) => write!(f, "mill:{path}"),
        }
    }
}

impl Location {
    /// The last name in its path.
    pub(crate) fn file_name(&self) -> Option<&OsStr> {
        match self {
            Self::Standard => None,
            Self::Local(path) => path.file_name(),
            Self::Cluster(path) => std::path::Path::new(path).file_name(),
        }
    }

    /// A destination that ends in `/` means "into this directory".
    pub fn ends_with_slash(&self) -> bool {
        match self {
            Self::Standard => false,
            Self::Local(path) => path.as_os_str().as_encoded_bytes().ends_with(b"/"),
            Self::Cluster(path) => path.ends_with('/'),
        }
    }
}
