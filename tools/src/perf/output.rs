//! Text for people on stdout, and JSON in a file or in its place.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};

pub(crate) struct Output {
    json: Option<Box<dyn Write>>,
    shows_text: bool,
    has_reader: bool,
}

impl Output {
    /// Creates the file at once, so that a bad path costs no measurement. `-` is stdout.
    pub(crate) fn new(json: Option<&Path>) -> Result<Output> {
        let shows_text = json != Some(Path::new("-"));
        let create = |path: &Path| -> Result<Box<dyn Write>> {
            if !shows_text {
                return Ok(Box::new(io::stdout()));
            }
            let file = File::create(path);
            Ok(Box::new(file.with_context(|| format!("cannot write {}", path.display()))?))
        };
        Ok(Output { json: json.map(create).transpose()?, shows_text, has_reader: true })
    }

    /// Whether further results would reach anybody.
    pub(crate) fn is_wanted(&self) -> bool {
        self.has_reader || self.json.is_some()
    }

    pub(crate) fn text(&mut self, text: &str) -> Result<()> {
        if self.shows_text && self.has_reader {
            self.has_reader = put(&mut io::stdout(), text).context("cannot write to stdout")?;
        }
        Ok(())
    }

    pub(crate) fn json(&mut self, document: &serde_json::Value) -> Result<()> {
        if let Some(to) = &mut self.json {
            put(to, &format!("{document:#}\n")).context("cannot write the JSON")?;
        }
        Ok(())
    }
}

/// Says whether there still is a reader. A closed pipe is no error.
fn put(to: &mut dyn Write, text: &str) -> io::Result<bool> {
    match to.write_all(text.as_bytes()).and_then(|()| to.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
