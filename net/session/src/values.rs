//! Reading and changing the tree of values. Every call is linearizable, and a retried change takes effect once.
//!
//! After an error of the kind `Unreachable`, a change may or may not have been made.

use crate::{Change, Control, Value, View};
use serde::{Serialize, de::DeserializeOwned};
use shardmill_base::limits::CHANGES_MAX;
use shardmill_base::{ErrorKind, Result};
use shardmill_rpc::wire;

impl Control {
    pub(crate) async fn view(&self, path: &str, with_children: bool) -> Result<View> {
        self.call(wire::ReadValue { path: path.into(), with_children }).await
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        Ok(self.view(path, false).await?.value.map(|value| *value))
    }

    /// The value read as JSON, and its version.
    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<(T, u64)>> {
        self.get(path).await?.map(|value| Ok((value.json()?, value.version))).transpose()
    }

    /// A value's children, in the byte order of their names.
    pub async fn list(&self, path: &str) -> Result<Vec<Value>> {
        let View { value, children, .. } = self.view(path, true).await?;
        value.map(|_| children).ok_or_else(|| ErrorKind::NotFound.because(format!("{path}: no such value")))
    }

    /// Makes all the changes in order, or none. Returns each one's value, without its data.
    pub async fn change_all(&self, changes: impl Into<Vec<Change>>) -> Result<Vec<Value>> {
        let changes = wire::ChangeValues { changes: changes.into() };
        changes.check_size()?;
        Ok(self.call(changes).await?.values)
    }

    /// Returns the value without its data: its version, and the path that a sequential one was given.
    pub async fn change(&self, change: Change) -> Result<Value> {
        Ok(self.change_all([change]).await?.pop().unwrap_or_default())
    }

    /// Creates or replaces a value, and returns its version.
    pub async fn set(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<u64> {
        Ok(self.change(Change::set(path, data)).await?.version)
    }

    pub async fn set_json(&self, path: &str, data: &impl Serialize) -> Result<u64> {
        Ok(self.change(Change::set_json(path, data)?).await?.version)
    }

    /// Like [`Self::set`], but a `Conflict` if the value exists.
    pub async fn create(&self, path: &str, data: impl Into<Vec<u8>>) -> Result<u64> {
        self.compare_and_set(path, 0, data).await
    }

    /// Like [`Self::create`], for a value that goes when this client's session ends.
    pub async fn create_ephemeral(&self, path: &str, data: impl Into<Vec<u8>> + Send) -> Result<u64> {
        let (session, _) = self.live_session().await?;
        let created = self.change(Change::set(path, data).ephemeral(session.token)).await;
        if let Err(error) = &created {
            self.explain(&session, error).await;
        }
        Ok(created?.version)
    }

    /// Like [`Self::set`], but a `Conflict` unless the value has `version`. Zero stands for no value.
    pub async fn compare_and_set(&self, path: &str, version: u64, data: impl Into<Vec<u8>>) -> Result<u64> {
        Ok(self.change(Change::set(path, data).if_version(version)).await?.version)
    }

    /// Replaces a JSON value with what `next` makes of it, again and again until no other change comes between.
    pub async fn update_json<T>(&self, path: &str, mut next: impl FnMut(Option<T>) -> T) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let mut refused = None;
        loop {
            let (present, version) = self.get_json(path).await?.unzip();
            // If the version has not moved, the conflict had another cause, and would never end.
            if let Some((_, error)) = refused.take().filter(|(tried, _)| *tried == version) {
                return Err(error);
            }
            let updated = next(present);
            match self.change(Change::set_json(path, &updated)?.if_version(version.unwrap_or(0))).await {
                Err(error) if error.kind == ErrorKind::Conflict => refused = Some((version, error)),
                changed => return changed.map(|_| updated),
            }
        }
    }

    /// The value must have no children.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.change(Change::delete(path)).await.map(drop)
    }

    /// Deletes a value and all below it, children first. It is not atomic, and stops at a lease that is held.
    pub async fn delete_tree(&self, path: &str) -> Result<()> {
        if shardmill_base::TreePath::parse(path)?.names().is_empty() {
            return self.delete(path).await;
        }
        let mut rest = vec![(path.to_owned(), false)];
        while let Some((next, is_emptied)) = rest.pop() {
            if is_emptied {
                // A parent that was made for ephemeral values has gone with them.
                match self.delete(&next).await {
                    Err(error) if error.kind == ErrorKind::NotFound => continue,
                    deleted => deleted?,
                }
                continue;
            }
            let children = match self.list(&next).await {
                Err(error) if error.kind == ErrorKind::NotFound && next != path => continue,
                children => children?,
            };
            if let Some(Value { path, .. }) = children.iter().find(|child| child.is_grant) {
                return Err(
                    ErrorKind::Conflict.because(format!("{path}: it stands for a lease; stop its holder first"))
                );
            }
            rest.push((next, true));
            for batch in children.chunks(CHANGES_MAX) {
                if self.change_all(Vec::from_iter(batch.iter().map(|it| Change::delete(&it.path)))).await.is_err() {
                    rest.extend(batch.iter().map(|child| (child.path.clone(), false)));
                }
            }
        }
        Ok(())
    }
}
