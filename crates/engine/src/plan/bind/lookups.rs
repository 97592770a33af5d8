//! Binds the `lookup` entries of a `[[table]]`: which dimension each reads, and by which fields.
//!
//! Invariant: a bound lookup's dimension has a surrogate key, never deletes a row, and has a key that `on` can hold.

use std::collections::BTreeSet;
use std::mem::discriminant;

use nightload_core::model::{Column, TableName, Type, name};
use nightload_core::sql::{Dialect, join_list};
use nightload_core::{Error, Result};

use super::calendar::bind_calendar_lookup;
use super::{Binder, Scope, TableIndex};
use crate::config::{DeletePolicy, LookupConfig, TableConfig};
use crate::plan::masks::require_matching_masks;
use crate::plan::{ColumnReference, Lookup, MetadataRole, Target};

/// A lookup whose columns are not yet indexes of fields.
pub struct ResolvedLookup {
    column_name: String,
    dimension: usize,
    on: Vec<ColumnReference>,
    as_of: Option<ColumnReference>,
    if_null: Option<i64>,
}

impl ResolvedLookup {
    /// `find_field` returns the index of the field that holds a column.
    pub fn bind(self, dialect: &dyn Dialect, mut find_field: impl FnMut(ColumnReference) -> usize) -> Lookup {
        Lookup {
            column: dialect.map_column(&Column::new(self.column_name, MetadataRole::Lookup.get_type()), true),
            dimension: self.dimension,
            on: self.on.into_iter().map(&mut find_field).collect(),
            as_of: self.as_of.map(find_field),
            if_null: self.if_null,
            finds_day: false,
        }
    }
}

impl Binder<'_> {
    pub(super) fn resolve_dimension(&self, text: &str, targets: &TableIndex<'_>) -> Result<usize> {
        let requested = TableName::parse(text, self.warehouse_schema)?;
        match targets.find_index(&requested)? {
            Some(index) => Ok(index),
            None => name::require_name("target", text.trim(), targets.names.iter().map(|name| name.name.as_str())),
        }
    }

    /// Returns the lookups that have no error.
    pub(super) fn resolve_lookups(
        &self,
        config_index: usize,
        scope: &Scope<'_>,
        targets: &TableIndex<'_>,
    ) -> Vec<ResolvedLookup> {
        let resolve_lookup = |column_name: &str, lookup: &LookupConfig| {
            let dimension = self.resolve_dimension(&lookup.dimension, targets)?;
            validate_dimension(&targets.names[dimension], self.get_config(dimension), lookup)?;
            Ok(ResolvedLookup {
                column_name: name::unquote_identifier(column_name),
                dimension,
                on: lookup.on.iter().map(|text| scope.resolve_reference(text)).collect::<Result<_>>()?,
                as_of: lookup.at.as_deref().map(|text| resolve_time_reference(scope, text)).transpose()?,
                if_null: lookup.if_null,
            })
        };
        let mut lookups = Vec::new();
        for (column_name, lookup) in &self.get_config(config_index).lookup {
            let key = format!("lookup.{column_name}");
            lookups.extend(self.collect_error(config_index, &key, resolve_lookup(column_name, lookup)));
        }
        lookups
    }

    /// Removes each lookup that does not match its dimension, and assigns the members that `if_null` names.
    pub(super) fn validate_lookups(&self, targets: &mut [Target]) {
        for index in 0..targets.len() {
            let mut lookups = std::mem::take(&mut targets[index].lookups);
            let target = &targets[index];
            lookups.retain_mut(|lookup| {
                let dimension = &targets[lookup.dimension];
                // The key of a dimension that could not be bound is not known.
                if dimension.fields.is_empty() {
                    return false;
                }
                let key = format!("lookup.{}", lookup.column.name);
                self.collect_error(target.config_index, &key, validate_lookup(target, lookup, dimension)).is_some()
            });
            targets[index].lookups = lookups;
        }
        assign_null_members(targets);
    }
}

