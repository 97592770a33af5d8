//! Edits and events that a loaded star schema follows in place, `run --dry-run`, and adopting a fact without its key.

use crate::copies::load_items_table;
use crate::database::DatabaseKind;
use crate::fixture::TestFixture;

each_warehouse!(a_surrogate_key_and_history_are_added_in_place);

fn a_surrogate_key_and_history_are_added_in_place(fixture: TestFixture) {
    fixture
        .source
        .execute("CREATE TABLE sales (id int PRIMARY KEY, item int); INSERT INTO sales VALUES (1, 1), (2, NULL)");
    load_items_table(
        &fixture,
        "kind = 'dimension'\n[[table]]\nsource = 'sales'\n[[table]]\nsource = 'items'\ntarget = 'plain'",
    );
    fixture.edit_package("kind = 'dimension'", "kind = 'dimension'\nsurrogate_key = 'sk'");
    fixture.edit_package("'sales'", "'sales'\nlookup.item_sk = { dimension = 'items', on = 'item', if_null = 0 }");
    fixture.source.execute("INSERT INTO items VALUES (4, 'four', 40)");
    fixture.run_load();
    let first_keys = fixture.warehouse.query_rows("SELECT sk FROM items WHERE id > 0 ORDER BY id");
    assert_eq!(fixture.warehouse.query_rows("SELECT sk FROM items ORDER BY sk"), ["0", "1", "2", "3", "4"]);

    fixture.source.execute("UPDATE items SET qty = 11 WHERE id = 1");
    fixture.source.execute("UPDATE items SET qty = 12 WHERE id = 1");
    fixture.edit_package("surrogate_key = 'sk'", "surrogate_key = 'sk'\nhistory = true\nopen_until = '2200-01-01'");
    fixture.edit_package("if_null = 0", "if_null = 0, current = true");
    fixture.edit_package("'plain'", "'plain'\nhistory = ['qty']");
    fixture.run_load();
    let first_versions = "SELECT sk FROM items WHERE id > 0 AND valid_from < '1901-01-01' ORDER BY id";
    assert_eq!(fixture.warehouse.query_rows(first_versions), first_keys);
    for table in ["items", "plain"] {
        let versions = format!("SELECT qty, is_current FROM {table} WHERE id = 1 ORDER BY valid_from");
        assert_eq!(fixture.warehouse.query_rows(&versions), ["10|0", "11|0", "12|1"]);
    }
    let quantities = "SELECT i.qty FROM sales s JOIN items i ON i.sk = s.item_sk ORDER BY s.id";
    assert_eq!(fixture.warehouse.query_rows(quantities), ["12", "NULL"]);
    fixture.assert_verified();
}

#[test]
fn history_is_not_turned_on_against_a_users_unique_key() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.warehouse.execute("CREATE TABLE items (id int PRIMARY KEY, name text, qty int)");
    load_items_table(&fixture, "deletes = 'hard'");
    fixture.edit_package("deletes = 'hard'", "deletes = 'hard'\nhistory = true");
    fixture.expect_exit("run", 2, &["constraint on (id) allows only one version"]);
}

#[test]
fn loading_goes_on_after_source_tables_are_renamed() {
    for source in [DatabaseKind::Sqlite, DatabaseKind::Postgres, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(source, DatabaseKind::Sqlite);
        fixture.source.execute(
            "CREATE TABLE prices (id int PRIMARY KEY, price int); INSERT INTO prices VALUES (1, 5);
             CREATE TABLE sales (id int PRIMARY KEY, item int, sold {time}); INSERT INTO sales VALUES (1, 1, '2020-01-01')",
        );
        load_items_table(&fixture, "surrogate_key = 'sk'\nhistory = true\n# facts");
        fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
        fixture.edit_package(
            "# facts",
            "[[table]]\nsource = 'sales'\nadd.price = 'p.price'\njoin.p = { source = 'prices', on = 'item', at = 'sold' }",
        );
        fixture.run_load();
        let first_version = fixture.warehouse.query_value("SELECT sk, qty FROM items WHERE id = 1");
        fixture.source.execute("UPDATE prices SET price = 6; UPDATE items SET qty = 11 WHERE id = 1");
        for (old_name, new_name) in [("items", "goods"), ("prices", "rates")] {
            fixture.source.execute(&match source {
                DatabaseKind::SqlServer => format!("EXEC sp_rename '{old_name}', '{new_name}'"),
                _ => format!("ALTER TABLE {old_name} RENAME TO {new_name}"),
            });
            fixture.edit_package(&format!("'{old_name}'"), &format!("'{new_name}'"));
        }
        fixture.source.execute("UPDATE goods SET qty = 12 WHERE id = 1");
        fixture.expect_exit("run", 2, &["was renamed to", "set `target`"]);
        fixture.edit_package("'goods'", "'goods'\ntarget = 'items'");
        fixture.run_load();

        fixture.source.execute("UPDATE goods SET qty = 13 WHERE id = 1; INSERT INTO sales VALUES (2, 1, '2099-01-01')");
        fixture.run_load();
        let versions = fixture.warehouse.query_rows("SELECT sk, qty FROM items WHERE id = 1 ORDER BY sk");
        assert_eq!(versions, [first_version.as_str(), "4|11", "5|12", "6|13"], "{source:?}");
        assert_eq!(fixture.warehouse.query_rows("SELECT price FROM sales ORDER BY id"), ["5", "6"], "{source:?}");
        fixture.assert_verified();
    }
}

