//! `shardmill coord`.

use crate::table::printable;
use serde_json::json;
use shardmill_base::limits::{RESERVED_VALUES, VALUE_BYTES_MAX};
use shardmill_base::{ErrorKind, Result, TreePath};
use shardmill_sdk::terminal::Terminal;
use shardmill_session::{Change, Control, Value};
use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Read, Write};
use std::{ffi::OsString, os::unix::ffi::OsStringExt};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create or replace a value, and its missing parents
    Set {
        path: String,
        /// Up to 1 MiB; - reads it from standard input
        #[arg(allow_negative_numbers = true)]
        value: OsString,
        /// Only if it is at this version, which `get --json` shows; 0 for only if it does not exist
        #[arg(long, value_name = "N")]
        if_version: Option<u64>,
        /// Add a rising number to the path, and print the result
        #[arg(long, conflicts_with = "if_version")]
        sequential: bool,
    },
    /// Print a value's bytes
    Get { path: String },
    /// List a value's children
    Ls {
        #[arg(default_value = "/")]
        path: String,
    },
    /// Remove a value
    Rm {
        path: String,
        /// With everything below it
        #[arg(short, long)]
        recursive: bool,
        /// Only if it is at this version
        #[arg(long, value_name = "N", conflicts_with = "recursive")]
        if_version: Option<u64>,
    },
    /// Print a value's path, version and text, now and at each change. Version 0 means that it does not exist
    Watch {
        path: String,
        /// Its children too
        #[arg(long)]
        children: bool,
    },
}

fn as_json(value: &Value) -> serde_json::Value {
    let text = str::from_utf8(&value.data).ok();
    json!({
        "path": value.path,
        "exists": value.version > 0,
        "version": value.version,
        "value": text.filter(|_| value.version > 0),
        "value_hex": text.is_none().then(|| hex::encode(&value.data)),
        "ephemeral": value.owner != 0,
    })
}

fn read_value(argument: OsString) -> Result<Vec<u8>> {
    if argument != "-" {
        return Ok(argument.into_vec());
    }
    let mut data = Vec::new();
    if io::stdin().take(VALUE_BYTES_MAX as u64 + 1).read_to_end(&mut data)? > VALUE_BYTES_MAX {
        return Err(ErrorKind::Invalid.because("standard input: a value may have at most 1 MiB; use a file"));
    }
    Ok(data)
}

fn print(value: &Value, terminal: &Terminal) -> Result<()> {
    if terminal.json || io::stdout().is_terminal() {
        return terminal.report(&as_json(value), String::from_utf8_lossy(&value.data).lines().map(printable));
    }
    Ok(io::stdout().write_all(&value.data).and_then(|()| io::stdout().flush())?)
}

async fn watch(control: &Control, path: String, children: bool, terminal: &Terminal) -> Result<()> {
    let path = TreePath::parse(&path)?.to_string();
    let mut watch = if children { control.watch_children(&path) } else { control.watch(&path) };
    let (mut shown, absent) = (BTreeMap::new(), |path: &str| Value { path: path.into(), ..Value::default() });
    loop {
        let view = watch.changed().await?;
        let values = [view.value.map_or_else(|| absent(&path), |value| *value)].into_iter().chain(view.children);
        let present: BTreeMap<_, _> = values.map(|value| (value.path.clone(), value)).collect();
        let gone: Vec<_> =
            shown.keys().filter(|path| !present.contains_key(*path)).map(|it: &String| absent(it)).collect();
        for value in gone.iter().chain(present.values().filter(|&value| shown.get(&value.path) != Some(value))) {
            let (path, text) = (printable(&value.path), printable(&String::from_utf8_lossy(&value.data)));
            terminal.report_event(&as_json(value), &format!("{path}\t{}\t{text}", value.version))?;
        }
        shown = present;
    }
}

pub async fn run(command: Command, terminal: &Terminal) -> Result<()> {
    let control = &terminal.client()?.control().clone();
    if let Command::Set { path, .. } | Command::Rm { path, .. } = &command
        && TreePath::parse(path)?.is_within(&TreePath::parse(RESERVED_VALUES)?)
    {
        return Err(ErrorKind::Denied.because(format!("{RESERVED_VALUES} is the cluster's own")));
    }
    match command {
        Command::Set { path, value, if_version, sequential } => {
            let change =
                Change { if_version, ..Change::set(path, shardmill_client::unblock(|| read_value(value)).await?) };
            let Value { path, version, .. } =
                control.change(if sequential { change.sequential() } else { change }).await?;
            terminal.report(&json!({ "path": path, "version": version }), sequential.then(|| printable(&path)))
        }
        Command::Get { path } => {
            let missing = || ErrorKind::NotFound.because(format!("{path}: no such value; see `shardmill coord ls`"));
            print(&control.get(&path).await?.ok_or_else(missing)?, terminal)
        }
        Command::Ls { path } => {
            let children = control.list(&path).await?;
            terminal.report(&children.iter().map(as_json).collect(), children.iter().map(|it| printable(&it.path)))
        }
        Command::Rm { path, recursive: true, .. } => control.delete_tree(&path).await,
        Command::Rm { path, if_version, .. } => {
            control.change(Change { if_version, ..Change::delete(path) }).await.map(drop)
        }
        Command::Watch { path, children } => watch(control, path, children, terminal).await,
    }
}
