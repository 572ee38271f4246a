//! Text for people on stdout, and JSON in a file or in its place.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};

enum Sink {
    /// A regular file, which can be written anew.
    File(File),
    Stream(Box<dyn Write>),
}

pub(crate) struct Output {
    json: Option<Sink>,
    shows_text: bool,
    has_reader: bool,
}

impl Output {
    /// Creates the file at once, so that a bad path costs no measurement. `-` is stdout.
    pub(crate) fn new(json: Option<&Path>) -> Result<Output> {
        let shows_text = json != Some(Path::new("-"));
        let create = |path: &Path| -> Result<Sink> {
            if !shows_text {
                return Ok(Sink::Stream(Box::new(io::stdout())));
            }
            let file = File::create(path);
            let file = file.with_context(|| format!("cannot write {}", path.display()))?;
            let is_regular = file.metadata().is_ok_and(|it| it.is_file());
            Ok(if is_regular { Sink::File(file) } else { Sink::Stream(Box::new(file)) })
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

    /// Keeps an unfinished document, if a later one can take its place.
    pub(super) fn draft(&mut self, document: &serde_json::Value) -> Result<()> {
        if matches!(self.json, Some(Sink::File(_))) { self.json(document) } else { Ok(()) }
    }

    pub(crate) fn json(&mut self, document: &serde_json::Value) -> Result<()> {
        let text = format!("{document:#}\n");
        let written = match &mut self.json {
            Some(Sink::File(file)) => replace(file, &text),
            Some(Sink::Stream(to)) => put(to, &text).map(drop),
            None => Ok(()),
        };
        written.context("cannot write the JSON")
    }
}

/// Blanks the old text's tail in the same write, so that the file is JSON after either step.
fn replace(file: &File, text: &str) -> io::Result<()> {
    let mut bytes = text.as_bytes().to_vec();
    let old_bytes = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
    bytes.resize(old_bytes.max(text.len()), b' ');
    file.write_all_at(&bytes, 0)?;
    file.set_len(text.len() as u64)
}

/// Says whether there still is a reader. A closed pipe is no error.
fn put(to: &mut dyn Write, text: &str) -> io::Result<bool> {
    match to.write_all(text.as_bytes()).and_then(|()| to.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
