//! Keys, lookups and filters follow the source's comparison of the source's values, or the run is refused.

use crate::database::DatabaseKind::{ClickHouse, Postgres, SqlServer, Sqlite};
use crate::fixture::TestFixture;
use crate::release::for_each_release;

const STAR_PACKAGE: &str = "
[[table]]
source = 'parent'
kind = 'dimension'
surrogate_key = 'sk'
[[table]]
source = 'child'
lookup.sk = { dimension = 'parent', on = 'code' }
[[table]]
source = 'child'
target = 'joined'
join.p = { source = 'parent', on = 'code' }
select = { id = 't.id', v = 'p.v' }
";
const LOOKUP_QUERY: &str = "SELECT c.id, p.v FROM child c LEFT JOIN parent p ON p.sk = c.sk ORDER BY c.id";

fn create_star(fixture: &TestFixture, key_type: &str, reference_type: &str) {
    fixture.source.execute(&format!(
        "CREATE TABLE parent (code {key_type} PRIMARY KEY, v int);
         CREATE TABLE child (id int PRIMARY KEY, code {reference_type})"
    ));
    fixture.write_package(STAR_PACKAGE);
}

#[track_caller]
fn assert_loaded_matches(fixture: &TestFixture, expected: &[&str]) {
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows(LOOKUP_QUERY), expected, "lookup");
    assert_eq!(fixture.warehouse.query_rows("SELECT id, v FROM joined ORDER BY id"), expected, "join");
    fixture.assert_verified();
}

