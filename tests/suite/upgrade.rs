//! The current binary continues from the state that each release stored: no copy, no gap, no lost key or version.

use crate::database::DatabaseKind::{ClickHouse, Postgres, SqlServer, Sqlite};
use crate::fixture::{TestFixture, build_inserts, format_row_counts};
use crate::release::{Release, for_each_release};

/// Runs `test` against each release, for each listed pair of source and warehouse.
macro_rules! upgrade_tests {
    ($test:ident: $($(#[ignore = $reason:tt])? $pair:ident($source:expr, $warehouse:expr)),+ $(,)?) => {
        mod $test {
            use super::*;
            $(#[test]
            $(#[ignore = $reason])?
            fn $pair() {
                for_each_release(|release| super::$test(release, TestFixture::new($source, $warehouse)));
            })+
        }
    };
}

upgrade_tests!(star_schema_continues_without_a_copy:
    postgres_to_postgres(Postgres, Postgres),
    postgres_to_clickhouse(Postgres, ClickHouse),
    sqlite_to_sqlite(Sqlite, Sqlite),
    sqlserver_to_postgres(SqlServer, Postgres),
    sqlserver_to_sqlserver(SqlServer, SqlServer),
);
upgrade_tests!(adopted_table_keeps_its_keys_and_versions:
    postgres_to_postgres(Postgres, Postgres),
    sqlite_to_sqlite(Sqlite, Sqlite),
    sqlserver_to_sqlserver(SqlServer, SqlServer),
);
upgrade_tests!(interrupted_first_load_resumes:
    postgres_to_postgres(Postgres, Postgres),
    #[ignore = "slow"] postgres_to_clickhouse(Postgres, ClickHouse),
    sqlite_to_sqlite(Sqlite, Sqlite),
    sqlserver_to_postgres(SqlServer, Postgres),
    sqlserver_to_sqlserver(SqlServer, SqlServer),
);
upgrade_tests!(partly_copied_table_resumes_at_its_next_chunk: postgres_to_postgres(Postgres, Postgres));
upgrade_tests!(case_insensitive_keys_still_match:
    sqlite_to_postgres(Sqlite, Postgres),
    sqlite_to_sqlite(Sqlite, Sqlite),
    #[ignore = "slow"] sqlserver_to_clickhouse(SqlServer, ClickHouse),
    sqlserver_to_postgres(SqlServer, Postgres),
    sqlserver_to_sqlite(SqlServer, Sqlite),
    sqlserver_to_sqlserver(SqlServer, SqlServer),
);
upgrade_tests!(datetime2_stays_a_text_column: sqlserver_to_postgres(SqlServer, Postgres));

fn query_each(fixture: &TestFixture, queries: &[&str]) -> Vec<Vec<String>> {
    queries.iter().map(|query| fixture.warehouse.query_rows(query)).collect()
}

/// Runs the current binary, and returns the counts of the tables that it wrote.
#[track_caller]
fn load_without_copy(fixture: &TestFixture) -> Vec<String> {
    let outcome = fixture.run_command("run --json").expect_exit(0, &[]);
    assert!(!outcome.stderr.contains("copying"), "{}", outcome.stderr);
    format_row_counts(&outcome.parse_json()).into_iter().filter(|line| !line.ends_with(" 0 0 0")).collect()
}

const STAR_SOURCE: &str = "
    CREATE TABLE customers (id int PRIMARY KEY, city varchar(20));
    CREATE TABLE orders (id int PRIMARY KEY, customer int, at {time}, amount int);
    CREATE TABLE products (id int PRIMARY KEY, price int);
    CREATE TABLE readings (id int PRIMARY KEY, amount int, at {time});
    INSERT INTO customers VALUES (1, 'oslo'), (2, 'bern'), (3, 'riga');
    INSERT INTO orders VALUES (1, 1, '2020-01-01', 10), (2, 1, '2099-01-01', 20), (3, 9, '2020-01-01', 30),
        (4, 2, '2020-01-01', 40), (5, NULL, NULL, 50);
    INSERT INTO products VALUES (1, 100), (2, 200);
    INSERT INTO readings VALUES (1, 1, '2019-01-01 10:00:00'), (2, 2, '2020-01-01 10:00:00')";

const STAR_PACKAGE: &str = "
[[table]]
source = 'customers'
kind = 'dimension'
columns = { run_id = 'run_id' }
surrogate_key = 'sk'
history = true
[[table]]
source = 'products'
kind = 'dimension'
surrogate_key = 'sk'
history = true
[[table]]
source = 'orders'
kind = 'fact'
columns = { run_id = 'run_id' }
surrogate_key = 'sk'
deletes = 'soft'
lookup.then_sk = { dimension = 'customers', on = ['customer'], at = 'at' }
lookup.now_sk = { dimension = 'customers', on = ['customer'], current = true }
[[table]]
source = 'orders'
target = 'sales'
columns = { run_id = 'run_id' }
join.c = { source = 'customers', on = ['customer'], at = 'at' }
where = 't.amount > 0'
select = { id = 't.id', city = 'c.city', amount = 't.amount' }
[[table]]
source = 'readings'
capture = 'timestamp'
cursor = 'at'
columns = { run_id = 'run_id' }
";

const STAR_QUERIES: [&str; 4] = [
    "SELECT sk, id, city, valid_from, valid_to, is_current, is_deleted, is_inferred, run_id FROM customers ORDER BY sk",
    "SELECT sk, id, then_sk, now_sk, amount, is_deleted, run_id FROM orders ORDER BY sk",
    "SELECT id, city, amount, run_id FROM sales ORDER BY id",
    "SELECT id, amount, run_id FROM readings ORDER BY id",
];

/// A copy or reconciliation overwrites these values, so one that logs nothing is detected too.
fn set_canary_values(fixture: &TestFixture, offset: i32) {
    for (table, id, amount) in [("orders", 5, 50), ("sales", 5, 50), ("readings", 1, 1)] {
        fixture.warehouse.execute(&format!("UPDATE {table} SET amount = {} WHERE id = {id}", amount + offset));
    }
}

fn star_schema_continues_without_a_copy(release: &Release, fixture: TestFixture) {
    fixture.source.execute(STAR_SOURCE);
    fixture.write_package(STAR_PACKAGE);
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    release.load(&fixture);
    fixture.source.execute("UPDATE customers SET city = 'rome' WHERE id = 1");
    fixture.source.execute("DELETE FROM customers WHERE id = 3; DELETE FROM orders WHERE id = 4");
    release.load(&fixture);
    // These changes are captured before the upgrade, and loaded after it.
    fixture.source.execute("UPDATE products SET price = 101 WHERE id = 1");
    fixture.source.execute("UPDATE products SET price = 102 WHERE id = 1");
    set_canary_values(&fixture, 1000);
    let stored = query_each(&fixture, &STAR_QUERIES);
    let version_query = "SELECT sk, id, valid_from FROM customers ORDER BY sk";
    let stored_versions = fixture.warehouse.query_rows(version_query);

    assert_eq!(fixture.run_json("status")["state"], "ok");
    fixture.run_command("check").expect_exit(0, &[]);
    let written = load_without_copy(&fixture);
    assert!(written.iter().all(|line| line.starts_with("products ")), "{written:?}");
    assert_eq!(query_each(&fixture, &STAR_QUERIES), stored);
    let prices = fixture.warehouse.query_rows("SELECT price FROM products WHERE id = 1 ORDER BY valid_from");
    assert_eq!(prices, ["100", "101", "102"]);
    set_canary_values(&fixture, 0);

    fixture.source.execute("UPDATE customers SET city = 'kyiv' WHERE id = 1");
    fixture.source.execute(
        "INSERT INTO customers VALUES (9, 'lima'); UPDATE orders SET amount = 11 WHERE id = 1;
         INSERT INTO orders VALUES (6, 1, '2021-01-01', 60); INSERT INTO readings VALUES (3, 3, '2099-01-01 10:00:00')",
    );
    load_without_copy(&fixture);
    assert_eq!(fixture.warehouse.query_rows(version_query)[..stored_versions.len()], stored_versions);
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, city, is_current, is_deleted FROM customers ORDER BY id, valid_from"),
        ["1|oslo|0|0", "1|rome|0|0", "1|kyiv|1|0", "2|bern|1|0", "3|riga|0|0", "3|riga|1|1", "9|lima|1|0"]
    );
    let star_join = "SELECT o.id, a.city, b.city, o.is_deleted FROM orders o
        JOIN customers a ON a.sk = o.then_sk JOIN customers b ON b.sk = o.now_sk ORDER BY o.id";
    assert_eq!(
        fixture.warehouse.query_rows(star_join),
        ["1|oslo|kyiv|0", "2|kyiv|kyiv|0", "3|lima|lima|0", "4|bern|bern|1", "6|oslo|kyiv|0"]
    );
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, city, amount FROM sales WHERE id <> 3 ORDER BY id"),
        ["1|oslo|11", "2|kyiv|20", "5|NULL|50", "6|oslo|60"]
    );
    assert_eq!(fixture.warehouse.query_rows("SELECT amount FROM readings ORDER BY id"), ["1", "2", "3"]);
    fixture.run_json("verify");
}

fn adopted_table_keeps_its_keys_and_versions(release: &Release, fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, name varchar(20)); INSERT INTO customers VALUES (1, 'ann'), (2, 'bob')",
    );
    fixture.warehouse.execute(
        "CREATE TABLE dim (sk {identity}, id int NOT NULL, name varchar(50), starts {time} NOT NULL, ends {time} NOT NULL,
             note varchar(9) NOT NULL DEFAULT 'kept');
         INSERT INTO dim (id, name, starts, ends) VALUES (0, 'unknown', '2013-01-01', '9999-12-31'),
             (1, 'anna', '2013-01-01', '2015-01-01'), (1, 'ann', '2015-01-01', '9999-12-31')",
    );
    fixture.write_package(
        "[[table]]\nsource = 'customers'\ntarget = 'dim'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         open_until = 9999-12-31\nkeep = 'id = 0'\ncolumns = { valid_from = 'starts', valid_to = 'ends', is_current = false }",
    );
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    release.load(&fixture);
    let version_query = "SELECT sk, id, name, starts, note FROM dim ORDER BY sk";
    let stored_versions = fixture.warehouse.query_rows(version_query);
    assert_eq!(stored_versions.len(), 4);

    assert_eq!(load_without_copy(&fixture), [""; 0]);
    fixture.source.execute("UPDATE customers SET name = 'anne' WHERE id = 1");
    load_without_copy(&fixture);
    assert_eq!(fixture.warehouse.query_rows(version_query)[..4], stored_versions);
    let open_versions = fixture.warehouse.query_rows("SELECT name FROM dim WHERE ends > '9000-01-01' ORDER BY id");
    assert_eq!(open_versions, ["unknown", "anne", "bob"]);
    fixture.assert_verified();
}

