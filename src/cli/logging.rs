//! The log, on standard error or in a file: bare on a terminal, with times for a scheduler, or JSON.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::Path;

use log::{Level, LevelFilter};
use nightload_core::{Error, Result};

use super::output::escape_control_characters;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// If `path` cannot be opened, the log goes to standard error, and that error is returned.
pub fn init_logger(format: Format, path: Option<&Path>) -> Result<()> {
    let open_file = |path: &Path| {
        File::options().create(true).append(true).open(path).map_err(|error| {
            Error::setup(format!("cannot open {}: {error}", path.display()), "give --log-file a writable path")
        })
    };
    match path.map(open_file).transpose() {
        Ok(file) => {
            install_logger(format, file);
            Ok(())
        }
        Err(error) => {
            install_logger(format, None);
            Err(error)
        }
    }
}

fn install_logger(format: Format, file: Option<File>) {
    let is_terminal = file.is_none() && std::io::stderr().is_terminal();
    let mut logger = env_logger::Builder::new();
    // The drivers' own logs stay off, since they can hold logins and values.
    let level = std::env::var("NIGHTLOAD_LOG").map_or(Ok(LevelFilter::Info), |level| level.parse());
    logger.filter_module("nightload", *level.as_ref().unwrap_or(&LevelFilter::Info));
    logger.format(move |out, record| {
        let time = format!("{:.3}", jiff::Timestamp::now());
        let message = record.args().to_string();
        let level =
            if record.level() == Level::Warn { "warning".to_owned() } else { record.level().as_str().to_lowercase() };
        // Later lines are indented, so that no name or value can be mistaken for a log entry.
        let text = message.lines().map(escape_control_characters).collect::<Vec<_>>().join("\n  ");
        match format {
            Format::Json => {
                writeln!(out, "{}", serde_json::json!({ "time": time, "level": level, "message": message }))
            }
            Format::Text if !is_terminal => writeln!(out, "{time} {level}: {text}"),
            Format::Text if record.level() == Level::Info => writeln!(out, "{text}"),
            Format::Text => writeln!(out, "{level}: {text}"),
        }
    });
    if let Some(file) = file {
        logger.target(env_logger::Target::Pipe(Box::new(file)));
    }
    logger.init();
    if level.is_err() {
        log::warn!("NIGHTLOAD_LOG is ignored: write off, error, warn, info or debug");
    }
}
