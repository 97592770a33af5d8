//! Reads the server's clock, its settings, and the extent of its binary log.
//!
//! Invariant: `read_visible_position` covers every transaction that a query could see before the call, and only those
//! that a query sees after it. The end of the current file does not do the latter: it runs ahead during a group commit.

use std::time::{Duration, Instant};

use hashbrown::HashMap;
use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::connector::Record;
use nightload_core::model::DateTimeValue;
use nightload_core::{Error, Result};

use super::position::MysqlPosition;
use crate::mysql::binlog::gtid::GtidSet;
use crate::mysql::binlog::stream::Coordinates;
use crate::mysql::client::{Flavor, Mysql};

/// A transaction that owns its GTID for longer than this is still executing on a replica, or waits for one.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(5);
const COMMIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The global variables that concern the binary log, of which each flavor and version has only some.
pub struct Settings(HashMap<String, String>);

impl Settings {
    pub fn read(mysql: &mut Mysql) -> Result<Self> {
        let rows = mysql.query(
            "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_bin', 'binlog_format', 'binlog_row_image',
                 'binlog_row_metadata', 'binlog_row_value_options', 'gtid_mode', 'log_slave_updates',
                 'log_replica_updates', 'binlog_expire_logs_seconds', 'binlog_expire_logs_auto_purge', 'basedir')",
        )?;
        Ok(Self(rows.iter().map(|row| (row.get_text(0).to_owned(), row.get_text(1).to_owned())).collect()))
    }

    /// Empty if the server lacks the variable.
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    /// Amazon RDS deletes files by a setting of its own.
    pub fn is_rds(&self) -> bool {
        self.get("basedir").starts_with("/rdsdbbin")
    }

    /// `None` if the server deletes no file by itself.
    pub fn get_retention(&self) -> Option<Duration> {
        let seconds = self.get("binlog_expire_logs_seconds").parse().ok().filter(|seconds| *seconds > 0)?;
        (self.get("binlog_expire_logs_auto_purge") != "OFF" && !self.is_rds()).then(|| Duration::from_secs(seconds))
    }

    /// Whether the server replicates another, and leaves those changes out of its own log.
    pub fn omits_replicated_changes(&self, mysql: &mut Mysql) -> Result<bool> {
        if self.get("log_replica_updates") == "ON" || self.get("log_slave_updates") == "ON" {
            return Ok(false);
        }
        Ok(match mysql.flavor {
            Flavor::Mariadb => {
                let row = mysql.query_row("SELECT @@gtid_binlog_pos, @@gtid_slave_pos")?;
                !parse_gtids(row.get_text(0))?.is_superset(&parse_gtids(row.get_text(1))?)
            }
            Flavor::Mysql if mysql.version < (8, 0, 22) => !mysql.query("SHOW SLAVE STATUS")?.is_empty(),
            Flavor::Mysql => !mysql.query("SHOW REPLICA STATUS")?.is_empty(),
        })
    }
}

pub fn parse_gtids(text: &str) -> Result<GtidSet> {
    GtidSet::parse(text).ok_or_else(|| Error::failed(format!("MySQL returned the malformed GTID set {text:?}")))
}

pub fn read_current_time(mysql: &mut Mysql) -> Result<DateTimeValue> {
    mysql.query_row("SELECT UTC_TIMESTAMP(6)")?.parse_instant(0)
}

/// The name and size of each file of the binary log, the oldest first.
pub fn list_log_files(mysql: &mut Mysql) -> Result<Vec<(String, u64)>> {
    mysql.query("SHOW BINARY LOGS")?.iter().map(|row| Ok((row.get_text(0).to_owned(), row.parse(1)?))).collect()
}

