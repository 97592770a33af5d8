//! Makes the warehouse join, group and sort the decimals that it stores as text by their value.
//!
//! A comparison with a constant needs no key, since the dialect rewrites that expression as a whole.

use nightload_core::model::Type;
use nightload_core::sql::syntax;
use sqlparser::ast::{BinaryOperator, Expr, Value, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowSpec};

use super::collation::Collator;
use super::expr::{
    build_binary, build_integer, build_template, get_literal, get_window_mut, is_null_literal, list_columns,
    list_sort_keys, parenthesize, strip_parentheses,
};
use super::source_type::{SourceType, list_selected_operands};

/// The fractional digits up to which a RANGE frame is exact.
const RANGE_SCALE: u32 = 6;

fn list_range_offsets(frame: &mut WindowFrame) -> Vec<&mut Expr> {
    let is_range = frame.units == WindowFrameUnits::Range;
    let bounds = [&mut frame.start_bound].into_iter().chain(&mut frame.end_bound).filter(|_| is_range);
    let offsets = bounds.filter_map(|bound| match bound {
        WindowFrameBound::Preceding(offset) | WindowFrameBound::Following(offset) => offset.as_deref_mut(),
        WindowFrameBound::CurrentRow => None,
    });
    offsets.collect()
}

impl Collator<'_> {
    /// The comparison key of each of `sides`; `None` if the warehouse compares them correctly as they are.
    pub fn build_decimal_keys(self, sides: &[&Expr]) -> Option<Vec<Expr>> {
        let types: Vec<_> = sides.iter().map(|side| self.types.find_column_type(side)).collect();
        let has_one_scale = types.iter().all(|ty| *ty == types[0])
            && matches!(types.first()?, Some(SourceType::Decimal(Type::Decimal(Some(_)))));
        let is_constant = |side: &&Expr| list_columns([*side]).is_empty() && !is_null_literal(side);
        if has_one_scale || sides.iter().any(is_constant) {
            return None;
        }
        let templates: Vec<_> = sides.iter().map(|side| self.find_key_template(side)).collect();
        let build_key = |(side, template): (&&Expr, &Option<String>)| match template {
            Some(sql) => build_template(sql, [Expr::clone(side)]),
            None => Expr::clone(side),
        };
        templates.iter().any(Option::is_some).then(|| sides.iter().zip(&templates).map(build_key).collect())
    }

    /// `None` unless `value` returns or computes with a decimal that is stored as text.
    fn find_key_template(self, value: &Expr) -> Option<String> {
        list_selected_operands(value).into_iter().find_map(|operand| match strip_parentheses(operand) {
            Expr::BinaryOp { left, op, right } if syntax::is_arithmetic(op) => {
                self.find_key_template(left).or_else(|| self.find_key_template(right))
            }
            column => self.dialect.format_decimal_key(self.types.find_column_type(column)?.get_decimal_type()?),
        })
    }

    /// `value`, or else a key that sorts as it should, if it can be a decimal that is stored as text.
    pub fn convert_decimal_to_sort_key(self, value: Expr) -> Expr {
        self.wrap_decimal(value, |ty| self.dialect.format_decimal_sort_key(ty))
    }

    /// `value`, as a number if it can be a decimal that is stored as text. That fails if it would lose digits.
    pub fn convert_decimal_to_number(self, value: Expr) -> Expr {
        self.wrap_decimal(value, |ty| self.dialect.format_exact_number(ty))
    }

    /// Converts the decimals by which the aggregate or window function `node` sorts.
    pub fn convert_decimal_sort_keys(self, node: &mut Expr) {
        if let Some(WindowSpec { order_by, window_frame: Some(frame), .. }) = get_window_mut(node)
            && let ([key], offsets @ [_, ..]) = (order_by.as_mut_slice(), list_range_offsets(frame).as_mut_slice())
        {
            self.scale_range(&mut key.expr, offsets);
        } else if let Expr::Function(call) = node {
            for key in list_sort_keys(call) {
                *key = self.convert_decimal_to_sort_key(key.clone());
            }
        }
    }

    /// The warehouse would subtract an offset from a decimal `key` as floats, so both are scaled to integers.
    fn scale_range(self, key: &mut Expr, offsets: &mut [&mut Expr]) {
        let factor = build_integer(10_i64.pow(RANGE_SCALE));
        let scaled_key = build_binary(parenthesize(key.clone()), BinaryOperator::Multiply, factor.clone());
        let number = self.convert_decimal_to_number(scaled_key.clone());
        if number == scaled_key {
            return;
        }
        *key = number;
        for offset in offsets {
            **offset = match get_literal(offset) {
                Some(Value::Number(digits, _)) if !digits.contains(['e', 'E']) => {
                    syntax::build_raw_sql(format!("{digits}e{RANGE_SCALE}"))
                }
                _ => build_binary(parenthesize(offset.clone()), BinaryOperator::Multiply, factor.clone()),
            };
        }
    }

    fn wrap_decimal(self, value: Expr, format_template: impl Fn(Type) -> Option<String>) -> Expr {
        let source_type = self.types.find_column_type(&value).or_else(|| self.types.find_decimal_type(&[&value]));
        match source_type.and_then(|found| found.get_decimal_type()).and_then(format_template) {
            Some(sql) => build_template(&sql, [value]),
            None => value,
        }
    }
}
