//! Random queries under random histories and schedules.
//!
//! After each warehouse commit, every target must equal the warehouse's own evaluation of its query over plain copies.
//! A target with history or soft deletes must also agree with the source's evaluation after each source commit.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::database::{Database, DatabaseKind};
use crate::fixture::TestFixture;
use crate::kill::read_env_number;
use crate::random_select::{
    COMMON_TABLE_SHAPE, INCREMENTAL_SHAPES, KEYED_SHAPE, KEYED_TABLES, LIMIT_SHAPE, OTHER_SHAPES, SelectGenerator,
    TABLES,
};

const SCHEMA: &str = "
    CREATE TABLE items (id int PRIMARY KEY, a int, b int, t varchar(3));
    CREATE TABLE parts (id int PRIMARY KEY, a int, b int, t varchar(3));
    CREATE TABLE events (id int, a int, b int, t varchar(3));
    ALTER TABLE events REPLICA IDENTITY FULL";

/// The size of one seed's trial.
struct TrialSize {
    /// One in this many shapes is the outermost of a query.
    shape_step: usize,
    /// The number of targets with history, and also of those with soft deletes.
    versioned_count: usize,
    run_count: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Retention {
    LiveRows,
    SoftDeletes,
    History,
}

struct QueryTarget {
    name: String,
    sql: String,
    /// `sql` with each `ref` replaced by its query.
    expanded_sql: String,
    is_incremental: bool,
    retention: Retention,
    /// For each key, the successive `a|b|t|is_deleted` that the source has shown.
    versions: BTreeMap<String, Vec<String>>,
}

impl QueryTarget {
    fn format_toml(&self) -> String {
        let settings = match self.retention {
            Retention::LiveRows => "",
            Retention::SoftDeletes => "key = ['a']\ndeletes = 'soft'\n",
            Retention::History => "key = ['a']\nhistory = true\ndeletes = 'soft'\n",
        };
        format!("[[table]]\ntarget = '{}'\nquery = \"{}\"\n{settings}", self.name, self.sql)
    }

    fn record_commit(&mut self, source: &Database) {
        let rows = source.query_rows(&self.expanded_sql);
        let mut current: BTreeMap<_, _> =
            rows.iter().map(|row| (row.split('|').next().unwrap().to_owned(), format!("{row}|0"))).collect();
        for (key, versions) in &self.versions {
            let (last_values, _) = versions.last().unwrap().rsplit_once('|').unwrap();
            current.entry(key.clone()).or_insert(format!("{last_values}|1"));
        }
        for (key, version) in current {
            let versions = self.versions.entry(key).or_default();
            versions.push(version);
            versions.dedup();
        }
    }

