//! Lowers window functions, and by their means DISTINCT ON and the limits that no index serves.
//!
//! Invariant: all windows of one node have the same partition. Where a result depends on the order of equal rows, the
//! input's key decides it, so that it does not depend on when the partition was evaluated.

use nightload_core::sql::syntax;
use sqlparser::ast::{Expr, OrderByExpr, OrderByOptions, WindowFrameUnits, WindowSpec};

use super::limit::Limit;
use super::store::list_distinct_keys;
use super::{Lowered, Lowerer};
use crate::plan::select::expr::{
    build_call, build_substitutions, find_nodes, get_identity, get_window, get_window_mut, is_constant, list_columns,
    remove_duplicates, substitute,
};
use crate::plan::select::graph::{Definition, Join};

const ORDER_DEPENDENT_FUNCTIONS: &[&str] = &["lag", "lead", "ntile", "row_number"];

fn build_sort_key(expr: Expr) -> OrderByExpr {
    OrderByExpr { expr, options: OrderByOptions { sort: None, nulls_first: None }, with_fill: None }
}

impl Lowerer<'_> {
    /// Replaces each window function among the values of `join` by a column.
    pub(super) fn lower_windows(&mut self, mut join: Join, outer: Option<&Join>) -> Lowered<Join> {
        let identify_partition = |call: &Expr| {
            let keys = get_window(call).into_iter().flat_map(|window| window.partition_by.clone());
            list_distinct_keys(keys).iter().map(get_identity).collect::<std::collections::BTreeSet<_>>()
        };
        loop {
            let mut calls = find_nodes(&join.values, |node| get_window(node).is_some());
            let Some(partition) = calls.first().map(identify_partition) else { return Ok(join) };
            calls.retain(|call| identify_partition(call) == partition);
            join = self.add_windows(join, calls, None, outer)?;
        }
    }

    /// Keeps the rows within `limit` of each partition. The last values of `join` are one for each of `order_by`, and
    /// then `partition_count` partition keys. The result has none of those.
    pub(super) fn keep_ranks(
        &mut self,
        mut join: Join,
        partition_count: usize,
        order_by: &[OrderByExpr],
        limit: Limit,
        outer: Option<&Join>,
    ) -> Lowered<Join> {
        let partition = join.values.split_off(join.values.len() - partition_count);
        let keys = join.values.split_off(join.values.len() - order_by.len());
        let order = order_by.iter().zip(keys).map(|(key, expr)| OrderByExpr { expr, ..key.clone() });
        let order = order.filter(|key| !is_constant(&key.expr)).collect();
        let call = self.build_window_call(if limit.has_ties { "rank" } else { "row_number" }, &partition, order)?;
        self.add_windows(join, vec![call], Some(limit), outer)
    }

    /// Adds a value that numbers the rows with equal values, from 1.
    pub(super) fn number_equal_rows(&mut self, mut join: Join) -> Lowered<Join> {
        let order = join.values.iter().take(1).cloned().map(build_sort_key).collect();
        let call = self.build_window_call("row_number", &join.values, order)?;
        join.values.push(call);
        self.lower_windows(join, None)
    }

    fn build_window_call(&self, function: &str, partition: &[Expr], order_by: Vec<OrderByExpr>) -> Lowered<Expr> {
        let partition_by = partition.iter().map(|key| self.convert_to_comparison_key(key)).collect::<Lowered<_>>()?;
        Ok(build_call(function, [], Some(WindowSpec { window_name: None, partition_by, order_by, window_frame: None })))
    }

    /// Evaluates `calls`, which have one partition. With `limit`, only rows whose one call is within it are kept.
    fn add_windows(
        &mut self,
        mut join: Join,
        calls: Vec<Expr>,
        limit: Option<Limit>,
        outer: Option<&Join>,
    ) -> Lowered<Join> {
        let value_count = join.values.len();
        let call_count = calls.len();
        join.values.extend(calls);
        let correlation = self.decorrelate(&mut join, outer)?;
        let own_keys =
            join.values.last().and_then(get_window).into_iter().flat_map(|window| window.partition_by.clone());
        let partition = list_distinct_keys(own_keys.chain(correlation.inner_values.iter().cloned()));
        let partition_count = partition.len();
        join.values.splice(0..0, partition);
        join.values.extend(correlation.inner_values.iter().cloned());

        let mut input = self.reduce_to_scan(join, partition_count)?;
        let mut values = input.values.split_off(partition_count);
        let calls: Vec<_> = values.drain(value_count..value_count + call_count).collect();
        let (originals, mut stored) = self.store_windows(input, &values, calls, limit)?;
        substitute(&mut values, &build_substitutions(&originals, stored.values.drain(..)));
        stored.filters = correlation.build_conditions(values.split_off(value_count));
        stored.values = values;
        Ok(stored)
    }

    /// Adds the node for `calls` over `input`, whose values are the partition. It also has the columns that `values`
    /// read. Returns a scan of it, after the expression that each of its columns stands for.
    fn store_windows(
        &mut self,
        mut input: Join,
        values: &[Expr],
        calls: Vec<Expr>,
        limit: Option<Limit>,
    ) -> Lowered<(Vec<Expr>, Join)> {
        let input_key = self.graph.list_key_columns(&input.scans[0]);
        let partition = remove_duplicates(input.values.clone());
        let read_columns: Vec<_> = list_columns(values).into_iter().map(Expr::from).collect();
        let digests = read_columns.iter().zip(self.find_digests(&read_columns)?);
        let digests: Vec<_> = digests.filter_map(|(text, digest)| Some((text.clone(), digest?))).collect();
        let further_columns = digests.iter().map(|(_, digest)| digest).chain(input_key.iter().flatten());
        let mut originals = remove_duplicates(partition.iter().chain(&read_columns).chain(further_columns).cloned());
        input.values.clone_from(&originals);
        let tie_breakers = input_key.as_deref().unwrap_or_default();
        input.values.extend(calls.iter().map(|call| complete_window(call, &partition, tie_breakers)));
        originals.extend(calls);

        let find_index = |column: &Expr| originals.iter().position(|other| get_identity(other) == get_identity(column));
        let key = match limit {
            Some(Limit { count: 1, has_ties: false, .. }) => Some((0..partition.len()).collect()),
            _ => input_key.map(|key| key.iter().filter_map(find_index).collect()),
        };
        // A cast around a window would hide it from the partitioning by commit.
        let columns = self.describe_stored_values(&mut [input.clone()])?;
        let construct = if limit.is_some() { "a limit that no index serves" } else { "a window without PARTITION BY" };
        let recompute_reason = partition.is_empty().then(|| format!("{construct} depends on all rows"));
        let rank_range = limit.map(|limit| (limit.offset.saturating_add(1), limit.offset.saturating_add(limit.count)));
        let definition = Definition::Windows { input, partition_count: partition.len(), rank_range };
        let stored = self.add_node(definition, columns, key, recompute_reason)?;
        for (text_index, digest_index) in
            digests.iter().filter_map(|(text, digest)| find_index(text).zip(find_index(digest)))
        {
            self.graph.set_comparison_key(&stored.values[text_index], &stored.values[digest_index], true);
        }
        Ok((originals, stored))
    }
}

/// `call` over `partition`, with the `key` of its input to order equal rows where that matters.
fn complete_window(call: &Expr, partition: &[Expr], key: &[Expr]) -> Expr {
    let name = syntax::get_function_name(call).unwrap_or_default();
    let mut completed = call.clone();
    if let Some(window) = get_window_mut(&mut completed) {
        window.partition_by = partition.to_vec();
        let counts_rows = window.window_frame.as_ref().is_some_and(|frame| frame.units == WindowFrameUnits::Rows);
        if counts_rows || ORDER_DEPENDENT_FUNCTIONS.contains(&name.as_str()) {
            let sorted: Vec<_> = window.order_by.iter().map(|order| get_identity(&order.expr)).collect();
            window.order_by.extend(
                key.iter().filter(|column| !sorted.contains(&get_identity(column))).cloned().map(build_sort_key),
            );
        }
    }
    completed
}
