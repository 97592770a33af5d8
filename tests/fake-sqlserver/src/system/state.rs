//! The views that describe the server, its databases and their jobs.

use std::sync::Arc;

use super::{Contents, SecondaryKind, rows};
use crate::error::Result;
use crate::exec::Session;
use crate::server::Database;
use crate::value::Value::Null;
use crate::value::bytes::to_variant;
use crate::value::time::SECOND;
use crate::value::{IntoValue, Kind, Row, row};

pub fn contents(session: &mut Session, view: &str) -> Result<Option<Contents>> {
    let (server, database) = (session.server.clone(), session.database.clone());
    let databases = server.databases.lock().clone();
    let settings = || databases.iter().map(|database| (database, database.settings.lock().clone()));
    Ok(Some(match view {
        "sys.databases" => (
            "name sysname, database_id int, compatibility_level tinyint, collation_name sysname, is_cdc_enabled bit, \
             snapshot_isolation_state tinyint, snapshot_isolation_state_desc nvarchar(60), is_read_committed_snapshot_on bit, \
             log_reuse_wait_desc nvarchar(60), recovery_model_desc nvarchar(60), state tinyint, state_desc nvarchar(60), \
             is_read_only bit, is_published bit, replica_id uniqueidentifier, group_database_id uniqueidentifier, \
             containment tinyint, create_date datetime",
            rows!(
                settings(),
                |(it, set)| &it.name,
                it.id,
                110,
                it.collation.name,
                set.cdc,
                set.snapshot_isolation,
                if set.snapshot_isolation { "ON" } else { "OFF" },
                set.read_committed_snapshot,
                if it.log.lock().unread.is_empty() { "NOTHING" } else { "REPLICATION" },
                set.recovery_model.as_deref().unwrap_or("FULL"),
                0,
                "ONLINE",
                false,
                false,
                set.secondary.filter(|it| it.kind == SecondaryKind::AvailabilityReplica).map(|_| it.guid.to_vec()),
                Null,
                set.is_contained,
                it.created_at
            ),
        ),
        "sys.database_files" => {
            let max_page_count = database.settings.lock().max_page_count.unwrap_or(-1);
            let files = vec![row![&database.name, 0, 1, max_page_count, 1], row!["log", 1, 1, -1, 1]];
            ("name sysname, type tinyint, size int, max_size int, growth int", files)
        }
        "sys.database_recovery_status" => (
            "database_id int, database_guid uniqueidentifier, family_guid uniqueidentifier, recovery_fork_guid uniqueidentifier",
            rows!(settings(), |(it, set)| it.id, it.guid.to_vec(), it.guid.to_vec(), set.recovery_fork.to_vec()),
        ),
        "sys.change_tracking_databases" => (
            "database_id int, is_auto_cleanup_on tinyint, retention_period int, retention_period_units tinyint, \
             retention_period_units_desc nvarchar(60)",
            rows!(
                settings().filter_map(|(it, set)| Some((it.id, set.tracking?))),
                |(id, (count, unit))| id,
                1,
                count,
                ["MINUTES", "HOURS", "DAYS"].iter().position(|known| *known == unit).map(|at| at + 1),
                unit
            ),
        ),
        "sys.configurations" => {
            let (configured, in_use) = *server.text_repl_size.lock();
            let variant = |size: i64| to_variant(&size.into_value(), Kind::Int.into());
            let row = row![1536, "max text repl size (B)", variant(configured)?, variant(in_use)?];
            ("configuration_id int, name nvarchar(35), value sql_variant, value_in_use sql_variant", vec![row])
        }
        "sys.dm_tran_commit_table" => {
            crate::tracking::current_version(session, &database)?;
            let rows = session.sqlite.rows(&format!("SELECT version, time FROM {}.commits", database.data.alias))?;
            ("commit_ts bigint, commit_time datetime", rows)
        }
        "sys.dm_tran_active_transactions" | "sys.dm_tran_database_transactions" => (
            "transaction_id bigint, database_id int, transaction_begin_time datetime, transaction_type int",
            rows!(
                settings().flat_map(|(it, set)| set.writers.into_iter().map(|writer| (it.id, writer))),
                |(database, (session, began))| session,
                database,
                began,
                1
            ),
        ),
        "sys.dm_exec_connections" => (
            "session_id int, num_reads int, num_writes int",
            rows!(server.traffic.lock().clone(), |(id, traffic)| id % 32_768, traffic.read_count, traffic.write_count),
        ),
        "sys.dm_exec_requests" => {
            let mut running = server.traffic.lock().clone();
            running.retain(|_, traffic| traffic.read_count > traffic.write_count);
            ("session_id smallint, wait_type nvarchar(60)", rows!(running.into_keys(), |id| id % 32_768, Null))
        }
        "sys.dm_cdc_errors" => (
            "session_id int, phase_number int, entry_time datetime, error_number int, error_severity int, error_state int, \
             error_message nvarchar(1024)",
            rows!(database.job.lock().errors.clone(), |(time, error)| 1, 7, time, error.number, 16, 1, error.message),
        ),
        "sys.dm_cdc_log_scan_sessions" => scans(&database),
        "dbo.cdc_jobs" => jobs(&databases),
        "cdc.cdc_jobs" if server.is_azure() => jobs(&[database]),
        "dbo.restorehistory" => {
            let restores = settings().flat_map(|(it, set)| set.restores.into_iter().map(|time| (&it.name, time)));
            let heading = "restore_history_id int, restore_date datetime, destination_database_name sysname, restore_type char(1)";
            (heading, rows!((1..).zip(restores), |(id, (name, time))| id, time, name, "D"))
        }
        _ => return Ok(None),
    }))
}

