//! What `check` reports about a package file, and what a file may contain.

use crate::database::DatabaseKind;
use crate::fixture::{CommandOutput, TestFixture};

conformance!(a_dropped_column_may_stay_in_exclude);

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, name varchar(9), secret varchar(9));
    INSERT INTO items VALUES (1, 'one', 'hidden');";

fn list_failures(outcome: &CommandOutput) -> Vec<String> {
    let report = outcome.parse_json();
    let failures = report["checks"].as_array().unwrap().iter().filter(|check| check["severity"] == "blocker");
    failures.map(|check| check["text"].as_str().unwrap().to_owned()).collect()
}

/// `expected` has the line and a part of the text of each failure.
#[track_caller]
fn assert_failures(outcome: &CommandOutput, expected: &[(usize, &str)]) {
    let failures = list_failures(outcome);
    for (line, text) in expected {
        let is_match =
            |failure: &String| failure.starts_with(&format!("nightload.toml:{line}: ")) && failure.contains(text);
        assert!(failures.iter().any(is_match), "no failure has line {line} and `{text}`: {failures:#?}");
    }
    assert_eq!(failures.len(), expected.len(), "{failures:#?}");
}

#[test]
fn check_lists_every_mistake_at_once() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    fixture.source.execute(&format!("{ITEMS} CREATE TABLE sales (id int PRIMARY KEY, item int)"));
    fixture.write_package(
        "[[table]]\nsource = 'itmes'\n\
         [[table]]\nsource = 'items'\nsurrogate_key = 'sk'\ndeletes = 'soft'\n\
         exclude = ['secert', 'nmae']\nhistory = ['colour']\n\
         [[table]]\nsource = 'sales'\nlookup.a = { dimension = 'nothing', on = 'item' }\n\
         lookup.b = { dimension = 'items', on = 'itme', current = true }\n\
         where = 'nosuch(id) > 0'\nafter = 'selec oops'\n\
         select.id = 't.id'\nselect.x = 't.nope'\nselect.y = 'missing(t.item)'\n",
    );
    let mut expected = vec![
        (8, "itmes"),
        (13, "secert"),
        (13, "nmae"),
        (14, "colour"),
        (17, "nothing"),
        (18, "itme"),
        (19, "nosuch"),
        (20, "selec"),
        (22, "nope"),
        (23, "missing"),
    ];
    assert_failures(&fixture.run_command("check --json").expect_exit(4, &[]), &expected);
    fixture.expect_exit("run", 2, &["nightload.toml:8", "`nightload check` lists"]);

    fixture.edit_package("surrogate_key", "surogate_key");
    fixture.edit_package("'missing(t.item)'\n", "'missing(t.item)'\nkind = 'fakt'\n[[table]]\ntarget = 'no_source'\n");
    expected.extend([(11, "surogate_key"), (24, "fakt"), (25, "missing key `source`")]);
    let outcome = fixture.run_command("check --json").expect_exit(2, &[]);
    assert_failures(&outcome, &expected);
    assert_eq!(outcome.parse_json()["exit_code"], 2);
    assert!(!fixture.warehouse.has_table("nightload_packages"));
}

#[test]
fn check_compiles_steps_without_running_them() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
        fixture.source.execute(ITEMS);
        fixture.warehouse.execute("CREATE TABLE seen (n {identity}, id bigint)");
        let valid_steps = "before = \"INSERT INTO seen (id) VALUES (0); DELETE FROM seen WHERE ';' = 'x'\"\n\
            after = ['INSERT INTO seen (id) SELECT c.id FROM {changes} c JOIN {target} t ON t.id = c.id',\n\
            'CREATE TABLE made (id bigint); INSERT INTO made SELECT id FROM {changes}; DROP TABLE made',\n";
        fixture.write_package(&format!(
            "[[table]]\nsource = 'items'\n{valid_steps}'selec oops',\n'INSERT INTO nosuch SELECT id FROM {{changes}}',\n\
             'INSERT INTO seen (id) SELECT nope FROM {{target}}']"
        ));
        assert_failures(
            &fixture.run_command("check --json").expect_exit(4, &[]),
            &[(12, "`after`"), (13, "nosuch"), (14, "nope")],
        );

        fixture.write_package(&format!("[[table]]\nsource = 'items'\n{valid_steps}]"));
        fixture.expect_exit("setup", 0, &[]);
        fixture.expect_exit("check", 0, &[]);
        fixture.run_load();
        fixture.expect_exit("check", 0, &[]);
        // An identity would show even an insert that was rolled back.
        assert_eq!(fixture.warehouse.query_rows("SELECT n, id FROM seen ORDER BY n"), ["1|0", "2|1"]);
    }
}

