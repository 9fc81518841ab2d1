//! The file to import. An import reads it several times, so a pipe is copied to disk first.

use std::{
    fs::File,
    io::{self, Seek},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

pub(crate) struct Input {
    /// As the user gave it.
    pub(crate) name: PathBuf,
    copy: Option<File>,
}

impl Input {
    /// Whether `name` is standard input or another pipe.
    pub(crate) fn is_pipe(name: &Path) -> bool {
        name == "-"
            || name == "/dev/stdin"
            || name.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
    }

    pub(crate) fn new(name: PathBuf) -> Result<Self> {
        let copy = || -> io::Result<_> {
            let mut copy = tempfile::tempfile()?;
            match name.to_str() {
                Some("-") => io::copy(&mut io::stdin(), &mut copy)?,
                _ => io::copy(&mut File::open(&name)?, &mut copy)?,
            };
            Ok(copy)
        };
        let copy = Self::is_pipe(&name).then(copy).transpose();
        let copy = copy.with_context(|| format!("cannot copy {} to disk", name.display()))?;
        Ok(Self { name, copy })
    }

    /// Opens it at its start. Readers of a copy share a position, so only the latest may be used.
    pub(crate) fn open(&self) -> Result<File> {
        let file = match self.copy.as_ref() {
            Some(mut copy) => copy.rewind().and_then(|()| copy.try_clone()),
            None => File::open(&self.name),
        };
        file.with_context(|| format!("cannot open {}", self.name.display()))
    }
}
