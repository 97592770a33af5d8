//! The statements that a warehouse executes. Each dialect renders them.

use std::sync::Arc;

use super::{Expr, Query, Relation, Select};
use crate::Error;
use crate::model::{Column, Rows, TableName};

#[derive(Debug, Clone)]
pub enum Statement {
    /// Unless it exists.
    CreateSchema(String),
    /// `key` names the columns by which rows are mostly sought, for a warehouse that must know that from the start.
    CreateTable { table: TableName, kind: TableKind, columns: Vec<Column>, key: Vec<String> },
    /// Provides an empty temporary table, whether or not one of that name exists. It need not outlive the transaction.
    CreateTemporaryTable { table: TableName, columns: Vec<Column>, index: Vec<Expr> },
    /// `parts` are unqualified columns, each with or without `Expr::NormalizedText` and `Expr::NullSafe` around it.
    CreateIndex { table: TableName, name: String, parts: Vec<Expr>, kind: IndexKind },
    /// Drops an index of `IndexKind::Declared`, if it exists.
    DropIndex { table: TableName, name: String },
    /// An identity column numbers the rows that the table has.
    AddColumn { table: TableName, kind: TableKind, column: Column },
    /// Gives an existing column the type and nullability of `column`.
    AlterColumn { table: TableName, column: Column },
    /// Within one schema.
    RenameTable { table: TableName, kind: TableKind, to: String, new_kind: TableKind },
    /// If it exists.
    DropTable { table: TableName, kind: TableKind },
    /// Lets the warehouse learn about a table that was just filled.
    Analyze(TableName),
    /// Bulk-loads rows that are encoded for exactly these columns. Other columns get their defaults.
    BulkLoad { table: TableName, kind: TableKind, columns: Vec<Column>, key: Vec<usize>, rows: Arc<Rows> },
    /// Identity columns may be among `columns`.
    Insert { table: TableName, columns: Vec<Column>, query: Query, joins: JoinHint },
    /// Inserts many rows into a table that has no readers yet, so the warehouse may lock all of it and log less.
    /// `columns` has no identity column. Without `joins`, the warehouse plans them from its statistics.
    BulkInsert { table: TableName, columns: Vec<Column>, query: Query, joins: Option<JoinHint> },
    /// The table is `t`. Each of its rows matches at most one row of `from`.
    Update { table: TableName, from: Option<RowMatch>, set: Vec<(String, Expr)>, filter: Expr },
    /// The table is `t`. Unless it is a temporary table, `filter` does not mention `s`.
    Delete { table: TableName, from: Option<RowMatch>, filter: Expr },
    /// Yields the number of `rows`, which has no columns and no groups.
    Count { rows: Select, joins: JoinHint },
    /// A user's own statements.
    Hook(String),
}

impl Statement {
    /// How the statement's joins should run: `None` if it has none, `Some(None)` to leave it to the warehouse.
    pub fn get_join_hint(&self) -> Option<Option<JoinHint>> {
        match self {
            Self::Insert { joins, .. } | Self::Count { joins, .. } => Some(Some(*joins)),
            Self::Update { from, .. } | Self::Delete { from, .. } => Some(from.as_ref().map(|from| from.joins)),
            Self::BulkInsert { joins, .. } => Some(*joins),
            Self::Hook(_) => Some(None),
            _ => None,
        }
    }

    /// Says in `error` which table the statement was for.
    pub fn add_table_context(&self, error: Error) -> Error {
        match self {
            Self::CreateTable { table, .. }
            | Self::CreateTemporaryTable { table, .. }
            | Self::CreateIndex { table, .. }
            | Self::DropIndex { table, .. }
            | Self::AddColumn { table, .. }
            | Self::AlterColumn { table, .. }
            | Self::RenameTable { table, .. }
            | Self::DropTable { table, .. }
            | Self::Analyze(table)
            | Self::BulkLoad { table, .. }
            | Self::Insert { table, .. }
            | Self::BulkInsert { table, .. }
            | Self::Update { table, .. }
            | Self::Delete { table, .. } => Error { table: Some(Box::new(table.clone())), ..error },
            Self::Hook(_) => error.add_context("a `before` or `after` step failed"),
            Self::CreateSchema(_) | Self::Count { .. } => error,
        }
    }
}

/// The purpose of a warehouse table. A connector decides by this, and never by the table's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableKind {
    /// A table that the package declares. Users read it, and may attach views, indexes and grants to it.
    Target,
    /// A replica, a block or a future-dated fact table. The work table of one is also created with this kind.
    Auxiliary,
    /// Receives a snapshot, from several connections at once. It has no readers until it is complete.
    Work,
    /// Holds nightload's checkpoints, run log or other state, for every package in its schema.
    State,
    /// Visible only to the connection that created it.
    Temporary,
}

impl TableKind {
    /// Whether the table persists source values that no target may show, so that only the loader may read it.
    pub fn is_private(self) -> bool {
        matches!(self, Self::Auxiliary | Self::Work)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IndexKind {
    Primary,
    Unique,
    Plain,
    /// Like `Plain`, but it also orders the stored rows, in a database that has such indexes.
    Clustered,
    /// Like `Plain`, but for the queries of users. A warehouse that needs no index for loading creates it too.
    Declared,
}

/// A table or parenthesised query, known as `s`, that picks rows of `t`.
#[derive(Debug, Clone)]
pub struct RowMatch {
    pub relation: Relation,
    /// Pairs of an expression over `t` and one over `s` that must be equal.
    pub on: Vec<(Expr, Expr)>,
    pub joins: JoinHint,
}

/// How a statement's joins should run. Temporary tables have no statistics, so a planner left alone guesses badly.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinHint {
    /// Few rows drive, and each other table has an index to find its matches by.
    Seek,
    /// Like `Seek`, below an aggregation of many rows whose groups are needed in no order.
    SeekAndAggregate,
    /// Every side is read whole.
    Scan,
    /// Like `Scan`, for large tables that yield few rows, so that several processes can share the work.
    ParallelScan,
}

/// One statement of a user's hook, to be compiled without running it.
pub struct HookStatement {
    pub sql: String,
    /// It is a single SELECT or DML statement.
    pub is_query: bool,
    /// False if only its syntax can be checked.
    pub resolves_names: bool,
}
