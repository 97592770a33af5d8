//! Keys are equal exactly when the source says so. The oracle is the source database's own join.

use std::collections::HashMap;

use crate::database::DatabaseKind::{self, ClickHouse, Postgres, SqlServer, Sqlite};
use crate::fixture::TestFixture;
use crate::release::for_each_release;

/// The type of a key, the type of the column that refers to it, and the constants that either may hold.
type Case = (&'static str, &'static str, &'static [&'static str]);

const WORDS: &[&str] = &[
    "'ab'",
    "'AB'",
    "'áb'",
    "'a-b'",
    "'öl'",
    "'Öl'",
    "'ol'",
    "'o\u{308}l'",
    "'cafe'",
    "'Café'",
    "'ａｂ'",
    "'か'",
    "'カ'",
];
const PADDED_WORDS: &[&str] = &["'a'", "'a '", "'a  '", "'A'", "'ö'", "'Ö'", "'Ö '"];
const NUMBERS: &[&str] = &["1", "1.0", "1.00", "1.5", "1.50", "2", "0", "-0.25", "100"];
const TIMES: &[&str] = &["'2020-01-01'", "'2020-01-01 12:00:00'", "'2020-01-02'", "'1999-12-31'"];

const POSTGRES_SETUP: &str = "CREATE EXTENSION citext;
    CREATE COLLATION level1 (provider = icu, deterministic = false, locale = 'und-u-ks-level1');
    CREATE COLLATION level1_case (provider = icu, deterministic = false, locale = 'und-u-ks-level1-kc-true');
    CREATE COLLATION level2 (provider = icu, deterministic = false, locale = '@colStrength=secondary');
    CREATE COLLATION level3 (provider = icu, deterministic = false, locale = 'und-u-ka-shifted');
    CREATE COLLATION level4 (provider = icu, deterministic = false, locale = 'und-u-ka-shifted-ks-level4');
    CREATE COLLATION identical (provider = icu, deterministic = false, locale = 'und-u-ks-identic');
    CREATE COLLATION swedish (provider = icu, deterministic = false, locale = 'sv-u-ks-level1')";

const POSTGRES_CASES: &[Case] = &[
    ("varchar(10)", "char(10)", &["'a'", "'b'", "'B'", "'ö'"]),
    ("text COLLATE level1_case", "text COLLATE level1_case", WORDS),
    ("numeric", "numeric(8,2)", NUMBERS),
    ("float8", "int", &["0", "'-0'", "1", "2", "1.5"]),
    ("date", "timestamp", TIMES),
    ("text", "text", PADDED_WORDS),
    ("text", "char(5)", PADDED_WORDS),
    ("char(5)", "varchar(5)", PADDED_WORDS),
    ("citext", "citext", WORDS),
    ("text COLLATE level1", "text", WORDS),
    ("text COLLATE level2", "text", WORDS),
    ("text COLLATE level3", "text", WORDS),
    ("text COLLATE level4", "text", WORDS),
    ("text COLLATE identical", "text", WORDS),
    ("text COLLATE swedish", "text", WORDS),
    ("numeric(20,2)", "numeric(20,4)", NUMBERS),
    ("numeric(20,2)", "int", NUMBERS),
    ("int", "numeric", NUMBERS),
    ("float8", "float4", &["0.5", "0.1", "'NaN'", "0", "'-0'"]),
    ("timestamp", "date", TIMES),
    ("interval", "interval", &["'1 day'", "'24 hours'", "'1 mon'", "'30 days'", "'1 day -1.5 s'", "'23:59:58.5'"]),
    ("jsonb", "jsonb", &["'[1.0]'", "'[1]'", "'[10]'", "'\"1.0\"'", "'\"1\"'"]),
];

const UNICODE_WORDS: &[&str] =
    &["N'öl'", "N'Öl'", "N'ol'", "N'cafe'", "N'Café'", "N'Cafe '", "N'ab'", "N'ａｂ'", "N'か'", "N'カ'", "N'ｶ'"];

