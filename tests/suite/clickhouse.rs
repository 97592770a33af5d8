//! What only ClickHouse needs: transactions built from inserts, sweeps, its types, and what it refuses.

use std::time::Duration;

use nightload_connectors::REGISTRY;
use nightload_connectors::clickhouse::dialect::{ClickHouseDialect, quote_text};
use nightload_connectors::clickhouse::warehouse::layout::{Cluster, Layout};
use nightload_core::connector::{Warehouse, query_records};
use nightload_core::model::{Column, TableName, Type, Value};
use nightload_core::sql::{Dialect, Expr, JoinHint, Query, Select, Statement, TableAlias, TableKind};
use nightload_engine::config::Package;
use nightload_engine::pipeline::WarehouseSession;
use test_support::clickhouse::{Database, get_cluster_name};

use crate::copies::{load_items_table, query_items};
use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, wait_until};

macro_rules! tests {
    ($($test:ident($given:expr)),+ $(,)?) => {
        mod with_the_engine {
            use super::*;
            $(#[test]
            fn $test() {
                    super::$test($given);
            })+
        }
    };
}

tests!(
    a_batch_counts_only_once_it_has_committed(Numbers::new("")),
    writers_that_race_lose_no_commit_and_share_no_key(Numbers::new("")),
    cached_rows_follow_commits_and_rollbacks(Database::new()),
    a_view_lists_parts_only_after_it_has_read_the_commit(Numbers::new("")),
    sweeps_delete_what_nobody_reads(Numbers::new("?grace=0s")),
    a_token_whose_row_a_crash_lost_blocks_nothing(Numbers::new("?lease=50ms")),
    a_loader_that_hung_cannot_commit(create_fixture()),
    each_type_arrives_exactly_or_stops_the_run(create_fixture()),
    columns_follow_the_source_in_any_database(create_fixture()),
    tables_of_others_and_steps_are_refused(create_fixture()),
    an_expression_that_overflows_stops_the_run(create_fixture()),
    a_column_that_a_failed_batch_left_behind_is_not_used(create_fixture()),
    a_warehouse_remembers_its_cluster(Numbers::new("")),
    the_sql_for_a_cluster_parses(Database::new()),
);

fn create_fixture() -> TestFixture {
    TestFixture::new(DatabaseKind::Postgres, DatabaseKind::ClickHouse)
}

fn build_column(name: &str) -> Column {
    Column { nullable: false, ..ClickHouseDialect.map_column(&Column::new(name, Type::Int64), true) }
}

fn commit_statements(warehouse: &mut dyn Warehouse, statements: &[Statement]) {
    warehouse.begin_write().unwrap();
    warehouse.execute_statements(statements).unwrap();
    warehouse.commit_transaction().unwrap();
}

/// A database with one table, `numbers (sk, id, n)`.
struct Numbers {
    database: Database,
    table: TableName,
}

impl Numbers {
    fn new(options: &str) -> Self {
        let mut database = Database::new();
        database.url += options;
        let table = TableName::new(&database.name, "numbers");
        let columns = vec![Column { identity: true, ..build_column("sk") }, build_column("id"), build_column("n")];
        commit_statements(
            &mut *database.open(None),
            &[Statement::CreateTable {
                table: table.clone(),
                kind: TableKind::Target,
                columns,
                key: vec!["id".into()],
            }],
        );
        Self { database, table }
    }

    fn insert(&self, ids: std::ops::Range<u32>) -> Statement {
        let select = format!("SELECT number, 0 FROM numbers({}, {})", ids.start, ids.len());
        Statement::Insert {
            table: self.table.clone(),
            columns: vec![build_column("id"), build_column("n")],
            query: Query::Native(select),
            joins: JoinHint::Scan,
        }
    }

    fn build_increment(&self) -> Statement {
        Statement::Update {
            table: self.table.clone(),
            from: None,
            set: vec![("n".into(), Expr::Native("t.n + 1".into()))],
            filter: Expr::TRUE,
        }
    }

    fn query_value(&self, sql: &str) -> String {
        self.database.query_records(sql).unwrap()[0].get_text(0).to_owned()
    }

