//! `shardmill fs`.

use crate::table::{align, printable};
use bytesize::ByteSize;
use serde_json::json;
use shardmill_base::limits::{MIB, REPLICAS_DEFAULT};
use shardmill_base::{Context, ErrorKind, Result};
use shardmill_client::local::{LocalOutput, LocalTarget};
use shardmill_client::{Client, WriteOptions, unblock};
use shardmill_rpc::wire;
use shardmill_sdk::terminal::{Terminal, parse_size, rate};
use shardmill_sdk::{AbandonOnDrop, Bar, Location};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, UNIX_EPOCH};
use std::{fs::File, io::Read, ops::Range};
use tokio::runtime::Handle;

const WRITE_BEHIND_BYTES: usize = 32 * MIB;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a local file into the cluster. It appears once it is synced on its replicas
    Put {
        /// A file, or - for standard input
        local: PathBuf,
        /// A file, or a directory to put it into. Parents are created
        #[arg(value_parser = cluster_path)]
        path: String,
        #[arg(long, value_name = "N", default_value_t = REPLICAS_DEFAULT)]
        replicas: u8,
        #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
        block_size: u64,
        /// Replace the file if it exists
        #[arg(long)]
        force: bool,
    },
    /// Copy a file out of the cluster
    Get {
        #[arg(value_parser = cluster_path)]
        path: String,
        /// A file, a directory to put it into, or - for standard output
        local: PathBuf,
        /// Replace the file if it exists
        #[arg(long)]
        force: bool,
    },
    /// Write a file to standard output
    Cat {
        #[arg(value_parser = cluster_path)]
        path: String,
        /// Skip this many bytes
        #[arg(long, value_name = "N", default_value = "0", value_parser = parse_size)]
        offset: u64,
        /// Write at most this many bytes
        #[arg(long, value_name = "N", value_parser = parse_size)]
        length: Option<u64>,
    },
    /// List a directory
    Ls {
        #[arg(default_value = "/", value_parser = cluster_path)]
        path: String,
        /// List everything below it
        #[arg(short, long)]
        recursive: bool,
        /// Show replicas, sizes and times
        #[arg(short, long)]
        long: bool,
    },
    /// Describe a file or directory
    Stat {
        #[arg(value_parser = cluster_path)]
        path: String,
    },
    /// Remove files or directories, for good
    Rm {
        #[arg(required = true, value_name = "PATH", value_parser = cluster_path)]
        paths: Vec<String>,
        /// Remove a directory with everything in it
        #[arg(short, long)]
        recursive: bool,
    },
    /// Create directories, with their parents
    Mkdir {
        #[arg(required = true, value_name = "PATH", value_parser = cluster_path)]
        paths: Vec<String>,
    },
}

fn cluster_path(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.strip_prefix("mill:").unwrap_or(text).into())
}

pub async fn run(command: Command, terminal: &Terminal) -> Result<()> {
    let (client, started) = (terminal.client()?, Instant::now());
    let summarize = |verb: &str, path: &str, bytes: u64, output_is_taken| {
        let json = json!({ "path": path, "bytes": bytes, "seconds": started.elapsed().as_secs_f64() });
        terminal.summarize(
            &json,
            &format!("{verb} {}: {} {}", printable(path), ByteSize(bytes), rate(bytes, started)),
            output_is_taken,
        )
    };
    match command {
        Command::Put { local, path, replicas, block_size, force } => {
            let options = WriteOptions { replicas, block_bytes: block_size, replace: force, ..<_>::default() };
            let (path, bytes) = put(&client, &local, path, options).await?;
            summarize("put", &path, bytes, false)
        }
        Command::Get { path, local, force } => {
            let target = match Location::from(&local) {
                Location::Standard => LocalTarget::StandardOutput,
                into if into.ends_with_slash() || local.is_dir() => {
                    LocalTarget::File(local.join(Path::new(&path).file_name().unwrap_or_default()))
                }
                _ => LocalTarget::File(local),
            };
            let bytes = get(&client, &path, 0..u64::MAX, &target, force).await?;
            summarize("got", &path, bytes, target == LocalTarget::StandardOutput)
        }
        Command::Cat { path, offset, length } => {
            let range = offset..offset.saturating_add(length.unwrap_or(u64::MAX));
            get(&client, &path, range, &LocalTarget::StandardOutput, false).await.map(drop)
        }
        Command::Ls { path, recursive, long } => {
            let entries =
                if recursive { client.walk(&path, false, |_| true).await? } else { client.list(&path, false).await? };
            let lines = if long {
                align(entries.iter().map(as_row))
            } else {
                align(entries.iter().map(|entry| [shown_path(entry)]))
            };
            terminal.report(&entries.iter().map(as_json).collect(), lines)
        }
        Command::Stat { path } => stat(&client.stat(&path).await?, &client.control().live_nodes().await?, terminal),
        Command::Rm { paths, recursive } => each(paths, async |path| client.remove(path, recursive).await).await,
        Command::Mkdir { paths } => each(paths, async |path| client.make_directory(path).await).await,
    }
}

