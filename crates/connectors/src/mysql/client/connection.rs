//! Opens a session, and runs small queries on it.
//!
//! Invariant: every session has the same settings, whatever the server's defaults are. Text arrives in its column's own
//! character set, as it does in the binary log.

use std::sync::mpsc;
use std::time::Duration;

use hashbrown::HashMap;
use mysql::prelude::Queryable;
use mysql::{Conn, DriverError, OptsBuilder, SslOpts, Value};
use nightload_core::connector::Record;
use nightload_core::{Error, Result};

use super::errors::{build_unreachable_error, convert_connect_error, convert_error};
use super::options::{ConnectOptions, SslMode};
use crate::mysql::charset::Charset;

/// The protocol's limit, and room for the header of an event of that size.
const MAX_PACKET_BYTES: usize = (1 << 30) + 1024;
const KEEPALIVE_MILLISECONDS: u32 = 30_000;
/// A session may wait for the warehouse for any time, also while the server has rows to send.
const SESSION_SETTINGS: &str = "SET NAMES utf8mb4; \
    SET character_set_results = NULL, time_zone = '+00:00', sql_mode = '', autocommit = 1, sql_quote_show_create = 1, \
        sql_select_limit = 18446744073709551615, sql_big_selects = 1, group_concat_max_len = 1048576, \
        wait_timeout = 2147483, net_write_timeout = 2147483, lock_wait_timeout = 60 \
        /*!80000 , max_execution_time = 0 */ /*M!100100 , max_statement_time = 0 */; \
    SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    Mysql,
    Mariadb,
}

pub struct Mysql {
    /// `None` once a result has been abandoned.
    connection: Option<Conn>,
    pub options: ConnectOptions,
    pub flavor: Flavor,
    pub version: (u32, u32, u32),
    /// MySQL's `server_uuid`, or MariaDB's `server_id`.
    pub server_id: String,
    pub ignores_table_name_case: bool,
    /// The binary log has the rows that foreign keys change. MySQL logs them from 9.6 on, but a transaction that it
    /// has replicated may come from an older version.
    pub logs_cascades: bool,
    /// By collation id.
    pub(super) charsets: HashMap<u64, Charset>,
}

/// `read_timeout` limits each wait for the server.
pub fn open_connection(options: &ConnectOptions, read_timeout: Option<Duration>) -> Result<Conn> {
    if let Some(path) = options.ssl_ca.as_ref().filter(|path| !path.is_file()) {
        return Err(Error::setup(
            format!("`ssl-ca` names {}, which is not a file", path.display()),
            "correct the path, which is relative to the package file",
        ));
    }
    let (sender, receiver) = mpsc::channel();
    let owned_options = options.clone();
    // The driver can limit the handshake only together with every later statement.
    std::thread::spawn(move || sender.send(log_in(&owned_options, read_timeout)));
    let timeout = options.connect_timeout;
    let mut connection = receiver
        .recv_timeout(timeout)
        .map_err(|_| build_unreachable_error(format!("cannot connect to MySQL: no answer within {timeout:?}")))?
        .map_err(convert_connect_error)?;
    query_results(&mut connection, SESSION_SETTINGS)?;
    Ok(connection)
}

fn log_in(options: &ConnectOptions, read_timeout: Option<Duration>) -> mysql::Result<Conn> {
    let builder = OptsBuilder::new()
        .ip_or_hostname(Some(&options.host))
        .tcp_port(options.port)
        .socket(options.socket.as_ref())
        .prefer_socket(false)
        .user(Some(&options.user))
        .pass(Some(&options.password))
        .db_name(Some(&options.database))
        .max_allowed_packet(Some(MAX_PACKET_BYTES))
        .stmt_cache_size(0)
        .tcp_connect_timeout(Some(options.connect_timeout))
        .tcp_keepalive_time_ms(Some(KEEPALIVE_MILLISECONDS))
        .read_timeout(read_timeout);
    let mode = options.get_ssl_mode();
    let tls = SslOpts::default()
        .with_root_cert_path(options.ssl_ca.clone())
        .with_danger_skip_domain_validation(mode != SslMode::VerifyIdentity)
        .with_danger_accept_invalid_certs(matches!(mode, SslMode::Preferred | SslMode::Required));
    match Conn::new(builder.clone().ssl_opts((mode != SslMode::Disabled).then_some(tls))) {
        Err(mysql::Error::DriverError(DriverError::TlsNotSupported)) if mode == SslMode::Preferred => {
            Conn::new(builder)
        }
        result => result,
    }
}

