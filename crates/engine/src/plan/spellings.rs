//! Text keys that the warehouse stores as a time or a UUID, so that two spellings of one value become one key.
//!
//! Invariant: such a key is either guarded by a `KeyGuard`, or is compared by its value and checked for duplicates.
//! Two rows of the source are therefore never merged silently.

use nightload_core::model::{Conversion, Type};

use super::Target;

impl Target {
    /// The type by which the warehouse compares the key field at `index`, if two texts can have one value in it.
    pub fn get_parsed_key_type(&self, index: usize) -> Option<Type> {
        let field = &self.fields[index];
        let source = &field.source_column;
        let holds_text = source.is_dynamically_typed || matches!(source.ty, Type::Text(_) | Type::Other);
        let is_stored_verbatim = field.column.is_dynamically_typed && field.conversion == Conversion::Exact;
        let is_guarded = self.checks_key_spelling && source.has_text_spellings();
        if !holds_text || is_stored_verbatim || is_guarded {
            return None;
        }
        let ty = field.column.ty;
        (ty.is_date_or_timestamp() || matches!(ty, Type::Time(_) | Type::Uuid)).then_some(ty)
    }

    /// Whether two keys of the source that differ in their spelling can be one key in the warehouse.
    pub fn merges_spellings(&self) -> bool {
        self.key.iter().any(|index| self.get_parsed_key_type(*index).is_some())
    }

    /// Whether the changes that are read may duplicate a key, as the warehouse compares it.
    pub fn has_weak_key(&self) -> bool {
        self.get_input().is_some_and(|input| !input.enforces_key() || self.merges_spellings())
    }
}
