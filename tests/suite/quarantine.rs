//! `on_error = "quarantine"`: a bad row keeps its last good state, and everything else loads.

use crate::bad_rows::{commit_each, get_zip_cast};
use crate::database::DatabaseKind::{Postgres, SqlServer, Sqlite};
use crate::fixture::{TestFixture, build_inserts, generate_noise};

mod a_failing_expression_is_quarantined_until_it_is_corrected {
    use crate::database::DatabaseKind::*;
    conformance!(@pairs a_failing_expression_is_quarantined_until_it_is_corrected:
        sqlite_to_sqlite(Sqlite, Sqlite),
        sqlite_to_postgres(Sqlite, Postgres),
        sqlite_to_sqlserver(Sqlite, SqlServer),
        #[ignore = "slow"] sqlite_to_clickhouse(Sqlite, ClickHouse)
    );
}

mod a_row_that_a_constraint_refuses_is_quarantined {
    use crate::database::DatabaseKind::*;
    conformance!(@pairs a_row_that_a_constraint_refuses_is_quarantined:
        sqlite_to_sqlite(Sqlite, Sqlite),
        postgres_to_postgres(Postgres, Postgres),
        sqlite_to_sqlserver(Sqlite, SqlServer)
    );
}

const QUARANTINE: &str = "on_error = 'quarantine'";

/// Each as `target key column`, sorted.
fn list_rejects(fixture: &TestFixture) -> Vec<String> {
    let report = fixture.run_json("rejects");
    let format_reject = |reject: &serde_json::Value| {
        assert_eq!(reject["quarantined"], true);
        ["target", "key", "column"].map(|name| reject[name].as_str().unwrap()).join(" ").trim().to_owned()
    };
    let mut rejects: Vec<_> = report["rejects"].as_array().unwrap().iter().map(format_reject).collect();
    rejects.sort();
    rejects
}

fn a_failing_expression_is_quarantined_until_it_is_corrected(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE sites (id int PRIMARY KEY, zip varchar(9)); INSERT INTO sites VALUES (1, '10'), (2, 'N/A'), (3, '30')",
    );
    let cast = get_zip_cast(fixture.warehouse.kind);
    fixture.write_package(&format!(
        "{QUARANTINE}\n[[table]]\nsource = 'sites'\nselect = {{ id = 't.id', code = '{cast}' }}"
    ));
    let list_rows = || fixture.warehouse.query_rows("SELECT id, code FROM sites ORDER BY id");
    fixture.expect_exit("run", 0, &["sites: 1 rows go into quarantine", "(id=2)"]);
    assert_eq!(list_rows(), ["1|10", "3|30"]);

    commit_each(
        &fixture,
        &[
            "UPDATE sites SET zip = '11' WHERE id = 1",
            "UPDATE sites SET zip = 'N/A' WHERE id = 1",
            "UPDATE sites SET zip = '31' WHERE id = 3",
        ],
    );
    for command in ["run", "reload"] {
        fixture.run_json(command);
        assert_eq!(list_rows(), ["1|11", "3|31"]);
        assert_eq!(list_rejects(&fixture), ["sites (id=1) code", "sites (id=2) code"]);
    }
    assert_eq!(fixture.run_json("verify")["tables"][0]["rejected"], 2);

    // The correction of row 1 changes nothing in the target.
    fixture.source.execute("UPDATE sites SET zip = '11' WHERE id = 1; DELETE FROM sites WHERE id = 2");
    fixture.run_load();
    assert_eq!(list_rejects(&fixture), [""; 0]);
    assert_eq!(list_rows(), ["1|11", "3|31"]);
}

