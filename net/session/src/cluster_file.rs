//! The cluster file: where the control plane is, and a credential for it.

use crate::{parse_secretly, save_secretly};
use serde::{Deserialize, Serialize};
use shardmill_base::{Context, ErrorKind, Result};
use shardmill_rpc::{Credential, Generations, Identity, Pass, Secret};
use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterFile {
    /// Random. A data directory keeps it, and serves no other cluster.
    pub id: String,
    /// The addresses of the control members.
    pub control: Vec<String>,
    principal: String,
    secret: Secret,
    /// The certificates that it trusts, as PEM.
    authorities: String,
    /// Only in the file of the nodes and the administrator.
    secrets: Option<Generations>,
    /// Where a rotation would write its successor.
    #[serde(skip)]
    path: Option<PathBuf>,
}

impl Identity for ClusterFile {
    fn pass(&self) -> Pass {
        let rotated = self.path.as_deref().filter(|_| self.secrets.is_some()).and_then(|path| Self::load(path).ok());
        let file = rotated.as_ref().filter(|it| it.id == self.id && it.secrets.is_some()).unwrap_or(self);
        Pass { credential: file.credential(), authorities: file.authorities.clone() }
    }
}

impl ClusterFile {
    /// The file of a new cluster, for its nodes and its administrator.
    pub fn generate(control: Vec<String>, secrets: Generations) -> Self {
        Self::of(format!("{:016x}", Secret::random_number()), control, secrets)
    }

    fn of(id: String, control: Vec<String>, secrets: Generations) -> Self {
        let Credential { principal, secret } = secrets.credential(Credential::CLUSTER);
        Self { id, control, principal, secret, authorities: secrets.authorities(), secrets: Some(secrets), path: None }
    }

    /// The administrator's file of the same cluster, at another step of its rotations.
    pub fn with_secrets(&self, secrets: Generations) -> Self {
        Self::of(self.id.clone(), self.control.clone(), secrets)
    }

    /// Only the file from `init` has them.
    pub fn secrets(&self) -> Result<&Generations> {
        let refusal = || ErrorKind::Invalid.because("this needs the cluster file from `shardmill init`, not a key's");
        self.secrets.as_ref().ok_or_else(refusal)
    }

    pub fn authorities(&self) -> &str {
        &self.authorities
    }

    /// The file of the same cluster for a key that has just been created.
    pub fn for_key(&self, key: &shardmill_rpc::wire::Key) -> Result<Self> {
        let secret = key.secret.as_deref().and_then(|secret| secret.try_into().ok());
        let secret =
            secret.ok_or_else(|| ErrorKind::Other.because("a key's secret is told only when it is created"))?;
        Ok(self.with_credential(Credential { principal: key.access_key.clone(), secret: Secret(secret) }))
    }

    /// The file of the same cluster for whoever presents `credential`. Only the cluster can tell whether it is good.
    pub fn with_credential(&self, Credential { principal, secret }: Credential) -> Self {
        let (id, control, authorities) = (self.id.clone(), self.control.clone(), self.authorities.clone());
        Self { id, control, principal, secret, authorities, secrets: None, path: None }
    }

    pub fn credential(&self) -> Credential {
        Credential { principal: self.principal.clone(), secret: self.secret.clone() }
    }

    pub fn load(path: &Path) -> Result<Self> {
        let object = || format!("cluster file {}", path.display());
        let file = Self::parse(&fs::read_to_string(path).context(object)?).context(object)?;
        Ok(Self { path: std::path::absolute(path).ok(), ..file })
    }

    pub fn parse(text: &str) -> Result<Self> {
        let file: Self = parse_secretly(text)?;
        if file.control.is_empty() {
            return Err(ErrorKind::Invalid.because("`control` lists no address"));
        }
        Ok(file)
    }

    pub fn to_text(&self) -> String {
        toml::to_string(self).expect("strings always serialize")
    }

    /// Writes the file atomically, with mode 0600.
    pub fn save(&self, path: &Path, replace: bool) -> Result<()> {
        save_secretly(path, &self.to_text(), replace)
            .context(|| format!("cannot write the cluster file {}", path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let file = ClusterFile::generate(vec!["127.0.0.1:1".into()], Generations::new(String::new()));
        let text = file.to_text();
        let saved = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
        assert_eq!(ClusterFile::parse(&saved).unwrap().credential().secret.0, file.secret.0);
    }

    #[test]
    fn a_damaged_file_is_refused_without_showing_the_secret() {
        let file = ClusterFile::generate(vec!["127.0.0.1:1".into()], Generations::new(String::new()));
        let error = ClusterFile::parse(&file.to_text().replace("\"\nauthorities", "\nauthorities")).err().unwrap();
        assert!(!error.message.contains(&hex::encode(file.secret.0)), "{error}");
    }
}
