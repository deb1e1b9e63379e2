//! Reads and writes files that hold secrets.

use serde::de::DeserializeOwned;
use shardmill_base::{ErrorKind, Result};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io::Write};

/// Reads TOML that holds secrets. The parser's full report would quote the line.
pub fn parse_secretly<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| match cause.span().filter(|span| span.start > 0) {
        Some(span) => {
            let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
            ErrorKind::Invalid.because(format!("line {line}: {}", cause.message()))
        }
        None => ErrorKind::Invalid.because(cause.message()),
    })
}

/// Writes a file atomically, with mode 0600. One that is replaced keeps its owner.
pub fn save_secretly(path: &Path, text: &str, replace: bool) -> std::io::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    if let Ok(replaced) = fs::metadata(&path) {
        let _ = std::os::unix::fs::fchown(&file, Some(replaced.uid()), Some(replaced.gid()));
    }
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    if replace { file.persist(&path) } else { file.persist_noclobber(&path) }?;
    fs::File::open(directory)?.sync_all()
}
