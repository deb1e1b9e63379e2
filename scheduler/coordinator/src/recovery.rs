//! Which stages may start, and which must run again once some output is lost.

use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire::{Plan, Stage};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    ToRun,
    Done,
    /// It has finished, but what it wrote can no longer be read.
    Lost,
}

pub fn writer_of(stages: &[Stage], channel: u32) -> Option<usize> {
    stages.iter().position(|stage| stage.writes.contains(&channel))
}

fn sources(stages: &[Stage], stage: usize) -> impl Iterator<Item = usize> {
    stages[stage].inputs().filter_map(|channel| writer_of(stages, channel))
}

/// Refuses a plan that refers to what is not there, or that has a loop.
pub fn check(Plan { stages, channels, .. }: &Plan) -> Result<()> {
    for (index, stage) in stages.iter().enumerate() {
        let is_own = |&channel: &u32| (channel as usize) < channels.len() && writer_of(stages, channel) == Some(index);
        let is_sound = stage.inputs().all(|channel| writer_of(&stages[..index], channel).is_some())
            && stage.after.iter().all(|&earlier| (earlier as usize) < index)
            && stage.writes.iter().all(is_own);
        if !is_sound {
            let cause = "each channel needs one stage that writes it, added before those that read it";
            return Err(ErrorKind::Invalid.because(format!("stage {}: {cause}", stage.name)));
        }
    }
    Ok(())
}

pub fn is_ready(stages: &[Stage], standings: &[Standing], stage: usize) -> bool {
    standings[stage] == Standing::ToRun
        && sources(stages, stage).all(|source| standings[source] == Standing::Done)
        && stages[stage].after.iter().all(|&earlier| standings[earlier as usize] != Standing::ToRun)
}

/// A lost stage runs again only if it is still needed. It may then deal its records out differently, so all that was
/// made from its last run is made again too.
pub fn revise(stages: &[Stage], standings: &mut [Standing]) {
    loop {
        let edges = (0..stages.len()).flat_map(|stage| sources(stages, stage).map(move |source| (source, stage)));
        let mut due = edges.filter_map(|(source, stage)| match (standings[source], standings[stage]) {
            (Standing::Lost, Standing::ToRun) => Some(source),
            (Standing::ToRun, Standing::Done | Standing::Lost) => Some(stage),
            _ => None,
        });
        let Some(stage) = due.next() else { return };
        standings[stage] = Standing::ToRun;
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::*;
    use super::*;

    /// Stage 0 feeds 1 and 2, which both feed 3.
    fn diamond(mut standings: [Standing; 4]) -> [Standing; 4] {
        let reads = [vec![], vec![0], vec![0], vec![1, 2]];
        let stages: Vec<_> =
            (0..).zip(reads).map(|(own, reads)| Stage { reads, writes: vec![own], ..<_>::default() }).collect();
        revise(&stages, &mut standings);
        standings
    }

    #[test]
    fn only_what_is_needed_runs_again_and_nothing_mixes_two_runs() {
        assert_eq!(diamond([Lost, Done, Done, ToRun]), [Lost, Done, Done, ToRun]);
        assert_eq!(diamond([Done, Lost, Done, ToRun]), [Done, ToRun, Done, ToRun]);
        assert_eq!(diamond([Lost, Lost, Done, ToRun]), [ToRun; 4]);
    }
}