/// The current file, its size, and the databases of `binlog-do-db` and of `binlog-ignore-db`.
pub fn read_log_status(mysql: &mut Mysql) -> Result<Record> {
    let has_new_syntax = mysql.flavor == Flavor::Mysql && mysql.version >= (8, 2, 0);
    mysql.query_row(if has_new_syntax { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" })
}

/// The end of the log. For MariaDB, only its coordinates are exact.
pub fn read_end_position(mysql: &mut Mysql) -> Result<MysqlPosition> {
    if mysql.flavor == Flavor::Mysql {
        let gtids = parse_gtids(mysql.query_row("SELECT @@global.gtid_executed")?.get_text(0))?;
        return Ok(MysqlPosition { gtids, ..MysqlPosition::default() });
    }
    // These variables give the last commit that is visible to the session.
    let rows = mysql.query("SHOW STATUS LIKE 'binlog\\_snapshot\\_%'; SELECT @@gtid_binlog_pos")?;
    let [file, offset, gtids] = &rows[..] else { return Err(Error::failed("MariaDB did not return its log position")) };
    Ok(MysqlPosition {
        gtids: parse_gtids(gtids.get_text(0))?,
        coordinates: Some(build_coordinates(mysql, file.get_text(1), offset.parse(1)?)),
        complete_at: None,
    })
}

/// Like `read_end_position`, after the commits that are in progress have finished.
pub fn read_visible_position(mysql: &mut Mysql) -> Result<MysqlPosition> {
    if mysql.flavor == Flavor::Mariadb {
        return read_end_position(mysql);
    }
    let status = read_log_status(mysql)?;
    // A transaction owns its GTID from before it is written to the file until after it has become visible.
    let owned = parse_owned_gtids(mysql.query_row("SELECT @@global.gtid_owned")?.get_text(0))?;
    let deadline = Instant::now() + COMMIT_TIMEOUT;
    loop {
        let position = read_end_position(mysql)?;
        if position.gtids.is_superset(&owned) {
            let coordinates = Some(build_coordinates(mysql, status.get_text(0), status.parse(1)?));
            return Ok(MysqlPosition { coordinates, ..position });
        }
        if Instant::now() > deadline {
            return Ok(position);
        }
        sleep_unless_cancelled(COMMIT_POLL_INTERVAL)?;
    }
}

/// Starts a transaction in `reader`, and returns the positions between which it sees the server. Both follow `start`.
pub fn start_consistent_snapshot(reader: &mut Mysql, start: MysqlPosition) -> Result<[MysqlPosition; 2]> {
    const START: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
    if reader.flavor == Flavor::Mariadb {
        reader.query(START)?;
        let position = MysqlPosition { complete_at: start.complete_at, ..read_end_position(reader)? };
        return Ok([position.clone(), position]);
    }
    // MySQL does not reveal a snapshot's position. One request keeps the bounds close, whatever the network's latency.
    let rows = reader.query(&format!(
        "SELECT @@global.gtid_executed; {START}; SELECT @@global.gtid_owned; SELECT @@global.gtid_executed"
    ))?;
    let [before, owned, after] = &rows[..] else { return Err(Error::failed("MySQL did not return its GTIDs")) };
    let committing = parse_owned_gtids(&format!("{},{}", owned.get_text(0), after.get_text(0)))?;
    let visible = read_visible_position(reader)?.gtids;
    let latest = if visible.is_superset(&committing) { committing } else { visible };
    Ok([
        MysqlPosition { gtids: parse_gtids(before.get_text(0))?, ..start },
        MysqlPosition { gtids: latest, ..MysqlPosition::default() },
    ])
}

/// In `gtid_owned`, each GTID is followed by the id of its session.
fn parse_owned_gtids(text: &str) -> Result<GtidSet> {
    parse_gtids(&lazy_regex::regex_replace_all!(r"#\d+", text, ""))
}

fn build_coordinates(mysql: &Mysql, file: &str, offset: u64) -> Coordinates {
    Coordinates { server: mysql.server_id.clone(), file: file.to_owned(), offset, created_at: None }
}
