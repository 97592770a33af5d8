//! The state that all sessions share.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use parking_lot::Mutex;
use rusqlite::Connection;
use tempfile::TempDir;

use crate::catalog::Catalog;
use crate::cdc::{Job, Log};
use crate::error::{Result, fail};
use crate::faults::Faults;
use crate::locks::Locks;
use crate::system::Secondary;
use crate::value::time::{self, MINUTE, YEAR_1970};
use crate::value::{Collation, same_name};

pub const USER: &str = "sa";
pub const PASSWORD: &str = "Fake-Passw0rd";

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Edition {
    Enterprise,
    /// Has no CDC, as in 2012.
    Standard,
    Express,
    /// Has no `msdb`, no USE and no names in other databases.
    Azure,
}

/// Who runs the server. A provider gives no one `sysadmin`, and has procedures of its own in `msdb`.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Hosting {
    SelfManaged,
    AmazonRds,
    CloudSql,
}

#[derive(Clone)]
pub struct Options {
    /// The loopback port; 0 picks a free one.
    pub port: u16,
    pub edition: Edition,
    /// 13 adds temporal tables and masking, and 16 the narrower permissions. The T-SQL stays that of 2012.
    pub major_version: i64,
    pub hosting: Hosting,
    pub server_name: String,
    /// Of the server, and so of tempdb and of databases created without one.
    pub collation: String,
    /// Off, the server refuses encryption.
    pub tls: bool,
    /// On, it closes the connection in the TLS handshake, as a server without TLS 1.2 does.
    pub rejects_tls_handshake: bool,
    /// Off, change tables lack `__$command_id`.
    pub command_id: bool,
    /// Off, their clustered index lacks it.
    pub indexes_command_id: bool,
    /// On, `cdc.captured_columns` has a NULL `column_id` for a dropped column.
    pub forgets_dropped_column_ids: bool,
    /// On, every UPDATE is logged as a delete and an insert; otherwise only those of unique columns.
    pub defer_all_updates: bool,
    /// On, the after image of an update holds NULL for a `(max)` value that did not change.
    pub blank_unchanged_lobs: bool,
    /// Shuffles the rows of results that have no ORDER BY.
    pub shuffle: bool,
    /// How many partitions the catalog shows for each table. All rows are in the first.
    pub partitions: i64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            port: 0,
            edition: Edition::Enterprise,
            major_version: 11,
            hosting: Hosting::SelfManaged,
            server_name: "FAKE".into(),
            collation: Collation::DEFAULT.name.into(),
            tls: true,
            rejects_tls_handshake: false,
            command_id: true,
            indexes_command_id: true,
            forgets_dropped_column_ids: false,
            defer_all_updates: false,
            blank_unchanged_lobs: false,
            shuffle: true,
            partitions: 1,
        }
    }
}

/// One SQLite file, which has one writer at a time.
#[derive(Clone, PartialEq)]
pub struct Store {
    /// Its schema name in every session's SQLite connection.
    pub alias: String,
    /// `None` for a session's own #temp tables.
    pub path: Option<PathBuf>,
}

pub struct Database {
    pub id: i64,
    pub name: String,
    pub guid: [u8; 16],
    /// In ticks.
    pub created_at: i64,
    pub collation: Collation,
    pub data: Store,
    /// The schema `cdc` has a file of its own, so that an open transaction does not hold up capture.
    pub cdc: Store,
    /// The number of the newest committed catalog of `data`.
    pub newest_catalog: AtomicI64,
    pub settings: Mutex<Settings>,
    pub log: Mutex<Log>,
    pub job: Mutex<Job>,
}

#[derive(Clone, Default)]
pub struct Settings {
    pub snapshot_isolation: bool,
    pub read_committed_snapshot: bool,
    pub cdc: bool,
    /// Change Tracking's retention: a count, and its unit.
    pub tracking: Option<(i64, String)>,
    pub recovery_fork: [u8; 16],
    pub last_rowversion: i64,
    /// The first rowversion of each open transaction, by session.
    pub active_rowversions: HashMap<i64, i64>,
    /// When each transaction that has written began to, by session.
    pub writers: HashMap<i64, i64>,
    pub restores: Vec<i64>,
    pub is_contained: bool,
    /// `None` stands for FULL.
    pub recovery_model: Option<String>,
    /// The MAXSIZE of its one data file, in pages.
    pub max_page_count: Option<i64>,
    pub secondary: Option<Secondary>,
    /// Whether a capture or cleanup job holds exclusive locks on the tables in the schema `cdc`.
    pub has_locked_change_tables: bool,
}

pub struct Denial {
    pub login: String,
    pub permission: String,
    pub on: String,
}

/// The messages of one connection. A request is running while it has more reads than writes.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub read_count: i64,
    pub write_count: i64,
}

/// What clients have cost one database.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Those inside EXEC count too, and control of flow does not.
    pub statement_count: u64,
    pub round_trip_count: u64,
    /// Without packet headers and TLS, here and in `sent_bytes`.
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