    /// The count and the sum, as users see them.
    fn query_totals(&self) -> String {
        self.query_value("SELECT concat(count(), ' ', sum(n)) FROM numbers")
    }

    fn query_totals_through(&self, warehouse: &mut dyn Warehouse) -> String {
        let totals = Expr::Native("concat(COUNT(*), ' ', SUM(n))".into());
        let from = Select::scan(Select::scan_unaliased(&self.table).add_named_column("x", totals), TableAlias("c"));
        query_records(warehouse, &[("x", Type::TEXT)], &from).unwrap()[0].get_text(0).to_owned()
    }

    fn get_storage_table(&self) -> String {
        self.query_value("SELECT splitByChar(' ', comment)[5] FROM system.tables WHERE database = currentDatabase() AND name = 'numbers'")
    }
}

/// The loader evaluates statements itself if they compare the key's text with a constant, as those on its state do.
fn cached_rows_follow_commits_and_rollbacks(database: Database) {
    const T: TableAlias<'_> = TableAlias::TARGET;
    let table = TableName::new(&database.name, "counters");
    let columns = vec![ClickHouseDialect.map_column(&Column::new("owner", Type::TEXT), true), build_column("n")];
    let build_text = |text| Expr::literal(Value::Text(text), &columns[0]);
    let is_ours = T.named("owner").eq(build_text("shop"));
    let build_insert = |owner, n: i64| {
        let query = Query::Values(vec![vec![build_text(owner), n.into()]]);
        Statement::Insert { table: table.clone(), columns: columns.clone(), query, joins: JoinHint::Seek }
    };
    let build_update = |value: Expr, filter| Statement::Update {
        table: table.clone(),
        from: None,
        set: vec![("n".into(), value)],
        filter,
    };
    let read_numbers = |warehouse: &mut dyn Warehouse| {
        let rows = Select::scan(&table, T).add_filter(is_ours.clone());
        let records = query_records(warehouse, &[("n", Type::Int64)], &rows).unwrap();
        let mut numbers: Vec<i64> = records.iter().map(|record| record.parse(0).unwrap()).collect();
        numbers.sort_unstable();
        numbers
    };
    let (mut first, mut second) = (database.open(None), database.open(None));
    let key = vec!["owner".into()];
    let creation =
        Statement::CreateTable { table: table.clone(), kind: TableKind::State, columns: columns.clone(), key };
    commit_statements(&mut *first, &[creation, build_insert("shop", 1), build_insert("crm", 100)]);
    assert_eq!(read_numbers(&mut *first), [1]);
    commit_statements(&mut *second, &[build_insert("shop", 2)]);
    assert_eq!(read_numbers(&mut *first), [1, 2]);

    // The server evaluates the increment, between two statements that the loader does.
    let statements = [
        build_update(5.into(), is_ours.clone().and(T.named("n").eq(1))),
        build_update(Expr::Native("t.n + 10".into()), Expr::TRUE),
        Statement::Delete { table: table.clone(), from: None, filter: is_ours.clone().and(T.named("n").eq(12)) },
    ];
    first.begin_write().unwrap();
    assert_eq!(first.execute_statements(&statements).unwrap(), [1, 3, 1]);
    assert_eq!((read_numbers(&mut *first), read_numbers(&mut *second)), (vec![15], vec![1, 2]));
    first.roll_back_transaction().unwrap();
    assert_eq!(read_numbers(&mut *first), [1, 2]);
    commit_statements(&mut *first, &statements);
    assert_eq!(read_numbers(&mut *second), [15]);
    let total = database.query_records("SELECT concat(count(), ' ', sum(n)) FROM counters").unwrap();
    assert_eq!(total[0].get_text(0), "2 125");
}

