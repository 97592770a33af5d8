//! `on_error = "quarantine"`: a bad row keeps its last good state, and everything else loads.
//!
//! | Module        | Finds and clears the rows that have             |
//! |---------------|-------------------------------------------------|
//! | `values`      | A value that the warehouse cannot store         |
//! | `expressions` | Inputs for which `select` or `where` fails      |
//! | `constraints` | Values that a constraint of the target refuses  |
//! | `keyless`     | The same, in a table with no key                |
//! | `queries`     | Inputs for which a query's output column fails  |
//!
//! Invariant: the quarantine commits with the rows and the checkpoint, so each source row is either loaded or listed.
//! A change to a quarantined row takes it out, and a refill takes out all of its target's; what still fails goes back.

mod constraints;
mod expressions;
mod keyless;
mod listing;
mod queries;
mod savepoint;
mod values;

use std::collections::HashMap;

use nightload_core::connector::Warehouse;
use nightload_core::model::TableName;
use nightload_core::sql::Statement;
use nightload_core::{Error, Result};
pub use values::{CopyScreen, list_quarantined_keys};

use super::bad_rows::{list_labels, list_readers};
use crate::config::{ErrorPolicy, Package};
use crate::plan::{Model, Target};
use crate::state::{QuarantineMap, StateStore, TableQuarantine};

/// More bad rows point to a fault in a table's definition. The quarantine is also held in memory.
const MAX_QUARANTINED_ROWS: usize = 10_000;

/// The quarantine as one warehouse transaction changes it. The default has no rows, and takes none.
#[derive(Default)]
pub struct Quarantine<'a> {
    package: Option<&'a Package>,
    tables: QuarantineMap,
    committed_tables: QuarantineMap,
    /// Opened for the first trial of an expression.
    trial_connection: Option<Box<dyn Warehouse>>,
}

/// Whether the bad rows of a target go into quarantine. Those of a replica do if all of its readers agree.
pub fn quarantines_bad_rows(package: &Package, model: &Model, target_index: usize) -> bool {
    let target = &model.targets[target_index];
    let mut readers = list_readers(model, target_index);
    package.get_error_policy(target.config_index) == ErrorPolicy::Quarantine
        && (target.replica.is_none() || readers.all(|reader| quarantines_bad_rows(package, model, reader)))
}

fn require_within_limit(row_count: usize, table: &TableName) -> Result<()> {
    if row_count <= MAX_QUARANTINED_ROWS {
        return Ok(());
    }
    Err(Error::setup(
        format!("{table}: more than {MAX_QUARANTINED_ROWS} rows would be in quarantine"),
        "correct the table's types, expressions or constraints; with on_error = \"stop\", the run names a bad row",
    ))
}

impl<'a> Quarantine<'a> {
    pub fn new(package: &'a Package, tables: &QuarantineMap) -> Self {
        Self {
            package: Some(package),
            tables: tables.clone(),
            committed_tables: tables.clone(),
            trial_connection: None,
        }
    }

    fn is_enabled(&self, model: &Model, target_index: usize) -> bool {
        self.package.is_some_and(|package| quarantines_bad_rows(package, model, target_index))
    }

    /// `None` if `target` has no rows in quarantine, or they are outdated.
    fn get_rows(&self, target: &Target) -> Option<&TableQuarantine> {
        self.tables.get(&target.name).filter(|table| table.count_rows() > 0 && !table.is_outdated(target))
    }

    /// Outdated rows stay outdated, and so does each row that is added to them.
    fn get_rows_mut(&mut self, target: &Target) -> &mut TableQuarantine {
        let table = self.tables.entry(target.name.clone()).or_default();
        if table.count_rows() == 0 {
            table.layout = TableQuarantine::hash_layout(target);
        }
        table
    }

    /// Whether `target` had rows in quarantine at the last commit.
    pub fn had_rows(&self, target: &Target) -> bool {
        self.committed_tables.contains_key(&target.name)
    }

    pub fn has_rows(&self) -> bool {
        !self.tables.is_empty()
    }

    /// Returns the statements that store the changes since the last commit.
    pub fn prepare_commit(&mut self, model: &Model, store: &StateStore) -> Result<Vec<Statement>> {
        let find_index = |name: &TableName| model.targets.iter().position(|target| target.name == *name);
        self.tables.retain(|name, table| table.count_rows() > 0 && find_index(name).is_some());
        let mut row_count = 0;
        for (name, table) in &mut self.tables {
            row_count += table.count_rows();
            require_within_limit(row_count, name)?;
            let committed = self.committed_tables.get_mut(name);
            if let Some(warning) = align_with_committed(table, committed) {
                let label = find_index(name).map(|index| list_labels(model, index).join(", ")).unwrap_or_default();
                log::warn!("{label}: {warning}");
            }
        }
        if self.tables == self.committed_tables {
            return Ok(Vec::new());
        }
        store.build_quarantine_replacement(&listing::list_entries(&self.tables, model, store.dialect))
    }

    /// Returns the rows that the commit has stored.
    pub fn complete_commit(&mut self) -> QuarantineMap {
        self.committed_tables.clone_from(&self.tables);
        self.tables.clone()
    }
}

/// Gives each row that was in quarantine for the same error its earlier time, and sorts both sets of rows, so that they
/// are equal if nothing has changed. Returns a warning if there are other rows.
fn align_with_committed(table: &mut TableQuarantine, committed: Option<&mut TableQuarantine>) -> Option<String> {
    let mut earlier_times = HashMap::new();
    if let Some(committed) = committed {
        sort_rows(committed);
        earlier_times.extend(
            committed
                .list_rejects_mut()
                .map(|reject| ((reject.key.clone(), reject.error.clone()), reject.committed_at)),
        );
    }
    sort_rows(table);
    let mut new_rejects = Vec::new();
    for reject in table.list_rejects_mut() {
        match earlier_times.get(&(reject.key.clone(), reject.error.clone())) {
            Some(time) => reject.committed_at = *time,
            None => new_rejects.push(reject),
        }
    }
    let first = new_rejects.first()?;
    let row_count = new_rejects.len();
    Some(format!(
        "{row_count} rows go into quarantine, which `nightload rejects` lists; the first is key {}: {}",
        first.key, first.error
    ))
}

fn sort_rows(table: &mut TableQuarantine) {
    table.unstorable.sort_by(|left, right| left.reject.key.cmp(&right.reject.key));
    table.refused.sort_by(|left, right| left.reject.key.cmp(&right.reject.key));
}
