//! The intermediate form of a package's queries: stored nodes, and the joins that read them.
//!
//! Invariant: a node follows those that it reads, and its joins name only their own scans. A join that is not yet part
//! of a node may also name scans of an enclosing query, which are called foreign.

use nightload_core::model::{Column, Normalization};
use nightload_core::sql::RowRange;
use sqlparser::ast::Expr;

use super::block::NativeFragment;
use super::expr::{ColumnId, MARKER_INDEX, get_column, get_literal, list_columns};
use super::source_type::{ColumnTypes, SourceType};
use crate::plan::Input;

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The index of the node that each scan reads, by the scan's alias.
    pub scanned_nodes: Vec<usize>,
}

#[derive(Clone)]
pub struct Node {
    pub definition: Definition,
    pub columns: Vec<NodeColumn>,
    /// Indexes of the columns that identify a row; empty if there is at most one.
    pub key: Option<Vec<usize>>,
    pub recompute_reason: Option<String>,
    /// The `[[table]]` whose query created it.
    pub config_index: usize,
}

#[derive(Clone)]
pub struct NodeColumn {
    /// In the warehouse. It is nullable unless the query's keys and constants prove otherwise.
    pub column: Column,
    /// Set if the values have a type in the source that not every warehouse has.
    pub source_type: Option<SourceType>,
    /// Set for collated text whose comparison key is in the same node.
    pub comparison_key: Option<ComparisonKey>,
}

#[derive(Clone, Copy)]
pub struct ComparisonKey {
    /// Among the columns of the node.
    pub index: usize,
    /// The loader has computed it, and not SQL.
    pub is_digest: bool,
}

/// Where a column of a source table's replica comes from.
#[derive(Clone)]
pub struct ColumnOrigin {
    /// Among the columns of the source table.
    pub index: usize,
    /// Set if the loader computes the column from that one.
    pub normalization: Option<Normalization>,
}

/// All but `Source` are as in `Operation`.
#[derive(Clone)]
pub enum Definition {
    /// The replica of a source table. `origins` has an element for each column, which is `None` for a row hash.
    Source {
        input: Box<Input>,
        origins: Vec<Option<ColumnOrigin>>,
    },
    Rows(Vec<Join>),
    Totals {
        inputs: Vec<Join>,
        input_columns: Vec<Column>,
        group_count: usize,
        terms: Vec<String>,
    },
    Groups {
        input: Join,
        group_count: usize,
    },
    Windows {
        input: Join,
        partition_count: usize,
        rank_range: Option<(i64, i64)>,
    },
    /// `order` has indexes of the scanned node's columns, each with whether it is descending.
    Limit {
        input: Join,
        order: Vec<(usize, bool)>,
        range: RowRange,
        is_indexed: bool,
    },
    Mirror {
        input: MirrorInput,
        columns: Vec<String>,
        key_count: usize,
    },
    Native {
        fragments: Vec<NativeFragment<Join>>,
        columns: Vec<String>,
    },
}

#[derive(Clone, Copy)]
pub enum MirrorInput {
    /// The node of a source table without a key. Its columns are the mirror's.
    Keyless(usize),
    /// The index of a `[[table]]`.
    Target(usize),
}

#[derive(Clone, Default)]
pub struct Join {
    pub scans: Vec<Scan>,
    pub filters: Vec<Expr>,
    pub values: Vec<Expr>,
}

#[derive(Clone)]
pub struct Scan {
    pub alias: usize,
    pub node: usize,
    /// Set for the right side of a left join.
    pub on: Option<Vec<Expr>>,
}

impl From<Column> for NodeColumn {
    fn from(column: Column) -> Self {
        Self { column, source_type: None, comparison_key: None }
    }
}

impl Join {
    pub fn find_scan(&self, alias: usize) -> Option<&Scan> {
        self.scans.iter().find(|scan| scan.alias == alias)
    }

    pub fn find_position(&self, alias: usize) -> Option<usize> {
        self.scans.iter().position(|scan| scan.alias == alias)
    }

