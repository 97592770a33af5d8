//! Runs the tests' Python scripts. `NIGHTLOAD_TEST_PYTHON` names the interpreter; by default it is `python3`.

use std::path::Path;
use std::process::Command;

fn build_python_command() -> Command {
    Command::new(std::env::var_os("NIGHTLOAD_TEST_PYTHON").unwrap_or("python3".into()))
}

pub fn has_module(name: &str) -> bool {
    let probe = format!("import importlib.util, sys; sys.exit(not importlib.util.find_spec('{name}'))");
    build_python_command().args(["-c", &probe]).status().is_ok_and(|status| status.success())
}

/// `path` is relative to the directory `tests`.
pub fn build_script_command(path: &str) -> Command {
    let mut command = build_python_command();
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path));
    command
}