fn scans(database: &Database) -> Contents {
    let job = database.job.lock();
    let mut rows: Vec<Row> = rows!(
        &job.scans,
        |scan| scan.id,
        scan.start,
        (!scan.is_active).then_some(scan.end),
        (scan.end - scan.start) / SECOND,
        "Done",
        scan.failed,
        scan.transactions,
        scan.last_commit.map(|it| it.1),
        scan.last_commit.map_or(0, |it| (scan.end - it.1) / SECOND),
        scan.empty_scans,
        scan.failed,
        Null,
        scan.log_record_count,
        0
    );
    if let (Some(first), Some(last)) = (job.scans.front(), job.scans.back()) {
        let transactions: usize = job.scans.iter().map(|scan| scan.transactions).sum();
        let empty: i64 = job.scans.iter().map(|scan| scan.empty_scans).sum();
        let (errors, commit) = (job.errors.len(), job.scans.iter().rev().find_map(|scan| Some(scan.last_commit?.1)));
        rows.push(row![
            0,
            first.start,
            last.end,
            0,
            "Aggregate",
            errors,
            transactions,
            commit,
            0,
            empty,
            errors,
            Null,
            0,
            0
        ]);
    }
    let heading = "session_id int, start_time datetime, end_time datetime, duration bigint, scan_phase nvarchar(200), \
        error_count int, tran_count bigint, last_commit_time datetime, latency int, empty_scan_count int, \
        failed_sessions_count int, current_lsn nvarchar(23), log_record_count bigint, command_count bigint";
    (heading, rows)
}

pub fn jobs(databases: &[Arc<Database>]) -> Contents {
    let rows = databases.iter().filter(|database| database.settings.lock().cdc).flat_map(|database| {
        let job = database.job.lock();
        let capture =
            row![database.id, "capture", job.max_transactions, 10, true, job.polling_seconds.unwrap_or(5), 0, 0];
        [capture, row![database.id, "cleanup", 0, 0, false, 0, job.retention_minutes, 5000]]
    });
    let heading = "database_id int, job_type nvarchar(20), maxtrans int, maxscans int, continuous bit, \
        pollinginterval bigint, retention bigint, threshold bigint";
    (heading, rows.collect())
}
