//! CSV, with each row as a serde type.

use super::{Boundaries, ReadFormat, WriteFormat};
use crate::bad_record;
use csv::{ByteRecord, StringRecord};
use serde::{Serialize, de::DeserializeOwned};
use shardmill_base::{Error, Result};
use std::any::TypeId;
use std::cell::RefCell;
use std::marker::PhantomData;

/// Rows of UTF-8 under a header, whose names are those of `T`'s fields. Blank rows are passed over.
pub struct Csv<T> {
    delimiter: u8,
    has_header: bool,
    is_for_spreadsheets: bool,
    row: PhantomData<fn(T) -> T>,
}

pub struct State<T> {
    header: Option<StringRecord>,
    fields: ByteRecord,
    /// For rows with quotes.
    parser: Option<csv_core::Reader>,
    unquoted: Vec<u8>,
    row: Option<T>,
}

impl<T> Default for State<T> {
    fn default() -> Self {
        Self { header: None, fields: ByteRecord::new(), parser: None, unquoted: Vec::new(), row: None }
    }
}

/// A writer takes long to build, so each thread keeps one.
struct RowWriter((u8, TypeId), csv::Writer<Written>);

#[derive(Default)]
struct Written(RefCell<Vec<u8>>);

impl std::io::Write for Written {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

thread_local!(static WRITER: RefCell<Option<RowWriter>> = const { RefCell::new(None) });

impl<T> Csv<T> {
    #[expect(clippy::new_without_default, reason = "a format has one spelling")]
    pub fn new() -> Self {
        Self { delimiter: b',', has_header: true, is_for_spreadsheets: false, row: PhantomData }
    }

    pub fn delimiter(self, delimiter: u8) -> Self {
        Self { delimiter, ..self }
    }

    /// Fields then go by their order.
    pub fn without_header(self) -> Self {
        Self { has_header: false, ..self }
    }

    /// Writes `'` before a field that a spreadsheet would take for a formula. By default fields keep their exact text.
    pub fn for_spreadsheets(self) -> Self {
        Self { is_for_spreadsheets: true, ..self }
    }

    /// `row` ends with its line break.
    fn split(&self, mut row: &[u8], State { fields, parser, unquoted, .. }: &mut State<T>) -> Result<()> {
        fields.clear();
        if memchr::memchr(b'"', row).is_none() {
            let mut start = 0;
            for end in memchr::memchr_iter(self.delimiter, row).chain([row.len() - 1]) {
                fields.push_field(&row[std::mem::replace(&mut start, end + 1)..end]);
            }
            return Ok(());
        }
        let parser = parser.get_or_insert_with(|| csv_core::ReaderBuilder::new().delimiter(self.delimiter).build());
        unquoted.resize(row.len().max(unquoted.len()), 0);
        while let (csv_core::ReadFieldResult::Field { record_end }, read, length) = parser.read_field(row, unquoted) {
            let (written, field) = (&row[..read - 1], &unquoted[..length]);
            // The parser would take any text after a closing quote, and so let a quote that was left open swallow rows.
            let is_closed =
                || written.ends_with(b"\"") && written.len() == length + memchr::memchr_iter(b'"', field).count() + 2;
            if written.starts_with(b"\"") && !is_closed() {
                return Err(bad_record(format!(
                    "field {} has text after its closing quote, or lacks one",
                    fields.len() + 1
                )));
            }
            fields.push_field(field);
            row = &row[read..];
            if record_end {
                break;
            }
        }
        Ok(())
    }
}

impl<T: DeserializeOwned + 'static> Csv<T> {
    fn write_row(&self, row: &impl Serialize, bytes: &mut Vec<u8>) -> Result<()> {
        let (kind, names) =
            ((self.delimiter, TypeId::of::<T>()), serde_aux::serde_introspection::serde_introspect::<T>);
        let mut writer = match WRITER.take() {
            Some(RowWriter(kept, writer)) if kept == kind => writer,
            _ => {
                let mut writer = csv::WriterBuilder::new()
                    .delimiter(self.delimiter)
                    .has_headers(false)
                    .from_writer(Written::default());
                // Having seen the header, it refuses a row of another length.
                if self.has_header && !names().is_empty() {
                    writer.write_record(names()).map_err(bad_record).and_then(|()| Ok(writer.flush()?))?;
                    writer.get_ref().0.take();
                }
                writer
            }
        };
        writer.serialize(row).map_err(bad_record)?;
        writer.flush()?;
        bytes.append(&mut writer.get_ref().0.borrow_mut());
        WRITER.set(Some(RowWriter(kind, writer)));
        Ok(())
    }
}