/// Tables are copied from the largest to the smallest, so a NULL key stops the release between `large` and `small`.
fn interrupted_first_load_resumes(release: &Release, fixture: TestFixture) {
    for (table, row_count) in [("large", 40), ("invalid", 20), ("small", 3)] {
        fixture.source.execute(&format!("CREATE TABLE {table} (id int PRIMARY KEY, amount int)"));
        fixture.source.execute(&build_inserts(table, 0..row_count, |id| format!("{id}, {id}")));
    }
    fixture.source.execute("UPDATE invalid SET amount = NULL WHERE id = 7");
    if fixture.source.kind != SqlServer {
        fixture.source.execute("ANALYZE");
    }
    fixture.write_package(
        "[[table]]\nsource = 'large'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         [[table]]\nsource = 'invalid'\ncapture = 'full'\nkey = 'amount'\n[[table]]\nsource = 'small'",
    );
    let failed = release.run_command(&fixture, "run");
    assert!(failed.code != Some(0) && failed.stderr.contains("NULL"), "{failed:?}");
    let chunk_query = "SELECT done FROM nightload_chunks WHERE chunk >= 0 ORDER BY done";
    assert_eq!(fixture.warehouse.query_rows(chunk_query), ["0", "0", "1"]);

    fixture.source.execute("UPDATE invalid SET amount = 7 WHERE id = 7; UPDATE large SET amount = 100 WHERE id = 1");
    fixture.source.execute("DELETE FROM large WHERE id = 2; INSERT INTO small VALUES (3, 3)");
    fixture.run_command("run").expect_exit(0, &["large: 0 chunks are left", "small: 1 chunks are left"]);
    for table in ["large", "invalid", "small"] {
        let query = format!("SELECT id, amount FROM {table} ORDER BY id");
        assert_eq!(fixture.warehouse.query_rows(&query), fixture.source.query_rows(&query));
    }
    fixture.assert_verified();
}

