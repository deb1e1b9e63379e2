//! `gensort`, `terasort` and `valsort`, for the Sort Benchmark's records: 100 bytes, of which the first 10 are the key.

use crate::formats::{FixedWidth, Text};
use crate::{Job, Partitioner, bad_record};
use serde::{Deserialize, Serialize};
use shardmill_base::Result;

const RECORD_BYTES: usize = 100;
const KEY_BYTES: usize = 10;
const RECORDS: FixedWidth = FixedWidth::new(RECORD_BYTES);
/// The benchmark's linear congruential generator, modulo 2¹²⁸.
const MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;
const INCREMENT: u128 = 0x4a69_6d47_7261_7952_4950_2020_2020_2001;

#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
pub struct Gensort {
    /// How many records
    pub records: u64,
    /// Printable records that end in CRLF
    #[arg(short, long)]
    pub ascii: bool,
    /// The number of the first record
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    pub begin: u64,
}

/// The generator's state after this many steps from zero.
fn state_after(steps: u128) -> u128 {
    let (mut state, mut multiplier, mut increment) = (0u128, MULTIPLIER, INCREMENT);
    for bit in 0..u128::BITS - steps.leading_zeros() {
        if steps >> bit & 1 == 1 {
            state = state.wrapping_mul(multiplier).wrapping_add(increment);
        }
        (multiplier, increment) =
            (multiplier.wrapping_mul(multiplier), multiplier.wrapping_add(1).wrapping_mul(increment));
    }
    state
}

/// The last hexadecimal digits of `number`, each `repeats` times.
#[inline]
fn write_digits(mut number: u128, repeats: usize, place: &mut [u8]) {
    for digit in place.rchunks_mut(repeats) {
        digit.fill(b"0123456789ABCDEF"[number as usize % 16]);
        number >>= 4;
    }
}

fn record(number: u128, random: u128, is_ascii: bool) -> [u8; RECORD_BYTES] {
    let mut record = [b' '; RECORD_BYTES];
    write_digits(number, 1, &mut record[12..44]);
    if is_ascii {
        for (mut half, key) in [(random >> 64) as u64, random as u64].into_iter().zip(record[..KEY_BYTES].chunks_mut(8))
        {
            key.iter_mut().for_each(|byte| (*byte, half) = (b' ' + (half % 95) as u8, half / 95));
        }
        write_digits(random, 4, &mut record[46..98]);
        record[98..].copy_from_slice(b"\r\n");
    } else {
        record[..KEY_BYTES].copy_from_slice(&random.to_be_bytes()[..KEY_BYTES]);
        record[KEY_BYTES..12].copy_from_slice(&[0x00, 0x11]);
        record[44..48].copy_from_slice(&[0x88, 0x99, 0xaa, 0xbb]);
        write_digits(random, 4, &mut record[48..96]);
        record[96..].copy_from_slice(&[0xcc, 0xdd, 0xee, 0xff]);
    }
    record
}

pub fn gensort(job: &Job, Gensort { records, ascii, begin }: Gensort) -> Result<()> {
    let records = job.generate(records, RECORD_BYTES as u64, move |range, out| {
        let numbers = u128::from(begin) + u128::from(range.start)..u128::from(begin) + u128::from(range.end);
        let mut random = state_after(numbers.start);
        numbers.into_iter().try_for_each(|number| {
            random = random.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT);
            out.emit(&record(number, random, ascii))
        })
    });
    records.write(RECORDS)
}

/// Equal keys go by the rest of their records, so the output is always the same.
pub fn terasort(job: &Job) -> Result<()> {
    job.read(job.inputs()?, RECORDS).sort().write(RECORDS)
}

/// Of the records in one chunk.
#[derive(Serialize, Deserialize)]
struct Summary {
    file: String,
    first: [u8; KEY_BYTES],
    last: [u8; KEY_BYTES],
    records: u64,
    duplicates: u64,
    /// The sum of each record's CRC32.
    checksum: u128,
}

fn out_of_order(file: &str, offset: u64) -> shardmill_base::Error {
    bad_record(format!("{file}, byte {offset}: the record's key is less than the one before it"))
}

pub fn valsort(job: &Job) -> Result<()> {
    let (files, summaries) =
        (job.files(job.inputs()?, RECORDS), job.channel_of::<(usize, u64), Summary>(1, Partitioner::Hash));
    let written = summaries.clone();
    job.stage("check").reads(&files).writes(&summaries).run(move |task| {
        let (mut chunks, mut writer) = (task.chunks(&files)?, task.writer(&written)?);
        while let Some(chunk) = chunks.next_chunk()? {
            let (records, file) = (chunk.bytes.as_chunks::<RECORD_BYTES>().0, task.file_name(chunk.file));
            let key = |index: usize| *records[index].first_chunk().expect("a record has a key");
            if let Some(index) = (1..records.len()).find(|&index| key(index) < key(index - 1)) {
                return Err(out_of_order(file, chunk.offset + (index * RECORD_BYTES) as u64));
            }
            let summary = Summary {
                file: file.into(),
                first: key(0),
                last: key(records.len() - 1),
                records: records.len() as u64,
                duplicates: (1..records.len()).filter(|&index| key(index) == key(index - 1)).count() as u64,
                checksum: records.iter().map(|record| u128::from(crc32fast::hash(record))).sum(),
            };
            writer.pair(&(chunk.file, chunk.offset), &summary)?;
            chunks.records += summary.records;
        }
        Ok(())
    });
    let report = job.flow(&summaries.sorted()).process(|_, summaries, out| {
        let (mut last, mut records, mut duplicates, mut checksum) = (None, 0, 0, 0);
        summaries.for_each_pair(|&(_, offset), it| {
            (records, checksum) = (records + it.records, checksum + it.checksum);
            duplicates += it.duplicates + u64::from(last == Some(it.first));
            if last.replace(it.last) > Some(it.first) { Err(out_of_order(&it.file, offset)) } else { Ok(()) }
        })?;
        out.emit(&format!("Records: {records}\nChecksum: {checksum:x}\nDuplicate keys: {duplicates}\nSUCCESS - all records are in order"))
    });
    report.write(Text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_records_are_the_benchmarks() {
        assert!(record(0, state_after(1), false).starts_with(b"JimGrayRIP"));
        let second =
            "~sHd0jDv6X  00000000000000000000000000000001  77779999444488885555CCCC777755555555BBBB666644446666\r\n";
        assert_eq!(str::from_utf8(&record(1, state_after(2), true)).unwrap(), second);
    }
}
