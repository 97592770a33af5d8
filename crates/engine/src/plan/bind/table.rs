//! Binds one `[[table]]` to a target.
//!
//! Invariant: a target that only copies and renames columns of its source table is read directly, with no query plan
//! and no replica.

use nightload_core::model::{CaptureMethod, Column, Conversion, Table, TableName, Type};
use nightload_core::sql::Dialect;
use nightload_core::{Error, Result};

use super::input::bind_input;
use super::metadata_columns::resolve_column_name;
use super::named_columns::{NamedColumns, describe_named_columns};
use super::replicas::ReplicaSet;
use super::values::{INVALID_VALUE, NamedValue};
use super::{Binder, PackageIndex, Scope};
use crate::config::DeletePolicy;
use crate::plan::model::Field;
use crate::plan::{ColumnReference, Input, Lookup, MetadataColumns, MetadataRole, Origin, ScanId, Target};

/// The values of a target's fields: first the stored ones, then those that only a lookup reads.
struct FieldValues {
    values: Vec<NamedValue>,
    stored_count: usize,
    tracked_indexes: Vec<usize>,
}

impl Binder<'_> {
    /// Returns `None` if an error that `diagnostics` already has leaves nothing to bind.
    pub(super) fn bind_table(
        &self,
        config_index: usize,
        package_index: &PackageIndex<'_>,
        replicas: &mut ReplicaSet,
    ) -> Result<Option<Target>> {
        let config = self.get_config(config_index);
        if config.query.is_some() {
            return self.bind_query_settings(config_index, package_index).map(Some);
        }
        let name = &package_index.targets.names[config_index];
        if let Some(range) = &config.calendar {
            return self.bind_calendar(config_index, name, range).map(Some);
        }
        let Some(source) = self.sources.get(&config.source) else { return Ok(None) };
        if !config.join.values().all(|join| self.sources.contains_key(&join.source)) {
            return Ok(None);
        }
        let base = bind_input(self.package.locate_table(config_index), source, config);
        let base = self.diagnostics.collect_error(config_index, base);
        let (scope, joins) = self.bind_joins(config_index, package_index)?;
        let mut values = self.bind_values(config_index, name, &scope)?;
        let renamed = self.retain_renamed_columns(config, name, &scope, &mut values);
        self.apply_new_column_policy(config_index, name, source, &renamed, &mut values);
        let added_columns = self.bind_added_values(config_index, &scope, &mut values)?;
        let lookups = self.resolve_lookups(config_index, &scope, &package_index.targets);
        let predicate = config.filter.as_deref().map(|text| scope.parse_expression(self.dialect, text));
        let predicate = predicate.and_then(|parsed| self.collect_error(config_index, "where", parsed));
        let tracked_indexes = self.find_tracked_values(config_index, &values);
        let metadata_columns = self.bind_metadata_columns(config_index, package_index);
        let metadata_columns = self.diagnostics.collect_error(config_index, metadata_columns);
        let has_all_joins = joins.len() == config.join.len();
        let Some((base, metadata_columns)) = base.zip(metadata_columns).filter(|_| has_all_joins) else {
            return Ok(None);
        };

        let mut values = FieldValues { stored_count: values.len(), values, tracked_indexes };
        let Some(key) = self.bind_key(config_index, &base, &values)? else { return Ok(None) };
        let mut find_field = |reference| self.find_or_add_value(&mut values, &scope, reference);
        let lookups: Vec<_> = lookups.into_iter().map(|lookup| lookup.bind(self.dialect, &mut find_field)).collect();
        let fields = self.build_fields(&values, &key, &lookups);
        let is_derived = config.select.is_some()
            || !added_columns.is_empty()
            || predicate.is_some()
            || !joins.is_empty()
            || fields.len() > values.stored_count
            || self.declared_types.needs_derivation(config, &fields);
        let columns = fields.iter().map(|field| field.source_column.clone()).collect();
        let mut target = Target {
            deletes: config.deletes(),
            history: config.history.is_on(),
            metadata_columns,
            open_until: config.open_until.map(|time| time.0),
            named_columns: describe_named_columns(config, source),
            lookups,
            renamed,
            added_columns,
            ..create_plain_target(name.clone(), config_index, Input { columns, key, ..base.clone() }, fields)
        };
        self.bind_row_hash(&mut target, is_derived)?;
        if is_derived {
            let values = values.values.into_iter().map(|(_, value)| value).collect();
            target.origin = Origin::Derived(replicas.lower_query(config_index, base, joins, predicate, values));
        }
        self.diagnostics.collect_error(config_index, self.require_distinct_names(&target));
        Ok(Some(target))
    }

    /// The indexes of the values that are the key of `base`; `None` if an invalid value may be one of them.
    fn bind_key(&self, config_index: usize, base: &Input, values: &FieldValues) -> Result<Option<Vec<usize>>> {
        let mut key = Vec::new();
        for column in base.list_key_columns() {
            let reference = ColumnReference { scan: ScanId::BASE, column };
            match values.find_column(&reference) {
                Some(index) => key.push(index),
                None if values.values.iter().any(|(_, value)| value.sql == INVALID_VALUE) => return Ok(None),
                None => return Err(self.build_missing_key_error(config_index, &reference.column.name)),
            }
        }
        Ok(Some(key))
    }

    fn build_missing_key_error(&self, config_index: usize, column_name: &str) -> Error {
        let location = self.package.locate_table(config_index);
        let cause = format!("`{column_name}` is part of the key, so it must be loaded");
        match self.get_config(config_index).select {
            Some(_) => location.build_error("select", cause, format!("add it to `select` as \"t.{column_name}\"")),
            None => location.build_error("exclude", cause, "take it out of `exclude`"),
        }
    }

    fn find_or_add_value(&self, values: &mut FieldValues, scope: &Scope<'_>, reference: ColumnReference) -> usize {
        if let Some(index) = values.find_column(&reference) {
            return index;
        }
        let index = values.values.len();
        values.values.push((format!("nightload_read_{index}"), scope.build_column_expression(self.dialect, reference)));
        index
    }

    fn build_fields(&self, values: &FieldValues, key: &[usize], lookups: &[Lookup]) -> Vec<Field> {
        let mut fields = Vec::new();
        for (index, (name, value)) in values.values.iter().enumerate() {
            let source_column =
                if value.is_column { value.reads[0].column.clone() } else { Column::new(name, Type::Other) };
            let is_key = key.contains(&index);
            let is_indexed = is_key || lookups.iter().any(|lookup| lookup.on.contains(&index));
            let mapped = self.dialect.map_column(&source_column, is_indexed);
            fields.push(Field {
                column: Column { name: name.clone(), nullable: !is_key, ..mapped },
                source_column,
                conversion: Conversion::Exact,
                is_stored: index < values.stored_count,
                is_tracked: values.tracked_indexes.contains(&index),
            });
        }
        fields
    }

    /// Gives a target without a key a hash of the row as its key. Only a plain copy can have one.
    fn bind_row_hash(&self, target: &mut Target, is_derived: bool) -> Result<()> {
        let config = self.get_config(target.config_index);
        let location = self.package.locate_table(target.config_index);
        let is_keyless = target.key.is_empty();
        let name = resolve_column_name(MetadataRole::RowHash, config.columns.row_hash.as_ref(), is_keyless);
        if !is_keyless {
            let cause = "`row_hash` has no meaning in a table with a key";
            return name.map_or(Ok(()), |_| Err(location.build_error("columns", cause, "remove it from `columns`")));
        }
        let is_plain_copy = !is_derived
            && !target.needs_whole_batch()
            && config.before.is_empty()
            && config.after.is_empty()
            && config.keep.is_none()
            && target.deletes == DeletePolicy::Hard
            && target.metadata_columns.surrogate_key.is_none();
        let Some(name) = name.filter(|_| is_plain_copy) else {
            let cause = format!("{} has no key, so it can only be a plain copy with hard deletes", target.source);
            return Err(location.build_error("source", cause, "name the columns that identify a row in `key`"));
        };
        target.key = vec![target.fields.len()];
        target.fields.push(build_row_hash_field(self.dialect, &name)?);
        Ok(())
    }
}