fn a_batch_counts_only_once_it_has_committed(numbers: Numbers) {
    let (mut first, mut second) = (numbers.database.open(Some("shop")), numbers.database.open(Some("shop")));
    commit_statements(&mut *first, &[numbers.insert(0..2)]);
    first.begin_write().unwrap();
    assert_eq!(
        first
            .execute_statements(&[numbers.build_increment(), numbers.insert(2..3), numbers.build_increment()])
            .unwrap(),
        [2, 1, 3]
    );
    let local = if get_cluster_name().is_some() { "_local" } else { "" };
    numbers.database.query_records(&format!("OPTIMIZE TABLE {}{local} FINAL", numbers.get_storage_table())).unwrap();
    assert_eq!(
        [numbers.query_totals_through(&mut *first), numbers.query_totals_through(&mut *second), numbers.query_totals()],
        ["3 5", "2 0", "2 0"]
    );

    assert!(
        second.try_acquire_lock("shop").unwrap()
            && !numbers.database.open(Some("shop")).try_acquire_lock("shop").unwrap()
    );
    commit_statements(&mut *second, &[numbers.build_increment()]);
    first.execute_statements(&[numbers.insert(7..9)]).unwrap();
    assert_eq!(first.commit_transaction().unwrap_err().exit_code(), 5);
    assert_eq!(numbers.query_totals(), "2 2");

    second.begin_write().unwrap();
    second
        .execute_statements(&[
            numbers.build_increment(),
            Statement::DropTable { table: numbers.table.clone(), kind: TableKind::Target },
        ])
        .unwrap();
    second.roll_back_transaction().unwrap();
    commit_statements(&mut *second, &[numbers.build_increment()]);
    assert_eq!(numbers.query_totals(), "2 4");
}

fn writers_that_race_lose_no_commit_and_share_no_key(numbers: Numbers) {
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let (numbers, mut warehouse) = (&numbers, numbers.database.open(None));
            let ids = (0..4).map(move |round| writer * 100 + round * 10);
            scope.spawn(move || ids.for_each(|id| commit_statements(&mut *warehouse, &[numbers.insert(id..id + 3)])));
        }
    });
    assert_eq!(
        numbers.query_value("SELECT (count(), uniqExact(id), uniqExact(sk), max(sk)) FROM numbers"),
        "(48,48,48,48)"
    );
}

fn a_token_whose_row_a_crash_lost_blocks_nothing(numbers: Numbers) {
    let next = numbers.query_value("SELECT max(sequence) + 1 FROM nightload_commits");
    let layout = Layout { database: numbers.database.name.clone(), cluster: None };
    numbers.database.query_records(&layout.render_insert_commit(&format!("{next}.0"), "0, [], 0, ''")).unwrap();
    let backdate_commits = "ALTER TABLE nightload_commits UPDATE at = 0 WHERE 1 SETTINGS mutations_sync = 1";
    numbers.database.query_records(backdate_commits).unwrap();
    commit_statements(&mut *numbers.database.open(None), &[numbers.insert(0..2)]);
    assert_eq!(numbers.query_totals(), "2 0");
}

/// The view's look at the commit table is slowed down, and a row arrives meanwhile in a batch that counts.
fn a_view_lists_parts_only_after_it_has_read_the_commit(numbers: Numbers) {
    commit_statements(&mut *numbers.database.open(None), &[numbers.insert(0..1)]);
    let view = numbers
        .query_value("SELECT as_select FROM system.tables WHERE database = currentDatabase() AND name = 'numbers'");
    let slow = view.replace("(sequence, arrayPushFront", "(sequence + sleep(2), arrayPushFront");
    assert_ne!(slow, view);
    let late = format!(
        "INSERT INTO {0} SELECT * REPLACE (nightload_row + 1 AS nightload_row) FROM {0}",
        numbers.get_storage_table()
    );
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| numbers.query_value(&format!("SELECT count() FROM ({slow})")));
        std::thread::sleep(Duration::from_millis(300));
        numbers.database.query_records(&late).unwrap();
        assert_eq!(reader.join().unwrap(), "2");
    });
}

