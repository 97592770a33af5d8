//! Lowers GROUP BY, grouping sets and DISTINCT.
//!
//! Invariant: a node has rows only for groups that have rows. An aggregate without groups is therefore a left join to
//! such a node, which has its value for an empty input too.

use nightload_core::model::Value;
use nightload_core::sql::{FunctionKind, syntax};
use sqlparser::ast::Expr;

use super::store::list_distinct_keys;
use super::types::get_column_name;
use super::{Failure, Lowered, Lowerer, unsupported};
use crate::plan::select::expr::{
    Substitutions, build_call, build_integer, build_substitutions, build_template, build_typed_null, find_nodes,
    get_identity, get_window, list_columns, strip_parentheses, substitute,
};
use crate::plan::select::graph::{Definition, Join, Scan};

const MAX_GROUPING_SETS: usize = 64;
/// Aggregates that are 0 for no rows.
const COUNTING_FUNCTIONS: &str = "count count_big countif countdistinct regr_count uniqexact uniqexactif";
/// Aggregates that are NULL for no rows.
const NULL_FOR_EMPTY_FUNCTIONS: &str = "sum avg min max stddev stddev_pop stddev_samp stdev stdevp variance var_pop \
    var_samp var varp corr covar_pop covar_samp bool_and bool_or every string_agg group_concat percentile_cont \
    percentile_disc mode";

/// The keys of each grouping set.
pub enum Grouping {
    Sets(Vec<Vec<Expr>>),
    /// GROUP BY ALL: the keys are those of these outputs that have no aggregate.
    Outputs(Vec<Expr>),
}

/// Multiplies out the items of a GROUP BY.
pub(super) fn expand_grouping(items: &[Expr], resolve: &mut dyn FnMut(&Expr) -> Lowered<Expr>) -> Lowered<Grouping> {
    let mut sets = vec![Vec::new()];
    for item in items {
        let mut alternatives = Vec::new();
        for keys in list_grouping_sets(item)? {
            alternatives.push(keys.iter().map(&mut *resolve).collect::<Lowered<Vec<_>>>()?);
        }
        sets =
            sets.iter().flat_map(|set| alternatives.iter().map(move |keys| [set.as_slice(), keys].concat())).collect();
        if sets.len() > MAX_GROUPING_SETS {
            return unsupported(format!("a GROUP BY with more than {MAX_GROUPING_SETS} grouping sets"));
        }
    }
    Ok(Grouping::Sets(sets))
}

fn list_grouping_sets(item: &Expr) -> Lowered<Vec<Vec<Expr>>> {
    let name = syntax::get_function_name(item);
    let nest_arguments = || syntax::get_arguments(item).into_iter().map(|key| vec![key.clone()]).collect();
    Ok(match item {
        Expr::GroupingSets(sets) => sets.clone(),
        Expr::Rollup(keys) => (0..=keys.len()).rev().map(|length| keys[..length].concat()).collect(),
        Expr::Cube(keys) if keys.len() > MAX_GROUPING_SETS.ilog2() as usize => return unsupported("so large a CUBE"),
        Expr::Cube(keys) => {
            let select_keys = |omitted: usize| {
                keys.iter()
                    .enumerate()
                    .filter(|(index, _)| omitted >> index & 1 == 0)
                    .flat_map(|(_, key)| key.clone())
                    .collect()
            };
            (0..1 << keys.len()).map(select_keys).collect()
        }
        _ if name.as_deref() == Some("rollup") => return list_grouping_sets(&Expr::Rollup(nest_arguments())),
        _ if name.as_deref() == Some("cube") => return list_grouping_sets(&Expr::Cube(nest_arguments())),
        Expr::Tuple(keys) => vec![keys.clone()],
        key => vec![vec![key.clone()]],
    })
}

fn is_grouping_call(node: &Expr) -> bool {
    matches!(syntax::get_function_name(node).as_deref(), Some("grouping" | "grouping_id"))
}

