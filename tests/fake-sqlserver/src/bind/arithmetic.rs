//! Operators, with the result types of Microsoft's "Precision, scale, and length".

use bigdecimal::{RoundingMode, Zero};
use sqlparser::ast::BinaryOperator as Op;

use super::{Binder, Scalar};
use crate::error::{Error, Result, fail};
use crate::value::convert::{cast, fit_decimal, fit_float, fit_integer, overflow};
use crate::value::time::{Moment, YEAR_1900};
use crate::value::{Held, Kind, Type, Value};

impl Binder<'_> {
    pub(super) fn negate(&self, value: Scalar) -> Result<Scalar> {
        let ty = if value.ty.kind == Kind::TinyInt { Kind::SmallInt.into() } else { value.ty };
        let zero = if ty.kind.is_float() { Value::Real(-0.0) } else { Value::Integer(0) };
        if !ty.kind.is_number() {
            fail!(8117, "Operand data type {ty} is invalid for minus operator.");
        }
        Ok(self.call(&[value], ty, move |values| calculate(&zero, &Op::Minus, &values[0], ty)))
    }

    pub(super) fn arithmetic(&self, left: Scalar, op: &Op, right: Scalar) -> Result<Scalar> {
        let bitwise = matches!(op, Op::BitwiseAnd | Op::BitwiseOr | Op::BitwiseXor);
        if !bitwise && !matches!(op, Op::Plus | Op::Minus | Op::Multiply | Op::Divide | Op::Modulo) {
            return Err(Error::syntax(op));
        }
        let (a, b) = (left.ty, right.ty);
        let common = a.common(b);
        if common.kind.has_length() && *op == Op::Plus {
            return self.concatenate(left, right);
        }
        let legacy_time =
            matches!(common.kind, Kind::DateTime | Kind::SmallDateTime) && matches!(op, Op::Plus | Op::Minus);
        let number = common.kind.is_number() && common.kind != Kind::Bit || common.kind == Kind::Null;
        if !(if bitwise { common.kind.is_integer() || a.kind.is_binary() } else { number || legacy_time }) {
            fail!(8117, "Operand data type {common} is invalid for the {op} operator.");
        }
        let exact = |ty: Type| ty.kind.is_integer() || ty.kind.is_decimal();
        let (operands, ty) = if matches!(common.kind, Kind::Decimal | Kind::Numeric) && exact(a) && exact(b) {
            let ty = Type { kind: common.kind, ..decimal_result(digits(&left), op, digits(&right)) };
            (vec![left, right], ty)
        } else {
            (self.unify(vec![left, right])?, common)
        };
        let op = op.clone();
        Ok(self.call(&operands, ty, move |values| calculate(&values[0], &op, &values[1], ty)))
    }

    pub(super) fn concatenate(&self, left: Scalar, right: Scalar) -> Result<Scalar> {
        let (a, b) = (left.ty, right.ty);
        let varying = |value: Scalar| {
            let kind = match value.ty.kind {
                Kind::Char => Kind::VarChar,
                Kind::NChar => Kind::NVarChar,
                Kind::Binary => Kind::VarBinary,
                kind => kind,
            };
            Scalar { ty: Type { kind, ..value.ty }, ..value }
        };
        let operands = self.unify(vec![varying(left), varying(right)])?;
        let mut ty = operands[0].ty;
        if !ty.is_max() {
            ty.length = a.length.saturating_add(b.length).min(if ty.kind.is_unicode() { 4000 } else { 8000 });
        }
        Ok(self.call(&operands, ty, move |values| {
            let whole = match &values[0] {
                Value::Text(text) => Value::Text(text.clone() + values[1].text()?),
                bytes => Value::Blob([bytes.blob()?, values[1].blob()?].concat()),
            };
            cast(&whole, ty, ty, None)
        }))
    }
}

/// Precision and scale. An integer constant has only the digits that it is written with.
fn digits(value: &Scalar) -> (i32, i32) {
    match &value.constant {
        Some(Value::Integer(n)) if !value.nullable => (n.unsigned_abs().to_string().len() as i32, 0),
        _ => (value.ty.precision.into(), value.ty.scale.into()),
    }
}

fn decimal_result((p1, s1): (i32, i32), op: &Op, (p2, s2): (i32, i32)) -> Type {
    let (whole, scale) = match op {
        Op::Multiply => (p1 - s1 + p2 - s2 + 1, s1 + s2),
        Op::Divide => (p1 - s1 + s2, 6.max(s1 + p2 + 1)),
        Op::Modulo => ((p1 - s1).min(p2 - s2), s1.max(s2)),
        _ => ((p1 - s1).max(p2 - s2) + 1, s1.max(s2)),
    };
    let room = if matches!(op, Op::Multiply | Op::Divide) { (38 - whole).max(6) } else { 39 - whole };
    let scale = scale.min(room);
    Type::decimal((whole + scale).min(38) as u8, scale as u8)
}

fn calculate(a: &Value, op: &Op, b: &Value, ty: Type) -> Result<Value> {
    let divides = matches!(op, Op::Divide | Op::Modulo);
    if divides && if ty.kind.is_float() { b.real()? == 0.0 } else { b.decimal()?.is_zero() } {
        fail!(8134, "Divide by zero error encountered.");
    }
    macro_rules! apply {
        ($a:expr, $b:expr) => {
            match op {
                Op::Plus => $a + $b,
                Op::Minus => $a - $b,
                Op::Multiply => $a * $b,
                Op::Divide => $a / $b,
                _ => $a % $b,
            }
        };
    }
    match op {
        Op::BitwiseAnd => Ok(Value::Integer(a.int()? & b.int()?)),
        Op::BitwiseOr => Ok(Value::Integer(a.int()? | b.int()?)),
        Op::BitwiseXor => Ok(Value::Integer(a.int()? ^ b.int()?)),
        _ if ty.kind.is_temporal() => Moment::at(apply!(a.int()?, b.int()? - YEAR_1900)).store(ty),
        _ if ty.kind.is_float() => fit_float(apply!(a.real()?, b.real()?), ty),
        _ if ty.kind.is_integer() => {
            let wide = apply!(i128::from(a.int()?), i128::from(b.int()?));
            fit_integer(wide.try_into().map_err(|_| overflow(ty))?, ty)
        }
        Op::Divide => {
            fit_decimal(&(a.decimal()? / b.decimal()?).with_scale_round(ty.scale.into(), RoundingMode::Down), ty)
        }
        _ => fit_decimal(&apply!(a.decimal()?, b.decimal()?), ty),
    }
}