impl FieldValues {
    fn find_column(&self, reference: &ColumnReference) -> Option<usize> {
        self.values.iter().position(|(_, value)| value.is_column && value.reads[0] == *reference)
    }
}

pub(super) fn build_row_hash_field(dialect: &dyn Dialect, name: &str) -> Result<Field> {
    Ok(Field {
        column: MetadataRole::RowHash.build_column(dialect, name, None)?,
        source_column: Column::new(name, MetadataRole::RowHash.get_type()),
        conversion: Conversion::Exact,
        is_stored: true,
        is_tracked: false,
    })
}

/// A target without columns, for a `[[table]]` that could not be bound.
pub(super) fn create_unbound_target(name: TableName, config_index: usize) -> Target {
    let input = Input {
        table: Table::new(TableName::new_temporary(&name.name)),
        columns: Vec::new(),
        key: Vec::new(),
        capture: CaptureMethod::Full,
        cursor: None,
        lookback: None,
        captured_table_index: None,
        guards: Vec::new(),
    };
    create_plain_target(name, config_index, input, Vec::new())
}

/// A copy of `input` with hard deletes, and with no history, metadata columns, lookups or hooks.
pub(super) fn create_plain_target(name: TableName, config_index: usize, input: Input, fields: Vec<Field>) -> Target {
    Target {
        name,
        config_index,
        source: input.table.name.clone(),
        source_group: Default::default(),
        key: input.key.clone(),
        origin: Origin::Read(input.into()),
        fields,
        deletes: DeletePolicy::Hard,
        history: false,
        history_source: None,
        metadata_columns: MetadataColumns::default(),
        open_until: None,
        keep: None,
        lookups: Vec::new(),
        normalized_fields: Default::default(),
        has_irregular_keys: false,
        checks_key_spelling: false,
        null_members: Vec::new(),
        renamed: Vec::new(),
        named_columns: NamedColumns::new(),
        added_columns: Vec::new(),
        overwritten_columns: Vec::new(),
        before_hooks: Vec::new(),
        after_hooks: Vec::new(),
        replica: None,
        existing: None,
        is_owned: true,
        is_referenced: false,
        has_foreign_key: false,
        is_mirrored: false,
    }
}