pub(super) fn validate_dimension(name: &TableName, dimension: &TableConfig, lookup: &LookupConfig) -> Result<()> {
    let build_error = |cause: &str, remedy: &str| Err(Error::setup(format!("{name} {cause}"), remedy));
    if dimension.calendar.is_some() {
        let cause = "is a calendar, which has no versions";
        let names_version = lookup.at.is_some() || lookup.current;
        return if names_version {
            build_error(cause, "name the time in `on`, with no `at` or `current`")
        } else {
            Ok(())
        };
    }
    if dimension.surrogate_key.is_none() {
        return build_error("has no surrogate key to look up", "give it a `surrogate_key`");
    }
    if dimension.deletes() == DeletePolicy::Hard {
        let cause = "has hard deletes, which would leave rows pointing nowhere";
        return build_error(cause, "give it deletes = \"soft\" or \"ignore\"");
    }
    if dimension.history.is_on() && lookup.at.is_some() == lookup.current {
        let cause = "has history, so a lookup must say which version it wants";
        return build_error(cause, "give the lookup either `at` or current = true");
    }
    if !dimension.history.is_on() && lookup.at.is_some() {
        return build_error("has no history to read as of a time", "remove `at`, or give it `history`");
    }
    Ok(())
}

fn validate_lookup(target: &Target, lookup: &mut Lookup, dimension: &Target) -> Result<()> {
    if dimension.get_calendar().is_some() {
        return bind_calendar_lookup(target, lookup, dimension);
    }
    let on_columns: Vec<_> = lookup.on.iter().map(|index| &target.fields[*index].source_column).collect();
    let key_columns: Vec<_> = dimension.list_key_fields().map(|field| &field.source_column).collect();
    require_matching_types(&on_columns, &key_columns, &dimension.name)?;
    let are_inputs_stored = lookup.on.iter().chain(&lookup.as_of).all(|index| target.fields[*index].is_stored);
    if target.history && lookup.as_of.is_some() && !are_inputs_stored {
        return Err(Error::setup(
            "a table with history must keep the columns that an `at` lookup reads, to correct its old versions",
            "load the columns of `on` and `at` too",
        ));
    }
    Ok(())
}

/// Gives each dimension the members that `if_null` names. Their key is NULL, so that no source row can match one.
fn assign_null_members(targets: &mut [Target]) {
    let lookups = targets.iter().flat_map(|target| &target.lookups);
    let members: BTreeSet<_> = lookups.filter_map(|lookup| Some((lookup.dimension, lookup.if_null?))).collect();
    for (dimension, member) in members {
        let dimension = &mut targets[dimension];
        dimension.null_members.push(member);
        for index in &dimension.key {
            dimension.fields[*index].column.nullable = true;
        }
    }
}

pub fn resolve_time_reference(scope: &Scope<'_>, text: &str) -> Result<ColumnReference> {
    let reference = scope.resolve_reference(text)?;
    if reference.column.is_time() {
        return Ok(reference);
    }
    Err(Error::setup(format!("`{text}` is not a date or time"), "name a column that is"))
}

/// Rejects `on` columns that cannot hold the key of `table`.
pub fn require_matching_types(on: &[&Column], key: &[&Column], table: &TableName) -> Result<()> {
    on.iter().zip(key).try_for_each(|(reference, key)| require_matching_masks(reference, key))?;
    if on.len() == key.len() && on.iter().zip(key).all(|(left, right)| are_comparable(left, right)) {
        return Ok(());
    }
    let describe = |columns: &[&Column]| join_list(columns, |column| format!("{} {}", column.name, column.native));
    Err(Error::setup(
        format!("`on` is ({}), but the key of {table} is ({})", describe(on), describe(key)),
        "name one column of the same type for each key column, in its order",
    ))
}

fn are_comparable(left: &Column, right: &Column) -> bool {
    let is_number = |ty: Type| ty.is_integer() || matches!(ty, Type::Decimal(_) | Type::Float32 | Type::Float64);
    let is_local_time = |ty: Type| matches!(ty, Type::Date | Type::Timestamp(_));
    let is_untyped = |column: &Column| column.is_dynamically_typed && column.ty == Type::Other;
    discriminant(&left.ty) == discriminant(&right.ty)
        || is_number(left.ty) && is_number(right.ty)
        || is_local_time(left.ty) && is_local_time(right.ty)
        || left.converts_to_key(right)
        || is_untyped(left)
        || is_untyped(right)
}
