//! Each type's extremes between PostgreSQL and SQLite: they arrive exactly, or the run names table, column and key.

use nightload_connectors::REGISTRY;
use nightload_connectors::postgres::client::types::parse_text;
use nightload_core::connector::ConnectionString;
use nightload_core::model::{Cell, Column, Type, Value};

use crate::database::DatabaseKind;
use crate::fixture::TestFixture;

/// A type, its values with `|` between them, and what the other database has for them if that reads differently.
type Case = (&'static str, &'static str, &'static str);

const COMMON: &[Case] = &[
    ("boolean", "true|false", "1|0"),
    ("smallint", "-32768|32767", ""),
    ("integer", "-2147483648|2147483647", ""),
    ("bigint", "-9223372036854775808|9223372036854775807", ""),
    ("real", "3.4028235e38|1e-45|0.5|NaN", "3.4028234663852886e38|1.401298464324817e-45|0.5|NaN"),
    ("float8", "1.7976931348623157e308|5e-324|0.30000000000000004|NaN|Infinity|-Infinity", ""),
    ("numeric(15,2)", "9999999999999.99|-0.01|NaN", ""),
    ("numeric(38,10)", "9999999999999999999999999999.9999999999|-0.0000000001", ""),
    ("numeric", "1.500|0|123456789012345678901234567890123456789012345.000000000000000000001|NaN", ""),
    ("text", "|  padded |007|1e3|\\N|\\.|a\tb\nc\r'\"\\|😀é\u{feff}", ""),
    ("varchar(2)", "😀😀|a ", ""),
    ("char(3)", "a", "a  "),
    ("bytea", "\\x|\\x00ff5c", ""),
    ("date", "4713-01-01 BC|0001-12-31 BC|0001-01-01|15000-01-01|5874897-12-31|infinity|-infinity", ""),
    ("time", "00:00:00|23:59:59.999999|24:00:00", ""),
    (
        "timestamp",
        "4713-01-01 00:00:00 BC|0001-01-01 00:00:00 BC|15000-01-01 00:00:00.000001|294276-12-31 23:59:59.999999|infinity|-infinity",
        "",
    ),
    (
        "timestamptz",
        "0001-01-01 00:00:00+00 BC|15000-01-01 05:45:00+05:45|infinity",
        "0001-01-01 00:00:00 BC|15000-01-01 00:00:00|infinity",
    ),
    ("uuid", "00000000-0000-0000-0000-000000000000|ffffffff-ffff-ffff-ffff-ffffffffffff", ""),
];

/// With one of these in a package, the log is read as text.
const POSTGRES_ONLY: &[Case] = &[
    ("json", "{\"a\": 1,  \"a\": \"\\u0000\"}|null", ""),
    ("jsonb", "{\"a\": [1.10, \"\\\\\"]}|\"\"", ""),
    ("int[]", "{}|[0:1][-1:0]={{1,NULL},{3,4}}", ""),
    ("text[]", "{\"\",\"NULL\",NULL,\"a\\\\b\"}", ""),
    ("interval", "-178000000 years|1 mon -1 days +00:00:00.000001", ""),
    ("money", "-$92,233,720,368,547,758.08", ""),
    ("inet", "192.0.2.1|2001:db8::1/64", ""),
    ("bit(3)", "010", ""),
    ("\"char\"", "a", ""),
    ("timetz", "24:00:00-15:59", ""),
    ("numrange", "empty|(,1.50]", ""),
    ("point", "(1e-300,NaN)", ""),
    ("tsvector", "'a':1A 'b c'", ""),
];

/// Every value goes through a first load, a small batch and a large one, each of which has its own path.
fn assert_exact_round_trip(source: DatabaseKind, warehouse: DatabaseKind, cases: &[Case]) {
    let fixture = TestFixture::new(source, warehouse);
    let literal = |value: &str| {
        if source == DatabaseKind::Sqlite { value.to_owned() } else { format!("'{}'", value.replace('\'', "''")) }
    };
    let insert = |first: usize| {
        for (index, (_, values, _)) in cases.iter().enumerate() {
            let rows: Vec<_> =
                values.split('|').zip(first..).map(|(value, id)| format!("({id}, {})", literal(value))).collect();
            fixture.source.execute(&format!("INSERT INTO t{index} VALUES {}", rows.join(", ")));
        }
    };
    let tables: Vec<_> = (0..cases.len()).map(|index| format!("t{index}")).collect();
    tables.iter().zip(cases).for_each(|(table, (ty, ..))| {
        fixture.source.execute(&format!("CREATE TABLE {table} (id int PRIMARY KEY, v {ty})"))
    });
    fixture.write_copy_package(&tables.iter().map(String::as_str).collect::<Vec<_>>());
    for first in [100, 200, 300] {
        insert(first);
        for table in tables.iter().filter(|_| first == 300) {
            fixture.source.execute(&crate::fixture::build_inserts(table, 1000..1600, |id| format!("{id}, NULL")));
        }
        fixture.run_load();
    }
    fixture.assert_verified();
    let mut wrong = Vec::new();
    for (table, (ty, values, spelled)) in tables.iter().zip(cases) {
        let read = |database: &crate::database::Database| {
            let value = if source == DatabaseKind::Sqlite && warehouse == source { "quote(v)" } else { "v" };
            database.query_exact_values(&format!("SELECT {value} FROM {table} WHERE id < 1000 ORDER BY id")).join("|")
        };
        let expected = if source == warehouse {
            read(&fixture.source)
        } else {
            [*if spelled.is_empty() { values } else { spelled }; 3].join("|")
        };
        let found = read(&fixture.warehouse);
        wrong.extend((found != expected).then(|| format!("{ty}: {found:?} for {expected:?}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn from_postgres_in_binary() {
    [DatabaseKind::Postgres, DatabaseKind::Sqlite]
        .into_iter()
        .for_each(|warehouse| assert_exact_round_trip(DatabaseKind::Postgres, warehouse, COMMON));
}

#[test]
fn from_postgres_in_text() {
    let cases = [COMMON, POSTGRES_ONLY].concat();
    [DatabaseKind::Postgres, DatabaseKind::Sqlite]
        .into_iter()
        .for_each(|warehouse| assert_exact_round_trip(DatabaseKind::Postgres, warehouse, &cases));
}

#[test]
fn the_longest_number_arrives_whole() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::Sqlite] {
        let fixture = TestFixture::new(DatabaseKind::Postgres, warehouse);
        let number = format!("-{}.{}", "9".repeat(131_072), "9".repeat(16_383));
        fixture
            .source
            .execute(&format!("CREATE TABLE t (id int PRIMARY KEY, v numeric); INSERT INTO t VALUES (1, {number})"));
        fixture.write_copy_package(&["t"]);
        fixture.run_load();
        fixture.source.execute("INSERT INTO t SELECT 2, v FROM t");
        fixture.run_load();
        assert!(fixture.warehouse.query_exact_values("SELECT v FROM t") == [number.as_str(); 2]);
    }
}

const SQLITE: &[Case] = &[
    ("INTEGER", "-9223372036854775807 - 1|9223372036854775807", "-9223372036854775808|9223372036854775807"),
    (
        "REAL",
        "1.7976931348623157e308|5e-324|0.1 + 0.2|9e999",
        "1.7976931348623157e+308|5e-324|0.30000000000000004|Infinity",
    ),
    ("DECIMAL(5,2)", "1.005|123456789012|1e30", "1.005|123456789012|1000000000000000000000000000000"),
    ("VARCHAR(2)", "'longer'|''|'😀\\'|7", "longer||😀\\|7"),
    ("BLOB", "x''|x'00ff'", "\\x|\\x00ff"),
    ("BOOLEAN", "0|1", "f|t"),
    ("DATE", "'0001-01-01'|'9999-12-31'", "0001-01-01|9999-12-31"),
    ("DATETIME", "'2020-01-02T03:04:05.678901Z'|'2020-01-02'", "2020-01-02 03:04:05.678901|2020-01-02 00:00:00"),
    ("", "1|1.5|'a'", "1|1.5|a"),
];

#[test]
fn from_sqlite() {
    assert_exact_round_trip(DatabaseKind::Sqlite, DatabaseKind::Postgres, SQLITE);
    let mixed = "1|1.5|'1'|'one'|x'01'|'a' + 0|CAST(x'610062' AS TEXT)|9223372036854775807";
    let anything = ["INTEGER", "REAL", "TEXT", "BLOB", "NUMERIC", "DATE", "BOOLEAN", ""].map(|ty| (ty, mixed, ""));
    assert_exact_round_trip(DatabaseKind::Sqlite, DatabaseKind::Sqlite, &[SQLITE, &anything].concat());
}

#[test]
fn a_value_that_does_not_fit_stops_the_run_until_it_is_corrected() {
    let invalid_values = [
        ("INTEGER", "'one'"),
        ("INTEGER", "1.5"),
        ("REAL", "'n/a'"),
        ("BOOLEAN", "2"),
        ("DATE", "'2021-02-30'"),
        ("DATETIME", "'2020-01-01 00:00:00.1234567'"),
        ("TEXT", "CAST(x'610062' AS TEXT)"),
        ("TEXT", "CAST(x'ff' AS TEXT)"),
        ("TEXT", "x'00'"),
    ];
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Postgres);
    let columns: String =
        invalid_values.iter().enumerate().map(|(index, (ty, _))| format!(", v{index} {ty}")).collect();
    fixture.source.execute(&format!("CREATE TABLE things (id INTEGER PRIMARY KEY{columns})"));
    fixture.write_copy_package(&["things"]);
    fixture.run_load();
    for (index, (_, value)) in invalid_values.iter().enumerate() {
        fixture.source.execute(&format!("INSERT INTO things (id, v{index}) VALUES (7, {value})"));
        for command in ["run", "reload"] {
            fixture.expect_exit(command, 2, &["things", &format!("`v{index}`"), "id=7"]);
        }
        fixture.source.execute(&format!("UPDATE things SET v{index} = NULL"));
        fixture.run_json("reload");
        fixture.source.execute("DELETE FROM things");
    }
}

fn mutate_text(random: &mut fastrand::Rng, sample: &str, alphabet: &str) -> String {
    let (mut text, alphabet): (Vec<_>, Vec<_>) = (sample.chars().collect(), alphabet.chars().collect());
    for _ in 0..random.usize(1..4) {
        let index = random.usize(..=text.len());
        let replaced = index..text.len().min(index + random.usize(..3));
        text.splice(
            replaced,
            vec![alphabet[random.usize(..alphabet.len())]; *random.choice(&[0, 1, 1, 1, 12]).unwrap()],
        );
    }
    text.into_iter().collect()
}

#[test]
fn mangled_text_is_refused_or_read_as_a_value_that_reads_back_the_same() {
    let mut random = fastrand::Rng::with_seed(1);
    let types = [
        Type::Decimal(None),
        Type::Date,
        Type::Time(6),
        Type::Timestamp(6),
        Type::INSTANT,
        Type::Float64,
        Type::Bytes(None),
    ];
    let samples: Vec<_> = COMMON.iter().flat_map(|(_, values, _)| values.split('|')).collect();
    let mut read = 0;
    for _ in 0..20_000 {
        let sample = samples[random.usize(..samples.len())];
        let text = mutate_text(&mut random, sample, "0199-+:.e TZé");
        for column in types.map(|ty| Column::new("v", ty)) {
            let (mut cell, mut again) = (Vec::new(), Vec::new());
            if parse_text(text.as_bytes(), &column, &mut cell).is_ok() {
                let spelled = Value::decode(Cell::Value(&cell), &column).unwrap().to_string();
                parse_text(spelled.as_bytes(), &column, &mut again).unwrap();
                assert!(cell == again || spelled == "NaN", "{text:?} as {:?}", column.ty);
                read += 1;
            }
        }
    }
    assert!(read > 1000);
}

/// Nothing here connects.
#[test]
fn a_mangled_address_is_refused_without_being_shown() {
    let mut random = fastrand::Rng::with_seed(1);
    for sample in [
        "postgres://etl:hunter2!@db1/${HOME}",
        "host=db1 password='hunter2!'",
        "Server=db1;PWD={hunter2!};",
        "sqlite:a.db",
    ] {
        for _ in 0..2_000 {
            let text = mutate_text(&mut random, sample, ":/@?&=;'\"\\ ${}İé");
            let directory = std::path::Path::new("folder");
            let read =
                ConnectionString::new(&text, directory).and_then(|address| REGISTRY.find_connector(&address).map(drop));
            for error in [read.err(), REGISTRY.format_url_for_file(&text, "P", directory).err()].into_iter().flatten() {
                assert!(!error.to_string().contains("hunter2!"), "{text}: {error}");
            }
        }
    }
}
