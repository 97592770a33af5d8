//! Reads a backlog in slices through the SQL functions, from a temporary copy of the slot. The functions are several
//! times faster than the replication stream, which sends each message on its own.
//!
//! Invariant: reading consumes only the copy, never the slot itself.

use std::time::Duration;

use nightload_core::Result;
use nightload_core::connector::BatchPreference;
use nightload_core::model::Cell;
use nightload_core::sql::join_list;

use super::decode::Decoder;
use super::position::Lsn;
use super::slot::{self, MIN_SLICE_BYTES};
use crate::postgres::client::{PARTITION_TREE, Postgres, quote_text};

/// The server builds a whole slice before it sends the first row, so a backlog is split for the warehouse to start
/// early. These are the shares of the first slice, and of each later one under `BatchPreference::Balanced`.
const FIRST_SLICE_PERCENT: u64 = 35;
const LATER_SLICE_PERCENT: u64 = 40;
/// The share of the first slice where the warehouse is the slower side, so that it gains most from an early start.
const FIRST_OF_LARGE_SLICES_PERCENT: u64 = 30;
const DEFAULT_MAX_SLICE_BYTES: u64 = 256 << 20;
/// Each slice reads the log again from the slot's restart point, at a quarter of the cost of decoding it, and stays at
/// least half as long as that. With more than this to read again, the stream is cheaper.
const MAX_SLICE_BYTES: u64 = 1 << 30;

/// How often the sink is offered a boundary while the server builds a slice.
const BOUNDARY_INTERVAL: Duration = Duration::from_millis(5);

/// The output of a slice is seldom several times its log, unless that has compressed values, which can be 250 times.
const MAX_EXPANSION_FACTOR: u64 = 8;
const MAX_TEMP_FILE_BYTES: u64 = 2 << 30;
/// Less log than this is not worth a replication connection, whatever its values.
const NEGLIGIBLE_LOG_BYTES: u64 = 1 << 20;
const CONFIGURATION_LIMIT_EXCEEDED: &str = "53400";
const DISK_FULL: &str = "53100";

/// Whether a read may end early, for the stream to take over.
#[derive(Clone, Copy, PartialEq)]
pub enum SliceLimits {
    Enforced,
    Ignored,
}

/// What the slices so far have covered.
#[derive(Clone, Copy, Default)]
struct Progress {
    read_bytes: u64,
    /// From the slot's restart point to the end of the last slice. The next one reads this log again.
    reread_bytes: u64,
    /// The last slice had no commit: the log is that of a long transaction, or of other tables.
    is_slice_empty: bool,
}

/// How much log the next slice covers.
fn choose_slice_bytes(backlog_bytes: u64, progress: Progress, preference: BatchPreference, is_urgent: bool) -> u64 {
    let limit_size = |bytes: u64| bytes.clamp(MIN_SLICE_BYTES, DEFAULT_MAX_SLICE_BYTES);
    let get_share = |percent: u64| backlog_bytes.div_ceil(100) * percent;
    let [first_bytes, later_bytes] = [FIRST_SLICE_PERCENT, LATER_SLICE_PERCENT].map(get_share);
    if is_urgent {
        return limit_size(progress.read_bytes.min(first_bytes));
    }
    if progress.read_bytes == 0 {
        return limit_size(match preference {
            BatchPreference::Single => backlog_bytes,
            BatchPreference::Balanced => first_bytes,
            BatchPreference::Large => get_share(FIRST_OF_LARGE_SLICES_PERCENT),
        });
    }
    if progress.is_slice_empty {
        return (progress.reread_bytes * 4).clamp(limit_size(backlog_bytes), MAX_SLICE_BYTES);
    }
    let min_bytes = if preference == BatchPreference::Balanced { later_bytes } else { backlog_bytes };
    (progress.reread_bytes / 2).clamp(limit_size(min_bytes), MAX_SLICE_BYTES)
}

/// SQL for whether the login may set `temp_file_limit`.
fn build_privilege_test(postgres: &Postgres) -> &'static str {
    if postgres.client.get_server_version() >= 150_000 {
        "has_parameter_privilege('temp_file_limit', 'SET')"
    } else {
        "current_setting('is_superuser')::bool"
    }
}

/// Whether slices of the slot `name` have a bound on their temporary files: `temp_file_limit` is or can be set, the
/// backlog is negligible, or no published table can have compressed values.
pub fn has_bounded_size(postgres: &mut Postgres, name: &str) -> Result<bool> {
    let sql = format!(
        "SELECT CASE WHEN current_setting('temp_file_limit') <> '-1' OR {} THEN true
         WHEN (SELECT {} - min(restart_lsn) FROM pg_replication_slots WHERE {}) < {NEGLIGIBLE_LOG_BYTES} THEN true
         ELSE NOT EXISTS (
             SELECT FROM (SELECT prrelid AS oid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
                          WHERE pubname = {}) AS requested
             CROSS JOIN {PARTITION_TREE} JOIN pg_class leaf ON leaf.oid = tree.relid WHERE leaf.reltoastrelid <> 0) END",
        build_privilege_test(postgres),
        slot::CURRENT_LSN,
        slot::build_slot_filter(name),
        quote_text(name)
    );
    Ok(postgres.query_row(&sql)?.is_true(0))
}

