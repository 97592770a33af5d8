//! Values that the warehouse cannot store, and rows for which an expression fails.

use crate::database::DatabaseKind::{self, ClickHouse, Postgres, SqlServer, Sqlite};
use crate::database::{Backend, Database};
use crate::fixture::{TestFixture, build_inserts, generate_noise, wait_until};

macro_rules! on_each_warehouse {
    ($($scenario:ident),+) => {$(
        mod $scenario {
            use crate::database::DatabaseKind::*;
            conformance!(@pairs $scenario:
                sqlite_to_sqlite(Sqlite, Sqlite),
                postgres_to_postgres(Postgres, Postgres),
                postgres_to_sqlserver(Postgres, SqlServer),
                #[ignore = "slow"] postgres_to_clickhouse(Postgres, ClickHouse)
            );
        }
    )+};
}

on_each_warehouse!(a_failing_expression_costs_only_its_own_version, a_first_load_and_a_poll_name_the_failing_row);

const HISTORY: &str = "kind = 'dimension'\nhistory = true\n";

/// Commits each statement in a transaction of its own.
pub fn commit_each(fixture: &TestFixture, statements: &[&str]) {
    statements.iter().for_each(|statement| fixture.source.execute(statement));
}

fn list_rejects(fixture: &TestFixture) -> Vec<String> {
    fixture
        .warehouse
        .query_rows(r#"SELECT package, target, "key", "column" FROM nightload_rejects ORDER BY committed_at"#)
}

fn list_versions(fixture: &TestFixture, columns: &str) -> Vec<String> {
    fixture.warehouse.query_rows(&format!("SELECT id, {columns} FROM sites ORDER BY id, valid_from"))
}

/// An expression that reads `t.zip` as a number, and fails for 'N/A'.
pub fn get_zip_cast(warehouse: DatabaseKind) -> &'static str {
    match warehouse {
        Sqlite => "CAST(json(t.zip) AS int)",
        ClickHouse => "CAST(t.zip AS Int32)",
        _ => "CAST(t.zip AS int)",
    }
}

fn create_sites(fixture: &TestFixture, top_level_keys: &str, table_keys: &str) {
    fixture.source.execute(
        "CREATE TABLE sites (id int PRIMARY KEY, zip varchar(9)); INSERT INTO sites VALUES (1, '10'), (2, '20'), (3, '30')",
    );
    let cast = get_zip_cast(fixture.warehouse.kind);
    fixture.write_package(&format!(
        "{top_level_keys}\n[[table]]\nsource = 'sites'\n{table_keys}\n[table.select]\nid = 't.id'\ncode = '{cast}'"
    ));
}

fn a_failing_expression_costs_only_its_own_version(fixture: TestFixture) {
    create_sites(&fixture, "", HISTORY);
    fixture.run_load();
    commit_each(
        &fixture,
        &[
            "UPDATE sites SET zip = '21' WHERE id = 2",
            "UPDATE sites SET zip = 'N/A' WHERE id = 1",
            "UPDATE sites SET zip = '22' WHERE id = 2",
        ],
    );
    for command in ["run", "reload"] {
        fixture.expect_exit(command, 2, &["sites", "(id=1)", "column `code`", "remedy"]);
    }
    let status = fixture.run_json("status");
    assert_eq!(status["state"], "failed");
    assert!(status["problem"].as_str().unwrap().contains("(id=1)"), "{status}");
    assert_eq!(list_rejects(&fixture), [""; 0]);

    fixture.source.execute("UPDATE sites SET zip = '11' WHERE id = 1");
    fixture.run_load();
    assert_eq!(list_versions(&fixture, "code"), ["1|10", "1|11", "2|20", "2|21", "2|22", "3|30"]);
    assert_eq!(list_rejects(&fixture), ["shop|sites|(id=1)|code"]);
    assert_eq!(fixture.run_json("status")["state"], "ok");
    fixture.assert_verified();
}

fn a_first_load_and_a_poll_name_the_failing_row(fixture: TestFixture) {
    create_sites(&fixture, "", "capture = 'full'");
    for id in [2, 3] {
        fixture.source.execute(&format!("UPDATE sites SET zip = 'N/A' WHERE id = {id}"));
        fixture.expect_exit("run", 2, &["sites", &format!("(id={id})"), "column `code`"]);
        fixture.source.execute(&format!("UPDATE sites SET zip = '7' WHERE id = {id}"));
        fixture.run_load();
    }
    assert_eq!(fixture.warehouse.query_rows("SELECT code FROM sites ORDER BY id"), ["10", "7", "7"]);
}

