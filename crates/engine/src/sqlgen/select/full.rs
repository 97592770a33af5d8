//! Evaluates a whole block over its inputs as they are now.
//!
//! Invariant: the result has the same fields, hashes and copy numbers as incremental maintenance arrives at.

use nightload_core::Result;
use nightload_core::model::{Type, Value};
use nightload_core::sql::{Expr, Fragment, Function, JoinHint, Query, Relation, Renderer, Select, TableAlias, Window};

use super::totals::sum_term;
use super::{build_sort_part, list_native};
use crate::plan::select::{
    Block, JoinPlan, KeyForm, MARKER_COLUMN, NativeFragment, Operation, compare_null_safely, get_scan_alias,
};
use crate::sqlgen::{PlannedStatement, S, StatementBuilder, T, differ_in, require_no_rows};

/// Floating-point aggregates depend on the order of their input by at most this share of their value.
const FLOAT_TOLERANCE: &str = "1e-6";

pub(super) fn add_named_values<'n>(
    rows: Select,
    names: impl IntoIterator<Item = &'n String>,
    values: Vec<Expr>,
) -> Select {
    let rows = names.into_iter().zip(values).fold(rows, |rows, (name, value)| rows.add_named_column(name, value));
    if rows.projection.is_empty() { rows.add_named_column(MARKER_COLUMN, 1) } else { rows }
}

