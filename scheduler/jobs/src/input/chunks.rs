//! Reads a split as chunks of whole records. A record belongs to the split that holds its first byte.

use super::{FileRange, Input, Records};
use bytesize::ByteSize;
use shardmill_base::limits::RECORD_BYTES_MAX;
use shardmill_base::{Buffer, Error, ErrorKind, Result};
use std::{io::Read, ops::Range};

/// One map task's share of the input.
pub struct Chunks<'a> {
    input: &'a Input,
    ranges: std::vec::IntoIter<FileRange>,
    current: Option<Cursor>,
    buffer: Buffer,
    /// The start of a record that the last chunk left out.
    carried: Range<usize>,
    chunk_bytes: usize,
    record_bytes_max: usize,
}

struct Cursor {
    file: usize,
    source: Box<dyn Read + Send>,
    unread: Range<u64>,
}

impl Input {
    pub(crate) fn chunks(&self, ranges: Vec<FileRange>, chunk_bytes: usize, record_bytes_max: usize) -> Chunks<'_> {
        let split_bytes: u64 = ranges.iter().map(|piece| piece.range.end - piece.range.start + 1).sum();
        let chunk_bytes = chunk_bytes.min(2 * split_bytes as usize).max(1);
        let (ranges, buffer) = (ranges.into_iter(), Buffer::new(chunk_bytes));
        Chunks { input: self, ranges, current: None, buffer, carried: 0..0, chunk_bytes, record_bytes_max }
    }
}

impl Chunks<'_> {
    /// The next records, each with the byte that ends it. One that ends with its file is given a newline.
    pub fn next_chunk(&mut self) -> Result<Option<&[u8]>> {
        self.buffer.copy_within(self.carried.clone(), 0);
        let mut filled = self.carried.len();
        loop {
            let searched = filled;
            filled = self.fill(filled, self.buffer.len().min(filled + self.chunk_bytes))?;
            if let Some(end) = self.input.records.last_end(&self.buffer[searched..filled]) {
                self.carried = searched + end + 1..filled;
                return Ok(Some(&self.buffer[..self.carried.start]));
            }
            let Some(cursor) = &self.current else {
                self.carried = 0..0;
                return Ok(None);
            };
            if filled > self.record_bytes_max {
                return Err(self.too_long(cursor.file, cursor.unread.start.saturating_sub(filled as u64)));
            }
            if filled == self.buffer.len() {
                let mut larger = Buffer::new((2 * filled).min(self.record_bytes_max + 1));
                larger[..filled].copy_from_slice(&self.buffer);
                self.buffer = larger;
            }
        }
    }

    /// Reads until the buffer holds `limit` bytes or the split ends, and returns what it holds.
    fn fill(&mut self, mut filled: usize, limit: usize) -> Result<usize> {
        while filled < limit {
            match &mut self.current {
                None => match self.ranges.next() {
                    Some(next) => self.current = self.open(next)?,
                    None => break,
                },
                Some(cursor) if cursor.unread.is_empty() => {
                    if self.input.records.last_end(&self.buffer[filled.saturating_sub(1)..filled]).is_none()
                        && filled > 0
                    {
                        self.buffer[filled] = b'\n';
                        filled += 1;
                    }
                    self.current = None;
                }
                Some(cursor) => {
                    let length = (cursor.unread.end - cursor.unread.start).min((limit - filled) as u64) as usize;
                    self.input.fill(cursor.file, &mut cursor.source, &mut self.buffer[filled..filled + length])?;
                    (cursor.unread.start, filled) = (cursor.unread.start + length as u64, filled + length);
                }
            }
        }
        Ok(filled)
    }

    /// `None` if no record begins in the range.
    fn open(&self, FileRange { file, range }: FileRange) -> Result<Option<Cursor>> {
        let Some(mut start) = self.input.record_start(file, range.clone())? else { return Ok(None) };
        let end = self.input.record_start(file, range.end..range.end + self.record_bytes_max as u64 + 1)?;
        let end = end.ok_or_else(|| self.too_long(file, range.end))?;
        if start == 0 && self.input.records == Records::Words {
            match self.input.read(file, 0..end.min(3))?[..] {
                [0xef, 0xbb, 0xbf] => start = 3,
                [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                    let name = &self.input.files[file].name;
                    return Err(ErrorKind::Other
                        .because(format!("{name}: it is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`")));
                }
                _ => {}
            }
        }
        Ok(Some(Cursor { file, source: self.input.open(file, start..end)?, unread: start..end }))
    }

    fn too_long(&self, file: usize, position: u64) -> Error {
        let record = if self.input.records == Records::Lines { "line" } else { "word" };
        let (name, limit) = (&self.input.files[file].name, ByteSize(self.record_bytes_max as u64));
        let advice = if self.record_bytes_max < RECORD_BYTES_MAX { "; raise --memory to allow more" } else { "" };
        ErrorKind::Other
            .because(format!("{name}: the {record} at byte {position} is longer than the limit of {limit}{advice}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::InputFile;

    /// Everything that the splits yield, when each file is cut every `split_bytes`.
    fn read_all(files: &[&[u8]], records: Records, split_bytes: u64, chunk_bytes: usize) -> Result<Vec<u8>> {
        let directory = tempfile::tempdir().unwrap();
        let save = |(index, bytes)| {
            let path = directory.path().join(format!("{index}"));
            std::fs::write(&path, bytes).unwrap();
            InputFile::local(format!("file {index}"), path.clone().into(), &path.metadata().unwrap())
        };
        let input = Input::with_readers(files.iter().enumerate().map(save).collect(), Vec::new(), records);
        let cut = |(file, bytes): (usize, &&[u8])| {
            let length = bytes.len() as u64;
            (0..length)
                .step_by(split_bytes as usize)
                .map(move |start| FileRange { file, range: start..length.min(start + split_bytes) })
        };
        let (mut ranges, mut all) = (files.iter().enumerate().flat_map(cut).peekable(), Vec::new());
        while ranges.peek().is_some() {
            let mut chunks = input.chunks(ranges.by_ref().take(1 + chunk_bytes % 3).collect(), chunk_bytes, 20);
            while let Some(chunk) = chunks.next_chunk()? {
                assert_eq!(records.last_end(chunk), Some(chunk.len() - 1));
                all.extend_from_slice(chunk);
            }
        }
        Ok(all)
    }

    #[test]
    fn every_split_and_chunk_size_yields_each_record_once() {
        let files: [&[u8]; 5] =
            [b"a\n\nbb\r\nccc\r\n\r\nlong line of text\nend", b"", b"\n", b"x", b"\xef\xbb\xbfy z\n"];
        let text = b"a\n\nbb\r\nccc\r\n\r\nlong line of text\nend\n\nx\n";
        for (split_bytes, chunk_bytes) in (1..40).flat_map(|split| (1..12).map(move |chunk| (split, chunk))) {
            let read = |records| read_all(&files, records, split_bytes, chunk_bytes).unwrap();
            assert_eq!(read(Records::Lines), [text, files[4]].concat(), "{split_bytes} {chunk_bytes}");
            assert_eq!(read(Records::Words), [text, &b"y z\n"[..]].concat(), "{split_bytes} {chunk_bytes}");
        }
    }

    #[test]
    fn a_line_past_the_limit_is_refused_by_name() {
        for split_bytes in [3, 1000] {
            let error = read_all(&[b"ok\n", &[b'x'; 50]], Records::Lines, split_bytes, 8).unwrap_err();
            assert!(error.message.starts_with("file 1: the line at byte"), "{error}");
        }
    }
}
