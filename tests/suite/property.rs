//! Random histories, split into random runs, against a model that reads the whole source after each commit.
//! For joins and filters, which are random too, the model runs the same query on the source.
//!
//! The seed is fixed. `NIGHTLOAD_TEST_SEEDS=100` tries more histories. A failing history is shrunk for a minute, or
//! for `PROPTEST_MAX_SHRINK_TIME` milliseconds.

use std::collections::BTreeMap;

use nightload_core::model::DateTimeValue;
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};

use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, generate_noise};
use crate::kill::read_env_number;
use crate::random_history::{History, LoaderCommand, Operation, Write, generate_history};
use crate::random_query::{Query, TABLES};

mod any_schedule_gives_the_tables_of_the_model {
    use crate::database::DatabaseKind::*;
    conformance!(@pairs any_schedule_gives_the_tables_of_the_model:
        sqlite_to_sqlite(Sqlite, Sqlite),
        postgres_to_postgres(Postgres, Postgres),
        mysql_to_postgres(Mysql, Postgres),
        #[ignore = "slow"] mariadb_to_sqlite(Mariadb, Sqlite),
        #[ignore = "slow"] sqlite_to_postgres(Sqlite, Postgres),
        #[ignore = "slow"] postgres_to_sqlite(Postgres, Sqlite),
        #[ignore = "slow"] postgres_to_sqlserver(Postgres, SqlServer),
        #[ignore = "slow"] postgres_to_clickhouse(Postgres, ClickHouse),
        #[ignore = "slow"] sqlserver_to_sqlserver(SqlServer, SqlServer),
        sqlserver_to_postgres(SqlServer, Postgres)
    );
}

const SCHEMA: &str = "CREATE TABLE people (id int PRIMARY KEY, a int, b int, big {text});
    CREATE TABLE orders (id int PRIMARY KEY, a int, b int, big {text}, at {time})";

/// In `people`, `a` is a manager; in `orders`, a buyer.
const PACKAGE: &str = "
    [[table]]
    source = 'people'
    target = 'hard'
    [[table]]
    source = 'people'
    target = 'soft'
    deletes = 'soft'
    [[table]]
    source = 'people'
    target = 'ignored'
    deletes = 'ignore'
    [[table]]
    source = 'people'
    target = 'hard_past'
    history = true
    [[table]]
    source = 'people'
    target = 'dim'
    kind = 'dimension'
    surrogate_key = 'sk'
    history = ['a', 'big']
    [[table]]
    source = 'orders'
    target = 'fact'
    kind = 'fact'
    lookup.then_sk = { dimension = 'dim', on = ['a'], at = 'at' }
    lookup.now_sk = { dimension = 'dim', on = ['a'], current = true }
    [[table]]
    source = 'orders'
    target = 'dated'
    deletes = 'soft'
    join.p = { source = 'people', on = ['a'], at = 'at' }
    select = { id = 't.id', a = 'p.a', b = 'p.b' }
";

const COLUMNS: [&str; 3] = ["a", "b", "big"];

/// The values of `COLUMNS`, as the databases print them.
type Values = [String; 3];
type Rows = BTreeMap<u32, Values>;

#[derive(Clone, PartialEq)]
struct Version {
    values: Values,
    is_deleted: bool,
}

enum Input {
    /// An index into `TABLES`.
    Table(usize),
    Query(Query),
}

/// The expected content of one target. Without history, each key has one version.
struct TargetModel {
    name: &'static str,
    input: Input,
    /// The indexes of the columns that open a version.
    tracked_columns: Option<&'static [usize]>,
    deletes: &'static str,
    versions_by_key: BTreeMap<u32, Vec<Version>>,
}