#[test]
fn an_unstorable_value_is_quarantined_across_runs_with_its_large_values() {
    let fixture = TestFixture::new(Postgres, SqlServer);
    fixture.source.execute(
        "CREATE TABLE sites (id int PRIMARY KEY, extra int, score float8, note text, seen_at timestamptz DEFAULT now());
         INSERT INTO sites VALUES (1, 0, 1, 'a'), (2, 0, 'NaN', 'b'), (3, 0, 3, 'c');
         CREATE TABLE readings (level float8); ALTER TABLE readings REPLICA IDENTITY FULL;
         INSERT INTO readings VALUES (1), ('NaN'), ('NaN')",
    );
    fixture.write_package(&format!(
        "[defaults]\n{QUARANTINE}\n[[table]]\nsource = 'sites'\nkind = 'dimension'\nhistory = true\nexclude = 'extra'\n\
         [[table]]\nsource = 'sites'\ntarget = 'joined'\nselect = {{ id = 't.id', extra = 't.extra', score = 't.score' }}\n\
         [[table]]\nsource = 'readings'"
    ));
    let list_versions = || {
        fixture
            .warehouse
            .query_rows("SELECT id, CAST(score AS int), LEN(note), is_deleted FROM sites ORDER BY id, valid_from")
    };
    assert_eq!(fixture.run_load(), ["sites 2 0 0", "joined 2 0 0", "readings 1 0 0"]);
    commit_each(
        &fixture,
        &[
            &format!("UPDATE sites SET score = 'NaN', note = '{}' WHERE id = 1", generate_noise(1, 9000)),
            "UPDATE sites SET score = 4 WHERE id = 3",
            "DELETE FROM readings WHERE ctid = (SELECT MAX(ctid) FROM readings WHERE level = 'NaN')",
        ],
    );
    fixture.run_load();
    let status = fixture.run_json("status");
    assert!(
        status["state"] == "ok" && status["rejected_rows"] == 5 && status["tables"][2]["rejected_rows"] == 1,
        "{status}"
    );
    fixture.expect_exit("verify", 0, &["leaves out 5 rejected rows"]);

    commit_each(
        &fixture,
        &["UPDATE sites SET score = 5 WHERE id = 1", "UPDATE readings SET level = 2 WHERE level = 'NaN'"],
    );
    fixture.run_load();
    assert_eq!(list_versions(), ["1|1|1|0", "1|5|9000|0", "3|3|1|0", "3|4|1|0"]);
    assert_eq!(list_rejects(&fixture), ["joined (id=2) score", "sites (id=2) score"]);

    // A new column has the table reconciled, which must not take the bad row for a deleted one.
    fixture.source.execute("UPDATE sites SET score = 'NaN' WHERE id = 3; ALTER TABLE sites ADD zip int");
    fixture.run_load();
    assert_eq!(list_versions(), ["1|1|1|0", "1|5|9000|0", "3|3|1|0", "3|4|1|0"]);
    fixture.source.execute("DELETE FROM sites WHERE id = 3; UPDATE sites SET id = 4, score = 6 WHERE id = 2");
    fixture.run_load();
    assert_eq!(list_versions()[3..], ["3|4|1|0", "3|4|1|1", "4|6|1|0"]);
    assert_eq!(list_rejects(&fixture), [""; 0]);
    fixture.assert_verified();
}

