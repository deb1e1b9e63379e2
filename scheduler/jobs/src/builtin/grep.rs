//! `grep` and `linecount`, which look at whole chunks of lines at once.

use crate::formats::{Lines, Text};
use crate::operators::{Framing, LineFraming};
use crate::{Job, Partitioner};
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use shardmill_base::{ErrorKind, Result};

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct Grep {
    /// A regular expression, as for `grep -E`, on bytes. (?u) in front makes it one on UTF-8
    pub pattern: String,
    /// Take PATTERN as plain text
    #[arg(short = 'F', long)]
    pub fixed_strings: bool,
    /// Match small letters and capitals alike
    #[arg(short, long)]
    pub ignore_case: bool,
    /// Keep the lines that do not match
    #[arg(short = 'v', long)]
    pub invert_match: bool,
    /// Give only the number of lines, over all the inputs
    #[arg(short, long)]
    pub count: bool,
    /// Patterns are always extended
    #[arg(short = 'E', long, hide = true)]
    pub extended_regexp: bool,
}

fn count_lines(lines: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', lines).count() as u64
}

/// Calls `keep` with the runs of lines that match, or with those that do not.
fn select(pattern: &Regex, inverts: bool, mut lines: &[u8], keep: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
    // One search passes over many lines. What it finds may span several, and then the rest are tried one by one.
    let mut searches = true;
    while !lines.is_empty() {
        let text = LineFraming::key(lines);
        let Some(found) = (if searches { pattern.find(text).map(|it| it.range()) } else { Some(0..usize::MAX) }) else {
            break;
        };
        let (before, rest) = lines.split_at(memchr::memrchr(b'\n', &text[..found.start]).map_or(0, |end| end + 1));
        let line;
        (line, lines) = rest.split_at(LineFraming::length(rest));
        searches &= found.end < before.len() + line.len();
        if inverts {
            keep(before)?;
        }
        if (searches || pattern.is_match(LineFraming::key(line))) != inverts {
            keep(line)?;
        }
    }
    if inverts { keep(lines) } else { Ok(()) }
}

pub fn build(job: &Job, Grep { pattern, fixed_strings, ignore_case, invert_match, count, .. }: Grep) -> Result<()> {
    let choices =
        pattern.split('\n').map(|it| format!("(?:{})", if fixed_strings { regex::escape(it) } else { it.into() }));
    let mut builder = RegexBuilder::new(&Vec::from_iter(choices).join("|"));
    let built = builder.unicode(false).multi_line(true).case_insensitive(ignore_case).build().map_err(|cause| {
        let cause = cause.to_string();
        ErrorKind::Invalid.because(format!("the pattern {pattern:?}: {}", cause.lines().last().unwrap_or_default()))
    })?;
    scan(job, count, move |lines, keep| select(&built, invert_match, lines, keep))
}

/// A last line counts even without its newline.
pub fn linecount(job: &Job) -> Result<()> {
    scan(job, true, |lines, keep| keep(lines))
}

fn scan(
    job: &Job,
    only_counts: bool,
    select: impl Fn(&[u8], &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> + Send + Sync + 'static,
) -> Result<()> {
    let (files, counts) =
        (job.files(job.inputs()?, Lines), only_counts.then(|| job.channel_of::<(), u64>(1, Partitioner::Hash)));
    let (stage, written) = (job.stage("scan").reads(&files), counts.clone());
    match &counts {
        Some(counts) => stage.writes(counts),
        None => stage.writes(&job.output::<[u8], _>(Lines)?),
    }
    .run(move |task| {
        let (mut chunks, mut output, mut kept) =
            (task.chunks(&files)?, (!only_counts).then(|| task.output()).transpose()?, 0);
        while let Some(chunk) = chunks.next_chunk()? {
            select(chunk.bytes, &mut |lines| {
                kept += count_lines(lines);
                output.as_mut().map_or(Ok(()), |output| output.write(lines))
            })?;
            chunks.records += count_lines(chunk.bytes);
        }
        output.into_iter().for_each(|mut output| output.records = kept);
        written.as_ref().map_or(Ok(()), |counts| task.writer(counts)?.pair(&(), &kept))
    });
    counts.map_or(Ok(()), |counts| {
        job.combined(counts, |total, count| *total += count).map_pairs(|(), &total| total).write(Text)
    })
}