const SQLSERVER_CASES: &[Case] = &[
    ("nvarchar(9)", "nchar(9)", UNICODE_WORDS),
    ("nvarchar(9) COLLATE Latin1_General_CI_AI", "nvarchar(9) COLLATE Latin1_General_CI_AI", UNICODE_WORDS),
    ("nvarchar(9) COLLATE Latin1_General_CS_AI", "nvarchar(9) COLLATE Latin1_General_CS_AI", UNICODE_WORDS),
    ("nvarchar(9) COLLATE Japanese_CS_AS_KS", "nvarchar(9) COLLATE Japanese_CS_AS_KS", UNICODE_WORDS),
    ("nvarchar(9) COLLATE Japanese_CI_AS_WS", "nvarchar(9) COLLATE Japanese_CI_AS_WS", UNICODE_WORDS),
    ("nvarchar(9) COLLATE Latin1_General_BIN2", "nchar(9) COLLATE Latin1_General_BIN2", UNICODE_WORDS),
    ("decimal(18,0)", "decimal(18,2)", NUMBERS),
];

const SQLITE_CASES: &[Case] = &[
    ("text COLLATE NOCASE", "text", PADDED_WORDS),
    ("text COLLATE RTRIM", "text", PADDED_WORDS),
    ("text", "text COLLATE NOCASE", PADDED_WORDS),
    ("decimal", "int", &["1", "1.0", "2", "100"]),
];

fn create_case_tables(fixture: &TestFixture, cases: &[Case]) {
    let mut package = String::new();
    for (index, (key_type, reference_type, _)) in cases.iter().enumerate() {
        fixture.source.execute(&format!(
            "CREATE TABLE parent{index} (code {key_type} NOT NULL PRIMARY KEY, id int);
             CREATE TABLE child{index} (id int PRIMARY KEY, code {reference_type})"
        ));
        package += &format!(
            "[[table]]\nsource = 'parent{index}'\nkind = 'dimension'\nsurrogate_key = 'sk'\n\
             [[table]]\nsource = 'child{index}'\nlookup.sk = {{ dimension = 'parent{index}', on = 'code' }}\n\
             [[table]]\nsource = 'child{index}'\ntarget = 'joined{index}'\n\
             join.p = {{ source = 'parent{index}', on = 'code' }}\nselect = {{ id = 't.id', parent = 'p.id' }}\n"
        );
    }
    fixture.write_package(&package);
}

fn write_random_rows(
    fixture: &TestFixture,
    index: usize,
    constants: &[&str],
    random: &mut fastrand::Rng,
    round: usize,
) {
    for (number, constant) in constants.iter().enumerate() {
        let id = round * 100 + number;
        let [first, second] = [(); 2].map(|()| constants[random.usize(..constants.len())]);
        let parent_write = match random.u8(..if round == 0 { 3 } else { 5 }) {
            0 | 1 => format!("INSERT INTO parent{index} VALUES ({first}, {id})"),
            2 => format!("DELETE FROM parent{index} WHERE code = {first}"),
            3 => format!("UPDATE parent{index} SET code = {first} WHERE code = {first}"),
            _ => format!("UPDATE parent{index} SET code = {first} WHERE code = {second}"),
        };
        // The source rejects the keys that it takes for duplicates.
        if let Err(error) = fixture.source.try_execute(&parent_write) {
            let cause = error.cause.to_lowercase();
            assert!(cause.contains("unique") || cause.contains("duplicate"), "{parent_write}: {error}");
        }
        fixture.source.execute(&format!("INSERT INTO child{index} VALUES ({id}, {constant})"));
    }
}

