//! The scheduler's own cost: jobs whose tasks do nothing.

use crate::{Load, Measurement};
use shardmill_base::Result;
use shardmill_sdk::{Run, builtin::Builtin};
use std::sync::Arc;

/// Of each of a small job's two stages.
const SMALL_JOB_TASKS: u32 = 2;

impl Load {
    async fn empty_jobs(&self, phase: &'static str, jobs: u64, tasks: u32, partitions: u32) -> Result<Measurement> {
        let client = self.client.clone();
        let run = move |_, _| {
            let (run, client) = (Run::default(), client.clone());
            let job = run.build_in("bench", &Builtin::Empty { tasks, partitions });
            async move { run.start(job?, Some(&client), Arc::new(())).await.map(|_| 0) }
        };
        self.measure(phase, move |job| job >= jobs, run).await
    }

    /// One job of `tasks`, each of which is an operation, and then `jobs` small ones in turn. The hosts are warm for both.
    pub async fn tasks(&self, tasks: u32, jobs: u64) -> Result<[Measurement; 2]> {
        self.empty_jobs("warm-up", 2, 100, SMALL_JOB_TASKS).await?;
        let large = Measurement { operations: tasks.into(), ..self.empty_jobs("tasks", 1, tasks, 0).await? };
        Ok([large, self.empty_jobs("jobs", jobs, SMALL_JOB_TASKS, SMALL_JOB_TASKS).await?])
    }
}
