//! A page in headless Chromium, driven through `tests/browser/driver.py`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::python::build_script_command;
use crate::requirements::BROWSER;

pub struct Browser {
    driver: Child,
    results: BufReader<ChildStdout>,
}

impl Browser {
    /// Skips the test if Chromium or Playwright is not installed.
    pub fn start() -> Self {
        BROWSER.require();
        let mut driver =
            build_script_command("browser/driver.py").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let results = BufReader::new(driver.stdout.take().unwrap());
        Self { driver, results }
    }

    /// `command` is an array of a command's name and its arguments. Panics if the page's script has failed.
    #[track_caller]
    pub fn run_command(&mut self, command: Value) -> Value {
        writeln!(self.driver.stdin.as_mut().unwrap(), "{command}").unwrap();
        let mut line = String::new();
        self.results.read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "the browser's driver exited at {command}");
        serde_json::from_str(&line).unwrap()
    }

    #[track_caller]
    pub fn evaluate(&mut self, expression: &str) -> Value {
        self.run_command(json!(["evaluate", expression]))
    }

    /// The visible text of the first element that matches `selector`, with single spaces; empty if there is none.
    #[track_caller]
    pub fn get_text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({})?.innerText ?? ''", json!(selector)));
        text.as_str().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Waiting closes the standard input first, which ends the driver.
        self.driver.wait().unwrap();
    }
}
