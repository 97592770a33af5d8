//! Aggregates and window functions.

use sqlparser::ast::{BinaryOperator, WindowFrameBound, WindowSpec};

use super::{Binder, Scalar, join};
use crate::error::{Error, Result, fail};
use crate::value::convert::cast;
use crate::value::{Kind, Type};

impl Binder<'_> {
    pub(super) fn window(&mut self, window: &WindowSpec) -> Result<String> {
        let mut sql = String::new();
        if !window.partition_by.is_empty() {
            sql += &format!("PARTITION BY {}", self.keys(&window.partition_by)?);
        }
        sql += &self.order_by(&window.order_by, &[])?;
        if let Some(frame) = &window.window_frame {
            if window.order_by.is_empty() {
                fail!(10756, "Window frame with ROWS or RANGE must have an ORDER BY clause.");
            }
            let end = frame.end_bound.as_ref().unwrap_or(&WindowFrameBound::CurrentRow);
            sql += &format!(" {} BETWEEN {} AND {end}", frame.units, frame.start_bound);
        }
        Ok(format!(" OVER ({sql})"))
    }

    /// `None` if `name` is neither an aggregate nor a window function.
    pub(super) fn aggregate(
        &self,
        name: &str,
        arguments: &[Scalar],
        distinct: bool,
        over: &str,
    ) -> Result<Option<Scalar>> {
        let distinct = if distinct { "DISTINCT " } else { "" };
        let of = |function: &str, value: &Scalar| format!("{function}({distinct}{}){over}", value.ordered());
        let like = |sql: String, value: &Scalar| Scalar { strength: value.strength, ..Scalar::new(sql, value.ty) };
        let counter = if name == "COUNT" { Kind::Int } else { Kind::BigInt };
        let ranks = ["ROW_NUMBER", "RANK", "DENSE_RANK", "NTILE", "LAG", "LEAD", "FIRST_VALUE", "LAST_VALUE"];
        if ranks.contains(&name) && !over.contains("ORDER BY") {
            fail!(4112, "The function '{name}' must have an OVER clause with ORDER BY.");
        }
        Ok(Some(match (name, arguments) {
            ("COUNT" | "COUNT_BIG", []) => Scalar::new(format!("count(*){over}"), counter),
            ("COUNT" | "COUNT_BIG" | "MIN" | "MAX", [value]) if value.ty.kind.is_legacy_lob() => {
                return Err(invalid(value, name));
            }
            ("COUNT" | "COUNT_BIG", [value]) => Scalar::new(of("count", value), counter),
            ("MIN" | "MAX", [value]) if matches!(value.ty.kind, Kind::Bit | Kind::Xml | Kind::Null) => {
                return Err(invalid(value, name));
            }
            ("MIN" | "MAX" | "FIRST_VALUE" | "LAST_VALUE", [value]) => like(of(name, value), value),
            ("SUM" | "AVG", [value]) => {
                let (function, from, ty): (_, Type, Type) = match value.ty.kind {
                    Kind::TinyInt | Kind::SmallInt | Kind::Int => ("sum", Kind::BigInt.into(), Kind::Int.into()),
                    Kind::Real | Kind::Float => ("sum", Kind::Float.into(), Kind::Float.into()),
                    Kind::BigInt => ("exact_sum", Kind::Decimal.into(), value.ty),
                    Kind::SmallMoney | Kind::Money => ("exact_sum", Kind::Decimal.into(), Kind::Money.into()),
                    Kind::Numeric | Kind::Decimal => ("exact_sum", value.ty, Type { precision: 38, ..value.ty }),
                    _ => return Err(invalid(value, name)),
                };
                let sum =
                    self.call(&[Scalar::new(of(function, value), from)], ty, move |sum| cast(&sum[0], from, ty, None));
                let count = Scalar::new(of("count", value), Kind::Int);
                if name == "SUM" { sum } else { self.arithmetic(sum, &BinaryOperator::Divide, count)? }
            }
            ("ROW_NUMBER" | "RANK" | "DENSE_RANK", []) | ("NTILE", [_]) => {
                Scalar::new(format!("{name}({}){over}", join(arguments.iter().map(|it| it.sql.clone()))), Kind::BigInt)
            }
            ("LAG" | "LEAD", [value, rest @ ..]) if rest.len() <= 2 => {
                let mut sql = vec![value.sql.clone()];
                for (argument, ty) in rest.iter().zip([Kind::BigInt.into(), value.ty]) {
                    sql.push(self.coerce(argument.clone(), ty)?.sql);
                }
                like(format!("{name}({}){over}", join(sql)), value)
            }
            _ => return Ok(None),
        }))
    }
}

fn invalid(value: &Scalar, function: &str) -> Error {
    Error::new(8117, format!("Operand data type {} is invalid for {} operator.", value.ty, function.to_lowercase()))
}
