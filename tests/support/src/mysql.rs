//! Temporary MySQL and MariaDB servers, for tests and benchmarks.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub use nightload_connectors::mysql::client::Flavor;
use nightload_connectors::mysql::client::{ConnectOptions, Mysql};
use nightload_core::Result;
use nightload_core::connector::ConnectionString;

use crate::requirements::{MARIADB, MYSQL, find_executable};
use crate::{Shared, find_free_port};

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// No durability, and little memory.
pub const FAST_OPTIONS: [&str; 5] = [
    "--innodb-flush-log-at-trx-commit=0",
    "--sync-binlog=0",
    "--innodb-doublewrite=0",
    "--innodb-buffer-pool-size=64M",
    "--performance-schema=OFF",
];
const SMALL_LOG_OPTIONS: [&str; 2] = ["--loose-innodb-redo-log-capacity=16M", "--loose-innodb-log-file-size=16M"];

/// Initializing takes seconds, so each server starts from a copy of one of these.
static MYSQL_TEMPLATE: Shared<Directory> = Shared::new(|| Directory::initialize(Flavor::Mysql));
static MARIADB_TEMPLATE: Shared<Directory> = Shared::new(|| Directory::initialize(Flavor::Mariadb));

/// A directory that is removed, after its server has been killed, however this process ends.
struct Directory {
    path: PathBuf,
    /// Acts once its standard input closes.
    cleanup_process: Child,
}

pub struct Server {
    pub flavor: Flavor,
    pub port: u16,
    options: Vec<String>,
    directory: Directory,
    process: Mutex<Option<Child>>,
}

/// `NIGHTLOAD_TEST_MYSQL_BIN` names the directory of MySQL's programs, since `mysqld` may be MariaDB's.
pub(crate) fn find_server_program(flavor: Flavor) -> Option<PathBuf> {
    match flavor {
        Flavor::Mysql => Some(Path::new(&std::env::var_os("NIGHTLOAD_TEST_MYSQL_BIN")?).join("mysqld")),
        Flavor::Mariadb => find_executable("mariadbd"),
    }
}

/// A session in which SQL is close to the standard's, and text is UTF-8.
pub fn connect(url: &str) -> Result<Mysql> {
    let mut mysql = Mysql::connect(&ConnectOptions::parse(&ConnectionString::new(url, Path::new(""))?)?)?;
    mysql
        .query("SET NAMES utf8mb4, sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES'")?;
    Ok(mysql)
}

impl Directory {
    fn create() -> Self {
        let path = tempfile::Builder::new().prefix("nightload-mysql").tempdir().unwrap().keep();
        let cleanup_process = Command::new("sh")
            .args(["-c", r#"read _; [ ! -e "$0/pid" ] || kill -KILL "$(cat "$0/pid")"; rm -rf "$0""#])
            .arg(&path)
            .process_group(0)
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { path, cleanup_process }
    }

    fn build_command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        command.arg("--no-defaults").arg(format!("--datadir={}", self.path.join("data").display()));
        // Both servers refuse to run as root unless this says so.
        if std::os::unix::fs::MetadataExt::uid(&self.path.metadata().unwrap()) == 0 {
            command.arg("--user=root");
        }
        command.args(SMALL_LOG_OPTIONS).current_dir(&self.path).stdin(Stdio::null());
        command
    }

    fn initialize(flavor: Flavor) -> Self {
        let (requirement, arguments) = match flavor {
            Flavor::Mysql => (&MYSQL, &["--initialize-insecure"][..]),
            Flavor::Mariadb => (&MARIADB, &["--auth-root-authentication-method=normal", "--skip-test-db"][..]),
        };
        requirement.require();
        let program = match flavor {
            Flavor::Mysql => find_server_program(flavor),
            Flavor::Mariadb => find_executable("mariadb-install-db"),
        };
        let directory = Self::create();
        let output = directory.build_command(program.unwrap()).args(arguments).args(FAST_OPTIONS).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        if flavor == Flavor::Mysql {
            // Each copy then makes up a `server_uuid` of its own.
            std::fs::remove_file(directory.path.join("data/auto.cnf")).unwrap();
        }
        directory
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        drop(self.cleanup_process.stdin.take());
        self.cleanup_process.wait().unwrap();
    }
}

impl Server {
    /// Starts a server whose binary log is ready for capture. Later `options` override earlier ones.
    pub fn start(flavor: Flavor, options: &[&str]) -> Self {
        let template = if flavor == Flavor::Mysql { &*MYSQL_TEMPLATE } else { &*MARIADB_TEMPLATE };
        let directory = Directory::create();
        let copied = Command::new("cp").arg("-R").arg(template.path.join("data")).arg(&directory.path).status();
        assert!(copied.unwrap().success());

        let port = find_free_port();
        let mut all_options = vec![format!("--port={port}"), format!("--server-id={port}")];
        let flavor_options = match flavor {
            Flavor::Mysql => &[
                "--mysqlx=OFF",
                "--gtid-mode=ON",
                "--enforce-gtid-consistency=ON",
                "--collation-server=utf8mb4_0900_ai_ci",
            ][..],
            Flavor::Mariadb => &["--binlog-format=ROW", "--log-slave-updates"][..],
        };
        let common_options = [
            "--bind-address=127.0.0.1",
            "--log-bin=bin",
            "--binlog-row-metadata=FULL",
            "--character-set-server=utf8mb4",
        ];
        all_options.extend([&common_options[..], flavor_options, options].concat().into_iter().map(str::to_owned));
        let server = Self { flavor, port, options: all_options, directory, process: Mutex::default() };
        server.boot();
        server
    }

