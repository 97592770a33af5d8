//! Creates or extends a package file for `init` and `import-ssis`. Existing text is never overwritten.

use std::io::Write;
use std::path::Path;

use nightload_connectors::REGISTRY;
use nightload_core::{Error, Result};
use nightload_engine::config::Package;

/// Fails early, before any database is queried for the file's content.
pub fn require_absent(path: &Path) -> Result<()> {
    if path.exists() {
        return Err(Error::setup(format!("{} exists", path.display()), "remove it, or name another file with -c"));
    }
    Ok(())
}

pub fn create_file(path: &Path, text: &str) -> Result<()> {
    let result = std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    result
        .map_err(|error| Error::setup(format!("cannot write {}: {error}", path.display()), "name another file with -c"))
}

/// Appends `sections` with the file's own line endings, if the result is a valid package file.
pub fn append_tables(path: &Path, sections: &str) -> Result<()> {
    let build_error = |error: std::io::Error| {
        Error::setup(format!("cannot append to {}: {error}", path.display()), "make it a writable UTF-8 file")
    };
    let existing_text = std::fs::read_to_string(path).map_err(build_error)?;
    let separator = if existing_text.ends_with('\n') { "" } else { "\n" };
    let line_ending = if existing_text.contains("\r\n") { "\r\n" } else { "\n" };
    let appended_text = format!("{separator}{sections}").replace('\n', line_ending);
    let new_text = format!("{}{appended_text}", existing_text.trim_start_matches('\u{feff}'));
    Package::parse(new_text, path, REGISTRY)
        .map_err(|error| error.remedy("write each table as a [[table]] section"))?;
    let mut file = std::fs::File::options().append(true).open(path).map_err(build_error)?;
    file.write_all(appended_text.as_bytes()).map_err(build_error)
}

/// `variables` are the environment variables that the file refers to.
pub fn format_next_steps(variables: &[impl AsRef<str>]) -> String {
    let assignments: String = variables.iter().map(|variable| format!("set {}, ", variable.as_ref())).collect();
    format!("Read it, {assignments}then run `nightload check`.")
}
