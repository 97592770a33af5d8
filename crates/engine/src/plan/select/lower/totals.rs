//! Lowers `count`, and `sum` and `avg` of exact numbers, to totals that move by deltas.
//!
//! Invariant: a total is only ever added to and subtracted from in a type that never rounds, so it cannot drift.

use nightload_core::model::Column;
use nightload_core::sql::{self, Function, Select, TableAlias, syntax};
use sqlparser::ast::{DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArguments};

use super::types::get_column_name;
use super::{Lowered, Lowerer};
use crate::plan::select::expr::{
    build_call, build_integer, build_template, get_identity, get_literal, remove_duplicates,
};
use crate::plan::select::graph::{Definition, Join, NodeColumn};
use crate::plan::select::render::{TOTALS_INPUT_ALIAS, build_null_row};

const ROW_COUNT_TERM: &str = "1";

/// The rows that are added up. Their values are the keys, the collated texts that those stand for, and the arguments.
struct TotalsInput {
    joins: Vec<Join>,
    columns: Vec<NodeColumn>,
    key_count: usize,
    spelling_count: usize,
    recompute_reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum TotalKind {
    Count,
    Sum,
    Average,
}

/// An aggregate that totals can express, if its argument is exact.
struct TotalCall {
    kind: TotalKind,
    /// NULL in the rows that it ignores. `None` if it counts all rows.
    argument: Option<Expr>,
}

/// The terms of one call, as indexes among all terms.
struct CallTerms {
    count: usize,
    sums: Vec<usize>,
    /// Over `{0}`, `{1}` and so on for the sums, and `{count}`.
    formula: Option<String>,
}

fn read_total_call(node: &Expr) -> Option<TotalCall> {
    let Expr::Function(call) = node else { return None };
    let FunctionArguments::List(list) = &call.args else { return None };
    let is_plain = list.duplicate_treatment != Some(DuplicateTreatment::Distinct)
        && list.clauses.is_empty()
        && call.within_group.is_empty()
        && call.parameters == FunctionArguments::None;
    let kind = match syntax::get_function_name(node).filter(|_| is_plain)?.as_str() {
        "count" | "count_big" => TotalKind::Count,
        "sum" => TotalKind::Sum,
        "avg" => TotalKind::Average,
        _ => return None,
    };
    let mut argument = match (list.args.as_slice(), kind) {
        ([] | [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)], TotalKind::Count) => None,
        ([FunctionArg::Unnamed(FunctionArgExpr::Expr(value))], TotalKind::Count) => get_literal(value)
            .is_none()
            .then(|| build_template("CASE WHEN {0} IS NOT NULL THEN 1 END", [value.clone()])),
        ([FunctionArg::Unnamed(FunctionArgExpr::Expr(value))], _) => Some(value.clone()),
        _ => return None,
    };
    if let Some(filter) = &call.filter {
        let value = argument.unwrap_or_else(|| build_integer(1));
        argument = Some(build_template("CASE WHEN {0} THEN {1} END", [Expr::clone(filter), value]));
    }
    Some(TotalCall { kind, argument })
}

/// Returns the index of `term`.
fn add_term(terms: &mut Vec<String>, term: String) -> usize {
    terms.iter().position(|known| *known == term).unwrap_or_else(|| {
        terms.push(term);
        terms.len() - 1
    })
}

