//! Masked columns: no clear value reaches the warehouse or any output.

use std::path::Path;

use nightload_connectors::REGISTRY;
use nightload_core::connector::ConnectionString;
use nightload_core::model::Value;
use nightload_core::sql::Select;

use crate::database::Database;
use crate::database::DatabaseKind::{Postgres, Sqlite};
use crate::fixture::TestFixture;

/// Every clear text has this, and every clear number the digits.
const SECRET_MARKERS: [&str; 2] = ["secret", "98765432"];
const KEY: &str = "a key that is long enough";
/// From `printf 987654321 | openssl dgst -sha256 -hmac "$KEY"`.
const FIRST_HASH: &str = "3a9c1cc7c700ba751a19a72a97ce6e593416bd8a6591fc7d822ab35d12862890";

mod a_clear_value_is_in_no_table_and_no_output {
    use crate::database::DatabaseKind::*;
    conformance!(@pairs a_clear_value_is_in_no_table_and_no_output:
        sqlite_to_sqlite(Sqlite, Sqlite),
        postgres_to_sqlserver(Postgres, SqlServer),
        sqlserver_to_postgres(SqlServer, Postgres)
    );
}

/// Every value of every table, nightload's own included.
fn dump_database(database: &Database) -> String {
    let connection_string = ConnectionString::new(&database.url, Path::new("")).unwrap();
    let mut connection = REGISTRY.open_warehouse(&connection_string, &Default::default()).unwrap();
    let names = connection.list_tables().unwrap();
    let mut dump = String::new();
    for table in connection.describe_tables(&names).unwrap().into_iter().flatten() {
        let scan = connection.scan_rows(&table.columns, &Select::scan_unaliased(&table.name), &mut |row| {
            for (cell, column) in row.cells().zip(&table.columns) {
                dump += &format!("{}: {}\n", table.name, Value::decode(cell, column)?);
            }
            Ok(())
        });
        scan.unwrap();
    }
    dump
}

#[track_caller]
fn assert_no_secret(text: &str) {
    let leaks: Vec<_> = text
        .lines()
        .filter(|line| SECRET_MARKERS.iter().any(|marker| line.contains(marker)) || line.contains(KEY))
        .collect();
    assert_eq!(leaks, [""; 0]);
}

/// Returns the command's standard output.
#[track_caller]
fn run_without_secret(fixture: &TestFixture, arguments: &str, exit_code: i32) -> String {
    let output = fixture.run_command(arguments).expect_exit(exit_code, &[]);
    assert_no_secret(&format!("{}{}", output.stdout, output.stderr));
    output.stdout
}

