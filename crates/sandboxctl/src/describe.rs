//! What `sandboxctl` tells other programs about itself: completions and schemas.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;
use sandbox_driver::{SandboxSpec, Status};
use schemars::generate::SchemaSettings;

use crate::args::{Cli, Document};
use crate::output::Result;

pub(crate) fn completions(shell: Shell) -> Result<()> {
    // The generator panics on a closed pipe, so it never gets to see one.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandboxctl", &mut script);
    print(&script)
}

/// A spec is described as it is read, and a status as it is written.
pub(crate) fn schema(of: Document) -> Result<()> {
    let settings = SchemaSettings::draft2020_12();
    let schema = match of {
        Document::Spec => {
            settings.for_deserialize().into_generator().into_root_schema_for::<SandboxSpec>()
        }
        Document::Status => {
            settings.for_serialize().into_generator().into_root_schema_for::<Status>()
        }
        #[cfg(feature = "server")]
        Document::Openapi => {
            return print(format!("{:#}\n", sandbox_driver::server::openapi()).as_bytes());
        }
        #[cfg(not(feature = "server"))]
        Document::Openapi => return Err(crate::features::lacking("this document", "server").into()),
    };
    print((serde_json::to_string_pretty(&schema).map_err(io::Error::from)? + "\n").as_bytes())
}

fn print(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes)?;
    Ok(stdout.flush()?)
}
