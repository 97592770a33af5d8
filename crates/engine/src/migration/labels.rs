//! Finds the enum labels that the source has renamed since the last load.
//!
//! Invariant: a label is listed only if its old text is no label any more, so that replacing that text is idempotent,
//! and is right for changes that were logged before or after the rename.

use nightload_core::model::Type;

use super::SchemaDiff;
use crate::plan::Target;
use crate::sqlgen::RenamedLabel;

impl SchemaDiff<'_> {
    /// Only a table with history needs this. Hooks must see each changed value, so a table that has any is left out.
    pub fn find_renamed_labels(&mut self, target: &Target) {
        if !target.history || target.has_hooks() {
            return;
        }
        let mut renamed_labels = Vec::new();
        for (field_index, field) in target.fields.iter().enumerate() {
            let source = &field.source_column;
            let Some(loaded) = self.find_loaded_column(&field.column.name) else { continue };
            if !matches!(field.column.ty, Type::Text(_)) || is_matched(target, field_index) {
                continue;
            }
            for (id, new_label) in source.enum_label_ids.iter().zip(&source.enum_labels) {
                if let Some(old_label) = loaded.enum_labels.get(id).filter(|old| !source.enum_labels.contains(old)) {
                    renamed_labels.push(RenamedLabel {
                        field_index,
                        old_label: old_label.clone(),
                        new_label: new_label.clone(),
                    });
                }
            }
        }
        self.migration.needs_reconcile |= !renamed_labels.is_empty();
        self.migration.renamed_labels = renamed_labels;
    }
}

/// Whether the field at `index` is a key or refers to one. A change of key is a delete and an insert.
fn is_matched(target: &Target, index: usize) -> bool {
    target.key.contains(&index)
        || target.lookups.iter().any(|lookup| lookup.on.contains(&index))
        || target.normalized_fields.iter().any(|(normalized, original)| [*normalized, *original].contains(&index))
}
