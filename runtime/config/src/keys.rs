//! A list of API keys, in a file or given as it is.

use std::path::PathBuf;

use anyhow::bail;
use serde::{Deserialize, Serialize};

use crate::text_file;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Keys {
    /// One key on each line. A `#` at the start of a line or after a space begins a comment.
    File(PathBuf),
    Given(Vec<String>),
}

impl Keys {
    pub(crate) fn read(&self) -> anyhow::Result<Vec<String>> {
        let path = match self {
            Self::Given(keys) => return Ok(keys.clone()),
            Self::File(path) => path,
        };
        let text = text_file::read(path)?;
        let mut keys = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            match Vec::from_iter(line.split_whitespace().take_while(|word| !word.starts_with('#')))[..] {
                [] => {}
                [key] if fits_a_header(key) => keys.push(key.into()),
                _ => bail!("{}, line {number}: a key must be ASCII, with no spaces", path.display()),
            }
        }
        Ok(keys)
    }

    /// For the router's own files, where none would read as if no key were needed.
    pub(crate) fn read_some(&self) -> anyhow::Result<Vec<String>> {
        match (self, self.read()?) {
            (Self::File(path), keys) if keys.is_empty() => bail!("{} holds no key", path.display()),
            (_, keys) => Ok(keys),
        }
    }
}

pub(super) fn fits_a_header(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())
}
