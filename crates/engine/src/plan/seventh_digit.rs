//! Times with seven fractional digits, in a warehouse whose types have six: the time without its seventh digit, and a
//! small integer column beside it.
//!
//! Invariant: the two columns together lose nothing. A column that exists as text stays text, and so does one that
//! a lookup or a join matches, since those compare one column with one column.

use std::collections::BTreeMap;

use nightload_core::model::{Column, Conversion, KeyGuard, TableName, Type, name};
use nightload_core::sql::Dialect;

use super::model::{Field, Model, Origin, Target};
use super::{ColumnReference, Expression};
use crate::plan::TableMetadata;

const SUFFIX: &str = "_100ns";

/// Splits every field that can be split. Targets must have their existing tables and declared types by now.
pub fn split_seventh_digits(dialect: &dyn Dialect, model: &mut Model, loaded: &BTreeMap<TableName, TableMetadata>) {
    let splitter = Splitter { dialect, loaded };
    // Replicas come first, since derived tables follow them.
    for is_derived in [false, true] {
        for target_index in 0..model.targets.len() {
            if model.targets[target_index].get_query().is_some() != is_derived {
                continue;
            }
            // In reverse, so that an inserted field does not shift those that are still to come.
            for index in (0..model.targets[target_index].fields.len()).rev() {
                let Some(time_column) = splitter.find_time_column(&model.targets[target_index].fields[index]) else {
                    continue;
                };
                if is_derived {
                    splitter.split_derived_field(model, target_index, index, time_column);
                } else if splitter.can_split(model, target_index, index) {
                    splitter.split_field(&mut model.targets[target_index], index, time_column);
                }
            }
        }
    }
}

/// The column of `replica` that holds the seventh digit of the source column `source_name`.
pub fn find_digit_column<'a>(replica: &'a Target, source_name: &str) -> Option<&'a Column> {
    let is_digit =
        |field: &&Field| field.conversion == Conversion::SeventhDigit && field.source_column.name == source_name;
    replica.fields.iter().find(is_digit).map(|field| &field.column)
}

/// The columns that a new plain copy has for the column `source`.
pub fn list_copied_columns(dialect: &dyn Dialect, source: &Column, is_indexed: bool) -> Vec<Column> {
    let Some(time_column) = map_first_six_digits(dialect, source, &source.name) else {
        return vec![dialect.map_column(source, is_indexed)];
    };
    vec![time_column, dialect.map_column(&Column::new(format!("{}{SUFFIX}", source.name), Type::Int16), false)]
}

/// The column `name` for the first six digits of `source`, if the warehouse has a type for those and none for seven.
fn map_first_six_digits(dialect: &dyn Dialect, source: &Column, name: &str) -> Option<Column> {
    let ty = match source.ty {
        Type::Time(7) => Type::Time(6),
        Type::Timestamp(7) => Type::Timestamp(6),
        Type::Instant(7) => Type::Instant(6),
        _ => return None,
    };
    let column = dialect.map_column(&Column::new(name, ty), false);
    let becomes_text = matches!(dialect.map_column(source, false).ty, Type::Text(_));
    (becomes_text && column.ty == ty).then_some(column)
}

struct Splitter<'a> {
    dialect: &'a dyn Dialect,
    loaded: &'a BTreeMap<TableName, TableMetadata>,
}

