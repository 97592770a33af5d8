//! Failures and edits of the package file cost no version that the log or a replica still has.

use crate::database::DatabaseKind::{Postgres, SqlServer, Sqlite};
use crate::fixture::{TestFixture, build_inserts};

const CUSTOMERS: &str = "[[table]]\nsource = 'customers'\nkind = 'dimension'\nhistory = true\n";
const OTHER: &str = "[[table]]\nsource = 'other'\n";
const SALES: &str = "[[table]]\nsource = 'sales'\nkind = 'fact'\n\
    join.c = { source = 'customers', on = ['customer'], at = 'sold_at' }\n[table.select]\nid = 't.id'\ncity = 'c.city'\n";

fn create_tables(fixture: &TestFixture) {
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, city varchar(9), tier int); INSERT INTO customers VALUES (1, 'oslo', 1);
         CREATE TABLE sales (id int PRIMARY KEY, customer int, qty int, note varchar(9), sold_at {time});
         INSERT INTO sales VALUES (1, 1, 1, 'gift', '2020-01-01');
         CREATE TABLE other (id int PRIMARY KEY, name varchar(9)); INSERT INTO other VALUES (1, 'one')",
    );
}

fn load_package(fixture: &TestFixture, tables: &[&str]) {
    write_package(fixture, tables);
    fixture.run_load();
}

fn write_package(fixture: &TestFixture, tables: &[&str]) {
    fixture.write_package(&tables.concat());
    fixture.edit_package("[warehouse]", "timezone = 'UTC'\n[warehouse]");
}

fn move_customer(fixture: &TestFixture, city: &str) {
    fixture.source.execute(&format!("UPDATE customers SET city = '{city}'"));
}

fn list_cities(fixture: &TestFixture) -> Vec<String> {
    fixture.warehouse.query_rows("SELECT city FROM sales ORDER BY id")
}

#[test]
fn a_statement_that_fails_during_a_reload_costs_no_version() {
    for condition in ["disk_full", "query_canceled"] {
        let fixture = TestFixture::postgres();
        create_tables(&fixture);
        load_package(&fixture, &[CUSTOMERS, OTHER]);
        fixture.warehouse.execute(&format!(
            "CREATE SEQUENCE attempts;
             CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS
                 $$BEGIN IF nextval('attempts') = 1 THEN RAISE {condition}; END IF; RETURN NEW; END$$;
             CREATE TRIGGER fail_once BEFORE INSERT ON customers FOR EACH ROW EXECUTE FUNCTION fail_once()"
        ));
        ["rome", "bern", "riga"].iter().for_each(|city| move_customer(&fixture, city));
        fixture.expect_exit("reload other", 1, &["customers"]);
        fixture.run_json("reload other");
        let cities = fixture.warehouse.query_rows("SELECT city FROM customers ORDER BY valid_from");
        assert_eq!(cities, ["oslo", "rome", "bern", "riga"]);
    }
}

#[test]
fn an_edit_keeps_the_pending_versions_of_the_edited_table() {
    const BEFORE: &str = "[[table]]\nsource = 'sales'\nkind = 'dimension'\nhistory = true\n\
        [table.select]\nid = 't.id'\ncustomer = 't.customer'\nqty = 't.qty + 0'\n";
    let new_join = BEFORE.replace("[table.select]", "join.o = { source = 'other', on = ['customer'] }\n[table.select]");
    let new_lookup = BEFORE.replace(
        "[table.select]",
        "lookup.customer_sk = { dimension = 'customers', on = ['customer'], current = true }\n[table.select]",
    );
    let edits = [
        (format!("{BEFORE}note = 't.note'\n"), "note", "gift"),
        (format!("{new_join}name = 'o.name'\n"), "name", "one"),
        (
            format!("{new_lookup}{CUSTOMERS}surrogate_key = 'sk'\n"),
            "(SELECT city FROM customers WHERE sk = customer_sk)",
            "oslo",
        ),
    ];
    for (source, warehouse) in [(Postgres, Postgres), (Sqlite, Sqlite), (Postgres, SqlServer)] {
        for (edited, new_column, expected) in &edits {
            let fixture = TestFixture::new(source, warehouse);
            create_tables(&fixture);
            load_package(&fixture, &[BEFORE]);
            (2..5).for_each(|qty| fixture.source.execute(&format!("UPDATE sales SET qty = {qty}")));
            load_package(&fixture, &[edited]);
            assert_eq!(
                fixture.warehouse.query_rows("SELECT qty FROM sales ORDER BY valid_from"),
                ["1", "2", "3", "4"],
                "{edited}"
            );
            assert_eq!(
                fixture.warehouse.query_value(&format!("SELECT {new_column} FROM sales WHERE valid_to IS NULL")),
                *expected
            );
        }
    }
}

