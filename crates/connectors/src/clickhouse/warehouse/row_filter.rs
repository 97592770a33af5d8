//! The filters that the loader evaluates itself, over the rows in a `RowCache`.
//!
//! Invariant: a filter accepts exactly the rows that the server would. It compares only texts, byte by byte, and integers.

use nightload_core::model::{Column, OwnedValue, Type, Value};
use nightload_core::sql::{BinaryOperator, Expr};

/// A conjunction of comparisons of a column with a constant.
#[derive(Debug, Clone)]
pub struct RowFilter {
    /// Each with the index of its column.
    conditions: Vec<(usize, Condition)>,
}

#[derive(Debug, Clone, PartialEq)]
enum Condition {
    EqualsText(String),
    EqualsInteger(i64),
    ExceedsInteger(i64),
}

impl Condition {
    fn accepts_value(&self, value: Value<'_>) -> bool {
        match (self, value) {
            (Self::EqualsText(expected), Value::Text(text)) => expected == text,
            (Self::EqualsInteger(expected), Value::Int(number)) => *expected == number,
            (Self::ExceedsInteger(limit), Value::Int(number)) => number > *limit,
            _ => false,
        }
    }

    fn implies(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::EqualsInteger(number), _) => other.accepts_value(Value::Int(*number)),
            (Self::ExceedsInteger(limit), Self::ExceedsInteger(other_limit)) => limit >= other_limit,
            _ => self == other,
        }
    }
}

impl RowFilter {
    /// `None` unless `filter` has this form, and fixes the text in `key_column`, as one for a package's state does.
    pub fn parse(filter: &Expr, columns: &[Column], key_column: &str) -> Option<Self> {
        let operands = match filter {
            Expr::And(operands) => operands.as_slice(),
            other => std::slice::from_ref(other),
        };
        let conditions =
            operands.iter().map(|operand| parse_condition(operand, columns)).collect::<Option<Vec<_>>>()?;
        let fixes_key = |(index, condition): &(usize, Condition)| {
            columns[*index].name == key_column && matches!(condition, Condition::EqualsText(_))
        };
        conditions.iter().any(fixes_key).then_some(Self { conditions })
    }

    pub fn accepts_row(&self, values: &[OwnedValue]) -> bool {
        self.conditions.iter().all(|(index, condition)| condition.accepts_value(values[*index].as_value()))
    }

    /// Whether `other` accepts every row that this does. It may be false although that is so.
    pub fn implies(&self, other: &Self) -> bool {
        other.conditions.iter().all(|(other_index, other_condition)| {
            self.conditions.iter().any(|(index, condition)| index == other_index && condition.implies(other_condition))
        })
    }
}

fn parse_condition(comparison: &Expr, columns: &[Column]) -> Option<(usize, Condition)> {
    let Expr::Binary { left, operator, right } = comparison else { return None };
    let Expr::Column { name, .. } = &**left else { return None };
    let index = columns.iter().position(|column| column.name == *name)?;
    let condition = match (operator, parse_constant(right, &columns[index])?) {
        (BinaryOperator::Equal, Value::Text(text)) => Condition::EqualsText(text.to_owned()),
        (BinaryOperator::Equal, Value::Int(number)) => Condition::EqualsInteger(number),
        (BinaryOperator::Greater, Value::Int(number)) => Condition::ExceedsInteger(number),
        _ => return None,
    };
    Some((index, condition))
}

/// `None` unless `expr` is a constant that `column` stores without a conversion.
pub fn parse_constant<'e>(expr: &'e Expr, column: &Column) -> Option<Value<'e>> {
    let value = match expr {
        Expr::Integer(number) | Expr::Variable(number) => Value::Int(*number),
        Expr::Literal { value, .. } => value.as_value(),
        _ => return None,
    };
    let has_column_type = match value {
        Value::Null => column.nullable,
        Value::Int(_) => column.ty.is_integer(),
        Value::Text(_) => matches!(column.ty, Type::Text(_)),
        Value::Instant(_) => column.ty == Type::INSTANT,
        _ => false,
    };
    has_column_type.then_some(value)
}

#[cfg(test)]
mod tests {
    use nightload_core::sql::TableAlias;

    use super::*;

    const T: TableAlias<'_> = TableAlias::TARGET;

    fn parse_filter(package: Option<&str>, run_condition: Expr) -> Option<RowFilter> {
        let columns = [Column::new("package", Type::TEXT), Column::new("run_id", Type::Int64)];
        let has_package = package.map(|name| T.named("package").eq(Expr::literal(Value::Text(name), &columns[0])));
        RowFilter::parse(&Expr::all(has_package).and(run_condition), &columns, "package")
    }

    #[test]
    fn a_filter_implies_only_wider_ones() {
        let run_id = || T.named("run_id");
        let later_runs = parse_filter(Some("shop"), run_id().gt(5)).unwrap();
        let cases = [
            ("shop", run_id().eq(6), true),
            ("shop", run_id().gt(5), true),
            ("shop", run_id().eq(5), false),
            ("shop", run_id().gt(4), false),
            ("shop", Expr::TRUE, false),
            ("Shop", run_id().eq(6), false),
        ];
        for (package, condition, expected) in cases {
            let filter = parse_filter(Some(package), condition).unwrap();
            assert_eq!(filter.implies(&later_runs), expected, "{filter:?}");
        }
        let accepts = |run_id| later_runs.accepts_row(&[Value::Text("shop").into(), OwnedValue::from(run_id)]);
        assert_eq!([Value::Int(6), Value::Int(5), Value::Null].map(accepts), [true, false, false]);
    }

    #[test]
    fn other_filters_are_left_to_the_server() {
        assert!(parse_filter(None, T.named("run_id").eq(1)).is_none());
        assert!(parse_filter(Some("shop"), T.named("run_id").lt(1)).is_none());
        assert!(parse_filter(Some("shop"), T.named("package").eq(1)).is_none());
    }
}
