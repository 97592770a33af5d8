//! Turns history on, or adds a surrogate key, in a table that has rows.
//!
//! Invariant: no row is replaced. The new columns' defaults make each row its key's first and open version, and the
//! warehouse numbers the rows for a new surrogate key.

use nightload_core::model::{Column, Index};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::SchemaDiff;
use crate::plan::{MetadataRole, Target};

impl SchemaDiff<'_> {
    /// Whether the table was loaded without a column for `role`.
    pub fn is_role_added(&self, role: MetadataRole) -> bool {
        self.loaded.is_some_and(|loaded| !loaded.has_role(role))
    }

    /// Rejects an edit that the table's columns or indexes rule out, and plans the key's new index.
    pub fn plan_structure_edits(&mut self, target: &mut Target) -> Result<()> {
        let had_history = !self.is_role_added(MetadataRole::ValidTo);
        let starts_history = target.history && !had_history;
        if starts_history {
            self.require_no_validity_columns(target)?;
            self.require_no_unique_key(target)?;
        }
        let surrogate_key = target.metadata_columns.surrogate_key.as_ref();
        let new_surrogate_key = surrogate_key.filter(|_| self.is_role_added(MetadataRole::SurrogateKey));
        if let Some(column) = new_surrogate_key {
            self.require_numbered_rows(target, column)?;
        }

        // Without history or a surrogate key, the key is unique and the primary key.
        self.migration.rebuilds_key_index =
            target.is_owned && !had_history && (starts_history || new_surrogate_key.is_some());
        if let Some(table) = target.existing.as_mut().filter(|_| self.migration.rebuilds_key_index) {
            let key_name = &target.fields[target.key[0]].column.name;
            table.indexes.retain(|index| !index.columns.contains(key_name));
        }
        Ok(())
    }

    fn has_column(&self, column: &Column) -> bool {
        self.table.columns.iter().any(|existing| existing.name == column.name)
    }

    /// Nothing has maintained such a column, so its values describe no versions.
    fn require_no_validity_columns(&self, target: &Target) -> Result<()> {
        let metadata = &target.metadata_columns;
        let mut columns = metadata.valid_from.iter().chain(&metadata.valid_to).chain(&metadata.is_current);
        let Some(column) = columns.find(|column| self.has_column(column)) else { return Ok(()) };
        Err(Error::setup(
            format!("`history` cannot be turned on, because the table has a column `{}` already", column.name),
            "drop that column, or give nightload's another name in `columns`",
        ))
    }

    fn require_no_unique_key(&self, target: &Target) -> Result<()> {
        let key_indexes = target.list_key_indexes();
        let is_key_column = |name: &String| key_indexes.iter().any(|index| target.fields[*index].column.name == *name);
        let is_unique_key = |index: &&Index| index.unique && index.columns.iter().all(is_key_column);
        let own_index_count = usize::from(target.is_owned);
        let Some(index) = self.table.indexes.iter().filter(is_unique_key).nth(own_index_count) else { return Ok(()) };
        Err(Error::setup(
            format!(
                "`history` cannot be turned on, because a unique index or constraint on ({}) allows only one version",
                join_list(&index.columns, String::clone)
            ),
            "drop it, or make it not unique",
        ))
    }

    /// Fails unless each row will have a value in the new surrogate key `column`.
    fn require_numbered_rows(&self, target: &Target, column: &Column) -> Result<()> {
        if self.has_column(column) {
            if column.identity || !target.is_owned && !column.nullable {
                return Ok(());
            }
            let cause = format!("the table has a column `{}` already, which does not number its rows", column.name);
            return Err(Error::setup(cause, "drop that column, or choose another `surrogate_key`"));
        }
        let Some(identity) = self.table.columns.iter().find(|existing| existing.identity) else { return Ok(()) };
        Err(Error::setup(
            format!("`{}` cannot be added, because `{}` numbers the rows already", column.name, identity.name),
            format!("write surrogate_key = \"{}\"", identity.name),
        ))
    }
}
