//! The job builder: what the job was started with, and its files, counters and side files.

use crate::formats::{ReadFormat, WriteFormat};
use crate::graph::{Graph, Source};
use crate::input::Cutting;
use crate::{Counter, Files, Location, OutputFile, plan};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shardmill_base::limits::BLOCK_BYTES_DEFAULT;
use shardmill_base::{Context, ErrorKind, Result};
use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::sync::{Arc, OnceLock};
use std::{fmt::Display, rc::Rc, str::FromStr};

/// All that a job's graph is built from. It travels to each task host, which builds the graph again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recipe {
    pub name: String,
    pub inputs: Vec<OsString>,
    pub settings: BTreeMap<String, String>,
    pub side_files: Vec<OsString>,
    /// From [`Self::encode`], for a program that parses options of its own.
    pub options: Vec<u8>,
}

struct Building {
    recipe: Recipe,
    graph: RefCell<Graph>,
    asked_settings: RefCell<BTreeSet<String>>,
    asked_for_inputs: Cell<bool>,
}

/// A job that is being built. The code that builds it must depend on nothing but what this gives it.
#[derive(Clone)]
pub struct Job(Rc<Building>);

/// What was made of a side file. It can be used only within tasks.
pub struct Side<T>(Arc<OnceLock<T>>);

impl<T> std::ops::Deref for Side<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get().expect("a side file is loaded in tasks, and not while the job is being built")
    }
}

impl Recipe {
    pub fn encode(options: &impl Serialize) -> Vec<u8> {
        plan::encode(options)
    }

    /// Refuses inputs and settings that `build` does not ask for.
    pub fn build(&self, build: impl FnOnce(&Job) -> Result<()>) -> Result<Graph> {
        let side_files = self.side_files.iter().map(|path| (path.into(), None)).collect();
        let graph = Graph { name: self.name.clone(), side_files, ..Graph::default() }.into();
        let (asked_settings, asked_for_inputs) = <_>::default();
        let job = Job(Rc::new(Building { recipe: self.clone(), graph, asked_settings, asked_for_inputs }));
        build(&job)?;
        let asked = job.0.asked_settings.take();
        if let Some(unknown) = self.settings.keys().find(|name| !asked.contains(*name)) {
            return Err(ErrorKind::Invalid.because(format!(
                "job {} has no setting {unknown:?}; it has {:?}",
                self.name,
                Vec::from_iter(asked)
            )));
        } else if !self.inputs.is_empty() && !job.0.asked_for_inputs.get() {
            return Err(ErrorKind::Invalid.because(format!("job {} takes no INPUT", self.name)));
        }
        let graph = job.0.graph.take();
        graph.check().map(|()| graph)
    }
}

impl Job {
    pub(crate) fn graph(&self) -> RefMut<'_, Graph> {
        self.0.graph.borrow_mut()
    }

    /// The INPUT arguments. There must be at least one.
    pub fn inputs(&self) -> Result<&[OsString]> {
        self.0.asked_for_inputs.set(true);
        let none = || ErrorKind::Invalid.because("name at least one INPUT, or - for standard input");
        Some(&self.0.recipe.inputs[..]).filter(|inputs| !inputs.is_empty()).ok_or_else(none)
    }

    /// What `--set NAME=VALUE` gave, if anything.
    pub fn setting<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        self.0.asked_settings.borrow_mut().insert(name.into());
        let parse = |text: &String| {
            text.parse().map_err(|cause| ErrorKind::Invalid.because(format!("--set {name}={text}: {cause}")))
        };
        self.0.recipe.settings.get(name).map(parse).transpose()
    }

    /// Like [`Self::setting`], for one that the job cannot do without.
    pub fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T> {
        self.setting(name)?.ok_or_else(|| ErrorKind::Invalid.because(format!("the job needs --set {name}=VALUE")))
    }

    /// See [`Recipe::options`].
    pub fn options<T: DeserializeOwned>(&self) -> Result<T> {
        plan::decode(&self.0.recipe.options)
    }

    pub fn counter(&self, name: &str) -> Counter {
        let counters = &mut self.graph().counters;
        counters.push(name.into());
        Counter(counters.len() - 1)
    }

    /// A small file, local or in the cluster, that each task host loads once.
    pub fn side_file<T: Send + Sync + 'static>(
        &self,
        path: impl Into<Location>,
        parse: impl Fn(Vec<u8>) -> Result<T> + Send + Sync + 'static,
    ) -> Side<T> {
        let (location, loaded) = (path.into(), Arc::new(OnceLock::new()));
        let (name, side) = (location.to_string(), Side(loaded.clone()));
        let load =
            move |path: &std::path::Path| parse(std::fs::read(path)?).map(|it| drop(loaded.set(it))).context(|| &name);
        self.graph().side_files.push((location, Some(Box::new(load))));
        side
    }

    /// Makes partitions of about `bytes` by default, and gives each a task of its own.
    pub fn prefer_partitions_of(&self, bytes: u64) {
        self.graph().partition_bytes = Some(bytes);
    }

    /// Files for a stage to read. Each path is a file, a glob or a directory, local or `mill:`.
    pub fn files<F: ReadFormat>(&self, paths: impl IntoIterator<Item: Into<Location>>, format: F) -> Files<F> {
        let cutting = Cutting { boundaries: format.boundaries(), is_text: F::IS_TEXT };
        let (inputs, sources) = (paths.into_iter().map(Into::into).collect(), &mut self.graph().sources);
        sources.push(Source::Files { inputs, cutting, split_bytes_max: BLOCK_BYTES_DEFAULT });
        Files { source: sources.len() - 1, format: Arc::new(format) }
    }

    /// The job's output, for a stage to write.
    pub fn output<T: ?Sized, F: WriteFormat<T>>(&self, format: F) -> Result<OutputFile<T, F>> {
        self.graph().output_header = format.header()?;
        Ok(OutputFile { format: Arc::new(format), record: std::marker::PhantomData })
    }
}