#[test]
fn a_reference_that_is_too_long_for_the_key_matches_nothing_until_the_key_is_widened() {
    // SQL Server's key column has room for surrogate pairs, and so for some inferred members.
    for (warehouse, inferred_keys) in [(Postgres, &[][..]), (SqlServer, &["abcde"])] {
        let fixture = TestFixture::new(Postgres, warehouse);
        create_star(&fixture, "varchar(4)", "varchar(9)");
        fixture
            .source
            .execute("INSERT INTO parent VALUES ('abcd', 1); INSERT INTO child VALUES (1, 'abcd'), (2, 'abcde')");
        assert_loaded_matches(&fixture, &["1|1", "2|NULL"]);
        fixture.source.execute("INSERT INTO child VALUES (3, 'abcd '), (4, 'wxyz56789')");
        assert_loaded_matches(&fixture, &["1|1", "2|NULL", "3|NULL", "4|NULL"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT code FROM parent WHERE code <> 'abcd'"), inferred_keys);

        fixture.source.execute("ALTER TABLE parent ALTER code TYPE varchar(9); INSERT INTO parent VALUES ('abcde', 2)");
        assert_loaded_matches(&fixture, &["1|1", "2|2", "3|NULL", "4|NULL"]);
    }
}

#[test]
fn a_reference_that_is_too_large_for_the_key_matches_nothing() {
    for (warehouse, key_type, reference_type, max_key) in [
        (Postgres, "numeric(4, 1)", "numeric", 999),
        (SqlServer, "smallint", "numeric(9, 0)", 32767),
        (ClickHouse, "smallint", "bigint", 32767),
    ] {
        let fixture = TestFixture::new(Postgres, warehouse);
        create_star(&fixture, key_type, reference_type);
        fixture.source.execute("INSERT INTO parent VALUES (1, 1); INSERT INTO child VALUES (1, 1), (2, 65537)");
        assert_loaded_matches(&fixture, &["1|1", "2|NULL"]);
        fixture.source.execute(&format!("INSERT INTO child VALUES (3, {max_key}), (4, {max_key} + 1), (5, -32769)"));
        fixture.run_load();
        fixture.source.execute(&format!("INSERT INTO parent VALUES ({max_key}, 2)"));
        assert_loaded_matches(&fixture, &["1|1", "2|NULL", "3|2", "4|NULL", "5|NULL"]);
        assert_eq!(fixture.warehouse.query_value("SELECT COUNT(*) FROM parent"), "2");
    }
}

#[test]
fn a_reference_that_the_key_cannot_hold_is_matched_once_the_key_is_widened() {
    for (key_type, wider_type, reference_type, value) in [
        ("int", "bigint", "numeric", "5000000000"),
        ("numeric(4, 1)", "numeric(12, 1)", "numeric(12, 2)", "70000"),
        ("int", "numeric(12, 2)", "numeric(12, 2)", "1.25"),
        ("date", "timestamp", "timestamp", "'2026-01-01 10:00'"),
    ] {
        let fixture = TestFixture::postgres();
        create_star(&fixture, key_type, reference_type);
        fixture.edit_package("lookup.sk", "deletes = 'soft'\nlookup.sk");
        fixture.source.execute(&format!("INSERT INTO child VALUES (1, {value}), (2, {value})"));
        assert_loaded_matches(&fixture, &["1|NULL", "2|NULL"]);
        fixture.source.execute("DELETE FROM child WHERE id = 2");
        fixture.run_load();
        fixture.source.execute(&format!(
            "ALTER TABLE parent ALTER code TYPE {wider_type}; INSERT INTO parent VALUES ({value}, 7)"
        ));
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows(LOOKUP_QUERY), ["1|7", "2|7"], "{key_type} to {wider_type}");
        assert_eq!(fixture.warehouse.query_rows("SELECT id, v FROM joined"), ["1|7"], "{key_type} to {wider_type}");
        fixture.assert_verified();
    }
}

#[test]
fn an_upgrade_keeps_the_past_of_a_dated_join_that_its_first_run_leaves_out() {
    const LENGTHS: &str = "[[table]]\nsource = 'shops'\nselect = { id = 't.id', size = 'length(t.city)' }\n";
    const SALES: &str = "[[table]]\nsource = 'sales'\njoin.s = { source = 'shops', on = ['shop'], at = 'sold_at' }
        select = { id = 't.id', city = 's.city' }\n";
    for_each_release(|release| {
        let fixture = TestFixture::new(Sqlite, Sqlite);
        fixture.source.execute(
            "CREATE TABLE shops (id int PRIMARY KEY, city text); INSERT INTO shops VALUES (1, 'Oslo');
             CREATE TABLE sales (id int PRIMARY KEY, shop int, sold_at timestamp); INSERT INTO sales VALUES (1, 1, '2020-01-01')",
        );
        fixture.write_package(&format!("{LENGTHS}{SALES}"));
        release.load(&fixture);
        fixture.write_package(LENGTHS);
        fixture.run_load();
        fixture.source.execute("UPDATE shops SET city = 'Bergen'");
        fixture.run_load();
        fixture.write_package(&format!("{LENGTHS}{SALES}"));
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT id, city FROM sales"), ["1|Oslo"]);
    });
}

#[test]
fn an_excluded_column_stays_out_when_a_new_column_takes_its_name() {
    for source in [Postgres, Sqlite] {
        let fixture = TestFixture::new(source, Sqlite);
        fixture.source.execute("CREATE TABLE people (id int PRIMARY KEY, ssn text)");
        fixture.source.execute("INSERT INTO people VALUES (1, 'secret')");
        fixture.write_package("[[table]]\nsource = 'people'\nexclude = ['ssn']");
        fixture.run_load();
        fixture.source.execute("ALTER TABLE people RENAME ssn TO ssn_old; ALTER TABLE people ADD ssn text");
        fixture.expect_exit("run", 2, &["renamed to `ssn_old`"]);
        fixture.edit_package("['ssn']", "['ssn', 'ssn_old']");
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT * FROM people"), ["1"]);
    }
}

#[test]
fn a_lookup_reads_the_time_that_types_rounds() {
    for warehouse in [Postgres, Sqlite] {
        let fixture = TestFixture::new(Postgres, warehouse);
        fixture.source.execute(
            "CREATE TABLE parent (id int PRIMARY KEY, v int); INSERT INTO parent VALUES (1, 1);
             CREATE TABLE child (id int PRIMARY KEY, parent int, at timestamptz)",
        );
        let fact = "[[table]]\nsource = 'child'\nlookup.sk = { dimension = 'parent', on = 'parent', at = 'at' }\n";
        let types = "types = { at = 'date' }\n";
        fixture.write_package(&format!(
            "[[table]]\nsource = 'parent'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
             {fact}{types}{fact}target = 'derived'\nwhere = 't.id > 0'\n{types}\
             {fact}deletes = 'soft'\ntarget = 'edited'\n"
        ));
        fixture.run_load();
        fixture.source.execute("UPDATE parent SET v = 2");
        fixture.source.execute("INSERT INTO child VALUES (1, 1, now()), (2, 1, now())");
        fixture.run_load();
        fixture.source.execute("DELETE FROM child WHERE id = 2");
        fixture.run_load();
        fixture.edit_package("target = 'edited'\n", &format!("target = 'edited'\n{types}"));
        fixture.run_load();
        for (table, expected) in [("child", &["2"][..]), ("derived", &["2"]), ("edited", &["2", "2"])] {
            let values = fixture.warehouse.query_rows(&format!("SELECT v FROM {table} JOIN parent USING (sk)"));
            assert_eq!(values, expected, "{table}");
        }
        fixture.assert_verified();
    }
}

#[test]
fn two_spellings_of_a_sqlite_key_are_two_rows() {
    for (key_type, canonical, other) in [
        ("datetime", "2020-01-01 10:00:00.5", "2020-01-01T10:00:00.500"),
        ("uuid", "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", "AAAAAAAA-AAAA-AAAA-AAAA-AAAAAAAAAAAA"),
    ] {
        let fixture = TestFixture::new(Sqlite, Postgres);
        create_star(&fixture, key_type, key_type);
        let insert = |id: u8, code: &str| {
            let sql = format!("INSERT INTO parent VALUES ('{code}', {id}); INSERT INTO child VALUES ({id}, '{code}')");
            fixture.source.execute(&sql);
        };
        insert(1, canonical);
        assert_loaded_matches(&fixture, &["1|1"]);
        insert(2, other);
        assert_loaded_matches(&fixture, &["1|1", "2|2"]);
        fixture.source.execute("DELETE FROM child WHERE id = 2; DELETE FROM parent WHERE v = 2");
        assert_loaded_matches(&fixture, &["1|1"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT sk, v FROM parent WHERE NOT is_deleted"), ["1|1"]);
    }
}

#[test]
fn two_spellings_that_the_warehouse_would_merge_stop_the_run() {
    const UUID: &str = "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa";
    let assert_stopped = |fixture: &TestFixture| {
        fixture.source.execute(&format!("INSERT INTO things VALUES (upper('{UUID}'), 2)"));
        fixture.expect_exit("run", 3, &["things"]);
        fixture.expect_exit("reload", 2, &["spelled in several ways"]);
        assert_eq!(fixture.warehouse.query_rows("SELECT v FROM things"), ["1"]);
        fixture.source.execute("DELETE FROM things WHERE v = 1");
        fixture.run_json("reload");
        assert_eq!(fixture.warehouse.query_rows("SELECT v FROM things"), ["2"]);
    };
    let create_fixture = |source, key_type: &str, settings: &str| {
        let fixture = TestFixture::new(source, Postgres);
        fixture.source.execute(&format!("CREATE TABLE things (id {key_type} PRIMARY KEY, v int)"));
        fixture.source.execute(&format!("INSERT INTO things VALUES ('{UUID}', 1)"));
        fixture.write_package(&format!("[[table]]\nsource = 'things'\n{settings}"));
        fixture
    };
    let declared = create_fixture(Postgres, "text", "types = { id = 'uuid' }");
    declared.run_load();
    assert_stopped(&declared);

    let adopted = create_fixture(Sqlite, "uuid", "");
    adopted.warehouse.execute("CREATE TABLE things (id uuid PRIMARY KEY, v bigint)");
    adopted.run_load();
    assert_stopped(&adopted);

    for_each_release(|release| {
        let upgraded = create_fixture(Sqlite, "uuid", "");
        release.load(&upgraded);
        assert_stopped(&upgraded);
    });
}

#[test]
fn a_table_that_ignores_deletes_tells_a_reused_key_from_a_second_spelling() {
    const UUID: &str = "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa";
    let fixture = TestFixture::postgres();
    fixture
        .source
        .execute(&format!("CREATE TABLE things (id text PRIMARY KEY, v int); INSERT INTO things VALUES ('{UUID}', 1)"));
    fixture.write_package("[[table]]\nsource = 'things'\ndeletes = 'ignore'\nhistory = true\ntypes = { id = 'uuid' }");
    fixture.run_load();
    let list_versions = || fixture.warehouse.query_rows("SELECT v FROM things ORDER BY valid_from");
    fixture.source.execute("DELETE FROM things");
    fixture.run_load();
    fixture.source.execute(&format!("INSERT INTO things VALUES ('{UUID}', 2)"));
    fixture.source.execute("UPDATE things SET v = 3");
    fixture.run_load();
    assert_eq!(list_versions(), ["1", "2", "3"]);

    fixture.source.execute(&format!("INSERT INTO things VALUES (upper('{UUID}'), 4)"));
    fixture.expect_exit("run", 2, &["spelled in several ways"]);
    assert_eq!(list_versions(), ["1", "2", "3"]);
    fixture.source.execute("DELETE FROM things WHERE v = 3");
    fixture.run_load();
    assert_eq!(list_versions(), ["1", "2", "3", "4"]);
}

#[test]
fn upgrade_keeps_the_members_of_keys_in_another_spelling() {
    for_each_release(|release| {
        let fixture = TestFixture::new(Sqlite, Postgres);
        create_star(&fixture, "datetime", "datetime");
        fixture.source.execute("INSERT INTO parent VALUES ('2020-01-01T10:00', 1)");
        fixture.source.execute("INSERT INTO child VALUES (1, '2020-01-01T10:00')");
        release.load(&fixture);
        for value in [2, 3] {
            fixture.source.execute(&format!("UPDATE parent SET v = {value}"));
            assert_loaded_matches(&fixture, &[&format!("1|{value}")]);
        }
        assert_eq!(fixture.warehouse.query_rows("SELECT sk FROM parent"), ["1"]);
    });
}

const THINGS: &str = "
    CREATE EXTENSION citext;
    CREATE TYPE priority AS ENUM ('low', 'medium', 'high');
    CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE TABLE things (id int PRIMARY KEY, priority priority, sorted text COLLATE \"en-x-icu\", padded char(5),
                         folded citext, collated text COLLATE caseless, plain text, amount numeric, day date);
    INSERT INTO things VALUES (1, 'high', 'apple', 'ab', 'Abc', 'Abc', 'abc', 10.5, '2019-01-01'),
                              (2, 'low', 'Zoo', 'abc', 'xyz', 'xyz', 'xyz', 9, NULL)";

fn assert_filters_match_source(fixture: &TestFixture, filters: &[&str]) {
    let format_table =
        |(index, filter)| format!("[[table]]\nsource = 'things'\ntarget = 'f{index}'\nwhere = {filter:?}\n");
    fixture.write_package(&filters.iter().enumerate().map(format_table).collect::<String>());
    fixture.run_load();
    for (index, filter) in filters.iter().enumerate() {
        let expected = fixture.source.query_rows(&format!("SELECT id FROM things WHERE {filter} ORDER BY id"));
        assert_eq!(fixture.warehouse.query_rows(&format!("SELECT id FROM f{index} ORDER BY id")), expected, "{filter}");
    }
}

fn assert_filters_are_refused(fixture: &TestFixture, cases: &[(&str, &str)]) {
    for (filter, message) in cases {
        fixture.write_package(&format!("[[table]]\nsource = 'things'\nwhere = \"{filter}\"\n"));
        fixture.expect_exit("run", 2, &[message]);
    }
}

#[test]
fn a_filter_in_postgres_follows_the_source_collation_or_is_refused() {
    let fixture = TestFixture::new(Postgres, Postgres);
    fixture.source.execute(THINGS);
    let refused = [
        ("collated = 'abc'", "`collated` does not have"),
        ("sorted < 'm'", "`sorted` does not have"),
        ("folded LIKE 'abc%'", "`folded` does not have"),
        ("coalesce(folded, '') ~ '^abc'", "`folded` does not have"),
        ("replace(folded, 'a', '') = 'bc'", "`folded` does not have"),
        ("folded = ANY ('{ABC}')", "compare `folded` by itself"),
        ("(priority, id) >= ('medium', 0)", "compare `priority` by itself"),
    ];
    assert_filters_are_refused(&fixture, &refused);
    let accepted = [
        "nullif(folded, 'ABC') IS NULL",
        "folded ILIKE 'abc%'",
        "folded = plain",
        "lower(collated) = 'abc' AND collated IS NOT NULL",
        "sorted = 'Zoo'",
        "sorted COLLATE \"en-x-icu\" < 'm'",
        "priority = ANY ('{high}')",
    ];
    assert_filters_match_source(&fixture, &accepted);
}

#[test]
fn a_filter_in_sqlite_follows_the_source_type_or_is_refused() {
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(THINGS);
    // SQLite would compare '2020' as a number, which is less than every date.
    let refused = [("(amount, id) > (10, 0)", "compare `amount` by itself"), ("day >= '2020'", "written in full")];
    assert_filters_are_refused(&fixture, &refused);
    assert_filters_match_source(
        &fixture,
        &["padded || 'x' = 'abx'", "length(padded) = 2", "nullif(padded, 'ab') IS NULL"],
    );

    fixture.write_package("[[table]]\nsource = 'things'\nwhere = \"day <> ''\"\n");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM things"), ["1"]);
}

#[test]
fn a_filter_follows_a_sqlite_collation() {
    let fixture = TestFixture::new(Sqlite, Postgres);
    fixture.source.execute(
        "CREATE TABLE things (id integer PRIMARY KEY, folded text COLLATE NOCASE, plain text);
         INSERT INTO things VALUES (1, 'Ab', 'ab'), (2, 'Z', 'Z')",
    );
    let filters = ["folded = 'ab'", "folded < 'b'", "folded = plain", "plain = folded", "coalesce(folded, '') = 'ab'"];
    assert_filters_match_source(&fixture, &filters);
}

#[test]
fn a_filter_follows_a_sqlserver_collation_or_is_refused() {
    for warehouse in [Postgres, Sqlite] {
        let fixture = TestFixture::new(SqlServer, warehouse);
        fixture.source.execute(
            "CREATE TABLE things (id int PRIMARY KEY, name nvarchar(9), other nvarchar(9));
             INSERT INTO things VALUES (1, N'Open ', N'OPEN'), (2, N'Été', N'éTÉ'), (3, N'closed', N'x')",
        );
        assert_filters_are_refused(&fixture, &[("name < 'm'", "`name` does not have")]);
        let filters = ["name = 'OPEN'", "name IN ('ÉTÉ', 'Closed')", "name <> other", "name LIKE 'oP%'"];
        assert_filters_match_source(&fixture, &filters);
    }
}

#[test]
fn a_filter_follows_the_default_collation_of_the_source_or_is_refused() {
    let create_icu_database = |database: &crate::database::Database| {
        let name = database.query_value("SELECT current_database()");
        let options = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'";
        database.execute(&format!("CREATE DATABASE {name}_icu {options}"));
        (database.url.clone(), database.url.replace(&name, &format!("{name}_icu")))
    };
    let things =
        "CREATE TABLE things (id int PRIMARY KEY, name text); INSERT INTO things VALUES (1, 'apple'), (2, 'Zoo')";
    let fixture = TestFixture::postgres();
    fixture.source.execute(things);
    let (code_point_url, icu_url) = create_icu_database(&fixture.warehouse);
    let mut icu_session = test_support::postgres::connect(&icu_url).unwrap();

    fixture.write_package("[[table]]\nsource = 'things'\ntarget = 'early'\nwhere = \"name < 'a'\"");
    fixture.edit_package(&code_point_url, &icu_url);
    fixture.run_load();
    assert_eq!(icu_session.query("SELECT string_agg(name, ',') FROM early").unwrap()[0].get_text(0), "Zoo");

    icu_session.execute(things).unwrap();
    fixture.edit_package(&icu_url, &code_point_url);
    fixture.edit_package(&fixture.source.url, &icu_url);
    fixture.expect_exit("run", 2, &["`name` does not have"]);
}

#[test]
fn upgrade_notices_a_key_that_was_retyped_before_it() {
    for_each_release(|release| {
        let fixture = TestFixture::postgres();
        create_star(&fixture, "text", "text");
        fixture.source.execute("INSERT INTO parent VALUES ('Ab', 1); INSERT INTO child VALUES (1, 'Ab'), (2, 'AB')");
        release.load(&fixture);
        fixture.source.execute("CREATE EXTENSION citext; ALTER TABLE parent ALTER code TYPE citext");
        assert_loaded_matches(&fixture, &["1|1", "2|1"]);
    });
}

#[test]
fn a_key_that_changes_its_equality_is_reconciled_or_refused() {
    let fixture = TestFixture::new(Postgres, Postgres);
    create_star(&fixture, "text", "text");
    fixture.source.execute("INSERT INTO parent VALUES ('Ab', 1); INSERT INTO child VALUES (1, 'Ab'), (2, 'AB')");
    assert_loaded_matches(&fixture, &["1|1", "2|NULL"]);
    fixture.source.execute("CREATE EXTENSION citext; ALTER TABLE parent ALTER code TYPE citext");
    assert_loaded_matches(&fixture, &["1|1", "2|1"]);

    fixture.source.execute("ALTER TABLE parent ALTER code TYPE text");
    fixture.expect_exit("run", 2, &["compare differently", "reload --replace"]);
    fixture.run_json("reload --replace parent child");
    assert_loaded_matches(&fixture, &["1|1", "2|NULL"]);
}

#[test]
fn a_sqlite_key_has_the_collation_of_its_primary_key() {
    for (column_collation, key_collation, expected) in
        [("BINARY", "NOCASE", ["1|2", "2|2"]), ("NOCASE", "BINARY", ["1|1", "2|2"])]
    {
        let fixture = TestFixture::new(Sqlite, Sqlite);
        fixture.source.execute(&format!(
            "CREATE TABLE parent (code text COLLATE {column_collation}, v int, PRIMARY KEY (code COLLATE {key_collation}));
             CREATE TABLE child (id int PRIMARY KEY, code text);
             INSERT INTO parent VALUES ('a', 1); INSERT INTO child VALUES (1, 'a')"
        ));
        fixture.write_package(STAR_PACKAGE);
        assert_loaded_matches(&fixture, &["1|1"]);
        fixture.source.execute("REPLACE INTO parent VALUES ('A', 2); INSERT INTO child VALUES (2, 'A')");
        assert_loaded_matches(&fixture, &expected);
    }
}

#[test]
fn a_reference_is_converted_to_the_type_of_its_key() {
    for (source, key_type, reference_type, rows, expected) in [
        (Postgres, "text", "citext", ["('a', 1)", "(1, 'a'), (2, 'A')"], ["1|1", "2|NULL"]),
        (Postgres, "citext", "text", ["('a', 1)", "(1, 'a'), (2, 'A')"], ["1|1", "2|1"]),
        (Sqlite, "integer", "text", ["(7, 1)", "(1, '07'), (2, 'x')"], ["1|1", "2|NULL"]),
        (Sqlite, "text", "integer", ["('7', 1), ('08', 2)", "(1, 7), (2, 8)"], ["1|1", "2|NULL"]),
    ] {
        for warehouse in [Postgres, Sqlite] {
            let fixture = TestFixture::new(source, warehouse);
            if source == Postgres {
                fixture.source.execute("CREATE EXTENSION citext");
            }
            create_star(&fixture, key_type, reference_type);
            fixture
                .source
                .execute(&format!("INSERT INTO parent VALUES {}; INSERT INTO child VALUES {}", rows[0], rows[1]));
            assert_loaded_matches(&fixture, &expected);
        }
    }
}
