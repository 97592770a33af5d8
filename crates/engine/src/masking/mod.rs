//! Masks source columns as they are read.
//!
//! Invariant: the engine reaches a source that has masks only through `MaskedSource`. It sees a catalog in which those
//! columns have their masked types, and rows in which they have their masked values, so no later step has a clear value.

mod masker;
mod rows;
mod source;

pub use source::apply_masks;
