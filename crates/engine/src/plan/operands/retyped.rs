//! Numbers in a replica's text column, which it keeps after the source has changed the column's type from text.
//!
//! Invariant: an expression reads such a column as the source's type.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use nightload_core::model::{Column, Type};
use nightload_core::sql::syntax::build_raw_sql;
use nightload_core::sql::{DeclaredType, Dialect};
use sqlparser::ast::{Expr, visit_expressions_mut};

use super::is_decimal;
use crate::plan::Target;
use crate::plan::model::Field;

pub(super) fn is_number_stored_as_text(replica: &Target, field: &Field) -> bool {
    let source = &field.source_column;
    // The migration retypes the former, and `rewrite_decimals` reads the latter in any form.
    let is_handled = field.column.is_dynamically_typed && (source.is_dynamically_typed || is_decimal(source));
    let mut existing_columns = replica.existing.iter().flat_map(|table| &table.columns);
    field.column.ty.is_number()
        && !field.conversion.is_declared()
        && !is_handled
        && existing_columns.any(|column| column.name == field.column.name && matches!(column.ty, Type::Text(_)))
}

/// `casts` has the column to convert to, by the SQL that names the text column.
pub(super) fn cast_columns(dialect: &dyn Dialect, tree: &mut Expr, casts: &HashMap<String, &Column>) {
    let ControlFlow::<Infallible>::Continue(()) = visit_expressions_mut(tree, |node| {
        if let Expr::Identifier(name) = node
            && let Some(column) = casts.get(&name.value)
        {
            let declared = DeclaredType::new(Column::clone(column));
            *node = build_raw_sql(dialect.cast_to_declared(&name.value, Type::TEXT, &declared));
        }
        ControlFlow::Continue(())
    });
}