fn partly_copied_table_resumes_at_its_next_chunk(release: &Release, fixture: TestFixture) {
    // Each row fills a page, so the table has several chunks.
    fixture.source.execute(
        "CREATE TABLE first (id int PRIMARY KEY);
         CREATE TABLE items (id int PRIMARY KEY, padding text, amount int) WITH (fillfactor = 10);
         INSERT INTO items SELECT n, repeat('x', 500), 0 FROM generate_series(1, 4600) AS n",
    );
    fixture.write_copy_package(&["first"]);
    release.load(&fixture);
    fixture.warehouse.execute("ALTER TABLE nightload_chunks ADD CONSTRAINT fail_chunk CHECK (done = 0 OR chunk <> 1)");
    fixture.write_copy_package(&["first", "items"]);
    release.run_command(&fixture, "run").expect_exit(1, &["fail_chunk"]);
    fixture.warehouse.execute("ALTER TABLE nightload_chunks DROP CONSTRAINT fail_chunk");
    assert_eq!(fixture.warehouse.query_value("SELECT done FROM nightload_chunks WHERE chunk = 0"), "1");
    let pending_count =
        fixture.warehouse.query_value("SELECT COUNT(*) FROM nightload_chunks WHERE chunk > 0 AND done = 0");

    fixture.source.execute("UPDATE items SET amount = 1 WHERE id % 700 = 1; DELETE FROM items WHERE id % 500 = 2");
    fixture.run_command("run").expect_exit(0, &[&format!("items: {pending_count} chunks are left")]);
    let query = "SELECT id, amount FROM items ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(query), fixture.source.query_rows(query));
}

