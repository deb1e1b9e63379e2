//! Expands a glob over local files, for one that the shell was told to leave alone.

use crate::{LIKE_A_SHELL, glob_pattern};
use shardmill_base::{Context, ErrorKind, Result};
use std::path::{Path, PathBuf};

/// What has that very path, or else what matches it as a glob. It is an error if nothing does.
pub fn glob(path: &Path) -> Result<Vec<PathBuf>> {
    let Err(missing) = std::fs::metadata(path) else { return Ok(vec![path.into()]) };
    let matches = path.to_str().and_then(glob_pattern).and_then(|it| glob::glob_with(it.as_str(), LIKE_A_SHELL).ok());
    let matches = matches.into_iter().flatten().collect::<Result<Vec<_>, _>>();
    let matches = matches.map_err(|error| ErrorKind::Other.because(error))?;
    Some(matches)
        .filter(|matches| !matches.is_empty())
        .ok_or(missing)
        .context(|| format!("cannot read {}", path.display()))
}
