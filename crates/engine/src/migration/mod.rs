//! Compares each target with the table that the warehouse has, and plans the difference.

mod diff;
mod fields;
mod labels;
mod missing_key;
mod normalized_keys;
mod replacement;
mod retype;
mod structure;
#[cfg(test)]
mod tests;

use diff::SchemaDiff;
pub use diff::{SchemaMigration, diff_schemas};
pub use missing_key::plan_adoption;
pub use replacement::plan_replacement;
