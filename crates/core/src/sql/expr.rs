//! Scalar expressions and conditions.
//!
//! Invariant: names and values are data until a dialect renders them. Only `Expr::Native` holds SQL text.

use std::sync::Arc;

use super::{Query, ZoneOffsets};
use crate::model::{Column, OwnedValue, TextComparison, Value};

#[derive(Debug, Clone)]
pub enum Expr {
    /// A column, with the alias of its relation where one is needed.
    Column {
        alias: Option<String>,
        name: String,
    },
    Null,
    /// A value for a column of `Type::Bool`. It is not a condition.
    Boolean(bool),
    Integer(i64),
    /// An integer that differs from one execution to the next, such as a run's id. A warehouse may make it a parameter.
    Variable(i64),
    /// An untyped text constant of nightload's own. It has no quote and no backslash.
    Code(String),
    /// A constant that has the type of `column`, also when it is NULL.
    Literal {
        value: OwnedValue,
        column: Box<Column>,
    },
    Binary {
        left: Box<Self>,
        operator: BinaryOperator,
        right: Box<Self>,
    },
    /// True if it is empty.
    And(Vec<Self>),
    /// False if it is empty.
    Or(Vec<Self>),
    Not(Box<Self>),
    IsNull(Box<Self>),
    InList {
        value: Box<Self>,
        list: Vec<Self>,
    },
    /// Pairs of a condition and a result.
    Case {
        branches: Vec<(Self, Self)>,
        otherwise: Option<Box<Self>>,
    },
    Call {
        function: Function,
        arguments: Vec<Self>,
    },
    Over {
        call: Box<Self>,
        window: Window,
    },
    Exists(Box<Query>),
    /// A query of one column and at most one row.
    Subquery(Box<Query>),
    /// True if two values of `column` are not exactly the same, and never unknown.
    IsDistinct {
        left: Box<Self>,
        right: Box<Self>,
        column: Box<Column>,
    },
    /// A date or time as a UTC instant. `offset_seconds` is added to one that has no zone of its own.
    ToUtc {
        time: Box<Self>,
        offset_seconds: Box<Self>,
    },
    /// The seconds to add to a local time of the zone that has these `offsets`.
    UtcOffset {
        local_time: Box<Self>,
        offsets: Arc<ZoneOffsets>,
    },
    /// The date in UTC of a `ToUtc`; NULL for an infinite time.
    UtcDate(Box<Self>),
    /// A time in the form in which the database compares it correctly.
    ComparableTime(Box<Self>),
    /// A value of `column` in a type that EXCEPT and DISTINCT can compare.
    ComparableValue {
        value: Box<Self>,
        column: Box<Column>,
    },
    /// A text without the differences that `comparison` ignores.
    NormalizedText {
        text: Box<Self>,
        comparison: TextComparison,
    },
    /// A value of `column` in a form that `=` compares by the rules of `key`.
    Collated {
        value: Box<Self>,
        column: Box<Column>,
        key: Box<Column>,
    },
    /// A part of a key that may be NULL. `=` between two of them is true for two NULLs, and can use an index on either.
    NullSafe(Box<Self>),
    /// A text of any length in a form that fits into an index entry, and that is equal only for equal texts.
    BoundedText(Box<Self>),
    /// A key of an ORDER BY or of an index, in descending order.
    Descending(Box<Self>),
    /// A 128-bit digest, as a UUID, of the exact values after each is cast to the type of its column. It is stored.
    RowHash(Vec<(Self, Column)>),
    /// Text in one database's own SQL: a user's expression, which has been parsed, or one that its connector built.
    Native(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BinaryOperator {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    Plus,
    Minus,
}

/// The functions that every warehouse has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Function {
    Coalesce,
    Substring,
    /// Without an argument, it counts rows.
    Count,
    Sum,
    Min,
    Max,
    RowNumber,
    Lag,
    Lead,
}

/// Why a function of the warehouse is not a deterministic function of one row's values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FunctionKind {
    /// It may give two results for the same arguments.
    Volatile,
    /// An aggregate or window function.
    Aggregate,
    SetReturning,
}

#[derive(Debug, Clone, Default)]
pub struct Window {
    pub partition_by: Vec<Expr>,
    pub order_by: Vec<Expr>,
    /// The frame is the rows from the partition's first to the current one.
    pub is_running: bool,
}

impl Window {
    pub fn new(partition_by: impl IntoIterator<Item = Expr>, order_by: impl IntoIterator<Item = Expr>) -> Self {
        Self { partition_by: Vec::from_iter(partition_by), order_by: Vec::from_iter(order_by), is_running: false }
    }
}

impl Function {
    pub fn is_aggregate(self) -> bool {
        matches!(self, Self::Count | Self::Sum | Self::Min | Self::Max)
    }

    pub fn call(self, arguments: impl IntoIterator<Item = Expr>) -> Expr {
        Expr::Call { function: self, arguments: arguments.into_iter().collect() }
    }
}

impl Expr {
    pub const TRUE: Self = Self::And(Vec::new());
    pub const FALSE: Self = Self::Or(Vec::new());

    pub fn unqualified_column(name: &str) -> Self {
        Self::Column { alias: None, name: name.to_owned() }
    }

    pub fn literal(value: Value<'_>, column: &Column) -> Self {
        Self::Literal { value: value.into(), column: Box::new(column.clone()) }
    }

    pub fn all(conditions: impl IntoIterator<Item = Self>) -> Self {
        let mut operands = Vec::new();
        for condition in conditions {
            match condition {
                Self::And(nested) => operands.extend(nested),
                other => operands.push(other),
            }
        }
        Self::And(operands)
    }

