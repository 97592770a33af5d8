//! Computes the masked form of a column, and of its cells.
//!
//! Invariant: masking cannot fail, so no error quotes a clear value. Warehouses store hashes, so their input must not
//! change.

use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use nightload_core::model::{
    Cell, Column, ColumnMask, InitialValue, MaskKind, Row, RowWriter, Table, TableName, Type, Value,
};
use nightload_core::{Error, Result};
use sha2::Sha256;

use crate::config::{MaskRule, Package};

const HASH_BYTES: usize = 32;
const HASH_LENGTH: usize = 2 * HASH_BYTES;
const KEY_ID_BYTES: usize = 4;
const TOKEN_BYTES: usize = 16;
const VISIBLE_CHARACTER_COUNT: usize = 4;
/// Stands for a value that `last4` would show whole, or cannot read.
const HIDDEN_VALUE: &str = "****";

pub struct Masker {
    rules: Vec<MaskRule>,
    /// Has taken the key, and no message yet.
    hasher: Hmac<Sha256>,
    key_id: String,
}

impl Masker {
    pub fn new(package: &Package, source_name: &str) -> Result<Self> {
        let hasher = Hmac::<Sha256>::new_from_slice(package.mask.get_key().as_bytes()).map_err(Error::failed)?;
        let key_digest = hasher.clone().chain_update(b"\xFFnightload key id").finalize().into_bytes();
        let mut rules = package.list_mask_rules();
        rules.retain(|rule| rule.pattern.matches_source(source_name));
        Ok(Self { rules, hasher, key_id: hex::encode(&key_digest[..KEY_ID_BYTES]) })
    }

    pub fn mask_table(&self, table: &mut Table) {
        for column in &mut table.columns {
            self.mask_column(&table.name, column);
        }
    }

    /// Gives `column` the type of its masked values, if a rule matches it.
    pub fn mask_column(&self, table: &TableName, column: &mut Column) {
        let rule = self.rules.iter().find(|rule| rule.pattern.matches_column(table, &column.name));
        let Some(kind) = rule.and_then(|rule| rule.kind) else { return };
        let build_text_column = |length: usize| Column {
            // A change of the source's type is still recognized by this.
            native: column.native.clone(),
            nullable: column.nullable && !column.identity,
            id: column.id,
            ..Column::new(&column.name, Type::Text(Some(length as u32)))
        };
        let mut masked = match kind {
            MaskKind::Hash => build_text_column(HASH_LENGTH),
            MaskKind::LastFour => build_text_column(VISIBLE_CHARACTER_COUNT),
            MaskKind::Null => Column {
                enum_labels: Vec::new(),
                enum_label_ids: Vec::new(),
                ..column.copy_without_constraints(&column.name)
            },
        };
        let is_initially_null = kind == MaskKind::Null || column.initial_value == InitialValue::Null;
        masked.initial_value = if is_initially_null { InitialValue::Null } else { InitialValue::Unknown };
        let key_id = if kind == MaskKind::Hash { self.key_id.clone() } else { String::new() };
        masked.mask = Some(Arc::new(ColumnMask { kind, key_id, clear_column: column.clone() }));
        *column = masked;
    }

    /// `row` has a clear cell for each of `columns`.
    pub fn mask_row<'b>(&self, row: Row<'_>, columns: &[Column], buffer: &'b mut Vec<u8>) -> Row<'b> {
        let mut writer = RowWriter::reuse(buffer, row.cells().count().min(columns.len()));
        for (cell, column) in row.cells().zip(columns) {
            match (column.mask.as_deref(), cell) {
                (Some(mask), _) if mask.kind == MaskKind::Null => writer.write_cell(Cell::Null),
                (Some(mask), Cell::Value(bytes)) if mask.kind == MaskKind::Hash => {
                    writer.write_cell(Cell::Value(hex::encode(self.compute_hash(bytes, mask)).as_bytes()));
                }
                (Some(mask), Cell::Value(bytes)) => writer.write_cell(Cell::Value(get_suffix(bytes, mask).as_bytes())),
                _ => writer.write_cell(cell),
            }
        }
        writer.finish()
    }

    /// Replaces a token of a table's definition, which may quote the labels of a masked enum, with its hash.
    pub fn mask_token(&self, token: &mut String) {
        let digest = self.hasher.clone().chain_update(b"\xFFnightload token").chain_update(&token).finalize();
        *token = hex::encode(&digest.into_bytes()[..TOKEN_BYTES]);
    }

