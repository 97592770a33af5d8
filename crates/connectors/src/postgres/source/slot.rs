//! Inspects, copies and advances the replication slot.
//!
//! Invariant: log is released only after the warehouse has committed it. Until then either the slot keeps its position,
//! or its backup slot does, which replaces it if that commit never happens.

use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use bytesize::ByteSize;
use nightload_core::connector::CaptureHealth;
use nightload_core::{Error, ErrorKind, Result};

use super::position::{Lsn, PostgresPosition};
use crate::postgres::client::{Postgres, quote_text};

/// Less log than this is not worth a slice, or a replacement of the slot.
pub const MIN_SLICE_BYTES: u64 = 4 << 20;
const RETAINED_BYTES_WARNING: i64 = 16 << 30;

pub const CURRENT_LSN: &str =
    "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";
pub const SYSTEM_ID: &str =
    "(SELECT system_identifier || '/' || oid FROM pg_control_system(), pg_database WHERE datname = current_database())";

pub struct Slot {
    pub name: String,
    pub confirmed: Lsn,
    pub restart: Lsn,
    status: String,
    safe_bytes: Option<i64>,
    current: Lsn,
    pub system: String,
}

fn get_backup_slot_name(name: &str) -> String {
    format!("{name}_kept")
}

/// A condition on `pg_replication_slots` for the slot and its backup slot.
pub fn build_slot_filter(name: &str) -> String {
    format!(
        "slot_name IN ({}, {}) AND database = current_database()",
        quote_text(name),
        quote_text(&get_backup_slot_name(name))
    )
}

/// Returns the `FROM` clause for the one of these two slots that retains the most log.
fn build_oldest_slot_source(name: &str) -> String {
    format!(
        "FROM pg_replication_slots s WHERE {} AND wal_status <> 'lost' AND confirmed_flush_lsn IS NOT NULL
         AND to_jsonb(s) ->> 'invalidation_reason' IS NULL ORDER BY confirmed_flush_lsn, slot_name DESC LIMIT 1",
        build_slot_filter(name)
    )
}

/// `None` also for a slot that has been invalidated.
pub fn find_slot(postgres: &mut Postgres, name: &str) -> Result<Option<Slot>> {
    let rows = postgres.query(&format!(
        "SELECT confirmed_flush_lsn, restart_lsn, wal_status, safe_wal_size, {CURRENT_LSN}, {SYSTEM_ID}, slot_name {}",
        build_oldest_slot_source(name)
    ))?;
    let Some(row) = rows.first() else { return Ok(None) };
    Ok(Some(Slot {
        name: row.get_text(6).to_owned(),
        confirmed: row.parse(0)?,
        restart: row.parse(1)?,
        status: row.get_text(2).to_owned(),
        safe_bytes: row.parse_optional(3)?,
        current: row.parse(4)?,
        system: row.get_text(5).to_owned(),
    }))
}

pub fn require_slot(postgres: &mut Postgres, name: &str) -> Result<Slot> {
    find_slot(postgres, name)?
        .ok_or_else(|| Error::gap([], format!("the replication slot {name} is gone, or has lost its log")))
}

pub fn require_not_past(confirmed: Lsn, from: &PostgresPosition) -> Result<()> {
    if confirmed <= from.lsn {
        return Ok(());
    }
    let cause = format!(
        "the replication slot is at {confirmed}, past the warehouse's {}: it was advanced or made again, or the warehouse was restored",
        from.lsn
    );
    Err(Error::gap([], cause))
}

/// `pinned` is the slot's position from before `from` was read, if a loader may have advanced it since.
pub fn check_health(
    postgres: &mut Postgres,
    name: &str,
    pinned: Option<Lsn>,
    from: &PostgresPosition,
) -> Result<CaptureHealth> {
    let slot = require_slot(postgres, name)?;
    if slot.system != from.system {
        return Err(Error::gap([], "the source is not the database that was loaded: it was restored or made again"));
    }
    if slot.current < from.get_upper_bound() {
        let cause = format!(
            "the source's log ends at {}, before the warehouse's {}: it was restored",
            slot.current,
            from.get_upper_bound()
        );
        return Err(Error::gap([], cause));
    }
    require_not_past(pinned.unwrap_or(slot.confirmed), from)?;
    let retained = slot.current.0.saturating_sub(slot.restart.0) as i64;
    let size = |bytes: i64| ByteSize(bytes.max(0) as u64);
    let warning = match slot.safe_bytes {
        _ if slot.status == "unreserved" => {
            Some("the source is about to remove log that is not loaded; run now".to_owned())
        }
        Some(safe_bytes) if safe_bytes < retained / 2 => Some(format!(
            "the source will remove log that is not loaded after {} more; run now, or raise max_slot_wal_keep_size",
            size(safe_bytes)
        )),
        None if retained > RETAINED_BYTES_WARNING => Some(format!(
            "the slot {name} keeps {} of log on the source's disk, without limit; run now",
            size(retained)
        )),
        _ => None,
    };
    Ok(CaptureHealth {
        retention_left_bytes: slot.safe_bytes,
        retained_bytes: Some(retained),
        warnings: warning.into_iter().collect(),
        ..CaptureHealth::default()
    })
}

/// Retries `attempt` while a dead or closing connection still holds the slot.
pub fn retry_while_busy<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let backoff = ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(100);
    attempt.retry(backoff).when(|error| error.kind == ErrorKind::Transient).call()
}

/// Makes a copy that lasts as long as the connection, and returns its name and where it starts.
///
/// A pooler keeps the server session, and with it the copy, unless its client disconnects inside a transaction. So
/// behind one, a transaction stays open until [`drop_temporary_copy`] or [`replace_slot`].
pub fn create_temporary_copy(postgres: &mut Postgres, name: &str) -> Result<(String, Lsn)> {
    if postgres.is_pooled {
        postgres.execute("BEGIN")?;
    }
    let copy = create_copy(postgres, name);
    if copy.is_err() {
        end_pooled_transaction(postgres)?;
    }
    copy
}

