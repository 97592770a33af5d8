//! The views that describe a database's secondary replica or mirror.

use super::Contents;
use crate::cdc::Lsn;
use crate::exec::Session;
use crate::value::Value::Null;
use crate::value::row;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum SecondaryKind {
    AvailabilityReplica,
    Mirror,
}

#[derive(Clone, Copy)]
pub struct Secondary {
    pub kind: SecondaryKind,
    /// The last commit that it hardened, and the time, if it is down.
    pub stopped_at: Option<(Lsn, i64)>,
}

pub fn build_contents(session: &Session, view: &str) -> Option<Contents> {
    if session.server.is_azure() || !view.starts_with("sys.dm_hadr_") && view != "sys.database_mirroring" {
        return None;
    }
    let database = &session.database;
    let secondary = database.settings.lock().secondary;
    let (last_commit, now) = (database.log.lock().last, session.server.now());
    let (hardened, hardened_time) = secondary.and_then(|it| it.stopped_at).unwrap_or((last_commit, now));
    let (last_commit, hardened) = (last_commit.0 as i64, hardened.0 as i64);
    let group_id = database.guid.to_vec();
    let (kind, heading, rows) = match view {
        "sys.database_mirroring" => (
            SecondaryKind::Mirror,
            "database_id int, mirroring_guid uniqueidentifier, mirroring_end_of_log_lsn bigint, \
             mirroring_replication_lsn bigint",
            vec![row![database.id, group_id, last_commit, hardened]],
        ),
        "sys.dm_hadr_availability_replica_states" => (
            SecondaryKind::AvailabilityReplica,
            "group_id uniqueidentifier, is_local bit",
            vec![row![group_id.clone(), true], row![group_id, false]],
        ),
        "sys.dm_hadr_database_replica_states" => (
            SecondaryKind::AvailabilityReplica,
            "database_id int, group_id uniqueidentifier, is_local bit, last_commit_lsn bigint, \
             last_hardened_lsn bigint, last_commit_time datetime",
            vec![
                row![database.id, group_id.clone(), true, last_commit, Null, now],
                row![database.id, group_id, false, hardened, hardened + 1, hardened_time],
            ],
        ),
        _ => return None,
    };
    Some((heading, if secondary.is_some_and(|it| it.kind == kind) { rows } else { Vec::new() }))
}
