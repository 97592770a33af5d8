//! A source, a warehouse and a package file, and the real binary to run on them.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::database::{Database, DatabaseKind};

const SECTIONS: [&str; 5] = ["[[table]]", "[control]", "[defaults]", "[mask]", "[run]"];

pub struct TestFixture {
    pub source: Arc<Database>,
    pub warehouse: Database,
    pub directory: tempfile::TempDir,
}

#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn from_child(child: Child) -> Self {
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn expect_exit(self, code: i32, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        for word in words {
            assert!(
                self.stdout.contains(word) || self.stderr.contains(word),
                "`{word}` is not in:\n{}{}",
                self.stdout,
                self.stderr
            );
        }
        self
    }

    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

impl TestFixture {
    pub fn new(source: DatabaseKind, warehouse: DatabaseKind) -> Self {
        Self::from_databases(Database::new(source).into(), Database::new(warehouse))
    }

    pub fn postgres() -> Self {
        Self::new(DatabaseKind::Postgres, DatabaseKind::Postgres)
    }

    pub fn from_databases(source: Arc<Database>, warehouse: Database) -> Self {
        Self { source, warehouse, directory: tempfile::tempdir().unwrap() }
    }

    /// Another warehouse for the same source.
    pub fn add_warehouse(&self) -> Self {
        Self::from_databases(self.source.clone(), Database::new(self.warehouse.kind))
    }

    pub fn get_package_path(&self) -> PathBuf {
        self.directory.path().join("nightload.toml")
    }

    /// Writes the package file. The text before the first section of `rest` holds its top-level keys.
    pub fn write_package(&self, rest: &str) {
        let section_offset = SECTIONS.iter().filter_map(|header| rest.find(header)).min().unwrap_or(0);
        let (source, warehouse, (top, tables)) = (&self.source.url, &self.warehouse.url, rest.split_at(section_offset));
        let cluster =
            test_support::clickhouse::get_cluster_name().filter(|_| self.warehouse.kind == DatabaseKind::ClickHouse);
        let cluster = cluster.map(|name| format!("cluster = '{name}'\n")).unwrap_or_default();
        let text = format!(
            "name = 'shop'\n{top}\n[source]\nurl = '{source}'\n[warehouse]\nurl = '{warehouse}'\n{cluster}{}",
            self.warehouse.translate_sql(tables)
        );
        std::fs::write(self.get_package_path(), text).unwrap();
    }

    /// Plain copies of these tables.
    pub fn write_copy_package(&self, tables: &[&str]) {
        self.write_package(&tables.iter().map(|table| format!("[[table]]\nsource = '{table}'\n")).collect::<String>());
    }

    #[track_caller]
    pub fn edit_package(&self, from: &str, to: &str) {
        let text = std::fs::read_to_string(self.get_package_path()).unwrap();
        assert!(text.contains(from), "`{from}` is not in the package file");
        std::fs::write(self.get_package_path(), text.replace(from, to)).unwrap();
    }

    pub fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_nightload"));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.directory.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, arguments: &str) -> RunningProcess {
        RunningProcess::spawn(&mut self.build_command(arguments))
    }

    pub fn run_command(&self, arguments: &str) -> CommandOutput {
        CommandOutput::from_child(self.build_command(arguments).spawn().unwrap())
    }

    #[track_caller]
    pub fn run_json(&self, arguments: &str) -> Value {
        self.run_command(&format!("{arguments} --json")).expect_exit(0, &[]).parse_json()
    }

    /// Runs once, and returns each table as `target inserted updated deleted`.
    #[track_caller]
    pub fn run_load(&self) -> Vec<String> {
        format_row_counts(&self.run_json("run"))
    }

    #[track_caller]
    pub fn expect_exit(&self, arguments: &str, code: i32, words: &[&str]) {
        self.run_command(arguments).expect_exit(code, words);
    }

    /// Nothing differs, and nothing was left out of the comparison.
    #[track_caller]
    pub fn assert_verified(&self) {
        let report = self.run_json("verify");
        assert!(report["tables"].as_array().unwrap().iter().all(|table| table["pending"] == 0), "{report}");
    }
}

pub fn format_row_counts(run: &Value) -> Vec<String> {
    let line = |table: &Value| {
        format!("{} {} {} {}", table["target"].as_str().unwrap(), table["inserted"], table["updated"], table["deleted"])
    };
    run["tables"].as_array().unwrap().iter().map(line).collect()
}

/// A process that is killed if the test ends first.
pub struct RunningProcess(Option<Child>);

impl RunningProcess {
    pub fn spawn(command: &mut Command) -> Self {
        Self(Some(command.spawn().unwrap()))
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.as_mut().unwrap().try_wait().unwrap().is_some()
    }

    pub fn signal(&self, name: &str) {
        let id = self.0.as_ref().unwrap().id();
        assert!(Command::new("sh").args(["-c", &format!("kill -{name} {id}")]).status().unwrap().success());
    }

    pub fn wait(mut self) -> CommandOutput {
        CommandOutput::from_child(self.0.take().unwrap())
    }

    pub fn kill(mut self) -> CommandOutput {
        self.0.as_mut().unwrap().kill().unwrap();
        self.wait()
    }
}

impl Drop for RunningProcess {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Text that does not compress, so that PostgreSQL stores it out of line.
pub fn generate_noise(seed: u64, length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.alphanumeric()).take(length).collect()
}

/// SQL that inserts a row for each number, in statements that every database takes.
pub fn build_inserts(table: &str, numbers: std::ops::Range<u32>, row: impl Fn(u32) -> String) -> String {
    let rows: Vec<_> = numbers.map(|number| format!("({})", row(number))).collect();
    rows.chunks(500).map(|rows| format!("INSERT INTO {table} VALUES {};", rows.join(", "))).collect()
}
