//! The spool's directory: its lock, its format version, and a file that reserves disk space.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use crate::base::error::{Error, FORMAT_NEWER, Result, SPOOL_IN_USE, SPOOL_UNUSABLE};

/// Format 2 adds the table of unconfirmed sends, which a reader of format 1 would not heed. Nothing else differs.
const FORMAT: u32 = 2;
/// Removing records needs a write too. Deleting a reserve file of this size lets a spool on a full disk drain.
const RESERVE_BYTES: usize = 4 << 20;

pub struct Directory {
    path: PathBuf,
    /// Held for the spool's lifetime, because redb's own lock is released while the database is reopened.
    _lock: File,
}

pub fn unusable(path: &Path, why: impl std::fmt::Display) -> Error {
    SPOOL_UNUSABLE.error(format_args!("{}: {why}", path.display()))
}

impl Directory {
    pub fn claim(path: &Path) -> Result<Self> {
        let failed = |error: io::Error| unusable(path, error);
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        let stamp = File::options().read(true).write(true).create(true).truncate(false).open(path.join("format"));
        let stamp = stamp.map_err(failed)?;
        stamp.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => SPOOL_IN_USE.error(format_args!("{} is locked", path.display())),
            TryLockError::Error(error) => failed(error),
        })?;
        let text = io::read_to_string(&stamp).map_err(failed)?;
        match text.trim().parse::<u32>() {
            Ok(FORMAT) => {}
            Ok(format) if format > FORMAT => {
                let why = format!("the spool in {} has format {format}; this release reads {FORMAT}", path.display());
                return Err(FORMAT_NEWER.error(why));
            }
            older if older == Ok(1) || text.is_empty() => {
                let written = stamp.write_all_at(format!("{FORMAT}\n").as_bytes(), 0);
                written.and_then(|()| stamp.sync_all()).map_err(failed)?;
            }
            _ => return Err(unusable(path, "the file `format` does not hold a format's number")),
        }
        Ok(Self { path: path.to_owned(), _lock: stamp })
    }

    pub fn records(&self) -> PathBuf {
        self.path.join("records.redb")
    }

    /// Fsyncs the directory, and also its parent if that is readable.
    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.path)?.sync_all()?;
        let _ = File::open(self.path.join("..")).and_then(|parent| parent.sync_all());
        Ok(())
    }

    /// Succeeds only if twice the reserve fits. On an almost full disk, accepting records would soon fail again.
    pub fn make_reserve(&self) -> io::Result<()> {
        // Zeros would take no space on a file system that compresses.
        let mut noise = vec![0; RESERVE_BYTES];
        fastrand::fill(&mut noise);
        let made = File::create(self.path.join("reserve")).and_then(|mut file| {
            file.write_all(&noise)?;
            file.write_all(&noise)?;
            file.sync_all()?;
            file.set_len(RESERVE_BYTES as u64)
        });
        made.inspect_err(|_| self.release_reserve())
    }

    pub fn release_reserve(&self) {
        let _ = fs::remove_file(self.path.join("reserve"));
    }
}
