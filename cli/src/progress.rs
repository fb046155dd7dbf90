//! Progress and warnings, on standard error: a spinner on a terminal, and plain lines elsewhere.

use std::env;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

pub struct Progress {
    quiet: bool,
    spinner: ProgressBar,
}

/// Unlike `eprintln!`, this does not end the job when nobody reads standard error.
fn say(line: &str) {
    writeln!(io::stderr(), "{line}").ok();
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        let can_redraw = io::stderr().is_terminal() && env::var("TERM").is_ok_and(|t| t != "dumb");
        let spinner = if quiet || !can_redraw {
            ProgressBar::hidden()
        } else {
            let style = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}");
            ProgressBar::new_spinner().with_style(style.expect("the template is valid"))
        };
        Self { quiet, spinner }
    }

    pub fn step(&self, text: &str) {
        if !self.spinner.is_hidden() {
            self.spinner.set_message(text.to_owned());
            self.spinner.enable_steady_tick(Duration::from_millis(120));
        } else if !self.quiet {
            say(text);
        }
    }

    /// A step that is too small for a line of its own.
    pub fn spin(&self, text: impl FnOnce() -> String) {
        if !self.spinner.is_hidden() {
            self.spinner.set_message(text());
        }
    }

    /// Runs `print` with the spinner out of its way.
    pub fn above<T>(&self, print: impl FnOnce() -> T) -> T {
        self.spinner.suspend(print)
    }

    pub fn warn(&self, text: &str) {
        self.above(|| say(&format!("harden: warning: {text}")));
    }

    /// An error after which the job goes on.
    pub fn error(&self, text: &str) {
        self.above(|| say(&format!("harden: {text}")));
    }

    pub fn fail(&self, text: &str) {
        self.finish();
        say(&format!("harden: {text}"));
    }

    pub fn finish(&self) {
        self.spinner.finish_and_clear();
    }
}
