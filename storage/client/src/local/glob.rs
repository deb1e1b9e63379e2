//! Expands a glob over local files, for one that the shell was told to leave alone.

use crate::{Glob, globs::LIKE_A_SHELL};
use shardmill_base::{Context, ErrorKind, Result};
use std::path::{Path, PathBuf};

/// What has that very path, or else what matches it as a glob. It is an error if nothing does.
pub fn glob(path: &Path) -> Result<Vec<PathBuf>> {
    let Err(missing) = std::fs::metadata(path) else { return Ok(vec![path.into()]) };
    let patterns = path.to_str().and_then(Glob::parse).into_iter().flat_map(|glob| glob.0);
    let matches =
        patterns.flat_map(|it| glob::glob_with(it.as_str(), LIKE_A_SHELL)).flatten().collect::<Result<Vec<_>, _>>();
    let matches = matches.map_err(|error| ErrorKind::Other.because(error))?;
    Some(matches)
        .filter(|matches| !matches.is_empty())
        .ok_or(missing)
        .context(|| format!("cannot read {}", path.display()))
}
