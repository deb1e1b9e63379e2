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

impl Location {
    /// A destination that ends in `/` means "into this directory".
    pub fn ends_with_slash(&self) -> bool {
        match self {
            Self::Standard => false,
            Self::Local(path) => path.as_os_str().as_encoded_bytes().ends_with(b"/"),
            Self::Cluster(path) => path.ends_with('/'),
        }
    }
}
