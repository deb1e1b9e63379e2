//! Lists directories, trees, globs and the trash, a page at a time.

use crate::globs::LIKE_A_SHELL;
use crate::{Client, Glob};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use glob::Pattern;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire::{self, Entry, Trashed};

/// A directory that a walk is part of the way through.
struct Level {
    page: std::vec::IntoIter<Entry>,
    /// What asks for the next page, if there is one.
    next: Option<wire::List>,
}

impl Level {
    fn of(path: &str, with_blocks: bool) -> Self {
        Self { page: <_>::default(), next: Some(wire::List { path: path.into(), after: String::new(), with_blocks }) }
    }
}

impl Client {
    /// A directory's entries in byte order, or a file's own.
    pub fn list(&self, path: &str, with_blocks: bool) -> impl Stream<Item = Result<Entry>> + Send + Unpin + use<> {
        self.walk(path, with_blocks, |_| false)
    }

    /// The entries of `path`, each followed by its own if it is a directory that `enter` accepts.
    ///
    /// It holds one page for each level. It sees every entry that is there throughout, once.
    pub fn walk<F>(
        &self,
        path: &str,
        with_blocks: bool,
        enter: F,
    ) -> impl Stream<Item = Result<Entry>> + Send + Unpin + use<F>
    where
        F: Fn(&Entry) -> bool + Send + 'static,
    {
        let start = (self.clone(), vec![Level::of(path, with_blocks)], enter);
        let step = move |(client, mut levels, enter): (Self, Vec<Level>, F)| async move {
            loop {
                let is_below = levels.len() > 1;
                let Some(level) = levels.last_mut() else { return Ok(None) };
                if let Some(entry) = level.page.next() {
                    levels.extend((entry.is_directory && enter(&entry)).then(|| Level::of(&entry.path, with_blocks)));
                    return Ok(Some((entry, (client, levels, enter))));
                }
                let Some(list) = level.next.take() else {
                    levels.pop();
                    continue;
                };
                let page = match client.control.call(list.clone()).await {
                    Err(removed) if removed.kind == ErrorKind::NotFound && is_below => continue,
                    page => page?,
                };
                let last = page.entries.last().filter(|_| page.more);
                level.next = last.map(|last| wire::List { after: last.name().into(), ..list });
                level.page = page.entries.into_iter();
            }
        };
        stream::try_unfold(start, step).boxed()
    }

    /// What has that very path, or else what matches it as a glob. It is an error if nothing does.
    pub async fn glob(&self, pattern: &str, with_blocks: bool) -> Result<Vec<Entry>> {
        let found = self.control.call(wire::Stat { path: pattern.into(), with_blocks }).await;
        // A glob's braces may be longer than any name.
        let may_be_glob =
            |error: &shardmill_base::Error| matches!(error.kind, ErrorKind::NotFound | ErrorKind::Invalid);
        let Some(glob) =
            Glob::parse(pattern).filter(|_| pattern.starts_with('/') && found.as_ref().is_err_and(may_be_glob))
        else {
            return Ok(vec![found?]);
        };
        let (mut matches, mut seen) = (Vec::new(), std::collections::HashSet::new());
        for pattern in glob.0 {
            matches.extend(
                self.expand(pattern.as_str(), with_blocks).await?.into_iter().filter(|it| seen.insert(it.path.clone())),
            );
        }
        if matches.is_empty() { found.map(|entry| vec![entry]) } else { Ok(matches) }
    }

    /// One name at a time, so that only directories on the way are listed.
    async fn expand(&self, pattern: &str, with_blocks: bool) -> Result<Vec<Entry>> {
        let stat = async |path: String| self.control.call(wire::Stat { path, with_blocks }).await;
        // A key may not reach the directories above the first wildcard.
        let plain = pattern.find(['*', '?', '[']).map_or(pattern.len(), |at| pattern[..at].rfind('/').unwrap_or(0));
        let mut matches = match stat(format!("/{}", &pattern[..plain])).await {
            Err(error) if error.kind == ErrorKind::NotFound => Vec::new(),
            found => vec![found?],
        };
        for part in pattern[plain..].split('/').filter(|part| !part.is_empty()) {
            if part == "**" {
                for parent in matches.clone().iter().filter(|entry| entry.is_directory) {
                    let is_shown = |entry: &Entry| entry.is_directory && !entry.name().starts_with('.');
                    let below = self
                        .walk(&parent.path, false, is_shown)
                        .try_filter(|entry| std::future::ready(is_shown(entry)));
                    matches.append(&mut below.try_collect().await?);
                }
                matches.sort_by(|a, b| a.path.cmp(&b.path));
                matches.dedup_by(|a, b| a.path == b.path);
                continue;
            }
            for parent in std::mem::take(&mut matches).into_iter().filter(|entry| entry.is_directory) {
                let Some(wanted) = Pattern::new(part).ok().filter(|_| part.contains(['*', '?', '['])) else {
                    match stat(format!("{}/{part}", parent.path)).await {
                        Err(error) if error.kind == ErrorKind::NotFound => {}
                        found => matches.push(found?),
                    }
                    continue;
                };
                let is_match = |entry: &Entry| std::future::ready(wanted.matches_with(entry.name(), LIKE_A_SHELL));
                matches.append(&mut self.list(&parent.path, with_blocks).try_filter(is_match).try_collect().await?);
            }
        }
        matches.retain(|entry| entry.is_directory || !pattern.ends_with('/'));
        Ok(matches)
    }

    /// What is in the trash, oldest first.
    pub fn trash(&self) -> impl Stream<Item = Result<Trashed>> + Send + Unpin + use<> {
        let pages = stream::try_unfold((self.control.clone(), Some(0)), async |(control, after)| {
            let Some(after) = after else { return Ok::<_, shardmill_base::Error>(None) };
            let page = control.call(wire::ListTrash { after }).await?;
            let next = page.items.last().filter(|_| page.more).map(|last| last.id);
            Ok(Some((stream::iter(page.items).map(Ok), (control, next))))
        });
        pages.try_flatten().boxed()
    }
}
