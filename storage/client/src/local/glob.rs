//! Expands a glob over local files, for one that the shell was told to leave alone.

use crate::{Glob, globs::LIKE_A_SHELL};
use shardmill_base::{Context, ErrorKind, Result};
use std::collections::HashSet;
use std::path::{Path, PathBuf};

/// What has that very path, or else what matches it as a glob. It is an error if nothing does.
pub fn glob(path: &Path) -> Result<Vec<PathBuf>> {
    let Err(missing) = std::fs::metadata(path) else { return Ok(vec![path.into()]) };
    let patterns = path.to_str().and_then(Glob::parse).into_iter().flat_map(|glob| glob.0);
    let matches =
        patterns.flat_map(|it| glob::glob_with(it.as_str(), LIKE_A_SHELL)).flatten().collect::<Result<Vec<_>, _>>();
    let (mut matches, mut seen) = (matches.map_err(|error| ErrorKind::Other.because(error))?, HashSet::new());
    // Alternatives in braces may overlap.
    matches.retain(|path| seen.insert(path.clone()));
    Some(matches)
        .filter(|matches| !matches.is_empty())
        .ok_or(missing)
        .context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_that_two_alternatives_match_is_found_once() {
        let directory = tempfile::tempdir().unwrap();
        let files = ["a.txt", "b.txt"].map(|name| directory.path().join(name));
        files.iter().for_each(|file| std::fs::write(file, "").unwrap());
        assert_eq!(super::glob(&directory.path().join("{*.txt,a*}")).unwrap(), files);
    }
}
