//! Availability groups and mirrors: how far the secondaries have hardened the log, and which replica a copy reads.
//!
//! The capture job does not pass what every secondary has hardened. While one is down or behind, its scans find nothing
//! although there are commits.
//!
//! Invariant: an empty scan counts only for commits that every secondary is known to have hardened.

use nightload_core::connector::{Connection, ConnectionString, Record};
use nightload_core::model::DateTimeValue;
use nightload_core::{Error, Result};

use super::table_reader::TableReader;
use crate::sqlserver::client::{CAN_VIEW_SERVER_STATE, SqlServer};

/// Read-only routing takes the secondaries in turn, and a group has at most nine replicas.
const MAX_ATTEMPTS_PER_READER: usize = 9;

pub const REMEDY: &str = "bring every secondary replica back and resume its data movement, or remove it from the \
    availability group; trace flag 1448 lets capture pass an asynchronous one";

#[derive(Clone)]
pub enum Secondaries {
    Absent,
    /// The database is in an availability group whose state the login may not see.
    Hidden,
    /// LSNs are decimal, as the server gives them.
    Visible {
        last_commit: u128,
        /// The least LSN that a secondary has hardened; 0 if one has reported none.
        hardened: u128,
        /// The server's local time up to which every secondary has the commits, if all have reported one.
        hardened_time: Option<DateTimeValue>,
    },
}

impl Secondaries {
    /// Azure manages its replicas, and shows them in other views.
    pub fn build_queries(server: &SqlServer) -> String {
        if server.is_azure() {
            return String::new();
        }
        format!(
            "IF EXISTS (SELECT 1 FROM sys.databases WHERE database_id = DB_ID() AND replica_id IS NOT NULL)
             BEGIN
                 SELECT 1 AS availability_group;
                 IF {CAN_VIEW_SERVER_STATE}
                     SELECT is_local AS replica, last_commit_lsn, last_hardened_lsn, last_commit_time,
                            (SELECT COUNT(*) FROM sys.dm_hadr_availability_replica_states r WHERE r.group_id = d.group_id)
                     FROM sys.dm_hadr_database_replica_states d WHERE database_id = DB_ID();
             END;
             SELECT mirroring_end_of_log_lsn AS mirror, mirroring_replication_lsn FROM sys.database_mirroring
             WHERE database_id = DB_ID() AND mirroring_guid IS NOT NULL;"
        )
    }

    /// `get_rows` returns the rows of the result whose first column has the given name.
    pub fn parse<'a>(get_rows: impl Fn(&str) -> &'a [Record]) -> Result<Self> {
        let parse_lsn = |row: &Record, index| row.parse_optional::<u128>(index).map(Option::unwrap_or_default);
        if let Some(row) = get_rows("mirror").first() {
            return Ok(Self::Visible {
                last_commit: parse_lsn(row, 0)?,
                hardened: parse_lsn(row, 1)?,
                hardened_time: None,
            });
        }
        let (local_rows, remote_rows): (Vec<_>, Vec<_>) = get_rows("replica").iter().partition(|row| row.is_true(0));
        let Some(local) = local_rows.first() else {
            return Ok(if get_rows("availability_group").is_empty() { Self::Absent } else { Self::Hidden });
        };
        let mut positions = Vec::new();
        for row in &remote_rows {
            positions.push((parse_lsn(row, 2)?, row.get_optional(3).map(|_| row.parse_instant(3)).transpose()?));
        }
        // A replica on which the database has not joined the group has no row, and holds capture back too.
        if remote_rows.len() + 1 < local.parse(4)? {
            positions.push((0, None));
        }
        Ok(Self::Visible {
            last_commit: parse_lsn(local, 1)?,
            hardened: positions.iter().map(|(lsn, _)| *lsn).min().unwrap_or(u128::MAX),
            hardened_time: positions.iter().map(|(_, time)| *time).min().flatten(),
        })
    }

    /// Whether every secondary has hardened the commits that the primary had when `earlier` was read.
    pub fn has_hardened(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Absent, _) => true,
            (Self::Visible { hardened, .. }, Self::Visible { last_commit, .. }) => hardened >= last_commit,
            (Self::Visible { hardened, last_commit, .. }, _) => hardened >= last_commit,
            (Self::Hidden, _) => false,
        }
    }

    pub fn get_hardened_time(&self) -> Option<DateTimeValue> {
        match self {
            Self::Visible { hardened_time, .. } => *hardened_time,
            Self::Absent | Self::Hidden => None,
        }
    }
}

/// Opens up to `reader_count` connections to the replica `server_name`, from which the copy's start position comes.
/// Another replica may lag behind that position, and the changes in between would be in neither the copy nor the log.
pub fn open_readers(
    connection_string: &ConnectionString,
    server_name: &str,
    reader_count: usize,
) -> Result<Vec<Box<dyn Connection>>> {
    let mut readers: Vec<Box<dyn Connection>> = Vec::new();
    for _ in 0..reader_count * MAX_ATTEMPTS_PER_READER {
        let reader = TableReader::connect(connection_string)?;
        if reader.server.server_name == server_name {
            readers.push(Box::new(reader));
        }
        if readers.len() == reader_count {
            break;
        }
    }
    if readers.is_empty() {
        return Err(Error::transient(format!("new connections to the source reach another server than {server_name}"))
            .remedy("after a failover, run again; otherwise name one replica in the url"));
    }
    Ok(readers)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is `is_local`, the last commit, the hardened LSN, and the number of replicas in the group.
    fn parse_replicas(rows: &[[&str; 4]]) -> Secondaries {
        let build_record = |[is_local, last_commit, hardened, count]: &[&str; 4]| {
            let values = [*is_local, last_commit, hardened, "", count];
            Record(values.map(|value| (!value.is_empty()).then(|| value.to_owned())).into())
        };
        let records: Vec<_> = rows.iter().map(build_record).collect();
        Secondaries::parse(|name| if name == "replica" { &records } else { &[] }).unwrap()
    }

    #[test]
    fn every_replica_must_report_a_position_past_the_earlier_commit() {
        let earlier = parse_replicas(&[["1", "50", "", "3"], ["0", "", "60", "3"], ["0", "", "40", "3"]]);
        assert!(!earlier.has_hardened(&earlier));
        let busy = parse_replicas(&[["1", "90", "", "3"], ["0", "", "60", "3"], ["0", "", "70", "3"]]);
        assert!(busy.has_hardened(&earlier) && !busy.has_hardened(&busy));
        let disconnected = parse_replicas(&[["1", "50", "", "3"], ["0", "", "60", "3"], ["0", "", "", "3"]]);
        let not_joined = parse_replicas(&[["1", "50", "", "3"], ["0", "", "60", "3"]]);
        assert!(!disconnected.has_hardened(&earlier) && !not_joined.has_hardened(&earlier));
        assert!(parse_replicas(&[["1", "50", "", "1"]]).has_hardened(&earlier));
    }
}