/// `ROLLBACK` also works after an error, and does not undo what was done to slots.
fn end_pooled_transaction(postgres: &mut Postgres) -> Result<()> {
    if postgres.is_pooled { postgres.execute("ROLLBACK") } else { Ok(()) }
}

fn create_copy(postgres: &mut Postgres, name: &str) -> Result<(String, Lsn)> {
    let copied = postgres.query_results(&format!(
        "SELECT copy.* FROM (SELECT slot_name {0}) AS original,
             pg_copy_logical_replication_slot(original.slot_name, ('nightload_read_' || pg_backend_pid())::name, true) AS copy;
         SELECT confirmed_flush_lsn {0}",
        build_oldest_slot_source(name)
    ));
    // The copy fails, or is ahead, if a loader moves the slot at that moment; the next health check names any other
    // cause.
    let copied = copied
        .map_err(|error| if error.kind == ErrorKind::Failed { Error::transient(error.cause) } else { error })?
        .concat();
    if let [copy, original] = &copied[..]
        && copy.parse::<Lsn>(1)? <= original.parse(0)?
    {
        return Ok((copy.get_text(0).to_owned(), copy.parse(1)?));
    }
    for copy in copied.iter().filter(|row| row.get_optional(1).is_some()) {
        drop_copy(postgres, copy.get_text(0))?;
    }
    Err(Error::transient(format!("the replication slot {name} changed while it was being copied")))
}

pub fn drop_temporary_copy(postgres: &mut Postgres, copy: &str) -> Result<()> {
    // After an error, the server has dropped the session's temporary slots.
    if postgres.client.get_sqlstate().is_none() {
        drop_copy(postgres, copy)?;
    }
    end_pooled_transaction(postgres)
}

fn drop_copy(postgres: &mut Postgres, copy: &str) -> Result<()> {
    postgres.execute(&format!("SELECT pg_drop_replication_slot(slot_name) {}", build_slot_source(copy)))
}

/// PostgreSQL 18 only sends a warning when it skips changes because the publication is missing.
pub fn require_no_skipped_changes(postgres: &mut Postgres) -> Result<()> {
    match postgres.client.take_notices().into_iter().find(|notice| notice.contains("publication")) {
        Some(notice) => Err(Error::gap([], format!("the source left changes out: {}", notice.trim()))),
        None => Ok(()),
    }
}

/// Releases the log before `to`, which the warehouse has committed.
pub fn advance_slot(postgres: &mut Postgres, name: &str, to: Lsn) -> Result<()> {
    let slot = build_slot_source(name);
    let backup_slot = build_slot_source(&get_backup_slot_name(name));
    let sql = format!(
        "SELECT pg_copy_logical_replication_slot(slot_name, '{name}') {backup_slot} AND NOT EXISTS (SELECT {slot});
         SELECT pg_drop_replication_slot(slot_name) {backup_slot} AND EXISTS (SELECT {slot} AND confirmed_flush_lsn <= '{to}');
         {}; {}",
        build_advance(&get_backup_slot_name(name), to),
        build_advance(name, to)
    );
    retry_while_busy(|| postgres.execute(&sql))
}

/// Makes the slot the backup slot, and `copy`, which has been read up to `to`, the slot. Advancing the slot would read
/// all of its log twice more, so `advance_slot` does that only where this is not possible.
pub fn replace_slot(postgres: &mut Postgres, name: &str, copy: &str, to: Lsn) -> Result<()> {
    let slot = build_slot_source(name);
    let backup_slot = build_slot_source(&get_backup_slot_name(name));
    let temporary_copy = build_slot_source(copy);
    // The new slot is no failover slot until `advance_slot` has made it one, which a pooler may not allow.
    let may_be_synchronized = if postgres.is_pooled {
        "true"
    } else {
        "EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')"
    };
    let is_possible = format!(
        "SELECT {temporary_copy} AND confirmed_flush_lsn <= '{to}' AND NOT EXISTS (SELECT {backup_slot})
         AND EXISTS (SELECT {slot} AND '{to}' - confirmed_flush_lsn > {MIN_SLICE_BYTES} AND NOT active
                     AND (to_jsonb(s) ->> 'failover' IS DISTINCT FROM 'true' OR NOT {may_be_synchronized}))
         AND (SELECT count(*) FROM pg_replication_slots) < current_setting('max_replication_slots')::int"
    );
    if postgres.query(&is_possible)?.is_empty() {
        return drop_temporary_copy(postgres, copy);
    }
    postgres.execute(&format!(
        "{}; SELECT pg_copy_logical_replication_slot('{name}', '{}'); SELECT pg_drop_replication_slot('{name}');
         SELECT pg_copy_logical_replication_slot('{copy}', '{name}', false); SELECT pg_drop_replication_slot('{copy}')",
        build_advance(copy, to),
        get_backup_slot_name(name)
    ))?;
    end_pooled_transaction(postgres)
}

pub fn build_slot_source(name: &str) -> String {
    format!("FROM pg_replication_slots s WHERE slot_name = {}", quote_text(name))
}

/// One call frees the log only up to the first restart point that it meets; a second frees the rest.
fn build_advance(name: &str, to: Lsn) -> String {
    let call = format!("SELECT pg_replication_slot_advance(slot_name, '{to}') {}", build_slot_source(name));
    format!(
        "{call} AND confirmed_flush_lsn < '{to}'; {call} AND '{to}' - restart_lsn > {MIN_SLICE_BYTES} AND confirmed_flush_lsn = '{to}'"
    )
}
