//! Expressions over columns that the warehouse stores as another type than the source has, mostly as text.
//!
//! Invariant: a comparison or computation on such a column gives the source's result, or the expression is refused.

mod collation;
mod composite;
mod constant_digest;
mod folding;
mod retyped;
mod windows_collation;

use std::collections::HashMap;
use std::ops::ControlFlow;

use lazy_regex::{regex_captures, regex_is_match};
use nightload_core::model::{Cell, Column, Equality, Type, Value};
use nightload_core::sql::syntax::{Comparison, build_raw_sql, build_string_literal, get_string_literal};
use nightload_core::sql::{DecimalColumn, Dialect, syntax};
use nightload_core::{Error, Result};
use sqlparser::ast::{Expr, Value as Literal, visit_expressions_mut};

pub use self::collation::list_text_inputs;
pub use self::constant_digest::compute_constant_digest;
pub use self::folding::{FoldedOperation, build_folding_template};
use super::expression::Expression;
use super::seventh_digit::find_digit_column;
use super::{Clause, ColumnReference, Model, Origin, QueryPlan, Target};
use crate::config::{Diagnostics, Package};

/// How the warehouse stores a source column.
#[derive(Debug, Clone, PartialEq)]
enum Storage {
    /// In a type that behaves as the source's does.
    Native,
    /// As labels, which sort otherwise than the enum.
    Enum,
    /// As text that has one spelling for each value, and sorts as the values do.
    CanonicalText,
    /// As text that neither compares nor computes as the source's type does.
    OpaqueText,
    /// A `char(n)`, a `citext` or collated text, as text in which trailing spaces or letter case count.
    UnfoldedText,
    /// Without the collation that decides which of its values are equal, and that SQL cannot reproduce.
    UncollatedText,
    /// Under a collation that orders its values differently.
    UnorderedText,
    /// As a time, and a second column with the seventh fractional digit, of which this is the SQL.
    SplitTime(String),
}

struct Operand {
    source: Column,
    stored: Column,
    storage: Storage,
}

/// Rewrites every `select` and `where` of `model` for the columns that its replicas have.
pub fn adapt_expressions(dialect: &dyn Dialect, package: &Package, model: &mut Model, diagnostics: &Diagnostics) {
    for index in 0..model.targets.len() {
        let target = &model.targets[index];
        let Some(original) = target.get_query() else { continue };
        let mut derivation = original.clone();
        for (clause, value) in derivation.list_expressions_mut() {
            if value.reads.is_empty() || value.is_column && clause != Clause::Where {
                continue;
            }
            if let Err(error) = adapt_expression(dialect, model, original, value) {
                diagnostics.add_table_error(
                    target.config_index,
                    package.locate_table(target.config_index).add_location(&target.get_config_key(clause), error),
                );
            }
        }
        model.targets[index].origin = Origin::Derived(derivation);
    }
}

/// Makes `keep` compare the decimals of `target` as numbers, where the warehouse stores them otherwise.
pub fn adapt_keep(dialect: &dyn Dialect, target: &Target, keep: &mut Expression) {
    let decimals =
        target.fields.iter().filter(|field| is_decimal(&field.source_column) && !field.conversion.is_declared());
    let columns: Vec<_> = decimals
        .map(|field| {
            (
                format!("{}.{}", dialect.quote_identifier("t"), dialect.quote_identifier(&field.column.name)),
                DecimalColumn::Copied(field.source_column.ty),
            )
        })
        .collect();
    let mut tree = Expr::clone(&keep.tree);
    dialect.rewrite_decimals(&mut tree, &columns.iter().map(|(sql, origin)| (sql.as_str(), *origin)).collect());
    keep.set_tree(dialect, tree);
}

/// A SQLite source has no decimals, whatever it declares.
fn is_decimal(source: &Column) -> bool {
    matches!(source.ty, Type::Decimal(_)) && !source.is_dynamically_typed
}