impl TargetModel {
    /// `deleted_rows` has the last values of the rows that the commit deleted.
    fn apply_commit(&mut self, rows: &Rows, deleted_rows: &Rows) {
        let keys: Vec<_> = self.versions_by_key.keys().chain(rows.keys()).chain(deleted_rows.keys()).copied().collect();
        for key in keys {
            let versions = self.versions_by_key.entry(key).or_default();
            let last_values = versions.last().map(|last| &last.values);
            let Some(values) = rows.get(&key).or(deleted_rows.get(&key)).or(last_values).cloned() else { continue };
            let next = Version { values, is_deleted: !rows.contains_key(&key) && self.deletes != "ignore" };
            let opens_version = |last: &Version, tracked: &[usize]| {
                last.is_deleted != next.is_deleted
                    || tracked.iter().any(|&index| last.values[index] != next.values[index])
            };
            let overwrites = |last: &Version| self.tracked_columns.is_none_or(|tracked| !opens_version(last, tracked));
            if versions.last().is_some_and(overwrites) {
                versions.pop();
            }
            versions.push(next);
            if self.deletes == "hard" && !rows.contains_key(&key) {
                versions.clear();
            }
        }
    }

    #[track_caller]
    fn assert_matches_warehouse(&self, fixture: &TestFixture) {
        let mut expected = Vec::new();
        for (key, versions) in &self.versions_by_key {
            for Version { values, is_deleted } in versions {
                expected.push(format!("{key}|{}|{}", values.join("|"), u8::from(*is_deleted)));
            }
        }
        let name = self.name;
        let is_deleted = if self.deletes == "soft" { "is_deleted" } else { "0" };
        let filter = if name == "dim" { "WHERE is_inferred = {false}" } else { "" };
        let order = if self.tracked_columns.is_some() { "id, valid_from" } else { "id" };
        let sql = format!("SELECT id, a, b, big, {is_deleted} FROM {name} {filter} ORDER BY {order}");
        assert_eq!(truncate_cells(&fixture.warehouse.query_rows(&sql)), truncate_cells(&expected), "{name}");
    }
}

/// Shortens `big`, whose first characters identify its value.
fn truncate_cells(rows: &[String]) -> Vec<String> {
    let truncate = |row: &String| row.split('|').map(|cell| &cell[..cell.len().min(6)]).collect::<Vec<_>>().join("|");
    rows.iter().map(truncate).collect()
}

/// The expected content of the source and of every target.
struct Model {
    source_tables: [Rows; 2],
    targets: Vec<TargetModel>,
}

impl Model {
    fn new(history: &History) -> Self {
        let target = |name, input, tracked_columns, deletes| TargetModel {
            name,
            input,
            tracked_columns,
            deletes,
            versions_by_key: BTreeMap::new(),
        };
        let query = |index: usize| Input::Query(history.queries[index].clone());
        let targets = vec![
            target("hard", Input::Table(0), None, "hard"),
            target("soft", Input::Table(0), None, "soft"),
            target("ignored", Input::Table(0), None, "ignore"),
            target("hard_past", Input::Table(0), Some(&[0, 1, 2][..]), "hard"),
            target("dim", Input::Table(0), Some(&[0, 2]), "soft"),
            target("fact", Input::Table(1), None, "soft"),
            target("joined_hard", query(0), None, "hard"),
            target("joined_soft", query(1), None, "soft"),
            target("joined_ignored", query(2), None, "ignore"),
            target("joined_past", query(3), Some(history.tracked_columns), "soft"),
        ];
        Self { source_tables: Default::default(), targets }
    }

    fn format_package_tables(&self) -> String {
        let mut tables = PACKAGE.to_owned();
        for TargetModel { name, input, tracked_columns, deletes, .. } in &self.targets {
            let Input::Query(query) = input else { continue };
            let history = match tracked_columns {
                Some(indexes) => format!("{:?}", indexes.iter().map(|&index| COLUMNS[index]).collect::<Vec<_>>()),
                None => "false".to_owned(),
            };
            tables += &format!("[[table]]\ntarget = '{name}'\ndeletes = '{deletes}'\nhistory = {history}\n");
            tables += &query.format_toml();
        }
        tables
    }