const NOT_TEXT: &str = "it is not UTF-8; convert the file with `iconv`";
const SHOWN_CHARACTERS_MAX: usize = 40;

fn refuse(cause: csv::Error, header: Option<&StringRecord>, fields: &ByteRecord) -> Error {
    let csv::ErrorKind::Deserialize { err: cause, .. } = cause.kind() else { return bad_record(cause) };
    let explain = |field: u64| match str::from_utf8(fields.get(field as usize).unwrap_or_default()) {
        Ok(text) => format!("{} ({:?})", cause.kind(), String::from_iter(text.chars().take(SHOWN_CHARACTERS_MAX))),
        Err(_) => NOT_TEXT.into(),
    };
    bad_record(match (cause.field(), header) {
        (Some(field), Some(names)) => {
            format!("column {:?}: {}", names.get(field as usize).unwrap_or("?"), explain(field))
        }
        (Some(field), None) => format!("column {}: {}", field + 1, explain(field)),
        (None, Some(names)) => format!("{cause}; the columns are {:?} (see `Csv::delimiter`)", Vec::from_iter(names)),
        (None, None) => cause.to_string(),
    })
}

fn as_text(fields: ByteRecord) -> Result<StringRecord> {
    StringRecord::from_byte_record(fields).map_err(|_| bad_record(NOT_TEXT))
}

impl<T: DeserializeOwned + 'static> ReadFormat for Csv<T> {
    type Record = T;
    type State = State<T>;
    const IS_TEXT: bool = true;

    fn boundaries(&self) -> Boundaries {
        Boundaries::Csv(self.delimiter)
    }

    fn parse<'a>(&self, row: &'a [u8], state: &'a mut State<T>) -> Result<&'a T> {
        self.split(row, state)?;
        let State { header, fields, row, .. } = state;
        if let Some(names) = header.as_ref().filter(|names| names.len() != fields.len()) {
            let cause = format!("the row has {} fields, and the header {}", fields.len(), names.len());
            return Err(bad_record(if names.len() == 1 { format!("{cause} (see `Csv::delimiter`)") } else { cause }));
        }
        let parsed = fields.deserialize(header.as_ref().map(StringRecord::as_byte_record));
        Ok(row.insert(parsed.map_err(|cause| refuse(cause, header.as_ref(), fields))?))
    }

    fn is_blank(&self, row: &[u8]) -> bool {
        row.iter().all(|&byte| byte == self.delimiter || byte.is_ascii_whitespace())
    }

    fn has_header(&self) -> bool {
        self.has_header
    }

    fn parse_header(&self, row: &[u8], state: &mut State<T>) -> Result<()> {
        self.split(row, state)?;
        state.header.insert(as_text(state.fields.clone())?).trim();
        // A column that is looked for in vain would give `None` in every row.
        let (names, wanted) = (state.header.iter().flatten(), serde_aux::serde_introspection::serde_introspect::<T>());
        if !wanted.is_empty() && !names.clone().any(|name| wanted.contains(&name)) {
            let names = Vec::from_iter(names);
            return Err(bad_record(format!("the columns are {names:?}, and not {wanted:?} (see `Csv::delimiter`)")));
        }
        Ok(())
    }
}

impl<T: Serialize + DeserializeOwned + 'static> WriteFormat<T> for Csv<T> {
    fn append(&self, row: &T, bytes: &mut Vec<u8>) -> Result<()> {
        let (start, mut state) = (bytes.len(), None);
        self.write_row(row, bytes)?;
        if self.is_for_spreadsheets {
            self.split(&bytes.split_off(start), state.insert(State::default()))?;
        }
        let defuse = |field: &[u8]| match String::from_utf8_lossy(field) {
            text if text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err() => {
                format!("'{text}")
            }
            text => text.into(),
        };
        state.map_or(Ok(()), |state| self.write_row(&Vec::from_iter(state.fields.iter().map(defuse)), bytes))
    }

    /// A type that has no named fields has no header.
    fn header(&self) -> Result<Vec<u8>> {
        let (names, mut bytes) = (serde_aux::serde_introspection::serde_introspect::<T>(), Vec::new());
        if self.has_header && !names.is_empty() {
            self.write_row(&names, &mut bytes)?;
        }
        Ok(bytes)
    }
}