fn a_clear_value_is_in_no_table_and_no_output(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE people (ssn bigint PRIMARY KEY, email varchar(30), card varchar(30), age int);
         CREATE TABLE visits (id int PRIMARY KEY, ssn bigint, email varchar(30));
         CREATE TABLE notes (email varchar(30), card varchar(30));
         INSERT INTO people VALUES (987654321, 'secret@a', 'secret-1111', 30), (987654322, NULL, NULL, 40);
         INSERT INTO visits VALUES (1, 987654321, 'secret@b'); INSERT INTO notes VALUES ('secret@c', 'secret-3333')",
    );
    fixture.write_package(&format!(
        "[mask]\nkey = '{KEY}'\ncolumns = {{ '*.ssn' = 'hash', '*.email' = 'null', 'card' = 'last4' }}\n\
         [[table]]\nsource = 'people'\nkind = 'dimension'\nhistory = true\nsurrogate_key = 'sk'\ntypes.age = 'smallint'\n\
         [[table]]\nsource = 'visits'\njoin.p = {{ source = 'people', on = 'ssn' }}\n\
         lookup.person_sk = {{ dimension = 'people', on = 'ssn', current = true }}\n\
         select = {{ id = 't.id', ssn = 't.ssn', email = 't.email', card = 'p.card' }}\n\
         [[table]]\ntarget = 'cards'\nquery = 'SELECT card, COUNT(*) AS holder_count FROM people GROUP BY card'\n\
         [[table]]\nsource = 'notes'\ncapture = 'full'"
    ));
    run_without_secret(&fixture, "run", 0);
    fixture.source.execute("UPDATE people SET card = 'secret-2222' WHERE age = 30");
    fixture.source.execute(
        "UPDATE people SET ssn = 987654323 WHERE age = 40; INSERT INTO visits VALUES (2, 987654323, 'secret@d');
         UPDATE notes SET card = 'secret-4444'",
    );
    for command in ["changes", "changes --all --json"] {
        assert!(run_without_secret(&fixture, command, 0).contains(FIRST_HASH));
    }
    for command in ["run", "verify", "reload"] {
        run_without_secret(&fixture, command, 0);
    }
    let visits = fixture.warehouse.query_rows(
        "SELECT v.id, v.email, v.card, p.age FROM visits v JOIN people p ON p.sk = v.person_sk AND p.ssn = v.ssn ORDER BY v.id",
    );
    assert_eq!(visits, ["1|NULL|2222|30", "2|NULL|NULL|40"]);
    let versions =
        fixture.warehouse.query_rows("SELECT ssn, email, card FROM people WHERE age = 30 ORDER BY valid_from");
    assert_eq!(versions, [format!("{FIRST_HASH}|NULL|1111"), format!("{FIRST_HASH}|NULL|2222")]);
    assert_eq!(fixture.warehouse.query_rows("SELECT card FROM cards WHERE card IS NOT NULL"), ["2222"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT email, card FROM notes"), ["NULL|4444"]);

    fixture.source.execute("UPDATE people SET age = 70000 WHERE age = 30");
    assert!(run_without_secret(&fixture, "run --json", 2).contains(FIRST_HASH));
    run_without_secret(&fixture, "reload", 2);
    assert_no_secret(&dump_database(&fixture.warehouse));
    fixture.source.execute("UPDATE people SET age = 31 WHERE age = 70000");
    for command in ["run", "status", "history"] {
        run_without_secret(&fixture, command, 0);
    }
    fixture.warehouse.execute("DELETE FROM people WHERE age = 31");
    assert!(run_without_secret(&fixture, "verify", 4).contains(FIRST_HASH));
    let dump = dump_database(&fixture.warehouse);
    assert!(dump.contains("nightload_rejects: ") && dump.contains("nightload_mirror_"), "{dump}");
    assert_no_secret(&dump);
}

#[test]
fn a_changed_mask_stops_the_run_until_the_stored_values_are_gone() {
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture
        .source
        .execute("CREATE TABLE people (id int PRIMARY KEY, ssn text); INSERT INTO people VALUES (1, 'secret-1')");
    fixture.write_package(&format!(
        "[mask]\nkey = '{KEY}'\ncolumns = {{}}\n[[table]]\nsource = 'people'\nkind = 'dimension'\nhistory = true\n\
         [[table]]\nsource = 'people'\ntarget = 'codes'\nselect = {{ id = 't.id', code = 'lower(t.ssn)' }}"
    ));
    fixture.run_load();
    fixture.source.execute("UPDATE people SET ssn = '987654321'");
    fixture.run_load();

    fixture.edit_package("{}", "{ 'ssn' = 'hash' }");
    let words = ["`ssn` from none to hash", "still have the clear values", "reload --replace main.people main.codes"];
    fixture.expect_exit("run", 2, &words);
    fixture.warehouse.execute("ALTER TABLE people DROP COLUMN ssn");
    fixture.expect_exit("reload", 2, &["`code` from none to hash"]);
    fixture.expect_exit("reload --replace codes", 0, &[]);
    assert_eq!(fixture.warehouse.query_rows("SELECT ssn FROM people ORDER BY valid_from"), ["NULL", FIRST_HASH]);
    assert_eq!(fixture.warehouse.query_rows("SELECT code FROM codes"), [FIRST_HASH]);
    assert_no_secret(&dump_database(&fixture.warehouse));

    fixture.edit_package(KEY, "another key that is long enough");
    fixture.expect_exit("run", 2, &["`ssn` from hash with key", "would not match the new values"]);
    fixture.expect_exit("reload --replace", 0, &[]);
    assert_ne!(fixture.warehouse.query_value("SELECT ssn FROM people"), FIRST_HASH);
    fixture.assert_verified();

    fixture.source.execute("ALTER TABLE people RENAME ssn TO former_ssn; ALTER TABLE people ADD ssn text");
    fixture.expect_exit("run", 2, &["may have been renamed to `former_ssn`, which has no mask"]);
    assert_no_secret(&dump_database(&fixture.warehouse));
}

#[test]
fn a_possible_rename_of_a_masked_column_stops_the_run_until_the_new_name_has_an_entry() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    fixture.source.execute(
        "CREATE TABLE people (id int PRIMARY KEY, card text, name text); INSERT INTO people VALUES (1, 'secret-1111', 'Ann');
         CREATE TABLE polled (id int PRIMARY KEY, card text); INSERT INTO polled VALUES (1, 'secret-2222')",
    );
    fixture.write_package(
        "[mask]\ncolumns = { 'people.card' = 'last4', 'polled.card' = 'last4' }\n\
         [[table]]\nsource = 'people*'\n[[table]]\nsource = 'polled'\ncapture = 'full'",
    );
    fixture.run_load();

    fixture.source.execute("ALTER TABLE polled RENAME card TO number");
    fixture.edit_package(", 'polled.card' = 'last4'", "");
    for command in ["run", "verify", "reload --replace"] {
        fixture.expect_exit(command, 2, &["`card` of main.polled may have been renamed to `number`"]);
    }
    fixture.edit_package("columns = { ", "columns = { 'polled.number' = 'last4', ");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_value("SELECT number FROM polled"), "2222");

    fixture.source.execute("ALTER TABLE polled DROP number; ALTER TABLE polled ADD note text DEFAULT 'public'");
    fixture.expect_exit("run", 2, &["may have been renamed to `note`", "`main.polled.note`", "\"unmasked\""]);
    fixture.edit_package("'polled.number' = 'last4'", "'polled.note' = 'unmasked'");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_value("SELECT note FROM polled"), "public");

    fixture.source.execute(
        "CREATE TABLE people_backup (id int PRIMARY KEY, card text, name text); INSERT INTO people_backup SELECT * FROM people",
    );
    fixture.expect_exit("run", 2, &["main.people_backup may be main.people under another name, or a copy"]);
    fixture.source.execute(
        "DROP TABLE people_backup; ALTER TABLE people RENAME card TO swapped;
         ALTER TABLE people RENAME name TO card; ALTER TABLE people RENAME swapped TO name",
    );
    fixture.expect_exit("run", 2, &["`card` of main.people may have been renamed to `name`"]);
    assert_no_secret(&dump_database(&fixture.warehouse));
}