    pub fn any(conditions: impl IntoIterator<Item = Self>) -> Self {
        let mut operands = Vec::new();
        for condition in conditions {
            match condition {
                Self::Or(nested) => operands.extend(nested),
                other => operands.push(other),
            }
        }
        Self::Or(operands)
    }

    /// `then` where `condition` is true, else NULL.
    pub fn when(condition: Self, then: impl Into<Self>) -> Self {
        Self::Case { branches: vec![(condition, then.into())], otherwise: None }
    }

    pub fn if_else(condition: Self, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        Self::case([(condition, then.into())], otherwise)
    }

    pub fn case(branches: impl IntoIterator<Item = (Self, Self)>, otherwise: impl Into<Self>) -> Self {
        let branches: Vec<_> = branches.into_iter().collect();
        if branches.is_empty() {
            return otherwise.into();
        }
        Self::Case { branches, otherwise: Some(Box::new(otherwise.into())) }
    }

    /// 1 where this condition is true, and 0 where it is false or unknown.
    pub fn to_bit(self) -> Self {
        Self::if_else(self, 1, 0)
    }

    /// A condition that is false where this one is unknown, and so can be negated.
    pub fn is_true(self) -> Self {
        self.to_bit().eq(1)
    }

    pub fn and(self, other: Self) -> Self {
        Self::all([self, other])
    }

    pub fn or(self, other: Self) -> Self {
        Self::any([self, other])
    }

    pub fn eq(self, other: impl Into<Self>) -> Self {
        self.apply_operator(BinaryOperator::Equal, other)
    }

    pub fn ne(self, other: impl Into<Self>) -> Self {
        self.apply_operator(BinaryOperator::NotEqual, other)
    }

    pub fn lt(self, other: impl Into<Self>) -> Self {
        self.apply_operator(BinaryOperator::Less, other)
    }

    pub fn le(self, other: impl Into<Self>) -> Self {
        self.apply_operator(BinaryOperator::LessOrEqual, other)
    }

    pub fn gt(self, other: impl Into<Self>) -> Self {
        self.apply_operator(BinaryOperator::Greater, other)
    }

    pub fn ge(self, other: impl Into<Self>) -> Self {
        self.apply_operator(BinaryOperator::GreaterOrEqual, other)
    }

    pub fn apply_operator(self, operator: BinaryOperator, other: impl Into<Self>) -> Self {
        Self::Binary { left: Box::new(self), operator, right: Box::new(other.into()) }
    }

    pub fn is_null_safe(&self) -> bool {
        matches!(self, Self::NullSafe(_))
    }

    /// The value inside `NullSafe`, or else this expression.
    pub fn strip_null_safe(&self) -> &Self {
        if let Self::NullSafe(value) = self { value } else { self }
    }

    /// This expression without the forms that only serve an index, and that do not change which values form a group.
    pub fn strip_index_form(&self) -> &Self {
        match self {
            Self::NullSafe(value) | Self::BoundedText(value) => value.strip_index_form(),
            _ => self,
        }
    }

    pub fn is_null(self) -> Self {
        Self::IsNull(Box::new(self))
    }

    pub fn is_not_null(self) -> Self {
        !self.is_null()
    }

    pub fn is_in(self, list: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::InList { value: Box::new(self), list: list.into_iter().map(Into::into).collect() }
    }

    pub fn is_distinct_from(self, other: Self, column: &Column) -> Self {
        Self::IsDistinct { left: Box::new(self), right: Box::new(other), column: Box::new(column.clone()) }
    }

    pub fn over(self, window: &Window) -> Self {
        Self::Over { call: Box::new(self), window: window.clone() }
    }

    /// The expressions directly below this one. Those of a subquery are not among them.
    pub fn list_children_mut(&mut self) -> Vec<&mut Self> {
        match self {
            Self::Column { .. }
            | Self::Null
            | Self::Boolean(_)
            | Self::Integer(_)
            | Self::Variable(_)
            | Self::Code(_)
            | Self::Literal { .. }
            | Self::Exists(_)
            | Self::Subquery(_)
            | Self::Native(_) => Vec::new(),
            Self::Not(child)
            | Self::IsNull(child)
            | Self::UtcDate(child)
            | Self::ComparableTime(child)
            | Self::NullSafe(child)
            | Self::BoundedText(child)
            | Self::Descending(child)
            | Self::ComparableValue { value: child, .. }
            | Self::UtcOffset { local_time: child, .. }
            | Self::NormalizedText { text: child, .. }
            | Self::Collated { value: child, .. } => vec![child],
            Self::Binary { left, right, .. }
            | Self::IsDistinct { left, right, .. }
            | Self::ToUtc { time: left, offset_seconds: right } => vec![left, right],
            Self::And(children) | Self::Or(children) | Self::Call { arguments: children, .. } => {
                children.iter_mut().collect()
            }
            Self::RowHash(values) => values.iter_mut().map(|(value, _)| value).collect(),
            Self::InList { value, list } => std::iter::once(&mut **value).chain(list).collect(),
            Self::Case { branches, otherwise } => {
                let operands = branches.iter_mut().flat_map(|(condition, result)| [condition, result]);
                operands.chain(otherwise.as_deref_mut()).collect()
            }
            Self::Over { call, window } => {
                std::iter::once(&mut **call).chain(&mut window.partition_by).chain(&mut window.order_by).collect()
            }
        }
    }
}

impl std::ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Not(condition) => *condition,
            Self::And(operands) if operands.is_empty() => Self::FALSE,
            Self::Or(operands) if operands.is_empty() => Self::TRUE,
            condition => Self::Not(Box::new(condition)),
        }
    }
}

impl From<i64> for Expr {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}