    /// Values that the source compares as equal get equal hashes, also across the numeric types and text.
    fn compute_hash(&self, cell: &[u8], mask: &ColumnMask) -> [u8; HASH_BYTES] {
        let mut hasher = self.hasher.clone();
        match Value::decode(Cell::Value(cell), &mask.clear_column) {
            Ok(value @ (Value::Text(_) | Value::Bytes(_))) if mask.is_collated() => {
                let mut key = Vec::new();
                mask.clear_column.write_key(value, &mut key);
                hasher.update(&key);
            }
            Ok(Value::Text(text)) => hasher.update(trim_padding(text, mask).as_bytes()),
            Ok(value) => hasher.update(format_canonical(value).as_bytes()),
            Err(_) => hasher.update(cell),
        }
        hasher.finalize().into_bytes().into()
    }
}

pub fn has_masks(columns: &[Column]) -> bool {
    columns.iter().any(|column| column.mask.is_some())
}

/// The columns as the source has them.
pub fn unmask_columns(columns: &[Column]) -> Vec<Column> {
    columns.iter().map(|column| column.mask.as_ref().map_or(column, |mask| &mask.clear_column).clone()).collect()
}

fn trim_padding<'a>(text: &'a str, mask: &ColumnMask) -> &'a str {
    if mask.get_comparison().1.trailing_spaces { text.trim_end_matches(' ') } else { text }
}

/// The text of `value`, without the zeros that a number's scale adds.
fn format_canonical(value: Value<'_>) -> String {
    let text = value.to_string();
    match value {
        Value::Decimal(_) | Value::Float(_) if let Some(integer) = value.as_int() => integer.to_string(),
        Value::Decimal(_) if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        _ => text,
    }
}

fn get_suffix(cell: &[u8], mask: &ColumnMask) -> String {
    let Ok(value) = Value::decode(Cell::Value(cell), &mask.clear_column) else { return HIDDEN_VALUE.to_owned() };
    let text = value.to_string();
    let text = trim_padding(&text, mask);
    match text.char_indices().nth_back(VISIBLE_CHARACTER_COUNT - 1) {
        Some((offset, _)) if offset > 0 => text[offset..].to_owned(),
        _ => HIDDEN_VALUE.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use nightload_core::model::{CaseSensitivity, TextComparison};

    use super::*;

    /// Masks `value` in a column named `name`, which has the settings of `column`.
    fn mask_value(name: &str, column: &Column, value: Value<'_>) -> String {
        let text = "name = 'shop'\nsource.url = 'a'\nwarehouse.url = 'b'\ntable = [{ source = 'a' }]\n\
                    [mask]\nkey = 'Jefe'\ncolumns = { '*' = 'hash', 't.card' = 'last4', 't.email' = 'null' }";
        let masker =
            Masker::new(&Package::parse(text.to_owned(), Path::new("f"), Default::default()).unwrap(), "").unwrap();
        let mut clear_bytes = Vec::new();
        let mut writer = RowWriter::append(&mut clear_bytes, 1);
        writer.write_cell_with(|bytes| value.encode(column, bytes)).unwrap();
        let mut masked = Column { name: name.to_owned(), ..column.clone() };
        masker.mask_column(&TableName::new("app", "t"), &mut masked);
        let mut buffer = Vec::new();
        let row = masker.mask_row(writer.finish(), std::slice::from_ref(&masked), &mut buffer);
        Value::decode(row.cell(0), &masked).unwrap().to_string()
    }

    #[test]
    fn hash_is_hmac_sha256_and_follows_the_equality_of_the_source() {
        let hash = |ty: Type, value| mask_value("id", &Column::new("", ty), value);
        // Test case 2 of RFC 4231.
        assert_eq!(
            hash(Type::TEXT, Value::Text("what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"
        );
        for ty in [Type::Int16, Type::Int64, Type::Float64] {
            assert_eq!(hash(ty, Value::Int(700)), hash(Type::TEXT, Value::Text("700")));
        }
        for (number, canonical) in [("700.00", "700"), ("0.50", "0.5")] {
            assert_eq!(hash(Type::Decimal(None), Value::Text(number)), hash(Type::TEXT, Value::Text(canonical)));
        }
        assert_ne!(hash(Type::TEXT, Value::Text("Ab ")), hash(Type::TEXT, Value::Text("Ab")));

        let text_comparison = TextComparison { case: CaseSensitivity::IgnoreAscii, trailing_spaces: true };
        let collated = Column { text_comparison, ..Column::new("", Type::TEXT) };
        let [upper, lower, other] = ["AB ", "ab", "ac"].map(|text| mask_value("id", &collated, Value::Text(text)));
        assert!(upper == lower && lower != other);
    }

    #[test]
    fn last4_never_shows_a_whole_value() {
        let column = Column::new("", Type::TEXT);
        for (value, expected) in [("4111 1111 2345", "2345"), ("aäöüß", "äöüß"), ("1234", "****"), ("", "****")]
        {
            assert_eq!(mask_value("card", &column, Value::Text(value)), expected);
        }
        assert_eq!(mask_value("card", &Column::new("", Type::Int64), Value::Int(987_654)), "7654");
        assert_eq!(mask_value("email", &column, Value::Text("a@b.c")), "NULL");
    }
}