impl Splitter<'_> {
    fn find_time_column(&self, field: &Field) -> Option<Column> {
        let column = map_first_six_digits(self.dialect, &field.source_column, &field.column.name)?;
        Some(Column { nullable: field.column.nullable, ..column })
    }

    fn choose_digit_name(&self, target: &Target, time_name: &str) -> String {
        let plain = format!("{time_name}{SUFFIX}");
        let is_taken = target.list_columns().iter().any(|column| column.name == plain);
        if is_taken || self.dialect.validate_identifier(&plain).is_err() {
            format!("{}_{}{SUFFIX}", name::build_slug(time_name), name::build_short_hash(time_name))
        } else {
            plain
        }
    }

    fn can_split(&self, model: &Model, target_index: usize, index: usize) -> bool {
        let target = &model.targets[target_index];
        let field = &target.fields[index];
        if field.conversion.is_declared() || is_matched(model, target_index, index) {
            return false;
        }
        // A derived table has the same key columns as its base replica.
        if let Some(key_index) = target.key.iter().position(|key| *key == index) {
            let mut readers = model.targets.iter().enumerate();
            let keeps_text_key = |(reader_index, reader): (usize, &Target)| {
                reader.get_query().is_some_and(|query| query.get_key_replica() == target_index)
                    && !self.can_split(model, reader_index, reader.key[key_index])
            };
            if readers.any(keeps_text_key) {
                return false;
            }
        }
        let find_existing = |name: &str| target.existing.as_ref()?.find_column(name).ok()?;
        let Some(found) = find_existing(&field.column.name) else { return true };
        let loaded = self.loaded.get(&target.name);
        let was_declared =
            loaded.is_some_and(|loaded| loaded.columns.iter().any(|old| old.name == found.name && old.is_declared));
        let is_text = matches!(found.ty, Type::Text(_)) && !was_declared;
        let has_digit_column = find_existing(&self.choose_digit_name(target, &field.column.name)).is_some();
        !is_text && (has_digit_column || loaded.is_some_and(|loaded| loaded.is_owned))
    }

    /// Gives the field at `index` its `time_column`, and inserts the digit's field after it.
    fn split_field(&self, target: &mut Target, index: usize, time_column: Column) {
        let digit = Column::new(self.choose_digit_name(target, &time_column.name), Type::Int16);
        let digit_column = Column { nullable: time_column.nullable, ..self.dialect.map_column(&digit, false) };
        let field = &mut target.fields[index];
        field.column = time_column;
        field.conversion = Conversion::Microseconds;
        let digit_field = Field { column: digit_column, conversion: Conversion::SeventhDigit, ..field.clone() };
        target.fields.insert(index + 1, digit_field);

        let shift = |other: &mut usize| *other += usize::from(*other > index);
        let shift_key = |key: &mut Vec<usize>| {
            key.iter_mut().for_each(shift);
            if let Some(key_index) = key.iter().position(|key| *key == index) {
                key.insert(key_index + 1, index + 1);
            }
        };
        shift_key(&mut target.key);
        for lookup in &mut target.lookups {
            lookup.on.iter_mut().chain(&mut lookup.as_of).for_each(shift);
        }
        for (mut normalized, mut original) in std::mem::take(&mut target.normalized_fields) {
            shift(&mut normalized);
            shift(&mut original);
            target.normalized_fields.insert(normalized, original);
        }
        if let Origin::Read(input) = &mut target.origin {
            input.guards.iter_mut().for_each(|guard| shift(&mut guard.column_index));
            let time_guard = input.guards.iter().find(|guard| guard.column_index == index).cloned();
            input.guards.extend(time_guard.map(|guard| KeyGuard { column_index: index + 1, ..guard }));
            shift_key(&mut input.key);
            input.columns.insert(index + 1, input.columns[index].clone());
        }
    }

    fn split_derived_field(&self, model: &mut Model, target_index: usize, index: usize, time_column: Column) {
        let can_split = self.can_split(model, target_index, index);
        let Some(derivation) = model.targets[target_index].get_query() else { return };
        let mut value = derivation.get_values()[index].clone();
        let reference = &value.reads[0];
        let scan = derivation.get_scan(reference.scan);
        let Some(digit_column) = find_digit_column(&model.targets[scan.replica], &reference.column.name) else {
            return;
        };
        let digit_reference = ColumnReference { scan: reference.scan, column: digit_column.clone() };
        let digit = Expression::from_column(self.dialect, &scan.alias, digit_reference);

        let target = &mut model.targets[target_index];
        let field = &mut target.fields[index];
        let mut digit_value = None;
        value.reads.extend(digit.reads.clone());
        let combined_sql = match field.conversion {
            Conversion::Declared { ty: Type::Time(6) | Type::Timestamp(6) | Type::Instant(6), .. } => {
                self.dialect.render_rounded_time(&value.sql, &digit.sql, time_column.ty)
            }
            Conversion::Declared { ty: Type::Text(_), .. } => {
                self.dialect.render_time_as_text(&value.sql, &digit.sql, time_column.ty)
            }
            Conversion::Declared { .. } => None,
            // Versions start on whole microseconds, so a lookup's `at` does not need the digit.
            _ if can_split && !field.is_stored => {
                field.column = time_column;
                None
            }
            _ if can_split => {
                self.split_field(target, index, time_column);
                digit_value = Some(digit);
                None
            }
            _ => self.dialect.render_time_as_text(&value.sql, &digit.sql, time_column.ty),
        };
        if let Some(sql) = combined_sql {
            value.sql = sql;
        }
        if let Origin::Derived(derivation) = &mut target.origin {
            derivation.get_values_mut().splice(index..=index, std::iter::once(value).chain(digit_value));
        }
    }
}

/// Whether a lookup or a join compares the field at `index`, or its normalized form, with another field.
fn is_matched(model: &Model, target_index: usize, index: usize) -> bool {
    let target = &model.targets[target_index];
    let is_key = target.key.contains(&index);
    let mut lookups = model.targets.iter().flat_map(|other| &other.lookups);
    let is_looked_up = is_key && lookups.any(|lookup| lookup.dimension == target_index);
    let is_joined = model.targets.iter().filter_map(Target::get_query).any(|derivation| {
        let holds_key = |on: &ColumnReference| {
            derivation.get_replica(on) == target_index && on.column.name == target.fields[index].source_column.name
        };
        let mut joins = derivation.list_joins();
        joins.any(|join| {
            is_key && derivation.get_scan(join.right).replica == target_index || join.condition.on.iter().any(holds_key)
        })
    });
    let is_normalized = target.normalized_fields.iter().any(|(field, original)| [*field, *original].contains(&index));
    is_normalized || is_looked_up || is_joined || target.is_lookup_key(index)
}
