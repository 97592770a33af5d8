//! Conformance: plain copies, delete policies, capture methods and the commands around them.

use serde_json::json;

use crate::database::DatabaseKind;
use crate::fixture::{TestFixture, build_inserts, format_row_counts, generate_noise};

conformance!(core: a_table_is_loaded_once_and_then_by_its_changes, each_delete_policy_keeps_what_it_promises);
conformance!(
    large_values_survive_updates_and_key_changes,
    a_transaction_larger_than_memory_is_applied_whole,
    truncate_deletes_every_row,
    any_legal_name_works,
    pending_changes_can_be_seen_without_being_loaded,
    a_run_can_stop_at_a_time,
    two_warehouses_never_share_a_position,
    verify_names_what_differs_and_repair_corrects_it,
    teardown_is_a_gap_that_reload_repairs,
    a_table_added_to_the_file_is_the_only_one_copied,
    edits_to_the_file_are_carried_out_or_refused,
    an_added_column_arrives_with_its_default,
    tables_without_a_log_write_only_what_differs,
    mistakes_in_the_file_leave_nothing_behind,
);

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, name varchar(40), qty int);
    INSERT INTO items VALUES (1, 'one', 10), (2, 'two', 20), (3, 'three', NULL);";

pub fn load_items_table(fixture: &TestFixture, settings: &str) {
    fixture.source.execute(ITEMS);
    fixture.write_package(&format!("[[table]]\nsource = 'items'\n{settings}"));
    fixture.run_load();
}

pub fn query_items(fixture: &TestFixture) -> Vec<String> {
    fixture.warehouse.query_rows("SELECT id, name, qty FROM items ORDER BY id")
}

