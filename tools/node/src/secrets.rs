//! A node's copy of the cluster's secrets. It stores what a rotation sends, since its cluster file may be read-only.

use shardmill_base::{Context, ErrorKind, Result};
use shardmill_rpc::{Generations, Keyring};
use shardmill_session::{ClusterFile, parse_secretly, save_secretly};
use std::path::{Path, PathBuf};
use std::{fs, sync::Mutex};

const FILE: &str = "secrets.toml";

pub struct Secrets {
    pub keyring: Keyring,
    /// Each has a copy, so that any disk may fail.
    directories: Mutex<Vec<PathBuf>>,
}

/// The cluster file's secrets, or later ones that a rotation has left in one of `directories`.
pub fn latest_secrets(cluster: &ClusterFile, directories: &[PathBuf]) -> Result<Generations> {
    let mut latest = cluster.secrets()?.clone();
    on_any(&holders(directories), |file| {
        latest = latest.clone().later_of(parse_secretly(&fs::read_to_string(file)?)?)?;
        Ok(())
    })?;
    Ok(latest)
}

fn holders(directories: &[PathBuf]) -> Vec<PathBuf> {
    directories.iter().filter(|it| it.join(FILE).exists()).cloned().collect()
}

/// Does `work` to each directory's copy, and fails only if it fails for all.
fn on_any(directories: &[PathBuf], mut work: impl FnMut(&Path) -> Result<()>) -> Result<()> {
    let files = directories.iter().map(|it| it.join(FILE));
    let outcomes = Vec::from_iter(files.map(|file| work(&file).context(|| file.display())));
    outcomes.iter().cloned().reduce(Result::or).unwrap_or(Ok(()))?;
    outcomes
        .into_iter()
        .filter_map(Result::err)
        .for_each(|error| tracing::warn!(%error, "a copy of the secrets is unusable"));
    Ok(())
}

fn save(generations: &Generations, directories: &[PathBuf]) -> Result<()> {
    let text = toml::to_string(generations).map_err(|cause| ErrorKind::Other.because(cause))?;
    on_any(directories, |file| Ok(save_secretly(file, &text, true)?))
}

impl Secrets {
    pub fn open(cluster: &ClusterFile, directories: Vec<PathBuf>) -> Result<Self> {
        let latest = latest_secrets(cluster, &directories)?;
        // A new disk gets its copy. A node whose disks are full still starts.
        if !holders(&directories).is_empty() {
            save(&latest, &directories).unwrap_or_else(|error| tracing::warn!(%error, "cannot save the secrets"));
        }
        Ok(Self { keyring: Keyring::new(latest), directories: Mutex::new(directories) })
    }

    /// It blocks until they are synced.
    pub fn take(&self, generations: &str) -> Result<()> {
        let directories = self.directories.lock().unwrap();
        let known = self.keyring.generations().clone();
        let latest = known.later_of(parse_secretly(generations)?)?;
        save(&latest, &directories).map(|()| self.keyring.replace(latest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_outlasts_a_damaged_copy_and_the_replacement_of_every_disk() {
        let cluster = ClusterFile::generate(vec!["127.0.0.1:1".into()], Generations::new(String::new()));
        let disks = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let open = |used: &[usize]| Secrets::open(&cluster, used.iter().map(|&it| disks[it].path().into()).collect());
        let mut rotated = cluster.secrets().unwrap().clone();
        (0..3).for_each(|_| rotated.step(std::time::Duration::ZERO));
        open(&[0, 1]).unwrap().take(&toml::to_string(&rotated).unwrap()).unwrap();

        fs::write(disks[0].path().join(FILE), "damaged").unwrap();
        assert!(open(&[0, 2]).is_err());
        for used in [&[0, 1][..], &[0, 2], &[2]] {
            assert_eq!(open(used).unwrap().keyring.generations().number(), rotated.number());
        }
    }
}