fn sweeps_delete_what_nobody_reads(numbers: Numbers) {
    let (mut loader, mut reader) = (numbers.database.open(Some("shop")), numbers.database.open(None));
    let stored = || numbers.query_value(&format!("SELECT count() FROM {}", numbers.get_storage_table()));
    let stores = || {
        numbers.query_value("SELECT count() FROM system.tables WHERE database = currentDatabase() AND match(name, '^nightload_rows_[0-9_]+$')")
    };
    let (table, columns) = (numbers.table.with_name("never"), vec![build_column("id")]);
    loader.begin_write().unwrap();
    loader
        .execute_statements(&[
            numbers.insert(0..7),
            Statement::CreateTable { table, kind: TableKind::Target, columns, key: vec!["id".into()] },
        ])
        .unwrap();
    loader.roll_back_transaction().unwrap();
    assert_eq!([stored(), stores()], ["7", "2"]);

    assert!(loader.try_acquire_lock("shop").unwrap());
    commit_statements(&mut *loader, &[numbers.insert(0..2000)]);
    reader.begin_read().unwrap();
    commit_statements(&mut *loader, &[numbers.build_increment()]);
    let nothing =
        [Statement::Delete { table: numbers.table.clone(), from: None, filter: Expr::Native("t.id < 0".into()) }];
    (0..4).for_each(|_| commit_statements(&mut *loader, &nothing));
    wait_until("the abandoned batch is gone", || [stored(), stores()] == ["6000", "1"]);
    assert_eq!([numbers.query_totals_through(&mut *reader), numbers.query_totals()], ["2000 0", "2000 2000"]);

    drop(reader);
    wait_until("only live rows are stored", || {
        commit_statements(&mut *loader, &nothing);
        assert_eq!(numbers.query_totals(), "2000 2000");
        stored() == "2000"
    });
}

fn a_loader_that_hung_cannot_commit(fixture: TestFixture) {
    load_items_table(&fixture, "history = true");
    fixture.edit_package(&fixture.warehouse.url, &format!("{}?lease=1s", fixture.warehouse.url));
    let versions = || fixture.warehouse.query_rows("SELECT qty FROM items WHERE id = 1 ORDER BY valid_from");
    let follower = fixture.spawn("run --follow");
    fixture.source.execute("UPDATE items SET qty = 11 WHERE id = 1");
    wait_until("the follower loads", || versions().len() == 2);
    follower.signal("STOP");
    // The source will not serve two loaders, so the one that takes over is the test.
    let mut new_owner =
        WarehouseSession::connect(&Package::read(&fixture.get_package_path(), REGISTRY).unwrap()).unwrap();
    wait_until("the lease has run out", || new_owner.try_acquire_lock("shop").unwrap());
    fixture.source.execute("UPDATE items SET qty = 12 WHERE id = 1");
    follower.signal("CONT");
    follower.wait().expect_exit(5, &["another process"]);
    assert_eq!(versions(), ["10", "11"]);
    drop(new_owner);
    fixture.run_load();
    assert_eq!(versions(), ["10", "11", "12"]);
}