#[test]
fn a_polled_table_quarantines_and_another_still_stops() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    fixture.source.execute(
        "CREATE TABLE sites (id int PRIMARY KEY, name TEXT, size INTEGER, seen_at DATETIME DEFAULT '2020-01-01');
         INSERT INTO sites (id, name, size) VALUES (1, 'a', 1), (2, 'b', 2); CREATE TABLE staff (id int PRIMARY KEY, age INTEGER)",
    );
    fixture.write_package(&format!(
        "[[table]]\nsource = 'sites'\n{QUARANTINE}\ncapture = 'timestamp'\ncursor = 'seen_at'\n[[table]]\nsource = 'staff'"
    ));
    fixture.run_load();
    fixture.source.execute(
        "UPDATE sites SET name = 'a' || char(0), seen_at = {now} WHERE id = 1; UPDATE sites SET size = 3, seen_at = {now} WHERE id = 2;
         INSERT INTO sites VALUES (3, 'c', 'large', {now})",
    );
    assert_eq!(fixture.run_load()[0], "sites 0 1 0");
    let rejects = fixture.run_json("rejects");
    assert_eq!(fixture.run_load()[0], "sites 0 0 0");
    assert_eq!(fixture.run_json("rejects"), rejects);
    assert_eq!(list_rejects(&fixture), ["sites (id=1) name", "sites (id=3) size"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT id, name, size FROM sites ORDER BY id"), ["1|a|1", "2|b|3"]);

    fixture.source.execute("UPDATE sites SET name = 'd', size = 4, seen_at = {now} WHERE id <> 2");
    assert_eq!(fixture.run_load()[0], "sites 1 1 0");
    assert_eq!(list_rejects(&fixture), [""; 0]);
    fixture.source.execute("INSERT INTO staff VALUES (1, 'old')");
    fixture.expect_exit("run", 2, &["staff", "(id=1)", "column `age`"]);
}

fn a_row_that_a_constraint_refuses_is_quarantined(fixture: TestFixture) {
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, code int, note {text})");
    fixture.source.execute(&build_inserts("items", 1..41, |id| format!("{id}, {}, 'a'", id.min(39))));
    fixture.warehouse.execute("CREATE TABLE items (id bigint PRIMARY KEY, code bigint UNIQUE, note {text})");
    fixture.warehouse.execute("CREATE TABLE journal (row_count int)");
    fixture.write_package(&format!(
        "{QUARANTINE}\n[[table]]\nsource = 'items'\ndeletes = 'soft'\nafter = 'INSERT INTO journal SELECT COUNT(*) FROM {{changes}}'"
    ));
    assert_eq!(fixture.run_load(), ["items 39 0 0"]);
    assert_eq!(list_rejects(&fixture), ["items (id=40)"]);

    let note = generate_noise(1, 9000);
    commit_each(
        &fixture,
        &[
            &format!("UPDATE items SET code = 5, note = '{note}' WHERE id = 1"),
            "UPDATE items SET code = 5 WHERE id = 2",
            "DELETE FROM items WHERE id = 2",
            "UPDATE items SET code = 103 WHERE id = 3",
        ],
    );
    fixture.run_load();
    let list_rows =
        || fixture.warehouse.query_rows("SELECT id, code, is_deleted FROM items WHERE id IN (1, 2, 3, 40) ORDER BY id");
    assert_eq!(list_rows(), ["1|1|0", "2|2|1", "3|103|0"]);
    assert_eq!(list_rejects(&fixture), ["items (id=1)", "items (id=40)"]);
    fixture.assert_verified();

    fixture.source.execute("UPDATE items SET code = id + 100 WHERE id IN (1, 40)");
    fixture.run_load();
    assert_eq!(list_rows(), ["1|101|0", "2|2|1", "3|103|0", "40|140|0"]);
    assert_eq!(fixture.warehouse.query_value("SELECT note FROM items WHERE id = 1"), note);
    assert_eq!(fixture.warehouse.query_rows("SELECT row_count FROM journal ORDER BY row_count DESC"), ["39", "2", "2"]);
    assert_eq!(list_rejects(&fixture), [""; 0]);
}

