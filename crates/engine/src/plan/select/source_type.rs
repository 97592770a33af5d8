//! The types of the source that the warehouse stores as another type, and which of them an expression has.
//!
//! Invariant: an expression has such a type wherever the source would pass it on from a column.

use std::sync::Arc;

use nightload_core::model::{Column, Equality, Type, is_blank_padded};
use nightload_core::sql::syntax::{self, get_string_literal};
use sqlparser::ast::{DataType, Expr};

use super::expr::{ColumnId, is_null_literal, strip_parentheses};
use crate::plan::operands::list_text_inputs;

/// Window functions that return a value of their first argument, or else their third.
const OFFSET_FUNCTIONS: &[&str] = &["first_value", "lag", "last_value", "lead", "nth_value"];
/// Aggregates that return a value of their WITHIN GROUP key.
const ORDERED_SET_FUNCTIONS: &[&str] = &["mode", "percentile_disc"];
/// The functions whose result is a decimal if their first argument is.
const DECIMAL_FUNCTIONS: &[&str] = &["abs", "avg", "ceil", "ceiling", "floor", "mod", "round", "sign", "sum", "trunc"];

/// In the order of the enum.
pub type EnumLabels = Arc<[String]>;

#[derive(Clone, PartialEq)]
pub enum SourceType {
    Decimal(Type),
    /// A result of decimals in a dynamically typed warehouse, where it can be an integer, a rounded float or text.
    ComputedDecimal,
    /// A `char(n)`, stored in a type in which its padding counts.
    PaddedText(usize),
    Enum(EnumLabels),
    CollatedText(Arc<Collation>),
}

/// A column of text that the source takes for equal where the warehouse does not.
pub struct Collation {
    pub source: Column,
    pub stored: Column,
}

/// Two collations are equal if they compare alike.
impl PartialEq for Collation {
    fn eq(&self, other: &Self) -> bool {
        self.source.equality == other.source.equality && self.source.text_comparison == other.source.text_comparison
    }
}

impl Collation {
    fn is_citext(&self) -> bool {
        matches!(self.source.equality, Equality::Lowercase(_))
    }
}

impl SourceType {
    pub fn classify(source: &Column, stored: &Column) -> Option<Self> {
        match source.ty {
            _ if loses_text_equality(source, stored) => {
                Some(Self::CollatedText(Arc::new(Collation { source: source.clone(), stored: stored.clone() })))
            }
            _ if source.is_dynamically_typed => None,
            _ if !source.enum_labels.is_empty() => Some(Self::Enum(source.enum_labels.as_slice().into())),
            Type::Decimal(_) => Some(Self::Decimal(source.ty)),
            Type::Text(Some(length)) if is_blank_padded(source) && !stored.text_comparison.trailing_spaces => {
                Some(Self::PaddedText(length as usize))
            }
            _ => None,
        }
    }

    /// The decimal type that has every value of this one; `None` if it is no decimal.
    pub fn get_decimal_type(&self) -> Option<Type> {
        match self {
            Self::Decimal(ty) => Some(*ty),
            Self::ComputedDecimal => Some(Type::Decimal(None)),
            _ => None,
        }
    }

    /// Whether the type carries over from a column to the expressions that return it.
    pub fn is_inherited(&self) -> bool {
        matches!(self, Self::Enum(_) | Self::CollatedText(_))
    }
}

fn loses_text_equality(source: &Column, stored: &Column) -> bool {
    match (&source.equality, source.ty) {
        _ if source.mask.is_some() => false,
        (Equality::Lowercase(_), _) => true,
        (Equality::Plain | Equality::PrimaryKey(_), Type::Text(_)) => {
            !is_blank_padded(source) && !source.text_comparison.subtract(stored.text_comparison).is_exact()
        }
        (equality, Type::Text(_)) => *equality != stored.equality,
        _ => false,
    }
}

pub fn is_ordered_set_call(node: &Expr) -> bool {
    syntax::get_function_name(node).is_some_and(|name| ORDERED_SET_FUNCTIONS.contains(&name.as_str()))
}

