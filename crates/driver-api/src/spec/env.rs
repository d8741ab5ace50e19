//! Environment variables.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Result;

/// Environment variables. `Debug` shows only their names, since values are often secrets.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Env(BTreeMap<String, String>);

impl Env {
    /// Reads an env file as Docker does: each line is `KEY=value` or a `#` comment, and a value is
    /// taken as it stands, quotes included. A bare `KEY` gets its value from `inherit`, if any.
    ///
    /// An error names the line and never its text.
    pub fn from_file_text(text: &str, inherit: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut env = Self::default();
        let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
        for (number, line) in (1..).zip(lines) {
            let line = line.trim_start();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let (key, value) = match line.split_once('=') {
                Some((key, value)) => (key, Some(value.to_owned())),
                None => (line.trim_end(), inherit(line.trim_end())),
            };
            let named = !key.is_empty() && !key.contains(char::is_whitespace);
            require!(named, "line {number}: expected KEY=value, with no space in the key");
            env.extend(value.map(|value| (key.to_owned(), value)));
        }
        Ok(env)
    }

    /// The variables as `KEY=value` entries.
    pub fn entries(&self) -> Vec<String> {
        self.iter().map(|(key, value)| format!("{key}={value}")).collect()
    }
}

impl std::ops::Deref for Env {
    type Target = BTreeMap<String, String>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl std::ops::DerefMut for Env {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
