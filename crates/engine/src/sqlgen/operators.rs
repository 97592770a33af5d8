//! The SQL of each operator of a `QueryPlan`: its rows as of a time, and the keys that a batch affects in it.
//!
//! Invariant: a user's expression is evaluated only for rows that are present in its input, since it could fail on the
//! values of a replaced, deleted or filtered row. So an operator marks absent rows with a condition, and keeps them.

use nightload_core::Result;
use nightload_core::sql::{Expr, Select, TableAlias};

use super::StatementBuilder;
use super::events::EventScope;
use super::stage::COMMIT_TIME;
use crate::plan::{ColumnReference, Expression, KeyJoin, NodeId, Operator, QueryPlan, ScanId};

pub const EVENT: TableAlias<'_> = TableAlias("nightload_event");

/// The time as of which replicas are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AsOf {
    Now,
    /// The commit of each event.
    EventCommit,
}

/// Which rows of a node to evaluate.
#[derive(Clone, Copy)]
pub enum RowScope<'a> {
    /// Every row, as it is now.
    AllRows,
    /// One row for each row of a query that has a key and a commit time. It gets the alias `EVENT`.
    Events(&'a Select, AsOf),
}

/// The rows of one node.
pub struct NodeQuery {
    /// Has no columns yet, and includes rows that are not in the node's result.
    pub rows: Select,
    /// Whether a row is in the node's result.
    pub is_present: Expr,
    /// The output of a projection. Below one, columns are read through their table aliases.
    pub values: Vec<Expr>,
}

impl RowScope<'_> {
    fn get_commit_time(self) -> Option<Expr> {
        matches!(self, Self::Events(_, AsOf::EventCommit)).then(|| EVENT.named(COMMIT_TIME))
    }
}

impl NodeQuery {
    /// The rows that are in the node's result, with no columns yet.
    pub fn into_present_rows(self) -> Select {
        self.rows.add_filter(self.is_present)
    }
}

pub fn build_user_expression(expression: &Expression) -> Expr {
    Expr::Native(expression.sql.clone())
}

pub fn read_reference(query: &QueryPlan, reference: &ColumnReference) -> Expr {
    TableAlias(&query.get_scan(reference.scan).alias).column(&reference.column)
}

fn build_filter(input: NodeQuery, predicate: &Expression) -> NodeQuery {
    let is_present = Expr::if_else(input.is_present, build_user_expression(predicate).to_bit(), 0).eq(1);
    NodeQuery { is_present, ..input }
}

fn build_projection(input: NodeQuery, expressions: &[Expression], scope: RowScope<'_>) -> NodeQuery {
    // The absent row of an event stays in the output, where it stands for a delete.
    let keeps_absent_rows = matches!(scope, RowScope::Events(..));
    let mut values = Vec::new();
    for expression in expressions {
        let value = build_user_expression(expression);
        let needs_guard = keeps_absent_rows && !expression.is_column;
        values.push(if needs_guard { Expr::when(input.is_present.clone(), value) } else { value });
    }
    NodeQuery { values, ..input }
}

