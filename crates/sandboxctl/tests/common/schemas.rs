//! The published schemas, under a validator that shares no code with their generator.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde_json::Value;

/// The file of the schema `spec` or `status`.
pub(crate) fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../schema/{name}.schema.json"))
}

pub(crate) fn validate(name: &str, value: &Value) -> Result<()> {
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    let schema = serde_json::from_slice(&std::fs::read(path(name))?)?;
    let malformed = |error| anyhow!("{error:#}");
    compiler.add_resource("urn:schema", schema).map_err(malformed)?;
    let compiled = compiler.compile("urn:schema", &mut schemas).map_err(malformed)?;
    schemas.validate(value, compiled).map_err(|error| anyhow!("{error:#}\nin {value:#}"))
}
