//! A package between two databases of one server, driven through the command line.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use test_support::sqlserver::Database;

pub struct TestFixture {
    pub source: Database,
    pub warehouse: Database,
    pub directory: TempDir,
}

impl TestFixture {
    /// `rest` is the package file after its two databases.
    pub fn new(source: Database, schema: &str, rest: &str) -> Self {
        let (warehouse, directory) = (source.create_sibling(), TempDir::new().unwrap());
        source.execute(schema);
        let file =
            format!("name = 'shop'\n[source]\nurl = '{}'\n[warehouse]\nurl = '{}'\n{rest}", source.url, warehouse.url);
        std::fs::write(directory.path().join("nightload.toml"), file).unwrap();
        Self { source, warehouse, directory }
    }

    /// Has no package file yet.
    pub fn from_databases(source: Database, warehouse: Database) -> Self {
        Self { source, warehouse, directory: TempDir::new().unwrap() }
    }

    pub fn write_package(&self, text: &str) {
        std::fs::write(self.directory.path().join("nightload.toml"), text).unwrap();
    }

    pub fn edit_package(&self, from: &str, to: &str) {
        let path = self.directory.path().join("nightload.toml");
        let text = std::fs::read_to_string(&path).unwrap();
        assert!(text.contains(from), "`{from}` is not in the package file");
        std::fs::write(path, text.replace(from, to)).unwrap();
    }

    /// The exit code, the result, and what went to stderr.
    fn run_command(&self, arguments: &str) -> (Option<i32>, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nightload"));
        let output = command.args(arguments.split(' ')).arg("--json").current_dir(&self.directory).output().unwrap();
        let [result, log] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        (output.status.code(), result, log)
    }

    pub fn run_json(&self, arguments: &str) -> Value {
        let (code, result, log) = self.run_command(arguments);
        assert_eq!(code, Some(0), "{arguments}: {result}\n{log}");
        serde_json::from_str(&result).unwrap()
    }

    /// Returns all that the command printed.
    pub fn expect_exit(&self, arguments: &str, code: i32) -> String {
        let (found, result, log) = self.run_command(arguments);
        assert_eq!(found, Some(code), "{arguments}: {result}\n{log}");
        result + &log
    }

    /// Loads once, and returns the number of changes read.
    pub fn run_load(&self) -> u64 {
        let run = self.run_json("run");
        run["tables"].as_array().unwrap().iter().map(|table| table["changes_read"].as_u64().unwrap()).sum()
    }

    pub fn query_position(&self) -> Vec<String> {
        self.warehouse.query_rows("SELECT position FROM nightload_packages")
    }
}
