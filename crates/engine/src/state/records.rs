//! The records that are stored as JSON.
//!
//! Invariant: every JSON name is explicit and belongs to `FORMAT_VERSION`, so renaming a Rust field changes no stored
//! state. `format_tests` pins the names. A field that is added within a format must have a default.

use std::collections::BTreeMap;

use jiff::Timestamp;
use nightload_core::model::{DateTimeValue, Position, RowCounts, SourceGroup, TableName};
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::binding::Binding;
use crate::plan::{Model, TableMetadata, Target};

/// Stored with each checkpoint, and valid for all records of its package.
pub const FORMAT_VERSION: i64 = 1;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(rename = "package")]
    pub package: String,
    /// The name of the capture objects, which distinguishes packages that have the same name.
    #[serde(rename = "capture")]
    pub capture: String,
    /// `None` until the first load has ended, and if no table has a change log.
    #[serde(rename = "position")]
    pub position: Option<Position>,
    /// The commit clock: the time assigned to the last loaded commit. See `apply::advance_commit_clock`.
    #[serde(rename = "clock")]
    pub clock: DateTimeValue,
    /// With several sources, the commit clock of each group of targets. See `apply::GroupClocks`.
    #[serde(rename = "group_clocks", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub group_clocks: BTreeMap<SourceGroup, DateTimeValue>,
    /// By the name of each source, the text from which the name of its capture is derived. See `source_edits`.
    #[serde(rename = "capture_seeds", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capture_seeds: BTreeMap<String, String>,
    /// The warehouse has every commit up to this time, by the source's clock.
    #[serde(rename = "complete_until")]
    pub complete_until: Option<DateTimeValue>,
    /// Like `complete_until`, for polled tables.
    #[serde(rename = "polled_at")]
    pub polled_at: Option<DateTimeValue>,
    /// `None` until the first load has ended.
    #[serde(rename = "loaded_at")]
    pub loaded_at: Option<DateTimeValue>,
    /// The id of the newest run, or 0.
    #[serde(rename = "last_run")]
    pub last_run: i64,
    /// The `batch_id` of the last commit, or 0.
    #[serde(rename = "last_batch", default, skip_serializing_if = "is_zero")]
    pub last_batch: i64,
    /// The warehouse that the last loader wrote to.
    #[serde(rename = "binding", default)]
    pub binding: Option<Binding>,
    /// A run has stopped at a bad row since the last commit, so the next one screens the log from the start.
    #[serde(rename = "has_bad_row", default)]
    pub has_bad_row: bool,
    /// `nightload_rejects` has rows with a `state`, which a loader must read.
    #[serde(rename = "has_quarantined_rows", default, skip_serializing_if = "std::ops::Not::not")]
    pub has_quarantined_rows: bool,
    /// The id of the last run that found a new mask, and removed the errors of the runs before it; or 0.
    #[serde(rename = "redacted_at_run", default, skip_serializing_if = "is_zero")]
    pub redacted_at_run: i64,
    /// The tables that the package has loaded, and that have since been removed from its file.
    #[serde(rename = "released_tables", default, skip_serializing_if = "Vec::is_empty")]
    pub released_tables: Vec<ReleasedTable>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReleasedTable {
    #[serde(rename = "target")]
    target: TableName,
    #[serde(rename = "source")]
    pub(super) source: TableName,
}

fn is_zero(number: &i64) -> bool {
    *number == 0
}

impl Checkpoint {
    /// The position as users see it.
    pub fn get_position_label(&self) -> Option<String> {
        self.position.as_ref().map(|position| position.label.clone())
    }

    /// Whether the package has loaded the table of `target` from the same source table before, so that the rows which
    /// the source lacks are rows that it has deleted.
    pub fn has_released(&self, target: &Target) -> bool {
        // The `source` of a query is its target, which a renamed source may have claimed since the query was released.
        let has_same_source = |table: &ReleasedTable| {
            table.source == target.source
                || target.get_block().is_some() && table.source.with_source_name("") == target.source
        };
        self.released_tables.iter().any(|table| table.target == target.name && has_same_source(table))
    }

    /// Records that `next` replaces the `stored` metadata. A table that is not among `existing_tables` is forgotten.
    pub fn update_released_tables(
        &mut self,
        stored: &BTreeMap<TableName, TableMetadata>,
        next: &BTreeMap<TableName, TableMetadata>,
        existing_tables: &[TableName],
    ) {
        for (name, metadata) in stored {
            if !next.contains_key(name) && !metadata.auxiliary_tables.contains(name) {
                self.released_tables.push(ReleasedTable { target: name.clone(), source: metadata.source.clone() });
            }
        }
        self.released_tables
            .retain(|table| !next.contains_key(&table.target) && existing_tables.contains(&table.target));
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RunOutcome {
    Running,
    Ok,
    Failed,
    Gap,
    Interrupted,
}

impl RunOutcome {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// An entry of the run log. Commands print it with the same JSON names.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    #[serde(rename = "package")]
    pub package: String,
    #[serde(rename = "run_id")]
    pub run_id: i64,
    #[serde(rename = "command")]
    pub command: String,
    #[serde(rename = "status")]
    pub status: RunOutcome,
    #[serde(rename = "started_at")]
    pub started_at: Timestamp,
    #[serde(rename = "finished_at")]
    pub finished_at: Option<Timestamp>,
    #[serde(rename = "seconds")]
    pub seconds: f64,
    /// The greatest age that a logged change had when the run began to read it; `None` if it read none.
    #[serde(rename = "lag_seconds", default, skip_serializing_if = "Option::is_none")]
    pub lag_seconds: Option<f64>,
    /// The label of the position at which the run started.
    #[serde(rename = "from")]
    pub from: Option<String>,
    /// The label of the position of its last commit.
    #[serde(rename = "to")]
    pub to: Option<String>,
    #[serde(rename = "tables")]
    pub tables: Vec<TableCounts>,
    #[serde(rename = "error")]
    pub error: Option<String>,
    #[serde(rename = "remedy")]
    pub remedy: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TableCounts {
    #[serde(rename = "source")]
    pub source: String,
    #[serde(rename = "target")]
    pub target: String,
    #[serde(flatten)]
    pub counts: RowCounts,
}

impl Run {
    pub fn sum_counts(&self) -> RowCounts {
        let mut total = RowCounts::default();
        for table in &self.tables {
            total += table.counts;
        }
        total
    }

    /// Lists the targets of `model` that are not replicas, in the order of the package file, and adds `added_counts`,
    /// which has one element for each target.
    pub fn add_counts(&mut self, model: &Model, added_counts: &[RowCounts]) {
        let mut previous: BTreeMap<_, _> = self.tables.drain(..).map(|table| (table.target, table.counts)).collect();
        let mut targets: Vec<_> = model.targets.iter().zip(added_counts).collect();
        targets.retain(|(target, _)| target.replica.is_none());
        targets.sort_by_key(|(target, _)| target.config_index);
        for (target, added) in targets {
            let label = target.get_label(model);
            let mut counts = previous.remove(&label).unwrap_or_default();
            counts += *added;
            self.tables.push(TableCounts { source: target.source.to_string(), target: label, counts });
        }
    }
}

/// Describes the work table into which a snapshot copies its chunks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SnapshotHeader {
    #[serde(rename = "table")]
    pub table: TableName,
    /// Differs if the rows copied so far do not match the current settings or source table.
    #[serde(rename = "fingerprint")]
    pub fingerprint: String,
    /// No copied row is older than this position; `None` if the table has no change log.
    #[serde(rename = "base")]
    pub base: Option<Position>,
}