impl StatementBuilder<'_> {
    /// Selects `values` under the names of the first fields.
    pub(super) fn name_values(&self, rows: Select, values: Vec<Expr>) -> Select {
        add_named_values(rows, self.target.fields.iter().map(|field| &field.column.name), values)
    }

    pub(super) fn list_values(&self, block: &Block, row: TableAlias<'_>) -> Vec<Expr> {
        row.columns(self.target.fields[..block.value_count].iter().map(|field| &field.column))
    }

    /// As `S`: those of `rows` whose last value is within `range`.
    pub(super) fn keep_ranks(&self, block: &Block, rows: Select, range: Option<(i64, i64)>) -> Select {
        let rank = self.list_values(block, S).pop();
        let is_kept = rank.zip(range).map(|(rank, (min, max))| rank.clone().ge(min).and(rank.le(max)));
        Select::scan(rows, S).add_filter(Expr::all(is_kept))
    }

    pub(super) fn hash_row(&self, block: &Block, row: TableAlias<'_>) -> Expr {
        let columns = self.target.fields[..block.value_count].iter().map(|field| &field.column);
        Expr::RowHash(columns.map(|column| (row.column(column), column.clone())).collect())
    }

    /// As `S`, with no columns yet: a relation that has the values of `block`.
    fn scan_values(&self, block: &Block) -> Select {
        let select_join = |join: &JoinPlan| self.name_values(self.scan_join(join), list_native(&join.values));
        let has_rows = Function::Count.call([]).gt(0);
        let values: Query = match &block.operation {
            Operation::Rows(branches) => Query::UnionAll(branches.iter().map(select_join).collect()),
            Operation::Totals { inputs, input_columns, group_count, terms } => {
                let names = || input_columns.iter().map(|column| &column.name);
                let select_input = |join| add_named_values(self.scan_join(join), names(), list_native(&join.values));
                let groups = S.columns(&input_columns[..*group_count]);
                let inputs = Select::scan(Query::UnionAll(inputs.iter().map(select_input).collect()), S);
                let rows = Select::scan(Select { prevents_inlining: true, ..inputs.add_all_columns() }, S);
                let values = groups.iter().cloned().chain(terms.iter().map(|term| sum_term(term))).collect();
                self.name_values(rows.group_by(groups).set_having(has_rows), values).into()
            }
            Operation::Groups { input, partition } => {
                let keys = partition.iter().map(|part| TableAlias(&get_scan_alias(0)).named(&part.name));
                let mut groups = select_join(input).group_by(keys).set_having(has_rows);
                // Without an aggregate among its columns, not every warehouse takes it for one group.
                if block.value_count == 0 {
                    groups = groups.add_named_column("nightload_count", Function::Count.call([]));
                }
                groups.into()
            }
            Operation::Windows { input, rank_range, .. } => {
                return self.keep_ranks(block, select_join(input), *rank_range);
            }
            Operation::Limit { input, order, range } => {
                let row = TableAlias(&get_scan_alias(0));
                let sorted = select_join(input).order_by(order.iter().map(|key| build_sort_part(key, Some(row))));
                Select { row_range: Some(*range), ..sorted }.into()
            }
            Operation::Mirror { input, columns } => {
                let input = self.for_target(*input);
                let rows = input.scan_target().add_filter(input.is_live(T));
                self.name_values(rows, columns.iter().map(|name| T.named(name)).collect()).into()
            }
            Operation::Native { fragments, columns } => {
                let build_fragment = |fragment: &NativeFragment<JoinPlan>| match fragment {
                    NativeFragment::Text(text) => Fragment::Text(text.clone()),
                    NativeFragment::Input(join, names) => Fragment::Select(Box::new(add_named_values(
                        self.scan_join(join),
                        names,
                        list_native(&join.values),
                    ))),
                };
                let rows = Select::scan(Query::Template(fragments.iter().map(build_fragment).collect()), T);
                self.name_values(rows, columns.iter().map(|name| T.named(name)).collect()).into()
            }
        };
        Select::scan(values, S)
    }

    /// All rows of `block`, as a relation of fields.
    pub fn build_block_rows(&self, block: &Block) -> Relation {
        let mut rows = self.scan_values(block);
        for field in &self.target.fields[..block.value_count] {
            let column = &field.column;
            let is_null_safe_key =
                self.is_null_safe(field) && self.target.list_key_fields().any(|key| key.column == *column);
            let value = if is_null_safe_key { self.convert_key_part(S, column, column) } else { S.column(column) };
            rows = rows.add_named_column(&field.column.name, value);
        }
        if self.has_marker(block) {
            let marker = Expr::literal(Value::Int(1), &self.target.fields[block.value_count].column);
            rows = rows.add_named_column(MARKER_COLUMN, marker);
        }
        if !block.is_multiset {
            return rows.into();
        }
        let key_columns = self.list_key_columns();
        let hash = S.column(&key_columns[0]);
        let number = Function::RowNumber.call([]).over(&Window::new([hash.clone()], [hash]));
        let hashed = rows.add_named_column(&key_columns[0].name, self.hash_row(block, S));
        Select::scan(hashed, S).add_wildcard(S).add_named_column(&key_columns[1].name, number).into()
    }

    /// Evaluates `block` once, into the returned relation, and fails if its key is not unique.
    pub fn materialize_block(&self, block: &Block) -> (Vec<PlannedStatement>, Relation) {
        let rows = Select::scan(self.build_block_rows(block), S).add_columns(self.list_fields(S));
        let mut statements = Vec::from(self.materialize("result", self.get_nullable_fields(), rows, JoinHint::Scan));
        if !block.is_multiset {
            let result = self.scan_temporary_table("result", T);
            let null_keys = result.clone().add_filter(self.has_null_key(T));
            statements.push(require_no_rows(null_keys, JoinHint::Scan, block.duplicate_key_error.clone()));
            statements.push(self.require_unique_keys(result, block.duplicate_key_error.clone()));
        }
        (statements, self.get_temporary_table("result").into())
    }

    /// The row `T` of a hidden block differs from the expected row `S`. Which of several equal values stands for a group
    /// is arbitrary, and so are the last digits of a floating-point aggregate.
    pub(in crate::sqlgen) fn has_other_block_values(&self) -> Result<Expr> {
        let mut differences = Vec::new();
        for (index, field) in self.target.fields.iter().enumerate() {
            let column = &field.column;
            let [left, right] = [S, T].map(|row| row.column(column));
            let is_float = matches!(column.ty, Type::Float32 | Type::Float64)
                || column.is_dynamically_typed && column.ty == Type::Other;
            if self.target.key.contains(&index) {
                continue;
            } else if is_float {
                let [left, right] =
                    [Renderer(self.dialect).render_expr(&left)?, Renderer(self.dialect).render_expr(&right)?];
                let is_close = Expr::Native(format!("ABS({left} - {right}) <= {FLOAT_TOLERANCE} * ABS({left})"));
                differences.push(differ_in(S, T, [column]).and(!is_close.is_true()));
            } else if column.has_unique_representation() || column.ty == Type::Other {
                differences.push(differ_in(S, T, [column]));
            } else {
                let [left, right] = [left, right].map(|value| compare_null_safely(value, true, KeyForm::Plain));
                differences.push(!left.eq(right).is_true());
            }
        }
        Ok(Expr::any(differences))
    }
}
