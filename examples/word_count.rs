//! Counts the words of its inputs.

use shardmill_sdk::{Job, Result, formats::Text, words};

pub fn word_count(job: &Job) -> Result<()> {
    job.read(job.inputs()?, Text)
        .flat_map(|line, out| words(line).try_for_each(|word| out.pair(word, &1u64)))
        .sort_combining(|total, count| *total += count)
        .map_pairs(|word, count| format!("{word}\t{count}"))
        .write(Text)
}

fn main() {
    shardmill_sdk::main("word-count", word_count)
}