impl Lowerer<'_> {
    pub(super) fn is_aggregate(&self, node: &Expr) -> bool {
        let (Expr::Function(call), Some(name)) = (node, syntax::get_function_name(node)) else { return false };
        let is_scalar_extreme = matches!(name.as_str(), "min" | "max") && syntax::get_arguments(node).len() > 1;
        let is_known = self.catalog.function_kinds.get(&name) == Some(&FunctionKind::Aggregate);
        call.over.is_none() && !is_scalar_extreme && !is_grouping_call(node) && (is_known || call.filter.is_some())
    }

    /// Groups `join`, and rewrites its values over the groups. `subquery_scans` are joined where they are needed.
    pub(super) fn lower_aggregates(
        &mut self,
        mut join: Join,
        grouping: Grouping,
        subquery_scans: Vec<Scan>,
        outer: Option<&Join>,
    ) -> Lowered<Join> {
        let mut values = std::mem::take(&mut join.values);
        let calls = find_nodes(&values, |node| self.is_aggregate(node));
        let sets = match grouping {
            Grouping::Sets(sets) => sets,
            Grouping::Outputs(mut outputs) => {
                outputs.retain(|output| {
                    find_nodes([output], |node| self.is_aggregate(node) || get_window(node).is_some()).is_empty()
                });
                vec![outputs]
            }
        };
        let mut later_scans = take_needed_scans(&mut join, subquery_scans, sets.iter().flatten().chain(&calls));
        let belongs_to_outer = |call: &Expr| {
            let columns = list_columns([call]);
            !columns.is_empty() && columns.into_iter().all(|column| join.is_foreign(column))
        };
        if calls.iter().any(belongs_to_outer) {
            return unsupported("an aggregate of the enclosing query");
        }
        let grouping_calls = find_nodes(&values, is_grouping_call);
        let mut later_expressions: Vec<_> =
            later_scans.iter_mut().flat_map(|scan| scan.on.iter_mut().flatten()).collect();
        let (mut grouped, substitutions) = match sets.as_slice() {
            [keys] if grouping_calls.is_empty() => {
                let read = values.iter().chain(later_expressions.iter().map(|condition| &**condition));
                let keys = self.add_dependent_keys(&join, keys, &calls, read);
                self.group_rows(join.clone(), &keys, &calls, outer)?
            }
            _ if list_columns(later_expressions.iter().map(|condition| &**condition))
                .into_iter()
                .any(|column| !join.is_foreign(column)) =>
            {
                return unsupported("a correlated subquery over grouping sets");
            }
            _ => self.group_by_sets(&join, &sets, &calls, &grouping_calls)?,
        };
        later_expressions.extend(&mut values);
        substitute(later_expressions, &substitutions);
        grouped.scans.extend(later_scans);
        grouped.values = values;
        if list_columns(grouped.list_expressions()).into_iter().any(|column| !join.is_foreign(column)) {
            return unsupported("a column that is neither grouped nor aggregated");
        }
        Ok(grouped)
    }

    /// `keys`, and each column that is `read` outside them and `calls` and that they determine.
    fn add_dependent_keys<'e>(
        &self,
        join: &Join,
        keys: &[Expr],
        calls: &[Expr],
        read: impl Iterator<Item = &'e Expr>,
    ) -> Vec<Expr> {
        let mut remainder: Vec<_> = read.cloned().collect();
        substitute(&mut remainder, &build_substitutions(&[keys, calls].concat(), std::iter::repeat(build_integer(0))));
        let closure = self.graph.find_closure(join, keys);
        let mut columns = list_columns(&remainder);
        columns.retain(|column| !keys.is_empty() && !join.is_foreign(*column) && closure.has_column(*column));
        keys.iter().cloned().chain(columns.into_iter().map(Expr::from)).collect()
    }

    /// Returns the groups, with no values, and the value in them of each of `keys` and `calls`.
    fn group_rows(
        &mut self,
        mut join: Join,
        keys: &[Expr],
        calls: &[Expr],
        outer: Option<&Join>,
    ) -> Lowered<(Join, Substitutions)> {
        let group_keys = self.split_group_keys(&join, keys)?;
        let originals = [&group_keys.compared, &group_keys.spellings, calls].concat();
        join.values.clone_from(&originals);
        let correlation = self.decorrelate(&mut join, outer)?;
        let local_calls = join.values.split_off(originals.len() - calls.len());
        let spellings = join.values.split_off(group_keys.compared.len());
        let mut local_keys = std::mem::take(&mut join.values);
        let all_keys = list_distinct_keys(local_keys.iter().chain(&correlation.inner_values).cloned());

        join.values.clone_from(&all_keys);
        let mut grouped = match self.lower_totals(&join, &spellings, &local_calls)? {
            Some(totals) => totals,
            None => self.add_groups(join, spellings, local_calls)?,
        };
        let mut results = grouped.values.split_off(all_keys.len());
        let mut inner_values = correlation.inner_values.clone();
        substitute(
            local_keys.iter_mut().chain(&mut inner_values),
            &build_substitutions(&all_keys, grouped.values.drain(..)),
        );
        let conditions = correlation.build_conditions(inner_values);
        if keys.is_empty() {
            grouped.scans = self.attach_scan(grouped.scans.remove(0), conditions)?;
            for (result, call) in results.iter_mut().zip(calls) {
                *result = add_value_for_no_rows(result.clone(), call)?;
            }
        } else {
            grouped.filters = conditions;
        }
        let substitutions = build_substitutions(&originals, local_keys.into_iter().chain(results));
        self.link_group_keys(&group_keys, &substitutions);
        Ok((grouped, substitutions))
    }

    /// Returns a scan with the keys, which are the values of `join`, the least of each of `spellings`, and `calls`.
    pub(super) fn add_groups(&mut self, mut join: Join, spellings: Vec<Expr>, calls: Vec<Expr>) -> Lowered<Join> {
        let group_count = join.values.len();
        join.values.extend(spellings.into_iter().map(|spelling| build_call("min", [spelling], None)));
        join.values.extend(calls);
        let mut input = self.reduce_to_scan(join, group_count)?;
        let mut aggregates = Join { values: input.values.split_off(group_count), ..input.clone() };
        let mut columns = self.describe_stored_values(std::slice::from_mut(&mut input))?;
        columns.extend(self.describe_stored_values(std::slice::from_mut(&mut aggregates))?);
        for (index, typed) in columns.iter_mut().enumerate() {
            typed.column.name = get_column_name(index);
        }
        input.values.extend(aggregates.values);
        self.add_node(Definition::Groups { input, group_count }, columns, Some((0..group_count).collect()), None)
    }

    /// Like `group_rows`, as the union of one aggregate for each set.
    fn group_by_sets(
        &mut self,
        join: &Join,
        sets: &[Vec<Expr>],
        calls: &[Expr],
        grouping_calls: &[Expr],
    ) -> Lowered<(Join, Substitutions)> {
        if !join.list_foreign_columns().is_empty() {
            return unsupported("a correlated subquery with grouping sets");
        }
        let mut all_keys = list_distinct_keys(sets.concat());
        let digests = self.find_digests(&all_keys)?;
        all_keys.extend(digests.into_iter().flatten());
        if sets.iter().flatten().any(|key| list_columns([key]).is_empty()) {
            return unsupported("a constant in a grouping set");
        }
        let key_columns = self.describe_values(&[Join { values: all_keys.clone(), ..join.clone() }])?;
        let mut branches = Vec::new();
        for (set_number, keys) in (0..).zip(sets) {
            let (mut grouped, substitutions) = self.group_rows(join.clone(), keys, calls, None)?;
            let find_value = |expr: &Expr| substitutions.get(&get_identity(expr)).cloned();
            for (key, typed) in all_keys.iter().zip(&key_columns) {
                let null = self.catalog.dialect.render_literal(Value::Null, &typed.column).map_err(Failure::Invalid)?;
                grouped.values.push(find_value(key).unwrap_or_else(|| build_typed_null(&null)));
            }
            grouped.values.extend(calls.iter().filter_map(find_value));
            for call in grouping_calls {
                let bits = syntax::get_arguments(call).into_iter().map(|key| i64::from(find_value(key).is_none()));
                grouped.values.push(build_integer(bits.fold(0, |number, bit| number << 1 | bit)));
            }
            grouped.values.push(build_integer(set_number));
            branches.push(grouped);
        }
        let mut stored = self.store_rows(branches)?;
        let substitutions = build_substitutions(&[&all_keys, calls, grouping_calls].concat(), stored.values.drain(..));
        Ok((stored, substitutions))
    }

    pub(super) fn lower_distinct(&mut self, mut join: Join, outer: Option<&Join>) -> Lowered<Join> {
        if self.graph.is_unique(&join, &Vec::from_iter(0..join.values.len())) {
            return Ok(join);
        }
        let mut values = std::mem::take(&mut join.values);
        let (mut grouped, substitutions) = self.group_rows(join, &values, &[], outer)?;
        substitute(&mut values, &substitutions);
        grouped.values = values;
        Ok(grouped)
    }
}