fn each_type_arrives_exactly_or_stops_the_run(fixture: TestFixture) {
    let (wide, long) = (format!("-{}.{}1", "9".repeat(46), "0".repeat(29)), "9".repeat(90));
    // The source's type, a value, the warehouse's type, and the value there if it reads otherwise.
    let cases = [
        ("boolean", "true", "Bool", ""),
        ("smallint", "-32768", "Int16", ""),
        ("bigint", "9223372036854775807", "Int64", ""),
        ("real", "NaN", "Float32", "nan"),
        ("double precision", "0.30000000000000004", "Float64", ""),
        ("numeric(9,2)", "-1234567.89", "Decimal(9, 2)", ""),
        ("numeric(18,18)", "0.000000000000000001", "Decimal(18, 18)", ""),
        ("numeric(38,0)", &"9".repeat(38), "Decimal(38, 0)", ""),
        ("numeric", &wide, "Decimal(76, 30)", ""),
        ("numeric(90,0)", &long, "String", ""),
        ("text", &"ᴺ\\N?{a}\n".repeat(30), "String", ""),
        ("bytea", "\\x00ff", "String", "00FF"),
        ("date", "0001-01-01", "Date32", ""),
        ("date", "9999-12-31", "Date32", ""),
        ("time", "23:59:59.5", "String", ""),
        ("timestamp(3)", "1899-12-31 23:59:59.999", "DateTime64(3, 'UTC')", ""),
        ("timestamptz", "9999-12-31 23:59:59.999999+01", "DateTime64(6, 'UTC')", "9999-12-31 22:59:59.999999"),
        ("uuid", "00112233-4455-6677-8899-aabbccddeeff", "UUID", ""),
        ("int[]", "{1,NULL}", "String", ""),
    ];
    let join_cases =
        |format_case: &dyn Fn(usize) -> String| (0..cases.len()).map(format_case).collect::<Vec<_>>().join(", ");
    let values = join_cases(&|index| format!("'{}'", cases[index].1));
    fixture.source.execute(&format!(
        "CREATE TABLE kinds (id int PRIMARY KEY, {}); INSERT INTO kinds VALUES (1, {values}); INSERT INTO kinds VALUES (2), (3)",
        join_cases(&|index| format!("c{index} {}", cases[index].0))
    ));
    fixture.write_package("[[table]]\nsource = 'kinds'\nhistory = true");
    fixture.run_load();
    fixture
        .source
        .execute(&format!("UPDATE kinds SET ({}) = ({values}) WHERE id < 3", join_cases(&|index| format!("c{index}"))));
    fixture.run_load();
    fixture.assert_verified();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM kinds ORDER BY id"), ["1", "2", "2", "3"]);
    let select_list = join_cases(&|index| {
        format!(
            "toTypeName(c{index}), concat('=', {}(c{index}))",
            if cases[index].0 == "bytea" { "hex" } else { "toString" }
        )
    });
    let expected =
        cases.map(|(_, given, ty, read)| format!("Nullable({ty})|={}", if read.is_empty() { given } else { read }));
    assert_eq!(
        fixture.warehouse.query_rows(&format!("SELECT {select_list} FROM kinds WHERE id < 3 AND is_current")),
        vec![expected.join("|"); 2]
    );

    for (index, (ty, value)) in
        [("numeric(9,2)", "NaN"), ("numeric", "1e-31"), ("date", "10000-01-01"), ("timestamp", "-infinity")]
            .iter()
            .enumerate()
    {
        fixture.source.execute(&format!(
            "CREATE TABLE odd{index} (id int PRIMARY KEY, v {ty}); INSERT INTO odd{index} VALUES (7, '{value}')"
        ));
        fixture.write_copy_package(&[&format!("odd{index}")]);
        fixture.expect_exit("run", 2, &["(id=7)", "column `v`", "does not fit"]);
        assert!(!fixture.warehouse.has_table(&format!("odd{index}")));
    }
}

fn columns_follow_the_source_in_any_database(fixture: TestFixture) {
    let other = Database::new();
    let table = format!("{}.items", other.name);
    load_items_table(&fixture, &format!("target = '{table}'\nkind = 'dimension'\nsurrogate_key = 'sk'"));
    fixture.source.execute("ALTER TABLE items ALTER id TYPE bigint");
    fixture.source.execute("INSERT INTO items VALUES (5000000000, 'big', 1); DELETE FROM items WHERE id = 2");
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows(&format!("SELECT sk, id, is_deleted FROM {table} ORDER BY id")),
        ["1|1|0", "2|2|1", "3|3|0", "4|5000000000|0"]
    );
    fixture.edit_package("kind = 'dimension'", "kind = 'dimension'\nwhere = '''CAST(qty AS String) != 'a\\\\b' '''");
    fixture.run_load();
    fixture.assert_verified();
}

fn tables_of_others_and_steps_are_refused(fixture: TestFixture) {
    fixture.warehouse.execute("CREATE TABLE theirs ENGINE = MergeTree ORDER BY id AS SELECT 7 AS id");
    load_items_table(&fixture, "");
    fixture.edit_package("source = 'items'", "source = 'items'\ntarget = 'theirs'");
    fixture.expect_exit("run", 2, &["theirs exists", "another `target`"]);
    fixture.edit_package("target = 'theirs'", "after = 'SELECT 1'");
    fixture.expect_exit("run", 2, &["nightload.toml:", "would count twice"]);
    assert_eq!((fixture.warehouse.query_value("SELECT id FROM theirs"), query_items(&fixture).len()), ("7".into(), 3));
    fixture.edit_package("after = 'SELECT 1'", "");
    fixture.edit_package("[warehouse]", "[warehouse]\ncluster = 'nowhere' # ");
    fixture.expect_exit("run", 2, &["no cluster `nowhere`"]);
}

