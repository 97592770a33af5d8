//! Pins format 1 of the stored records. A test that fails here needs a new format and a migration, not a new literal.

use nightload_core::model::TableName;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Checkpoint, Run, RunOutcome, SnapshotHeader};
use crate::plan::TableMetadata;

/// Asserts that `json` is parsed without loss, and written with the same names.
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned>(json: &str) -> T {
    let record: T = serde_json::from_str(json).unwrap();
    let expected: serde_json::Value = serde_json::from_str(json).unwrap();
    assert_eq!(serde_json::to_value(&record).unwrap(), expected);
    record
}

#[test]
fn checkpoint_keeps_its_names() {
    let checkpoint: Checkpoint = assert_round_trip(
        r#"{"package": "shop", "capture": "nightload_shop_0123456789",
            "position": {"label": "0/16B3748", "state": {"lsn": 23803720}},
            "clock": {"micros": 1, "tenths": 0}, "complete_until": {"micros": 2, "tenths": 0},
            "polled_at": {"micros": 3, "tenths": 0}, "loaded_at": {"micros": 4, "tenths": 5}, "last_run": 7,
            "binding": {"identity": "ab", "instance_ids": ["cd"], "capture": "nightload_shop_0123456789"},
            "has_bad_row": true}"#,
    );
    assert_eq!(checkpoint.clock.micros, 1);
    assert_eq!(checkpoint.last_run, 7);
}

#[test]
fn checkpoint_without_the_added_fields_is_readable() {
    let json = r#"{"package": "shop", "capture": "c", "position": null, "clock": {"micros": 0, "tenths": 0},
        "complete_until": null, "polled_at": null, "loaded_at": null, "last_run": 1}"#;
    let checkpoint: Checkpoint = serde_json::from_str(json).unwrap();
    assert_eq!(checkpoint.binding, None);
    assert!(!checkpoint.has_bad_row);
}

#[test]
fn run_keeps_its_names() {
    assert_round_trip::<Run>(
        r#"{"package": "shop", "run_id": 7, "command": "reload", "status": "failed",
            "started_at": "2026-01-02T03:04:05Z", "finished_at": "2026-01-02T03:04:06.5Z", "seconds": 1.5,
            "lag_seconds": 2.5, "from": "0/1", "to": "0/2",
            "tables": [{"source": "public.orders", "target": "orders",
                        "changes_read": 6, "inserted": 3, "updated": 2, "deleted": 1}],
            "error": "a cause", "remedy": "a remedy"}"#,
    );
}

#[test]
fn run_outcome_has_the_same_name_in_json_and_in_its_column() {
    for name in ["running", "ok", "failed", "gap", "interrupted"] {
        let outcome: RunOutcome = assert_round_trip(&format!("\"{name}\""));
        assert_eq!(outcome.as_str(), name);
    }
}

#[test]
fn snapshot_header_keeps_its_names() {
    assert_round_trip::<SnapshotHeader>(
        r#"{"table": {"schema": "dw", "name": "nightload_work_orders_0123456789"}, "fingerprint": "ab",
            "base": {"label": "12", "state": 12}}"#,
    );
}

#[test]
fn table_metadata_keeps_its_names() {
    assert_round_trip::<(TableName, TableMetadata)>(
        r#"[{"schema": "dw", "name": "orders"},
            {"source": {"schema": "public", "name": "orders"}, "is_ours": true, "is_dated": true,
             "joined_by": [{"schema": "dw", "name": "sales"}], "suspended_at": {"micros": 1, "tenths": 0},
             "structure": {"key": "id"}, "logic": "ab",
             "columns": [{"name": "id", "source": "order_id", "id": 1, "native": "integer", "is_declared": true}],
             "newest_column": 3, "helpers": [{"schema": "dw", "name": "nightload_ahead_orders_0123456789"}],
             "lineage": {"unbroken": [["a cause", "a token"]],
                         "rewritten": [{"of": "id", "storage": "1", "definition": "2"}],
                         "attached": ["3"], "storage": "4"},
             "cursor": "2026-01-02 03:04:05",
             "named_columns": {"note": {"present": {"id": 2}}, "old_note": "dropped"},
             "cursor_tokens": ["5"], "pending_backfill": ["total"], "lookups": {"customer_sk": "cd"},
             "null_members": [-1], "has_irregular_keys": true,
             "key_equality": {"collations": ["C"], "checks_spelling": true}}]"#,
    );
}