/// The rows of each statement in `sql`.
fn query_results(connection: &mut Conn, sql: &str) -> Result<Vec<Vec<Record>>> {
    let format_value = |value: Option<Value>| match value {
        Some(Value::Bytes(bytes)) => Some(String::from_utf8_lossy(&bytes).into_owned()),
        _ => None,
    };
    let mut results = Vec::new();
    let mut reply = connection.query_iter(sql).map_err(convert_error)?;
    while let Some(rows) = reply.iter() {
        let records = rows.map(|row| Ok(Record(row?.unwrap_raw().into_iter().map(format_value).collect())));
        results.push(records.collect::<mysql::Result<_>>().map_err(convert_error)?);
    }
    Ok(results)
}

impl Mysql {
    pub fn connect(options: &ConnectOptions) -> Result<Self> {
        let mut mysql = Self {
            connection: Some(open_connection(options, None)?),
            options: options.clone(),
            flavor: Flavor::Mysql,
            version: (0, 0, 0),
            server_id: String::new(),
            ignores_table_name_case: false,
            logs_cascades: false,
            charsets: HashMap::new(),
        };
        // MariaDB skips comments with a MySQL version from 5.7 on.
        let row = mysql.query_row(
            "SELECT @@version, @@lower_case_table_names > 0, COALESCE(/*!80000 @@server_uuid, */ @@server_id)
             /*!90600 , NOT @@innodb_native_foreign_keys
                 AND GTID_SUBTRACT(@@global.gtid_executed, CONCAT(@@server_uuid, ':1-9223372036854775806')) = '' */",
        )?;
        let version = row.get_text(0);
        let mut numbers = version.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
        mysql.version = [(); 3].map(|()| numbers.next().unwrap_or(0)).into();
        mysql.flavor = if version.contains("MariaDB") { Flavor::Mariadb } else { Flavor::Mysql };
        mysql.ignores_table_name_case = row.is_true(1);
        mysql.server_id = row.get_text(2).to_owned();
        mysql.logs_cascades = row.is_true(3);
        let min_version = if mysql.flavor == Flavor::Mariadb { (10, 11, 0) } else { (8, 0, 1) };
        if mysql.version < min_version {
            let remedy = "upgrade it to MySQL 8.0 or MariaDB 10.11, or a later version";
            return Err(Error::setup(format!("the server's version, {version}, is not supported"), remedy));
        }
        Ok(mysql)
    }

    pub(super) fn get_connection(&mut self) -> Result<&mut Conn> {
        self.connection.as_mut().ok_or_else(|| Error::transient("the connection to MySQL was closed within a result"))
    }

    pub(super) fn close_connection(&mut self) {
        self.connection = None;
    }

    /// The rows of each statement in `sql`.
    pub fn query_results(&mut self, sql: &str) -> Result<Vec<Vec<Record>>> {
        query_results(self.get_connection()?, sql)
    }

    /// The rows of all statements in `sql`.
    pub fn query(&mut self, sql: &str) -> Result<Vec<Record>> {
        Ok(self.query_results(sql)?.into_iter().flatten().collect())
    }

    pub fn query_row(&mut self, sql: &str) -> Result<Record> {
        self.query(sql)?.into_iter().next().ok_or_else(|| Error::failed(format!("MySQL returned no row for {sql}")))
    }
}
