//! Adds normalized columns to the targets whose keys, lookups or joins the warehouse would compare wrongly.
//!
//! Invariant: afterwards, the warehouse's `=` on `Target::key`, `Lookup::on` and `JoinCondition::on` is the source's. A
//! reference is compared as a foreign key is: converted to the key's type, under the key's collation.

use nightload_core::model::{
    CaseSensitivity, Column, Conversion, Equality, Irregularity, KeyGuard, NormalForm, Normalization, StableEncode,
    TableName, Type, is_blank_padded,
};
use nightload_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Binder;
use crate::plan::model::{Field, Origin, Target};
use crate::plan::{ColumnReference, Expression, ScanId};

/// What is stored about the equality by which a table's rows were matched.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyEquality {
    /// The collation of each key column that is not compared exactly. `None` in a record of format version 1.
    pub collations: Option<Vec<String>>,
    /// Each key has passed an `Irregularity::Spelling` guard, or is stored with the digest of its spelling.
    checks_spelling: bool,
}

impl KeyEquality {
    pub fn from_target(target: &Target) -> Self {
        let describe_collation = |column: &Column| match (&column.equality, &column.collation) {
            (Equality::PrimaryKey(_), _) => column.equality.describe(),
            (_, Some(collation)) => collation.clone(),
            (equality, None) => format!("{} {}", equality.describe(), column.text_comparison.encode_stable()),
        };
        let columns = target.list_key_fields().map(|field| field.source_column.get_original());
        let collated =
            columns.filter(|column| !column.text_comparison.is_exact() || column.equality != Equality::Plain);
        Self {
            collations: Some(collated.map(describe_collation).collect()),
            checks_spelling: target.checks_key_spelling,
        }
    }
}

/// One column of a key that lookups or joins refer to.
struct ReferencedKey {
    table: TableName,
    column: Column,
    is_normalized: bool,
    has_spelling_guard: bool,
}