    /// Describes how the table differs from its query, if it does.
    fn find_difference(&self, warehouse: &Database) -> Option<String> {
        let Self { name, sql, .. } = self;
        let live_filter = match self.retention {
            Retention::LiveRows => "1 = 1",
            Retention::SoftDeletes => "is_deleted = {false}",
            Retention::History => "is_deleted = {false} AND is_current = {true}",
        };
        let mut actual = warehouse.query_rows(&format!("SELECT a, b, t FROM {name} WHERE {live_filter}"));
        let mut expected = evaluate_in_warehouse(warehouse, &self.expanded_sql);
        actual.sort();
        expected.sort();
        if actual == expected && self.retention != Retention::LiveRows {
            let has_history = self.retention == Retention::History;
            let order = if has_history { "a, valid_from" } else { "a" };
            actual = warehouse.query_rows(&format!("SELECT a, b, t, is_deleted FROM {name} ORDER BY {order}"));
            let mut keys: Vec<_> = self.versions.iter().collect();
            keys.sort_by_key(|(key, _)| key.parse::<i64>().unwrap());
            let retained = keys.iter().flat_map(|(_, all)| if has_history { &all[..] } else { &all[all.len() - 1..] });
            expected = retained.cloned().collect();
        }
        (actual != expected).then(|| format!("{name}: {sql}\n  actual   {actual:?}\n  expected {expected:?}"))
    }
}

fn evaluate_in_warehouse(warehouse: &Database, sql: &str) -> Vec<String> {
    let settings = if warehouse.kind == DatabaseKind::ClickHouse { " SETTINGS join_use_nulls = 1" } else { "" };
    warehouse.query_rows(&format!("{sql}{settings}"))
}

fn generate_targets(random: &mut Rng, warehouse: DatabaseKind, size: &TrialSize) -> Vec<QueryTarget> {
    // Without an index, a limit is recomputed.
    let is_incremental = |shape: &&str| warehouse != DatabaseKind::ClickHouse || *shape != LIMIT_SHAPE;
    let incremental_shapes: Vec<_> = INCREMENTAL_SHAPES.iter().copied().filter(is_incremental).collect();
    let mut generator = SelectGenerator {
        random: random.fork(),
        distinct_keyword: if warehouse == DatabaseKind::ClickHouse { " DISTINCT" } else { "" },
        limit_clause: match warehouse {
            DatabaseKind::SqlServer => "OFFSET {0|1} ROWS FETCH NEXT {1|3} ROWS ONLY",
            _ => "LIMIT {1|3}{| OFFSET 1}",
        },
        source_tables: &KEYED_TABLES,
        referable_targets: Vec::new(),
        input_shapes: incremental_shapes.clone(),
    };
    let mut shapes = [&incremental_shapes[..], &[COMMON_TABLE_SHAPE]].concat();
    random.shuffle(&mut shapes);
    let mut plans = Vec::new();
    for retention in [Retention::SoftDeletes, Retention::History] {
        plans.extend(std::iter::repeat_n((KEYED_SHAPE, retention), size.versioned_count));
    }
    plans.extend(shapes.iter().step_by(size.shape_step).map(|shape| (*shape, Retention::LiveRows)));
    let incremental_count = plans.len();
    let mixed_shapes = OTHER_SHAPES.iter().chain(&shapes[..OTHER_SHAPES.len()]).step_by(size.shape_step);
    plans.extend(mixed_shapes.map(|shape| (*shape, Retention::LiveRows)));

    let mut targets = Vec::<QueryTarget>::new();
    for (index, (shape, retention)) in plans.into_iter().enumerate() {
        let is_incremental = index < incremental_count;
        // A table without a key has no versions, so history cannot be built on it.
        if retention == Retention::LiveRows {
            generator.source_tables = &TABLES;
        }
        if !is_incremental {
            generator.input_shapes = OTHER_SHAPES.to_vec();
        }
        let depth = random.choice([0, 1, 1, 2]).unwrap();
        let sql = generator.generate_select(shape, depth);
        let mut expanded_sql = sql.clone();
        for target in &targets {
            expanded_sql =
                expanded_sql.replace(&format!("ref('{}')", target.name), &format!("({})", target.expanded_sql));
        }
        let name = format!("q{index}");
        if depth == 0 && shape != COMMON_TABLE_SHAPE {
            generator.referable_targets.push(name.clone());
        }
        targets.push(QueryTarget { name, sql, expanded_sql, is_incremental, retention, versions: BTreeMap::new() });
    }
    targets
}

/// A statement that is valid in every state of the source.
fn generate_write(random: &mut Rng) -> String {
    let table = random.choice(TABLES).unwrap();
    let [id, other_id] = [(); 2].map(|()| random.u32(1..7));
    let a = random.choice(["NULL", "1", "1", "2", "2", "3"]).unwrap();
    let b = random.choice(["NULL", "0", "1", "2", "3"]).unwrap();
    let t = random.choice(["NULL", "'p'", "'p'", "'q'"]).unwrap();
    match random.u32(..60) {
        0..24 => format!("INSERT INTO {table} VALUES ({id}, {a}, {b}, {t}) ON CONFLICT DO NOTHING"),
        24..32 => format!("UPDATE {table} SET a = {a} WHERE id = {id}"),
        32..40 => format!("UPDATE {table} SET b = {b}, t = {t} WHERE id = {id}"),
        40..44 => format!("UPDATE {table} SET b = {b} WHERE a = {a}"),
        44..47 => {
            format!("UPDATE {table} SET id = {other_id} WHERE id = {id} AND {other_id} NOT IN (SELECT id FROM {table})")
        }
        47..55 => format!("DELETE FROM {table} WHERE id = {id}"),
        55..58 => format!("DELETE FROM {table} WHERE b = {b}"),
        58 => format!("INSERT INTO events SELECT * FROM events WHERE id = {id}"),
        _ => format!("TRUNCATE {table}"),
    }
}

fn commit_transaction(source: &Database, random: &mut Rng, write_count: usize, targets: &mut [QueryTarget]) -> String {
    let writes: Vec<_> = (0..write_count).map(|_| generate_write(random)).collect();
    let transaction = format!("BEGIN; {}; COMMIT;\n", writes.join("; "));
    source.execute(&transaction);
    for target in targets.iter_mut().filter(|target| target.retention != Retention::LiveRows) {
        target.record_commit(source);
    }
    transaction
}

#[track_caller]
fn assert_incremental(fixture: &TestFixture, targets: &[QueryTarget]) {
    let explanation = fixture.run_json("explain");
    for target in targets.iter().filter(|target| target.is_incremental) {
        let mut tables = explanation["tables"].as_array().unwrap().iter();
        let table = tables.find(|table| table["target"] == *target.name).unwrap();
        assert_eq!(table["maintenance"], "incremental", "{}\n{}", target.sql, table["reason"]);
    }
}

fn run_trial(warehouse: DatabaseKind, size: &TrialSize, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut targets = generate_targets(&mut random, warehouse, size);
    let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
    fixture.source.execute(SCHEMA);
    let copies = TABLES.map(|table| format!("[[table]]\nsource = '{table}'\n")).concat();
    fixture.write_package(&(copies + &targets.iter().map(QueryTarget::format_toml).collect::<String>()));

    let mut script = commit_transaction(&fixture.source, &mut random, 50, &mut targets);
    for run_index in 0..size.run_count {
        let is_reload = run_index > 0 && random.u32(..8) == 0;
        let command =
            if is_reload { format!("reload {}", random.choice(&targets).unwrap().name) } else { "run".into() };
        let output = fixture.run_command(&command);
        script += &format!("-- {command}\n");
        assert_eq!(output.code, Some(0), "seed {seed}\n{script}{}", output.stderr);
        let mut differences: Vec<_> =
            targets.iter().filter_map(|target| target.find_difference(&fixture.warehouse)).collect();
        differences.sort_by_key(String::len);
        assert!(differences.is_empty(), "seed {seed}\n{script}{}", differences.join("\n"));

        if run_index + 1 < size.run_count {
            for _ in 0..random.choice([1, 2, 4, 8]).unwrap() {
                let write_count = random.usize(1..=5);
                script += &commit_transaction(&fixture.source, &mut random, write_count, &mut targets);
            }
        }
    }
    fixture.assert_verified();
    assert_incremental(&fixture, &targets);
}

fn run_trials(warehouse: DatabaseKind, size: &TrialSize) {
    for trial_index in 0..read_env_number("NIGHTLOAD_TEST_SEEDS", 1) {
        run_trial(warehouse, size, u64::from(trial_index) * 10 + warehouse as u64);
    }
}

#[test]
fn in_postgres() {
    run_trials(DatabaseKind::Postgres, &TrialSize { shape_step: 1, versioned_count: 2, run_count: 4 });
}

#[test]
fn in_sqlite() {
    run_trials(DatabaseKind::Sqlite, &TrialSize { shape_step: 1, versioned_count: 2, run_count: 4 });
}

#[test]
fn in_sqlserver() {
    run_trials(DatabaseKind::SqlServer, &TrialSize { shape_step: 4, versioned_count: 1, run_count: 3 });
}

#[test]
#[ignore = "slow"]
fn in_clickhouse() {
    run_trials(DatabaseKind::ClickHouse, &TrialSize { shape_step: 8, versioned_count: 1, run_count: 2 });
}
