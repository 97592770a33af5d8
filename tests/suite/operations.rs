//! Wildcards, `[defaults]`, `[run]` steps and `new_columns`.

use serde_json::json;

use crate::database::DatabaseKind::{Postgres, Sqlite};
use crate::fixture::{CommandOutput, TestFixture, wait_until};

#[test]
fn a_wildcard_follows_the_tables_of_its_schema() {
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(
        "CREATE SCHEMA sales; CREATE TABLE audit (id int);
         CREATE TABLE sales.orders (id int PRIMARY KEY, token text); INSERT INTO sales.orders VALUES (1, 'a');
         CREATE TABLE sales.staff (id int PRIMARY KEY); CREATE TABLE sales.tmp_1 (id int);
         CREATE VIEW sales.report AS SELECT 1 AS id;
         CREATE TABLE sales.events (id int PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE sales.events_1 PARTITION OF sales.events DEFAULT",
    );
    fixture.write_package(
        "[defaults]\ndeletes = 'soft'\nexclude = 'tokn'\n\
         [[table]]\nsource = '${SCHEMA}.*'\nskip = 'tmp_*'\ntarget = 'stg_*'\n\
         [[table]]\nsource = 'sales.staff'\ndeletes = 'hard'",
    );
    let output = CommandOutput::from_child(fixture.build_command("run").env("SCHEMA", "sales").spawn().unwrap());
    output.expect_exit(2, &["nightload.toml:9: ", "has a column `tokn`"]);
    fixture.edit_package("tokn", "token");
    fixture.edit_package("${SCHEMA}", "sales");
    assert_eq!(fixture.run_load(), ["stg_events 0 0 0", "stg_orders 1 0 0", "staff 0 0 0"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT * FROM stg_orders"), ["1|0|NULL"]);
    fixture.expect_exit("check", 0, &["does not load these source tables: public.audit\n"]);

    let follower = fixture.spawn("run --every 100ms");
    fixture.source.execute("INSERT INTO sales.orders VALUES (2, 'b')");
    wait_until("the loader is running", || fixture.warehouse.query_value("SELECT COUNT(*) FROM stg_orders") == "2");
    fixture.source.execute(
        "CREATE TABLE sales.refunds (id int PRIMARY KEY); INSERT INTO sales.refunds VALUES (7); DROP TABLE sales.orders",
    );
    wait_until("the new table is loaded", || fixture.warehouse.can_read_table("stg_refunds"));
    follower.signal("TERM");
    follower.wait().expect_exit(0, &["sales.refunds matches `sales.*`", "stg_orders is no longer loaded"]);
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id FROM stg_refunds UNION ALL SELECT id FROM stg_orders"),
        ["7", "1", "2"]
    );
    fixture.assert_verified();

    fixture.edit_package("deletes = 'hard'", "target = 'stg_refunds'");
    fixture.expect_exit("run", 2, &["nightload.toml:16: ", "stg_refunds is the target of two tables"]);
}

#[test]
fn new_columns_are_loaded_ignored_or_stop_the_run() {
    for source in [Sqlite, Postgres] {
        let fixture = TestFixture::new(source, Sqlite);
        fixture.source.execute("CREATE TABLE staff (id int PRIMARY KEY, name text); INSERT INTO staff VALUES (1, 'a')");
        fixture.write_package(
            "[[table]]\nsource = 'staff'\n\
             [[table]]\nsource = 'staff'\ntarget = 'frozen'\nnew_columns = 'ignore'\nwhere = 't.id > 0'\n\
             [[table]]\nsource = 'staff'\ntarget = 'guarded'\nnew_columns = 'stop'",
        );
        fixture.run_load();
        fixture.source.execute("ALTER TABLE staff ADD ssn text; UPDATE staff SET ssn = 'secret', name = 'b'");
        fixture.expect_exit("run", 2, &["nightload.toml:17: ", "new columns (`ssn`)", "`exclude`"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT * FROM staff"), ["1|a"]);

        fixture.edit_package("'stop'", "'stop'\nrename.ssn = 'ssn'");
        let output = fixture.run_command("run").expect_exit(0, &["loaded into main.staff: `ssn`"]);
        assert_eq!(output.stderr.matches("new columns").count(), 1, "{output:?}");
        fixture.source.execute("UPDATE staff SET name = 'c'");
        assert!(!fixture.run_command("run").expect_exit(0, &[]).stderr.contains("new columns"));
        let rows = fixture.warehouse.query_rows("SELECT * FROM staff, frozen, guarded");
        assert_eq!(rows, ["1|c|secret|1|c|1|c|secret"]);
    }
}

#[test]
fn an_empty_run_is_recorded_and_frees_the_log() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY); CREATE TABLE audit (id int)");
    fixture.write_copy_package(&["items"]);
    fixture.run_load();
    fixture.source.execute("INSERT INTO audit VALUES (1)");
    let log_end = fixture.source.query_value("SELECT pg_current_wal_lsn()");
    assert_eq!(fixture.run_load(), ["items 0 0 0"]);
    let last_run = format!(
        "SELECT status FROM nightload_runs WHERE run_id = 2 AND finished_at IS NOT NULL AND to_position::pg_lsn >= '{log_end}'"
    );
    assert_eq!(fixture.warehouse.query_rows(&last_run), ["ok"]);
    let freed_slots = format!(
        "SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND confirmed_flush_lsn >= '{log_end}'"
    );
    assert_eq!(fixture.source.query_value(&freed_slots), "1");
}

#[test]
fn run_steps_execute_once_for_each_run() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    fixture
        .source
        .execute("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1); CREATE TABLE audit (id int)");
    fixture.warehouse.execute("CREATE TABLE journal (id serial, entry text CHECK (entry <> '2'))");
    fixture.write_package(
        "[run]\nbefore = \"INSERT INTO journal (entry) VALUES ('${before}')\"\n\
         after = ['INSERT INTO journal (entry) SELECT COUNT(*) FROM items']\n[[table]]\nsource = 'items'",
    );
    fixture.run_load();
    fixture.run_load();
    fixture.source.execute("INSERT INTO items VALUES (2)");
    fixture.expect_exit("run", 2, &["nightload.toml:9: ", "journal_entry_check"]);
    let entries = fixture.warehouse.query_rows("SELECT entry FROM journal ORDER BY id");
    assert_eq!(entries, ["${before}", "1", "${before}", "1", "${before}"]);
    let status = fixture.run_json("status");
    assert_eq!((&status["state"], &status["uncovered_tables"]), (&json!("failed"), &json!(["main.audit"])));

    fixture.edit_package("FROM items", "FROM itmes");
    fixture.expect_exit("check", 4, &["nightload.toml:9: the warehouse refuses the `after` step"]);
    fixture.edit_package("FROM itmes", "FROM items; COMMIT");
    fixture.expect_exit("run", 2, &["nightload.toml:9: ", "cannot have COMMIT"]);
}
