//! Prints resolved expressions as the warehouse's SQL, and builds the queries that give them their types.
//!
//! Invariant: a scan is named by its position in its join, so the text depends on no other query of the package.

use std::collections::HashMap;

use nightload_core::model::{Column, Value};
use nightload_core::sql::syntax::{build_raw_sql, build_string_literal, find_comparison, get_string_literal};
use nightload_core::sql::{self, DecimalColumn, Dialect, JoinKind, Select, TableAlias};
use sqlparser::ast::Expr;

use super::block::{Condition, Equality, JoinPlan, KeyForm, ScanColumn, ScanPlan, get_scan_alias};
use super::collation::Collator;
use super::enums::order_enums_by_rank;
use super::expr::{
    ColumnId, MARKER_INDEX, edit_nodes, expand_template, get_column, get_equality, list_columns, list_sort_keys,
    replace_columns,
};
use super::graph::{Graph, Join};
use super::layout::MARKER_COLUMN;
use super::source_type::{ColumnTypes, SourceType};

/// The relation that has one row for each partition and commit to evaluate.
pub const SCOPE_ALIAS: &str = "e";
/// The commit from which a row exists; NULL if it existed before the batch.
pub const SPAN_START: &str = "nightload_start";
/// The relation that the terms of `Operation::Totals` read.
pub const TOTALS_INPUT_ALIAS: &str = "s";

#[derive(Clone, Copy)]
pub struct JoinRenderer<'a> {
    pub dialect: &'static dyn Dialect,
    pub graph: &'a Graph,
    pub join: &'a Join,
}

impl JoinRenderer<'_> {
    /// Each input of the result is the index of a node.
    pub fn render_plan(self) -> JoinPlan {
        let render_all = |conditions: &[Expr]| conditions.iter().map(|item| self.render_condition(item)).collect();
        let read_columns = list_columns(self.join.list_expressions());
        let mut scans = Vec::new();
        for scan in &self.join.scans {
            let node = &self.graph.nodes[scan.node];
            let key =
                node.key.as_ref().map(|key| key.iter().map(|index| node.columns[*index].column.name.clone()).collect());
            let own_columns = read_columns.iter().filter(|column| column.alias == scan.alias);
            let columns = own_columns.map(|column| self.locate_column(*column).name).collect();
            scans.push(ScanPlan { input: scan.node, key, columns, on: scan.on.as_deref().map(render_all) });
        }
        let values = self.join.values.iter().map(|value| self.render_expr(value)).collect();
        JoinPlan { scans, filters: render_all(&self.join.filters), values, bare_columns: self.list_bare_columns() }
    }

    fn list_bare_columns(self) -> Vec<Option<ScanColumn>> {
        let computed_values = self.join.values.iter().filter(|value| get_column(value).is_none());
        let operands = list_columns(self.join.list_conditions().chain(computed_values));
        let find_bare_column = |value| get_column(value).filter(|column| !operands.contains(column));
        self.join.values.iter().map(|value| find_bare_column(value).map(|column| self.locate_column(column))).collect()
    }

    pub fn locate_column(self, column: ColumnId) -> ScanColumn {
        let name = self.graph.find_column(self.join, column).map_or(MARKER_COLUMN, |found| &found.column.name);
        ScanColumn { scan: self.join.find_position(column.alias).unwrap_or_default(), name: name.to_owned() }
    }

    fn render_column(self, column: ColumnId) -> String {
        let ScanColumn { scan, name } = self.locate_column(column);
        format!("{}.{}", get_scan_alias(scan), self.dialect.quote_identifier(&name))
    }

    fn render_condition(self, condition: &Expr) -> Condition {
        let get_type = |column| self.graph.find_column(self.join, column).map(|found| found.column.ty);
        if let Some(([left, right], is_null_safe)) = get_equality(condition)
            && let Some((left, right)) = get_column(left).zip(get_column(right))
            && left.alias != right.alias
            && (!is_null_safe || get_type(left) == get_type(right))
        {
            return Condition::Equal(Equality {
                sides: [left, right].map(|side| self.locate_column(side)),
                is_null_safe,
                form: self.graph.get_column(left).map(|found| KeyForm::classify(&found.column)).unwrap_or_default(),
            });
        }
        Condition::Other(self.render_expr(condition))
    }

    /// Pads the text constants that `node` compares with a `char(n)`, whose stored values have their padding.
    fn pad_compared_literals(self, node: &mut Expr) {
        let Some(comparison) = find_comparison(node).filter(|comparison| !comparison.returns_operand) else { return };
        let find_type = |operand: &&mut Expr| self.graph.find_column_type(operand);
        let Some(SourceType::PaddedText(length)) = comparison.operands.iter().find_map(find_type) else { return };
        for operand in comparison.operands {
            if let Some(text) = get_string_literal(operand) {
                *operand = build_string_literal(format!("{:length$}", text.trim_end_matches(' ')));
            }
        }
    }

    pub fn render_expr(self, expr: &Expr) -> String {
        if let Some(column) = get_column(expr) {
            return self.render_column(column);
        }
        let mut decimals = HashMap::new();
        for column in list_columns([expr]) {
            let origin = match self.graph.find_column_type(&column.into()) {
                Some(SourceType::Decimal(ty)) => DecimalColumn::Copied(ty),
                Some(SourceType::ComputedDecimal) => DecimalColumn::Computed,
                _ => continue,
            };
            decimals.insert(self.render_column(column), origin);
        }
        let decimals = decimals.iter().map(|(sql, origin)| (sql.as_str(), *origin)).collect();
        let print = |expr: &Expr| {
            let mut tree = expr.clone();
            self.dialect.rewrite_decimals(&mut tree, &decimals);
            self.dialect.guard_expression(&mut tree);
            tree.to_string()
        };
        let mut tree = expr.clone();
        order_enums_by_rank(self.graph, &mut tree);
        let collator = Collator { dialect: self.dialect, types: self.graph };
        edit_nodes(&mut tree, |node| collator.convert_decimal_sort_keys(node));
        edit_nodes(&mut tree, |node| self.pad_compared_literals(node));
        replace_columns(&mut tree, |column| Some(build_raw_sql(self.render_column(column))));
        edit_nodes(&mut tree, |node| {
            expand_template(node, print);
            if let Expr::Function(call) = node {
                // A dialect rewrites an expression for its value, which is also what a sort key needs.
                for key in list_sort_keys(call) {
                    *key = build_raw_sql(format!("({})", print(key)));
                }
            }
        });
        print(&tree)
    }

    /// A query that has the values of the join, over one row of NULLs for each scan. It is described, and never run.
    pub fn build_probe(self) -> Select {
        let read_columns = list_columns(self.join.list_expressions());
        let mut probe = Select::default();
        for (position, scan) in self.join.scans.iter().enumerate() {
            let indexes =
                read_columns.iter().filter(|column| column.alias == scan.alias && column.index != MARKER_INDEX);
            let row = build_null_row(indexes.map(|column| &self.graph.nodes[scan.node].columns[column.index].column));
            let alias = TableAlias(&get_scan_alias(position));
            probe = match probe.from {
                None => Select::scan(row, alias),
                Some(_) => probe.add_join(JoinKind::Cross, row, alias, sql::Expr::TRUE),
            };
        }
        let plan = self.render_plan();
        for condition in plan.scans.iter().flat_map(|scan| scan.on.iter().flatten()).chain(&plan.filters) {
            probe = probe.add_filter(condition.to_sql());
        }
        for (index, value) in plan.values.into_iter().enumerate() {
            probe = probe.add_named_column(&format!("v{index}"), sql::Expr::Native(value));
        }
        if probe.projection.is_empty() { probe.add_named_column("one", 1) } else { probe }
    }
}