fn assert_same_matches(fixture: &TestFixture, index: usize, context: &str) {
    let expected = fixture.source.query_rows(&format!(
        "SELECT c.id, p.id FROM child{index} c LEFT JOIN parent{index} p ON p.code = c.code ORDER BY c.id"
    ));
    let joined = fixture.warehouse.query_rows(&format!("SELECT id, parent FROM joined{index} ORDER BY id"));
    assert_eq!(joined, expected, "join: {context}");

    let live_members = format!("FROM parent{index} WHERE is_deleted = {{false}} AND is_inferred = {{false}}");
    let members = fixture.warehouse.query_rows(&format!("SELECT sk, id {live_members}"));
    let members: HashMap<_, _> = members.iter().map(|row| row.split_once('|').unwrap()).collect();
    let resolve_lookup = |row: &String| {
        let (id, surrogate_key) = row.split_once('|').unwrap();
        format!("{id}|{}", members.get(surrogate_key).unwrap_or(&"NULL"))
    };
    let facts = fixture.warehouse.query_rows(&format!("SELECT id, sk FROM child{index} ORDER BY id"));
    assert_eq!(facts.iter().map(resolve_lookup).collect::<Vec<_>>(), expected, "lookup: {context}");

    let expected_ids = fixture.source.query_rows(&format!("SELECT id FROM parent{index} ORDER BY id"));
    assert_eq!(
        fixture.warehouse.query_rows(&format!("SELECT id {live_members} ORDER BY id")),
        expected_ids,
        "keys: {context}"
    );
}

fn compare_with_source_join(source: DatabaseKind, warehouse: DatabaseKind, cases: &[Case]) {
    let seed_count = std::env::var("NIGHTLOAD_TEST_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        let fixture = TestFixture::new(source, warehouse);
        if source == Postgres {
            fixture.source.execute(POSTGRES_SETUP);
        }
        create_case_tables(&fixture, cases);
        let mut random = fastrand::Rng::with_seed(seed * 4 + warehouse as u64);
        for round in 0..2 {
            for (index, (_, _, constants)) in cases.iter().enumerate() {
                write_random_rows(&fixture, index, constants, &mut random, round);
            }
            fixture.run_load();
            for (index, (key_type, reference_type, _)) in cases.iter().enumerate() {
                let context = format!("{reference_type} to {key_type}, seed {seed}, round {round}");
                assert_same_matches(&fixture, index, &context);
            }
        }
        fixture.assert_verified();
    }
}

