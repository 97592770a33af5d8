//! Compares a target's stored fields with the columns of its existing table.
//!
//! Invariant: afterwards each field has a column that holds every source value, or whose values are checked one by one.

use std::collections::BTreeMap;

use nightload_core::model::{Column, Conversion, InitialValue, Type, name};
use nightload_core::sql::{Expr, TableAlias};
use nightload_core::{Error, Result};

use super::SchemaDiff;
use crate::config::DeletePolicy;
use crate::plan::model::Field;
use crate::plan::select::{MARKER_COLUMN, is_generated_column};
use crate::plan::{ColumnMetadata, Target};
use crate::sqlgen::build_initial_value;

/// What the comparison of a field depends on in its target.
#[derive(Clone, Copy)]
pub(super) struct TargetProperties {
    /// The loader converts and checks each value; in a derived table, the warehouse does.
    pub is_direct: bool,
    /// The table has rows that the source no longer has.
    pub keeps_old_rows: bool,
}

impl SchemaDiff<'_> {
    pub fn diff_fields(&mut self, target: &mut Target) -> Result<()> {
        let keeps_old_rows = match target.replica {
            Some(replica) => replica.is_dated,
            None => target.history || target.deletes != DeletePolicy::Hard || !target.is_owned,
        };
        let is_direct = target.get_input().is_some() || target.get_calendar().is_some();
        let properties = TargetProperties { is_direct, keeps_old_rows };
        let row_hash_index = target.is_keyless().then(|| target.key[0]);
        let renamed = self.find_renamed_fields(target);
        for (index, field) in target.fields.iter_mut().enumerate().filter(|(_, field)| field.is_stored) {
            match self.table.find_column(&field.column.name)? {
                Some(existing) if self.apply_declared_type(index, field, existing)? => {}
                Some(existing) if self.rescale_money(index, field, existing) => {}
                Some(existing) if self.follow_dynamic_type(index, field, existing, properties) => {}
                Some(existing) => self.diff_field(field, existing, properties)?,
                None if self.loaded.is_none() && is_generated_column(&field.column.name) => {
                    self.add_generated_field(field)
                }
                None if self.migration.normalize.contains(&index) => self.add_column(&field.column),
                None if field.conversion == Conversion::SeventhDigit => self.add_field(index, field, properties)?,
                None if row_hash_index == Some(index) => self.add_column(&field.column),
                None if let Some(old_name) = renamed.get(&field.source_column.name) => self.copy_field(field, old_name),
                None => self.add_field(index, field, properties)?,
            }
            if self.loaded.is_some_and(|loaded| loaded.pending_backfill.contains(&field.column.name)) {
                self.migration.backfill.push(index);
            }
        }
        Ok(())
    }

    /// Gives a table that a query adopts one of nightload's key columns. The rows of a multiset are written again.
    fn add_generated_field(&mut self, field: &mut Field) {
        field.column.nullable = true;
        self.add_column(&field.column);
        if field.column.name == MARKER_COLUMN {
            self.fill_column(&field.column, Expr::Integer(1));
        }
    }

    /// For each source column that was renamed and has the same type, the warehouse column that holds its values.
    fn find_renamed_fields(&self, target: &Target) -> BTreeMap<String, String> {
        let is_current = |field: &&Field| {
            let mut loaded_columns = self.loaded.iter().flat_map(|loaded| &loaded.columns);
            loaded_columns.any(|stored| stored.name == field.column.name && stored.native == field.source_column.native)
                && self.table.columns.iter().any(|column| column.name == field.column.name)
        };
        let renamed = target.fields.iter().filter(|field| target.renamed.contains(&field.column.name));
        renamed.filter(is_current).map(|field| (field.source_column.name.clone(), field.column.name.clone())).collect()
    }

    /// Adds the column for a source column's new name, with its values in flagged rows and closed versions too.
    fn copy_field(&mut self, field: &mut Field, old_name: &str) {
        if let Some(old_column) = self.table.columns.iter().find(|column| column.name == old_name) {
            field.column = old_column.copy_without_constraints(&field.column.name);
        }
        self.add_column(&field.column);
        self.fill_column(&field.column, TableAlias::TARGET.named(old_name));
    }

    /// In a dated replica, a NULL in the old versions would reach every row that joins them.
    pub fn backdate_new_fields(&mut self, target: &Target) {
        let Some((loaded, input)) = self.loaded.zip(target.get_input()).filter(|_| target.is_dated_replica()) else {
            return;
        };
        for (index, field) in target.fields.iter().enumerate() {
            let source = &field.source_column;
            let is_known =
                self.find_loaded_column(&field.column.name).is_some() || self.migration.normalize.contains(&index);
            if is_known || source.id > loaded.max_column_id && !self.migration.backfill.contains(&index) {
                continue;
            }
            let is_renamed = |stored: &&ColumnMetadata| {
                source.normalization.is_none()
                    && field.conversion != Conversion::SeventhDigit
                    && stored.id == source.id
                    && stored.native == source.native
                    && input.table.columns.iter().all(|column| column.name != stored.source)
            };
            match loaded.columns.iter().find(is_renamed) {
                Some(stored) => self.fill_column(&field.column, TableAlias::TARGET.named(&stored.name)),
                None => self.migration.backdated.push(index),
            }
        }
    }

    /// Uses the `existing` column as it is, widens it, or rejects it.
    fn diff_field(&mut self, field: &mut Field, existing: &Column, properties: TargetProperties) -> Result<()> {
        if existing.computed {
            let cause = format!("`{}` is computed in the warehouse", existing.name);
            return Err(Error::setup(cause, "leave the source column out with `exclude`"));
        }
        let source = &field.source_column;
        let expected = Column { name: existing.name.clone(), nullable: existing.nullable, ..field.column.clone() };
        let stored = self.find_loaded_column(&existing.name);
        let is_retyped = stored.is_some_and(|stored| stored.native != source.native);
        // The values of a column that was not being loaded, or that the source has replaced, are out of date.
        let is_stale = stored.is_none_or(|stored| properties.is_direct && stored.id != source.id);
        self.migration.needs_reconcile |= is_stale;

        let has_expected_type = existing.native.eq_ignore_ascii_case(&expected.native);
        // Such a type accepts any text, and may round or truncate it.
        let is_opaque = existing.ty == Type::Other && !existing.is_dynamically_typed;
        let holds_every_value = existing.ty.can_hold(source.ty);
        let needs_wider_type = is_retyped && !has_expected_type && (is_opaque || !holds_every_value);
        if needs_wider_type
            && let Some(widened) = self.dialect.widen_column(existing, &expected, properties.keeps_old_rows)
        {
            if widened.native != existing.native {
                // Such a column's declaration does not show the scale that its values get.
                let ty = if widened.is_dynamically_typed { source.ty } else { widened.ty };
                self.migration.alterations.push(self.build_alter_column(Column { ty, ..widened.clone() }));
            }
            field.column = widened;
            return Ok(());
        }
        let may_lose_data = is_opaque && (is_retyped || self.dialect.has_hidden_limit(existing));
        let is_checked = properties.is_direct || existing.is_dynamically_typed || matches!(existing.ty, Type::Text(_));
        let holds_values = holds_every_value || is_checked && can_hold_checked_values(existing, source);
        if has_expected_type || holds_values && !may_lose_data {
            field.column = existing.clone();
            return Ok(());
        }
        let cause = format!(
            "`{}` is {} in the warehouse, which cannot hold every {} of the source",
            existing.name, existing.native, source.native
        );
        Err(Error::setup(cause, self.build_retype_remedy(expected, properties)?))
    }

    fn build_retype_remedy(&self, expected: Column, properties: TargetProperties) -> Result<String> {
        let cast_hint = if properties.is_direct { "" } else { ", or CAST the value in `select`" };
        let Column { name, native, .. } = &expected;
        if self.dialect.has_alter_column_sql() {
            let sql = self.dialect.render_statement(&self.build_alter_column(expected))?;
            return Ok(format!(
                "run this in the warehouse{cast_hint}, or permit rounding by declaring the column's type in `types`: \
                 {sql};"
            ));
        }
        Ok(match self.loaded {
            Some(_) => format!(
                "write types = {{ \"{name}\" = \"{native}\" }}, and the next run changes the column in place{cast_hint}"
            ),
            None => format!("create the table again with `{name}` as {native}, and copy its rows{cast_hint}"),
        })
    }

    fn add_field(&mut self, index: usize, field: &mut Field, properties: TargetProperties) -> Result<()> {
        let name = &field.column.name;
        let Some(loaded) = self.loaded else {
            let nearest = name::find_nearest_name(name, self.table.columns.iter().map(|column| column.name.as_str()));
            let hint = nearest.map(|nearest| format!(" (to `{nearest}`?)")).unwrap_or_default();
            return Err(Error::setup(
                format!("the table has no column `{name}`"),
                format!("add it, `exclude` it, or `rename` it{hint}"),
            ));
        };
        let is_copy = properties.is_direct && field.conversion != Conversion::SeventhDigit;
        let has_other_name =
            |stored: &&ColumnMetadata| stored.source == field.source_column.name && stored.name != *name;
        if is_copy && let Some(stored) = loaded.columns.iter().find(has_other_name) {
            let cause = format!("`{}` was loaded as `{}`, and is now to be `{name}`", stored.source, stored.name);
            return Err(Error::setup(cause, "rename the column in the warehouse first, or undo the change"));
        }
        field.column.nullable = true;
        self.add_column(&field.column);
        let is_new_in_source = properties.is_direct && field.source_column.id > loaded.max_column_id;
        match &field.source_column.initial_value {
            InitialValue::Null if is_new_in_source => {}
            InitialValue::Cell(_)
                if is_new_in_source && let Some(value) = build_initial_value(self.dialect, field)? =>
            {
                self.fill_column(&field.column, value);
            }
            _ => {
                self.migration.needs_reconcile = true;
                self.migration.backfill.push(index);
            }
        }
        Ok(())
    }
}

/// Whether `existing` can take the values of `source` that pass a check. The declared type of a dynamically typed
/// column says little about its values, so each value decides.
fn can_hold_checked_values(existing: &Column, source: &Column) -> bool {
    match source.ty {
        Type::Other if source.is_dynamically_typed => true,
        ty if source.is_dynamically_typed && ty.is_integer() => existing.ty.can_hold_if_checked(Type::Decimal(None)),
        ty => existing.ty.can_hold_if_checked(ty),
    }
}