#[test]
fn another_table_under_the_new_name_is_a_gap() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    load_items_table(&fixture, "target = 'dim'\nhistory = true");
    fixture.source.execute("CREATE TABLE goods (LIKE items INCLUDING ALL); DROP TABLE items");
    fixture.edit_package("'items'", "'goods'");
    fixture.expect_exit("run", 3, &["were lost"]);
}

#[test]
fn a_renamed_source_column_is_loaded_under_both_names_beside_added_columns() {
    for source in [DatabaseKind::Sqlite, DatabaseKind::Postgres] {
        let fixture = TestFixture::new(source, DatabaseKind::Sqlite);
        load_items_table(&fixture, "add = { label = 'name', next_id = 'id + 1' }");
        fixture.source.execute("ALTER TABLE items RENAME qty TO amount; UPDATE items SET amount = 11 WHERE id = 1");
        fixture.expect_exit("run", 0, &["was renamed to `amount`"]);
        assert_eq!(fixture.warehouse.query_value("SELECT qty, amount, label FROM items WHERE id = 1"), "11|11|one");
        fixture.assert_verified();
    }
}

#[test]
fn a_dry_run_lists_copies_reconciliations_and_schema_changes() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    load_items_table(&fixture, "exclude = 'qty'");
    assert_eq!(fixture.run_json("run --dry-run")["actions"], serde_json::json!([]));
    fixture.edit_package("exclude = 'qty'", "indexes = ['name']\n[[table]]\nsource = 'items'\ntarget = 'second'");
    let report = fixture.run_json("run --dry-run");
    let describe = |action: &serde_json::Value| {
        ["target", "action", "detail"].map(|key| action[key].as_str().unwrap().to_owned()).join(": ")
    };
    assert_eq!(
        report["actions"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>(),
        [
            "items: reconcile: its definition has changed",
            "items: schema_change: add column qty INTEGER",
            "items: schema_change: create index on (name)",
            "second: copy: the table is new",
        ]
    );
    fixture.expect_exit("run --dry-run", 0, &["schema change", "add column qty"]);
    assert!(
        !fixture.warehouse.has_table("second") && fixture.warehouse.try_query_rows("SELECT qty FROM items").is_err()
    );
}

#[test]
fn a_fact_without_the_sources_key_is_adopted_around_its_kept_rows() {
    for warehouse in [DatabaseKind::Sqlite, DatabaseKind::Postgres, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
        fixture.source.execute(
            "CREATE TABLE lines (invoice int NOT NULL, line int NOT NULL, yr int, PRIMARY KEY (invoice, line));
             INSERT INTO lines VALUES (1, 1, 2019), (1, 2, 2019), (2, 1, 2024), (2, 2, 2024)",
        );
        fixture.warehouse.execute(
            "CREATE TABLE lines (sk {identity}, invoice bigint, yr bigint, batch_id bigint);
             INSERT INTO lines (invoice, yr, batch_id) VALUES (1, 2019, 70), (1, 2019, 70), (2, 2024, 71)",
        );
        fixture
            .write_package("[[table]]\nsource = 'lines'\nkind = 'fact'\nsurrogate_key = 'sk'\ncolumns.batch_id = true");
        fixture.expect_exit("check", 4, &["no column `line` for the key", "`keep`"]);
        fixture.edit_package("kind = 'fact'", "kind = 'fact'\ndeletes = 'soft'\nkeep = 'yr < 2020'");
        fixture.expect_exit("check", 4, &["leaves the 2 rows that `keep` protects, flags the other 1"]);
        fixture.expect_exit("run", 2, &["2 source rows", "counted twice"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT * FROM lines WHERE invoice = 2"), ["3|2|2024|71"]);

        fixture.edit_package("keep =", "where = 'yr >= 2020'\nkeep =");
        fixture.run_load();
        assert_eq!(
            fixture.warehouse.query_rows(
                "SELECT invoice, line, is_deleted, batch_id FROM lines ORDER BY invoice, COALESCE(line, 0)"
            ),
            ["1|NULL|0|70", "1|NULL|0|70", "2|NULL|1|72", "2|1|0|72", "2|2|0|72"]
        );
        fixture.assert_verified();
    }
}
