//! Where a file's blocks may end.

use serde::{Deserialize, Serialize};
use std::num::NonZeroU32;
use std::{fmt, str::FromStr};

/// A file that is aligned to its records has none that straddles two blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Alignment {
    #[default]
    None,
    Lines,
    Fixed(NonZeroU32),
}

impl Alignment {
    /// The length of `bytes` up to the end of their last whole record. They lie `offset` past the start of a record.
    pub fn last_end(self, bytes: &[u8], offset: u64) -> Option<usize> {
        let length = match self {
            Self::None => bytes.len(),
            Self::Lines => memchr::memrchr(b'\n', bytes)? + 1,
            Self::Fixed(width) => {
                bytes.len().checked_sub(((offset + bytes.len() as u64) % u64::from(width.get())) as usize)?
            }
        };
        Some(length).filter(|&length| length > 0)
    }

    /// The number that stands for it in messages.
    pub fn code(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Lines => u32::MAX,
            Self::Fixed(width) => width.get(),
        }
    }

    pub fn from_code(code: u32) -> Self {
        NonZeroU32::new(code)
            .map_or(Self::None, |width| if code == u32::MAX { Self::Lines } else { Self::Fixed(width) })
    }
}

impl fmt::Display for Alignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Lines => f.write_str("lines"),
            Self::Fixed(width) => width.fmt(f),
        }
    }
}

impl FromStr for Alignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "none" => Ok(Self::None),
            "lines" => Ok(Self::Lines),
            _ => text.parse().map(Self::Fixed).map_err(|_| "expected lines, none, or a record's width in bytes"),
        }
    }
}
