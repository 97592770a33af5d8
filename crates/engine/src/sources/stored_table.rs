//! What is stored of a source table, so that the package can be planned while its source is down.
//!
//! Invariant: it has no value of a masked column, not even a default or the label of an enum.

use std::sync::Arc;

use jiff::fmt::temporal::{DateTimeParser, DateTimePrinter};
use jiff::tz::TimeZone;
use nightload_core::Result;
use nightload_core::connector::CaptureFingerprint;
use nightload_core::model::{Column, InitialValue, Table};
use serde::{Deserialize, Serialize};

/// The field names are those of the stored JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredTable {
    pub table: Table,
    /// The source's.
    pub default_schema: String,
    time_zone: Option<String>,
    /// It is stored with the target's other metadata.
    #[serde(skip)]
    pub capture_fingerprint: Option<CaptureFingerprint>,
}

impl StoredTable {
    pub fn new(table: &Table, default_schema: &str, time_zone: Option<&TimeZone>) -> Self {
        // The estimate would differ in each run, and have the metadata written again.
        let mut table = Table { estimated_rows: 0, ..table.clone() };
        for mask in table.columns.iter_mut().filter_map(|column| column.mask.as_mut()) {
            remove_values(&mut Arc::make_mut(mask).clear_column);
        }
        // Only a zone from an unnamed file has no text. It counts as unknown while the source is down.
        let time_zone = time_zone.and_then(|zone| DateTimePrinter::new().time_zone_to_string(zone).ok());
        Self { table, default_schema: default_schema.to_owned(), time_zone, capture_fingerprint: None }
    }

    pub fn parse_time_zone(&self) -> Result<Option<TimeZone>> {
        Ok(self.time_zone.as_ref().map(|text| DateTimeParser::new().parse_time_zone(text)).transpose()?)
    }
}

fn remove_values(column: &mut Column) {
    column.default = None;
    column.initial_value = InitialValue::Unknown;
    column.enum_labels.clear();
    column.enum_label_ids.clear();
}