impl Binder<'_> {
    pub(super) fn normalize_keys(&self, targets: &mut [Target]) -> Result<()> {
        let unchecked_tables = self.list_unchecked_tables(targets);
        for index in 0..targets.len() {
            let location = self.package.locate_table(targets[index].config_index);
            self.normalize_key(targets, index, &unchecked_tables)
                .map_err(|error| location.add_location("key", error))?;
        }
        for index in 0..targets.len() {
            if targets[index].get_block().is_some() {
                self.require_plain_references(targets, index);
                continue;
            }
            self.normalize_lookups(targets, index);
            self.normalize_joins(targets, index);
            self.normalize_comparisons(targets, index)?;
            self.copy_rounded_times(targets, index);
        }
        Ok(())
    }

    /// The source tables with warehouse rows whose keys no `Irregularity::Spelling` guard has checked. The source's
    /// spelling of those keys is lost, so their digests cannot be computed.
    fn list_unchecked_tables(&self, targets: &[Target]) -> Vec<TableName> {
        let is_unchecked = |target: &&Target| {
            target.list_key_fields().any(|field| field.source_column.has_text_spellings())
                && self.warehouse_tables.contains(&target.name)
                && self.table_metadata.get(&target.name).is_none_or(|loaded| !loaded.key_equality.checks_spelling)
        };
        targets.iter().filter(is_unchecked).map(|target| target.source.clone()).collect()
    }

    fn normalize_key(&self, targets: &mut [Target], index: usize, unchecked_tables: &[TableName]) -> Result<()> {
        if targets[index].is_keyless() || targets[index].get_block().is_some() {
            return Ok(());
        }
        let table = targets[index].source.clone();
        let has_irregular_keys = self.irregular_tables.contains(&table);
        targets[index].has_irregular_keys = has_irregular_keys;
        for (key_index, field_index) in targets[index].key.clone().into_iter().enumerate() {
            let source = targets[index].fields[field_index].source_column.clone();
            let is_nullable = source.nullable && !source.identity;
            let merges_spellings = source.has_text_spellings()
                && !self.dialect.map_column(&source, true).is_dynamically_typed
                && !unchecked_tables.contains(&table);
            targets[index].checks_key_spelling |= merges_spellings;
            let irregularities = [
                merges_spellings.then_some(Irregularity::Spelling(source.ty)),
                is_nullable.then_some(Irregularity::Null),
                self.adds_padding(&source).then_some(Irregularity::TrailingSpace),
            ];
            let irregularities: Vec<_> = irregularities.into_iter().flatten().collect();
            let is_collated = matches!(source.equality, Equality::Windows(_));
            let is_irregular = has_irregular_keys && (is_collated || !irregularities.is_empty());
            if self.reproduces_equality(&source)? && !is_irregular {
                for irregularity in irregularities {
                    add_guard(&mut targets[index], field_index, irregularity, &table);
                }
                continue;
            }
            targets[index].fields[field_index].column.nullable |= is_nullable && has_irregular_keys;
            if is_nullable && !has_irregular_keys {
                add_guard(&mut targets[index], field_index, Irregularity::Null, &table);
            }
            let rule = Normalization { key: source.clone(), source, form: NormalForm::KeyDigest };
            targets[index].key[key_index] = self.add_field(targets, index, field_index, rule);
        }
        Ok(())
    }

    fn normalize_lookups(&self, targets: &mut [Target], index: usize) {
        for (lookup_index, lookup) in targets[index].lookups.clone().into_iter().enumerate() {
            if lookup.finds_day {
                continue;
            }
            let keys = list_referenced_keys(&targets[lookup.dimension]);
            for (key_index, key) in keys.iter().enumerate() {
                let field_index = lookup.on[key_index];
                if let Some(rule) = self.choose_rule(&targets[index].fields[field_index].source_column, key) {
                    let normalized_index = self.add_field(targets, index, field_index, rule);
                    targets[index].lookups[lookup_index].on[key_index] = normalized_index;
                } else if let Some(irregularity) = self.find_irregularity(key) {
                    let (reader_index, column_index) = find_input_field(targets, index, field_index);
                    add_guard(&mut targets[reader_index], column_index, irregularity, &key.table);
                }
            }
        }
    }

    /// Only the loader computes normalized columns, and it never sees the values of a query.
    fn require_plain_references(&self, targets: &[Target], index: usize) {
        let target = &targets[index];
        for lookup in target.lookups.iter().filter(|lookup| !lookup.finds_day) {
            for (field_index, key) in lookup.on.iter().zip(list_referenced_keys(&targets[lookup.dimension])) {
                let reference = &target.fields[*field_index].source_column;
                let Some(rule) = self.choose_rule(reference, &key) else { continue };
                let cause = format!(
                    "the warehouse does not compare `{}` with the key `{}` of {} as the source does",
                    reference.name, key.column.name, key.table
                );
                let remedy = match rule.form {
                    NormalForm::Converted => {
                        "if the key's type holds each value exactly, CAST it to that type in the query; or else make the \
                         lookup in a table with `source` and read that by `ref`"
                    }
                    _ => {
                        "define the dimension by a query too, or make the lookup in a table with `source` and read that by `ref`"
                    }
                };
                self.collect_error::<()>(
                    target.config_index,
                    &format!("lookup.{}", lookup.column.name),
                    Err(Error::setup(cause, remedy)),
                );
            }
        }
    }

    fn normalize_joins(&self, targets: &mut [Target], index: usize) {
        let Some(mut derivation) = targets[index].get_query().cloned() else { return };
        let replicas: Vec<_> = targets[index].list_replicas().collect();
        for join in derivation.list_joins_mut() {
            for (reference, key) in
                join.condition.on.iter_mut().zip(list_referenced_keys(&targets[replicas[join.right.0]]))
            {
                let mirror_index = replicas[reference.scan.0];
                let Some(field_index) = find_field(&targets[mirror_index], &reference.column) else { continue };
                if let Some(rule) = self.choose_rule(&reference.column, &key) {
                    let normalized_index = self.add_field(targets, mirror_index, field_index, rule);
                    reference.column = targets[mirror_index].fields[normalized_index].source_column.clone();
                } else if let Some(irregularity) = self.find_irregularity(&key) {
                    add_guard(&mut targets[mirror_index], field_index, irregularity, &key.table);
                }
            }
        }
        targets[index].origin = Origin::Derived(derivation);
    }

    /// Makes each lookup whose `at` column is rounded by `types` read an exact copy of that column.
    fn copy_rounded_times(&self, targets: &mut [Target], index: usize) {
        let table = self.package.tables[targets[index].config_index].get_ref();
        for lookup_index in 0..targets[index].lookups.len() {
            let Some(field_index) = targets[index].lookups[lookup_index].as_of else { continue };
            if self.declared_types.rounds_time(table, &targets[index].fields, field_index) {
                let source = targets[index].fields[field_index].source_column.clone();
                let rule = Normalization { key: source.clone(), source, form: NormalForm::Converted };
                targets[index].lookups[lookup_index].as_of = Some(self.add_field(targets, index, field_index, rule));
            }
        }
    }

    /// The rare values of a reference that the warehouse would wrongly match with `key`.
    fn find_irregularity(&self, key: &ReferencedKey) -> Option<Irregularity> {
        if key.has_spelling_guard {
            return Some(Irregularity::Spelling(key.column.ty));
        }
        self.adds_padding(&key.column).then_some(Irregularity::TrailingSpace)
    }

    /// Returns `None` if the warehouse can compare `reference` with the key as it is.
    fn choose_rule(&self, reference: &Column, key: &ReferencedKey) -> Option<Normalization> {
        let form = match key.is_normalized {
            true => NormalForm::ReferenceDigest,
            false if self.needs_conversion(reference, &key.column) => NormalForm::Converted,
            false => return None,
        };
        Some(Normalization { source: reference.clone(), key: key.column.clone(), form })
    }

    fn needs_conversion(&self, reference: &Column, key: &Column) -> bool {
        if is_blank_padded(reference) && !key.text_comparison.trailing_spaces {
            return reference.engine != self.dialect.engine();
        }
        if key.is_dynamically_typed && reference.converts_to_key(key) {
            return true;
        }
        let stored = [reference, key].map(|column| self.dialect.map_column(column, true));
        let stored_types = stored.each_ref().map(|column| column.ty);
        // An inferred member would get a rounded key.
        if !stored[1].is_dynamically_typed && count_fraction_digits(reference.ty) > count_fraction_digits(key.ty) {
            return true;
        }
        let are_stored_as_numbers = stored_types.iter().all(|ty| ty.is_integer() || matches!(ty, Type::Decimal(_)));
        let is_textual = |ty: Type| matches!(ty, Type::Text(_) | Type::Other);
        match (reference.ty, key.ty) {
            (left, right) if left == right || is_textual(left) || is_textual(right) => false,
            (Type::Bytes(_), Type::Bytes(_)) => false,
            (Type::Time(_), Type::Time(_))
            | (Type::Timestamp(_), Type::Timestamp(_))
            | (Type::Instant(_), Type::Instant(_)) => is_textual(stored_types[0]) != is_textual(stored_types[1]),
            _ => !are_stored_as_numbers,
        }
    }

    /// Whether the warehouse's `=`, after `Dialect::folded`, compares the values of `source` as the source does.
    fn reproduces_equality(&self, source: &Column) -> Result<bool> {
        let stored = self.dialect.map_column(source, true);
        let has_same_type = stored.engine == source.engine && stored.native == source.native;
        Ok(match &source.equality {
            Equality::Plain if source.has_variable_scale() => matches!(stored.ty, Type::Decimal(_)),
            Equality::Plain if matches!(source.ty, Type::Float32 | Type::Float64) => {
                self.dialect.compares_floats_by_value()
            }
            Equality::Plain => stored.text_comparison.case <= source.text_comparison.case,
            Equality::Windows(_) | Equality::PaddedBytes => stored.equality == source.equality,
            Equality::Interval | Equality::EmbeddedNumbers => has_same_type,
            Equality::Lowercase(_) | Equality::Icu(_) | Equality::Weighted(_) => false,
            Equality::PrimaryKey(_) | Equality::Parsed(_) => false,
            Equality::Unsupported(_) if has_same_type && source.text_comparison.case == CaseSensitivity::Exact => true,
            Equality::Unsupported(comparison) => {
                return Err(Error::setup(
                    format!("the key column `{}` is compared by {comparison}, which cannot be reproduced", source.name),
                    "name other columns that identify a row in `key`",
                ));
            }
        })
    }

    /// Whether the warehouse ignores trailing spaces that the source does not.
    fn adds_padding(&self, source: &Column) -> bool {
        self.dialect.map_column(source, true).text_comparison.trailing_spaces && !source.text_comparison.trailing_spaces
    }

    /// Returns the index of the target's field that `rule` computes from the field at `source_index`.
    pub(super) fn add_field(
        &self,
        targets: &mut [Target],
        index: usize,
        source_index: usize,
        rule: Normalization,
    ) -> usize {
        let from = rule.clone().into_column();
        let known = targets[index].normalized_fields.iter().find(|(known_index, known_source_index)| {
            **known_source_index == source_index && targets[index].fields[**known_index].source_column.name == from.name
        });
        if let Some((known_index, _)) = known {
            return *known_index;
        }
        let (reader_index, column_index) = find_input_field(targets, index, source_index);
        if reader_index != index {
            self.add_field(targets, reader_index, column_index, rule);
        }
        let target = &mut targets[index];
        let mut column = self.dialect.map_column(&from, true);
        match &mut target.origin {
            Origin::Read(input) => input.columns.push(from.clone()),
            Origin::Select(_) => unreachable!("a query has no normalized fields"),
            Origin::Calendar(_) => unreachable!("every warehouse compares dates exactly"),
            Origin::Derived(derivation) => {
                let scan = derivation.get_values()[source_index].reads[0].scan;
                // Two joins may have columns of one name.
                if scan != ScanId::BASE {
                    column.name += &format!("_{scan}");
                }
                let reference = ColumnReference { scan, column: from.clone() };
                let value = Expression::from_column(self.dialect, &derivation.get_scan(scan).alias, reference);
                derivation.get_values_mut().push(value);
            }
        }
        let is_stored = target.fields[source_index].is_stored;
        target.fields.push(Field {
            column,
            source_column: from,
            conversion: Conversion::Exact,
            is_stored,
            is_tracked: false,
        });
        target.normalized_fields.insert(target.fields.len() - 1, source_index);
        target.fields.len() - 1
    }
}

