//! Lists the quarantine as users see it: under the tables that lack a row, and with one error for each row.
//!
//! Invariant: each quarantined row is stored with exactly one entry, also if that shows a later error of the same row.

use indexmap::IndexMap;
use nightload_core::sql::Dialect;

use super::list_quarantined_keys;
use crate::apply::bad_rows::{list_labels, list_readers};
use crate::compaction::OwnedRow;
use crate::plan::Model;
use crate::sqlgen::StatementBuilder;
use crate::state::{QuarantineEntry, QuarantineMap, TableQuarantine};

/// Tells the rows of one user's table apart.
#[derive(PartialEq, Eq, Hash)]
enum RowIdentity {
    /// Its key in that table.
    Key(OwnedRow),
    /// A number of its own, for a joined row or one of several equal rows.
    Number(usize),
}

pub fn list_entries(tables: &QuarantineMap, model: &Model, dialect: &'static dyn Dialect) -> Vec<QuarantineEntry> {
    let mut entries = IndexMap::<(String, RowIdentity), QuarantineEntry>::new();
    for (index, target) in model.targets.iter().enumerate() {
        let Some(table) = tables.get(&target.name) else { continue };
        let builder = StatementBuilder::new(dialect, model, index, 0);
        let labels = list_labels(model, index);
        let keyed_labels = list_labels_with_same_key(model, index);
        for (reject, part) in table.split_rows() {
            let key = find_key(builder, &part);
            let mut unstored_part = Some((target.name.clone(), part));
            for label in &labels {
                let key = key.clone().filter(|_| keyed_labels.contains(label));
                let identity = key.map_or(RowIdentity::Number(entries.len()), RowIdentity::Key);
                let entry = entries.entry((label.clone(), identity)).or_insert_with(|| QuarantineEntry {
                    label: label.clone(),
                    reject: reject.clone(),
                    parts: Vec::new(),
                });
                if reject.committed_at > entry.reject.committed_at {
                    entry.reject = reject.clone();
                }
                entry.parts.extend(unstored_part.take());
            }
        }
    }
    entries.into_values().collect()
}

/// The user's tables whose key is that of the target at `index`.
fn list_labels_with_same_key(model: &Model, index: usize) -> Vec<String> {
    let has_same_key =
        |reader: &usize| model.targets[*reader].get_query().is_some_and(|query| query.get_key_replica() == index);
    let indexes = list_readers(model, index).filter(has_same_key).chain([index]);
    indexes.map(|index| model.targets[index].get_label(model)).collect()
}

/// The key of the one row in `part`, if that identifies it.
fn find_key(builder: StatementBuilder<'_>, part: &TableQuarantine) -> Option<OwnedRow> {
    if builder.target.is_keyless() || part.is_outdated(builder.target) {
        return None;
    }
    let keys = list_quarantined_keys(builder, part, |_| true);
    keys.iter().next().map(|key| OwnedRow::from_cells(key.cells()))
}
