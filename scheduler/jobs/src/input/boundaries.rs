//! Where records end, and so where a file can be split.

use shardmill_base::limits::MIB;

/// A split that starts inside a file finds out whether that is within quotes by looking back this far at most.
pub const CSV_RECORD_BYTES_MAX: usize = 4 * MIB;

/// How a format's records are told apart.
#[derive(Clone, Copy, Debug)]
pub enum Boundaries {
    /// Each ends with this byte, or with its file.
    Byte(u8),
    /// Each ends with any ASCII white space, or with its file.
    WhiteSpace,
    Fixed(std::num::NonZeroUsize),
    /// Each ends with a line break outside double quotes. The byte is the one between fields.
    Csv(u8),
    /// The function gives the length of the record that its bytes start with, once they show it. One task reads a whole file.
    Measured(fn(&[u8]) -> Option<usize>),
}

/// Where a byte of CSV stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Quoting {
    /// At a field's start, or just after a closing quote: a quote here opens quotes, or is the second of a pair.
    Open,
    /// Further into a field, where a quote is only text.
    Bare,
    Quoted,
}

/// Space, tab, newline, vertical tab, form feed or carriage return.
pub(crate) fn is_white_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

impl Quoting {
    #[inline]
    pub(crate) fn after(mut self, mut bytes: &[u8], delimiter: u8) -> Self {
        loop {
            let quote = memchr::memchr(b'"', bytes);
            if let Some(&last) = bytes[..quote.unwrap_or(bytes.len())].last().filter(|_| self != Self::Quoted) {
                self = if [delimiter, b'\n', b'\r'].contains(&last) { Self::Open } else { Self::Bare };
            }
            let Some(quote) = quote else { return self };
            self = match self {
                Self::Open => Self::Quoted,
                Self::Quoted => Self::Open,
                Self::Bare => Self::Bare,
            };
            bytes = &bytes[quote + 1..];
        }
    }
}

impl Boundaries {
    /// What a last record that ends with its file is given.
    pub(crate) fn terminator(self) -> Option<u8> {
        match self {
            Self::Byte(byte) => Some(byte),
            Self::WhiteSpace | Self::Csv(_) => Some(b'\n'),
            Self::Fixed(_) | Self::Measured(_) => None,
        }
    }

    /// The length of the first record, with what ends it, if it is all there.
    #[inline]
    pub(crate) fn first(self, bytes: &[u8]) -> Option<usize> {
        self.first_from(Quoting::Open, bytes)
    }

    #[inline]
    pub(crate) fn first_from(self, mut quoting: Quoting, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Byte(byte) => memchr::memchr(byte, bytes).map(|end| end + 1),
            Self::WhiteSpace => bytes.iter().copied().position(is_white_space).map(|end| end + 1),
            Self::Fixed(width) => Some(width.get()).filter(|&width| width <= bytes.len()),
            Self::Measured(measure) => measure(bytes).filter(|length| (1..=bytes.len()).contains(length)),
            Self::Csv(delimiter) => {
                let first = memchr::memchr3(b'\n', b'\r', b'"', bytes)?;
                if bytes[first] != b'"' && quoting != Quoting::Quoted {
                    return Some(first + 1);
                }
                let mut start = 0;
                memchr::memchr2_iter(b'\n', b'\r', bytes).map(|end| end + 1).find(|&end| {
                    quoting = quoting.after(&bytes[std::mem::replace(&mut start, end)..end], delimiter);
                    quoting != Quoting::Quoted
                })
            }
        }
    }

    /// The length of the whole records that start within the first `limit` bytes.
    pub(crate) fn whole(self, bytes: &[u8], limit: usize) -> usize {
        let before = &bytes[..limit.min(bytes.len())];
        let mut end = match self {
            Self::Byte(byte) => memchr::memrchr(byte, before).map_or(0, |end| end + 1),
            Self::WhiteSpace => before.iter().copied().rposition(is_white_space).map_or(0, |end| end + 1),
            Self::Fixed(width) => before.len() - before.len() % width,
            Self::Csv(_) if memchr::memchr(b'"', before).is_none() => {
                memchr::memrchr2(b'\n', b'\r', before).map_or(0, |end| end + 1)
            }
            Self::Csv(_) | Self::Measured(_) => 0,
        };
        while end < before.len()
            && let Some(length) = self.first(&bytes[end..])
        {
            end += length;
        }
        end
    }
}
