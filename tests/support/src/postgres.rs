//! Temporary PostgreSQL servers, for tests and benchmarks.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nightload_connectors::postgres::client::Postgres;
use nightload_core::Result;
use nightload_core::connector::ConnectionString;

use crate::find_free_port;
use crate::requirements::{POSTGRES, POSTGRES_18};

/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Server {
    pub port: u16,
    directory: PathBuf,
    bin_directory: PathBuf,
    /// Stops the server and removes its directory once its standard input closes, however this process ends.
    cleanup_process: Child,
}

/// `NIGHTLOAD_TEST_PG_BIN` picks a version; by default it is the one on the PATH, or Debian's newest.
pub(crate) fn find_bin_directory() -> Option<PathBuf> {
    let configured = std::env::var_os("NIGHTLOAD_TEST_PG_BIN").map(PathBuf::from);
    let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let mut debian_directories: Vec<_> = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten()
        .map(|version| version.path().join("bin"))
        .collect();
    debian_directories.sort_by(|a, b| b.cmp(a));
    configured
        .or_else(|| on_path.into_iter().chain(debian_directories).find(|directory| directory.join("initdb").exists()))
}

pub fn find_program(name: &str) -> PathBuf {
    POSTGRES.require();
    let directory = find_bin_directory().unwrap();
    // The PATH may have links to only some of them.
    directory.join("initdb").canonicalize().unwrap().with_file_name(name)
}

pub fn connect(url: &str) -> Result<Postgres> {
    Postgres::connect(&ConnectionString::new(url, Path::new(""))?)
}

/// A temporary directory that root does not own.
pub fn create_server_directory() -> tempfile::TempDir {
    let directory = tempfile::Builder::new().prefix("nightload-postgres").tempdir().unwrap();
    if directory.path().metadata().unwrap().uid() == 0 {
        chown(directory.path(), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    directory
}

/// A command that runs in `directory`, as its owner.
pub fn build_owner_command(program: impl AsRef<std::ffi::OsStr>, directory: &Path) -> Command {
    let (mut command, owner) = (Command::new(program), directory.metadata().unwrap());
    command.current_dir(directory).uid(owner.uid()).gid(owner.gid()).env("LC_ALL", "C");
    command
}

impl Server {
    /// `settings` are lines for postgresql.conf. Logins whose names start with `guarded` need a password.
    pub fn start(settings: &str) -> Self {
        Self::start_from(find_program(""), settings)
    }

    /// Starts PostgreSQL 18 from the directory in `NIGHTLOAD_TEST_PG18_BIN`.
    pub fn start_version_18(settings: &str) -> Self {
        POSTGRES_18.require();
        let bin_directory = std::env::var_os("NIGHTLOAD_TEST_PG18_BIN").unwrap();
        Self::start_from(bin_directory.into(), settings)
    }

    fn start_from(bin_directory: PathBuf, settings: &str) -> Self {
        let server = Self::prepare_directory(bin_directory);
        server.run_program(
            "initdb",
            &["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C.UTF-8", "--no-sync"],
        );
        server.append_settings(&format!(
            "port = {}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\nwal_level = logical\n\
             max_replication_slots = 100\nmax_wal_senders = 20\nmax_connections = 200\n{settings}",
            server.port
        ));
        std::fs::write(
            server.data_directory().join("pg_hba.conf"),
            "host all guarded 127.0.0.1/32 md5\nhost all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust\n",
        )
        .unwrap();
        server.boot();
        server
    }

    /// A server that replays this one's log.
    pub fn start_standby(&self) -> Self {
        self.start_base_backup("standby.signal", "hot_standby_feedback = on")
    }

    /// Starts a base backup of this server with further `settings`. `signal_file` is `standby.signal` for a standby, or
    /// empty for an independent server on the same timeline.
    pub fn start_base_backup(&self, signal_file: &str, settings: &str) -> Self {
        let backup = Self::prepare_directory(self.bin_directory.clone());
        let url = self.url("postgres");
        backup.run_program("pg_basebackup", &["-d", &url, "-D", "data", "-c", "fast", "--no-sync"]);
        if !signal_file.is_empty() {
            backup.run_shell_script(&format!("touch data/{signal_file}"));
        }
        backup.append_settings(&format!("port = {}\nprimary_conninfo = '{url}'\n{settings}", backup.port));
        backup.boot();
        backup
    }

    /// Turns a standby into a primary.
    pub fn promote(&self) {
        self.run_program("pg_ctl", &["-D", "data", "-w", "promote"]);
    }

    pub fn read_log(&self) -> String {
        std::fs::read_to_string(self.directory.join("log")).unwrap_or_default()
    }

    fn prepare_directory(bin_directory: PathBuf) -> Self {
        let directory = create_server_directory().keep();
        let mut cleanup_process = build_owner_command("sh", &directory);
        cleanup_process
            .args(["-c", r#"read _; "$0" -D data -m immediate stop; cd / && rm -rf "$1""#])
            .arg(bin_directory.join("pg_ctl"))
            .arg(&directory);
        let cleanup_process = cleanup_process
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { port: find_free_port(), directory, bin_directory, cleanup_process }
    }

    pub fn data_directory(&self) -> PathBuf {
        self.directory.join("data")
    }

    pub fn append_settings(&self, settings: &str) {
        let file = self.data_directory().join("postgresql.conf");
        std::fs::write(&file, format!("{}\n{settings}\n", std::fs::read_to_string(&file).unwrap())).unwrap();
    }

    /// Runs a command as the server's owner, in the directory that holds `data`.
    pub fn run_shell_script(&self, script: &str) {
        assert!(
            build_owner_command("sh", &self.directory).args(["-c", script]).status().unwrap().success(),
            "{script}"
        );
    }

    fn run_program(&self, name: &str, arguments: &[&str]) {
        let output =
            build_owner_command(self.bin_directory.join(name), &self.directory).args(arguments).output().unwrap();
        let log = self.read_log();
        assert!(
            output.status.success(),
            "{name}: {}{}",
            String::from_utf8_lossy(&output.stderr),
            &log[log.floor_char_boundary(log.len().saturating_sub(2000))..]
        );
    }

    pub fn boot(&self) {
        self.run_program("pg_ctl", &["-D", "data", "-l", "log", "-w", "start"]);
    }

    /// `immediate` is a crash.
    pub fn stop(&self, mode: &str) {
        self.run_program("pg_ctl", &["-D", "data", "-m", mode, "-w", "stop"]);
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }

    /// Creates a database and returns its URL.
    pub fn create_database(&self, name: &str) -> String {
        connect(&self.url("postgres")).unwrap().execute(&format!("CREATE DATABASE {name} TEMPLATE template0")).unwrap();
        self.url(name)
    }

    pub fn drop_database(&self, name: &str) -> Result<()> {
        let mut postgres = connect(&self.url("postgres"))?;
        postgres
            .execute(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"))?;
        postgres.execute(&format!("DROP DATABASE IF EXISTS {name} WITH (FORCE)"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.cleanup_process.stdin.take());
        self.cleanup_process.wait().unwrap();
    }
}
