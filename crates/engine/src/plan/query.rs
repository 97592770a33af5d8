//! The operator plan of a derived table: what `join`, `where` and `select` are lowered to.
//!
//! Invariant: a node's inputs precede it, and the last node is the projection that yields one value for each field of
//! the target. `sqlgen::operators` builds each operator's SQL, so the pipeline does not depend on the set of operators.

use std::fmt;

use nightload_core::model::Column;

use super::expression::Expression;

/// Identifies a node within its `QueryPlan`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NodeId(usize);

/// Identifies a table alias within its `QueryPlan`. The number is part of stored fingerprints and column names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ScanId(pub(super) usize);

impl ScanId {
    /// The table that `source` names, whose alias is `t`.
    pub const BASE: Self = Self(0);
}

impl fmt::Display for ScanId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A source column, read through a table alias.
#[derive(Debug, Clone, PartialEq)]
pub struct ColumnReference {
    pub scan: ScanId,
    pub column: Column,
}

/// A source table, read from its replica.
#[derive(Debug, Clone)]
pub struct Scan {
    pub alias: String,
    /// An index in `Model::targets`.
    pub replica: usize,
}

/// A left join to the whole key of a table, so that each left row matches at most one row.
#[derive(Debug, Clone)]
pub struct KeyJoin {
    pub left: NodeId,
    pub right: ScanId,
    pub condition: JoinCondition,
}

#[derive(Debug, Clone)]
pub struct JoinCondition {
    /// Columns of one table on the left side that hold the right side's key.
    pub on: Vec<ColumnReference>,
    /// The time at which the right side is read; by default, the time at which the query is evaluated.
    pub as_of: Option<ColumnReference>,
}

#[derive(Debug, Clone)]
pub enum Operator {
    Scan(ScanId),
    Join(Box<KeyJoin>),
    Filter { input: NodeId, predicate: Expression },
    Project { input: NodeId, expressions: Vec<Expression> },
}

/// The setting in which the package file has an expression.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clause {
    /// The value of the field with this index.
    Select(usize),
    Where,
}

#[derive(Debug, Clone)]
pub struct QueryPlan {
    scans: Vec<Scan>,
    nodes: Vec<Operator>,
}

impl QueryPlan {
    /// Builds `Project(Filter(Join(.. Join(Scan(base), ..))))`. The joins get the scan ids from 1, in their order.
    pub fn lower(
        base: Scan,
        joins: Vec<(Scan, JoinCondition)>,
        predicate: Option<Expression>,
        expressions: Vec<Expression>,
    ) -> Self {
        let mut plan = Self { scans: vec![base], nodes: vec![Operator::Scan(ScanId::BASE)] };
        for (scan, condition) in joins {
            let right = ScanId(plan.scans.len());
            plan.scans.push(scan);
            plan.nodes.push(Operator::Join(Box::new(KeyJoin { left: plan.get_root(), right, condition })));
        }
        if let Some(predicate) = predicate {
            plan.nodes.push(Operator::Filter { input: plan.get_root(), predicate });
        }
        plan.nodes.push(Operator::Project { input: plan.get_root(), expressions });
        plan
    }

    pub fn get_root(&self) -> NodeId {
        NodeId(self.nodes.len() - 1)
    }

    pub fn get_operator(&self, node: NodeId) -> &Operator {
        &self.nodes[node.0]
    }

    /// The scan whose table's key identifies the rows of `node`.
    pub fn derive_key(&self, node: NodeId) -> ScanId {
        match self.get_operator(node) {
            Operator::Scan(scan) => *scan,
            Operator::Join(join) => self.derive_key(join.left),
            Operator::Filter { input, .. } | Operator::Project { input, .. } => self.derive_key(*input),
        }
    }

    /// The replica whose key is the key of the result.
    pub fn get_key_replica(&self) -> usize {
        self.get_scan(self.derive_key(self.get_root())).replica
    }

    /// The topmost node that evaluates no expression of the user's, and so cannot fail on a row's values.
    pub fn find_expression_input(&self) -> NodeId {
        let mut node = self.get_root();
        while let Operator::Filter { input, .. } | Operator::Project { input, .. } = self.get_operator(node) {
            node = *input;
        }
        node
    }

