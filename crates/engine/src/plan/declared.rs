//! The `types` key: warehouse types that the package file declares for columns.
//!
//! Invariant: a key is never rounded, since two keys could become one. The loader converts the values of a table
//! that is read from the source, and SQL converts those of a derived table.

use std::collections::HashMap;

use nightload_core::model::{Column, Conversion, Type, name};
use nightload_core::sql::{DeclaredType, Dialect};
use nightload_core::{Error, Result};

use super::QueryPlan;
use super::model::{Field, Model, Origin, Target};
use crate::config;
use crate::config::{Diagnostics, Package};

/// Every type that `types` names, by its text in the package file.
#[derive(Debug, Default)]
pub struct DeclaredTypes(pub HashMap<String, DeclaredType>);

/// One entry of `types`.
struct Declaration<'a> {
    /// The entry's key in the package file, for its line number.
    key: String,
    field_index: usize,
    declared: &'a DeclaredType,
}

impl DeclaredTypes {
    /// Whether `table` must be derived, so that the warehouse converts one of its `fields`.
    pub fn needs_derivation(&self, table: &config::TableConfig, fields: &[Field]) -> bool {
        table.types.iter().any(|(column_name, type_name)| {
            let Some(declared) = self.0.get(type_name) else { return false };
            let is_converted = |index: usize| fields[index].source_column.native != declared.column.native;
            declared.needs_sql_cast && find_field(fields, column_name).is_ok_and(is_converted)
        })
    }

    /// Whether `table` declares a type for the time at `index` in `fields` that loses whole microseconds.
    pub fn rounds_time(&self, table: &config::TableConfig, fields: &[Field], index: usize) -> bool {
        let rank_precision = |ty: Type| match ty {
            Type::Date => 0,
            Type::Timestamp(digits) | Type::Instant(digits) => 1 + digits.min(6),
            _ => 7,
        };
        let source_precision = rank_precision(fields[index].source_column.ty);
        table.types.iter().any(|(column_name, type_name)| {
            let is_coarser =
                self.0.get(type_name).is_some_and(|declared| rank_precision(declared.ty) < source_precision);
            is_coarser && find_field(fields, column_name).is_ok_and(|found| found == index)
        })
    }

    /// The valid entries of `types` for `target`, and an error for each unknown or repeated column.
    fn list_declarations(&self, package: &Package, target: &Target) -> (Vec<Declaration<'_>>, Vec<Error>) {
        let mut declarations = Vec::<Declaration<'_>>::new();
        let mut errors = Vec::new();
        // A target without fields could not be bound.
        if target.replica.is_some() || target.fields.is_empty() {
            return (declarations, errors);
        }
        let place = package.locate_table(target.config_index);
        for (column_name, type_name) in &package.tables[target.config_index].get_ref().types {
            let key = format!("types.{column_name}");
            match (find_field(&target.fields, column_name), self.0.get(type_name)) {
                (Err(error), _) => errors.push(place.add_location(&key, error)),
                (Ok(index), _) if declarations.iter().any(|earlier| earlier.field_index == index) => {
                    errors.push(place.build_error(
                        &key,
                        format!("`types` names `{column_name}` twice"),
                        "name it once",
                    ));
                }
                (Ok(field_index), Some(declared)) => declarations.push(Declaration { key, field_index, declared }),
                // An unknown type was reported when it was resolved.
                (Ok(_), None) => {}
            }
        }
        (declarations, errors)
    }

    /// The source columns that are declared as numbers in derived tables, each with the index of its replica.
    pub fn find_numeric_columns(&self, package: &Package, target: &Target) -> Vec<(usize, Column)> {
        let mut columns = Vec::new();
        let Some(derivation) = target.get_query() else { return columns };
        for declaration in self.list_declarations(package, target).0 {
            let value = &derivation.get_values()[declaration.field_index];
            if value.is_column && declaration.declared.ty.is_number() {
                let reference = &value.reads[0];
                columns.push((derivation.get_replica(reference), reference.column.clone()));
            }
        }
        columns
    }

