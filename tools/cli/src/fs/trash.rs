//! `shardmill fs trash`.

use super::{cluster_path, join, show};
use crate::table::{print_each, time};
use bytesize::ByteSize;
use futures::TryStreamExt;
use shardmill_base::{ErrorKind, Result};
use shardmill_client::{Client, Glob, Trashed};
use shardmill_sdk::terminal::Terminal;
use std::collections::{BTreeMap, BTreeSet};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List what was removed in the last day, oldest first
    List,
    /// Put items back. None replaces anything
    Restore {
        /// An id from `list`, or the path or glob that was removed. A path stands for its latest removal
        #[arg(required = true, value_name = "ITEM", value_parser = cluster_path)]
        items: Vec<String>,
        /// Put the one item here, and not where it was
        #[arg(long, value_name = "PATH", value_parser = cluster_path)]
        to: Option<String>,
    },
    /// Drop everything in the trash for good, and free its space
    Empty,
}

fn as_json(item: &Trashed) -> serde_json::Value {
    let mut json = show::as_json(&item.entry);
    (json["id"], json["removed"]) = (item.id.into(), time(item.removed_unix_ms).into());
    json["stored_bytes"] = item.entry.stored_bytes.into();
    json
}

/// The ids that `item` stands for, parents before what was in them.
fn find(trash: &[Trashed], item: &str) -> Result<Vec<u64>> {
    if let Ok(id) = item.parse() {
        return Ok(vec![id]);
    }
    let latest = |is_match: &dyn Fn(&str) -> bool| -> BTreeMap<_, _> {
        trash.iter().filter(|it| is_match(&it.entry.path)).map(|it| (&it.entry.path, it.id)).collect()
    };
    let mut found = latest(&|path| path == item.trim_end_matches('/'));
    if let Some(pattern) = Glob::parse(item).filter(|_| found.is_empty()) {
        found = latest(&|path| pattern.matches(path));
    }
    if found.is_empty() {
        let holder = trash.iter().rfind(|it| item.starts_with(&format!("{}/", it.entry.path)));
        let advice = holder.map_or("see `shardmill fs trash list`".into(), |it| {
            format!("restore {}, which may hold it", it.entry.path)
        });
        return Err(ErrorKind::NotFound.because(format!("{item}: it is not in the trash; {advice}")));
    }
    Ok(found.into_values().collect())
}

pub async fn run(client: &Client, command: Command, terminal: &Terminal) -> Result<()> {
    match command {
        Command::List => {
            let line = |it: &Trashed| {
                let size = ByteSize(it.entry.length).to_string();
                format!("{:>6}  {}  {size:>10}  {}", it.id, time(it.removed_unix_ms), show::shown_path(&it.entry))
            };
            print_each(client.trash(), as_json, line, terminal).await
        }
        Command::Restore { items, to } => {
            let trash: Vec<_> = client.trash().try_collect().await?;
            let (mut ids, mut seen) =
                (items.iter().map(|item| find(&trash, item)).collect::<Result<Vec<_>>>()?.concat(), BTreeSet::new());
            ids.retain(|&id| seen.insert(id));
            if to.is_some() && ids.len() > 1 {
                return Err(ErrorKind::Invalid.because("--to takes one item"));
            }
            let mut restored = Vec::new();
            for id in ids {
                let name =
                    trash.binary_search_by_key(&id, |item| item.id).map_or("", |index| trash[index].entry.name());
                let to = to.as_ref().map(|to| if to.ends_with('/') { join(to, name) } else { to.clone() });
                restored.push(client.restore(id, to.as_deref()).await?);
            }
            terminal.report(&restored.iter().map(show::as_json).collect(), restored.iter().map(show::shown_path))
        }
        Command::Empty => client.empty_trash().await,
    }
}