/// SQL for a condition that is always true, and lowers `temp_file_limit` for a slice of `log_bytes` if the login may.
/// As an uncorrelated subquery, it is evaluated before the scan.
fn build_limit_condition(postgres: &Postgres, log_bytes: u64) -> String {
    let limit_kilobytes = (log_bytes.max(MIN_SLICE_BYTES) * MAX_EXPANSION_FACTOR).min(MAX_TEMP_FILE_BYTES) >> 10;
    format!(
        "(SELECT count(set_config('temp_file_limit', least(nullif(setting::bigint, -1), {limit_kilobytes})::text, true))
          FROM pg_settings WHERE name = 'temp_file_limit' AND {}) >= 0",
        build_privilege_test(postgres)
    )
}

/// Reads until the decoder has finished. With `Limits::Enforced`, it also ends where the stream would be cheaper, or
/// where a slice needs too much temporary space; the server has then dropped `copy`.
pub fn read_slices(
    postgres: &mut Postgres,
    copy: &str,
    options: &[(&str, String)],
    decoder: &mut Decoder<'_>,
    limits: SliceLimits,
) -> Result<()> {
    let options = join_list(options, |(key, value)| format!("'{key}', {}", quote_text(value)));
    let start = decoder.get_reached_lsn();
    let backlog_bytes = decoder.get_end_lsn().0.saturating_sub(start.0);
    let request_slice = |postgres: &mut Postgres, decoder: &Decoder<'_>, progress: Progress| {
        let size =
            choose_slice_bytes(backlog_bytes, progress, decoder.get_batch_preference(), decoder.prefers_low_latency());
        let from = decoder.get_reached_lsn();
        let until = Lsn(from.0 + size).min(decoder.get_end_lsn());
        let log_bytes = until.0.saturating_sub(from.0) + progress.reread_bytes;
        let condition = match limits {
            SliceLimits::Enforced => build_limit_condition(postgres, log_bytes),
            SliceLimits::Ignored => "true".to_owned(),
        };
        let changes = format!(
            "SELECT data FROM pg_logical_slot_get_binary_changes('{copy}', '{until}', NULL, {options}) WHERE {condition}"
        );
        postgres.start_copy_out(&changes).map(|()| until)
    };
    let mut requested_end = Some(request_slice(postgres, decoder, Progress::default())?);
    while let Some(until) = requested_end.take() {
        let previous_end = decoder.get_reached_lsn();
        let result = postgres.finish_copy_out(&mut |row| match row.cell(0) {
            Cell::Value(message) => decoder.decode_message(message).map(drop),
            _ => Ok(()),
        });
        // The slice is built before its first row is sent, so the decoder has seen none of it.
        let is_out_of_space = matches!(postgres.client.get_sqlstate(), Some(CONFIGURATION_LIMIT_EXCEEDED | DISK_FULL));
        match result {
            Err(error) if is_out_of_space && limits == SliceLimits::Enforced => {
                log::debug!("streaming the rest of the log: {}", error.cause);
                return Ok(());
            }
            Err(error) if is_out_of_space => {
                return Err(error.remedy(
                    "allow a replication connection (connect directly, with room in max_wal_senders), \
                     or give the source login more temporary space (temp_file_limit)",
                ));
            }
            result => result?,
        }
        slot::require_no_skipped_changes(postgres)?;
        let is_slice_empty = decoder.get_reached_lsn() == previous_end;
        decoder.advance_to(until)?;
        if !decoder.is_finished {
            // The server builds the next slice while this one is applied.
            let reread_bytes = until.0.saturating_sub(slot::require_slot(postgres, copy)?.restart.0);
            let continues = reread_bytes <= MAX_SLICE_BYTES || limits == SliceLimits::Ignored;
            let progress = Progress { read_bytes: until.0 - start.0, reread_bytes, is_slice_empty };
            requested_end = continues.then(|| request_slice(postgres, decoder, progress)).transpose()?;
            decoder.report_boundary(true)?;
            while continues && !postgres.client.wait_for_reply(BOUNDARY_INTERVAL)? {
                decoder.report_boundary(true)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEBIBYTE: u64 = 1 << 20;

    fn count_slices(preference: BatchPreference, is_slice_empty: bool) -> usize {
        let backlog_bytes = 200 * MEBIBYTE;
        let mut progress = Progress::default();
        let mut slice_count = 0;
        while progress.read_bytes < backlog_bytes {
            let read_bytes = progress.read_bytes + choose_slice_bytes(backlog_bytes, progress, preference, false);
            progress = Progress { read_bytes, reread_bytes: read_bytes, is_slice_empty };
            slice_count += 1;
        }
        slice_count
    }

    #[test]
    fn a_slower_sink_gets_fewer_slices() {
        let preferences = [BatchPreference::Balanced, BatchPreference::Large, BatchPreference::Single];
        assert_eq!(preferences.map(|preference| count_slices(preference, false)), [3, 2, 1]);
    }

    #[test]
    fn a_long_transaction_takes_two_slices() {
        assert_eq!(count_slices(BatchPreference::Balanced, true), 2);
    }
}
