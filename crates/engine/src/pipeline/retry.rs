//! Decides what follows an error.
//!
//! Invariant: each immediate retry adds to `RecoveryState`, so no error is retried twice without a delay.

use nightload_core::model::TableName;
use nightload_core::{Error, ErrorKind};

use super::gap::GapScope;
use crate::apply::Screening;
use crate::config::OnGap;
use crate::sources::{Outages, find_failed_source};

/// What earlier errors have revealed. It outlives a connection.
#[derive(Debug, Clone, Default)]
pub struct RecoveryState {
    /// The tables whose log is given up until their next snapshot.
    pub gaps: GapScope,
    /// The source tables for which a `KeyGuard` has failed.
    pub irregular_tables: Vec<TableName>,
    /// The source tables in whose log there is DDL that may have changed rows.
    pub rewritten_tables: Vec<TableName>,
    /// The source tables whose key the next snapshot must check, after an `ErrorKind::ReusedKey`.
    pub reused_key_tables: Vec<TableName>,
    pub screening: Screening,
    /// The sources that the next session does not connect to.
    pub outages: Outages,
    /// A logged row is applied before the poll, and may fail for an outdated value in a polled table that it joins.
    /// If this is set, those tables are read in the same transaction as the log.
    pub reloads_polled_joins: bool,
}

impl RecoveryState {
    /// Has the next session go on without the source that has caused `error`.
    pub fn suspend_source(&mut self, error: &Error) {
        let Some(source_name) = find_failed_source(error) else { return };
        // Its gaps are found again once it is read.
        self.gaps.tables.retain(|table| table.source_name != source_name);
        self.outages.insert(source_name.to_owned(), error.clone());
    }
}

/// What the package file and the command allow.
#[derive(Debug, Clone, Copy, Default)]
pub struct RetrySettings {
    pub on_gap: OnGap,
    /// A table has `on_error = "quarantine"`, so screening can get past a row that the source still has.
    pub has_quarantine: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionState {
    /// The databases have not yet both answered, so a failure may be a mistake in the package file.
    FirstConnect,
    Connected,
    Reconnect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    /// Retry at once, with normalized key columns for the error's tables.
    NormalizeKeys,
    /// Retry at once, with a snapshot of the tables that lost changes.
    SnapshotTables,
    /// Retry at once, reconciling the error's tables.
    ReconcileTables,
    /// Retry at once, with a snapshot of the error's tables that keeps their logged changes.
    CheckKeys,
    /// Retry at once, testing each row before it is loaded.
    ScreenRows,
    /// Retry at once, without the one of several sources that has failed.
    SuspendSource,
    /// Retry after a delay.
    Backoff,
    Stop,
}

pub fn select_retry_policy(
    error: &Error,
    recovery: &RecoveryState,
    connection: ConnectionState,
    settings: RetrySettings,
) -> RetryPolicy {
    let RetrySettings { on_gap, has_quarantine } = settings;
    let has_new_irregular_table = || error.lost_tables.iter().any(|table| !recovery.irregular_tables.contains(table));
    let can_pass_row = !error.is_row_current || has_quarantine;
    match error.kind {
        ErrorKind::IrregularKey if has_new_irregular_table() => RetryPolicy::NormalizeKeys,
        ErrorKind::ReusedKey if error.lost_tables.iter().any(|table| !recovery.reused_key_tables.contains(table)) => {
            RetryPolicy::CheckKeys
        }
        ErrorKind::Gap if on_gap == OnGap::Reload && !recovery.gaps.covers(&error.lost_tables) => {
            RetryPolicy::SnapshotTables
        }
        ErrorKind::Rewritten if error.lost_tables.iter().all(|table| recovery.rewritten_tables.contains(table)) => {
            RetryPolicy::Backoff
        }
        ErrorKind::Rewritten => RetryPolicy::ReconcileTables,
        ErrorKind::InvalidData if can_pass_row && recovery.screening != Screening::AllRows => RetryPolicy::ScreenRows,
        _ if error.is_constraint_violation && has_quarantine && recovery.screening == Screening::Off => {
            RetryPolicy::ScreenRows
        }
        ErrorKind::Interrupted => RetryPolicy::Stop,
        _ if find_failed_source(error).is_some_and(|name| !recovery.outages.contains_key(name)) => {
            RetryPolicy::SuspendSource
        }
        ErrorKind::Transient if connection == ConnectionState::Connected => RetryPolicy::Backoff,
        // A server that is restarting refuses connections with errors of any kind.
        _ if connection == ConnectionState::Reconnect => RetryPolicy::Backoff,
        _ => RetryPolicy::Stop,
    }
}

#[cfg(test)]
mod tests {
    use super::ConnectionState::{Connected, FirstConnect, Reconnect};
    use super::RetryPolicy::{Backoff, NormalizeKeys, ScreenRows, SnapshotTables, Stop};
    use super::*;

