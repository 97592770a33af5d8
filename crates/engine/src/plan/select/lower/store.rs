//! Adds nodes to the graph, and prepares their joins for incremental maintenance.
//!
//! Invariant: in a prepared join, equalities between plain columns connect all scans, or else it has a reason to be
//! recomputed. Its filters have no strict equality on the right side of a left join.

use sqlparser::ast::{BinaryOperator, Expr};

use super::{Lowered, Lowerer, MAX_BLOCKS_PER_QUERY, unsupported};
use crate::plan::select::enums::require_rankable_operands;
use crate::plan::select::expr::{
    ColumnId, add_implied_equalities, build_column, build_equality, build_substitutions, find_nodes, get_column,
    get_equality, list_columns, remove_duplicates, strip_parentheses, substitute,
};
use crate::plan::select::graph::{Definition, Join, Node, NodeColumn, Scan};
use crate::plan::select::source_type::SourceType;

/// One side of an equality that is to become a stored column, so that it can have an index.
struct JoinOperand {
    condition: Expr,
    side: usize,
    /// The scans to store with it.
    positions: std::ops::Range<usize>,
}

impl Lowerer<'_> {
    /// Returns a scan of the new node, with all its columns as values.
    pub(super) fn add_node(
        &mut self,
        definition: Definition,
        columns: Vec<NodeColumn>,
        key: Option<Vec<usize>>,
        recompute_reason: Option<String>,
    ) -> Lowered<Join> {
        let config_index = self.get_config_index();
        if self.graph.nodes.iter().filter(|node| node.config_index == config_index).count() >= MAX_BLOCKS_PER_QUERY {
            let cause = format!("the query needs more than {MAX_BLOCKS_PER_QUERY} intermediate tables");
            return self.reject(0, cause, "split it into several tables, joined by `ref`");
        }
        definition.list_joins().into_iter().try_for_each(|join| self.require_rankable_enums(join))?;
        self.graph.nodes.push(Node { definition, columns, key, recompute_reason, config_index });
        Ok(self.scan_node(self.graph.nodes.len() - 1))
    }

    fn require_rankable_enums(&self, join: &Join) -> Lowered<()> {
        let mut columns = join.scans.iter().flat_map(|scan| &self.graph.nodes[scan.node].columns);
        if !columns.any(|typed| matches!(typed.source_type, Some(SourceType::Enum(_)))) {
            return Ok(());
        }
        let nodes = find_nodes(join.list_expressions(), |_| true);
        self.locate_failure(nodes.iter().try_for_each(|node| require_rankable_operands(&self.graph, node)))
    }

    pub(super) fn scan_node(&mut self, node: usize) -> Join {
        let scan = self.create_scan(node);
        let values = (0..self.graph.nodes[node].columns.len()).map(|index| build_column(scan.alias, index)).collect();
        Join { scans: vec![scan], filters: Vec::new(), values }
    }

    /// A scan of one row that has only the marker.
    pub(super) fn scan_unit(&mut self) -> Lowered<Scan> {
        if let Some(node) = self.unit_node {
            return Ok(self.create_scan(node));
        }
        let mut unit = self.add_node(Definition::Rows(vec![Join::default()]), Vec::new(), Some(Vec::new()), None)?;
        self.unit_node = Some(unit.scans[0].node);
        Ok(unit.scans.remove(0))
    }

    pub(super) fn is_unit(&self, scan: &Scan) -> bool {
        self.unit_node == Some(scan.node)
    }

    /// Stores the rows of `branches`, and returns a scan that has their values.
    pub(super) fn store_rows(&mut self, mut branches: Vec<Join>) -> Lowered<Join> {
        let value_count = branches.first().map_or(0, |join| join.values.len());
        let digest_indexes = self.append_digests(&mut branches)?;
        if let [join] = branches.as_mut_slice() {
            join.values.extend(join.scans.iter().filter_map(|scan| self.graph.list_key_columns(scan)).flatten());
        }
        let recompute_reason = self.prepare_joins(&mut branches)?;
        let key = self.graph.derive_key(&branches);
        let columns = self.describe_stored_values(&mut branches)?;
        let mut stored = self.add_node(Definition::Rows(branches), columns, key, recompute_reason)?;
        for (text_index, digest_index) in digest_indexes {
            self.graph.set_comparison_key(&stored.values[text_index], &stored.values[digest_index], true);
        }
        stored.values.truncate(value_count);
        Ok(stored)
    }

    /// The same rows and values over one inner scan, of which the first `plain_count` values are plain columns.
    pub(super) fn reduce_to_scan(&mut self, join: Join, plain_count: usize) -> Lowered<Join> {
        let (plain_values, other_values) = join.values.split_at(plain_count);
        if join.scans.len() == 1 && plain_values.iter().all(|value| get_column(value).is_some()) {
            return if join.list_foreign_columns().is_empty() { Ok(join) } else { unsupported("this correlation") };
        }
        let mut other_values = other_values.to_vec();
        let mut stored_values = plain_values.to_vec();
        stored_values.extend(list_columns(&other_values).into_iter().map(Expr::from));
        let mut stored = self.store_rows(vec![Join { values: stored_values.clone(), ..join }])?;
        substitute(&mut other_values, &build_substitutions(&stored_values, stored.values.clone()));
        stored.values.splice(plain_count.., other_values);
        Ok(stored)
    }

    /// Returns why the joins must be recomputed, if they must.
    pub(super) fn prepare_joins(&mut self, joins: &mut [Join]) -> Lowered<Option<String>> {
        let mut recompute_reason = None;
        for join in joins {
            if !join.list_foreign_columns().is_empty() {
                return unsupported("this correlation");
            }
            if !self.connect_scans(join)? {
                recompute_reason = Some("a join has no equality between its two sides".to_owned());
            }
        }
        Ok(recompute_reason)
    }

    fn connect_scans(&mut self, join: &mut Join) -> Lowered<bool> {
        loop {
            self.simplify_join(join)?;
            let disconnected = self.get_renderer(join).render_plan().list_disconnected_scans();
            if disconnected.is_empty() {
                return Ok(true);
            }
            let Some(operand) = find_join_operand(join, &disconnected) else { return Ok(false) };
            self.store_operand(join, operand)?;
        }
    }

    fn simplify_join(&mut self, join: &mut Join) -> Lowered<()> {
        for position in (0..join.scans.len()).rev() {
            add_implied_equalities(&mut join.filters);
            let scan = &mut join.scans[position];
            if join.filters.iter().any(|filter| rejects_null(filter, scan.alias)) {
                join.filters.extend(scan.on.take().unwrap_or_default());
            }
            scan.on.iter_mut().for_each(add_implied_equalities);
        }
        let read_aliases: Vec<_> = list_columns(join.list_expressions()).iter().map(|column| column.alias).collect();
        join.scans.retain(|scan| !self.is_unit(scan) || read_aliases.contains(&scan.alias));
        if join.scans.iter().all(|scan| scan.on.is_some()) {
            join.scans.insert(0, self.scan_unit()?);
        }
        Ok(())
    }

    fn store_operand(&mut self, join: &mut Join, operand: JoinOperand) -> Lowered<()> {
        let Some((sides, is_null_safe)) = get_equality(&operand.condition) else { return Ok(()) };
        let start = operand.positions.start;
        let mut part = Join { scans: join.scans.drain(operand.positions).collect(), ..Join::default() };
        let mut on = if let [scan] = part.scans.as_mut_slice() { scan.on.take() } else { None };
        let conditions = on.as_mut().unwrap_or(&mut join.filters);
        let is_local =
            |condition: &mut Expr| list_columns([&*condition]).into_iter().all(|column| !part.is_foreign(column));
        let local_conditions = conditions.extract_if(.., is_local).collect();
        part.filters = local_conditions;

        let read_columns = list_columns(join.list_expressions().chain(on.iter().flatten()));
        let columns: Vec<_> =
            read_columns.into_iter().filter(|column| !part.is_foreign(*column)).map(Expr::from).collect();
        part.values = columns.iter().chain([sides[operand.side]]).cloned().collect();
        let mut stored = self.store_rows(vec![part])?;
        let mut new_sides = sides.map(Expr::clone);
        new_sides[operand.side] = stored.values[columns.len()].clone();
        join.scans.insert(start, Scan { on, ..stored.scans.remove(0) });

        // Elsewhere the expression may read a row that a left join has padded, and so differ from the stored column.
        let owners = join.scans.iter_mut().filter_map(|scan| scan.on.as_mut()).chain([&mut join.filters]);
        if let Some(condition) = owners.flatten().find(|condition| **condition == operand.condition) {
            let [left, right] = new_sides;
            *condition = build_equality(left, right, is_null_safe);
        }
        substitute(join.list_expressions_mut(), &build_substitutions(&columns, stored.values));
        Ok(())
    }
}

