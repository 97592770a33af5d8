//! Lowers LIMIT, TOP and FETCH.
//!
//! The input is stored with an index on the ordering, so a batch reads its changes and the rows up to the limit.
//!
//! Invariant: the input's key, or else the hash of its row, orders ties. So the result depends only on the data.

use nightload_core::model::{Column, Type};
use nightload_core::sql::RowRange;
use sqlparser::ast::{Expr, LimitClause, OrderByExpr, OrderBySort, Query, Top, TopQuantity};

use super::{Lowered, Lowerer, unsupported};
use crate::plan::select::enums::convert_sort_key;
use crate::plan::select::expr::{
    build_column, build_equality, build_if_else, build_integer, build_is_null, build_template, find_nodes,
    get_identity, get_integer, is_constant,
};
use crate::plan::select::graph::{Definition, Join};

/// The count of an OFFSET that has no limit.
const UNLIMITED: i64 = i64::MAX;
const MAX_BYTES_PER_CHARACTER: u32 = 4;

#[derive(Clone, Copy)]
pub struct Limit {
    pub offset: i64,
    pub count: i64,
    pub has_ties: bool,
}

/// A value to sort by, with whether the order is descending.
type SortValue = (Expr, bool);

impl Lowerer<'_> {
    /// Keeps the rows within `limit`. The last values of `join` are one for each of `order_by`, which the result lacks.
    pub(super) fn lower_limit(
        &mut self,
        join: Join,
        order_by: &[OrderByExpr],
        limit: Limit,
        outer: Option<&Join>,
    ) -> Lowered<Join> {
        let is_range = !limit.has_ties && (1..UNLIMITED).contains(&limit.count) && limit.offset >= 0;
        // A correlated limit is evaluated for each partition.
        let is_indexable = is_range && self.catalog.dialect.has_indexes() && join.list_foreign_columns().is_empty();
        let range = RowRange { offset: limit.offset, count: limit.count };
        if is_indexable && let Some(limited) = self.limit_by_index(join.clone(), order_by, range)? {
            return Ok(limited);
        }
        self.keep_ranks(join, 0, order_by, limit, outer)
    }

    /// `None` if no index can have the ordering.
    fn limit_by_index(&mut self, mut join: Join, order_by: &[OrderByExpr], range: RowRange) -> Lowered<Option<Join>> {
        let value_count = join.values.len() - order_by.len();
        let keys = join.values.split_off(value_count);
        let Some(mut order) = self.list_sort_values(&join, order_by, keys) else { return Ok(None) };
        let requested_count = order.len();
        order.extend(self.list_tie_breakers(&join, &order));
        if order.is_empty() {
            // An index and an ORDER BY need a part.
            order.push((build_integer(0), false));
        }
        let (sort_values, directions): (Vec<_>, Vec<_>) = order.into_iter().unzip();
        let described = self.describe_stored_values(&mut [Join { values: sort_values.clone(), ..join.clone() }])?;
        let columns: Vec<_> = described.into_iter().map(|typed| typed.column).collect();
        if !columns[..requested_count].iter().all(is_indexable) {
            return Ok(None);
        }

        join.values.extend(sort_values.iter().cloned());
        let number_keys = |first_index: usize| Vec::from_iter((first_index..).zip(directions.iter().copied()));
        let mut limited = match self.build_length_guard(&sort_values, &columns) {
            None => {
                let stored = self.store_rows(vec![join])?;
                self.add_limit(stored, number_keys(value_count), range, true)?
            }
            Some(guard_values) => {
                let flag_index = join.values.len();
                join.values.extend(guard_values);
                let stored = self.store_rows(vec![join])?;
                let candidates = self.list_candidates(stored, flag_index, number_keys(flag_index + 1), range)?;
                self.add_limit(candidates, number_keys(value_count), range, false)?
            }
        };
        limited.values.truncate(value_count);
        Ok(Some(limited))
    }

    /// Values whose plain order, as stored columns, is that of `keys`. `None` if a key names its own comparison.
    fn list_sort_values(&self, join: &Join, order_by: &[OrderByExpr], keys: Vec<Expr>) -> Option<Vec<SortValue>> {
        let mut order = Vec::new();
        for (OrderByExpr { options, .. }, key) in order_by.iter().zip(keys).filter(|(_, key)| !is_constant(key)) {
            let has_collation = !find_nodes([&key], |node| matches!(node, Expr::Collate { .. })).is_empty();
            if has_collation || matches!(options.sort, Some(OrderBySort::Using(_))) {
                return None;
            }
            // Not every warehouse can say in an index where NULL goes.
            if let Some(nulls_first) = options.nulls_first.filter(|_| self.graph.is_nullable(join, &key)) {
                order.push((build_if_else(build_is_null(&key), build_integer(1), build_integer(0)), nulls_first));
            }
            let value = self.get_collator().convert_decimal_to_sort_key(convert_sort_key(&self.graph, key));
            order.push((value, options.sort == Some(OrderBySort::Desc)));
        }
        Some(order)
    }

    /// The columns that identify a row of `join` and are not in `order`; none if it has no key.
    fn list_tie_breakers(&self, join: &Join, order: &[SortValue]) -> Vec<SortValue> {
        let values = join.scans.iter().filter_map(|scan| self.graph.list_key_columns(scan)).flatten().collect();
        let keyed = [Join { values, ..join.clone() }];
        let key = self.graph.derive_key(&keyed).unwrap_or_default();
        let is_new = |column: &&Expr| order.iter().all(|(value, _)| get_identity(value) != get_identity(column));
        key.iter().map(|index| &keyed[0].values[*index]).filter(is_new).map(|column| (column.clone(), false)).collect()
    }

    /// `None` if `sort_values` always fit into an index entry. Otherwise a flag that is 1 in the rows where they do not,
    /// and then the values again, with each text NULL in those rows.
    fn build_length_guard(&self, sort_values: &[Expr], columns: &[Column]) -> Option<Vec<Expr>> {
        let dialect = self.catalog.dialect;
        let max_bytes = dialect.get_max_index_text_bytes()?;
        let mut lengths = Vec::new();
        let mut max_characters = 0_u32;
        for (index, column) in columns.iter().enumerate() {
            if let Type::Text(length) = column.ty {
                lengths.push(format!("COALESCE({}, 0)", dialect.render_byte_length(&format!("{{{index}}}"))));
                max_characters = max_characters.saturating_add(length.unwrap_or(u32::MAX));
            }
        }
        if max_characters <= max_bytes / MAX_BYTES_PER_CHARACTER {
            return None;
        }
        let fits = format!("{} <= {max_bytes}", lengths.join(" + "));
        let build_case =
            |result: String| build_template(&format!("CASE WHEN {fits} THEN {result} END"), sort_values.to_vec());
        let guard_value = |(index, column): (usize, &Column)| match column.ty {
            Type::Text(_) => build_case(format!("{{{index}}}")),
            _ => sort_values[index].clone(),
        };
        Some(
            [build_case("0 ELSE 1".to_owned())]
                .into_iter()
                .chain(columns.iter().enumerate().map(guard_value))
                .collect(),
        )
    }

    /// The rows of `stored` that can be within `range`: the first of those that its index orders by `guarded_order`,
    /// and all that the flag at `flag_index` marks as too long for that.
    fn list_candidates(
        &mut self,
        stored: Join,
        flag_index: usize,
        mut guarded_order: Vec<(usize, bool)>,
        range: RowRange,
    ) -> Lowered<Join> {
        let node = stored.scans[0].node;
        let [short_rows, long_rows] = [0, 1].map(|flag| {
            let mut rows = self.scan_node(node);
            rows.filters.push(build_equality(rows.values[flag_index].clone(), build_integer(flag), false));
            rows
        });
        guarded_order.insert(0, (flag_index, false));
        let leading_range = RowRange { offset: 0, count: range.offset.saturating_add(range.count) };
        let leading_rows = self.add_limit(short_rows, guarded_order, leading_range, true)?;
        let (columns, key) = (self.graph.nodes[node].columns.clone(), self.graph.nodes[node].key.clone());
        self.add_node(Definition::Rows(vec![leading_rows, long_rows]), columns, key, None)
    }

    /// Returns a scan of `range` of the one scan in `input`, with all the columns of that scan's node.
    fn add_limit(
        &mut self,
        mut input: Join,
        order: Vec<(usize, bool)>,
        range: RowRange,
        is_indexed: bool,
    ) -> Lowered<Join> {
        let scan = &input.scans[0];
        let node = &self.graph.nodes[scan.node];
        input.values = (0..node.columns.len()).map(|index| build_column(scan.alias, index)).collect();
        let key = if range.count == 1 { Some(Vec::new()) } else { node.key.clone() };
        self.add_node(Definition::Limit { input, order, range, is_indexed }, node.columns.clone(), key, None)
    }
}

