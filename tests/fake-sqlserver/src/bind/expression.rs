//! Values and conditions, which T-SQL keeps strictly apart.

use std::sync::Arc;

use sqlparser::ast::{
    BinaryOperator as Op, CaseWhen, CastKind, CeilFloorKind, DataType, Expr, InTarget, UnaryOperator, Value as Literal,
};

use super::{Binder, Scalar, Strength, join};
use crate::error::{Error, Result, fail};
use crate::parse::ast::Name;
use crate::value::collation::{fold, to_units};
use crate::value::convert::cast;
use crate::value::{Collation, Held, Kind, Type, Value};

impl Binder<'_> {
    pub fn scalars<'e>(&mut self, exprs: impl IntoIterator<Item = &'e Expr>) -> Result<Vec<Scalar>> {
        exprs.into_iter().map(|expr| self.scalar(expr)).collect()
    }

    pub fn scalar(&mut self, expr: &Expr) -> Result<Scalar> {
        match expr {
            Expr::Nested(inner) | Expr::UnaryOp { op: UnaryOperator::Plus, expr: inner } => self.scalar(inner),
            Expr::Value(literal) => self.literal(&literal.value),
            Expr::Identifier(name) if name.quote_style.is_none() && name.value.starts_with('@') => {
                self.variable(&name.value)
            }
            Expr::Identifier(name) => self.column(None, &name.value).or_else(|unknown| match name.quote_style {
                None if name.value.eq_ignore_ascii_case("SYSTEM_USER") => self.apply("SUSER_SNAME", Vec::new()),
                _ => Err(unknown),
            }),
            Expr::CompoundIdentifier(parts) => match parts.as_slice() {
                [.., table, column] => self.column(Some(&table.value), &column.value),
                _ => Err(Error::syntax(expr)),
            },
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => {
                let value = self.scalar(expr)?;
                self.negate(value)
            }
            Expr::BinaryOp { left, op, right } => {
                let (left, right) = (self.scalar(left)?, self.scalar(right)?);
                self.arithmetic(left, op, right)
            }
            Expr::Cast { kind: kind @ (CastKind::Cast | CastKind::TryCast), expr, data_type, .. } => {
                self.convert(expr, data_type, None, *kind == CastKind::TryCast)
            }
            Expr::Convert { is_try, expr, data_type: Some(to), styles, .. } => {
                self.convert(expr, to, styles.first(), *is_try)
            }
            Expr::Collate { expr, collation } => {
                let (value, name) = (self.scalar(expr)?, Name::from(collation).name);
                if !value.ty.kind.is_string() {
                    fail!(447, "Expression type {} is invalid for COLLATE clause.", value.ty);
                }
                let ty = value.ty.collate(self.collation(&name)?);
                Ok(Scalar { strength: Strength::Explicit, ..self.cast(value, ty, None) })
            }
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref())
            }
            Expr::Subquery(query) => self.single_value(query),
            Expr::Function(function) => self.function(function),
            Expr::Substring { expr, substring_from: Some(from), substring_for: Some(count), special: true, .. } => {
                let arguments = self.scalars([&**expr, from, count])?;
                self.apply("SUBSTRING", arguments)
            }
            Expr::Floor { expr, field: CeilFloorKind::DateTimeField(_) } => {
                let argument = self.scalar(expr)?;
                self.apply("FLOOR", vec![argument])
            }
            Expr::Trim { .. } => fail!(195, "'TRIM' is not a recognized built-in function name."),
            other => Err(Error::syntax(other)),
        }
    }

    pub fn collation(&self, name: &str) -> Result<Collation> {
        let own = name.eq_ignore_ascii_case("DATABASE_DEFAULT");
        if own { Ok(self.session.database.collation) } else { Collation::named(name) }
    }

    fn literal(&self, literal: &Literal) -> Result<Scalar> {
        let text = |text: &str, ty: Type| {
            Ok(Scalar::constant(cast(&Value::Text(text.into()), Kind::NVarChar.into(), ty, None)?, ty))
        };
        match literal {
            Literal::Null => Ok(Scalar::constant(Value::Null, Kind::Null)),
            Literal::Number(digits, _) if digits.contains(['e', 'E']) => text(digits, Kind::Float.into()),
            Literal::Number(digits, _) => match digits.parse::<i32>() {
                Ok(number) => Ok(Scalar::constant(number, Kind::Int)),
                Err(_) => {
                    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
                    let precision = (whole.trim_start_matches('0').len() + fraction.len()).max(1);
                    if precision > 38 {
                        fail!(1007, "The number '{digits}' is out of the range for numeric representation.");
                    }
                    text(digits, Type::decimal(precision as u8, fraction.len() as u8))
                }
            },
            Literal::SingleQuotedString(string) => {
                text(string, self.string_type(Kind::VarChar, self.session.database.collation.encode(string).len()))
            }
            Literal::NationalStringLiteral(string) => {
                text(string, self.string_type(Kind::NVarChar, to_units(string).len()))
            }
            Literal::HexStringLiteral(digits) => {
                let bytes = hex::decode("0".repeat(digits.len() % 2) + digits).map_err(|_| Error::syntax(digits))?;
                let ty = Type::sized(Kind::VarBinary, bytes.len());
                Ok(Scalar::constant(bytes, ty))
            }
            other => Err(Error::syntax(other)),
        }
    }

    fn variable(&mut self, name: &str) -> Result<Scalar> {
        if name.starts_with("@@") {
            return self.apply(&name.to_uppercase(), Vec::new());
        }
        let variable = self.session.variable(name)?;
        if self.assigning.contains(&name.to_uppercase()) {
            return Ok(self.call_each_time("NULL", variable.ty, move |_| Ok(variable.value.lock().clone())));
        }
        let value = variable.value.lock().clone();
        Ok(Scalar { nullable: true, ..Scalar::constant(value, variable.ty) })
    }

    fn convert(&mut self, expr: &Expr, to: &DataType, style: Option<&Expr>, lenient: bool) -> Result<Scalar> {
        let value = self.scalar(expr)?;
        let from = value.ty;
        let collation = if from.kind.is_string() { from.collation } else { self.session.database.collation };
        let to = Type::parse(&to.to_string(), 30)?.collate(collation);
        let style = style.map(|style| self.scalar(style).and_then(|style| self.evaluate(&style)?.int())).transpose()?;
        if !lenient {
            return Ok(self.cast(value, to, style));
        }
        Ok(self.call(&[value], to, move |values| Ok(cast(&values[0], from, to, style).unwrap_or(Value::Null))))
    }

    fn case(&mut self, operand: Option<&Expr>, branches: &[CaseWhen], otherwise: Option<&Expr>) -> Result<Scalar> {
        let results = self.scalars(branches.iter().map(|branch| &branch.result).chain(otherwise))?;
        if results.iter().all(|result| result.ty.kind == Kind::Null) {
            fail!(8133, "At least one of the result expressions in a CASE must be other than the NULL constant.");
        }
        let (results, mut sql) = (self.unify(results)?, String::from("(CASE"));
        for (branch, result) in branches.iter().zip(&results) {
            let condition = match operand {
                Some(operand) => self.compare(operand, "=", &branch.condition)?,
                None => self.predicate(&branch.condition)?,
            };
            sql += &format!(" WHEN {condition} THEN {}", result.sql);
        }
        sql += &format!(" ELSE {} END)", results.get(branches.len()).map_or("NULL", |result| &result.sql));
        Ok(Scalar { strength: results[0].strength, ..Scalar::new(sql, results[0].ty) })
    }

    pub(super) fn iif(&mut self, condition: &Expr, then: &Expr, otherwise: &Expr) -> Result<Scalar> {
        self.case(None, &[CaseWhen { condition: condition.clone(), result: then.clone() }], Some(otherwise))
    }

    /// The query's SQL and its only column.
    fn single_column(&mut self, query: &sqlparser::ast::Query) -> Result<(String, Scalar)> {
        let relation = self.subquery(query)?;
        match &relation.columns()[..] {
            [column] => Ok((relation.sql, column.clone())),
            _ => fail!(116, "Only one expression can be specified in the select list of this subquery."),
        }
    }

    fn single_value(&mut self, query: &sqlparser::ast::Query) -> Result<Scalar> {
        let (sql, column) = self.single_column(query)?;
        let only = self.session.sqlite.register(Arc::new(|values| match values[1].int()? {
            0 | 1 => Ok(values[0].clone()),
            _ => fail!(512, "Subquery returned more than 1 value."),
        }));
        let sql = format!("(SELECT call({only}, max(c0), count(*)) FROM ({sql}))");
        Ok(Scalar { strength: column.strength, ..Scalar::new(sql, column.ty) })
    }

    pub fn predicate(&mut self, expr: &Expr) -> Result<String> {
        let not = |negated: &bool| if *negated { "NOT " } else { "" };
        Ok(match expr {
            Expr::Nested(inner) => format!("({})", self.predicate(inner)?),
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => format!("NOT ({})", self.predicate(expr)?),
            Expr::BinaryOp { left, op: op @ (Op::And | Op::Or), right } => {
                format!("{} {op} {}", self.predicate(left)?, self.predicate(right)?)
            }
            Expr::BinaryOp { left, op: op @ (Op::Eq | Op::NotEq | Op::Lt | Op::LtEq | Op::Gt | Op::GtEq), right } => {
                self.compare(left, &op.to_string(), right)?
            }
            Expr::IsNull(value) => format!("{} IS NULL", self.scalar(value)?.sql),
            Expr::IsNotNull(value) => format!("{} IS NOT NULL", self.scalar(value)?.sql),
            Expr::Between { expr, negated, low, high } => {
                format!("{}({} AND {})", not(negated), self.compare(expr, ">=", low)?, self.compare(expr, "<=", high)?)
            }
            Expr::Exists { subquery, negated } => format!("{}EXISTS ({})", not(negated), self.subquery(subquery)?.sql),
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                let values = self.scalars([&**expr].into_iter().chain(list))?;
                let values = self.operands(values)?;
                format!("{} {}IN ({})", values[0], not(negated), join(values[1..].iter().cloned()))
            }
            Expr::In { expr, target: InTarget::Subquery(query), negated, .. } => {
                let (value, (sql, column)) = (self.scalar(expr)?, self.single_column(query)?);
                let values = self.operands(vec![value, column])?;
                format!("{} {}IN (SELECT {} FROM ({sql}))", values[0], not(negated), values[1])
            }
            Expr::Like { negated, expr, pattern, escape_char, .. } => {
                let values = self.scalars([&**expr, pattern].into_iter().chain(escape_char.as_deref()))?;
                format!("{}{}", not(negated), self.like(values)?.sql)
            }
            Expr::IsDistinctFrom(..) | Expr::IsNotDistinctFrom(..) => return Err(Error::syntax("DISTINCT")),
            other => fail!(4145, "An expression of non-boolean type specified where a condition is expected: {other}"),
        })
    }

    fn compare(&mut self, left: &Expr, operator: &str, right: &Expr) -> Result<String> {
        let values = self.scalars([left, right])?;
        Ok(self.operands(values)?.join(&format!(" {operator} ")))
    }

    /// The SQL of values that are about to be compared.
    pub(super) fn operands(&self, mut values: Vec<Scalar>) -> Result<Vec<String>> {
        if let Some(plain) = values.iter().map(|value| value.ty).find(|ty| ty.kind != Kind::Variant) {
            let plain =
                if plain.kind.is_string() { Type::from(Kind::NVarChar).collate(plain.collation) } else { plain };
            for value in values.iter_mut().filter(|value| value.ty.kind == Kind::Variant) {
                *value = self.cast(value.clone(), plain, None);
            }
        }
        // Padding changes no comparison, and would keep SQLite from using an index.
        for value in &mut values {
            value.ty.kind = match value.ty.kind {
                Kind::Char => Kind::VarChar,
                Kind::NChar => Kind::NVarChar,
                kind => kind,
            };
        }
        self.unify(values)?.iter().map(Scalar::comparable).collect()
    }

    fn like(&self, values: Vec<Scalar>) -> Result<Scalar> {
        let values = self.unify(values.into_iter().map(|value| self.string(value)).collect::<Result<_>>()?)?;
        let sensitivity = values[0].ty.collation.sensitivity();
        Ok(self.call(&values, Kind::Bit, move |values| {
            let chars = |value: &Value| Ok::<Vec<char>, Error>(fold(sensitivity, value.text()?).chars().collect());
            let escape = values.get(2).map(chars).transpose()?.and_then(|escape| escape.first().copied());
            Ok(Value::Integer(like(&chars(&values[0])?, &chars(&values[1])?, escape).into()))
        }))
    }
}

fn like(text: &[char], pattern: &[char], escape: Option<char>) -> bool {
    let next = |matches: &dyn Fn(char) -> bool, rest| {
        text.first().is_some_and(|&c| matches(c)) && like(&text[1..], rest, escape)
    };
    match pattern {
        [] => text.iter().all(|&c| c == ' '),
        [first, literal, rest @ ..] if Some(*first) == escape => next(&|c| c == *literal, rest),
        ['%', rest @ ..] => (0..=text.len()).any(|skipped| like(&text[skipped..], rest, escape)),
        ['_', rest @ ..] => next(&|_| true, rest),
        ['[', rest @ ..] => rest.iter().position(|&c| c == ']').is_some_and(|end| {
            let negated = rest[0] == '^';
            let set = &rest[usize::from(negated)..end];
            let in_range = |c| set.windows(3).any(|range| range[1] == '-' && (range[0]..=range[2]).contains(&c));
            next(&|c| (set.contains(&c) || in_range(c)) != negated, &rest[end + 1..])
        }),
        [literal, rest @ ..] => next(&|c| c == *literal, rest),
    }
}