macro_rules! join_tests {
    ($($(#[ignore = $reason:tt])? $name:ident($source:expr, $warehouse:expr, $cases:expr)),+ $(,)?) => {
        mod lookups_and_joins_match_the_source_join {
            use super::*;
            $(#[test]
            $(#[ignore = $reason])?
            fn $name() {
                compare_with_source_join($source, $warehouse, $cases);
            })+
        }
    };
}

join_tests!(
    postgres_to_postgres(Postgres, Postgres, POSTGRES_CASES),
    postgres_to_sqlite(Postgres, Sqlite, POSTGRES_CASES),
    postgres_to_sqlserver(Postgres, SqlServer, &POSTGRES_CASES[..8]),
    #[ignore = "slow"]
    postgres_to_clickhouse(Postgres, ClickHouse, &POSTGRES_CASES[..4]),
    sqlserver_to_postgres(SqlServer, Postgres, SQLSERVER_CASES),
    sqlserver_to_sqlite(SqlServer, Sqlite, SQLSERVER_CASES),
    sqlserver_to_sqlserver(SqlServer, SqlServer, &SQLSERVER_CASES[..2]),
    sqlite_to_postgres(Sqlite, Postgres, SQLITE_CASES),
    sqlite_to_sqlite(Sqlite, Sqlite, SQLITE_CASES),
    sqlite_to_sqlserver(Sqlite, SqlServer, SQLITE_CASES),
);

const STAR_PACKAGE: &str = "
[[table]]
source = 'products'
kind = 'dimension'
surrogate_key = 'sk'
history = true
[[table]]
source = 'sales'
lookup.product_sk = { dimension = 'products', on = 'code', current = true }
";
const SALES_QUERY: &str = "SELECT s.id, p.price FROM sales s JOIN products p ON p.sk = s.product_sk ORDER BY s.id";

#[test]
fn upgrade_repoints_facts_from_wrongly_inferred_members() {
    for warehouse in [Sqlite, Postgres] {
        for_each_release(|release| {
            let fixture = TestFixture::new(SqlServer, warehouse);
            fixture.source.execute(
                "CREATE TABLE products (code nvarchar(9) COLLATE Latin1_General_CI_AI PRIMARY KEY, price int);
                 CREATE TABLE sales (id int PRIMARY KEY, code nvarchar(9) COLLATE Latin1_General_CI_AI);
                 INSERT products VALUES (N'Öl', 1), (N'Café', 2); INSERT sales VALUES (1, N'öl'), (2, N'cafe')",
            );
            fixture.write_package(STAR_PACKAGE);
            release.load(&fixture);
            fixture.source.execute("UPDATE products SET price = 20 WHERE price = 2");
            release.load(&fixture);
            let versions_query = "SELECT sk, code, price, valid_from, valid_to FROM products ORDER BY sk";
            let versions = fixture.warehouse.query_rows(versions_query);
            assert_eq!(fixture.warehouse.query_rows(SALES_QUERY)[1], "2|NULL");

            fixture.run_load();
            assert_eq!(fixture.warehouse.query_rows(SALES_QUERY), ["1|1", "2|20"]);
            assert_eq!(fixture.warehouse.query_rows(versions_query), versions);
            fixture.assert_verified();
        });
    }
}

#[test]
fn upgrade_drops_the_index_that_merged_distinct_keys() {
    for warehouse in [Sqlite, Postgres] {
        for_each_release(|release| {
            let fixture = TestFixture::new(Postgres, warehouse);
            fixture.source.execute(POSTGRES_SETUP);
            fixture.source.execute("CREATE TABLE codes (code text COLLATE level1_case PRIMARY KEY, id int)");
            fixture.source.execute("INSERT INTO codes VALUES ('ab', 1)");
            fixture.write_package("[[table]]\nsource = 'codes'\nsurrogate_key = 'sk'");
            release.load(&fixture);
            fixture.source.execute("INSERT INTO codes VALUES ('AB', 2)");
            fixture.run_load();
            assert_eq!(fixture.warehouse.query_rows("SELECT sk, code FROM codes ORDER BY id"), ["1|ab", "2|AB"]);
        });
    }
}

#[test]
fn a_comparison_that_cannot_be_reproduced_is_refused() {
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute("CREATE TABLE plans (steps interval[] PRIMARY KEY)");
    fixture.write_copy_package(&["plans"]);
    fixture.expect_exit("run", 2, &["`steps`", "interval[]", "`key`"]);
}

#[test]
fn polled_and_adopted_tables_get_normalized_keys() {
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(
        "CREATE EXTENSION citext; CREATE TABLE codes (code citext PRIMARY KEY, id int, changed timestamptz DEFAULT now());
         INSERT INTO codes VALUES ('Öl', 1), ('b', 2)",
    );
    fixture.warehouse.execute(
        "CREATE TABLE codes (sk INTEGER PRIMARY KEY, code TEXT, id INTEGER, changed TIMESTAMPTZ);
         INSERT INTO codes VALUES (7, 'öl', 0, NULL)",
    );
    fixture
        .write_package("[[table]]\nsource = 'codes'\nsurrogate_key = 'sk'\ncapture = 'timestamp'\ncursor = 'changed'");
    fixture.run_command("check").expect_exit(0, &["can be adopted"]);
    fixture.run_load();
    fixture.source.execute("DELETE FROM codes WHERE id = 2; UPDATE codes SET code = 'ÖL', changed = now()");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT sk, code, id FROM codes"), ["7|ÖL|1"]);

    fixture.warehouse.execute("UPDATE codes SET id = 5");
    fixture.expect_exit("verify", 4, &["code=ÖL"]);
}

#[test]
fn an_adopted_table_with_another_collation_compares_as_the_source() {
    let fixture = TestFixture::new(SqlServer, SqlServer);
    fixture.source.execute(
        "CREATE TABLE codes (code nvarchar(9) COLLATE Latin1_General_CI_AS PRIMARY KEY, id int);
         INSERT codes VALUES (N'cafe', 1)",
    );
    fixture.warehouse.execute(
        "CREATE TABLE codes (sk int IDENTITY PRIMARY KEY, code nvarchar(9) COLLATE Latin1_General_CI_AI, id int);
         INSERT codes (code, id) VALUES (N'CAFE', 0)",
    );
    fixture.write_package("[[table]]\nsource = 'codes'\nsurrogate_key = 'sk'");
    fixture.run_load();
    fixture.source.execute("INSERT codes VALUES (N'café', 2)");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT sk, code, id FROM codes ORDER BY sk"), ["1|cafe|1", "2|café|2"]);
}
