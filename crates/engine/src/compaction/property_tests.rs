//! Compares the compactor with a naive model, which applies each change to a map.

use std::collections::BTreeMap;

use nightload_core::model::{
    Cell, Change, Column, DateTimeValue, Normalizer, Row, RowCounts, RowWriter, TableName, Type, Value,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{ChangeCompactor, CompactionOptions, Operation, Rank};

/// Two text columns. Only the first is tracked.
type Values = [String; 2];
type Table = BTreeMap<i64, Values>;

/// A write to the source. It is skipped if it would violate the key.
#[derive(Debug, Clone)]
enum Write {
    Insert(i64, Values),
    /// `None` leaves a column unchanged, and out of the log.
    Update {
        key: i64,
        new_key: i64,
        values: [Option<String>; 2],
    },
    Delete(i64),
}

/// An owned `NetChange`.
#[derive(Debug)]
struct Output {
    operation: Operation,
    commit_number: i64,
    key: i64,
    values: [Option<String>; 2],
    origin_key: Option<i64>,
    rank: Rank,
}

fn list_columns() -> Vec<Column> {
    vec![Column::new("id", Type::Int64), Column::new("tracked", Type::TEXT), Column::new("untracked", Type::TEXT)]
}

fn build_options() -> CompactionOptions {
    CompactionOptions {
        source: TableName::new("public", "items"),
        columns: list_columns(),
        projection: None,
        normalizer: Normalizer::default(),
        guards: Vec::new(),
        key: vec![0],
        natural_key: vec![0],
        is_keyless: false,
        keeps_versions: false,
        tracked_columns: vec![true, true, false],
        ignores_deletes: false,
        has_weak_key: true,
    }
}

fn encode_row(key: i64, values: &[Option<String>; 2]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = RowWriter::append(&mut bytes, 3);
    writer.write_cell_with(|cell| Value::Int(key).encode(&list_columns()[0], cell)).unwrap();
    for value in values {
        writer.write_cell(value.as_ref().map_or(Cell::Unchanged, |text| Cell::Value(text.as_bytes())));
    }
    bytes
}

fn decode_key(row: Row<'_>) -> i64 {
    match Value::decode(row.cell(0), &list_columns()[0]).unwrap() {
        Value::Int(key) => key,
        other => panic!("the key is {other:?}"),
    }
}

fn decode_values(row: Row<'_>) -> [Option<String>; 2] {
    [1, 2].map(|index| match row.cell(index) {
        Cell::Value(bytes) => Some(String::from_utf8(bytes.to_vec()).unwrap()),
        Cell::Unchanged => None,
        Cell::Null => panic!("column {index} is NULL"),
    })
}

fn fill_values(values: &[Option<String>; 2], get_previous: impl Fn(usize) -> String) -> Values {
    [0, 1].map(|index| values[index].clone().unwrap_or_else(|| get_previous(index)))
}

/// Applies `write` to `table`, and passes its change to `log`.
fn execute_write(table: &mut Table, write: &Write, mut log: impl FnMut(Change<'_>)) {
    match write {
        Write::Insert(key, values) if !table.contains_key(key) => {
            table.insert(*key, values.clone());
            log(Change::Insert(Row::new(&encode_row(*key, &values.clone().map(Some)))));
        }
        Write::Update { key, new_key, values } if key == new_key || !table.contains_key(new_key) => {
            let Some(previous) = table.remove(key) else { return };
            table.insert(*new_key, fill_values(values, |index| previous[index].clone()));
            let old = encode_row(*key, &[None, None]);
            let old = (key != new_key).then(|| Row::new(&old));
            log(Change::Update { old, new: Row::new(&encode_row(*new_key, values)) });
        }
        Write::Delete(key) if table.remove(key).is_some() => {
            log(Change::Delete(Row::new(&encode_row(*key, &[None, None]))));
        }
        _ => {}
    }
}

/// Returns the source table after each commit, starting with `initial` as commit 0, and the compactor's output.
fn compact(
    options: CompactionOptions,
    initial: &Table,
    commits: &[Vec<Write>],
) -> (Vec<Table>, Vec<Output>, RowCounts) {
    let mut compactor = ChangeCompactor::new(options);
    let mut table = initial.clone();
    let mut history = vec![table.clone()];
    for (commit_number, writes) in (1..).zip(commits) {
        let time = DateTimeValue::from_micros(commit_number);
        for write in writes {
            execute_write(&mut table, write, |change| compactor.add_change(change, time).unwrap());
        }
        history.push(table.clone());
    }
    let mut outputs = Vec::new();
    let counts = compactor.drain(false, |change| {
        outputs.push(Output {
            operation: change.operation,
            commit_number: change.time.micros,
            key: decode_key(change.row),
            values: decode_values(change.row),
            origin_key: change.origin.map(decode_key),
            rank: change.rank,
        });
        Ok(())
    });
    assert!(compactor.is_empty());
    (history, outputs, counts.unwrap())
}

/// Applies `outputs` as a warehouse does, which reads unchanged values from its rows before the batch.
fn apply_outputs<'a>(initial: &Table, outputs: impl IntoIterator<Item = &'a Output>) -> Table {
    let mut table = initial.clone();
    for output in outputs {
        if output.operation.is_delete() {
            table.remove(&output.key);
        } else {
            let get_previous = |index: usize| initial[&output.origin_key.unwrap()][index].clone();
            table.insert(output.key, fill_values(&output.values, get_previous));
        }
    }
    table
}

fn generate_key() -> impl Strategy<Value = i64> {
    -2..4_i64
}

/// The lengths differ, so that a row sometimes fits in the space of its predecessor and sometimes does not.
fn generate_text() -> impl Strategy<Value = String> {
    (0..3_usize).prop_map(|length| "x".repeat(length))
}

fn generate_table() -> impl Strategy<Value = Table> {
    prop::collection::btree_map(generate_key(), [generate_text(), generate_text()], 0..5)
}

fn generate_commits() -> impl Strategy<Value = Vec<Vec<Write>>> {
    let values = [prop::option::of(generate_text()), prop::option::of(generate_text())];
    let update = (generate_key(), prop::option::of(generate_key()), values)
        .prop_map(|(key, new_key, values)| Write::Update { key, new_key: new_key.unwrap_or(key), values });
    let write = prop_oneof![
        1 => (generate_key(), [generate_text(), generate_text()]).prop_map(|(key, values)| Write::Insert(key, values)),
        3 => update,
        1 => generate_key().prop_map(Write::Delete),
    ];
    prop::collection::vec(prop::collection::vec(write, 1..5), 0..10)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(13),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn one_net_change_for_each_key_gives_the_final_table(initial in generate_table(), commits in generate_commits()) {
        let (history, outputs, counts) = compact(build_options(), &initial, &commits);
        let expected = &history[commits.len()];
        prop_assert_eq!(&apply_outputs(&initial, &outputs), expected);
        prop_assert!(outputs.is_sorted_by(|left, right| left.key < right.key));
        for output in &outputs {
            let is_new = matches!(output.operation, Operation::Insert | Operation::InsertThenDelete);
            prop_assert_eq!(is_new, !initial.contains_key(&output.key));
            prop_assert_eq!(output.rank, Rank::Sole);
        }
        let count_missing = |from: &Table, to: &Table| from.keys().filter(|key| !to.contains_key(key)).count() as u64;
        prop_assert_eq!(counts.inserted, count_missing(expected, &initial));
        prop_assert_eq!(counts.deleted, count_missing(&initial, expected));
    }

    #[test]
    fn versions_give_the_tracked_values_after_each_commit(initial in generate_table(), commits in generate_commits()) {
        let options = CompactionOptions { keeps_versions: true, ..build_options() };
        let (history, outputs, _) = compact(options, &initial, &commits);
        let list_tracked = |table: &Table| Vec::from_iter(table.iter().map(|(key, values)| (*key, values[0].clone())));
        for (commit_number, expected) in (0..).zip(&history) {
            let committed = outputs.iter().filter(|output| output.commit_number <= commit_number);
            prop_assert_eq!(list_tracked(&apply_outputs(&initial, committed)), list_tracked(expected));
        }
        prop_assert_eq!(&apply_outputs(&initial, &outputs), &history[commits.len()]);
        for versions in outputs.chunk_by(|left, right| left.key == right.key) {
            let (last, earlier) = versions.split_last().unwrap();
            prop_assert!(earlier.iter().all(|version| version.rank == Rank::Earlier));
            prop_assert_eq!(last.rank, if earlier.is_empty() { Rank::Sole } else { Rank::Last });
        }
    }

    #[test]
    fn ignored_deletes_keep_the_last_row_of_each_key(
        initial in generate_table(),
        commits in generate_commits(),
        keeps_versions in any::<bool>(),
    ) {
        let mut source = initial.clone();
        let mut expected = initial.clone();
        for write in commits.iter().flatten() {
            execute_write(&mut source, write, |_| {});
            expected.extend(source.clone());
        }
        let options = CompactionOptions { keeps_versions, ignores_deletes: true, ..build_options() };
        let (_, outputs, counts) = compact(options, &initial, &commits);
        prop_assert_eq!(apply_outputs(&initial, &outputs), expected);
        prop_assert_eq!(counts.deleted, 0);
    }

    #[test]
    fn keyless_rows_are_compacted_to_their_net_copies(
        changes in prop::collection::vec((generate_key(), any::<bool>()), 0..40),
    ) {
        let mut options = CompactionOptions { is_keyless: true, projection: Some(vec![0, 1, 2]), ..build_options() };
        options.columns.push(Column::new("row_hash", Type::Uuid));
        options.key = vec![3];
        let mut compactor = ChangeCompactor::new(options);
        let mut expected = BTreeMap::<i64, i64>::new();
        for (id, is_insert) in changes {
            let bytes = encode_row(id, &[Some("a".to_owned()), Some("b".to_owned())]);
            let change = if is_insert { Change::Insert(Row::new(&bytes)) } else { Change::Delete(Row::new(&bytes)) };
            compactor.add_change(change, DateTimeValue::default()).unwrap();
            *expected.entry(id).or_default() += if is_insert { 1 } else { -1 };
        }
        expected.retain(|_, copy_count| *copy_count != 0);

        let mut net_copies = BTreeMap::<i64, i64>::new();
        let counts = compactor.drain(false, |change| {
            *net_copies.entry(decode_key(change.row)).or_default() += if change.operation.is_delete() { -1 } else { 1 };
            Ok(())
        });
        let expected_total: u64 = expected.values().map(|copy_count| copy_count.unsigned_abs()).sum();
        prop_assert_eq!(counts.unwrap().count_written(), expected_total);
        prop_assert_eq!(net_copies, expected);
    }
}
