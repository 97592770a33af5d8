//! The values of `history_from` and `calendar`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::TimeSetting;

#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or { source, valid_from, valid_to }")]
pub enum HistoryFromSetting {
    /// True reads the history table of a system-versioned table.
    SystemVersioned(bool),
    Table(HistoryTableConfig),
}

/// A source table with the past versions of another.
#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HistoryTableConfig {
    /// `schema.table`, or `table` in the default schema.
    pub source: String,
    /// Its column with the time at which a version began.
    pub valid_from: String,
    /// Its column with the time at which a version ended.
    pub valid_to: String,
}

/// A generated date dimension.
#[derive(Debug, Clone, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CalendarConfig {
    /// The first day, such as "2020-01-01".
    pub start: TimeSetting,
    /// The last day.
    pub end: TimeSetting,
    /// The month in which a fiscal year starts, from 1 to 12; 1 by default.
    pub fiscal_start_month: Option<i64>,
}
