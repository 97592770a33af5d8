//! Which masks a target's values depend on.
//!
//! Invariant: a warehouse column holds values of one mask only, in all of its versions.

use std::collections::BTreeSet;

use nightload_core::model::{Column, MaskKind};
use nightload_core::sql::join_list;
use nightload_core::{Error, Result};

use super::{ColumnMetadata, TableMetadata, Target};

impl Target {
    /// Describes the masks of the source columns that the field at `index` is computed from; `None` if none has one.
    pub fn describe_field_masks(&self, index: usize) -> Option<String> {
        let reads =
            self.get_query().and_then(|query| query.get_values().get(index)).into_iter().flat_map(|value| &value.reads);
        let columns = reads.map(|read| &read.column).chain([&self.fields[index].source_column]);
        let masks: BTreeSet<_> = columns.filter_map(|column| Some(column.mask.as_ref()?.describe())).collect();
        (!masks.is_empty()).then(|| join_list(masks, |mask| mask))
    }

    /// The fields whose existing column was loaded with other masks, each by its index and with its stored metadata.
    pub fn list_remasked_fields<'m>(&self, stored: &'m TableMetadata) -> Vec<(usize, &'m ColumnMetadata)> {
        let mut fields = Vec::new();
        for (index, field) in self.fields.iter().enumerate() {
            let has_name = |name: &str| name.eq_ignore_ascii_case(&field.column.name);
            if let Some(column) = stored.columns.iter().find(|column| has_name(&column.name))
                && column.mask != self.describe_field_masks(index)
                && self.existing.iter().flat_map(|table| &table.columns).any(|existing| has_name(&existing.name))
            {
                fields.push((index, column));
            }
        }
        fields
    }

    /// The existing columns that are no longer written, and whose source column has got a mask since `stored`.
    pub fn list_unwritten_clear_columns(&self, stored: &TableMetadata) -> Vec<&Column> {
        let (Some(input), Some(existing)) = (self.get_input(), &self.existing) else { return Vec::new() };
        let was_masked = |name: &str| stored.source_columns.iter().any(|known| known.is_masked && known.name == name);
        let mut clear_names = Vec::new();
        for source in input.table.columns.iter().filter(|column| column.mask.is_some() && !was_masked(&column.name)) {
            let copies = stored.list_copied_columns().filter(|copy| copy.source == source.name && copy.mask.is_none());
            clear_names.extend(copies.map(|copy| &copy.name).chain([&source.name]));
        }
        clear_names.retain(|name| !self.fields.iter().any(|field| field.column.name.eq_ignore_ascii_case(name)));
        let is_clear = |column: &&Column| clear_names.iter().any(|name| name.eq_ignore_ascii_case(&column.name));
        existing.columns.iter().filter(is_clear).collect()
    }
}

/// Rejects a `reference` whose masked values could not be matched with those of `key`.
pub fn require_matching_masks(reference: &Column, key: &Column) -> Result<()> {
    let [reference_mask, key_mask] = [reference, key].map(|column| column.mask.as_ref().map(|mask| mask.describe()));
    if reference_mask == key_mask && key.mask.as_ref().is_none_or(|mask| mask.kind == MaskKind::Hash) {
        return Ok(());
    }
    let [reference_mask, key_mask] = [reference_mask, key_mask].map(|mask| mask.unwrap_or_else(|| "none".to_owned()));
    Err(Error::setup(
        format!(
            "`{}` cannot be matched with the key column `{}`: their masks are {reference_mask} and {key_mask}",
            reference.name, key.name
        ),
        "mask both with \"hash\", or neither; they also need one collation",
    ))
}
