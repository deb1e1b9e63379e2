//! A progress bar, which shows only on a terminal.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use shardmill_jobs::{Progress, Transfer};
use shardmill_rpc::wire;

/// One bar for all the phases of a command. It is wiped on drop.
pub struct Bar(pub ProgressBar);

impl Bar {
    /// It stays hidden if the command's results are going to the same terminal.
    pub fn new(results_on_standard_output: bool) -> Self {
        let hidden = results_on_standard_output && std::io::IsTerminal::is_terminal(&std::io::stdout());
        Self(ProgressBar::with_draw_target(
            None,
            if hidden { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() },
        ))
    }

    /// Shows how many of something are left.
    pub fn count(&self, things: &str, count: u64) {
        self.0.set_style(ProgressStyle::with_template("{spinner} {msg}").expect("the template is valid"));
        self.0.set_message(format!("{things}: {count}"));
    }

    /// Starts over for a new phase, of `bytes` if that is known.
    pub fn enter(&self, phase: &str, bytes: Option<u64>) {
        if self.0.is_hidden() || self.0.prefix() == phase {
            return;
        }
        let template = match bytes {
            Some(_) => "{prefix:.bold} {wide_bar:.cyan/blue} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
            None => "{prefix:.bold} {spinner} {bytes} {bytes_per_sec}",
        };
        self.0.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
        self.0.set_prefix(phase.to_owned());
        self.0.set_length(bytes.unwrap_or(u64::MAX));
        self.0.reset();
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

impl Progress for Bar {
    fn transferred(&self, transfer: Transfer, bytes: u64) {
        self.enter(if transfer == Transfer::Load { "load" } else { "download" }, None);
        self.0.inc(bytes);
    }

    fn stages(&self, stages: &[wire::StageProgress]) {
        if let Some((stage, number)) = stages.iter().zip(1..).find(|(stage, _)| !stage.is_done && stage.tasks > 0) {
            self.enter(
                &format!("{number}/{} {}", stages.len(), stage.name),
                Some(stage.bytes).filter(|&bytes| bytes > 0),
            );
            self.0.set_position(stage.bytes_done);
        }
    }
}