#[test]
fn a_constraint_that_is_added_to_a_table_with_history_costs_only_the_refused_versions() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    fixture
        .source
        .execute("CREATE TABLE items (id int PRIMARY KEY, qty int); INSERT INTO items VALUES (1, 1), (2, 1), (3, 1)");
    fixture.write_package(&format!(
        "[defaults]\n{QUARANTINE}\n[[table]]\nsource = 'items'\nkind = 'dimension'\nhistory = true\n\
         [[table]]\ntarget = 'totals'\nquery = \"SELECT qty, COUNT(*) AS item_count FROM ref('items') GROUP BY qty\""
    ));
    fixture.run_load();
    fixture.warehouse.execute("ALTER TABLE items ADD CONSTRAINT is_positive CHECK (qty > 0)");
    fixture.source.execute(
        "UPDATE items SET qty = 2; UPDATE items SET qty = -1; UPDATE items SET qty = 3 WHERE id = 1; DELETE FROM items WHERE id = 3",
    );
    fixture.expect_exit("run", 0, &["(id=2)", "is_positive"]);
    let versions = fixture.warehouse.query_rows("SELECT id, qty, is_deleted FROM items ORDER BY id, valid_from");
    assert_eq!(versions, ["1|1|0", "1|2|0", "1|3|0", "2|1|0", "2|2|0", "3|1|0", "3|2|0", "3|2|1"]);
    assert_eq!(list_rejects(&fixture), ["items (id=2)"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT qty, item_count FROM totals ORDER BY qty"), ["2|1", "3|1"]);

    fixture.warehouse.execute("ALTER TABLE items DROP CONSTRAINT is_positive");
    fixture.run_json("reload");
    assert_eq!(list_rejects(&fixture), [""; 0]);
    fixture.assert_verified();
}

mod a_query_quarantines_the_rows_whose_output_fails {
    use crate::database::DatabaseKind::*;
    conformance!(@pairs a_query_quarantines_the_rows_whose_output_fails:
        sqlite_to_postgres(Sqlite, Postgres),
        sqlite_to_sqlserver(Sqlite, SqlServer)
    );
}

fn a_query_quarantines_the_rows_whose_output_fails(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE sales (id int PRIMARY KEY, shop int, qty int); INSERT INTO sales VALUES (1, 1, 2), (2, 2, 0), (3, 3, 5);
         CREATE TABLE shops (id int PRIMARY KEY, rent int); INSERT INTO shops VALUES (1, 60), (2, 60), (3, 60)",
    );
    fixture.write_package(&format!(
        "{QUARANTINE}\n[[table]]\ntarget = 'rents'\nkind = 'dimension'\nhistory = true\nkey = 'id'\n\
         query = 'SELECT s.id, p.rent / s.qty AS rent FROM sales s JOIN shops p ON p.id = s.shop UNION ALL SELECT -id, rent FROM shops'\n\
         [[table]]\ntarget = 'ratios'\nquery = 'SELECT shop, CAST(60 / SUM(qty) AS int) AS ratio FROM sales GROUP BY shop'"
    ));
    let list_versions =
        || fixture.warehouse.query_rows("SELECT id, rent, is_deleted FROM rents WHERE id > 0 ORDER BY id, valid_from");
    let list_ratios = || fixture.warehouse.query_rows("SELECT shop, ratio FROM ratios ORDER BY shop");
    fixture.run_load();
    assert_eq!(list_rejects(&fixture), ["ratios (shop=2) ratio", "rents (id=2) rent"]);

    let set_quantities = |changes: &[(u8, u8)]| {
        changes
            .iter()
            .for_each(|(id, qty)| fixture.source.execute(&format!("UPDATE sales SET qty = {qty} WHERE id = {id}")));
    };
    set_quantities(&[(1, 3), (1, 0), (3, 0), (3, 6), (2, 1), (2, 2)]);
    for command in ["run", "reload"] {
        fixture.run_json(command);
        assert_eq!(list_versions(), ["1|30|0", "1|20|0", "2|60|0", "2|30|0", "3|12|0", "3|10|0"], "{command}");
        assert_eq!(list_ratios(), ["1|30", "2|30", "3|10"], "{command}");
        assert_eq!(list_rejects(&fixture), ["ratios (shop=1) ratio", "rents (id=1) rent"], "{command}");
        fixture.assert_verified();
    }
    fixture.source.execute("DELETE FROM sales WHERE id = 1");
    fixture.run_load();
    assert_eq!(list_versions()[..3], ["1|30|0", "1|20|0", "1|20|1"]);
    assert_eq!(list_ratios(), ["2|30", "3|10"]);
    assert_eq!(list_rejects(&fixture), [""; 0]);
    fixture.assert_verified();
}