/// Moves the scans that `expressions` need from `scans` to `join`, and returns the others.
fn take_needed_scans<'e>(join: &mut Join, scans: Vec<Scan>, expressions: impl Iterator<Item = &'e Expr>) -> Vec<Scan> {
    let mut needed_columns = list_columns(expressions);
    let mut others = Vec::new();
    let insert_position = join.scans.len();
    for scan in scans.into_iter().rev() {
        if needed_columns.iter().any(|column| column.alias == scan.alias) {
            needed_columns.extend(list_columns(scan.on.iter().flatten()));
            join.scans.insert(insert_position, scan);
        } else {
            others.insert(0, scan);
        }
    }
    others
}

/// `result`, which is NULL where a left join found no group, as the value of `call`.
fn add_value_for_no_rows(result: Expr, call: &Expr) -> Lowered<Expr> {
    let name = syntax::get_function_name(strip_parentheses(call)).unwrap_or_default();
    let is_among = |names: &str| names.split_whitespace().any(|known| known == name);
    if is_among(COUNTING_FUNCTIONS) {
        Ok(build_template("COALESCE({0}, 0)", [result]))
    } else if is_among(NULL_FOR_EMPTY_FUNCTIONS) {
        Ok(result)
    } else {
        unsupported(format!("`{name}` without GROUP BY"))
    }
}