#[test]
fn a_new_mask_reaches_unloaded_columns_and_duplicate_keys() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    fixture
        .source
        .execute("CREATE TABLE people (ssn int, email text); INSERT INTO people VALUES (987654321, 'secret@a')");
    fixture.write_package(&format!(
        "[mask]\nkey = '{KEY}'\ncolumns = {{ ssn = 'hash' }}\n[[table]]\nsource = 'people'\nkey = 'ssn'\nexclude = []\n\
         [[table]]\nsource = 'people'\ntarget = 'lengths'\nkey = 'ssn'\nselect = {{ ssn = 't.ssn', size = 'length(t.email)' }}"
    ));
    fixture.run_load();
    fixture.edit_package("ssn = 'hash'", "ssn = 'hash', email = 'null'");
    fixture.edit_package("[]", "['email']");
    fixture.edit_package(", size = 'length(t.email)'", "");
    fixture.expect_exit("run", 2, &["main.people still has the clear values of `email`"]);
    fixture.warehouse.execute("ALTER TABLE people DROP email");
    fixture.expect_exit("run", 2, &["main.lengths still has values in `size`", "`email` of main.people"]);
    fixture.warehouse.execute("ALTER TABLE lengths DROP size");
    fixture.run_load();

    fixture.source.execute("INSERT INTO people VALUES (987654321, 'secret@b')");
    for command in ["changes", "verify", "run"] {
        run_without_secret(&fixture, command, 3);
    }
    assert_no_secret(&dump_database(&fixture.warehouse));
}

#[test]
fn the_labels_of_a_masked_enum_are_not_stored() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TYPE illness AS ENUM ('secret-a', 'secret-b');
         CREATE TABLE logged (id int PRIMARY KEY, main illness, others illness[]); INSERT INTO logged VALUES (1, 'secret-a');
         CREATE TABLE polled (id serial PRIMARY KEY, main illness); INSERT INTO polled VALUES (1, 'secret-b')",
    );
    fixture.write_package(&format!(
        "[mask]\nkey = '{KEY}'\ncolumns = {{ main = 'null', others = 'hash' }}\n\
         [[table]]\nsource = 'logged'\n[[table]]\nsource = 'polled'\ncapture = 'timestamp'\ncursor = 'id'"
    ));
    fixture.run_load();
    assert_no_secret(&dump_database(&fixture.warehouse));
}

#[test]
fn a_masked_column_that_takes_the_name_of_a_dropped_one_stops_the_run() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    fixture.source.execute(
        "CREATE TABLE people (id int PRIMARY KEY, note text, age int, card text); CREATE TABLE cards (card text PRIMARY KEY);
         INSERT INTO people VALUES (1, 'a', 30, 'secret-1111')",
    );
    fixture.write_package(&format!(
        "[defaults]\ncapture = 'full'\n[mask]\nkey = '{KEY}'\ncolumns = {{ card = 'hash' }}\n[[table]]\nsource = '*'"
    ));
    fixture.run_load();
    fixture.source.execute("ALTER TABLE people DROP note; ALTER TABLE people RENAME card TO note");
    fixture.expect_exit("run", 2, &["`card` of main.people may have been renamed to `note`,"]);
    assert_no_secret(&dump_database(&fixture.warehouse));
}