fn a_table_is_loaded_once_and_then_by_its_changes(fixture: TestFixture) {
    fixture.source.execute(&format!("{ITEMS} CREATE TABLE lines (a int, b varchar(5), c int, PRIMARY KEY (b, a))"));
    fixture.write_package("[control]\nurl = 'sqlite:control.db'\n[[table]]\nsource = 'items'\n[[table]]\nsource = 'LINES'\nrename = { C = 'n' }");
    assert_eq!(fixture.run_json("status")["state"], "never_loaded");
    assert!(!fixture.warehouse.has_table("items"));
    assert_eq!(fixture.run_load(), ["items 3 0 0", "lines 0 0 0"]);
    assert!(fixture.warehouse.has_table("items") && fixture.warehouse.has_table("nightload_packages"));

    fixture.source.execute(
        "UPDATE items SET qty = 11 WHERE id = 1; UPDATE items SET qty = 12 WHERE id = 1; DELETE FROM items WHERE id = 2;
         INSERT INTO items VALUES (4, 'four', 40), (5, 'gone', 0); DELETE FROM items WHERE id = 5;
         INSERT INTO lines VALUES (1, 'x', 1), (1, 'y', 2), (2, 'x', 3); UPDATE lines SET a = 3 WHERE a = 2",
    );
    assert_eq!(fixture.run_load(), ["items 1 1 1", "lines 3 0 0"]);
    assert_eq!(query_items(&fixture), ["1|one|12", "3|three|NULL", "4|four|40"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT a, b, n FROM lines ORDER BY n"), ["1|x|1", "1|y|2", "3|x|3"]);
    assert_eq!(fixture.run_load(), ["items 0 0 0", "lines 0 0 0"]);
    fixture.assert_verified();

    let (runs, status) = (fixture.run_json("history")["runs"].clone(), fixture.run_json("status"));
    assert_eq!(
        (format_row_counts(&runs[1]), &runs[1]["status"], &runs[1]["to"]),
        (vec!["items 1 1 1".into(), "lines 3 0 0".into()], &json!("ok"), &runs[0]["from"])
    );
    assert_eq!((&status["state"], &status["packages"][0]["position"]), (&json!("ok"), &status["position"]));
    assert_eq!(
        fixture.warehouse.query_value("SELECT position FROM nightload_packages"),
        status["position"].as_str().unwrap()
    );
    fixture.run_json("cleanup");
    fixture.source.execute("DELETE FROM items WHERE id = 4");
    assert_eq!(fixture.run_load()[0], "items 0 0 1");
}

fn each_delete_policy_keeps_what_it_promises(fixture: TestFixture) {
    load_items_table(
        &fixture,
        "[[table]]\nsource = 'items'\ntarget = 'soft'\nkind = 'fact'\n[[table]]\nsource = 'items'\ntarget = 'ignored'\ndeletes = 'ignore'",
    );
    let soft = || {
        fixture.warehouse.query_rows(
            "SELECT id, qty, is_deleted, CASE WHEN deleted_at IS NULL THEN 0 ELSE 1 END FROM soft ORDER BY id",
        )
    };
    fixture.source.execute(
        "DELETE FROM items WHERE id = 1; UPDATE items SET qty = 21 WHERE id = 2; DELETE FROM items WHERE id = 2;
         UPDATE items SET id = 30 WHERE id = 3; INSERT INTO items VALUES (4, 'brief', 40); DELETE FROM items WHERE id = 4",
    );
    fixture.run_load();
    assert_eq!(query_items(&fixture), ["30|three|NULL"]);
    assert_eq!(soft(), ["1|10|1|1", "2|21|1|1", "3|NULL|1|1", "4|40|1|1", "30|NULL|0|0"]);
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, qty FROM ignored ORDER BY id"),
        ["1|10", "2|21", "3|NULL", "4|40", "30|NULL"]
    );

    fixture.source.execute(&format!(
        "INSERT INTO items VALUES (1, 'back', 5); {}",
        build_inserts("items", 100..1300, |id| format!("{id}, 'many', 1"))
    ));
    assert_eq!(fixture.run_load()[1], "soft 1201 0 0");
    assert_eq!(soft()[0], "1|5|0|0");
    fixture.assert_verified();
}

/// Scenarios 12 to 14.
fn large_values_survive_updates_and_key_changes(fixture: TestFixture) {
    let [a, b, c] = [1, 2, 3].map(|seed| generate_noise(seed, 9000));
    fixture.source.execute(&format!("CREATE TABLE docs (id int PRIMARY KEY, n int, body {{text}}); INSERT INTO docs VALUES (1, 0, '{a}'), (2, 0, '{b}'), (5, 0, '{a}')"));
    fixture.write_package(
        "[[table]]\nsource = 'docs'\n[[table]]\nsource = 'docs'\ntarget = 'past'\nkind = 'dimension'\nhistory = true",
    );
    fixture.run_load();
    for change in [
        "UPDATE docs SET id = 9 WHERE id = 1",
        "UPDATE docs SET id = 1, n = 1 WHERE id = 2",
        "UPDATE docs SET id = 2 WHERE id = 9",
        "UPDATE docs SET n = 1 WHERE id = 5",
    ] {
        fixture.source.execute(change);
    }
    fixture.source.execute(&format!("INSERT INTO docs VALUES (3, 0, '{c}'); UPDATE docs SET n = 7 WHERE id = 3"));
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, n, body FROM docs ORDER BY id"),
        [format!("1|1|{b}"), format!("2|0|{a}"), format!("3|7|{c}"), format!("5|1|{a}")]
    );
    assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM past WHERE body IS NULL"), "0");

    fixture.source.execute("UPDATE docs SET body = NULL WHERE id = 5");
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT body FROM past WHERE id = 5 ORDER BY valid_from"),
        [a.as_str(), &a, "NULL"]
    );
    fixture.assert_verified();
}

fn a_transaction_larger_than_memory_is_applied_whole(fixture: TestFixture) {
    fixture
        .source
        .execute(&format!("{ITEMS} {}", build_inserts("items", 10..1500, |id| format!("{id}, 'name {id}', 0"))));
    fixture.write_package("memory = '128KiB'\n[[table]]\nsource = 'items'\n[[table]]\nsource = 'items'\ntarget = 'past'\nkind = 'dimension'\nhistory = true");
    fixture.run_load();
    fixture.source.execute("{begin}; UPDATE items SET qty = 1; DELETE FROM items WHERE id > 1400; UPDATE items SET qty = 0 WHERE id >= 700; COMMIT");
    fixture.run_load();
    fixture.assert_verified();
    // SQLite's log has no transactions, so there each write is a version.
    let versions = if fixture.source.kind == DatabaseKind::Sqlite {
        ["10|2", "700|3", "1499|3"]
    } else {
        ["10|2", "700|1", "1499|2"]
    };
    assert_eq!(
        fixture
            .warehouse
            .query_rows("SELECT id, COUNT(*) FROM past WHERE id IN (10, 700, 1499) GROUP BY id ORDER BY id"),
        versions
    );
    assert_eq!(fixture.warehouse.query_value("SELECT qty FROM past WHERE id = 1499 AND is_deleted = {true}"), "1");
}