fn adapt_expression(dialect: &dyn Dialect, model: &Model, query: &QueryPlan, value: &mut Expression) -> Result<()> {
    let mut operands = HashMap::new();
    let mut digit_reads = Vec::new();
    let mut casts = HashMap::new();
    for reference in &value.reads {
        let scan = query.get_scan(reference.scan);
        let replica = &model.targets[scan.replica];
        let Some(field) = replica.fields.iter().find(|field| field.source_column.name == reference.column.name) else {
            continue;
        };
        let format_column =
            |name: &str| format!("{}.{}", dialect.quote_identifier(&scan.alias), dialect.quote_identifier(name));
        let storage = match find_digit_column(replica, &field.source_column.name) {
            Some(digit) => {
                digit_reads.push(ColumnReference { scan: reference.scan, column: digit.clone() });
                Storage::SplitTime(format_column(&digit.name))
            }
            None if field.conversion.is_declared() => Storage::Native,
            None => classify_storage(&field.source_column, &field.column),
        };
        if retyped::is_number_stored_as_text(replica, field) {
            casts.insert(format_column(&field.source_column.name), &field.column);
        }
        let operand = Operand { source: field.source_column.clone(), stored: field.column.clone(), storage };
        operands.insert(format_column(&field.source_column.name), operand);
    }
    let rewriter = Rewriter { dialect, operands };
    let mut tree = Expr::clone(&value.tree);
    let visited = visit_expressions_mut(&mut tree, |node| match rewriter.rewrite_node(node) {
        Ok(()) => ControlFlow::Continue(()),
        Err(error) => ControlFlow::Break(error),
    });
    if let ControlFlow::Break(error) = visited {
        return Err(error);
    }
    let decimals = rewriter.operands.iter().filter(|(_, operand)| is_decimal(&operand.source));
    let decimal_types =
        decimals.map(|(sql, operand)| (sql.as_str(), DecimalColumn::Copied(operand.source.ty))).collect();
    dialect.rewrite_decimals(&mut tree, &decimal_types);
    retyped::cast_columns(dialect, &mut tree, &casts);
    value.reads.extend(digit_reads);
    value.set_tree(dialect, tree);
    Ok(())
}

fn classify_storage(source: &Column, stored: &Column) -> Storage {
    let is_text = matches!(stored.ty, Type::Text(_));
    let is_unfolded = !source.text_comparison.subtract(stored.text_comparison).is_exact();
    match source.ty {
        Type::Text(_)
            if matches!(source.equality, Equality::Icu(_) | Equality::Weighted(_) | Equality::Unsupported(_)) =>
        {
            Storage::UncollatedText
        }
        Type::Text(_) if let Some(collation) = windows_collation::find_lost_collation(source, stored) => {
            let is_foldable = !collation.ignores_accents() && !collation.is_turkic();
            if is_foldable { Storage::UnfoldedText } else { Storage::UncollatedText }
        }
        Type::Text(_) if is_unfolded => Storage::UnfoldedText,
        Type::Text(_) if collation::has_other_order(source, stored) => Storage::UnorderedText,
        _ if source.is_dynamically_typed => Storage::Native,
        _ if !source.enum_labels.is_empty() => Storage::Enum,
        Type::Other if source.native.ends_with("citext") => Storage::UnfoldedText,
        Type::Other if ["name", "\"char\""].contains(&source.native.as_str()) => Storage::Native,
        Type::Other if is_text => Storage::OpaqueText,
        Type::Decimal(_) if is_text && !stored.is_dynamically_typed => Storage::OpaqueText,
        Type::Bool | Type::Date | Type::Time(_) | Type::Timestamp(_) | Type::Instant(_) | Type::Uuid
            if is_text || stored.is_dynamically_typed =>
        {
            Storage::CanonicalText
        }
        _ => Storage::Native,
    }
}

/// The first of `operands` that is not stored natively. One that differs only in its order comes last.
fn select_strictest<'a>(operands: impl Iterator<Item = &'a Operand>) -> Option<&'a Operand> {
    let adapted = operands.filter(|operand| operand.storage != Storage::Native);
    adapted.min_by_key(|operand| operand.storage == Storage::UnorderedText)
}