#[test]
fn a_new_mask_reaches_old_errors_rejects_and_computed_columns() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    let control = Database::new(Sqlite);
    fixture.source.execute(
        "CREATE TABLE people (ssn int PRIMARY KEY, age int); INSERT INTO people VALUES (987654321, 1);
         CREATE TABLE cards (id int PRIMARY KEY, number text, name text); INSERT INTO cards VALUES (1, 'secret-1', 'Ann')",
    );
    fixture.write_package(&format!(
        "[control]\nurl = '{}'\n[mask]\nkey = '{KEY}'\ncolumns = {{}}\n[[table]]\nsource = 'people'\ntypes.age = 'smallint'\n\
         [[table]]\nsource = 'cards'\nhistory = true\n\
         select = {{ id = 't.id', label = 'lower(t.number)', prefix = 'substr(t.number, 1, 6)' }}",
        control.url
    ));
    fixture.run_load();
    fixture.source.execute("UPDATE people SET age = 'old'");
    fixture.expect_exit("run", 2, &["987654321"]);
    fixture.source.execute("UPDATE people SET age = 2");
    fixture.edit_package("'lower(t.number)', prefix = 'substr(t.number, 1, 6)'", "'t.name'");
    fixture.run_load();
    let dump = dump_database(&fixture.warehouse) + &dump_database(&control);
    for table in ["nightload_runs", "nightload_rejects"] {
        assert!(dump.lines().any(|line| line.contains(table) && line.contains("987654321")), "{table}: {dump}");
    }

    fixture.edit_package("{}", "{ ssn = 'hash', number = 'last4' }");
    fixture.expect_exit("reload --replace people", 2, &["main.cards still has values in `label`, `prefix`"]);
    fixture.warehouse.execute("ALTER TABLE cards DROP label; ALTER TABLE cards DROP prefix");
    fixture.expect_exit("reload --replace people", 0, &[]);
    assert_eq!(fixture.warehouse.query_rows("SELECT label FROM cards ORDER BY valid_from"), ["NULL", "Ann"]);
    assert_no_secret(&(dump_database(&fixture.warehouse) + &dump_database(&control)));
}

#[test]
fn a_new_mask_replaces_the_clear_values_of_a_query() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    fixture
        .source
        .execute("CREATE TABLE cards (id int PRIMARY KEY, number text); INSERT INTO cards VALUES (1, 'secret-1111')");
    let query = "query = 'SELECT id, MAX(number) AS number FROM cards GROUP BY id'";
    fixture.write_package(&format!(
        "[mask]\ncolumns = {{}}\n[[table]]\ntarget = 'latest'\n{query}\n[[table]]\ntarget = 'versions'\nhistory = true\n{query}"
    ));
    fixture.run_load();
    fixture.edit_package("{}", "{ number = 'last4' }");
    fixture.expect_exit("run", 2, &["main.versions reads has changed"]);
    fixture.expect_exit("reload --replace versions", 0, &[]);
    fixture.run_load();
    assert_eq!(
        fixture.warehouse.query_rows("SELECT number FROM latest UNION ALL SELECT number FROM versions"),
        ["1111"; 2]
    );
    assert_no_secret(&dump_database(&fixture.warehouse));
}

#[test]
fn an_invalid_mask_is_reported_with_its_line_before_any_row_moves() {
    let fixture = TestFixture::new(Sqlite, Sqlite);
    fixture.source.execute(
        "CREATE TABLE people (ssn int PRIMARY KEY, seen_at DATETIME);
         CREATE TABLE visits (id int PRIMARY KEY, person int REFERENCES people (ssn))",
    );
    for (mask_keys, table_keys, expected) in [
        ("key = 'k'\ncolumns = { 'people.snn' = 'hash' }", "", ":9: the mask `people.snn` matches no column"),
        ("columns = { 'people.ssn' = 'hash' }", "", ":7: `hash` needs a `key`"),
        ("key = '${NIGHTLOAD_UNSET}'\ncolumns.ssn = 'hash'", "", ":8: the environment variable NIGHTLOAD_UNSET"),
        ("columns = { 'people.ssn' = 'last5' }", "", ":8: unknown value `last5`"),
        ("columns = { 'people.ssn' = 'last4' }", "", ":9: `ssn` is part of the key"),
        ("columns.seen_at = 'null'", "capture = 'timestamp'\ncursor = 'seen_at'", ":12: the cursor has a mask"),
        (
            "key = 'k'\ncolumns.ssn = 'hash'",
            "[[table]]\nsource = 'visits'",
            ":13: `person` of main.visits has the clear",
        ),
        (
            "key = 'k'\ncolumns.person = 'hash'",
            "[[table]]\nsource = 'visits'\njoin.p = { source = 'people', on = 'person' }",
            ":14: `person` cannot be matched",
        ),
    ] {
        fixture.write_package(&format!("[mask]\n{mask_keys}\n[[table]]\nsource = 'people'\n{table_keys}"));
        fixture.expect_exit("run", 2, &[expected]);
    }
    assert!(!fixture.warehouse.has_table("nightload_packages"));
}
