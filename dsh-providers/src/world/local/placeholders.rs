use std::fs::{self, DirBuilder, File};
use std::io::{
    self,
    ErrorKind::{AlreadyExists, PermissionDenied, ReadOnlyFilesystem},
};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use dsh_core::sandbox::Confinement;

use crate::world::failed_at;
use crate::world::jail::{self, PLACEHOLDER_MODE};

/// Keeps an empty folder at each reserved name that has nothing. Removing one would free that name in every
/// sandbox, so all who count on them share a lock on the project, in any process, and the last removes them.
pub(super) struct Placeholders {
    project: Option<File>,
    paths: Vec<PathBuf>,
}

impl Placeholders {
    pub(super) fn new(confinement: &Confinement) -> io::Result<Self> {
        let project = confinement.project.as_ref().and_then(|project| File::open(project).ok());
        let is_busy = |it: &File| matches!(it.try_lock_shared(), Err(fs::TryLockError::WouldBlock));
        for _ in (0..500).take_while(|_| project.as_ref().is_some_and(is_busy)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let placeholders = Self { project, paths: jail::reserved(confinement).collect() };
        for path in &placeholders.paths {
            match DirBuilder::new()
                .mode(PLACEHOLDER_MODE)
                .create(path)
                .map_err(|error| error.kind())
            {
                // Where we can make nothing, neither can the command.
                Ok(()) | Err(AlreadyExists | PermissionDenied | ReadOnlyFilesystem) => {}
                Err(kind) => return Err(failed_at(path, kind, kind)),
            }
        }
        Ok(placeholders)
    }
}

impl Drop for Placeholders {
    fn drop(&mut self) {
        let Some(project) = &self.project else { return };
        if project.unlock().is_ok() && project.try_lock().is_ok() {
            let is_ours =
                |path: &&PathBuf| path.symlink_metadata().is_ok_and(|it| it.mode() & 0o1000 != 0);
            self.paths.iter().filter(is_ours).for_each(|path| drop(fs::remove_dir(path)));
            project.unlock().ok();
        }
    }
}
