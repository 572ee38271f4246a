//! Writes the table to stdout, and under it a line of progress if stderr is a terminal.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::unistd::{getpgrp, tcgetpgrp};

const BAR_CELLS: usize = 24;
const ERASE: &str = "\r\x1b[K";

pub(super) struct Screen {
    /// Not after `| head` has had enough, nor if the JSON takes its place.
    pub(super) is_read: bool,
    pub(super) rows_done: usize,
    rows: usize,
    /// When the sweep began; `None` once it has ended.
    began: Option<Instant>,
    shows_progress: bool,
}

pub(super) fn has_terminal() -> bool {
    io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

impl Screen {
    pub(super) fn new(rows: usize, is_read: bool) -> Self {
        let began = Some(Instant::now());
        Self { is_read, rows_done: 0, rows, began, shows_progress: false }
    }

    pub(super) fn print(&mut self, text: &str) -> Result<()> {
        let showed_progress = self.erase();
        if self.is_read {
            self.is_read = crate::print(text.as_bytes()).context("cannot write the table")?;
        }
        if showed_progress {
            self.draw();
        }
        Ok(())
    }

    /// Shows how far the sweep has come, unless it runs in the background.
    pub(super) fn draw(&mut self) {
        let is_in_background = tcgetpgrp(io::stderr()).is_ok_and(|group| group != getpgrp());
        let Some(began) = self.began.filter(|_| !is_in_background) else { return };
        let Self { rows_done, rows, .. } = *self;
        let bar = "#".repeat(BAR_CELLS * rows_done / rows.max(1));
        let seconds = began.elapsed().as_secs();
        let line = format!("[{bar:-<BAR_CELLS$}] {rows_done} of {rows} rows, {seconds} s");
        // It does not wrap, and the cursor goes back so that what others print covers it.
        let _ = io::stderr().write_all(format!("{ERASE}\x1b[?7l{line}\x1b[?7h\r").as_bytes());
        self.shows_progress = true;
    }

    /// Takes the progress away for good, and with it any `^C` that the terminal has echoed.
    pub(super) fn end(&mut self, is_interrupted: bool) {
        self.began = None;
        self.shows_progress |= is_interrupted && has_terminal();
        self.erase();
    }

    fn erase(&mut self) -> bool {
        if self.shows_progress {
            let _ = io::stderr().write_all(ERASE.as_bytes());
        }
        std::mem::take(&mut self.shows_progress)
    }
}