    const RELOAD: RetrySettings = RetrySettings { on_gap: OnGap::Reload, has_quarantine: false };

    #[test]
    fn error_kind_and_connection_state_select_the_policy() {
        let cases = [
            (ErrorKind::Transient, [Stop, Backoff, Backoff]),
            (ErrorKind::Failed, [Stop, Stop, Backoff]),
            (ErrorKind::Setup, [Stop, Stop, Backoff]),
            (ErrorKind::Busy, [Stop, Stop, Backoff]),
            (ErrorKind::Fenced, [Stop, Stop, Backoff]),
            (ErrorKind::Interrupted, [Stop, Stop, Stop]),
            (ErrorKind::InvalidData, [ScreenRows, ScreenRows, ScreenRows]),
        ];
        for (kind, expected) in cases {
            let error = Error::new(kind, "cause");
            let actual = [FirstConnect, Connected, Reconnect]
                .map(|connection| select_retry_policy(&error, &RecoveryState::default(), connection, RELOAD));
            assert_eq!(actual, expected, "{kind:?}");
        }
    }

    #[test]
    fn gap_is_recovered_once_and_only_if_allowed() {
        let orders = TableName::new("shop", "orders");
        let table_gap = Error::gap([orders.clone()], "cause");
        let full_gap = Error::gap([], "cause");
        let mut recovery = RecoveryState::default();
        assert_eq!(select_retry_policy(&table_gap, &recovery, Connected, RetrySettings::default()), Stop);
        assert_eq!(select_retry_policy(&table_gap, &recovery, Connected, RELOAD), SnapshotTables);

        recovery.gaps.add_tables(&[orders]);
        assert_eq!(select_retry_policy(&table_gap, &recovery, Connected, RELOAD), Stop);
        assert_eq!(select_retry_policy(&full_gap, &recovery, Connected, RELOAD), SnapshotTables);

        recovery.gaps.add_tables(&[]);
        assert_eq!(select_retry_policy(&full_gap, &recovery, Connected, RELOAD), Stop);
    }

    #[test]
    fn one_of_several_sources_is_suspended_once() {
        let gap = Error::gap([TableName::new("app", "accounts").with_source_name("crm")], "cause");
        let mut recovery = RecoveryState::default();
        let settings = RetrySettings::default();
        assert_eq!(select_retry_policy(&gap, &recovery, Connected, RELOAD), SnapshotTables);
        assert_eq!(select_retry_policy(&gap, &recovery, Connected, settings), RetryPolicy::SuspendSource);

        recovery.suspend_source(&gap);
        assert_eq!(select_retry_policy(&gap, &recovery, Connected, settings), Stop);
    }

    #[test]
    fn key_is_normalized_once() {
        let orders = TableName::new("shop", "orders");
        let mut error = Error::new(ErrorKind::IrregularKey, "cause");
        error.lost_tables.push(orders.clone());
        let mut recovery = RecoveryState::default();
        assert_eq!(select_retry_policy(&error, &recovery, Connected, RELOAD), NormalizeKeys);

        recovery.irregular_tables.push(orders);
        assert_eq!(select_retry_policy(&error, &recovery, Connected, RELOAD), Stop);
    }

    #[test]
    fn rows_are_screened_only_while_that_can_help() {
        let cases = [
            (Screening::Off, false, ScreenRows),
            (Screening::Changes, false, ScreenRows),
            (Screening::AllRows, false, Stop),
            (Screening::Off, true, Stop),
        ];
        for (screening, is_row_current, expected) in cases {
            let mut error = Error::invalid_data("cause");
            error.is_row_current = is_row_current;
            let recovery = RecoveryState { screening, ..RecoveryState::default() };
            assert_eq!(select_retry_policy(&error, &recovery, Connected, RELOAD), expected, "{screening:?}");
        }
    }
}
