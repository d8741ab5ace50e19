//! The end of what a container or a command wrote, fit to stand in a status or an error.

use futures::TryStreamExt;
use sandbox_driver_api::{OutputStream, Result};

/// The last bytes of some output, which is not to be trusted.
#[derive(Debug)]
pub struct Excerpt {
    bytes: Vec<u8>,
    limit: usize,
    cut: bool,
}

impl Excerpt {
    /// An empty one that keeps this many bytes.
    pub const fn new(limit: usize) -> Self {
        Self { bytes: Vec::new(), limit, cut: false }
    }

    /// Reads to the end. What came before an error is kept.
    pub async fn read(&mut self, mut output: OutputStream) -> Result<()> {
        while let Some(piece) = output.try_next().await? {
            self.push(&piece.bytes);
        }
        Ok(())
    }

    /// Adds to its end.
    pub fn push(&mut self, bytes: &[u8]) {
        self.cut |= self.bytes.len() + bytes.len() > self.limit;
        self.bytes.extend(&bytes[bytes.len().saturating_sub(self.limit)..]);
        self.bytes.drain(..self.bytes.len().saturating_sub(self.limit));
    }

    /// The bytes as they were written, from the first line that is whole.
    pub fn whole_lines(&self) -> &[u8] {
        let first = self.bytes.split_inclusive(|byte| *byte == b'\n').next().filter(|_| self.cut);
        &self.bytes[first.map_or(0, <[u8]>::len)..]
    }

    /// Its lines that are not blank, with whatever could drive a terminal spelt out.
    pub fn lines(&self) -> Vec<String> {
        let mark = if self.cut { "…" } else { "" };
        let text = format!("{mark}{}", String::from_utf8_lossy(&self.bytes));
        let spell = |c: char| match c {
            '\t' => " ".to_owned(),
            // These change the direction of the text that follows.
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => format!("\\u{:04x}", u32::from(c)),
            _ if c.is_control() => format!("\\u{:04x}", u32::from(c)),
            _ => c.to_string(),
        };
        let lines = text.lines().map(str::trim_end).filter(|line| !line.is_empty());
        lines.map(|line| line.chars().map(spell).collect()).collect()
    }
}