/// Has the marker and `columns`.
pub fn build_null_row<'c>(columns: impl IntoIterator<Item = &'c Column>) -> Select {
    let marker = Select::default().add_named_column(MARKER_COLUMN, 1);
    columns
        .into_iter()
        .fold(marker, |row, column| row.add_named_column(&column.name, sql::Expr::literal(Value::Null, column)))
}

/// If `is_nullable`, `value` in the form in which NULL equals NULL and nothing else, and which an index holds.
pub fn compare_null_safely(value: sql::Expr, is_nullable: bool, form: KeyForm) -> sql::Expr {
    /// No array in use has these bounds.
    const NULL_ARRAY: &str = "[-2147483647:-2147483647]={NULL}";
    let key = match form {
        _ if !is_nullable => return value,
        KeyForm::Plain => value,
        KeyForm::LongText => sql::Expr::BoundedText(Box::new(value)),
        KeyForm::Array => sql::Function::Coalesce.call([value, sql::Expr::Code(NULL_ARRAY.to_owned())]),
    };
    sql::Expr::NullSafe(Box::new(key))
}

impl Condition {
    pub fn to_sql(&self) -> sql::Expr {
        match self {
            Self::Equal(equality) => equality.to_sql(),
            Self::Other(sql) => sql::Expr::Native(sql.clone()),
        }
    }
}

impl Equality {
    pub fn to_sql(&self) -> sql::Expr {
        let [left, right] = self.sides.each_ref().map(|side| {
            let value = TableAlias(&get_scan_alias(side.scan)).named(&side.name);
            compare_null_safely(value, self.is_null_safe, self.form)
        });
        left.eq(right)
    }
}