impl Target {
    /// Whether the field at `index` is the exact copy of a time that `types` rounds.
    pub fn is_time_copy(&self, index: usize) -> bool {
        self.normalized_fields.contains_key(&index)
            && self.lookups.iter().any(|lookup| lookup.as_of == Some(index))
            && !self.lookups.iter().any(|lookup| lookup.on.contains(&index))
    }

    /// Whether an existing table has another SQL Server collation for a key column than the source has.
    pub fn has_mismatched_collation(&self) -> bool {
        let is_collated = |field: &&Field| matches!(field.source_column.equality, Equality::Windows(_));
        self.list_key_fields().filter(is_collated).any(|field| field.column.equality != field.source_column.equality)
    }
}

fn count_fraction_digits(ty: Type) -> i16 {
    match ty {
        Type::Decimal(Some((_, scale))) => scale,
        Type::Decimal(None) => i16::MAX,
        Type::Time(digits) | Type::Timestamp(digits) | Type::Instant(digits) => digits.into(),
        _ => 0,
    }
}

fn list_referenced_keys(target: &Target) -> Vec<ReferencedKey> {
    let describe_key = |field: &Field| ReferencedKey {
        table: target.source.clone(),
        column: field.source_column.get_original().clone(),
        is_normalized: field.source_column.normalization.is_some(),
        has_spelling_guard: target.checks_key_spelling && field.source_column.has_text_spellings(),
    };
    target.list_key_fields().map(describe_key).collect()
}

pub(super) fn find_field(target: &Target, source: &Column) -> Option<usize> {
    target.fields.iter().position(|field| field.source_column.name == source.name)
}

/// Returns the indexes of the target and field that read a field's value from the source: its own, or its replica's.
fn find_input_field(targets: &[Target], index: usize, field_index: usize) -> (usize, usize) {
    let in_mirror = targets[index].get_query().and_then(|derivation| {
        let reference = derivation.get_values()[field_index].reads.first()?;
        let mirror_index = derivation.get_replica(reference);
        Some((mirror_index, find_field(&targets[mirror_index], &reference.column)?))
    });
    in_mirror.unwrap_or((index, field_index))
}

/// A derived target needs no guard, since its replica has one.
fn add_guard(target: &mut Target, column_index: usize, irregularity: Irregularity, keyed_table: &TableName) {
    if let Origin::Read(input) = &mut target.origin {
        input.guards.push(KeyGuard { column_index, irregularity, keyed_table: keyed_table.clone() });
    }
}