fn case_insensitive_keys_still_match(release: &Release, fixture: TestFixture) {
    let collation = match fixture.source.kind {
        Sqlite => "NOCASE",
        _ => "Latin1_General_CI_AS",
    };
    fixture.source.execute(&format!(
        "CREATE TABLE shops (code varchar(9) COLLATE {collation} PRIMARY KEY, city varchar(9));
         CREATE TABLE sales (id int PRIMARY KEY, shop varchar(9) COLLATE {collation});
         INSERT INTO shops VALUES ('Ab', 'oslo'), ('Cd', 'bern'); INSERT INTO sales VALUES (1, 'ab'), (2, 'CD'), (3, 'ef')"
    ));
    fixture.write_package(
        "[[table]]\nsource = 'shops'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = ['city']\n\
         [[table]]\nsource = 'sales'\nlookup.shop_sk = { dimension = 'shops', on = ['shop'], current = true }\n\
         [[table]]\nsource = 'sales'\ntarget = 'wide'\njoin.s = { source = 'shops', on = ['shop'] }\n\
         select = { id = 't.id', city = 's.city' }",
    );
    release.load(&fixture);
    fixture.source.execute("UPDATE shops SET city = 'rome' WHERE code = 'ab'");
    release.load(&fixture);
    let queries =
        ["SELECT sk, code, city, valid_from FROM shops ORDER BY sk", "SELECT id, shop_sk FROM sales ORDER BY id"];
    let stored = query_each(&fixture, &queries);

    load_without_copy(&fixture);
    assert_eq!(query_each(&fixture, &queries), stored);
    fixture.source.execute(
        "UPDATE shops SET city = 'kyiv' WHERE code = 'cd'; INSERT INTO shops VALUES ('EF', 'lima');
         INSERT INTO sales VALUES (4, 'AB')",
    );
    load_without_copy(&fixture);
    let expected =
        fixture.source.query_rows("SELECT f.id, d.city FROM sales f JOIN shops d ON d.code = f.shop ORDER BY f.id");
    assert_eq!(expected.len(), 4);
    let star_join = "SELECT f.id, d.city FROM sales f JOIN shops d ON d.sk = f.shop_sk ORDER BY f.id";
    assert_eq!(fixture.warehouse.query_rows(star_join), expected);
    assert_eq!(fixture.warehouse.query_rows("SELECT id, city FROM wide ORDER BY id"), expected);
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM shops"), "5");
    fixture.assert_verified();
}

fn datetime2_stays_a_text_column(release: &Release, fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE events (id int PRIMARY KEY, at datetime2(7)); INSERT events VALUES (1, '2020-01-02 03:04:05.1234567')",
    );
    fixture.write_package(
        "[[table]]\nsource = 'events'\nhistory = true\n\
         [[table]]\nsource = 'events'\ntarget = 'derived'\nselect = { id = 't.id', at = 't.at' }",
    );
    release.load(&fixture);
    let column_query = "SELECT table_name, column_name, data_type FROM information_schema.columns
        WHERE table_name IN ('events', 'derived') AND column_name LIKE 'at%' ORDER BY 1, 2";
    let text_columns = ["derived|at|text", "events|at|text"];
    assert_eq!(fixture.warehouse.query_rows(column_query), text_columns);

    assert_eq!(load_without_copy(&fixture), [""; 0]);
    fixture.source.execute("UPDATE events SET at = '2020-01-02 03:04:05.1234568'");
    load_without_copy(&fixture);
    assert_eq!(fixture.warehouse.query_rows(column_query), text_columns);
    let versions = fixture.warehouse.query_exact_values("SELECT at FROM events ORDER BY valid_from");
    assert_eq!(versions, ["2020-01-02 03:04:05.1234567", "2020-01-02 03:04:05.1234568"]);
    assert_eq!(fixture.warehouse.query_exact_values("SELECT at FROM derived"), ["2020-01-02 03:04:05.1234568"]);
    fixture.assert_verified();
}
