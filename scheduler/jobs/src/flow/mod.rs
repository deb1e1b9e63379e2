//! Flows: chains of steps that compile to stages. Steps that need no channel between them run in one task.

mod grouping;
mod join;

pub use grouping::Values;

use crate::formats::{ReadFormat, WriteFormat};
use crate::graph::Source;
use crate::stage::Port;
use crate::{Channel, Job, Location, Partitioner, Readable, Record, StageBuilder, StageId, Task, Writable, Writer};
use shardmill_base::Result;
use shardmill_rpc::wire;
use std::{ops::Range, sync::Arc};

type Run<K, V> = dyn Fn(&Task, &mut Writer<K, V>) -> Result<()> + Send + Sync;

/// Pairs of a key and a value, or plain records if it has no `V`. Steps lend them to each other, and copy none.
///
/// A clone does the work since the last channel again.
#[must_use = "a flow does nothing until it is written"]
pub struct Flow<K: ?Sized, V: ?Sized = ()> {
    outline: Outline,
    run: Arc<Run<K, V>>,
}

/// The stage that a flow has become so far.
#[derive(Clone)]
struct Outline {
    job: Job,
    ports: Vec<Port>,
    steps: Vec<&'static str>,
    holders: usize,
}

/// All that one task gets from the steps before.
pub struct Input<'a, K: ?Sized, V: ?Sized = ()> {
    task: &'a Task,
    run: &'a Run<K, V>,
}

impl<K: ?Sized, V: ?Sized> Clone for Flow<K, V> {
    fn clone(&self) -> Self {
        Self { outline: self.outline.clone(), run: self.run.clone() }
    }
}

impl<K: ?Sized, V: ?Sized> Input<'_, K, V> {
    pub fn for_each_pair(self, visit: impl FnMut(&K, &V) -> Result<()>) -> Result<()> {
        (self.run)(self.task, &mut Writer::new(visit))
    }
}

impl<T: ?Sized> Input<'_, T> {
    pub fn for_each(self, mut visit: impl FnMut(&T) -> Result<()>) -> Result<()> {
        self.for_each_pair(|record, ()| visit(record))
    }
}

impl Outline {
    fn stage(self, last_step: &'static str) -> StageBuilder {
        let stage = self.job.stage(&[&self.steps[..], &[last_step]].concat().join(", ")).holds(self.holders);
        self.ports.into_iter().fold(stage, StageBuilder::reads_port)
    }
}

