//! The digests of text constants, which expressions compare with those of a collated column.

use nightload_core::Result;
use nightload_core::model::{Cell, Column, Equality, NormalForm, Normalization, WireFormat};

/// The digest that the loader would compute if the source column `key` had the value `text`.
pub fn compute_constant_digest(key: &Column, text: &str) -> Result<[u8; 16]> {
    if let Equality::Weighted(collation) = &key.equality {
        collation.load_weights()?;
    }
    let key = Column { wire_format: WireFormat::Standard, is_dynamically_typed: false, ..key.clone() };
    let rule = Normalization { source: key.clone(), key, form: NormalForm::ReferenceDigest };
    Ok(rule.compute_digest(Cell::Value(text.as_bytes())))
}