    /// Applies `write` to `source_tables`, and returns the statement that does the same in the source.
    fn apply_write(&mut self, write: &Write, deleted_rows: &mut [Rows; 2]) -> String {
        let &Write { table_index, key, operation, column_index, .. } = write;
        let table = TABLES[table_index];
        let rows = &mut self.source_tables[table_index];
        let new_values = format_values(write);
        let Some(mut values) = rows.remove(&key) else {
            let mut literals: Vec<_> = new_values.iter().map(|value| format_literal(value)).collect();
            if table == "orders" {
                literals.push(format!("'{}'", DateTimeValue::now().floor(3).plus_micros(write.time_offset_micros)));
            }
            rows.insert(key, new_values);
            return format!("INSERT INTO {table} VALUES ({key}, {})", literals.join(", "));
        };
        match operation {
            Operation::Delete => {
                deleted_rows[table_index].insert(key, values);
                format!("DELETE FROM {table} WHERE id = {key}")
            }
            Operation::ChangeKey(new_key) if new_key != key && !rows.contains_key(&new_key) => {
                deleted_rows[table_index].insert(key, values.clone());
                rows.insert(new_key, values);
                format!("UPDATE {table} SET id = {new_key} WHERE id = {key}")
            }
            Operation::Update | Operation::ChangeKey(_) => {
                let value = &new_values[column_index];
                values[column_index].clone_from(value);
                rows.insert(key, values);
                format!("UPDATE {table} SET {} = {} WHERE id = {key}", COLUMNS[column_index], format_literal(value))
            }
        }
    }

    /// Commits `writes` in the source, and returns the rows that they deleted.
    fn commit_transaction(&mut self, fixture: &TestFixture, writes: &[Write]) -> [Rows; 2] {
        let mut deleted_rows = Default::default();
        let mut script = "{begin}; ".to_owned();
        for write in writes {
            script += &self.apply_write(write, &mut deleted_rows);
            script += "; ";
        }
        fixture.source.execute(&(script + "COMMIT"));
        deleted_rows
    }

    fn update_targets(&mut self, fixture: &TestFixture, deleted_rows: &[Rows; 2]) {
        let parse_row = |row: &String| {
            let cells: Vec<_> = row.split('|').collect();
            (cells[0].parse().unwrap(), [1, 2, 3].map(|index| cells[index].to_owned()))
        };
        for target in &mut self.targets {
            match &target.input {
                &Input::Table(index) => target.apply_commit(&self.source_tables[index], &deleted_rows[index]),
                Input::Query(query) => {
                    let rows = fixture.source.query_rows(&query.format_sql()).iter().map(parse_row).collect();
                    target.apply_commit(&rows, &Rows::new());
                }
            }
        }
    }
}

fn format_values(write: &Write) -> Values {
    let [a, b, big_seed] = write.values;
    let big_length = if TABLES[write.table_index] == "people" { 6000 } else { 5 };
    let big = big_seed.map(|seed| generate_noise(seed.into(), big_length));
    [a.map(|a| a.to_string()), b.map(|b| b.to_string()), big].map(|value| value.unwrap_or("NULL".to_owned()))
}

fn format_literal(value: &str) -> String {
    if value == "NULL" { value.to_owned() } else { format!("'{value}'") }
}

