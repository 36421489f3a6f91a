//! Measures JSON before it is parsed, since a tree of small values takes a hundred times the room of its text.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, require};
use crate::limits::{MESSAGE_VALUES, SCHEMA_VALUES};

#[derive(Default)]
pub struct JsonSize {
    pub depth: usize,
    /// At least as many as there are.
    pub values: usize,
    /// Strings, keys, lists and objects. Each is an allocation however it is read.
    pub allocations: usize,
}

impl JsonSize {
    pub fn of(json: &[u8]) -> Self {
        let mut bytes = json.iter();
        let mut size = Self::default();
        let mut depth = 0_usize;
        let mut in_string = false;
        while let Some(byte) = bytes.next() {
            match (byte, in_string) {
                (b'"', _) => (in_string, size.allocations) = (!in_string, size.allocations + usize::from(in_string)),
                (b'\\', true) => _ = bytes.next(),
                (b'[' | b'{', false) => {
                    depth += 1;
                    size = Self {
                        depth: size.depth.max(depth),
                        values: size.values + 1,
                        allocations: size.allocations + 1,
                    };
                }
                (b']' | b'}', false) => depth = depth.saturating_sub(1),
                (b',', false) => size.values += 1,
                _ => {}
            }
        }
        size
    }
}

/// The values that some of a request's fields may have between them. Its clones count together.
#[derive(Clone)]
pub struct Allowance {
    taken: Arc<AtomicUsize>,
    limit: usize,
    what: &'static str,
}

impl Allowance {
    pub fn for_messages() -> Self {
        Self { taken: Arc::default(), limit: MESSAGE_VALUES, what: "the messages, with their calls' arguments," }
    }

    pub fn for_schemas() -> Self {
        Self { taken: Arc::default(), limit: SCHEMA_VALUES, what: "the tools, the format and the template's variables" }
    }

    pub fn take(&self, param: &str, json: &str) -> Result<(), Error> {
        self.take_values(param, JsonSize::of(json.as_bytes()).values)
    }

    pub fn take_values(&self, param: &str, values: usize) -> Result<(), Error> {
        let Self { taken, limit, what } = self;
        let total = values + taken.fetch_add(values, Ordering::Relaxed);
        require!(total <= *limit, param, "{what} have more than {limit} JSON values together");
        Ok(())
    }
}

impl Default for Allowance {
    fn default() -> Self {
        Self::for_messages()
    }
}
