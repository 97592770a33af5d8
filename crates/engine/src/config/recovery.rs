//! Error recovery for the package file: edits the parsed document so that deserialization gets past an error.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Where a recovery has changed the document.
pub struct Edit {
    /// The span of the table that held the invalid entry.
    pub parent_span: Range<usize>,
    /// The span of the entry's value.
    pub value_span: Range<usize>,
}

/// Removes the innermost entry whose key or value has `span`. With `corrected_key`, a key is renamed instead.
pub fn remove_entry(
    table: &mut DeTable<'_>,
    table_span: &Range<usize>,
    span: &Range<usize>,
    corrected_key: Option<&str>,
) -> Option<Edit> {
    let mut invalid_key = None;
    for (key, value) in table.iter_mut() {
        if let Some(edit) = remove_nested_entry(value, span, corrected_key) {
            return Some(edit);
        }
        let has_invalid_item =
            value.get_ref().as_array().is_some_and(|items| items.iter().any(|item| item.span() == *span));
        if key.span() == *span || value.span() == *span || has_invalid_item {
            invalid_key = Some(key.clone());
            break;
        }
    }
    let key = invalid_key?;
    let value = table.remove(&key)?;
    let edit = Edit { parent_span: table_span.clone(), value_span: value.span() };
    if let Some(name) = corrected_key.filter(|name| key.span() == *span && !table.contains_key(*name)) {
        table.insert(Spanned::new(key.span(), name.to_owned().into()), value);
    }
    Some(edit)
}

fn remove_nested_entry(
    value: &mut Spanned<DeValue<'_>>,
    span: &Range<usize>,
    corrected_key: Option<&str>,
) -> Option<Edit> {
    let value_span = value.span();
    match value.get_mut() {
        DeValue::Table(table) => remove_entry(table, &value_span, span, corrected_key),
        DeValue::Array(items) => {
            if let Some(edit) = items.iter_mut().find_map(|item| remove_nested_entry(item, span, corrected_key)) {
                return Some(edit);
            }
            items.iter().find(|item| item.get_ref().is_table() && item.span() == *span)?;
            *items = items.iter().filter(|item| item.span() != *span).cloned().collect();
            Some(Edit { parent_span: span.clone(), value_span: span.clone() })
        }
        _ => None,
    }
}