#[test]
fn check_compiles_procedural_and_utility_statements_in_postgres() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    fixture.source.execute(ITEMS);
    fixture.warehouse.execute(
        "CREATE SEQUENCE calls; CREATE MATERIALIZED VIEW totals AS SELECT 1 AS n;
         CREATE PROCEDURE count_call() LANGUAGE sql AS $$ SELECT nextval('calls') $$",
    );
    for (step, failure) in [
        ("REFRESH MATERIALIZED VIEW totals; CALL count_call(); DO $$ BEGIN PERFORM nextval('calls'); END $$", None),
        ("REFRESH MATERIALIZED VIEW totlas", Some("totlas")),
        ("CALL count_cal()", Some("count_cal")),
        ("DO $$ BEGIN oops; END $$", Some("oops")),
    ] {
        fixture.write_package(&format!("[[table]]\nsource = 'items'\nafter = \"{step}\""));
        assert_failures(&fixture.run_command("check --json"), &Vec::from_iter(failure.map(|text| (9, text))));
    }
    assert_eq!(fixture.warehouse.query_value("SELECT nextval('calls')"), "1");
}

#[test]
fn variables_are_expanded_in_every_string_but_sql() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    fixture.source.execute(ITEMS);
    fixture.write_package(
        "memory = '${SIZE}MiB'\n[[table]]\nsource = '${TABLE}'\ntarget = '${STAGE}_items'\nexclude = ['${HIDDEN}']\n\
         rename = { '${COLUMN}' = '$${literal}' }\nwhere = \"name <> '${COLUMN}' AND name <> '${UNSET}'\"",
    );
    fixture.edit_package("[[table]]", "schema = '${STAGE}_mart'\n[[table]]");
    let variables = [("SIZE", "64"), ("TABLE", "items"), ("STAGE", "test"), ("HIDDEN", "secret"), ("COLUMN", "name")];
    let run = |variables: &[(&str, &str)]| {
        CommandOutput::from_child(fixture.build_command("run").envs(variables.to_vec()).spawn().unwrap())
    };
    run(&variables[1..]).expect_exit(2, &["nightload.toml:2", "SIZE is not set"]);
    run(&variables).expect_exit(0, &[]);
    assert_eq!(
        fixture.warehouse.query_value("SELECT to_json(t) FROM test_mart.test_items t"),
        r#"{"id":1,"${literal}":"one"}"#
    );

    fixture.write_package("[[table]]\nsource = 'postgres://etl:${PASSWORD}@db1/shop'");
    let outcome = run(&[("PASSWORD", "hunter2")]).expect_exit(2, &[]);
    assert!(!outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
}

fn a_dropped_column_may_stay_in_exclude(fixture: TestFixture) {
    fixture.source.execute(ITEMS);
    fixture.write_package("[[table]]\nsource = 'items'\nexclude = ['secret']");
    fixture.run_load();
    fixture.source.execute("ALTER TABLE items DROP COLUMN secret");
    fixture.source.execute("UPDATE items SET name = 'two'");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT * FROM items"), ["1|two"]);
    fixture.edit_package("['secret']", "['secret', 'nmae']");
    fixture.expect_exit("run", 2, &["did you mean `name`"]);
}

#[test]
fn a_renamed_column_does_not_escape_exclude() {
    for source in [DatabaseKind::Postgres, DatabaseKind::Sqlite] {
        let fixture = TestFixture::new(source, DatabaseKind::Sqlite);
        fixture.source.execute(ITEMS);
        fixture.write_package("[[table]]\nsource = 'items'\nexclude = ['secret']");
        fixture.run_load();
        fixture.source.execute("ALTER TABLE items RENAME secret TO private");
        fixture.expect_exit("run", 2, &["renamed to `private`"]);
        fixture.source.execute("ALTER TABLE items DROP COLUMN private");
        fixture.run_load();
        fixture.source.execute("ALTER TABLE items ADD qty int DEFAULT 7");
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT * FROM items"), ["1|one|7"]);
    }
}