#[test]
fn a_plain_copy_keeps_its_pending_versions_when_it_becomes_derived_and_back() {
    for (source, warehouse) in [(Postgres, Postgres), (Sqlite, Sqlite), (SqlServer, SqlServer)] {
        let fixture = TestFixture::new(source, warehouse);
        create_tables(&fixture);
        fixture.source.execute("INSERT INTO customers VALUES (2, 'lima', 1)");
        load_package(&fixture, &[CUSTOMERS]);
        let list_versions = |id: u8| {
            let sql = format!("SELECT city, is_deleted FROM customers WHERE id = {id} ORDER BY valid_from");
            fixture.warehouse.query_rows(&sql)
        };
        ["rome", "bern"].iter().for_each(|city| move_customer(&fixture, city));
        fixture.source.execute("DELETE FROM customers WHERE id = 2");
        load_package(&fixture, &[CUSTOMERS, "where = 't.tier > 0'"]);
        assert_eq!(list_versions(1), ["oslo|0", "rome|0", "bern|0"], "{source:?}");
        assert_eq!(list_versions(2)[..2], ["lima|0", "rome|0"], "{source:?}");
        fixture.assert_verified();

        ["riga", "kyiv"].iter().for_each(|city| move_customer(&fixture, city));
        load_package(&fixture, &[CUSTOMERS]);
        assert_eq!(list_versions(1), ["oslo|0", "rome|0", "bern|0", "riga|0", "kyiv|0"], "{source:?}");
        fixture.assert_verified();
    }
}

#[test]
fn a_filter_on_a_new_column_keeps_the_pending_versions() {
    const DERIVED: &str = "[[table]]\nsource = 'sales'\nkind = 'dimension'\nhistory = true\n\
        select = { id = 't.id', qty = 't.qty + 0' }\n";
    const QUERY: &str = "[[table]]\ntarget = 'queried'\nhistory = true\nquery = \"SELECT id, qty FROM sales t ";
    for (source, definition, filter) in [
        (Postgres, "int", "t.grade = 1"),
        (Postgres, "int DEFAULT 0", "t.grade = 1 AND t.note = 'gift'"),
        (Sqlite, "int", "t.grade = 1 AND t.note = 'gift'"),
    ] {
        let fixture = TestFixture::new(source, source);
        create_tables(&fixture);
        load_package(&fixture, &[DERIVED, QUERY, "\""]);
        (2..5).for_each(|qty| fixture.source.execute(&format!("UPDATE sales SET qty = {qty}")));
        fixture.source.execute(&format!("ALTER TABLE sales ADD grade {definition}; UPDATE sales SET grade = 1"));
        load_package(&fixture, &[DERIVED, &format!("where = \"{filter}\"\n{QUERY} WHERE {filter}\"")]);
        for target in ["sales", "queried"] {
            let versions = fixture.warehouse.query_rows(&format!("SELECT qty FROM {target} ORDER BY valid_from"));
            assert_eq!(versions, ["1", "2", "3", "4"], "{source:?}, {definition}, {target}");
        }
        fixture.assert_verified();
    }
}

#[test]
fn a_dimension_that_is_put_back_flags_the_rows_that_were_deleted_meanwhile() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    create_tables(&fixture);
    load_package(&fixture, &[CUSTOMERS, OTHER]);
    load_package(&fixture, &[OTHER]);
    fixture.source.execute("DELETE FROM customers");
    load_package(&fixture, &[CUSTOMERS, OTHER]);
    assert_eq!(fixture.warehouse.query_rows("SELECT city FROM customers WHERE is_deleted"), ["oslo"]);
    fixture.assert_verified();
}

#[test]
fn replacing_a_table_keeps_the_past_of_its_dated_join() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    create_tables(&fixture);
    load_package(&fixture, &[SALES]);
    move_customer(&fixture, "rome");
    fixture.run_json("reload --replace");
    assert_eq!(list_cities(&fixture), ["oslo"]);
}

#[test]
fn a_gap_in_a_joined_table_costs_no_version_of_the_table_that_joins_it() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture);
    load_package(
        &fixture,
        &[
            "[[table]]\nsource = 'sales'\nkind = 'dimension'\nhistory = true\njoin.o = { source = 'other', on = ['customer'] }\n\
           [table.select]\nid = 't.id'\nqty = 't.qty'\nname = 'o.name'",
        ],
    );
    (2..5).for_each(|qty| fixture.source.execute(&format!("UPDATE sales SET qty = {qty}")));
    fixture.source.execute("DROP TABLE other; CREATE TABLE other (id int PRIMARY KEY, name varchar(9)); INSERT INTO other VALUES (1, 'uno')");
    fixture.expect_exit("run", 3, &["other"]);
    fixture.run_json("reload other");
    let versions = fixture.warehouse.query_rows("SELECT qty, name FROM sales ORDER BY valid_from");
    assert_eq!(versions, ["1|one", "2|one", "3|one", "4|one", "4|uno"]);
}