struct Rewriter<'a> {
    dialect: &'a dyn Dialect,
    /// By the SQL that names the column.
    operands: HashMap<String, Operand>,
}

impl Rewriter<'_> {
    fn get_operand(&self, node: &Expr) -> Option<&Operand> {
        match node {
            Expr::Identifier(column) => self.operands.get(&column.value),
            Expr::Nested(inner) => self.get_operand(inner),
            _ => None,
        }
    }

    /// A column that is not stored natively, and whose value `node` can return.
    fn find_operand(&self, node: &Expr) -> Option<&Operand> {
        select_strictest(syntax::list_results(node).into_iter().filter_map(|result| self.get_operand(result)))
    }

    fn rewrite_node(&self, node: &mut Expr) -> Result<()> {
        self.require_computable(node)?;
        self.require_comparable_elements(node)?;
        let is_case = matches!(node, Expr::Case { .. });
        let Some(comparison) = syntax::find_comparison(node) else { return self.adapt_text_arguments(node) };
        let sides = comparison.operands.iter();
        let operands = sides.filter_map(|side| self.find_operand(side).or_else(|| self.find_collation_source(side)));
        let Some(operand) = select_strictest(operands) else { return Ok(()) };
        match operand.storage {
            Storage::OpaqueText => return Err(self.build_refusal(operand, "compared")),
            Storage::Enum if comparison.is_ordered => self.compare_by_rank(comparison, operand)?,
            Storage::CanonicalText => self.compare_canonical_text(comparison, operand)?,
            Storage::UnfoldedText | Storage::UncollatedText | Storage::UnorderedText => {
                self.compare_collated_text(comparison, operand)?;
            }
            Storage::SplitTime(_) if !comparison.returns_operand && !is_case => {
                for side in comparison.operands {
                    *side = build_raw_sql(self.format_with_digit(side));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Refuses arithmetic on text, and SQLite's casts of a time, which keep only its year.
    fn require_computable(&self, node: &Expr) -> Result<()> {
        let is_text = |operand: &&Operand| match operand.storage {
            Storage::CanonicalText => operand.source.ty != Type::Bool,
            Storage::OpaqueText | Storage::Enum => true,
            _ => false,
        };
        let operand = match node {
            Expr::BinaryOp { left, op, right } if syntax::is_arithmetic(op) => {
                [left, right].into_iter().find_map(|side| self.find_operand(side).filter(is_text))
            }
            Expr::Cast { expr, data_type, .. } if !regex_is_match!("(?i)char|text|blob", &data_type.to_string()) => {
                self.find_operand(expr).filter(is_text).filter(|operand| operand.stored.is_dynamically_typed)
            }
            _ => None,
        };
        operand.map_or(Ok(()), |operand| Err(self.build_refusal(operand, "computed with")))
    }

    fn build_refusal(&self, operand: &Operand, action: &str) -> Error {
        let (name, native, engine) = (&operand.source.name, &operand.source.native, self.dialect.engine());
        Error::setup(
            format!(
                "`{name}` is {native} in the source but text in {engine}, so it cannot be {action} as in the source"
            ),
            format!("CAST it to a text type to work on its text, or convert it with one of {engine}'s functions"),
        )
    }

    /// Replaces each side by the index of its label in the enum.
    fn compare_by_rank(&self, comparison: Comparison<'_>, operand: &Operand) -> Result<()> {
        let labels = &operand.source.enum_labels;
        let text_column = self.dialect.map_column(&Column::new("label", Type::TEXT), false);
        let mut cases = String::new();
        for (rank, label) in labels.iter().enumerate() {
            cases += &format!("WHEN {} THEN {rank} ", self.dialect.render_literal(Value::Text(label), &text_column)?);
        }
        for side in comparison.operands {
            for result in syntax::list_results(side) {
                let is_known = match get_string_literal(result) {
                    Some(label) => labels.contains(&label),
                    None => self.get_operand(result).is_some_and(|other| other.source.enum_labels == *labels),
                };
                if !is_known {
                    let cause = format!("`{result}` is not a value of the enum {}", operand.source.native);
                    return Err(Error::setup(cause, format!("compare with one of: {}", labels.join(", "))));
                }
            }
            if comparison.returns_operand {
                return Err(self.build_refusal(operand, "ordered"));
            }
            let rank = get_string_literal(side).and_then(|constant| labels.iter().position(|label| *label == constant));
            *side = build_raw_sql(rank.map_or_else(|| format!("CASE {side} {cases}END"), |rank| rank.to_string()));
        }
        Ok(())
    }

    /// Spells each constant as the column's values are spelled.
    fn compare_canonical_text(&self, mut comparison: Comparison<'_>, operand: &Operand) -> Result<()> {
        // SQLite compares the stored text with '', which no value equals.
        let is_empty = |side: &&mut Expr| get_string_literal(side).is_some_and(|text| text.is_empty());
        let is_text = operand.stored.is_dynamically_typed && operand.source.ty != Type::Bool;
        if is_text && comparison.operands.len() == 2 && comparison.operands.iter().any(is_empty) {
            return Ok(());
        }
        let mut has_other_spelling = false;
        for side in &mut comparison.operands {
            let is_number = matches!(side, Expr::Value(literal) if matches!(literal.value, Literal::Number(..)));
            let constant = get_string_literal(side).or_else(|| is_number.then(|| side.to_string()));
            let Some(constant) = constant else {
                let is_date = |column: &Operand| column.source.ty == Type::Date;
                has_other_spelling |= self.get_operand(side).is_none_or(|other| is_date(other) != is_date(operand));
                continue;
            };
            let Some(canonical) = build_canonical_constant(&constant, operand) else {
                return Err(Error::setup(
                    format!("`{side}` is not a {}, as `{}` is", operand.source.native, operand.source.name),
                    "correct the constant; dates and times are written in full, as '2025-01-31' or '2025-01-31 12:00:00'",
                ));
            };
            **side = canonical;
        }
        if has_other_spelling
            && operand.source.ty.is_date_or_timestamp()
            && operand.stored.is_dynamically_typed
            && !comparison.returns_operand
        {
            for side in comparison.operands {
                *side = build_raw_sql(self.dialect.render_comparable_time(&side.to_string()));
            }
        }
        Ok(())
    }

    /// SQL for the row of a time and its seventh digit.
    fn format_with_digit(&self, side: &Expr) -> String {
        if let Some(Operand { storage: Storage::SplitTime(digit), .. }) = self.get_operand(side) {
            return format!("ROW({side}, {digit})");
        }
        let Some(constant) = get_string_literal(side) else {
            return format!("ROW({side}, CASE WHEN ({side}) IS NOT NULL THEN 0 END)");
        };
        match regex_captures!(r"^(.*\.\d{6})(\d)(\D.*)?$", &constant) {
            Some((_, time, digit, offset)) => {
                format!("ROW({}, {digit})", build_string_literal([time, offset].concat()))
            }
            None => format!("ROW({side}, 0)"),
        }
    }
}

fn build_canonical_constant(constant: &str, operand: &Operand) -> Option<Expr> {
    let ty = match operand.source.ty {
        Type::Bool => {
            return match constant.trim().to_lowercase().as_str() {
                "1" | "t" | "true" | "y" | "yes" | "on" => Some(build_raw_sql("1")),
                "0" | "f" | "false" | "n" | "no" | "off" => Some(build_raw_sql("0")),
                _ => None,
            };
        }
        Type::Time(_) => Type::Time(7),
        Type::Timestamp(_) => Type::Timestamp(7),
        Type::Instant(_) => Type::Instant(7),
        other => other,
    };
    let typed = Column::new("constant", ty);
    let mut typed_cell = Vec::new();
    Value::Text(constant.trim()).encode(&typed, &mut typed_cell).ok()?;
    let mut stored_cell = Vec::new();
    Value::decode(Cell::Value(&typed_cell), &typed).ok()?.encode(&operand.stored, &mut stored_cell).ok()?;
    let stored = Value::decode(Cell::Value(&stored_cell), &operand.stored).ok()?;
    Some(build_string_literal(stored.to_string()))
}