fn truncate_deletes_every_row(fixture: TestFixture) {
    load_items_table(
        &fixture,
        "[[table]]\nsource = 'items'\ntarget = 'soft'\ndeletes = 'soft'\n[[table]]\nsource = 'items'\ntarget = 'past'\nkind = 'dimension'\nhistory = true",
    );
    // SQL Server refuses to truncate a captured table, and SQLite has only DELETE.
    let can_truncate = fixture.source.kind == DatabaseKind::Postgres || fixture.source.kind.is_mysql_or_mariadb();
    let empty = if can_truncate { "TRUNCATE items" } else { "DELETE FROM items" };
    for change in [
        "UPDATE items SET qty = 11 WHERE id = 1; INSERT INTO items VALUES (4, 'four', 40)",
        empty,
        "INSERT INTO items VALUES (2, 'again', 22)",
    ] {
        fixture.source.execute(change);
    }
    fixture.run_load();
    assert_eq!(query_items(&fixture), ["2|again|22"]);
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, qty, is_deleted FROM soft ORDER BY id"),
        ["1|11|1", "2|22|0", "3|NULL|1", "4|40|1"]
    );
    assert_eq!(
        fixture.warehouse.query_rows("SELECT qty, is_deleted FROM past WHERE id < 3 ORDER BY id, valid_from"),
        ["10|0", "11|0", "11|1", "20|0", "20|1", "22|0"]
    );
}

fn any_legal_name_works(fixture: TestFixture) {
    let (table, key, value) = (r#""Or.der ""x"" 'y' {n};--""#, r#""select""#, r#""Цена, %s ]`\""#);
    fixture.source.execute(&format!("CREATE TABLE {table} ({key} varchar(9) PRIMARY KEY, {value} int, t int, s int); INSERT INTO {table} VALUES ('''; --', 1, 0, 0)"));
    fixture.write_package(&format!(
        "[[table]]\nsource = '''{table}'''\nkind = 'dimension'\nhistory = true\nsurrogate_key = 'Its Key'"
    ));
    fixture.run_load();
    fixture.source.execute(&format!("UPDATE {table} SET {value} = 2"));
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows(&format!("SELECT \"Its Key\", {key}, {value} FROM {table} ORDER BY 1")),
        ["1|'; --|1", "2|'; --|2"]
    );
    fixture.assert_verified();
}