/// Stops at the first failure.
async fn each(paths: Vec<String>, change: impl AsyncFn(&str) -> Result<()>) -> Result<()> {
    for path in paths {
        change(&path).await?;
    }
    Ok(())
}

/// Returns the file's path and length.
async fn put(client: &Client, local: &Path, mut path: String, options: WriteOptions) -> Result<(String, u64)> {
    let is_standard = Location::from(local) == Location::Standard;
    let cannot_read = || format!("cannot read {}", local.display());
    let (source, length): (Box<dyn Read + Send>, _) = if is_standard {
        (Box::new(std::io::stdin()), None)
    } else {
        let (about, file) = File::open(local).and_then(|file| Ok((file.metadata()?, file))).context(cannot_read)?;
        if about.is_dir() {
            return Err(ErrorKind::Other.because("it is a directory")).context(cannot_read);
        }
        (Box::new(file), about.is_file().then_some(about.len()))
    };
    if path.ends_with('/') || client.stat(&path).await.is_ok_and(|entry| entry.is_directory) {
        let name = local.file_name().and_then(|name| name.to_str()).filter(|_| !is_standard);
        let unnamed = || {
            ErrorKind::Invalid
                .because(format!("{path} is a directory, and the input has no UTF-8 name; give a file's path"))
        };
        path = format!("{}/{}", path.trim_end_matches('/'), name.ok_or_else(unnamed)?);
    }
    let (mut file, bar) = (client.create(&path, options).await?, Bar::new(false));
    bar.enter("put", length);
    let source = bar.0.wrap_read(source);
    let write = async {
        let (bytes, file) = unblock(move || Ok((file.blocks().copy_from(source)?, file))).await?;
        file.close().await.map(|()| bytes)
    };
    let bytes = write.await.context(|| format!("cannot copy {} to {path}", local.display()))?;
    Ok((path, bytes))
}

async fn get(client: &Client, path: &str, range: Range<u64>, target: &LocalTarget, replace: bool) -> Result<u64> {
    let file = client.open(path).await?;
    let unpublished = AbandonOnDrop(LocalOutput::create(target, replace, WRITE_BEHIND_BYTES, Handle::current())?);
    let bar = Bar::new(*target == LocalTarget::StandardOutput);
    bar.enter("get", Some(file.length().min(range.end).saturating_sub(range.start)));
    let (output, progress) = (unpublished.0.clone(), bar.0.clone());
    unblock(move || output.download(0, &file, range, |bytes| progress.inc(bytes)).and_then(|()| output.publish())).await
}

fn shown_path(entry: &wire::Entry) -> String {
    if entry.is_directory && entry.path != "/" { format!("{}/", entry.path) } else { entry.path.clone() }
}

fn modified(entry: &wire::Entry) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(entry.modified_unix_ms)).to_string()
}

fn kind(entry: &wire::Entry) -> &'static str {
    if entry.is_directory { "directory" } else { "file" }
}

fn as_row(entry: &wire::Entry) -> [String; 4] {
    let of_file = |cell: String| if entry.is_directory { "-".into() } else { cell };
    [
        of_file(format!("{}x", entry.replicas)),
        of_file(ByteSize(entry.length).to_string()),
        modified(entry),
        shown_path(entry),
    ]
}

fn as_json(entry: &wire::Entry) -> serde_json::Value {
    json!({ "path": entry.path, "type": kind(entry), "bytes": entry.length, "replicas": entry.replicas, "modified": modified(entry) })
}

fn stat(entry: &wire::Entry, live: &[wire::Node], terminal: &Terminal) -> Result<()> {
    let mut rows = vec![("path", entry.path.clone()), ("type", kind(entry).into()), ("modified", modified(entry))];
    let copies =
        |block: &wire::Block| block.places.iter().filter(|place| live.iter().any(|node| node.id == place.node)).count();
    let (mut json, fewest) = (as_json(entry), entry.blocks.iter().map(copies).min());
    (json["blocks"], json["fewest_copies"]) = (entry.blocks.len().into(), fewest.into());
    if !entry.is_directory {
        rows.push(("size", format!("{} ({} bytes)", ByteSize(entry.length), entry.length)));
        rows.extend([("blocks", entry.blocks.len().to_string()), ("replicas", entry.replicas.to_string())]);
        rows.extend(fewest.map(|copies| ("fewest copies", copies.to_string())));
    }
    terminal.report(&json, align(rows.into_iter().map(|(name, value)| [name.into(), value])))
}