#[test]
fn a_follower_passes_replaced_rows_across_batches() {
    for table_keys in [HISTORY, "deletes = 'soft'"] {
        let fixture = TestFixture::postgres();
        create_sites(&fixture, "memory = '128KiB'", table_keys);
        fixture.run_load();
        commit_each(
            &fixture,
            &[
                "UPDATE sites SET zip = '31' WHERE id = 3",
                "UPDATE sites SET zip = 'N/A' WHERE id = 3",
                "UPDATE sites SET zip = 'N/A' WHERE id = 1",
                &build_inserts("sites", 100..1100, |id| format!("{id}, '5'")),
                "DELETE FROM sites WHERE id = 3",
                &build_inserts("sites", 2000..3000, |id| format!("{id}, '5'")),
                "UPDATE sites SET zip = '11' WHERE id = 1",
            ],
        );
        let mut follower = fixture.spawn("run --follow");
        wait_until("the correction is loaded", || {
            follower.has_ended() || fixture.warehouse.query_value("SELECT COUNT(*) FROM sites WHERE code = 11") == "1"
        });
        assert_eq!(list_rejects(&fixture), ["shop|sites|(id=3)|code", "shop|sites|(id=1)|code"]);
        let rows =
            fixture.warehouse.query_rows("SELECT id, code, is_deleted FROM sites WHERE id IN (1, 3) ORDER BY 1, 2, 3");
        if table_keys == HISTORY {
            assert_eq!(rows, ["1|10|0", "1|11|0", "3|30|0", "3|31|0", "3|31|1"]);
        } else {
            assert_eq!(rows, ["1|11|0", "3|31|1"]);
        }
        assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM sites WHERE code = 5"), "2000");

        fixture.source.execute("UPDATE sites SET zip = 'N/A' WHERE id = 2");
        follower.wait().expect_exit(2, &["(id=2)", "column `code`"]);
    }
}

#[test]
fn a_division_by_a_joined_zero_names_each_row_until_the_parent_is_corrected() {
    for capture in ["cdc", "full"] {
        let fixture = TestFixture::postgres();
        fixture.source.execute(
            "CREATE TABLE packs (id int PRIMARY KEY, size int); INSERT INTO packs VALUES (1, 2), (2, 0);
             CREATE TABLE sales (id int PRIMARY KEY, pack int, qty int); INSERT INTO sales VALUES (1, 1, 8)",
        );
        fixture.write_package(&format!(
            "[[table]]\nsource = 'packs'\ncapture = '{capture}'\n\
             [[table]]\nsource = 'sales'\nwhere = 't.qty / p.size > 0'\n\
             join.p = {{ source = 'packs', on = ['pack'] }}\n\
             [table.select]\nid = 't.id'\npack_count = 't.qty / p.size'"
        ));
        fixture.run_load();
        fixture.source.execute("INSERT INTO sales VALUES (2, 2, 12)");
        fixture.expect_exit("run", 2, &["sales", "(id=2)", "`size`", "division by zero"]);
        fixture.source.execute("UPDATE packs SET size = 4 WHERE id = 2");
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT id, pack_count FROM sales ORDER BY id"), ["1|4", "2|3"]);
        assert_eq!(list_rejects(&fixture), ["shop|sales|(id=2)|qty, size"]);
    }
}

/// Has row 1 take `bad_value` and be corrected, in a table with history and in a plain copy.
fn check_replaced_value(fixture: &TestFixture, column_type: &str, bad_value: &str) {
    fixture.source.execute(&format!(
        "CREATE TABLE sites (id int PRIMARY KEY, name {column_type}); INSERT INTO sites VALUES (1, '1'), (2, '2')"
    ));
    fixture
        .write_package(&format!("[[table]]\nsource = 'sites'\n{HISTORY}[[table]]\nsource = 'sites'\ntarget = 'plain'"));
    let write_bad_value = format!("UPDATE sites SET name = {bad_value} WHERE id = 1");
    fixture.source.execute(&write_bad_value);
    fixture.expect_exit("run", 2, &["(id=1)", "column `name`"]);
    fixture.source.execute("UPDATE sites SET name = '1' WHERE id = 1");
    fixture.run_load();

    commit_each(fixture, &["UPDATE sites SET name = '3' WHERE id = 2", &write_bad_value]);
    fixture.expect_exit("run", 2, &["sites", "(id=1)", "column `name`"]);
    commit_each(fixture, &["UPDATE sites SET name = '4' WHERE id = 2", "UPDATE sites SET name = '5' WHERE id = 1"]);
    fixture.run_load();
    assert_eq!(list_versions(fixture, "CAST(name AS int)"), ["1|1", "1|5", "2|2", "2|3", "2|4"]);
    let mut rejects = list_rejects(fixture);
    rejects.sort();
    assert_eq!(rejects, ["shop|plain|(id=1)|name", "shop|sites|(id=1)|name"]);
    fixture.assert_verified();
}

#[test]
fn a_nul_from_sql_server_is_left_out_once_replaced() {
    check_replaced_value(&TestFixture::new(SqlServer, Postgres), "nvarchar(9)", "N'a' + NCHAR(0)");
}

#[test]
fn invalid_text_from_sql_server_is_left_out_once_replaced() {
    check_replaced_value(&TestFixture::new(SqlServer, Sqlite), "nvarchar(9)", "CAST(0x00D8 AS nvarchar(9))");
}