impl StatementBuilder<'_> {
    /// The rows of `node` within `scope`.
    pub(super) fn build_query(&self, query: &QueryPlan, node: NodeId, scope: RowScope<'_>) -> Result<NodeQuery> {
        let build_input = |input: &NodeId| self.build_query(query, *input, scope);
        Ok(match query.get_operator(node) {
            Operator::Scan(scan) => self.build_scan(query, *scan, scope),
            Operator::Join(join) => self.build_key_join(query, build_input(&join.left)?, join, scope)?,
            Operator::Filter { input, predicate } => build_filter(build_input(input)?, predicate),
            Operator::Project { input, expressions } => build_projection(build_input(input)?, expressions, scope),
        })
    }

    /// Queries for the events of `node`: its key, and the time of a commit that may have changed that key's row.
    /// `changed` tells for each target whether the batch has added versions to it.
    pub(super) fn build_affected_keys(
        &self,
        query: &QueryPlan,
        node: NodeId,
        changed: &[bool],
        scope: EventScope,
    ) -> Result<Vec<Select>> {
        let select_events = |scan: ScanId| {
            let has_changed = changed[query.get_scan(scan).replica];
            if has_changed { self.select_events(query, scan, query.derive_key(node), scope) } else { Ok(Vec::new()) }
        };
        match query.get_operator(node) {
            Operator::Scan(scan) => select_events(*scan),
            Operator::Join(join) => {
                let mut events = self.build_affected_keys(query, join.left, changed, scope)?;
                events.extend(select_events(join.right)?);
                Ok(events)
            }
            Operator::Filter { input, .. } | Operator::Project { input, .. } => {
                self.build_affected_keys(query, *input, changed, scope)
            }
        }
    }

    fn build_scan(&self, query: &QueryPlan, scan: ScanId, scope: RowScope<'_>) -> NodeQuery {
        let replica = self.for_replica(query, scan);
        let row = TableAlias(&query.get_scan(scan).alias);
        let RowScope::Events(events, _) = scope else {
            let rows = Select::scan(replica.get_table(), row).add_filter(replica.is_open(row));
            return NodeQuery { rows, is_present: replica.is_live(row), values: Vec::new() };
        };
        let condition = replica.match_visible_version(row, self.list_key_values(EVENT), None, scope.get_commit_time());
        let rows = Select::scan(events.clone(), EVENT).add_driving_join(replica.get_table(), row, condition);
        NodeQuery { rows, is_present: !replica.is_soft_deleted(row), values: Vec::new() }
    }

    pub(super) fn build_key_join(
        &self,
        query: &QueryPlan,
        left: NodeQuery,
        join: &KeyJoin,
        scope: RowScope<'_>,
    ) -> Result<NodeQuery> {
        let replica = self.for_replica(query, join.right);
        let row = TableAlias(&query.get_scan(join.right).alias);
        let as_of = match &join.condition.as_of {
            Some(as_of) => {
                let time = self.convert_to_utc(read_reference(query, as_of), &as_of.column)?;
                Some(self.clamp_to_min_valid_from(time))
            }
            None => None,
        };
        let key = replica.list_join_key(&join.condition.on, |on| read_reference(query, on));
        let is_visible = replica.match_visible_version(row, key, as_of, scope.get_commit_time());
        let condition = is_visible.and(!replica.is_soft_deleted(row));
        Ok(NodeQuery { rows: left.rows.add_left_join(replica.get_table(), row, condition), ..left })
    }

    pub(super) fn for_replica(&self, query: &QueryPlan, scan: ScanId) -> Self {
        self.for_target(query.get_scan(scan).replica)
    }

    /// The replica's key, as another replica holds it in the columns `on`.
    pub(super) fn list_join_key(
        &self,
        on: &[ColumnReference],
        read_column: impl Fn(&ColumnReference) -> Expr,
    ) -> Vec<Expr> {
        self.collate_as_key(on.iter().map(|on| (read_column(on), self.dialect.map_column(&on.column, true))))
    }

    /// The replica's `version` has `key`, was valid at `as_of`, and had been committed by `commit_time`.
    /// Without `as_of` it was valid at `commit_time`, and without either it is open.
    pub(super) fn match_visible_version(
        &self,
        version: TableAlias<'_>,
        key: Vec<Expr>,
        as_of: Option<Expr>,
        commit_time: Option<Expr>,
    ) -> Expr {
        let was_committed = Expr::all(commit_time.iter().map(|time| self.was_committed(version, time)));
        let time = match (as_of, commit_time) {
            (None, None) => return self.has_key(version, key).and(self.is_open(version)),
            (Some(time), None) | (None, Some(time)) => time,
            (Some(as_of), Some(commit_time)) => {
                Expr::if_else(as_of.clone().lt(commit_time.clone()), as_of, commit_time)
            }
        };
        self.match_version(version, key, &time).and(was_committed)
    }

    /// The replica's `version` had been committed by `commit_time`.
    pub(super) fn was_committed(&self, version: TableAlias<'_>, commit_time: &Expr) -> Expr {
        let changed_at = self.target.metadata_columns.changed_at.iter();
        Expr::all(changed_at.map(|column| version.column(column).le(commit_time.clone())))
    }
}
