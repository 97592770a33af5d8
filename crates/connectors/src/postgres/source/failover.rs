//! Slot synchronisation, from PostgreSQL 17 on: keeps the slot usable on a standby that is promoted.
//!
//! Invariant: nothing is loaded that a standby in `synchronized_standby_slots` lacks. The server enforces that only for
//! a failover slot, which the temporary copies that are read cannot be.

use std::time::{Duration, Instant};

use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::position::Lsn;
use super::slot;
use crate::postgres::client::Postgres;

pub const MIN_SERVER_VERSION: i32 = 170_000;
/// SQL for whether loading has to wait for standbys.
pub const HAS_SYNCHRONIZED_STANDBYS: &str =
    "current_setting('synchronized_standby_slots', true) <> '' AND NOT pg_is_in_recovery()";

const STANDBY_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Waits until every synchronised standby has flushed the log up to `lsn`, if the slot `name` exists.
pub fn wait_for_standbys(postgres: &mut Postgres, name: &str, lsn: Lsn) -> Result<()> {
    let sql = format!(
        "SELECT listed[1] FROM regexp_matches(lower(current_setting('synchronized_standby_slots')), '\\w+', 'g') AS listed
         WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = listed[1] AND restart_lsn >= '{lsn}')
         AND EXISTS (SELECT FROM pg_replication_slots WHERE {})",
        slot::build_slot_filter(name)
    );
    let started = Instant::now();
    loop {
        let lagging_slots = postgres.query(&sql)?;
        if lagging_slots.is_empty() {
            return Ok(());
        }
        if started.elapsed() > STANDBY_TIMEOUT {
            let names = join_list(&lagging_slots, |row| row.get_text(0).to_owned());
            let cause = format!("the standby of the slot {names} in synchronized_standby_slots has not reached {lsn}");
            return Err(Error::transient(cause).remedy("start that standby, or remove its slot from the setting"));
        }
        sleep_unless_cancelled(POLL_INTERVAL.max(started.elapsed() / 10))?;
    }
}

/// Whether the slot `name` could be a failover slot and is not. A copy of a slot does not inherit the flag.
pub fn lacks_failover_flag(postgres: &mut Postgres, name: &str) -> Result<bool> {
    if postgres.client.get_server_version() < MIN_SERVER_VERSION {
        return Ok(false);
    }
    let sql =
        format!("SELECT {} AND NOT failover AND NOT active AND NOT pg_is_in_recovery()", slot::build_slot_source(name));
    Ok(!postgres.query(&sql)?.is_empty())
}

/// `replication` is a replication connection, as there is no SQL function for this.
pub fn set_failover_flag(replication: &mut Postgres, name: &str) -> Result<()> {
    slot::retry_while_busy(|| replication.execute(&format!("ALTER_REPLICATION_SLOT {name} (FAILOVER true)")))
}