    /// Gives the declared fields their columns and conversions. The key of a derived table is converted in its replica.
    pub fn apply_to_fields(&self, package: &Package, model: &mut Model, diagnostics: &Diagnostics) {
        for target_index in 0..model.targets.len() {
            let table_index = model.targets[target_index].config_index;
            let is_utc = model.find_source_zone(&model.targets[target_index]).is_some_and(is_always_utc);
            let (declarations, errors) = self.list_declarations(package, &model.targets[target_index]);
            errors.into_iter().for_each(|error| diagnostics.add_table_error(table_index, error));
            for declaration in declarations {
                if let Err(error) = declare_field(model, target_index, &declaration, is_utc) {
                    diagnostics.add_table_error(
                        table_index,
                        package.locate_table(table_index).add_location(&declaration.key, error),
                    );
                }
            }
        }
        for target in &model.targets {
            if let Err(error) = require_comparable_keys(model, target) {
                diagnostics.add_table_error(
                    target.config_index,
                    package.locate_table(target.config_index).add_location("types", error),
                );
            }
        }
    }

    /// Converts the declared values of a derived table in SQL, and returns whether there are any.
    /// Computed fields must have their types by now.
    pub fn cast_values(&self, package: &Package, dialect: &dyn Dialect, target: &mut Target) -> bool {
        let (declarations, _) = self.list_declarations(package, target);
        let Origin::Derived(derivation) = &mut target.origin else { return false };
        let mut has_casts = false;
        for (index, field) in target.fields.iter().enumerate().filter(|(index, _)| !target.key.contains(index)) {
            let is_this_field = |declaration: &&Declaration<'_>| declaration.field_index == index;
            if let Some(declaration) = declarations.iter().find(is_this_field) {
                let value = &mut derivation.get_values_mut()[index];
                value.sql = dialect.cast_to_declared(&value.sql, field.source_column.ty, declaration.declared);
                value.is_column = false;
                has_casts = true;
            }
        }
        has_casts
    }
}

/// The index of the stored field that `text` names, as the warehouse or as the source does.
fn find_field(fields: &[Field], text: &str) -> Result<usize> {
    // A row hash has no source, and a seventh digit follows its time.
    let is_loaded = |field: &Field| {
        let is_row_hash = field.source_column.engine.is_empty() && field.source_column.ty == Type::Uuid;
        field.is_stored && !is_row_hash && field.conversion != Conversion::SeventhDigit
    };
    let indexes: Vec<_> = (0..fields.len()).filter(|index| is_loaded(&fields[*index])).collect();
    let warehouse_names = indexes.iter().map(|index| fields[*index].column.name.as_str());
    let source_names = indexes.iter().map(|index| fields[*index].source_column.name.as_str());
    let found = match name::find_name(&name::unquote_identifier(text), warehouse_names)? {
        Some(found) => found,
        None => name::require_name("loaded column", text, source_names)?,
    };
    Ok(indexes[found])
}

fn is_always_utc(zone: &jiff::tz::TimeZone) -> bool {
    let epoch = jiff::Timestamp::UNIX_EPOCH;
    zone.to_offset(epoch).seconds() == 0 && zone.following(epoch).next().is_none()
}

