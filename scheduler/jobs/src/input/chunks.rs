//! Reads a split as chunks of whole records. A record belongs to the split that holds its first byte.

use super::boundaries::{CSV_RECORD_BYTES_MAX, Quoting};
use super::{Boundaries, Cutting, FileRange, Inputs};
use bytesize::ByteSize;
use shardmill_base::limits::{KIB, PACKET_BYTES, RECORD_BYTES_MAX};
use shardmill_base::{Buffer, Error, ErrorKind, Result};
use shardmill_client::FileReader;
use std::io::Read;
use std::ops::Range;

/// What a sample takes of each range. In a compressed file it can take only the start.
pub(crate) const PROBE_BYTES: u64 = 16 * KIB as u64;
const COMPRESSED_PROBE_BYTES: u64 = 256 * KIB as u64;
/// How far past its end a range is read at first, for its last record.
const OVERHANG_BYTES: u64 = 4 * KIB as u64;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Whole records of one file.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    /// Each with the byte that ends it, which is added if its file ended first.
    pub bytes: &'a [u8],
    /// Rises with the order of the inputs.
    pub file: usize,
    pub offset: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct ChunkOptions {
    pub cutting: Cutting,
    pub chunk_bytes: usize,
    pub record_bytes_max: usize,
    pub is_sample: bool,
}

pub(crate) struct Chunker<'a> {
    inputs: &'a Inputs,
    options: ChunkOptions,
    ranges: std::vec::IntoIter<FileRange>,
    /// How many of them have been prefetched, and how many small files would fill a chunk.
    prefetched: usize,
    prefetch_max: usize,
    file: usize,
    source: Box<dyn Read + Send>,
    /// What `source` has yet to give.
    unread: Range<u64>,
    /// Records that start here or later are another range's.
    stop: u64,
    buffer: Buffer,
    /// Where the buffer starts in the file.
    offset: u64,
    /// Of the buffer: the current chunk, and all that has been read.
    taken: usize,
    filled: usize,
}

impl<'a> Chunker<'a> {
    pub fn new(inputs: &'a Inputs, ranges: Vec<FileRange>, mut options: ChunkOptions) -> Self {
        if let Boundaries::Csv(_) = options.cutting.boundaries {
            options.record_bytes_max = options.record_bytes_max.min(CSV_RECORD_BYTES_MAX);
        }
        let prefetch_max = FileReader::PREFETCH_FILES.min(options.chunk_bytes / PACKET_BYTES);
        let longest = ranges.iter().map(|it| it.range.end - it.range.start).max().unwrap_or(0);
        let wanted = longest.saturating_add(OVERHANG_BYTES).min(options.chunk_bytes as u64) as usize;
        options.chunk_bytes = wanted.min(options.record_bytes_max).max(BYTE_ORDER_MARK.len());
        let (buffer, source) = (Buffer::new(options.chunk_bytes + 1), Box::new(std::io::empty()));
        let (ranges, (prefetched, file, unread, stop, offset, taken, filled)) = (ranges.into_iter(), <_>::default());
        Self {
            inputs,
            options,
            ranges,
            prefetched,
            prefetch_max,
            file,
            source,
            unread,
            stop,
            buffer,
            offset,
            taken,
            filled,
        }
    }