fn any_schedule_gives_the_tables_of_the_model(fixture: TestFixture) {
    let (source, warehouse) = (fixture.source.kind, fixture.warehouse.kind);
    let config = contextualize_config(Config {
        cases: read_env_number("NIGHTLOAD_TEST_SEEDS", 1),
        rng_seed: RngSeed::Fixed(source as u64 * 10 + warehouse as u64),
        failure_persistence: None,
        max_shrink_iters: 100_000,
        max_shrink_time: 60_000,
        ..Config::default()
    });
    let result = TestRunner::new(config).run(&generate_history(source, warehouse), |history| {
        check_history(source, warehouse, &history);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

fn check_history(source: DatabaseKind, warehouse: DatabaseKind, history: &History) {
    let scheduled = TestFixture::new(source, warehouse);
    let mut model = Model::new(history);
    scheduled.source.execute(SCHEMA);
    for writes in &history.initial_transactions {
        model.commit_transaction(&scheduled, writes);
    }
    model.update_targets(&scheduled, &Default::default());

    // The second warehouse is loaded once at the end, with so little memory that transactions are split.
    let deferred = scheduled.add_warehouse();
    for (fixture, memory) in [(&scheduled, "256MiB"), (&deferred, "64KiB")] {
        fixture.write_package(&format!("memory = '{memory}'\n{}", model.format_package_tables()));
        fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
        fixture.run_load();
    }
    for (writes, command) in &history.steps {
        let deleted_rows = model.commit_transaction(&scheduled, writes);
        model.update_targets(&scheduled, &deleted_rows);
        match command {
            LoaderCommand::None => {}
            LoaderCommand::Run => drop(scheduled.run_load()),
            LoaderCommand::Reload => drop(scheduled.run_json("reload dim joined_soft")),
        }
    }
    for fixture in [&scheduled, &deferred] {
        fixture.run_load();
        for target in &model.targets {
            target.assert_matches_warehouse(fixture);
        }
        assert_valid_versions(fixture);
        fixture.assert_verified();
    }
    assert_same_under_both_schedules([&scheduled, &deferred]);
}

fn assert_same_under_both_schedules(fixtures: [&TestFixture; 2]) {
    let query_both = |sql: &str| fixtures.map(|fixture| fixture.warehouse.query_rows(sql));
    // No query on the source can read a past row, so a dated join has no other oracle.
    let [left, right] = query_both("SELECT id, a, b, is_deleted FROM dated ORDER BY id");
    assert_eq!(left, right, "dated");

    let parse_times = |rows: &[String]| -> Vec<_> {
        rows.iter().flat_map(|row| row.split('|').map(DateTimeValue::parse_instant)).collect()
    };
    // A reload between two commits of one clock tick can move the second by a few microseconds.
    let is_close = |times: (Option<DateTimeValue>, Option<DateTimeValue>)| match times {
        (Some(left), Some(right)) => left.seconds_since(right).abs() < 0.005,
        (left, right) => left == right,
    };
    for sql in [
        "SELECT id, deleted_at FROM joined_soft ORDER BY 1",
        "SELECT id, valid_from, valid_to FROM dim WHERE is_inferred = {false} ORDER BY 1, 2",
    ] {
        let [left, right] = query_both(sql);
        let mut time_pairs = parse_times(&left).into_iter().zip(parse_times(&right));
        assert!(left.len() == right.len() && time_pairs.all(is_close), "{left:?}\n{right:?}");
    }
}

/// Versions have no gap or overlap, and each fact refers to the version that was valid at its time.
fn assert_valid_versions(fixture: &TestFixture) {
    let query_cells = |sql: &str| -> Vec<Vec<String>> {
        fixture.warehouse.query_rows(sql).iter().map(|row| row.split('|').map(str::to_owned).collect()).collect()
    };
    let versions = query_cells("SELECT id, valid_from, valid_to, sk, is_current FROM dim ORDER BY id, valid_from");
    for key_versions in versions.chunk_by(|a, b| a[0] == b[0]) {
        assert_eq!(
            (key_versions[0][1].as_str(), key_versions.last().unwrap()[2].as_str()),
            ("1900-01-01 00:00:00", "NULL")
        );
        assert!(
            key_versions
                .windows(2)
                .all(|pair| pair[0][2] == pair[1][1] && pair[0][1] < pair[1][1] && pair[0][4] == "0"),
            "{key_versions:?}"
        );
    }
    for fact in query_cells("SELECT a, at, then_sk, now_sk FROM fact") {
        let find_surrogate_key = |time: &str| {
            versions
                .iter()
                .rfind(|version| version[0] == fact[0] && version[1].as_str() <= time)
                .map_or("NULL", |version| &version[3])
        };
        assert_eq!([find_surrogate_key(&fact[1]), find_surrogate_key("9999")], [&fact[2], &fact[3]], "{fact:?}");
        assert_eq!(fact[0] == "NULL", fact[2] == "NULL");
    }
}
