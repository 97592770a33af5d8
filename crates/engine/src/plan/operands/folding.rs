//! The SQL that removes from a text the differences which its source's collation ignores, for the tables with a `query`.

use std::collections::HashMap;

use nightload_core::model::Column;
use nightload_core::sql::Dialect;
use nightload_core::sql::syntax::build_raw_sql;
use sqlparser::ast::Expr;

use super::windows_collation::Folding;
use super::{Operand, Rewriter, Storage, classify_storage};

#[derive(Clone, Copy)]
pub enum FoldedOperation {
    Comparison,
    /// `LIKE`.
    Pattern,
}

/// SQL over `{0}` for each of the `sides` of `operation`; `None` if SQL cannot reproduce the collation of `source`.
pub fn build_folding_template(
    dialect: &dyn Dialect,
    source: &Column,
    stored: &Column,
    sides: &[&Expr],
    operation: FoldedOperation,
) -> Option<String> {
    let operand = Operand { source: source.clone(), stored: stored.clone(), storage: classify_storage(source, stored) };
    let folding = match operation {
        _ if operand.storage != Storage::UnfoldedText => return None,
        FoldedOperation::Comparison => Folding::new(&operand, sides),
        FoldedOperation::Pattern => Folding::for_pattern(&operand, sides),
    };
    Some(Rewriter { dialect, operands: HashMap::new() }.render_folded(&build_raw_sql("{0}"), &folding))
}
