//! SQL as a tree, and the dialects that render it.

mod capabilities;
mod dialect;
mod exact_sum;
mod expr;
mod key_range;
mod query;
mod render;
mod statement;
pub mod syntax;
mod type_rules;
mod zone_offsets;

pub use capabilities::*;
pub use dialect::*;
pub use exact_sum::*;
pub use expr::*;
pub use key_range::*;
pub use query::*;
pub use render::*;
pub use statement::*;
pub use type_rules::*;
pub use zone_offsets::*;