    pub fn boot(&self) {
        let path = &self.directory.path;
        let log = std::fs::File::options().create(true).append(true).open(path.join("log")).unwrap();
        let mut command = self.directory.build_command(find_server_program(self.flavor).unwrap());
        command.arg(format!("--socket={}", path.join("socket").display())).args(&self.options);
        let mut process = command.stdout(Stdio::null()).stderr(log).spawn().unwrap();
        std::fs::write(path.join("pid"), process.id().to_string()).unwrap();
        let deadline = Instant::now() + START_TIMEOUT;
        while connect(&self.url("mysql")).is_err() {
            let is_starting = process.try_wait().unwrap().is_none() && Instant::now() < deadline;
            assert!(is_starting, "{}", std::fs::read_to_string(path.join("log")).unwrap());
            std::thread::sleep(Duration::from_millis(50));
        }
        *self.process.lock().unwrap() = Some(process);
    }

    /// Ends the server as a crash would.
    pub fn kill(&self) {
        if let Some(mut process) = self.process.lock().unwrap().take() {
            std::fs::remove_file(self.directory.path.join("pid")).unwrap();
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    pub fn data_directory(&self) -> PathBuf {
        self.directory.path.join("data")
    }

    pub fn url(&self, database: &str) -> String {
        format!("mysql://root@127.0.0.1:{}/{database}?ssl-mode=DISABLED", self.port)
    }

    /// Creates a database and returns its URL.
    pub fn create_database(&self, name: &str) -> String {
        connect(&self.url("mysql")).unwrap().query(&format!("CREATE DATABASE {name}")).unwrap();
        self.url(name)
    }

    /// Makes this server replicate `primary` by GTID, once `START REPLICA` is run.
    pub fn configure_replication(&self, primary: &Self) {
        let port = primary.port;
        let sql = match self.flavor {
            Flavor::Mysql => format!(
                "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'root', \
                 SOURCE_AUTO_POSITION = 1"
            ),
            Flavor::Mariadb => format!(
                "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root', \
                 MASTER_USE_GTID = slave_pos"
            ),
        };
        connect(&self.url("mysql")).unwrap().query(&sql).unwrap();
    }

    /// Waits until this replica has every transaction of `primary`.
    pub fn wait_for_primary(&self, primary: &Self) {
        let (variable, function) = match self.flavor {
            Flavor::Mysql => ("gtid_executed", "WAIT_FOR_EXECUTED_GTID_SET"),
            Flavor::Mariadb => ("gtid_binlog_pos", "MASTER_GTID_WAIT"),
        };
        let query_row = |server: &Self, sql: &str| connect(&server.url("mysql")).unwrap().query_row(sql).unwrap();
        let gtids = query_row(primary, &format!("SELECT @@global.{variable}"));
        assert_eq!(query_row(self, &format!("SELECT {function}('{}', 3600)", gtids.get_text(0))).get_text(0), "0");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