fn pending_changes_can_be_seen_without_being_loaded(fixture: TestFixture) {
    load_items_table(&fixture, "");
    for change in [
        "UPDATE items SET qty = 11 WHERE id = 1",
        "UPDATE items SET qty = 12 WHERE id = 1",
        "DELETE FROM items WHERE id = 2",
    ] {
        fixture.source.execute(change);
    }
    let shown = |arguments: &str| -> Vec<String> {
        fixture.run_json(arguments)["changes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|change| format!("{} {} {}", change["op"], change["key"]["id"], change["row"]["qty"]))
            .collect()
    };
    assert_eq!(shown("changes"), [r#""update" 1 12"#, r#""delete" 2 null"#]);
    assert_eq!(shown("changes --all --only update"), [r#""update" 1 11"#, r#""update" 1 12"#]);
    assert_eq!(format_row_counts(&fixture.run_json("run --dry-run")), ["items 0 1 1"]);
    assert_eq!(fixture.run_json("verify")["tables"][0]["pending"], 2);
    assert!(fixture.run_json("status")["lag_seconds"].as_f64().unwrap() > 0.0);
    fixture.expect_exit("status --max-lag 0s", 4, &[]);
    assert_eq!(fixture.run_load(), ["items 0 1 1"]);
    fixture.expect_exit("status --max-lag 1m", 0, &["ok"]);
}

fn a_run_can_stop_at_a_time(fixture: TestFixture) {
    load_items_table(&fixture, "");
    let pause = || std::thread::sleep(std::time::Duration::from_millis(20));
    fixture.source.execute("UPDATE items SET qty = 11 WHERE id = 1");
    pause();
    let between = jiff::Timestamp::now();
    pause();
    // MariaDB's commit times are whole seconds.
    while fixture.source.kind == DatabaseKind::Mariadb && jiff::Timestamp::now().as_second() == between.as_second() {
        pause();
    }
    fixture.source.execute("UPDATE items SET qty = 12 WHERE id = 1");
    fixture.run_json(&format!("run --until {between:.6}"));
    assert_eq!(query_items(&fixture)[0], "1|one|11");
    fixture.run_load();
    assert_eq!(query_items(&fixture)[0], "1|one|12");
}

fn two_warehouses_never_share_a_position(fixture: TestFixture) {
    load_items_table(&fixture, "");
    let test = fixture.add_warehouse();
    test.write_copy_package(&["items"]);
    test.run_load();
    fixture.source.execute("UPDATE items SET qty = 11 WHERE id = 1");
    test.run_load();
    test.run_json("cleanup");
    test.run_json("teardown");
    assert_eq!(fixture.run_load(), ["items 0 1 0"]);
}

fn verify_names_what_differs_and_repair_corrects_it(fixture: TestFixture) {
    load_items_table(&fixture, "kind = 'dimension'\nsurrogate_key = 'sk'");
    fixture.warehouse.execute("UPDATE items SET name = 'ONE' WHERE id = 1; UPDATE items SET id = 7 WHERE id = 2");
    let keys = fixture.warehouse.query_rows("SELECT sk FROM items WHERE id IN (1, 3) ORDER BY id");
    let table =
        fixture.run_command("verify --json").expect_exit(4, &["(id=1)", "(id=2)", "(id=7)"]).parse_json()["tables"][0]
            .clone();
    assert_eq!([&table["rows"], &table["missing"], &table["extra"], &table["different"]], [3, 1, 1, 1]);
    fixture.expect_exit("verify --repair", 0, &["mended"]);
    assert_eq!(format_row_counts(&fixture.run_json("history")["runs"][0]), ["items 1 1 1"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT sk FROM items WHERE id IN (1, 3) ORDER BY id"), keys);
    fixture.assert_verified();
}

fn teardown_is_a_gap_that_reload_repairs(fixture: TestFixture) {
    load_items_table(&fixture, "deletes = 'soft'");
    if fixture.source.kind.is_mysql_or_mariadb() {
        // The binary log needs no objects, so no change is lost.
        assert_eq!(fixture.run_json("teardown")["removed"], json!([]));
        fixture.source.execute("DELETE FROM items WHERE id = 1");
        return assert_eq!(fixture.run_load(), ["items 0 0 1"]);
    }
    assert_ne!(fixture.run_json("teardown")["removed"], json!([]));
    assert_eq!(fixture.run_json("teardown")["removed"], json!([]));
    fixture.source.execute("DELETE FROM items WHERE id = 1");
    fixture.expect_exit("run", 3, &["items", "nightload reload"]);
    fixture.run_json("setup");
    fixture.source.execute("UPDATE items SET qty = 21 WHERE id = 2");
    fixture.expect_exit("run", 3, &["items"]);
    assert_eq!(fixture.run_command("status --json").parse_json()["state"], "gap");
    assert_eq!((query_items(&fixture).len(), &fixture.run_json("history")["runs"][0]["status"]), (3, &json!("gap")));
    assert_eq!(format_row_counts(&fixture.run_json("reload")), ["items 0 1 1"]);

    fixture.run_json("teardown");
    fixture.source.execute("DELETE FROM items WHERE id = 2");
    fixture.edit_package("name = 'shop'", "name = 'shop'\non_gap = 'reload'");
    assert_eq!(fixture.run_load(), ["items 0 0 1"]);
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, qty, is_deleted FROM items ORDER BY id"),
        ["1|10|1", "2|21|1", "3|NULL|0"]
    );
}

fn a_table_added_to_the_file_is_the_only_one_copied(fixture: TestFixture) {
    load_items_table(&fixture, "");
    fixture.source.execute("CREATE TABLE more (id int PRIMARY KEY); INSERT INTO more VALUES (1), (2); UPDATE items SET qty = 0 WHERE id = 1");
    fixture.write_copy_package(&["items", "more"]);
    let run = fixture.run_json("run");
    assert_eq!(
        (format_row_counts(&run), &run["tables"][0]["changes_read"]),
        (vec!["items 0 1 0".into(), "more 2 0 0".into()], &json!(1))
    );

    fixture.write_copy_package(&["more"]);
    fixture.source.execute("DELETE FROM more WHERE id = 1; DELETE FROM items");
    assert_eq!((fixture.run_load(), query_items(&fixture).len()), (vec!["more 0 0 1".into()], 3));
}

fn edits_to_the_file_are_carried_out_or_refused(fixture: TestFixture) {
    load_items_table(&fixture, "exclude = ['qty']");
    fixture.source.execute("DELETE FROM items WHERE id = 3");
    fixture.edit_package("exclude = ['qty']", "deletes = 'soft'");
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT id, qty, is_deleted FROM items ORDER BY id"),
        ["1|10|0", "2|20|0", "3|NULL|1"]
    );

    fixture.edit_package("deletes = 'soft'", "deletes = 'soft'\nrename = { qty = 'amount' }");
    fixture.expect_exit("run", 2, &["rename the column in the warehouse"]);
    fixture.edit_package("deletes = 'soft'\nrename = { qty = 'amount' }", "history = true");
    fixture.expect_exit("run", 2, &["`deletes` or `columns` has changed", "reload --replace"]);
    fixture.run_json("reload --replace items");
    assert_eq!(fixture.warehouse.query_rows("SELECT id, is_current FROM items ORDER BY id"), ["1|1", "2|1"]);
}

/// Scenarios 6 and 15.
fn an_added_column_arrives_with_its_default(fixture: TestFixture) {
    load_items_table(&fixture, "kind = 'dimension'\nhistory = true");
    fixture.source.execute("ALTER TABLE items ADD grade int NOT NULL DEFAULT 5");
    fixture.source.execute("INSERT INTO items VALUES (4, 'four', 40, 6)");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id, grade FROM items ORDER BY id"), ["1|5", "2|5", "3|5", "4|6"]);
    fixture.source.execute("UPDATE items SET grade = 7 WHERE id = 1");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT grade FROM items WHERE id = 1 ORDER BY valid_from"), ["5", "7"]);
}

fn tables_without_a_log_write_only_what_differs(fixture: TestFixture) {
    fixture.source.execute(&format!(
        "{ITEMS} CREATE TABLE bag (name varchar(9), n int); INSERT INTO bag VALUES ('a', 1), ('a', 1), (NULL, NULL), ('b', 2);
         CREATE TABLE stamped (id int PRIMARY KEY, n int, at {{time}});
         INSERT INTO stamped VALUES (1, 0, '2020-01-01 10:00:00'), (2, 0, '2020-01-02 10:00:00'), (3, 0, NULL), (4, 0, '2019-01-01 10:00:00')"
    ));
    fixture.source.execute("CREATE VIEW named AS SELECT id, name FROM items");
    fixture.write_package(
        "[[table]]\nsource = 'items'\n[[table]]\nsource = 'bag'\ncapture = 'full'\n[[table]]\nsource = 'named'\ncapture = 'full'\nkey = 'id'\n\
         [[table]]\nsource = 'stamped'\ncapture = 'timestamp'\ncursor = 'at'\ndeletes = 'soft'",
    );
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
    assert_eq!(fixture.run_load(), ["items 3 0 0", "bag 4 0 0", "named 3 0 0", "stamped 4 0 0"]);
    assert_eq!(fixture.run_load(), ["items 0 0 0", "bag 0 0 0", "named 0 0 0", "stamped 0 0 0"]);
    fixture.source.execute(
        "UPDATE items SET name = 'uno' WHERE id = 1; UPDATE bag SET n = 3 WHERE name = 'b'; UPDATE stamped SET n = 1 WHERE id = 3;
         INSERT INTO stamped VALUES (5, 0, '2020-01-02 10:00:00'); DELETE FROM stamped WHERE id = 1",
    );
    let run = fixture.run_json("run");
    assert_eq!(format_row_counts(&run), ["items 0 1 0", "bag 1 0 1", "named 0 1 0", "stamped 1 1 1"]);
    assert_eq!(run["tables"][3]["changes_read"], 3);
    assert_eq!(fixture.run_json("status")["lag_exact"], false);
    fixture.assert_verified();

    fixture.source.execute("UPDATE stamped SET n = 2, at = '2020-02-01 10:00:00' WHERE id = 4; INSERT INTO stamped VALUES (6, 0, '2020-02-01 10:00:00')");
    assert_eq!(fixture.run_json("verify stamped")["tables"][0]["pending"], 2);
    fixture.warehouse.execute("UPDATE stamped SET n = 9 WHERE id = 5");
    fixture.expect_exit("verify stamped", 4, &["different (id=5)"]);
}

fn mistakes_in_the_file_leave_nothing_behind(fixture: TestFixture) {
    fixture
        .source
        .execute(&format!("{ITEMS} CREATE TABLE bag (n int, is_deleted int); INSERT INTO bag VALUES (1, 0), (1, 0)"));
    let dimension = "source = 'items'\nkind = 'dimension'\nsurrogate_key = 'sk'";
    let looking = |to: &str| format!("lookup.other = {{ dimension = '{to}', on = ['qty'] }}");
    for (table, words) in [
        ("source = 'itmes'".to_owned(), ["nightload.toml:8", "did you mean"]),
        ("source = 'items'\nexclude = ['nmae']".into(), ["nightload.toml:9", "did you mean `name`"]),
        ("source = 'items'\nexclued = ['name']".into(), ["nightload.toml:9", "did you mean `exclude`"]),
        ("source = 'items'\nexclude = ['id']".into(), ["part of the key", "exclude"]),
        ("source = 'bag'\ncapture = 'timestamp'".into(), ["no primary key", "capture = \"full\""]),
        ("source = 'bag'\nkey = ['n']\ncapture = 'full'".into(), ["not unique", "`key`"]),
        (
            "source = 'bag'\nkey = ['n']\ncapture = 'full'\ndeletes = 'soft'".into(),
            ["two columns named `is_deleted`", "columns = "],
        ),
        ("source = 'items'\n[[table]]\nsource = 'items'".into(), ["target of two tables", "`target`"]),
        (format!("source = 'items'\n{}", looking("item")), ["no target `item`", "did you mean `items`"]),
        (
            format!("{dimension}\n{}\n[[table]]\n{dimension}\ntarget = 'b'\n{}", looking("b"), looking("items")),
            ["cycle", "items"],
        ),
        ("source = 'items'\nwhere = 'qty > (SELECT 1)'".into(), ["a subquery", "nightload.toml:9"]),
        ("source = 'items'\nselect = { id = 'id', total = 'sum(qty)' }".into(), ["`sum`", "cannot be kept"]),
        ("source = 'items'\nselect = { id = 'id', at = '''{now}''' }".into(), ["cannot be kept", "nightload.toml:9"]),
    ] {
        fixture.write_package(&format!("[[table]]\n{table}"));
        fixture.expect_exit("run", 2, &words);
    }
    assert!(!fixture.warehouse.has_table("nightload_packages"));
    assert_eq!(fixture.run_json("teardown")["removed"], json!([]));
}

#[test]
#[ignore = "slow"]
fn the_pairs_that_the_scenarios_leave_out_work_too() {
    use DatabaseKind::*;
    for (source, warehouse) in [(Sqlite, SqlServer), (SqlServer, Sqlite), (Sqlite, ClickHouse), (SqlServer, ClickHouse)]
    {
        each_delete_policy_keeps_what_it_promises(TestFixture::new(source, warehouse));
    }
}

/// Scenario 12.
#[test]
fn a_large_jsonb_survives_an_update_in_the_same_run() {
    let (fixture, large) = (TestFixture::postgres(), generate_noise(1, 9000));
    fixture.source.execute("CREATE TABLE docs (id int PRIMARY KEY, n int, body jsonb)");
    fixture.write_copy_package(&["docs"]);
    fixture.run_load();
    fixture.source.execute(&format!("INSERT INTO docs VALUES (1, 0, to_jsonb('{large}'::text))"));
    fixture.source.execute("UPDATE docs SET n = 1");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_value("SELECT n, body #>> '{}' FROM docs"), format!("1|{large}"));
}

#[test]
fn the_package_file_is_read_as_windows_saves_it() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    load_items_table(&fixture, "rename = { name = 'größe' }");
    let text =
        format!("\u{feff}{}", std::fs::read_to_string(fixture.get_package_path()).unwrap().replace('\n', "  \r\n"));
    let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &wide] {
        std::fs::write(fixture.get_package_path(), bytes).unwrap();
        fixture.source.execute("UPDATE items SET name = name || '!' WHERE id = 1");
        assert_eq!(fixture.run_load(), ["items 0 1 0"]);
    }
    assert_eq!(fixture.warehouse.query_value("SELECT größe FROM items WHERE id = 1"), "one!!");
}
