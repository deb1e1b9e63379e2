//! How records lie in files. Implement [`ReadFormat`] or [`WriteFormat`] for one of your own.

mod binary;
mod csv;
mod text;

pub use self::csv::Csv;
pub use crate::input::Boundaries;
pub use binary::{FixedWidth, RecordFile};
pub use text::{ByteText, JsonLines, Lines, Text, Words};

use shardmill_base::Result;

/// A format that can be read. The engine splits the files and cuts the records; the format parses one at a time.
pub trait ReadFormat: Send + Sync + 'static {
    type Record: ?Sized + 'static;
    /// What it keeps from one record of a file to the next, such as the parsed record itself.
    type State: Default;

    /// If so, a UTF-8 byte order mark is dropped, and UTF-16 is refused.
    const IS_TEXT: bool = false;

    fn boundaries(&self) -> Boundaries;

    /// `bytes` are one record, with what ends it. An error of the kind `BadRecord` is given its file and position.
    fn parse<'a>(&self, bytes: &'a [u8], state: &'a mut Self::State) -> Result<&'a Self::Record>;

    /// A blank record is passed over.
    fn is_blank(&self, _bytes: &[u8]) -> bool {
        false
    }

    /// If so, each file's first record that is not blank goes to [`Self::parse_header`] instead, in every task.
    fn has_header(&self) -> bool {
        false
    }

    fn parse_header(&self, _bytes: &[u8], _state: &mut Self::State) -> Result<()> {
        Ok(())
    }
}

/// A format that `T` can be written in. Tasks' parts are joined end to end.
pub trait WriteFormat<T: ?Sized>: Send + Sync + 'static {
    /// Adds one record to `bytes`.
    fn append(&self, record: &T, bytes: &mut Vec<u8>) -> Result<()>;

    /// What each file starts with.
    fn header(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
}
