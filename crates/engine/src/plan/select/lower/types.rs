//! Has the warehouse type the values of a join.
//!
//! Invariant: a column that passes through unchanged keeps its type, whatever the warehouse would describe it as.

use nightload_core::model::{Column, Type};
use nightload_core::sql::{DeclaredType, Query, Renderer, syntax};
use sqlparser::ast::{BinaryOperator, Expr, UnaryOperator, Value};

use super::{Failure, Lowered, Lowerer};
use crate::plan::select::expr::{build_template, get_column, get_integer, list_columns, strip_parentheses};
use crate::plan::select::graph::{Join, NodeColumn};
use crate::plan::select::render::JoinRenderer;
use crate::plan::select::source_type::{ColumnTypes, SourceType, list_selected_operands};

/// The name of the column at `index` of a hidden block.
pub fn get_column_name(index: usize) -> String {
    format!("c{index}")
}

impl Lowerer<'_> {
    pub(super) fn get_renderer<'r>(&'r self, join: &'r Join) -> JoinRenderer<'r> {
        JoinRenderer { dialect: self.catalog.dialect, graph: &self.graph, join }
    }

    pub(super) fn describe(&mut self, query: &Query) -> Lowered<Vec<Column>> {
        let sql = Renderer(self.catalog.dialect).render_query(query).map_err(Failure::Connection)?;
        let described = (self.describe_query)(&sql).map_err(Failure::Connection)?;
        described.map_err(|error| Failure::Unsupported(format!("the warehouse refuses the SQL: {}", error.cause)))
    }

    /// The columns of the union of `branches`, as the warehouse computes them.
    pub(super) fn describe_values(&mut self, branches: &[Join]) -> Lowered<Vec<NodeColumn>> {
        let value_count = branches.first().map_or(0, |join| join.values.len());
        let copied: Vec<_> = (0..value_count).map(|index| self.find_copied_column(branches, index)).collect();
        let has_conditions = branches.iter().any(|join| join.list_conditions().next().is_some());
        let mut described = Vec::new();
        if has_conditions || copied.iter().any(Option::is_none) {
            let probes = branches.iter().map(|join| self.get_renderer(join).build_probe()).collect();
            described = self.describe(&Query::UnionAll(probes))?;
        }
        let mut columns = Vec::new();
        for (index, copied) in copied.into_iter().enumerate() {
            let Some(mut typed) = copied.or_else(|| described.get(index).cloned().map(NodeColumn::from)) else {
                return super::unsupported("a value that makes several columns");
            };
            let is_untyped = typed.column.is_dynamically_typed && typed.column.ty == Type::Other;
            if is_untyped && branches.iter().all(|join| self.is_integer(join, &join.values[index])) {
                typed.column = self.build_integer_column();
            } else if is_untyped && let Some(column) = self.find_instant_column(branches, index) {
                typed.column = column;
            } else if let Type::Instant(digits) = typed.column.ty
                && self.is_local_time(branches, index)
            {
                typed.column.ty = Type::Timestamp(digits);
            }
            let values: Vec<_> = branches.iter().map(|join| &join.values[index]).collect();
            let copied_type = typed.source_type.take().filter(|source_type| !source_type.is_inherited());
            typed.source_type = copied_type.or_else(|| self.find_source_type(&values));
            typed.comparison_key = None;
            let nullable = branches.iter().any(|join| self.graph.is_nullable(join, &join.values[index]));
            typed.column = Column { nullable, id: 0, ..typed.column.copy_without_constraints(get_column_name(index)) };
            columns.push(typed);
        }
        Ok(columns)
    }

    /// The source type of a column that has any of `values`.
    pub(super) fn find_source_type(&self, values: &[&Expr]) -> Option<SourceType> {
        let find_decimal_type = || self.graph.find_decimal_type(values).filter(|_| self.is_dynamically_typed());
        self.graph.find_inherited_type(values).or_else(find_decimal_type)
    }

    /// Like `describe_values`, for the columns that store the values. It adds the casts that those need.
    pub(super) fn describe_stored_values(&mut self, branches: &mut [Join]) -> Lowered<Vec<NodeColumn>> {
        let mut columns = self.describe_values(branches)?;
        for (index, typed) in columns.iter_mut().enumerate() {
            let mut stored = self.catalog.dialect.map_column(&typed.column, false);
            // Stored as a decimal, an unsigned integer would divide otherwise.
            if stored.ty == Type::Decimal(Some((20, 0))) && stored.native != typed.column.native {
                stored = self.build_integer_column();
                for join in branches.iter_mut() {
                    join.values[index] = self.build_cast(join.values[index].clone(), typed.column.ty, &stored);
                }
            }
            typed.column = Column { name: get_column_name(index), nullable: typed.column.nullable, ..stored };
        }
        Ok(columns)
    }

    /// Whether each value in the warehouse has its own type, whatever its column's is.
    pub(super) fn is_dynamically_typed(&self) -> bool {
        self.build_integer_column().is_dynamically_typed
    }

    pub(super) fn build_integer_column(&self) -> Column {
        self.catalog.dialect.map_column(&Column::new("", Type::Int64), false)
    }

    /// `value`, of the type `from`, as a value of `column`. It fails on an overflow.
    pub(super) fn build_cast(&self, value: Expr, from: Type, column: &Column) -> Expr {
        build_template(&self.catalog.dialect.cast_to_declared("{0}", from, &DeclaredType::new(column.clone())), [value])
    }

    /// The column that the value at `index` is in every branch, if they all have one type.
    fn find_copied_column(&self, branches: &[Join], index: usize) -> Option<NodeColumn> {
        let find = |join| self.graph.find_column(join, get_column(&join.values[index])?);
        let first = find(branches.first()?)?;
        let is_alike = |other: &NodeColumn| {
            (&other.column.native, &other.column.collation) == (&first.column.native, &first.column.collation)
        };
        branches.iter().all(|join| find(join).is_some_and(is_alike)).then(|| first.clone())
    }

    /// A column of instants, if the value at `index` only selects among such columns. Untyped, its UTC text would be
    /// read as a local time by `at` and by a calendar lookup.
    fn find_instant_column(&self, branches: &[Join], index: usize) -> Option<Column> {
        let mut instant_column = None;
        for join in branches {
            for operand in list_selected_operands(&join.values[index]) {
                let column = &self.graph.find_column(join, get_column(operand)?)?.column;
                if !matches!(column.ty, Type::Instant(_)) {
                    return None;
                }
                instant_column = Some(column);
            }
        }
        instant_column.cloned()
    }

    /// Whether the value at `index` is computed from times without a zone, in a warehouse that describes those as instants.
    fn is_local_time(&self, branches: &[Join], index: usize) -> bool {
        let get_native = |ty| self.catalog.dialect.map_column(&Column::new("", ty), false).native;
        let mut operand_types = Vec::new();
        for join in branches {
            let columns = list_columns(list_selected_operands(&join.values[index]));
            let found = columns.into_iter().filter_map(|column| self.graph.find_column(join, column));
            operand_types.extend(found.map(|operand| operand.column.ty));
        }
        get_native(Type::Timestamp(6)) == get_native(Type::INSTANT)
            && operand_types.iter().any(|ty| matches!(ty, Type::Timestamp(_)))
            && !operand_types.iter().any(|ty| matches!(ty, Type::Instant(_)))
    }

    /// A dynamically typed warehouse describes no expression, so this follows the operations that keep integers.
    fn is_integer(&self, join: &Join, value: &Expr) -> bool {
        use BinaryOperator::{Divide, Minus, Modulo, Multiply, Plus};
        let are_integers = |values: Vec<&Expr>| values.into_iter().all(|value| self.is_integer(join, value));
        if let Some(column) = get_column(value) {
            return self.graph.find_column(join, column).is_some_and(|found| found.column.ty.is_integer());
        }
        match strip_parentheses(value) {
            Expr::BinaryOp { left, op: Plus | Minus | Multiply | Divide | Modulo, right } => {
                are_integers(vec![left, right])
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => self.is_integer(join, expr),
            Expr::Value(literal) => literal.value == Value::Null || get_integer(value).is_some(),
            case @ Expr::Case { .. } => are_integers(syntax::list_results(case)),
            call => match syntax::get_function_name(call).as_deref() {
                Some("count" | "dense_rank" | "length" | "rank" | "row_number") => true,
                Some("abs" | "coalesce" | "ifnull" | "max" | "min" | "nullif" | "sum") => {
                    are_integers(syntax::get_arguments(call))
                }
                _ => false,
            },
        }
    }
}