impl Job {
    fn start<K: ?Sized, V: ?Sized>(
        &self,
        step: &'static str,
        ports: Vec<Port>,
        run: impl Fn(&Task, &mut Writer<K, V>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K, V> {
        Flow { outline: Outline { job: self.clone(), ports, steps: vec![step], holders: 0 }, run: Arc::new(run) }
    }

    /// Each path is a file, a glob or a directory, local or `mill:`. `.gz` and `.zst` files are decompressed.
    pub fn read<F: ReadFormat>(&self, paths: impl IntoIterator<Item: Into<Location>>, format: F) -> Flow<F::Record> {
        self.flow(&self.files(paths, format))
    }

    /// Goes on from files, or from a channel that a stage has written.
    pub fn flow<R: Readable + Clone + Send + Sync + 'static>(&self, input: &R) -> Flow<R::Key, R::Value> {
        let (ports, input) = (vec![input.port()], input.clone());
        self.start("read", ports, move |task, out| {
            task.reader(&input)?.for_each_pair(|key, value| out.pair(key, value))
        })
    }

    /// Divides the numbers below `count` among tasks, and has `make` write about `record_bytes` for each.
    pub fn generate<K: ?Sized, V: ?Sized>(
        &self,
        count: u64,
        record_bytes: u64,
        make: impl Fn(Range<u64>, &mut Writer<K, V>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K, V> {
        let source = self.graph().sources.len();
        self.graph().sources.push(Source::Numbers { count, record_bytes: record_bytes.max(1) });
        self.start("generate", vec![Port::Source(source)], move |task, out| {
            task.split(source)?.into_iter().try_for_each(|it| {
                task.account(wire::TaskUsage { records_read: it.range.end - it.range.start, ..<_>::default() });
                make(it.range, out)
            })
        })
    }
}

impl<K: ?Sized + 'static, V: ?Sized + 'static> Flow<K, V> {
    fn then<K2: ?Sized, V2: ?Sized>(
        self,
        name: &'static str,
        step: impl Fn(&Task, Input<K, V>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        let Self { mut outline, run } = self;
        outline.steps.push(name);
        Flow { outline, run: Arc::new(move |task, out| step(task, Input { task, run: &*run }, out)) }
    }

    /// Runs once for each task, on all that the task gets: a split of the files, or one or more whole partitions.
    pub fn process<K2: ?Sized, V2: ?Sized>(
        self,
        step: impl Fn(&Task, Input<K, V>, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        self.then("process", step)
    }

    /// Like [`Flow::flat_map`].
    pub fn flat_map_pairs<K2: ?Sized, V2: ?Sized>(
        self,
        step: impl Fn(&K, &V, &mut Writer<K2, V2>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K2, V2> {
        self.then("flat-map", move |_, input, out| input.for_each_pair(|key, value| step(key, value, out)))
    }

    /// Makes a record of each pair.
    pub fn map_pairs<U>(self, step: impl Fn(&K, &V) -> U + Send + Sync + 'static) -> Flow<U> {
        self.then("map", move |_, input, out| input.for_each_pair(|key, value| out.emit(&step(key, value))))
    }

    pub fn filter_pairs(self, keeps: impl Fn(&K, &V) -> bool + Send + Sync + 'static) -> Self {
        self.then("filter", move |_, input, out| {
            input.for_each_pair(|key, value| if keeps(key, value) { out.pair(key, value) } else { Ok(()) })
        })
    }

    /// Ends the stage at the output, or at a channel for a stage that is laid out by hand.
    pub fn write_to<W: Writable<Key = K, Value = V> + Clone + Send + Sync + 'static>(self, target: &W) -> StageId {
        let (Self { outline, run }, target) = (self, target.clone());
        outline.stage("write").writes(&target).run(move |task| run(task, &mut task.writer(&target)?))
    }
}

impl<K: Record + ?Sized, V: Record + ?Sized> Flow<K, V> {
    fn send(self, partitioner: Partitioner<K>) -> (Job, Channel<K, V>) {
        let job = self.outline.job.clone();
        let channel = job.channel(partitioner);
        self.write_to(&channel);
        (job, channel)
    }

    /// Goes on through a channel of the job's own making.
    pub fn through(self, channel: &Channel<K, V>) -> Self {
        let job = self.outline.job.clone();
        self.write_to(channel);
        job.flow(channel)
    }
}

impl<T: ?Sized + 'static> Flow<T> {
    pub fn map<U>(self, step: impl Fn(&T) -> U + Send + Sync + 'static) -> Flow<U> {
        self.map_pairs(move |record, ()| step(record))
    }

    pub fn filter(self, keeps: impl Fn(&T) -> bool + Send + Sync + 'static) -> Self {
        self.filter_pairs(move |record, ()| keeps(record))
    }

    /// `step` writes any number of records with [`Writer::emit`], or of pairs with [`Writer::pair`], and may fail.
    pub fn flat_map<K: ?Sized, V: ?Sized>(
        self,
        step: impl Fn(&T, &mut Writer<K, V>) -> Result<()> + Send + Sync + 'static,
    ) -> Flow<K, V> {
        self.flat_map_pairs(move |record, (), out| step(record, out))
    }

    /// Makes each record the value of a key that is part of it.
    pub fn key_by<K: ?Sized>(self, key: impl Fn(&T) -> &K + Send + Sync + 'static) -> Flow<K, T> {
        self.then("key", move |_, input, out| input.for_each(|record| out.pair(key(record), record)))
    }

    /// Feeds the records as lines to `sh -c command`, once for each task, and goes on with the lines that it writes.
    pub fn pipe(self, command: &str) -> Flow<[u8]>
    where
        T: AsRef<[u8]>,
    {
        let command = command.to_owned();
        self.then("pipe", move |task, input, out| crate::operators::pipe(task, &command, input, out))
    }

    /// Writes the job's output.
    pub fn write(self, format: impl WriteFormat<T>) -> Result<()> {
        let output = self.outline.job.output(format)?;
        self.write_to(&output);
        Ok(())
    }
}