pub struct Server {
    pub options: Options,
    pub collation: Collation,
    pub directory: TempDir,
    pub databases: Mutex<Vec<Arc<Database>>>,
    pub catalogs: Mutex<Vec<Arc<Catalog>>>,
    pub locks: Locks,
    pub faults: Faults,
    pub logins: Mutex<HashMap<String, String>>,
    /// The login that each valid access token stands for.
    pub access_tokens: Mutex<HashMap<String, String>>,
    pub denials: Mutex<Vec<Denial>>,
    pub requests: Mutex<Vec<String>>,
    pub sockets: Mutex<HashMap<i64, std::net::TcpStream>>,
    /// By session.
    pub traffic: Mutex<HashMap<i64, Traffic>>,
    /// By the name of the session's database.
    pub usage: Mutex<HashMap<String, Usage>>,
    /// `max text repl size`: as configured, and as in use.
    pub text_repl_size: Mutex<(i64, i64)>,
    pub clock_skew: AtomicI64,
    pub utc_offset: AtomicI64,
    pub stopping: AtomicBool,
    last_id: AtomicI64,
}

impl Server {
    pub fn new(options: Options) -> Result<Self> {
        let server = Self {
            collation: Collation::named(&options.collation)?,
            options,
            directory: TempDir::with_prefix("fake-sqlserver-")?,
            databases: Mutex::default(),
            catalogs: Mutex::new(vec![Arc::default()]),
            locks: Locks::default(),
            faults: Faults::default(),
            logins: Mutex::new(HashMap::from([(USER.into(), PASSWORD.into())])),
            access_tokens: Mutex::default(),
            denials: Mutex::default(),
            requests: Mutex::default(),
            sockets: Mutex::default(),
            traffic: Mutex::default(),
            usage: Mutex::default(),
            text_repl_size: Mutex::new((65_536, 65_536)),
            clock_skew: AtomicI64::new(0),
            utc_offset: AtomicI64::new(0),
            stopping: AtomicBool::new(false),
            last_id: AtomicI64::new(0),
        };
        let system: &[&str] = if server.is_azure() { &["master", "tempdb"] } else { &["master", "tempdb", "msdb"] };
        for name in system {
            server.create_database(name, server.collation)?;
        }
        server.last_id.store(50, SeqCst);
        Ok(server)
    }

    pub fn is_azure(&self) -> bool {
        self.options.edition == Edition::Azure
    }

    pub fn has_features_of(&self, major_version: i64) -> bool {
        self.is_azure() || self.options.major_version >= major_version
    }

    /// The provider's procedure in `msdb.dbo` that turns CDC on or off; `action` is `enable` or `disable`.
    pub fn get_provider_procedure(&self, action: &str) -> Option<String> {
        match self.options.hosting {
            Hosting::SelfManaged => None,
            Hosting::AmazonRds => Some(format!("rds_cdc_{action}_db")),
            Hosting::CloudSql => Some(format!("gcloudsql_cdc_{action}_db")),
        }
    }

    /// Databases, sessions, objects and transactions all draw from one counter.
    pub fn next_id(&self) -> i64 {
        self.last_id.fetch_add(1, SeqCst) + 1
    }

    pub fn utc_now(&self) -> i64 {
        YEAR_1970 + time::ticks(jiff::Timestamp::now().as_duration()) + self.clock_skew.load(SeqCst)
    }

    /// The server's local time, as a datetime.
    pub fn now(&self) -> i64 {
        time::round_to_datetime(self.utc_now() + self.utc_offset.load(SeqCst) * MINUTE)
    }

    pub fn database(&self, name: &str) -> Result<Arc<Database>> {
        match self.databases.lock().iter().find(|database| same_name(&database.name, name)) {
            Some(database) => Ok(database.clone()),
            None => fail!(911, "Database '{name}' does not exist. Make sure that the name is entered correctly."),
        }
    }

    pub fn create_database(&self, name: &str, collation: Collation) -> Result<()> {
        let mut databases = self.databases.lock();
        if databases.iter().any(|database| same_name(&database.name, name)) {
            fail!(1801, "Database '{name}' already exists. Choose a different database name.");
        }
        let id = self.next_id();
        let store = |prefix: &str| -> Result<Store> {
            if name == "tempdb" {
                return Ok(Store { alias: "main".into(), path: None });
            }
            let alias = format!("{prefix}{id}");
            let path = self.directory.path().join(&alias);
            Connection::open(&path)?.execute_batch(
                "PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;
                 CREATE TABLE commits (version INTEGER PRIMARY KEY, time)",
            )?;
            Ok(Store { alias, path: Some(path) })
        };
        let settings = Settings {
            snapshot_isolation: self.is_azure(),
            read_committed_snapshot: self.is_azure(),
            recovery_fork: fastrand::u128(..).to_le_bytes(),
            last_rowversion: 2000,
            ..Settings::default()
        };
        databases.push(Arc::new(Database {
            id,
            name: name.into(),
            guid: fastrand::u128(..).to_le_bytes(),
            created_at: crate::value::time::round_to_datetime(self.now()),
            collation,
            data: store("data")?,
            cdc: store("cdc")?,
            newest_catalog: AtomicI64::new(0),
            settings: Mutex::new(settings),
            log: Mutex::default(),
            job: Mutex::default(),
        }));
        Ok(())
    }

    /// Logins may do everything that a test has not denied them. `on` lists the names the securable goes by.
    pub fn allows(&self, login: &str, permission: &str, on: &[&str]) -> bool {
        if self.options.hosting != Hosting::SelfManaged && same_name(permission, "sysadmin") {
            return false;
        }
        !self.denials.lock().iter().any(|denial| {
            same_name(&denial.login, login)
                && same_name(&denial.permission, permission)
                && (denial.on.is_empty() || on.iter().any(|name| same_name(name, &denial.on)))
        })
    }
}