#[test]
fn an_edit_that_is_undone_keeps_the_past_of_a_dated_join() {
    let without_at = SALES.replace(", at = 'sold_at'", "");
    let without_city = SALES.replace("city = 'c.city'", "tier = 'c.tier'");
    let other_reader = without_at.replace("kind = 'fact'", "target = 'current_sales'").replace("c.city", "c.tier");
    for (source, warehouse) in [(Postgres, Postgres), (Sqlite, Sqlite)] {
        for edited in [OTHER, &without_at, &without_city, &other_reader] {
            let fixture = TestFixture::new(source, warehouse);
            create_tables(&fixture);
            load_package(&fixture, &[SALES]);
            move_customer(&fixture, "rome");
            fixture.source.execute("INSERT INTO sales VALUES (2, 1, 1, NULL, '2099-01-01')");
            fixture.run_load();
            load_package(&fixture, &[edited]);
            move_customer(&fixture, "bern");
            fixture.run_load();
            load_package(&fixture, &[SALES]);
            assert_eq!(list_cities(&fixture), ["oslo", "bern"], "{edited}");
        }
    }
}

#[test]
fn a_join_that_depends_on_an_unread_change_is_a_gap() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture);
    load_package(&fixture, &[SALES]);
    load_package(&fixture, &[OTHER]);
    move_customer(&fixture, "rome");
    fixture.source.execute("INSERT INTO sales VALUES (2, 1, 1, NULL, now() AT TIME ZONE 'UTC')");
    write_package(&fixture, &[SALES]);
    fixture.expect_exit("run", 3, &["customers", "1 rows of public.sales"]);
    fixture.run_json("reload");
    assert_eq!(list_cities(&fixture)[0], "oslo");
}

#[test]
fn a_suspended_replica_is_dropped_after_its_fact() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture);
    load_package(&fixture, &[SALES]);
    load_package(&fixture, &[OTHER]);
    let count_replicas =
        || fixture.warehouse.query_value("SELECT COUNT(*) FROM pg_tables WHERE tablename LIKE 'nightload_mirror%'");
    assert_eq!(count_replicas(), "1");
    fixture.warehouse.execute("DROP TABLE sales");
    fixture.run_load();
    assert_eq!(count_replicas(), "0");
}

#[test]
fn a_history_table_that_is_put_back_keeps_its_versions_and_keys() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture);
    let customers = format!("{CUSTOMERS}surrogate_key = 'sk'\n");
    load_package(&fixture, &[&customers, OTHER]);
    move_customer(&fixture, "rome");
    fixture.run_load();
    load_package(&fixture, &[OTHER]);
    move_customer(&fixture, "bern");
    load_package(&fixture, &[&customers, OTHER]);
    let versions = fixture.warehouse.query_rows("SELECT sk, city, is_current FROM customers ORDER BY valid_from");
    assert_eq!(versions, ["1|oslo|0", "2|rome|0", "3|bern|1"]);
}

#[test]
fn a_derived_table_counts_each_change_once() {
    let fixture = TestFixture::postgres();
    create_tables(&fixture);
    fixture.write_package(&format!("memory = '128KiB'\n{CUSTOMERS}[[table]]\nsource = 'other'\nwhere = 'id > 0'"));
    fixture.run_load();
    for first_id in [1000, 2000, 3000] {
        fixture.source.execute(&build_inserts("other", first_id..first_id + 500, |id| format!("{id}, 'x'")));
    }
    assert_eq!(fixture.run_json("reload customers")["tables"][1]["changes_read"], 1500);
}

#[test]
fn a_renamed_enum_label_opens_no_version() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TYPE state AS ENUM ('opne', 'closed');
         CREATE TABLE tickets (id int PRIMARY KEY, state state, rank int); INSERT INTO tickets VALUES (1, 'opne', 1)",
    );
    let table = "[[table]]\nsource = 'tickets'\nkind = 'dimension'\nhistory = true\n";
    load_package(&fixture, &[table, table, "target = 'derived'\nwhere = 't.id > 0'"]);
    fixture.source.execute("UPDATE tickets SET rank = 2");
    fixture.source.execute("ALTER TYPE state RENAME VALUE 'opne' TO 'open'");
    fixture.source.execute("UPDATE tickets SET state = 'closed'");
    fixture.run_load();
    for target in ["tickets", "derived"] {
        let versions = fixture.warehouse.query_rows(&format!("SELECT state, rank FROM {target} ORDER BY valid_from"));
        assert_eq!(versions, ["open|1", "open|2", "closed|2"], "{target}");
    }
    fixture.assert_verified();
}
