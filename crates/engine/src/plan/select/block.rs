//! The plan of one table that a query is lowered to.
//!
//! Invariant: an operation yields one value for each of the first `Block::value_count` fields of its target. Inputs are
//! indexes in `Model::targets`. All but a mirror's are replicas, which keep their versions during a batch, or shared
//! copies: plain copies in the package, which keep none.

use std::collections::BTreeSet;

use nightload_core::Error;
use nightload_core::model::{Column, TableName, Type};
use nightload_core::sql::{RowRange, join_list};

#[derive(Debug, Clone)]
pub struct Block {
    pub operation: Operation,
    pub value_count: usize,
    /// Set if every change of an input has the whole block evaluated again.
    pub recompute_reason: Option<String>,
    /// Each commit of a batch is evaluated, and not only the batch's net change.
    pub is_per_commit: bool,
    /// A table that is computed from it needs each commit and cannot be evaluated per commit, so each commit that
    /// changes that table's inputs ends a batch.
    pub ends_batch_at_commit: bool,
    /// The index through which a limit reads this block; empty if none does.
    pub sort_index: Vec<SortKey>,
    /// Its rows have no key of their own, and are identified by a hash and a copy number.
    pub is_multiset: bool,
    /// The key is unique whatever the data are.
    pub has_derived_key: bool,
    /// Has `{n}` for the number of keys.
    pub duplicate_key_error: Error,
    /// Changes with the operation and with that of any input.
    pub fingerprint: String,
    /// Empty for a hidden block.
    pub named_inputs: NamedInputs,
}

/// The tables that the text of a query names. A `ref` is among them even if its target's inputs are read instead.
#[derive(Debug, Clone, Default)]
pub struct NamedInputs {
    pub sources: BTreeSet<TableName>,
    /// Indexes of `[[table]]` entries.
    pub references: BTreeSet<usize>,
}

#[derive(Debug, Clone)]
pub enum Operation {
    /// The rows of all these joins.
    Rows(Vec<JoinPlan>),
    /// The first `group_count` values of `inputs`, and the sum of each term. The first term counts rows.
    Totals { inputs: Vec<JoinPlan>, input_columns: Vec<Column>, group_count: usize, terms: Vec<String> },
    /// Aggregates of one scan. The first values are the `partition` columns, by which it is grouped.
    Groups { input: JoinPlan, partition: Vec<PartitionColumn> },
    /// Window functions of one scan. The first values are the `partition` columns.
    Windows {
        input: JoinPlan,
        partition: Vec<PartitionColumn>,
        /// The values, with each window also partitioned by the commit that is evaluated.
        scoped_values: Vec<String>,
        /// The bounds of the last value in the rows that are kept.
        rank_range: Option<(i64, i64)>,
    },
    /// A range of the rows of one scan, in an order that has no ties. It is evaluated whole, through an index.
    Limit { input: JoinPlan, order: Vec<SortKey>, range: RowRange },
    /// Columns of the live rows of a table that keeps no versions for its readers. Its key columns come first.
    Mirror { input: usize, columns: Vec<String> },
    /// Columns of a query as the user wrote it.
    Native { fragments: Vec<NativeFragment<JoinPlan>>, columns: Vec<String> },
}

#[derive(Debug, Clone)]
pub struct SortKey {
    /// Of a column in the limit's input.
    pub name: String,
    pub is_descending: bool,
}

#[derive(Debug, Clone)]
pub struct PartitionColumn {
    /// In the input.
    pub name: String,
    pub is_nullable: bool,
}

#[derive(Debug, Clone)]
pub enum NativeFragment<J> {
    Text(String),
    /// A table of the query, with the name of each value.
    Input(J, Vec<String>),
}

/// Inner and left joins, a filter and a projection. SQL names each scan by `get_scan_alias`.
#[derive(Debug, Clone)]
pub struct JoinPlan {
    pub scans: Vec<ScanPlan>,
    pub filters: Vec<Condition>,
    pub values: Vec<String>,
    /// For each of `values`, the column that it is, if no condition or computed value reads that column.
    pub bare_columns: Vec<Option<ScanColumn>>,
}

#[derive(Debug, Clone)]
pub struct ScanPlan {
    pub input: usize,
    /// The columns that identify a row; empty if there is at most one.
    pub key: Option<Vec<String>>,
    /// The columns that the join reads.
    pub columns: Vec<String>,
    /// Set for the right side of a left join.
    pub on: Option<Vec<Condition>>,
}

#[derive(Debug, Clone)]
pub enum Condition {
    Equal(Equality),
    Other(String),
}

/// Between columns of two scans.
#[derive(Debug, Clone)]
pub struct Equality {
    pub sides: [ScanColumn; 2],
    /// NULL equals NULL.
    pub is_null_safe: bool,
    pub form: KeyForm,
}

#[derive(Debug, Clone)]
pub struct ScanColumn {
    /// An index in `JoinPlan::scans`.
    pub scan: usize,
    pub name: String,
}

pub fn get_scan_alias(scan: usize) -> String {
    format!("r{scan}")
}

/// What a value needs before it is compared null-safely.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KeyForm {
    #[default]
    Plain,
    /// A few such values may not fit into one index entry.
    LongText,
    /// PostgreSQL's null-safe comparison would take NULL for the empty array.
    Array,
}

impl KeyForm {
    pub fn classify(column: &Column) -> Self {
        const MAX_SHORT_LENGTH: u32 = 100;
        match column.ty {
            Type::Text(length)
                if length.is_none_or(|length| length > MAX_SHORT_LENGTH) && column.text_comparison.is_exact() =>
            {
                Self::LongText
            }
            Type::Other if column.native.ends_with("[]") => Self::Array,
            _ => Self::Plain,
        }
    }
}