#[test]
fn a_constraint_on_the_table_of_a_query_quarantines_its_rows() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    fixture.source.execute("CREATE TABLE sales (id int PRIMARY KEY, qty int); INSERT INTO sales VALUES (1, 1), (2, 2)");
    fixture.write_package(&format!(
        "{QUARANTINE}\n[[table]]\ntarget = 'keyed'\nquery = 'SELECT id, qty FROM sales'\n\
         [[table]]\ntarget = 'keyless'\nquery = 'SELECT qty FROM sales'"
    ));
    fixture.run_load();
    fixture.warehouse.execute("ALTER TABLE keyed ADD CHECK (qty > 0); ALTER TABLE keyless ADD CHECK (qty > 0)");
    for (change, keyed, keyless, reject_count) in [
        ("UPDATE sales SET qty = 3 * id - 3; INSERT INTO sales VALUES (3, 0)", ["1", "3"], &["3"][..], 4),
        ("UPDATE sales SET qty = 4 WHERE id = 2", ["1", "4"], &["4"], 4),
        ("UPDATE sales SET qty = 2 WHERE id = 1; DELETE FROM sales WHERE id = 3", ["2", "4"], &["2", "4"], 0),
    ] {
        fixture.source.execute(change);
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT qty FROM keyed ORDER BY qty"), keyed, "{change}");
        assert_eq!(fixture.warehouse.query_rows("SELECT qty FROM keyless ORDER BY qty"), keyless, "{change}");
        assert_eq!(list_rejects(&fixture).len(), reject_count, "{change}");
        fixture.assert_verified();
    }
}

#[test]
fn a_row_with_two_errors_is_listed_once() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    fixture.source.execute("CREATE TABLE items (id int PRIMARY KEY, qty int); INSERT INTO items VALUES (1, 1), (2, 1)");
    fixture.warehouse.execute("CREATE TABLE items (id bigint PRIMARY KEY, qty bigint CHECK (qty > 0))");
    fixture.write_package(&format!(
        "{QUARANTINE}\n[[table]]\nsource = 'items'\n\
         [[table]]\nsource = 'items'\ntarget = 'shares'\nselect = {{ item = 't.id', share = '10 / t.qty' }}"
    ));
    fixture.run_load();
    let refusals = ["items (id=1)", "shares (item=1) share"];
    for (qty, expected) in [("0", refusals), ("'many'", ["items (id=1) qty", "shares (id=1) qty"]), ("0", refusals)] {
        fixture.source.execute(&format!("UPDATE items SET qty = {qty} WHERE id = 1"));
        fixture.run_load();
        assert_eq!(list_rejects(&fixture), expected, "{qty}");
        fixture.assert_verified();
    }
}

mod a_constraint_of_a_table_with_no_key_quarantines_each_copy {
    use crate::database::DatabaseKind::*;
    conformance!(@pairs a_constraint_of_a_table_with_no_key_quarantines_each_copy:
        sqlite_to_postgres(Sqlite, Postgres),
        sqlite_to_sqlserver(Sqlite, SqlServer)
    );
}

fn a_constraint_of_a_table_with_no_key_quarantines_each_copy(fixture: TestFixture) {
    fixture.source.execute("CREATE TABLE readings (level int); INSERT INTO readings VALUES (1), (2)");
    fixture.write_package(&format!("{QUARANTINE}\n[[table]]\nsource = 'readings'"));
    fixture.run_load();
    fixture.warehouse.execute("CREATE UNIQUE INDEX one_copy ON readings (level)");
    let assert_loaded = |command: &str, levels: &[&str], reject_count: usize| {
        fixture.run_json(command);
        assert_eq!(fixture.warehouse.query_rows("SELECT level FROM readings ORDER BY level"), levels, "{command}");
        assert_eq!(list_rejects(&fixture).len(), reject_count, "{command}");
        fixture.assert_verified();
    };
    fixture.source.execute("INSERT INTO readings VALUES (1), (1), (3); DELETE FROM readings WHERE level = 2");
    assert_loaded("run", &["1", "3"], 2);
    assert_loaded("reload", &["1", "3"], 2);
    fixture.source.execute("UPDATE readings SET level = 4 WHERE rowid = 1");
    assert_loaded("run", &["1", "3", "4"], 1);
    fixture.source.execute("DELETE FROM readings WHERE level = 1");
    assert_loaded("run", &["3", "4"], 0);
}
