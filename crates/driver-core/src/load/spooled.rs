//! The `docker save` archive of one image, as a runtime streams it.

use std::io::{self, Read};

use serde_json::Value;

use super::saved::Image;
use super::source::{MANIFEST, Source};
use crate::archive::malformed;

pub(crate) struct Spooled {
    source: Source,
    config: Value,
    layers: Vec<String>,
}

impl Spooled {
    /// Keeps the stream in a file without a name. It blocks.
    pub(crate) fn read(stream: &mut dyn Read) -> io::Result<Self> {
        let source = Source::spool(stream)?;
        let image = source.json::<Vec<Image>>(MANIFEST, None)?.pop();
        let Image { config, layers, .. } = image.ok_or_else(|| malformed("it has no image"))?;
        Ok(Self { config: source.json(&config, None)?, layers: layers.unwrap_or_default(), source })
    }

    pub(crate) fn config(&self) -> &Value {
        &self.config
    }

    pub(crate) fn diff_ids(&self) -> impl Iterator<Item = &str> {
        let ids = self.config["rootfs"]["diff_ids"].as_array();
        ids.into_iter().flatten().filter_map(Value::as_str)
    }

    /// A layer's bytes as they are in the archive, perhaps compressed.
    pub(crate) fn layer(&self, index: usize) -> io::Result<io::Take<impl Read + Send + use<>>> {
        self.source.file(self.layers.get(index).ok_or_else(|| malformed("it lacks a layer"))?)
    }
}
