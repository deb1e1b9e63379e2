//! Formats with a record on each line.

use super::{Boundaries, ReadFormat, WriteFormat};
use crate::bad_record;
use serde::{Serialize, de::DeserializeOwned};
use shardmill_base::Result;
use std::io::Write;
use std::{fmt::Display, marker::PhantomData};

/// Lines as bytes. Every byte but the newline is kept.
#[derive(Clone, Copy)]
pub struct Lines;

/// Lines of UTF-8, without a byte order mark or a carriage return at the end. It writes anything that is `Display`.
#[derive(Clone, Copy)]
pub struct Text;

/// Like [`Text`], as bytes in any encoding that extends ASCII.
#[derive(Clone, Copy)]
pub struct ByteText;

/// What lies between ASCII white space, as bytes.
#[derive(Clone, Copy)]
pub struct Words;

/// A JSON value on each line. Blank lines are passed over.
pub struct JsonLines<T>(PhantomData<fn(T) -> T>);

impl<T> JsonLines<T> {
    #[expect(clippy::new_without_default, reason = "a format has one spelling")]
    pub fn new() -> Self {
        Self(PhantomData)
    }
}

#[inline]
fn without_ending(line: &[u8]) -> &[u8] {
    let line = &line[..line.len() - 1];
    line.strip_suffix(b"\r").unwrap_or(line)
}

impl ReadFormat for Lines {
    type Record = [u8];
    type State = ();

    #[inline]
    fn boundaries(&self) -> Boundaries {
        Boundaries::Byte(b'\n')
    }

    #[inline]
    fn parse<'a>(&self, line: &'a [u8], (): &'a mut ()) -> Result<&'a [u8]> {
        Ok(&line[..line.len() - 1])
    }
}

impl ReadFormat for ByteText {
    type Record = [u8];
    type State = ();
    const IS_TEXT: bool = true;

    #[inline]
    fn boundaries(&self) -> Boundaries {
        Boundaries::Byte(b'\n')
    }

    #[inline]
    fn parse<'a>(&self, line: &'a [u8], (): &'a mut ()) -> Result<&'a [u8]> {
        Ok(without_ending(line))
    }
}

impl ReadFormat for Text {
    type Record = str;
    type State = ();
    const IS_TEXT: bool = true;

    #[inline]
    fn boundaries(&self) -> Boundaries {
        Boundaries::Byte(b'\n')
    }

    #[inline]
    fn parse<'a>(&self, line: &'a [u8], (): &'a mut ()) -> Result<&'a str> {
        let not_text = |_| bad_record("it is not UTF-8; convert the file with `iconv`, or read it as `ByteText`");
        crate::record::as_text(without_ending(line)).map_err(not_text)
    }
}

impl ReadFormat for Words {
    type Record = [u8];
    type State = ();
    const IS_TEXT: bool = true;

    #[inline]
    fn boundaries(&self) -> Boundaries {
        Boundaries::WhiteSpace
    }

    #[inline]
    fn parse<'a>(&self, word: &'a [u8], (): &'a mut ()) -> Result<&'a [u8]> {
        Ok(&word[..word.len() - 1])
    }

    #[inline]
    fn is_blank(&self, word: &[u8]) -> bool {
        word.len() == 1
    }
}

impl<T: DeserializeOwned + 'static> ReadFormat for JsonLines<T> {
    type Record = T;
    type State = Option<T>;
    const IS_TEXT: bool = true;

    fn boundaries(&self) -> Boundaries {
        Boundaries::Byte(b'\n')
    }

    fn parse<'a>(&self, line: &'a [u8], slot: &'a mut Option<T>) -> Result<&'a T> {
        // The parser sees one line, so its own count of them would mislead.
        let refuse =
            |cause: serde_json::Error| bad_record(cause.to_string().replace(" at line 1 column ", " at column "));
        Ok(slot.insert(serde_json::from_slice(without_ending(line)).map_err(refuse)?))
    }

    fn is_blank(&self, line: &[u8]) -> bool {
        line.iter().all(u8::is_ascii_whitespace)
    }
}

impl<T: AsRef<[u8]> + ?Sized> WriteFormat<T> for Lines {
    #[inline]
    fn append(&self, line: &T, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.extend_from_slice(line.as_ref());
        bytes.push(b'\n');
        Ok(())
    }
}

impl<T: Display + ?Sized> WriteFormat<T> for Text {
    fn append(&self, line: &T, bytes: &mut Vec<u8>) -> Result<()> {
        Ok(writeln!(bytes, "{line}")?)
    }
}

impl<T: Serialize + 'static> WriteFormat<T> for JsonLines<T> {
    fn append(&self, record: &T, bytes: &mut Vec<u8>) -> Result<()> {
        serde_json::to_writer(&mut *bytes, record).map(|()| bytes.push(b'\n')).map_err(bad_record)
    }
}