fn an_expression_that_overflows_stops_the_run(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE t (id int PRIMARY KEY, price numeric, n bigint, label text, day date,
             small bigint DEFAULT 5, large bigint DEFAULT 6);
         INSERT INTO t VALUES (1, 2.5, 4, '7', '2020-01-01'), (2, NULL, 0, NULL, NULL)",
    );
    fixture.write_package(
        "[[table]]\nsource = 't'\n[table.select]\nid = 'id'\na = 'price * price'\nb = 'n * n - 1'\nc = 'CAST(label AS Int32)'\n\
         d = 'day + INTERVAL 1 DAY'\ne = 'CASE WHEN n <> 0 THEN round(price / n, 1 + 1) END'\n\
         f = 'toInt16(small)'\ng = 'multiply(large, large + 1)'\nh = 'toDate(day)'",
    );
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT a, b, c, d, e FROM t ORDER BY id"),
        ["6.25|15|7|2020-01-02|0.63", "NULL|-1|NULL|NULL|NULL"]
    );
    for (column, value) in
        [("price", "300000000"), ("n", "5000000000"), ("label", "'abc'"), ("small", "70000"), ("large", "5000000000")]
    {
        fixture.source.execute(&format!("UPDATE t SET {column} = {value} WHERE id = 1"));
        fixture.expect_exit("run", 2, &["overflows its type, or cannot be cast"]);
        fixture.source.execute(&format!("UPDATE t SET {column} = '3' WHERE id = 1"));
        fixture.run_load();
    }
    assert_eq!(fixture.warehouse.query_value("SELECT f, g, h FROM t WHERE id = 1"), "3|12|2020-01-01");
    fixture.assert_verified();
    fixture.source.execute("UPDATE t SET day = '1900-01-01' WHERE id = 1");
    fixture.expect_exit("run", 2, &["VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE"]);
}

fn a_column_that_a_failed_batch_left_behind_is_not_used(fixture: TestFixture) {
    load_items_table(&fixture, "");
    let crate::database::Backend::ClickHouse(database) = &fixture.warehouse.backend else { panic!("not ClickHouse") };
    let mut failing = database.open(None);
    failing.begin_write().unwrap();
    let column = Column { default: Some("9".into()), ..build_column("extra") };
    failing
        .execute_statements(&[Statement::AddColumn {
            table: TableName::new(&database.name, "items"),
            kind: TableKind::Target,
            column,
        }])
        .unwrap();
    failing.roll_back_transaction().unwrap();
    fixture.source.execute("ALTER TABLE items ADD extra text; UPDATE items SET extra = 'x' WHERE id = 1");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT extra FROM items ORDER BY id"), ["x", "NULL", "NULL"]);
}

fn a_warehouse_remembers_its_cluster(numbers: Numbers) {
    let edit = "UPDATE state = replaceRegexpOne(state, '\"cluster\":[^,]*', '\"cluster\":\"other\"') WHERE 1";
    numbers
        .database
        .query_records(&format!("ALTER TABLE nightload_commits {edit} SETTINGS mutations_sync = 1"))
        .unwrap();
    let error = numbers.database.open(None).begin_write().unwrap_err();
    assert_eq!(error.remedy.unwrap(), "set cluster = \"other\" under [warehouse]");
}

fn build_cluster_sql() -> Vec<String> {
    let layout = Layout { database: "mart".into(), cluster: Some(Cluster { name: "main".into(), server_count: 4 }) };
    let (store, columns) = ("nightload_rows_2_1", [build_column("id"), build_column("n")]);
    let own = [layout.render_create_database("mart"), layout.render_create_leases(), layout.render_create_commits()];
    let others = [layout.render_view_query(store, &columns), layout.render_insert_commit("3.0", "3, [2], 99, '{}'")];
    let changes = layout.render_table_commands("ALTER TABLE", store, "ADD COLUMN `more` String");
    [own.to_vec(), layout.render_create_backing_table(store, &columns, &["id".into()]), changes, others.to_vec()]
        .concat()
}

/// chdb has no Keeper, so it can only parse the `Replicated` engines and `ON CLUSTER`.
fn the_sql_for_a_cluster_parses(database: Database) {
    for sql in build_cluster_sql() {
        database.query_records(&format!("SELECT formatQuery({})", quote_text(&sql))).unwrap();
    }
    insta::assert_snapshot!("cluster", build_cluster_sql().join(";\n\n"));
}
