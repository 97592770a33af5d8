//! The input of the property test: source transactions, the loader's schedule, and the derived tables.
//!
//! Invariant: a write is valid in every state of the source, so shrinking may remove any other write.

use proptest::collection::{VecStrategy, VecValueTree, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::{NewTree, ValueTree};
use proptest::test_runner::TestRunner;

use crate::database::DatabaseKind;
use crate::random_query::{Query, generate_query};

#[derive(Debug, Clone)]
pub struct History {
    pub queries: [Query; 4],
    /// The indexes of the columns that open a version in `joined_past`.
    pub tracked_columns: &'static [usize],
    /// Committed before the first load.
    pub initial_transactions: Vec<Vec<Write>>,
    /// Each transaction, and the command that follows it.
    pub steps: Vec<(Vec<Write>, LoaderCommand)>,
}

/// Inserts the row if `key` is absent, and otherwise applies `operation` to it.
#[derive(Debug, Clone)]
pub struct Write {
    pub table_index: usize,
    pub key: u32,
    pub operation: Operation,
    /// The column that an update sets.
    pub column_index: usize,
    /// `a`, `b`, and the seed of `big`.
    pub values: [Option<u32>; 3],
    /// An order's time, relative to the time of its insert.
    pub time_offset_micros: i64,
}

#[derive(Debug, Clone, Copy)]
pub enum Operation {
    Update,
    Delete,
    /// Acts as `Update` if the new key is in use.
    ChangeKey(u32),
}

#[derive(Debug, Clone, Copy)]
pub enum LoaderCommand {
    None,
    Run,
    Reload,
}

/// Generates vectors of exactly `length` elements that still shrink to shorter ones, which `vec(_, length)` does not.
#[derive(Debug)]
struct FullLengthVec<S: Strategy> {
    any_length: VecStrategy<S>,
    length: usize,
}

impl<S: Strategy> FullLengthVec<S> {
    fn new(element: S, length: usize) -> Self {
        Self { any_length: vec(element, 0..=length), length }
    }
}

impl<S: Strategy> Strategy for FullLengthVec<S> {
    type Tree = VecValueTree<S::Tree>;
    type Value = Vec<S::Value>;

    fn new_tree(&self, runner: &mut TestRunner) -> NewTree<Self> {
        loop {
            let tree = self.any_length.new_tree(runner)?;
            if tree.current().len() == self.length {
                return Ok(tree);
            }
        }
    }
}

fn generate_write() -> impl Strategy<Value = Write> {
    let keys = 1..7_u32;
    let operation = prop_oneof![
        5 => Just(Operation::Update),
        2 => Just(Operation::Delete),
        1 => keys.clone().prop_map(Operation::ChangeKey),
    ];
    let values = [1..8_u32, 0..4, 0..3].map(|range| option::weighted(5.0 / 6.0, range));
    // Some orders are dated slightly in the future, so that a later version becomes the one they refer to.
    let time_offset = (-2..6_i64).prop_map(|tenths| tenths * 100_000);
    (0..2_usize, keys, operation, 0..3_usize, values, time_offset).prop_map(
        |(table_index, key, operation, column_index, values, time_offset_micros)| Write {
            table_index,
            key,
            operation,
            column_index,
            values,
            time_offset_micros,
        },
    )
}

pub fn generate_history(source: DatabaseKind, warehouse: DatabaseKind) -> impl Strategy<Value = History> {
    let (step_count, max_writes, idle_weight) = match (source, warehouse) {
        // In SQLite each write counts as a commit.
        (DatabaseKind::Sqlite, _) => (100, 1, 55),
        // Each run of this package takes several seconds.
        (_, DatabaseKind::ClickHouse) => (15, 6, 20),
        _ => (40, 6, 20),
    };
    let generate_transaction = || vec(generate_write(), 1..=max_writes);
    let command = prop_oneof![
        idle_weight => Just(LoaderCommand::None),
        4 => Just(LoaderCommand::Run),
        1 => Just(LoaderCommand::Reload),
    ];
    // A tuple shrinks from left to right, and fewer steps make every later attempt faster.
    let parts = (
        FullLengthVec::new((generate_transaction(), command), step_count),
        FullLengthVec::new(generate_transaction(), 8),
        [(); 4].map(|()| generate_query()),
        select(vec![&[0_usize, 1, 2][..], &[0], &[1, 2]]),
    );
    parts.prop_map(|(steps, initial_transactions, queries, tracked_columns)| History {
        queries,
        tracked_columns,
        initial_transactions,
        steps,
    })
}
