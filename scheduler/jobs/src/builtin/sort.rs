//! `sort`: the bytes that `LC_ALL=C sort` gives.

use super::sort_key::{Key, Modifiers, restore_reversed};
use crate::formats::Lines;
use crate::operators::{Framing, LineFraming, PairFraming, Sorter};
use crate::{Chunk, Job, Partitioner};
use serde::{Deserialize, Serialize};
use shardmill_base::Result;

/// A line's file and offset, which keep equal keys in the order of the input.
const PLACE_BYTES: usize = 12;

#[derive(Clone, Debug, Default, clap::Args, Serialize, Deserialize)]
pub struct Sort {
    /// The byte between fields [default: where blanks begin]
    #[arg(short = 't', long, value_name = "SEP", value_parser = super::parse_separator, allow_hyphen_values = true)]
    pub field_separator: Option<u8>,
    /// Sort by FIELD[.BYTE][bfnr][,FIELD[.BYTE][bfnr]], such as 2,2nr. It may be repeated
    #[arg(short, long, value_name = "KEY")]
    pub key: Vec<Key>,
    /// Compare as decimal numbers
    #[arg(short, long)]
    pub numeric_sort: bool,
    /// Put the greatest first
    #[arg(short, long)]
    pub reverse: bool,
    /// Keep only the first of the lines with equal keys
    #[arg(short, long)]
    pub unique: bool,
    /// Keep lines with equal keys in the order of the input
    #[arg(short, long)]
    pub stable: bool,
    /// Pass over the blanks that a key starts with
    #[arg(short = 'b', long)]
    pub ignore_leading_blanks: bool,
    /// Compare small letters as capitals
    #[arg(short = 'f', long)]
    pub ignore_case: bool,
}

fn whole_line(modifiers: Modifiers) -> Key {
    let mut key = Key::default();
    key.modifiers = modifiers;
    key
}

pub fn build(job: &Job, mut options: Sort) -> Result<()> {
    let Sort { ignore_leading_blanks: blanks, ignore_case: folds_case, numeric_sort: is_numeric, reverse, .. } =
        options;
    let (plain, global) =
        (Modifiers::default(), Modifiers { skips_blanks: [blanks; 2], folds_case, is_numeric, is_reversed: reverse });
    options.key.iter_mut().filter(|key| key.modifiers == plain).for_each(|key| key.modifiers = global);
    if options.key.is_empty() && global == plain {
        return by_whole_lines(job, options.unique);
    } else if options.key.is_empty() && (blanks || folds_case || is_numeric || options.unique) {
        options.key.push(whole_line(global));
    }
    options.stable &= !options.key.is_empty();
    by_keys(job, options)
}

fn by_whole_lines(job: &Job, is_unique: bool) -> Result<()> {
    let (files, lines) = (job.files(job.inputs()?, Lines), job.channel::<[u8], ()>(Partitioner::Range));
    let written = lines.clone();
    job.stage("partition").reads(&files).writes(&lines).run(move |task| {
        let (mut chunks, mut scatter) = (task.chunks(&files)?, task.scatter(&written)?);
        while let Some(chunk) = chunks.next_chunk()? {
            chunks.records += scatter.write_lines(chunk.bytes)?;
        }
        Ok(())
    });
    let stage = job.stage("sort").reads(&lines).knows_ranges_of(&lines).writes(&job.output::<[u8], _>(Lines)?);
    if is_unique { stage } else { stage.keeps_length() }.run(move |task| {
        let (mut partition, mut output, ranges) = (task.partitions(&lines)?, task.output()?, task.ranges(&lines)?);
        loop {
            if ranges.holds_one_key(partition.index()) && !is_unique {
                partition.try_for_each(|batch| {
                    batch.and_then(|it| output.write(&it.records).map(|()| output.records += it.count as u64))
                })?;
            }
            let (mut sorted, mut last) = (Sorter::<LineFraming>::new(task, None).sort(&mut partition)?, Vec::new());
            while sorted.advance()? {
                if is_unique && sorted.record() == last {
                    continue;
                } else if is_unique {
                    sorted.record().clone_into(&mut last);
                }
                output.records += 1;
                output.write(sorted.record())?;
            }
            if !partition.advance()? {
                return Ok(());
            }
        }
    });
    Ok(())
}

/// A record's key is the line's keys and then what settles ties: its place, with the line as the value, or else the
/// line itself, with where that starts as the value.
fn by_keys(job: &Job, Sort { key: keys, field_separator, reverse, unique, stable, .. }: Sort) -> Result<()> {
    let (files, pairs) = (job.files(job.inputs()?, Lines), job.channel::<[u8], [u8]>(Partitioner::Range));
    let (written, keeps_order) = (pairs.clone(), unique || stable);
    job.stage("partition").reads(&files).writes(&pairs).run(move |task| {
        let (mut chunks, mut scatter, mut key) = (task.chunks(&files)?, task.scatter(&written)?, Vec::new());
        let reversed = whole_line(Modifiers { is_reversed: true, ..<_>::default() });
        while let Some(Chunk { bytes, file, mut offset }) = chunks.next_chunk()? {
            let mut count = 0;
            for line in LineFraming::split(bytes).map(LineFraming::key) {
                key.clear();
                keys.iter().for_each(|it| it.append(line, field_separator, &mut key));
                let keys_end = key.len();
                if keeps_order {
                    key.extend((file as u32).to_be_bytes().into_iter().chain(offset.to_be_bytes()));
                    // Equal keys must meet to be made unique, and may otherwise be spread out.
                    let partition =
                        scatter.route(&key[..if unique { keys_end } else { key.len() }], key.len() + line.len());
                    scatter.write_pair_to(partition, &key, line)?;
                } else {
                    if reverse {
                        reversed.append(line, None, &mut key)
                    } else {
                        key.extend_from_slice(line)
                    }
                    scatter.write_pair(&key, &(keys_end as u32).to_le_bytes())?;
                }
                (offset, count) = (offset + line.len() as u64 + 1, count + 1);
            }
            chunks.records += count;
        }
        Ok(())
    });
    job.stage("sort").reads(&pairs).writes(&job.output::<[u8], _>(Lines)?).run(move |task| {
        let (mut partition, mut output, mut restored) = (task.partitions(&pairs)?, task.output()?, Vec::new());
        loop {
            let (mut sorted, mut last) = (Sorter::<PairFraming>::new(task, None).sort(&mut partition)?, Vec::new());
            while sorted.advance()? {
                let (key, mut line) = PairFraming::parts(sorted.record());
                if unique && key[..key.len() - PLACE_BYTES] == last {
                    continue;
                } else if unique {
                    key[..key.len() - PLACE_BYTES].clone_into(&mut last);
                } else if !keeps_order {
                    line = &key[bytes::Buf::get_u32_le(&mut line) as usize..];
                }
                if reverse && !keeps_order {
                    restored.clear();
                    restore_reversed(line, &mut restored);
                    line = &restored;
                }
                output.records += 1;
                output.write(line).and_then(|()| output.write(b"\n"))?;
            }
            if !partition.advance()? {
                return Ok(());
            }
        }
    });
    Ok(())
}