    pub fn get_scan(&self, scan: ScanId) -> &Scan {
        &self.scans[scan.0]
    }

    /// The replica that holds the column of `reference`.
    pub fn get_replica(&self, reference: &ColumnReference) -> usize {
        self.get_scan(reference.scan).replica
    }

    pub fn list_scans(&self) -> impl Iterator<Item = (ScanId, &Scan)> {
        self.scans.iter().enumerate().map(|(index, scan)| (ScanId(index), scan))
    }

    /// Follows a reordering of `Model::targets`. `new_indexes` has the new index of each target.
    pub fn renumber_replicas(&mut self, new_indexes: &[usize]) {
        for scan in &mut self.scans {
            scan.replica = new_indexes[scan.replica];
        }
    }

    pub fn list_joins(&self) -> impl Iterator<Item = &KeyJoin> {
        self.nodes.iter().filter_map(|node| if let Operator::Join(join) = node { Some(join.as_ref()) } else { None })
    }

    pub fn list_joins_mut(&mut self) -> impl Iterator<Item = &mut KeyJoin> {
        self.nodes
            .iter_mut()
            .filter_map(|node| if let Operator::Join(join) = node { Some(join.as_mut()) } else { None })
    }

    /// The joins that read their right side as of a time.
    pub fn list_dated_joins(&self) -> impl Iterator<Item = &KeyJoin> {
        self.list_joins().filter(|join| join.condition.as_of.is_some())
    }

    /// The join whose right side is `scan`.
    pub fn find_join(&self, scan: ScanId) -> Option<&KeyJoin> {
        self.list_joins().find(|join| join.right == scan)
    }

    /// The columns that join conditions read.
    pub fn list_join_columns(&self) -> impl Iterator<Item = &ColumnReference> {
        self.list_joins().flat_map(|join| join.condition.list_columns())
    }

    /// One expression for each field of the target.
    pub fn get_values(&self) -> &[Expression] {
        match self.nodes.last() {
            Some(Operator::Project { expressions, .. }) => expressions,
            _ => unreachable!("the last node is a projection"),
        }
    }

    pub fn get_values_mut(&mut self) -> &mut Vec<Expression> {
        match self.nodes.last_mut() {
            Some(Operator::Project { expressions, .. }) => expressions,
            _ => unreachable!("the last node is a projection"),
        }
    }

    pub fn list_predicates(&self) -> impl Iterator<Item = &Expression> {
        self.nodes.iter().filter_map(|node| match node {
            Operator::Filter { predicate, .. } => Some(predicate),
            _ => None,
        })
    }

    /// The values, and then the predicates.
    pub fn list_expressions(&self) -> impl Iterator<Item = (Clause, &Expression)> {
        let values = self.get_values().iter().enumerate().map(|(index, value)| (Clause::Select(index), value));
        values.chain(self.list_predicates().map(|predicate| (Clause::Where, predicate)))
    }

    /// In the order of `list_expressions`.
    pub fn list_expressions_mut(&mut self) -> Vec<(Clause, &mut Expression)> {
        let mut values = Vec::new();
        let mut predicates = Vec::new();
        for node in &mut self.nodes {
            match node {
                Operator::Project { expressions, .. } => values = (0..).map(Clause::Select).zip(expressions).collect(),
                Operator::Filter { predicate, .. } => predicates.push((Clause::Where, predicate)),
                Operator::Scan(_) | Operator::Join(_) => {}
            }
        }
        values.extend(predicates);
        values
    }

    /// Each column that a value or a predicate reads, once.
    pub fn list_inputs(&self) -> Vec<&ColumnReference> {
        let mut inputs = Vec::new();
        for reference in self.list_expressions().flat_map(|(_, expression)| &expression.reads) {
            if !inputs.contains(&reference) {
                inputs.push(reference);
            }
        }
        inputs
    }
}

impl JoinCondition {
    /// The table that holds the columns `on`.
    pub fn get_referencing_scan(&self) -> ScanId {
        self.on.first().map_or(ScanId::BASE, |reference| reference.scan)
    }

    pub fn list_columns(&self) -> impl Iterator<Item = &ColumnReference> {
        self.on.iter().chain(&self.as_of)
    }
}