fn declare_field(model: &mut Model, target_index: usize, declaration: &Declaration<'_>, is_utc: bool) -> Result<()> {
    let index = declaration.field_index;
    let target = &mut model.targets[target_index];
    let declared = &declaration.declared.adapt_to_source(target.fields[index].source_column.ty);
    let key_index = target.key.iter().position(|key| *key == index);
    let is_normalized = target
        .normalized_fields
        .iter()
        .any(|(normalized, original)| *original == index && !target.is_time_copy(*normalized));
    let is_key = key_index.is_some() || is_normalized || target.is_lookup_key(index);
    let base_mirror = target.get_query().map(QueryPlan::get_key_replica);
    let field = &mut target.fields[index];
    require_convertible(&field.source_column, declared, is_utc)?;
    if key_index.is_some() && declared.needs_sql_cast && field.source_column.native != declared.column.native {
        return Err(Error::setup(
            format!("`{}` is part of the key, and {} can change its values", field.column.name, declared.column.native),
            "declare a type that stores each value as it is",
        ));
    }
    set_type(field, declared, !is_key);
    if let (Some(key_index), Some(mirror_index)) = (key_index, base_mirror) {
        let replica = &mut model.targets[mirror_index];
        set_type(&mut replica.fields[replica.key[key_index]], declared, false);
    }
    Ok(())
}

fn set_type(field: &mut Field, declared: &DeclaredType, may_round: bool) {
    let mut column = declared.column.copy_without_constraints(&field.column.name);
    column.nullable = field.column.nullable;
    if matches!((declared.ty, field.column.ty), (Type::Text(_), Type::Text(_))) {
        column.collation = field.column.collation.clone();
        column.text_comparison = field.column.text_comparison;
        column.equality = field.column.equality.clone();
    }
    field.column = column;
    field.conversion = Conversion::Declared { ty: declared.ty, may_round };
}

fn require_convertible(from: &Column, declared: &DeclaredType, is_utc: bool) -> Result<()> {
    let cause = format!("`{}` is {}, which cannot be converted to {}", from.name, from.native, declared.column.native);
    let is_convertible = match (from.ty, declared.ty) {
        (Type::Date | Type::Timestamp(_), Type::Instant(_)) if !is_utc => {
            return Err(Error::setup(
                format!("{cause}: its values have no time zone, and the source's is not UTC"),
                "declare a type without a time zone, or convert the value in `select`",
            ));
        }
        _ if from.is_dynamically_typed || from.engine.is_empty() => true,
        (Type::Bytes(_), to) => matches!(to, Type::Bytes(_)),
        (_, Type::Bytes(_)) => false,
        (Type::Text(_) | Type::Other, _) | (_, Type::Text(_) | Type::Other) => true,
        (Type::Bool, to) => to == Type::Bool || to.is_number(),
        (number, Type::Bool) => number.is_number(),
        (from, to) => from.has_same_category(to),
    };
    if is_convertible { Ok(()) } else { Err(Error::setup(cause, "declare another type, or convert it in `select`")) }
}

/// Refuses a declared type that the warehouse could not compare with the column that it is matched to.
fn require_comparable_keys(model: &Model, target: &Target) -> Result<()> {
    let mut pairs = Vec::new();
    for lookup in &target.lookups {
        let on = lookup.on.iter().map(|index| &target.fields[*index]);
        pairs.extend(on.zip(model.targets[lookup.dimension].list_key_fields()));
    }
    if let Some(derivation) = target.get_query() {
        pairs.extend(target.list_key_fields().zip(model.targets[derivation.get_key_replica()].list_key_fields()));
        for join in derivation.list_joins() {
            let on = join.condition.on.iter().filter_map(|on| {
                model.targets[derivation.get_replica(on)]
                    .fields
                    .iter()
                    .find(|field| field.source_column.name == on.column.name)
            });
            pairs.extend(on.zip(model.targets[derivation.get_scan(join.right).replica].list_key_fields()));
        }
    }
    for (field, key) in pairs {
        let is_declared = field.conversion.is_declared() || key.conversion.is_declared();
        if is_declared && !field.column.ty.has_same_category(key.column.ty) {
            let (field, key) = (&field.column, &key.column);
            return Err(Error::setup(
                format!(
                    "`{}` is {}, but is matched to `{}`, which is {}",
                    field.name, field.native, key.name, key.native
                ),
                "declare the same type for both in `types`, or for neither",
            ));
        }
    }
    Ok(())
}
