//! Gets Microsoft Entra access tokens from the user's command.
//!
//! A token matters only at login, so renewing it means that each new connection has a valid one.
//!
//! Invariant: neither a token nor the command, which may hold a secret, appears in an error or a log.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use nightload_core::{Error, Result};

/// A run opens several connections, and a command such as `az` takes seconds.
const MAX_TOKEN_AGE: Duration = Duration::from_secs(4 * 60);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 64 << 10;
/// What `sh` and `cmd` exit with if they cannot find or execute the program.
const NOT_EXECUTABLE_CODES: [i32; 3] = [126, 127, 9009];
const REMEDY: &str = "run the command in a shell as the same user: it must print only the token, and exit with code 0";

static TOKENS: Mutex<BTreeMap<TokenCommand, (String, Instant)>> = Mutex::new(BTreeMap::new());

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TokenCommand {
    pub command_line: String,
    /// Its working directory; empty for the current one.
    pub directory: PathBuf,
}

impl TokenCommand {
    /// Returns a recent token, or else a new one.
    pub fn get_token(&self) -> Result<String> {
        let cached = TOKENS.lock().unwrap_or_else(PoisonError::into_inner).get(self).cloned();
        match cached {
            Some((token, fetched_at)) if fetched_at.elapsed() < MAX_TOKEN_AGE => Ok(token),
            _ => self.renew_token(),
        }
    }

    pub fn renew_token(&self) -> Result<String> {
        let (status, output) = self.run_command()?;
        let cause = format!("AccessTokenCommand failed with {status}");
        if status.code().is_some_and(|code| NOT_EXECUTABLE_CODES.contains(&code)) {
            return Err(Error::setup(cause, REMEDY));
        }
        if !status.success() {
            // The identity service may be unreachable for a moment.
            return Err(Error::transient(cause).remedy(REMEDY));
        }
        let token = parse_token(&String::from_utf8_lossy(&output))
            .ok_or_else(|| Error::setup("the output of AccessTokenCommand is not one access token", REMEDY))?;
        TOKENS.lock().unwrap_or_else(PoisonError::into_inner).insert(self.clone(), (token.clone(), Instant::now()));
        Ok(token)
    }

    /// Returns the exit status and the standard output. Standard error goes to the loader's own.
    fn run_command(&self) -> Result<(ExitStatus, Vec<u8>)> {
        let mut command = build_shell_command(&self.command_line);
        if !self.directory.as_os_str().is_empty() {
            command.current_dir(&self.directory);
        }
        let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| Error::from(error).add_context("cannot start AccessTokenCommand"))?;
        let stdout = child.stdout.take().ok_or_else(|| Error::failed("AccessTokenCommand has no standard output"))?;
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            let mut output = Vec::new();
            let result = stdout.take(MAX_OUTPUT_BYTES).read_to_end(&mut output);
            sender.send(result.map(|_| output))
        });
        let Ok(output) = receiver.recv_timeout(COMMAND_TIMEOUT) else {
            child.kill()?;
            child.wait()?;
            let cause = format!("AccessTokenCommand did not finish within {} seconds", COMMAND_TIMEOUT.as_secs());
            return Err(Error::transient(cause).remedy(REMEDY));
        };
        Ok((child.wait()?, output?))
    }
}

/// `text` without a byte order mark and surrounding whitespace, if that is one word of ASCII.
pub fn parse_token(text: &str) -> Option<String> {
    let token = text.trim_start_matches('\u{feff}').trim();
    let is_token = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"');
    is_token.then(|| token.to_owned())
}

#[cfg(not(windows))]
fn build_shell_command(command_line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", command_line]);
    command
}

#[cfg(windows)]
fn build_shell_command(command_line: &str) -> Command {
    use std::os::windows::process::CommandExt;

    // With /S, cmd removes exactly the outer quotes. It does not understand the escapes that `arg` would add.
    let mut command = Command::new("cmd");
    command.args(["/D", "/S", "/C"]).raw_arg(format!("\"{command_line}\""));
    command
}
