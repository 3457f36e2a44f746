//! Storage in files. `storage/OWNER/DOMAIN/KEY.jsonl` has the key as a line of JSON, and then its value.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::JsonlStore;
use super::files::{create_folder, entries, sync, write_new};
use super::format::failed_at;
use crate::Owner;
use crate::store::{Domain, FileLock, Storage, StoreError};

/// Readable as far as any file system allows, and then a hash that tells names apart.
fn file_name(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
    let hash = Sha256::digest(name).into_iter().take(16).map(|byte| format!("{byte:02x}"));
    format!("{}-{}", String::from_iter(name.chars().take(40).map(plain)), String::from_iter(hash))
}

fn read(path: &Path) -> Result<Option<(String, String)>, StoreError> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.map_err(failed_at(path))?,
    };
    let (key, value) = text.trim_start_matches('\u{feff}').split_once('\n').unwrap_or_default();
    let key = serde_json::from_str(key).map_err(|_| StoreError::Damaged {
        place: path.display().to_string(),
        why: "its first line is not a key".into(),
    })?;
    Ok(Some((key, value.to_owned())))
}

impl JsonlStore {
    fn values_of(&self, owner: Option<&Owner>) -> PathBuf {
        let name = owner.map_or("shared".into(), |owner| file_name(owner.as_str()));
        self.folder.join("storage").join(name)
    }

    fn domain(&self, domain: &Domain) -> PathBuf {
        self.values_of(domain.owner.as_ref()).join(file_name(&domain.name))
    }

    fn value(&self, domain: &Domain, key: &str) -> PathBuf {
        self.domain(domain).join(file_name(key) + ".jsonl")
    }

    /// A rename replaces a value's file, so the lock is another: one of 16, by the key's hash.
    fn lock_key(&self, key: &str) -> io::Result<FileLock> {
        let folder = self.folder.join("storage");
        create_folder(&folder)?;
        FileLock::wait(&folder.join(format!(".lock-{:x}", Sha256::digest(key)[0] % 16)))
    }

    fn write_value(&self, domain: &Domain, key: &str, value: Option<String>) -> io::Result<()> {
        let (folder, path) = (self.domain(domain), self.value(domain, key));
        match value {
            Some(value) => {
                create_folder(&folder)?;
                let text = format!("{}\n{value}", serde_json::Value::from(key));
                write_new(&path, text.as_bytes(), None)?;
            }
            None => fs::remove_file(&path)?,
        }
        sync(&folder)
    }

    pub(super) fn erase_values(&self, owner: &Owner) -> Result<(), StoreError> {
        let folder = self.values_of(Some(owner));
        match fs::remove_dir_all(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| sync(&self.folder.join("storage"))),
        }
        .map_err(failed_at(&folder))
    }
}

#[async_trait::async_trait]
impl Storage for JsonlStore {
    async fn get(&self, domain: Domain, key: String) -> Result<Option<String>, StoreError> {
        self.blocking(move |store| Ok(read(&store.value(&domain, &key))?.map(|it| it.1))).await
    }

    async fn swap(
        &self,
        domain: Domain,
        key: String,
        old: Option<String>,
        new: Option<String>,
    ) -> Result<bool, StoreError> {
        let swap = move |store: &Self| {
            let path = store.value(&domain, &key);
            let _lock = store.lock_key(&key).map_err(failed_at(&path))?;
            let found = read(&path)?.map(|(_, value)| value) == old;
            if found && new != old {
                store.write_value(&domain, &key, new).map_err(failed_at(&path))?;
            }
            Ok(found)
        };
        self.blocking(swap).await
    }

    async fn keys(&self, domain: Domain) -> Result<Vec<String>, StoreError> {
        let list = move |store: &Self| {
            let mut paths = entries(&store.domain(&domain))?;
            paths.retain(|path| path.extension().is_some_and(|it| it == "jsonl"));
            paths.iter().filter_map(|path| read(path).transpose()).map(|it| Ok(it?.0)).collect()
        };
        self.blocking(list).await
    }
}