/// Whether `condition` is never true for a row that a left join has padded in place of the scan `alias`.
fn rejects_null(condition: &Expr, alias: usize) -> bool {
    use BinaryOperator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let is_own = |operand: &Expr| get_column(operand).is_some_and(|column| column.alias == alias);
    match strip_parentheses(condition) {
        Expr::BinaryOp { left, op: Eq | NotEq | Lt | LtEq | Gt | GtEq, right } => is_own(left) || is_own(right),
        Expr::IsNotNull(operand) => is_own(operand),
        _ => false,
    }
}

/// An operand of an equality that, as a stored column, helps to connect one of the `disconnected` scans.
fn find_join_operand(join: &Join, disconnected: &[usize]) -> Option<JoinOperand> {
    let on_conditions = join
        .scans
        .iter()
        .enumerate()
        .flat_map(|(owner, scan)| scan.on.iter().flatten().map(move |item| (item, Some(owner))));
    let locate = |column: ColumnId| join.find_position(column.alias);
    for (condition, owner) in on_conditions.chain(join.filters.iter().map(|filter| (filter, None))) {
        let Some((sides, is_null_safe)) = get_equality(condition) else { continue };
        let positions = sides.map(|side| list_columns([side]).into_iter().filter_map(locate).collect::<Vec<_>>());
        let is_disconnected =
            positions.each_ref().map(|side| side.iter().any(|position| disconnected.contains(position)));
        let is_useful = match owner {
            Some(owner) => {
                disconnected.contains(&owner) && positions.iter().any(|side| side.iter().all(|scan| *scan == owner))
            }
            None => is_disconnected[0] != is_disconnected[1],
        };
        if !is_useful
            || positions.iter().any(Vec::is_empty)
            || positions[0].iter().any(|scan| positions[1].contains(scan))
        {
            continue;
        }
        for side in 0..2 {
            let (first, last) = (*positions[side].iter().min()?, *positions[side].iter().max()?);
            let is_unpadded = first == last && (join.scans[first].on.is_none() || owner == Some(first));
            if get_column(sides[side]).is_some() && (is_unpadded || !is_null_safe) {
                continue;
            }
            if is_unpadded || positions[1 - side].iter().all(|other| *other > last) {
                let start = if is_unpadded { first } else { 0 };
                return Some(JoinOperand { condition: condition.clone(), side, positions: start..last + 1 });
            }
        }
    }
    None
}

/// `keys` without constants and duplicates.
pub fn list_distinct_keys(keys: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
    remove_duplicates(keys.into_iter().filter(|key| !list_columns([key]).is_empty()))
}