pub(super) fn encode_order(order: &[SortKey]) -> String {
    join_list(order, |key| format!("{} {}", key.name, key.is_descending))
}

impl Block {
    /// Whether a change of an input has all its rows computed and compared with the stored ones.
    pub fn is_evaluated_whole(&self) -> bool {
        let has_delta_rule = !matches!(self.operation, Operation::Limit { .. } | Operation::Native { .. });
        self.recompute_reason.is_some() || !has_delta_rule && !self.operation.list_inputs().is_empty()
    }

    /// Whether it is evaluated as of each commit, in either way.
    pub fn needs_each_commit(&self) -> bool {
        self.is_per_commit || self.ends_batch_at_commit
    }
}

impl Operation {
    /// The columns of the input that decide which rows are evaluated together.
    pub fn list_partition(&self) -> &[PartitionColumn] {
        match self {
            Self::Groups { partition, .. } | Self::Windows { partition, .. } => partition,
            _ => &[],
        }
    }

    /// Like `JoinPlan::list_seeks`, and with the seek for a partition.
    pub fn list_seeks(&self) -> Vec<(usize, Vec<(&str, bool)>)> {
        let mut seeks: Vec<_> = self.list_joins().into_iter().flat_map(JoinPlan::list_seeks).collect();
        let partition: Vec<_> =
            self.list_partition().iter().map(|part| (part.name.as_str(), part.is_nullable)).collect();
        if !partition.is_empty() {
            seeks.extend(self.list_inputs().first().map(|input| (*input, partition)));
        }
        seeks
    }

    pub fn list_joins(&self) -> Vec<&JoinPlan> {
        match self {
            Self::Rows(inputs) | Self::Totals { inputs, .. } => inputs.iter().collect(),
            Self::Groups { input, .. } | Self::Windows { input, .. } | Self::Limit { input, .. } => vec![input],
            Self::Mirror { .. } => Vec::new(),
            Self::Native { fragments, .. } => fragments.iter().filter_map(NativeFragment::get_input).collect(),
        }
    }

    pub fn list_inputs(&self) -> Vec<usize> {
        match self {
            Self::Mirror { input, .. } => vec![*input],
            _ => self.list_joins().into_iter().flat_map(|join| &join.scans).map(|scan| scan.input).collect(),
        }
    }

    /// Replaces each input by its element of `new_indexes`.
    pub fn renumber_inputs(&mut self, new_indexes: &[usize]) {
        let joins = match self {
            Self::Rows(inputs) | Self::Totals { inputs, .. } => inputs.iter_mut().collect(),
            Self::Groups { input, .. } | Self::Windows { input, .. } | Self::Limit { input, .. } => vec![input],
            Self::Native { fragments, .. } => fragments.iter_mut().filter_map(NativeFragment::get_input_mut).collect(),
            Self::Mirror { input, .. } => {
                *input = new_indexes[*input];
                Vec::new()
            }
        };
        for scan in joins.into_iter().flat_map(|join| &mut join.scans) {
            scan.input = new_indexes[scan.input];
        }
    }

    /// Everything but the inputs, as text. Its hash is stored, and is part of table names.
    pub(super) fn encode(&self) -> String {
        let settings = match self {
            Self::Rows(_) => "rows".to_owned(),
            Self::Totals { group_count, terms, .. } => format!("totals {group_count} {}", terms.join(",")),
            Self::Groups { partition, .. } => format!("groups {}", partition.len()),
            Self::Windows { rank_range, .. } => {
                format!("windows {}", rank_range.map(|(min, max)| format!("{min} {max}")).unwrap_or_default())
            }
            Self::Limit { order, range, .. } => {
                format!("limit {} {} {}", range.offset, range.count, encode_order(order))
            }
            Self::Mirror { columns, .. } => format!("mirror {}", columns.join(",")),
            Self::Native { fragments, columns } => {
                let texts = fragments.iter().map(|fragment| match fragment {
                    NativeFragment::Text(text) => text.clone(),
                    NativeFragment::Input(_, names) => names.join(","),
                });
                format!("native {} {}", texts.collect::<String>(), columns.join(","))
            }
        };
        self.list_joins().into_iter().fold(settings, |text, join| format!("{text}\n{}", join.encode()))
    }
}

impl<J> NativeFragment<J> {
    pub(super) fn get_input(&self) -> Option<&J> {
        if let Self::Input(input, _) = self { Some(input) } else { None }
    }

    fn get_input_mut(&mut self) -> Option<&mut J> {
        if let Self::Input(input, _) = self { Some(input) } else { None }
    }
}

impl JoinPlan {
    fn encode(&self) -> String {
        let encode_condition = |condition: &Condition| match condition {
            Condition::Other(sql) => format!("({sql})"),
            Condition::Equal(Equality { sides: [left, right], is_null_safe, .. }) => {
                format!("({}.{} {}.{} {is_null_safe})", left.scan, left.name, right.scan, right.name)
            }
        };
        let encode_all = |conditions: &[Condition]| conditions.iter().map(encode_condition).collect::<String>();
        let scans: Vec<_> =
            self.scans.iter().map(|scan| scan.on.as_deref().map_or_else(|| "inner".to_owned(), encode_all)).collect();
        format!("{} where {} select {}", scans.join(","), encode_all(&self.filters), self.values.join(","))
    }
}