#[test]
fn invalid_text_from_sqlite_is_left_out_once_replaced() {
    check_replaced_value(&TestFixture::new(Sqlite, Postgres), "TEXT", "CAST(x'61e9' AS TEXT)");
}

#[test]
fn a_number_that_sql_server_lacks_is_left_out_once_replaced() {
    check_replaced_value(&TestFixture::new(Postgres, SqlServer), "float8", "'NaN'");
}

#[test]
fn a_number_that_clickhouse_lacks_is_left_out_once_replaced() {
    check_replaced_value(&TestFixture::new(Postgres, ClickHouse), "numeric(9, 0)", "'NaN'");
}

#[test]
fn a_character_that_only_the_server_refuses_is_left_out_once_replaced() {
    let mut warehouse = Database::new(Postgres);
    let Backend::Postgres { name, .. } = &warehouse.backend else { panic!("not PostgreSQL") };
    let latin_name = format!("{name}_latin");
    warehouse.execute(&format!("CREATE DATABASE {latin_name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0"));
    warehouse.url = warehouse.url.replace(name, &latin_name);
    if let Backend::Postgres { session, .. } = &warehouse.backend {
        session.lock().unwrap().take();
    }
    check_replaced_value(&TestFixture::from_databases(Database::new(Postgres).into(), warehouse), "text", "'ж'");
}

#[test]
fn unchanged_cells_and_key_changes_survive_a_rejected_version() {
    let fixture = TestFixture::new(Postgres, SqlServer);
    fixture.source.execute("CREATE TABLE sites (id int PRIMARY KEY, score float8, note text); INSERT INTO sites VALUES (1, 1, 'a'), (2, 2, 'b')");
    fixture.write_package(&format!("[[table]]\nsource = 'sites'\n{HISTORY}"));
    fixture.run_load();
    commit_each(
        &fixture,
        &[
            &format!("UPDATE sites SET score = 'NaN', note = '{}' WHERE id = 1", generate_noise(1, 9000)),
            "UPDATE sites SET score = 5 WHERE id = 1",
            "UPDATE sites SET id = 3, score = 'NaN' WHERE id = 2",
            "INSERT INTO sites VALUES (2, 6, 'cc')",
            "UPDATE sites SET score = 7 WHERE id = 3",
            "INSERT INTO sites VALUES (4, 'NaN', 'd'); UPDATE sites SET score = 8 WHERE id = 4",
        ],
    );
    fixture.run_load();
    assert_eq!(
        list_versions(&fixture, "CAST(score AS int), LEN(note), is_deleted"),
        ["1|1|1|0", "1|5|9000|0", "2|2|1|0", "2|2|1|1", "2|6|2|0", "3|7|1|0", "4|8|1|0"]
    );
    assert_eq!(list_rejects(&fixture), ["shop|sites|(id=1)|score", "shop|sites|(id=3)|score"]);
}

#[test]
fn a_null_that_an_adopted_column_refuses_is_named_and_left_out_once_replaced() {
    let fixture = TestFixture::postgres();
    fixture
        .source
        .execute("CREATE TABLE sites (id int PRIMARY KEY, name text); INSERT INTO sites VALUES (1, 'a'), (2, NULL)");
    fixture.warehouse.execute("CREATE TABLE sites (id int PRIMARY KEY, name text NOT NULL)");
    fixture.write_copy_package(&["sites"]);
    fixture.expect_exit("run", 2, &["sites", "(id=2)", "column `name`"]);
    fixture.source.execute("DELETE FROM sites WHERE id = 2");
    fixture.run_load();
    fixture.source.execute("INSERT INTO sites VALUES (3, NULL)");
    fixture.expect_exit("run", 2, &["sites", "(id=3)", "column `name`"]);
    fixture.source.execute("DELETE FROM sites WHERE id = 3");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM sites"), ["1"]);
    assert_eq!(list_rejects(&fixture), ["shop|sites|(id=3)|name"]);
}

#[test]
fn bad_rows_of_a_table_with_no_key_are_left_out_once_replaced() {
    let fixture = TestFixture::new(Postgres, SqlServer);
    fixture.source.execute(
        "CREATE TABLE readings (level float8); ALTER TABLE readings REPLICA IDENTITY FULL;
         INSERT INTO readings VALUES (1), (1), (2)",
    );
    fixture.write_package("[[table]]\nsource = 'readings'\ndeletes = 'hard'");
    fixture.run_load();
    commit_each(
        &fixture,
        &["UPDATE readings SET level = 'NaN' WHERE level = 2", "INSERT INTO readings VALUES ('NaN')"],
    );
    fixture.source.execute("DELETE FROM readings WHERE ctid = (SELECT MAX(ctid) FROM readings WHERE level = 'NaN')");
    fixture.expect_exit("run", 2, &["readings", "column `level`"]);
    fixture.source.execute("UPDATE readings SET level = 3 WHERE level = 'NaN'");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT CAST(level AS int) FROM readings ORDER BY 1"), ["1", "1", "3"]);
    assert_eq!(list_rejects(&fixture).len(), 2);
}
