//! The keys of GNU `sort`, as bytes that order in the same way.

use serde::{Deserialize, Serialize};

/// A field and a byte in it, both from zero.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Position {
    field: usize,
    byte: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Modifiers {
    /// At the key's start, and at its end.
    pub skips_blanks: [bool; 2],
    pub folds_case: bool,
    pub is_numeric: bool,
    pub is_reversed: bool,
}

/// By default the whole line.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Key {
    start: Position,
    /// Its byte counts from one, and zero is the field's last.
    end: Option<Position>,
    pub modifiers: Modifiers,
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

/// The first place from `at` on whose byte `skips` does not accept.
#[inline]
fn skip(line: &[u8], at: usize, skips: impl Fn(&u8) -> bool) -> usize {
    at + line[at..].iter().take_while(|byte| skips(byte)).count()
}

impl std::str::FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut modifiers = Modifiers::default();
        let mut position = |text: &str, side: usize| {
            let (numbers, letters) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
            for letter in letters.chars() {
                *match letter {
                    'b' => &mut modifiers.skips_blanks[side],
                    'f' => &mut modifiers.folds_case,
                    'n' => &mut modifiers.is_numeric,
                    'r' => &mut modifiers.is_reversed,
                    _ => return Err(format!("the modifier {letter:?} is not one of b, f, n and r")),
                } = true;
            }
            let (field, byte) = numbers.split_once('.').unwrap_or((numbers, ["1", "0"][side]));
            let number = |text: &str, least| text.parse::<u32>().ok()?.checked_sub(least).map(|it| it as usize);
            let position =
                number(field, 1).zip(number(byte, 1 - side as u32)).map(|(field, byte)| Position { field, byte });
            position.ok_or("expected FIELD[.BYTE][bfnr][,FIELD[.BYTE][bfnr]], counting from 1".to_owned())
        };
        let (start, end) = text.split_once(',').map_or((text, None), |(start, end)| (start, Some(end)));
        let (start, end) = (position(start, 0)?, end.map(|end| position(end, 1)).transpose()?);
        Ok(Self { start, end, modifiers })
    }
}

impl Key {
    /// Where the first `fields` fields end. Without a separator, a field is some blanks and then some that are not.
    #[inline]
    fn after_fields(line: &[u8], fields: usize, separator: Option<u8>, takes_separator: bool) -> usize {
        let Some(separator) = separator else {
            return (0..fields.min(line.len()))
                .fold(0, |at, _| skip(line, skip(line, at, is_blank), |byte| !is_blank(byte)));
        };
        let Some(last) = fields.checked_sub(1) else { return 0 };
        memchr::memchr_iter(separator, line).nth(last).map_or(line.len(), |at| at + usize::from(takes_separator))
    }

    #[inline]
    fn cut<'a>(&self, line: &'a [u8], separator: Option<u8>) -> &'a [u8] {
        let find = |Position { field, byte }, skips_blanks| {
            let at = Self::after_fields(line, field, separator, true);
            line.len().min(if skips_blanks { skip(line, at, is_blank) } else { at } + byte)
        };
        let end = match self.end {
            None => line.len(),
            Some(Position { field, byte: 0 }) => Self::after_fields(line, field + 1, separator, false),
            Some(end) => find(end, self.modifiers.skips_blanks[1]),
        };
        line.get(find(self.start, self.modifiers.skips_blanks[0])..end).unwrap_or_default()
    }

    /// No result is a prefix of another, so keys can follow each other.
    #[inline]
    pub fn append(&self, line: &[u8], separator: Option<u8>, bytes: &mut Vec<u8>) {
        let (text, start) = (self.cut(line, separator), bytes.len());
        match self.modifiers {
            Modifiers { is_numeric: true, .. } => append_number(text, bytes),
            Modifiers { folds_case: true, .. } => append_text(text.iter().map(u8::to_ascii_uppercase), bytes),
            _ => append_text(text.iter().copied(), bytes),
        }
        if self.modifiers.is_reversed {
            invert(&mut bytes[start..]);
        }
    }
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

/// A line has no newline, so the bytes below that can move up by one and leave zero to end it.
fn append_text(text: impl Iterator<Item = u8>, bytes: &mut Vec<u8>) {
    bytes.extend(text.map(|byte| byte + u8::from(byte < b'\n')));
    bytes.push(0);
}

/// Undoes a reversed key of the whole line.
pub fn restore_reversed(key: &[u8], line: &mut Vec<u8>) {
    line.extend(key[..key.len() - 1].iter().map(|&byte| !byte - u8::from(!byte <= b'\n')));
}

/// The sign with the count of digits before the point, and then all the digits, two to a byte. Any length is exact.
fn append_number(text: &[u8], bytes: &mut Vec<u8>) {
    const ZERO: u8 = 0x80;
    const SHORT_DIGITS_MAX: usize = 125;
    let start = skip(text, 0, is_blank);
    let is_negative = text.get(start) == Some(&b'-');
    let first = skip(text, start + usize::from(is_negative), |&byte| byte == b'0');
    let point = skip(text, first, u8::is_ascii_digit);
    let fraction =
        if text.get(point) == Some(&b'.') { &text[point + 1..skip(text, point + 1, u8::is_ascii_digit)] } else { &[] };
    let (whole, fraction) =
        (&text[first..point], &fraction[..fraction.iter().rposition(|&it| it != b'0').map_or(0, |at| at + 1)]);
    if whole.is_empty() && fraction.is_empty() {
        return bytes.push(ZERO);
    }
    let start = bytes.len();
    bytes.push(ZERO + 1 + whole.len().min(SHORT_DIGITS_MAX + 1) as u8);
    if whole.len() > SHORT_DIGITS_MAX {
        bytes.extend((whole.len() as u32).to_be_bytes());
    }
    let mut digits = whole.iter().chain(fraction).map(|digit| digit - b'0' + 1);
    loop {
        let [high, low] = [digits.next(), digits.next()].map(Option::unwrap_or_default);
        bytes.push(high << 4 | low);
        if low == 0 {
            break;
        }
    }
    if is_negative {
        invert(&mut bytes[start..]);
    }
}
