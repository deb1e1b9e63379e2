//! `join`: the lines that GNU `join` gives, from inputs in any order.

use crate::formats::{ByteText, Lines};
use crate::{Flow, Job, Writer};
use serde::{Deserialize, Serialize};
use shardmill_base::{ErrorKind, Result};
use std::{ffi::OsString, num::NonZeroUsize};

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub struct Join {
    /// The byte between fields [default: any blanks, and one space in the output]
    #[arg(short = 't', value_name = "SEP", value_parser = super::parse_separator, allow_hyphen_values = true)]
    pub separator: Option<u8>,
    /// The first input's key
    #[arg(short = '1', value_name = "FIELD", default_value = "1")]
    pub left_field: NonZeroUsize,
    /// The second input's key
    #[arg(short = '2', value_name = "FIELD", default_value = "1")]
    pub right_field: NonZeroUsize,
    /// Also give the lines of input 1 or 2 that have no partner
    #[arg(short = 'a', value_name = "1|2", value_parser = clap::value_parser!(u8).range(1..=2))]
    pub also: Vec<u8>,
    /// Give only those
    #[arg(short = 'v', value_name = "1|2", value_parser = clap::value_parser!(u8).range(1..=2))]
    pub only: Vec<u8>,
    /// Send all of the second input to each task, which is quicker if it is small
    #[arg(long)]
    pub broadcast: bool,
}

/// Each line's key, and its other fields with a separator before each.
fn keyed(job: &Job, input: &OsString, separator: Option<u8>, field: NonZeroUsize) -> Flow<[u8], [u8]> {
    job.read([input], ByteText).filter(|line| !line.trim_ascii().is_empty()).process(move |_, lines, out| {
        let mut others = Vec::new();
        lines.for_each(|line| {
            let (mut key, start) = (&[][..], if separator.is_some() { line } else { line.trim_ascii_start() });
            let fields = start.split(|&byte| separator.map_or(matches!(byte, b' ' | b'\t'), |it| it == byte));
            others.clear();
            // Blanks at the end leave one empty field, as in GNU's.
            let last = (separator.is_none() && matches!(line.last(), Some(b' ' | b'\t'))).then_some(&[][..]);
            for (number, text) in (1..).zip(fields.filter(|text| separator.is_some() || !text.is_empty()).chain(last)) {
                if number == field.get() {
                    key = text;
                } else {
                    others.push(separator.unwrap_or(b' '));
                    others.extend_from_slice(text);
                }
            }
            out.pair(key, &others[..])
        })
    })
}

pub fn build(job: &Job, options: Join) -> Result<()> {
    let [left, right] = job.inputs()? else {
        return Err(ErrorKind::Invalid.because("join takes two inputs; each may be a directory or a quoted glob"));
    };
    let (left, right) = (
        keyed(job, left, options.separator, options.left_field),
        keyed(job, right, options.separator, options.right_field),
    );
    let [keeps_left, keeps_right] = [1, 2].map(|side| options.also.contains(&side) || options.only.contains(&side));
    let keeps_pairs = options.only.is_empty();
    let write = move |key: &[u8], left: Option<&[u8]>, right: Option<&[u8]>, out: &mut Writer<[u8]>| {
        let is_kept = if left.is_none() {
            keeps_right
        } else if right.is_none() {
            keeps_left
        } else {
            keeps_pairs
        };
        if is_kept { out.emit(&[key, left.unwrap_or_default(), right.unwrap_or_default()].concat()) } else { Ok(()) }
    };
    match options.broadcast {
        false => left.outer_join(right, write).write(Lines),
        true if keeps_right => {
            Err(ErrorKind::Invalid.because("--broadcast cannot give the second input's lines that have no partner"))
        }
        true => left
            .broadcast_left_join(right, move |key, left, right, out| write(key, Some(left), right, out))
            .write(Lines),
    }
}