    #[inline]
    pub fn chunk(&self) -> Chunk<'_> {
        Chunk { bytes: &self.buffer[..self.taken], file: self.file, offset: self.offset }
    }

    /// Moves to the next chunk. False at the end of the split.
    pub fn advance(&mut self) -> Result<bool> {
        let (boundaries, taken) = (self.options.cutting.boundaries, std::mem::take(&mut self.taken));
        self.discard(taken);
        loop {
            if self.offset >= self.stop {
                let Some(range) = self.ranges.next() else { return Ok(false) };
                self.prefetch();
                self.open(range)?;
                continue;
            }
            let has_ended = self.fill()? == 0;
            let limit = (self.stop - self.offset).try_into().unwrap_or(usize::MAX);
            self.taken = boundaries.whole(&self.buffer[..self.filled], limit);
            if let Some(terminator) =
                boundaries.terminator().filter(|_| has_ended && self.taken == 0 && self.filled > 0)
            {
                (self.buffer[self.filled], self.filled) = (terminator, self.filled + 1);
                self.taken = boundaries.whole(&self.buffer[..self.filled], limit);
            }
            match self.taken {
                1.. => return Ok(true),
                _ if self.filled > self.options.record_bytes_max => return Err(self.too_long()),
                _ if has_ended && self.filled > 0 => {
                    let is_csv = matches!(boundaries, Boundaries::Csv(_));
                    return Err(self.refuse(if is_csv {
                        "a quote is never closed"
                    } else {
                        "the file ends inside a record"
                    }));
                }
                _ if has_ended => self.stop = 0,
                _ => {}
            }
        }
    }

    fn prefetch(&mut self) {
        let most = self.prefetch_max.min(self.ranges.len());
        for FileRange { file, range } in &self.ranges.as_slice()[self.prefetched.saturating_sub(1)..most] {
            self.inputs.reader(*file).iter().filter(|_| range.start == 0).for_each(FileReader::prefetch);
        }
        self.prefetched = most;
    }

    fn discard(&mut self, bytes: usize) {
        self.buffer.copy_within(bytes..self.filled, 0);
        (self.offset, self.filled) = (self.offset + bytes as u64, self.filled - bytes);
    }

    /// Reads more, and leaves a byte free. Returns how much: nothing only at the end of the file, or past the limit.
    fn fill(&mut self) -> Result<usize> {
        let wanted = self.options.chunk_bytes.max(2 * self.filled).min(self.options.record_bytes_max + 1);
        if wanted >= self.buffer.len() {
            let mut larger = Buffer::new(wanted + 1);
            larger[..self.filled].copy_from_slice(&self.buffer[..self.filled]);
            self.buffer = larger;
        }
        let (start, length) = (self.unread.start, self.inputs.readable_length(self.file));
        if self.unread.is_empty() && start < length {
            let end = self.stop.max(2 * start - self.stop.min(start)).saturating_add(OVERHANG_BYTES);
            self.unread = start..if self.inputs.is_compressed(self.file) { length } else { end.min(length) };
            self.source = self.inputs.open(self.file, self.unread.clone())?;
        }
        let room = (self.unread.end - start).min(wanted.saturating_sub(self.filled) as u64) as usize;
        let read = self.inputs.fill(self.file, &mut self.source, &mut self.buffer[self.filled..self.filled + room])?;
        (self.unread.start, self.filled) = (start + read as u64, self.filled + read);
        Ok(read)
    }

    /// Moves to the range's first record, or else to its stop.
    fn open(&mut self, FileRange { file, range }: FileRange) -> Result<()> {
        let ChunkOptions { cutting: Cutting { boundaries, is_text }, is_sample, .. } = self.options;
        // No edge falls inside a byte order mark.
        let edge = |at: u64| if is_text && at > 0 { at.max(BYTE_ORDER_MARK.len() as u64 + 1) } else { at };
        let (start, end) = (edge(range.start), edge(range.end));
        let (offset, seeks) = match boundaries {
            Boundaries::Fixed(width) => (start.next_multiple_of(width.get() as u64), false),
            _ => (start.saturating_sub(1), start > 0),
        };
        let probe = if self.inputs.is_compressed(file) { COMPRESSED_PROBE_BYTES } else { PROBE_BYTES };
        self.stop = if is_sample { end.min(start + probe) } else { end };
        (self.file, self.offset, self.unread, self.filled) = (file, offset, offset..offset, 0);
        if start == 0 && is_text {
            self.fill()?;
            match self.buffer[..self.filled] {
                [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                    return Err(self.refuse("it is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"));
                }
                ref head if head.starts_with(BYTE_ORDER_MARK) => self.discard(BYTE_ORDER_MARK.len()),
                _ => {}
            }
        }
        let mut quoting = match boundaries {
            Boundaries::Csv(delimiter) if seeks => self.quoting_at(offset, delimiter)?,
            _ => Quoting::Open,
        };
        while seeks && self.offset < end && self.fill()? > 0 {
            let read = &self.buffer[..self.filled];
            if let Some(length) = boundaries.first_from(quoting, read) {
                self.discard(length);
                self.stop = self.stop.max(end.min(self.offset + 1));
                break;
            } else if let Boundaries::Csv(delimiter) = boundaries {
                quoting = quoting.after(read, delimiter);
            }
            self.discard(self.filled);
        }
        Ok(())
    }

    /// Follows every possible state from further and further back, until one is left. A sample settles for a guess.
    fn quoting_at(&self, position: u64, delimiter: u8) -> Result<Quoting> {
        let mut reach = PROBE_BYTES;
        loop {
            let start = position.saturating_sub(reach);
            let first =
                if start == 0 { &[Quoting::Open][..] } else { &[Quoting::Open, Quoting::Bare, Quoting::Quoted] };
            // Each with the least that its record is long by now.
            let mut states = Vec::from_iter(first.iter().map(|&state| (state, 0)));
            let (mut source, mut piece) = (self.inputs.open(self.file, start..position)?, [0; 16 * KIB]);
            for at in (start..position).step_by(piece.len()) {
                let piece = &mut piece[..(position - at).min(16 * KIB as u64) as usize];
                self.inputs.fill(self.file, &mut source, piece)?;
                let piece = piece.strip_prefix(BYTE_ORDER_MARK).filter(|_| at == 0).unwrap_or(piece);
                for (state, length) in &mut states {
                    let ends_row = Boundaries::Csv(delimiter).first_from(*state, piece).is_some();
                    (*state, *length) =
                        (state.after(piece, delimiter), if ends_row { 0 } else { *length + piece.len() });
                }
                // If such a state is the true one after all, the task that owns the record refuses it.
                if states.iter().any(|&(_, length)| length <= CSV_RECORD_BYTES_MAX) {
                    states.retain(|&(_, length)| length <= CSV_RECORD_BYTES_MAX);
                }
                states.sort_unstable();
                states.dedup_by_key(|&mut (state, _)| state);
            }
            if states.len() == 1 || self.options.is_sample {
                return Ok(states[0].0);
            }
            reach = (reach * 8).max(CSV_RECORD_BYTES_MAX as u64 + PROBE_BYTES);
        }
    }

    fn refuse(&self, cause: &str) -> Error {
        self.inputs.blame(self.file, self.offset, self.options.cutting, ErrorKind::BadRecord.because(cause))
    }

    fn too_long(&self) -> Error {
        let limit = self.options.record_bytes_max;
        let advice = match self.options.cutting.boundaries {
            Boundaries::Csv(_) if limit == CSV_RECORD_BYTES_MAX => "; look for a quote that is never closed",
            _ if limit < RECORD_BYTES_MAX => "; raise --memory to allow more",
            _ => "",
        };
        self.refuse(&format!("the record is longer than the limit of {}{advice}", ByteSize(limit as u64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::InputFile;
    use proptest::prelude::*;

    /// The records that the splits yield, when the file is cut every `split_bytes`.
    fn read_all(bytes: &[u8], cutting: Cutting, split_bytes: u64, chunk_bytes: usize) -> Result<Vec<Vec<u8>>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let inputs =
            Inputs::local(vec![InputFile::local("file".into(), file.path().into(), &file.path().metadata().unwrap())]);
        let (length, mut records) = (bytes.len() as u64, Vec::new());
        let options = ChunkOptions { cutting, chunk_bytes, record_bytes_max: 100_000, is_sample: false };
        for start in (0..length).step_by(split_bytes as usize) {
            let range = FileRange { file: 0, range: start..length.min(start + split_bytes) };
            let mut chunker = Chunker::new(&inputs, vec![range], options);
            while chunker.advance()? {
                let mut rest = chunker.chunk().bytes;
                while let Some(length) = cutting.boundaries.first(rest) {
                    records.push(rest.split_off(..length).unwrap().to_vec());
                }
                assert!(rest.is_empty());
            }
        }
        Ok(records)
    }

    #[track_caller]
    fn sweep(text: &str, boundaries: Boundaries, is_text: bool, expected: &[&str]) {
        for (split_bytes, chunk_bytes) in (1..=text.len()).flat_map(|split| [1, 4, 7, 100].map(|chunk| (split, chunk)))
        {
            let records =
                read_all(text.as_bytes(), Cutting { boundaries, is_text }, split_bytes as u64, chunk_bytes).unwrap();
            assert_eq!(Vec::from_iter(records.iter().map(|it| str::from_utf8(it).unwrap())), expected, "{split_bytes}");
        }
    }

    #[test]
    fn each_record_is_read_once_wherever_the_edges_fall() {
        sweep(
            "\u{feff}a\n\nbcd\r\nefghijklm\nn",
            Boundaries::Byte(b'\n'),
            false,
            &["\u{feff}a\n", "\n", "bcd\r\n", "efghijklm\n", "n\n"],
        );
        sweep("\u{feff}a  bc\r\nd", Boundaries::WhiteSpace, true, &["a ", " ", "bc\r", "\n", "d\n"]);
        sweep("a\nb\nc", Boundaries::Byte(b'\n'), true, &["a\n", "b\n", "c\n"]);
        sweep("abcdefghi", Boundaries::Fixed(3.try_into().unwrap()), false, &["abc", "def", "ghi"]);
        let rows = ["\"a\nb\",c\r", "\n", "5\" disk,\"\"\"\n\"\n", "\"\r\n,\"\"x\"\n"];
        sweep(&format!("\u{feff}{}", rows.concat().trim_end()), Boundaries::Csv(b','), true, &rows);
    }

    #[test]
    fn a_split_among_empty_quoted_fields_looks_back_no_further_than_the_longest_row() {
        // A split that looked back as far as the open quote would take all that follows for one field.
        let (row, file) = ("1,\"\",2\n", tempfile::NamedTempFile::new().unwrap());
        let text = format!("\"{}", row.repeat(CSV_RECORD_BYTES_MAX / 4));
        std::fs::write(&file, &text).unwrap();
        let inputs =
            Inputs::local(vec![InputFile::local("file".into(), file.path().into(), &file.path().metadata().unwrap())]);
        let (cutting, length) = (Cutting { boundaries: Boundaries::Csv(b','), is_text: true }, text.len() as u64);
        let options = ChunkOptions { cutting, chunk_bytes: 100, record_bytes_max: 100, is_sample: false };
        let mut chunker = Chunker::new(&inputs, vec![FileRange { file: 0, range: length - 10..length }], options);
        assert!(chunker.advance().unwrap() && chunker.chunk().bytes == row.as_bytes());
    }

    #[test]
    fn a_record_that_is_too_long_or_cut_off_is_named() {
        let refusal = |bytes: &[u8], boundaries| {
            read_all(bytes, Cutting { boundaries, is_text: true }, 9000, 64).unwrap_err().message
        };
        let long = [b"a\n", &[b'x'; 100_001][..], b"\n"].concat();
        assert!(refusal(&long, Boundaries::Byte(b'\n')).starts_with("file, line 2 (byte 2): the record is longer"));
        assert_eq!(refusal(b"a\n\"b\nc\n", Boundaries::Csv(b',')), "file, line 2 (byte 2): a quote is never closed");
        assert_eq!(
            refusal(b"abc", Boundaries::Fixed(2.try_into().unwrap())),
            "file, byte 2: the file ends inside a record"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::operators::tests::seeded() })]
        /// Long runs put the edges further from the file's start than a split first looks back.
        #[test]
        fn splits_of_csv_have_the_rows_that_one_parser_finds(
            runs in prop::collection::vec(("[\",\nx]{1,3}", prop_oneof![9 => Just(1usize), 1 => 1..9000usize]), 1..60),
            split_bytes in 2000..30_000u64,
        ) {
            let text = runs.iter().map(|(run, count)| run.repeat(*count)).collect::<String>();
            let rows = |bytes: &[u8]| {
                let reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(bytes);
                reader.into_byte_records().map(Result::unwrap).collect::<Vec<_>>()
            };
            let cutting = Cutting { boundaries: Boundaries::Csv(b','), is_text: true };
            match read_all(text.as_bytes(), cutting, split_bytes, 5000) {
                Ok(records) => {
                    let records = records.iter().filter(|record| record[..] != *b"\n");
                    prop_assert!(records.flat_map(|record| rows(record)).eq(rows(text.as_bytes())))
                }
                Err(_) => prop_assert!(read_all(text.as_bytes(), cutting, 1 << 30, 5000).is_err()),
            }
        }
    }
}