    pub fn list_conditions(&self) -> impl Iterator<Item = &Expr> {
        self.scans.iter().flat_map(|scan| scan.on.iter().flatten()).chain(&self.filters)
    }

    pub fn list_expressions(&self) -> impl Iterator<Item = &Expr> {
        self.list_conditions().chain(&self.values)
    }

    pub fn list_expressions_mut(&mut self) -> impl Iterator<Item = &mut Expr> {
        let conditions = self.scans.iter_mut().flat_map(|scan| scan.on.iter_mut().flatten());
        conditions.chain(&mut self.filters).chain(&mut self.values)
    }

    pub fn is_foreign(&self, column: ColumnId) -> bool {
        self.find_scan(column.alias).is_none()
    }

    pub fn list_foreign_columns(&self) -> Vec<ColumnId> {
        list_columns(self.list_expressions()).into_iter().filter(|column| self.is_foreign(*column)).collect()
    }

    /// Makes this the cross join with `other`.
    pub fn append(&mut self, other: Self) {
        self.scans.extend(other.scans);
        self.filters.extend(other.filters);
        self.values.extend(other.values);
    }
}

impl Definition {
    pub fn list_joins(&self) -> Vec<&Join> {
        match self {
            Self::Rows(inputs) | Self::Totals { inputs, .. } => inputs.iter().collect(),
            Self::Groups { input, .. } | Self::Windows { input, .. } | Self::Limit { input, .. } => vec![input],
            Self::Native { fragments, .. } => fragments.iter().filter_map(NativeFragment::get_input).collect(),
            Self::Source { .. } | Self::Mirror { .. } => Vec::new(),
        }
    }
}

impl ColumnTypes for Graph {
    fn find_column_type(&self, value: &Expr) -> Option<SourceType> {
        self.get_column(get_column(value)?)?.source_type.clone()
    }

    fn find_digest_column(&self, value: &Expr) -> Option<ColumnId> {
        let column = get_column(value)?;
        let key = self.get_column(column)?.comparison_key.filter(|key| key.is_digest)?;
        Some(ColumnId { index: key.index, ..column })
    }
}

impl Graph {
    /// `None` for the marker.
    pub fn get_column(&self, column: ColumnId) -> Option<&NodeColumn> {
        self.nodes[self.scanned_nodes[column.alias]].columns.get(column.index)
    }

    /// The column that has the comparison key of `column`.
    pub fn find_comparison_key(&self, column: ColumnId) -> Option<ColumnId> {
        Some(ColumnId { index: self.get_column(column)?.comparison_key?.index, ..column })
    }

    /// Records that `key` is the comparison key of `text`. Both are columns of one scan.
    pub fn set_comparison_key(&mut self, text: &Expr, key: &Expr, is_digest: bool) {
        if let Some((text, key)) = get_column(text).zip(get_column(key)) {
            let node = &mut self.nodes[self.scanned_nodes[text.alias]];
            node.columns[text.index].comparison_key = Some(ComparisonKey { index: key.index, is_digest });
        }
    }

    /// The key of the node that `scan` reads, as columns of the scan.
    pub fn list_key_columns(&self, scan: &Scan) -> Option<Vec<Expr>> {
        let key = self.nodes[scan.node].key.as_ref()?;
        Some(key.iter().map(|index| ColumnId { alias: scan.alias, index: *index }.into()).collect())
    }

    /// `None` for the marker, and for a foreign column.
    pub fn find_column(&self, join: &Join, column: ColumnId) -> Option<&NodeColumn> {
        self.get_column(column).filter(|_| !join.is_foreign(column))
    }

    pub fn is_nullable(&self, join: &Join, value: &Expr) -> bool {
        let Some(column) = get_column(value) else { return get_literal(value).is_none() };
        let is_inner = join.find_scan(column.alias).is_some_and(|scan| scan.on.is_none());
        let is_required = self.find_column(join, column).is_some_and(|found| !found.column.nullable);
        !(is_inner && (is_required || column.index == MARKER_INDEX))
    }
}