/// Whether the warehouse can order `column` in an index, given a guard for long texts.
fn is_indexable(column: &Column) -> bool {
    column.is_dynamically_typed || !matches!(column.ty, Type::Bytes(_) | Type::Other)
}

fn read_count(expr: &Expr) -> Lowered<i64> {
    get_integer(expr).map_or_else(|| unsupported(format!("the limit `{expr}`")), Ok)
}

pub(super) fn read_top(top: &Top) -> Lowered<Limit> {
    let count = match &top.quantity {
        Some(TopQuantity::Expr(count)) if !top.percent => read_count(count)?,
        Some(TopQuantity::Constant(count)) if !top.percent => i64::try_from(*count).unwrap_or(UNLIMITED),
        _ => return unsupported("TOP PERCENT"),
    };
    Ok(Limit { offset: 0, count, has_ties: top.with_ties })
}

pub(super) fn read_limit(query: &Query, top: Option<&Top>) -> Lowered<Option<Limit>> {
    let (mut count, offset) = match &query.limit_clause {
        None if query.fetch.is_none() => return top.map(read_top).transpose(),
        None => (None, None),
        Some(LimitClause::LimitOffset { limit, offset, limit_by }) if limit_by.is_empty() => {
            (limit.clone(), offset.as_ref().map(|offset| &offset.value))
        }
        Some(LimitClause::OffsetCommaLimit { offset, limit }) => (Some(limit.clone()), Some(offset)),
        Some(_) => return unsupported("LIMIT BY"),
    };
    let mut has_ties = false;
    if let Some(fetch) = &query.fetch {
        if fetch.percent || fetch.with_ties && offset.is_some() {
            return unsupported("this FETCH");
        }
        has_ties = fetch.with_ties;
        count = Some(fetch.quantity.clone().unwrap_or_else(|| build_integer(1)));
    }
    let count = count.as_ref().map_or(Ok(UNLIMITED), read_count)?;
    Ok(Some(Limit { offset: offset.map_or(Ok(0), read_count)?, count, has_ties }))
}
