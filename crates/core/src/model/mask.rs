//! The mask of a source column, whose clear values must not leave the loader.
//!
//! Invariant: two columns have equal `describe` texts only if equal values get equal masked values.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{CaseSensitivity, Column, Equality, TextComparison};
use crate::words;

words!(MaskKind { Hash = "hash", Null = "null", LastFour = "last4" });

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnMask {
    pub kind: MaskKind,
    /// Distinguishes the keys of `MaskKind::Hash`, and does not reveal them. Empty for other kinds.
    pub key_id: String,
    /// The column as the source has it.
    pub clear_column: Column,
}

/// The serialized form of `Column::mask`.
pub(super) mod shared_mask {
    use std::sync::Arc;

    use super::{ColumnMask, Deserialize, Deserializer, Serialize};

    pub fn serialize<S: serde::Serializer>(mask: &Option<Arc<ColumnMask>>, serializer: S) -> Result<S::Ok, S::Error> {
        mask.as_deref().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Arc<ColumnMask>>, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(Arc::new))
    }
}

impl ColumnMask {
    /// The source's comparison of text, as a key column has it.
    pub fn get_comparison(&self) -> (&Equality, TextComparison) {
        match &self.clear_column.equality {
            Equality::PrimaryKey(comparison) => (&Equality::Plain, *comparison),
            equality => (equality, self.clear_column.text_comparison),
        }
    }

    /// Whether values that differ in more than trailing spaces can be equal, so that a hash needs their normal form.
    pub fn is_collated(&self) -> bool {
        let (equality, comparison) = self.get_comparison();
        *equality != Equality::Plain || comparison.case != CaseSensitivity::Exact
    }

    /// The text that is stored with a loaded column, so it must not change.
    pub fn describe(&self) -> String {
        match (self.kind, self.get_comparison().0) {
            (MaskKind::Hash, _) if !self.is_collated() => format!("hash with key {}", self.key_id),
            (MaskKind::Hash, Equality::Plain) => format!("hash with key {} (ignoring case)", self.key_id),
            (MaskKind::Hash, equality) => format!("hash with key {} ({})", self.key_id, equality.describe()),
            (kind, _) => kind.to_string(),
        }
    }
}