/// The nodes other than NULL that `value` can return unchanged, also as an aggregate or window function.
pub fn list_selected_operands(value: &Expr) -> Vec<&Expr> {
    let mut operands = Vec::new();
    for result in syntax::list_results(value) {
        match result {
            _ if syntax::get_function_name(result).is_some_and(|name| OFFSET_FUNCTIONS.contains(&name.as_str())) => {
                // The second argument is an offset.
                let arguments = syntax::get_arguments(result).into_iter().enumerate().filter(|(index, _)| *index != 1);
                operands.extend(arguments.flat_map(|(_, argument)| list_selected_operands(argument)));
            }
            Expr::Function(call) if is_ordered_set_call(result) => {
                operands.extend(call.within_group.iter().flat_map(|key| list_selected_operands(&key.expr)));
            }
            _ if is_null_literal(result) => {}
            _ => operands.push(result),
        }
    }
    operands
}

/// Knows the types of the columns that some expressions read.
pub trait ColumnTypes {
    /// `None` unless `value` is nothing but a column.
    fn find_column_type(&self, value: &Expr) -> Option<SourceType>;

    /// The column with the loader's digest of the collated column `value`.
    fn find_digest_column(&self, _value: &Expr) -> Option<ColumnId> {
        None
    }

    /// `None` unless each result of `values` is NULL or a label of one enum, and one of them is read from a column.
    fn find_enum_labels(&self, values: &[&Expr]) -> Option<EnumLabels> {
        let find_labels = |operand: &Expr| match self.find_column_type(operand)? {
            SourceType::Enum(labels) => Some(labels),
            _ => None,
        };
        let operands: Vec<_> = values.iter().flat_map(|value| list_selected_operands(value)).collect();
        let labels = operands.iter().copied().find_map(find_labels)?;
        let is_member = |operand: &&Expr| match get_string_literal(operand) {
            Some(text) => labels.contains(&text),
            None => find_labels(operand).as_ref() == Some(&labels),
        };
        operands.iter().all(is_member).then_some(labels)
    }

    /// The collation under which the source compares `values` with each other, unless the warehouse does so too.
    fn find_collation(&self, values: &[&Expr]) -> Option<Arc<Collation>> {
        let find_in_operand = |operand: &Expr| match self.find_column_type(operand) {
            Some(SourceType::CollatedText(collation)) => Some(collation),
            // A function of `citext` returns `text`, and in SQLite no function's result has a collation.
            _ => self
                .find_collation(&list_text_inputs(operand))
                .filter(|collation| !collation.is_citext() && !collation.source.is_dynamically_typed),
        };
        let operands: Vec<_> = values.iter().flat_map(|value| list_selected_operands(value)).collect();
        let collation = operands.iter().copied().find_map(find_in_operand)?;
        let overrides_collation = |operand: &&Expr| {
            // PostgreSQL compares `citext` with `text` as `text`.
            let is_plain_text = get_string_literal(operand).is_none() && find_in_operand(operand).is_none();
            matches!(operand, Expr::Collate { .. }) || collation.is_citext() && is_plain_text
        };
        (!operands.iter().any(overrides_collation)).then_some(collation)
    }

    /// `None` unless one of `values` is a decimal, or is computed from one.
    fn find_decimal_type(&self, values: &[&Expr]) -> Option<SourceType> {
        values.iter().any(|value| self.is_decimal(value)).then_some(SourceType::ComputedDecimal)
    }

    /// Whether the source would give `value` a decimal type.
    fn is_decimal(&self, value: &Expr) -> bool {
        list_selected_operands(value).into_iter().any(|operand| match strip_parentheses(operand) {
            Expr::BinaryOp { left, op, right } if syntax::is_arithmetic(op) => {
                self.is_decimal(left) || self.is_decimal(right)
            }
            Expr::UnaryOp { expr, .. }
            | Expr::Ceil { expr, .. }
            | Expr::Floor { expr, .. }
            | Expr::Cast { expr, data_type: DataType::Numeric(_) | DataType::Decimal(_), .. } => self.is_decimal(expr),
            call if syntax::get_function_name(call).is_some_and(|name| DECIMAL_FUNCTIONS.contains(&name.as_str())) => {
                syntax::get_arguments(call).first().is_some_and(|argument| self.is_decimal(argument))
            }
            column => self.find_column_type(column).is_some_and(|found| found.get_decimal_type().is_some()),
        })
    }

    /// The type of a column that has any of `values`.
    fn find_inherited_type(&self, values: &[&Expr]) -> Option<SourceType> {
        let enum_type = self.find_enum_labels(values).map(SourceType::Enum);
        enum_type.or_else(|| self.find_collation(values).map(SourceType::CollatedText))
    }
}