impl Lowerer<'_> {
    /// Returns the same scan as `add_groups`; `None` if one of `calls` is not exact.
    pub(super) fn lower_totals(&mut self, join: &Join, spellings: &[Expr], calls: &[Expr]) -> Lowered<Option<Join>> {
        let Some(total_calls) = calls.iter().map(read_total_call).collect::<Option<Vec<_>>>() else { return Ok(None) };
        let arguments = remove_duplicates(total_calls.iter().filter_map(|call| call.argument.clone()));
        let values = [&join.values, spellings, &arguments].concat();
        let input =
            self.prepare_totals_input(vec![Join { values, ..join.clone() }], join.values.len(), spellings.len())?;
        let group_count = input.key_count + input.spelling_count;

        let mut terms = vec![ROW_COUNT_TERM.to_owned()];
        let mut call_terms = Vec::new();
        for call in &total_calls {
            let identity = call.argument.as_ref().map(get_identity);
            let index = arguments.iter().position(|argument| Some(get_identity(argument)) == identity);
            let argument = index.map(|index| &input.columns[group_count + index].column);
            let Some(added) = self.add_call_terms(&mut terms, call.kind, argument) else { return Ok(None) };
            call_terms.push(added);
        }

        let mut totals = self.describe_sums(&input.columns, &terms)?;
        for index in call_terms.iter().map(|call| call.count).chain([0]) {
            totals[index] = self.build_integer_column();
        }
        let native_calls = Join { values: calls.to_vec(), ..join.clone() };
        let has_formulas = call_terms.iter().any(|call| call.formula.is_some());
        let results = if has_formulas { self.describe_stored_values(&mut [native_calls])? } else { Vec::new() };
        let mut stored = self.add_totals(input, terms, &totals)?;
        let stored_totals = stored.values.split_off(group_count);
        for (index, call) in call_terms.into_iter().enumerate() {
            stored.values.push(self.build_total_value(&call, &stored_totals, &totals, results.get(index)));
        }
        Ok(Some(stored))
    }

    /// Adds to `terms` those that a call of `kind` needs. Returns `None` if sums of its `argument` are not exact.
    fn add_call_terms(&self, terms: &mut Vec<String>, kind: TotalKind, argument: Option<&Column>) -> Option<CallTerms> {
        let Some(argument) = argument else { return Some(CallTerms { count: 0, sums: Vec::new(), formula: None }) };
        let value = format_input_column(argument);
        let count = add_term(terms, format!("CASE WHEN {value} IS NULL THEN 0 ELSE 1 END"));
        if kind == TotalKind::Count {
            return Some(CallTerms { count, sums: Vec::new(), formula: None });
        }
        let exact_sum = self.catalog.dialect.plan_exact_sum(argument)?;
        let sums = exact_sum.terms.iter().map(|term| add_term(terms, term.replace("{value}", &value))).collect();
        let formula = if kind == TotalKind::Sum { exact_sum.sum } else { exact_sum.average };
        Some(CallTerms { count, sums, formula: Some(formula) })
    }

    /// `result` is the type that the warehouse gives the aggregate.
    fn build_total_value(
        &self,
        call: &CallTerms,
        values: &[Expr],
        columns: &[Column],
        result: Option<&NodeColumn>,
    ) -> Expr {
        let count = values[call.count].clone();
        let Some((formula, result)) = call.formula.as_ref().zip(result) else { return count };
        let operands = call.sums.iter().map(|index| values[*index].clone()).chain([count.clone()]);
        let mut value = build_template(&formula.replace("{count}", &format!("{{{}}}", call.sums.len())), operands);
        if !result.column.is_dynamically_typed {
            let from = call.sums.first().map_or(result.column.ty, |index| columns[*index].ty);
            value = self.build_cast(value, from, &result.column);
        }
        build_template("CASE WHEN {0} > 0 THEN {1} END", [count, value])
    }

    /// The column for the sum of each of `terms`, which read `inputs`.
    fn describe_sums(&mut self, inputs: &[NodeColumn], terms: &[String]) -> Lowered<Vec<Column>> {
        if terms.len() == 1 || self.is_dynamically_typed() {
            return Ok(vec![self.build_integer_column(); terms.len()]);
        }
        let mut probe =
            Select::scan(build_null_row(inputs.iter().map(|typed| &typed.column)), TableAlias(TOTALS_INPUT_ALIAS));
        for (index, term) in terms.iter().enumerate() {
            probe = probe.add_named_column(&format!("v{index}"), Function::Sum.call([sql::Expr::Native(term.clone())]));
        }
        let described = self.describe(&probe.into())?;
        Ok(described.iter().map(|column| self.catalog.dialect.map_column(column, false)).collect())
    }

    /// Returns a scan with the keys and the spellings, which are the first values of `inputs`, then the row count, and
    /// then the sum of each further value, which is an integer.
    pub(super) fn count_rows(&mut self, inputs: Vec<Join>, key_count: usize, spelling_count: usize) -> Lowered<Join> {
        let input = self.prepare_totals_input(inputs, key_count, spelling_count)?;
        let summed = input.columns[key_count + spelling_count..].iter().map(|typed| format_input_column(&typed.column));
        let terms: Vec<_> = [ROW_COUNT_TERM.to_owned()].into_iter().chain(summed).collect();
        let totals = vec![self.build_integer_column(); terms.len()];
        self.add_totals(input, terms, &totals)
    }

    /// The distinct rows of `join`, as the warehouse compares them.
    pub(super) fn remove_duplicate_rows(&mut self, join: Join) -> Lowered<Join> {
        let value_count = join.values.len();
        let mut distinct = self.count_rows(vec![join], value_count, 0)?;
        distinct.values.truncate(value_count);
        Ok(distinct)
    }

    fn prepare_totals_input(
        &mut self,
        mut joins: Vec<Join>,
        key_count: usize,
        spelling_count: usize,
    ) -> Lowered<TotalsInput> {
        let recompute_reason = self.prepare_joins(&mut joins)?;
        let columns = self.describe_stored_values(&mut joins)?;
        Ok(TotalsInput { joins, columns, key_count, spelling_count, recompute_reason })
    }

    /// `totals` has the column for each of `terms`. Each spelling has totals of its own, which a second node adds up.
    fn add_totals(&mut self, input: TotalsInput, terms: Vec<String>, totals: &[Column]) -> Lowered<Join> {
        let group_count = input.key_count + input.spelling_count;
        let mut columns = input.columns[..group_count].to_vec();
        for (index, total) in (group_count..).zip(totals) {
            columns.push(Column { name: get_column_name(index), ..total.clone() }.into());
        }
        let input_columns = input.columns.into_iter().map(|typed| typed.column).collect();
        let definition = Definition::Totals { inputs: input.joins, input_columns, group_count, terms };
        let mut stored =
            self.add_node(definition, columns, Some((0..group_count).collect()), input.recompute_reason)?;
        if input.spelling_count == 0 {
            return Ok(stored);
        }
        let build_sum = |(value, total): (Expr, &Column)| {
            let sum = build_call("sum", [value], None);
            if total.is_dynamically_typed { sum } else { self.build_cast(sum, total.ty, total) }
        };
        let sums = stored.values.split_off(group_count).into_iter().zip(totals).map(build_sum).collect();
        let spellings = stored.values.split_off(input.key_count);
        self.add_groups(stored, spellings, sums)
    }
}

fn format_input_column(column: &Column) -> String {
    format!("{TOTALS_INPUT_ALIAS}.{}", column.name)
}
