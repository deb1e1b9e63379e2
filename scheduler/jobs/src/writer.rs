//! The record writer, which is the same for the output, a channel, and the next step of a flow.

use crate::formats::WriteFormat;
use crate::stage::Port;
use crate::{Channel, Record, Task, bad_record};
use shardmill_base::Result;
use std::{marker::PhantomData, sync::Arc};

/// The job's output, in a format.
pub struct OutputFile<T: ?Sized, F> {
    pub(crate) format: Arc<F>,
    pub(crate) record: PhantomData<fn(&T)>,
}

impl<T: ?Sized, F> Clone for OutputFile<T, F> {
    fn clone(&self) -> Self {
        Self { format: self.format.clone(), record: PhantomData }
    }
}

/// An [`OutputFile`], or a [`Channel`].
pub trait Writable {
    type Key: ?Sized;
    type Value: ?Sized;

    #[doc(hidden)]
    fn port(&self) -> Port;
    #[doc(hidden)]
    fn open<'t>(&self, task: &'t Task) -> Result<Writer<'t, Self::Key, Self::Value>>;
}

type Write<'a, K, V> = dyn FnMut(&K, &V) -> Result<()> + 'a;

/// Takes records. It needs no closing: what a task has written counts once the task has succeeded.
pub struct Writer<'a, K: ?Sized, V: ?Sized = ()>(Box<Write<'a, K, V>>);

impl<'a, K: ?Sized, V: ?Sized> Writer<'a, K, V> {
    pub(crate) fn new(write: impl FnMut(&K, &V) -> Result<()> + 'a) -> Self {
        Self(Box::new(write))
    }

    #[inline]
    pub fn pair(&mut self, key: &K, value: &V) -> Result<()> {
        (self.0)(key, value)
    }
}

impl<T: ?Sized> Writer<'_, T> {
    /// A record, which is a key with no value.
    #[inline]
    pub fn emit(&mut self, record: &T) -> Result<()> {
        (self.0)(record, &())
    }
}

impl Task {
    pub fn writer<W: Writable>(&self, target: &W) -> Result<Writer<'_, W::Key, W::Value>> {
        target.open(self)
    }

    /// A longer record could not be read within a task's memory.
    #[inline]
    pub(crate) fn check_length(&self, key: &[u8], value: &[u8]) -> Result<()> {
        match key.len() + value.len() {
            bytes if bytes <= self.record_bytes_max() => self.keep_alive(),
            bytes => {
                Err(bad_record(format!("a record of {bytes} bytes is too long for the task's memory; raise --memory")))
            }
        }
    }
}

impl<T: ?Sized, F: WriteFormat<T>> Writable for OutputFile<T, F> {
    type Key = T;
    type Value = ();

    fn port(&self) -> Port {
        Port::Output
    }

    fn open<'t>(&self, task: &'t Task) -> Result<Writer<'t, T>> {
        let (mut output, format, mut bytes) = (task.output()?, self.format.clone(), Vec::new());
        Ok(Writer::new(move |record, ()| {
            task.keep_alive()?;
            bytes.clear();
            format.append(record, &mut bytes)?;
            output.records += 1;
            output.write(&bytes)
        }))
    }
}

impl<K: Record + ?Sized, V: Record + ?Sized> Writable for Channel<K, V> {
    type Key = K;
    type Value = V;

    fn port(&self) -> Port {
        Port::Channel { id: self.id, is_sorted: false }
    }

    fn open<'t>(&self, task: &'t Task) -> Result<Writer<'t, K, V>> {
        let (mut scatter, route, mut scratch) = (task.scatter(self)?, self.route.clone(), (Vec::new(), Vec::new()));
        let partitions = task.host.channels[self.id as usize];
        Ok(Writer::new(move |key: &K, value: &V| {
            let (key_bytes, value_bytes) = (key.encode_key(&mut scratch.0)?, value.encode(&mut scratch.1)?);
            task.check_length(key_bytes, value_bytes)?;
            match &route {
                Some(route) => scatter.write_pair_to(route(key, partitions), key_bytes, value_bytes),
                None => scatter.write_pair(key_bytes, value_bytes),
            }
        }))
    }
}
