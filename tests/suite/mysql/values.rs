//! Types, character sets, invalid dates, masks and collations.

use crate::database::DatabaseKind::{self, ClickHouse, Mariadb, Mysql, Postgres, SqlServer, Sqlite};
use crate::fixture::TestFixture;

use super::assert_same_rows;

each_flavor!(
    an_invalid_date_is_a_bad_row_unless_it_is_mapped,
    keys_are_equal_as_the_server_says,
    masks_hide_values,
    text_is_compared_as_the_server_does
);

/// How a warehouse's text for a value is compared with the expected one.
#[derive(Clone, Copy, PartialEq)]
enum Comparison {
    Text,
    Float32,
    Float64,
    Hex,
}

/// A type, and two of its values. Each is a constant, and after `=>` the expected text if that differs.
const EXTREMES: &[(&str, Comparison, [&str; 2])] = {
    use Comparison::{Float32, Float64, Hex, Text};
    &[
        ("tinyint(1)", Text, ["-128", "127"]),
        ("tinyint unsigned", Text, ["0", "255"]),
        ("smallint", Text, ["-32768", "32767"]),
        ("smallint unsigned", Text, ["0", "65535"]),
        ("mediumint", Text, ["-8388608", "-1"]),
        ("mediumint unsigned", Text, ["0", "16777215"]),
        ("year", Text, ["0", "2155"]),
        ("int", Text, ["-2147483648", "2147483647"]),
        ("int unsigned zerofill", Text, ["0", "4294967295"]),
        ("bigint", Text, ["-9223372036854775808", "9223372036854775807"]),
        ("bigint unsigned", Text, ["1", "18446744073709551615"]),
        ("bit(1)", Text, ["0", "1"]),
        ("bit(9)", Text, ["1", "511"]),
        ("bit(64)", Text, ["1", "18446744073709551615"]),
        ("float", Float32, ["-3.4028234e38", "1.2345678"]),
        ("double", Float64, ["-1.7976931348623157e308", "2.2250738585072014e-308"]),
        ("decimal(10,2)", Text, ["-99999999.99", "0.01"]),
        (
            "decimal(65,30)",
            Text,
            ["-99999999999999999999999999999999999.999999999999999999999999999999", "0.000000000000000000000000000001"],
        ),
        ("date", Text, ["'1000-01-01'", "'9999-12-31'"]),
        ("datetime", Text, ["'1000-01-01 00:00:01'", "'9999-12-31 23:59:59'"]),
        ("datetime(6)", Text, ["'1969-12-31 23:59:59.000001'", "'9999-12-31 23:59:59.999999'"]),
        ("timestamp(3) NULL", Text, ["'1970-01-01 00:00:01'", "'2038-01-19 03:14:07.999'"]),
        ("time", Text, ["'-838:59:59'", "'838:59:59'"]),
        ("time(1)", Text, ["'-00:00:01.5'", "'00:00:00.1'"]),
        ("time(4)", Text, ["'-100:00:00.0001'", "'24:00:00.9999'"]),
        ("time(6)", Text, ["'-838:59:58.999999'", "'-00:00:00.000001'"]),
        ("char(255)", Text, ["''", "'😀 a  '=>😀 a"]),
        ("varchar(300)", Text, ["'a\\b  '", "'ß😀'"]),
        ("varchar(9) CHARACTER SET latin1", Text, ["'€Ÿ'", "'é'"]),
        ("char(9) CHARACTER SET utf16", Text, ["'😀'", "'a '=>a"]),
        ("tinytext CHARACTER SET cp1251", Text, ["'Жя'", "''"]),
        ("mediumtext CHARACTER SET sjis", Text, ["'日本語ｱ'", "'a'"]),
        ("enum('a', 'é,''b') CHARACTER SET latin1", Text, ["2=>é,'b", "'a'"]),
        ("set('a', 'b', 'ü')", Text, ["5=>a,ü", "''"]),
        ("binary(4)", Hex, ["x'ff'=>ff000000", "x'00000000'=>00000000"]),
        ("longblob", Hex, ["x'00ff00'=>00ff00", "x'20'=>20"]),
        ("point", Hex, ["point(1, 2)=>000000000101000000000000000000f03f0000000000000040"; 2]),
    ]
};

const MYSQL_EXTREMES: &[(&str, Comparison, [&str; 2])] = &[(
    "json",
    Comparison::Text,
    [
        r#"'{"bb":[1,-2.5,null,true,18446744073709551615],"a":"é\n"}'=>{"a": "é\n", "bb": [1, -2.5, null, true, 18446744073709551615]}"#,
        r#"json_array(DATE '2020-01-02', 1.50)=>["2020-01-02", 1.50]"#,
    ],
)];

const MARIADB_EXTREMES: &[(&str, Comparison, [&str; 2])] = &[
    ("json", Comparison::Text, [r#"'{"b":1,  "a":2}'"#, "'null'"]),
    ("uuid", Comparison::Text, ["'123e4567-e89b-12d3-a456-426600000000'", "'ffffffff-ffff-4fff-bfff-000000000000'"]),
    ("inet6", Comparison::Text, ["'2001:db8::'", "'::ffff:1.2.3.4'"]),
    ("inet4", Comparison::Text, ["'10.0.0.0'", "'255.255.255.255'"]),
];

/// The constant and the expected text.
fn split_value(value: &str, warehouse: DatabaseKind) -> (String, String) {
    // ClickHouse's dates span these years.
    let value = match warehouse {
        ClickHouse => value.replace("'1000-", "'1900-").replace("'9999-", "'2299-"),
        _ => value.to_owned(),
    };
    let (constant, expected) = value.split_once("=>").unwrap_or((&value, value.trim_matches('\'')));
    (constant.to_owned(), expected.to_owned())
}

fn normalize_value(text: &str, comparison: Comparison) -> String {
    match comparison {
        Comparison::Text => text.to_owned(),
        Comparison::Float32 => text.parse::<f32>().unwrap().to_string(),
        Comparison::Float64 => text.parse::<f64>().unwrap().to_string(),
        Comparison::Hex => text.trim_start_matches("\\x").trim_start_matches("0x").to_lowercase(),
    }
}

/// Rows 0 and 1 are copied, and rows 2 and 3 come from the log.
fn extremes_arrive_exactly(fixture: TestFixture) {
    let own_extremes = if fixture.source.kind == Mysql { MYSQL_EXTREMES } else { MARIADB_EXTREMES };
    let (types, warehouse) = ([EXTREMES, own_extremes].concat(), fixture.warehouse.kind);
    let columns: String =
        types.iter().enumerate().map(|(index, (native, ..))| format!(", c{index} {native}")).collect();
    let insert = |id: usize| {
        let constants: String =
            types.iter().map(|(.., values)| format!(", {}", split_value(values[id % 2], warehouse).0)).collect();
        fixture.source.execute(&format!("INSERT INTO t VALUES ({id}{constants})"));
    };
    fixture.source.execute(&format!("CREATE TABLE t (id int PRIMARY KEY{columns}); INSERT INTO t (id) VALUES (-1)"));
    fixture.write_copy_package(&["t"]);
    (0..2).for_each(insert);
    assert_eq!(fixture.run_load(), ["t 3 0 0"]);
    (2..4).for_each(insert);
    fixture.source.execute("INSERT INTO t (id) VALUES (-2)");
    assert_eq!(fixture.run_load(), ["t 3 0 0"]);

    for (index, (native, comparison, values)) in types.into_iter().enumerate() {
        let column = match (comparison, warehouse) {
            (Comparison::Hex, Sqlite | ClickHouse) => format!("hex(c{index})"),
            (Comparison::Float64, Sqlite) => format!("printf('%!.20e', c{index})"),
            _ => format!("c{index}"),
        };
        let rows = fixture.warehouse.query_rows(&format!("SELECT {column} FROM t WHERE id >= 0 ORDER BY id"));
        let actual: Vec<_> = rows.iter().map(|text| normalize_value(text, comparison)).collect();
        let expected = [0, 1, 0, 1].map(|index| normalize_value(&split_value(values[index], warehouse).1, comparison));
        assert_eq!(actual, expected, "{native}");
        assert_eq!(fixture.warehouse.query_value(&format!("SELECT COUNT(*) FROM t WHERE c{index} IS NULL")), "2");
    }
    fixture.assert_verified();
}

mod extremes_arrive_exactly {
    use super::{ClickHouse, Mariadb, Mysql, Postgres, SqlServer, Sqlite};
    conformance!(@pairs extremes_arrive_exactly:
        from_mysql_in_postgres(Mysql, Postgres),
        from_mysql_in_sqlite(Mysql, Sqlite),
        from_mysql_in_sqlserver(Mysql, SqlServer),
        #[ignore = "slow"] from_mysql_in_clickhouse(Mysql, ClickHouse),
        from_mariadb_in_postgres(Mariadb, Postgres),
    );
}

/// The copy has the server's text for a document, and the log has its binary form.
#[test]
fn json_from_the_log_has_the_text_that_the_server_prints() {
    let fixture = TestFixture::new(Mysql, Sqlite);
    fixture.source.execute("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, j json)");
    fixture.write_copy_package(&["t"]);
    fixture.run_load();
    let mut random = fastrand::Rng::with_seed(19);
    let mut documents = vec![
        "json_array(TIME '-838:59:58.5', TIMESTAMP '2020-01-02 03:04:05.000006', -0.000, 1e0, -0e0, 1e15, 1e16, 1e-5)"
            .to_owned(),
        "json_array(x'00ff', CAST(repeat('a', 200) AS BINARY), char(1, 8, 12, 31, 34, 47, 92, 127 USING utf8mb4))"
            .to_owned(),
        "json_object('', json_array(), 'large', repeat('é', 70000), 'n', json_array(70000, -70000, 4294967296, '{}'))"
            .to_owned(),
        "'null'".to_owned(),
    ];
    for _ in 0..200 {
        let wide = f64::from_bits(random.u64(..0x7FE0 << 48));
        let narrow = f64::from(random.i32(..)) * 10_f64.powi(random.i32(-25..15));
        documents.push(format!("json_array({wide:e}, {narrow:e})"));
    }
    fixture.source.execute(&format!("INSERT INTO t (j) VALUES ({})", documents.join("), (")));
    fixture.run_load();
    let query = "SELECT j FROM t ORDER BY id";
    for (actual, expected) in fixture.warehouse.query_rows(query).iter().zip(fixture.source.query_rows(query)) {
        assert_eq!(*actual, expected);
    }
    fixture.assert_verified();
}

fn an_invalid_date_is_a_bad_row_unless_it_is_mapped(fixture: TestFixture) {
    let source = &fixture.source;
    source.execute(
        "SET sql_mode = 'ALLOW_INVALID_DATES';
         CREATE TABLE t (id int PRIMARY KEY, d date NOT NULL, dt datetime, ts timestamp NULL, e enum('a'));
         INSERT INTO t VALUES (1, '2020-01-01', NULL, NULL, 'no label')",
    );
    fixture.write_copy_package(&["t"]);
    fixture.run_load();
    for (column, value) in [("d", "0000-00-00"), ("d", "2020-02-31"), ("dt", "2020-00-00"), ("ts", "0000-00-00")] {
        source.execute(&format!("UPDATE t SET {column} = '{value}'"));
        for command in ["run", "reload"] {
            fixture.expect_exit(command, 2, &["id=1", &format!("`{column}`"), value]);
        }
        source.execute(&format!("UPDATE t SET {column} = '2021-01-01'"));
        fixture.run_load();
    }
    source.execute("INSERT INTO t VALUES (2, '0000-00-00', '2020-00-00', 0, 'no label')");
    fixture.edit_package("ssl-mode=DISABLED", "ssl-mode=DISABLED&zero-dates=null");
    fixture.run_load();
    source.execute("INSERT INTO t VALUES (3, '0000-00-00', '2020-00-00', 0, 'no label')");
    assert_eq!(fixture.run_load(), ["t 1 0 0"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT d, dt, ts, e FROM t WHERE id > 1"), ["NULL|NULL|NULL|"; 2]);
    fixture.assert_verified();
}

fn keys_are_equal_as_the_server_says(fixture: TestFixture) {
    let own_collation = if fixture.source.kind == Mysql { "utf8mb4_0900_ai_ci" } else { "utf8mb4_uca1400_as_ci" };
    let collations = [own_collation, "utf8mb4_general_ci", "utf8mb4_bin", "latin1_swedish_ci"];
    let words = "('a'), ('A'), ('á'), ('a '), ('ä'), ('ss'), ('ß'), ('s'), ('æ'), ('ae'), ('AE  '), ('y'), ('ü'), ('')";
    let mut package = String::new();
    for (index, collation) in collations.iter().enumerate() {
        fixture.source.execute(&format!(
            "CREATE TABLE d{index} (code varchar(9) COLLATE {collation} PRIMARY KEY); INSERT IGNORE INTO d{index} VALUES {words};
             CREATE TABLE f{index} (id int AUTO_INCREMENT PRIMARY KEY, code varchar(9) COLLATE {collation});
             INSERT INTO f{index} (code) VALUES {words}"
        ));
        package += &format!(
            "[[table]]\nsource = 'd{index}'\nkind = 'dimension'\nsurrogate_key = 'sk'\n\
             [[table]]\nsource = 'f{index}'\nlookup.sk = {{ dimension = 'd{index}', on = ['code'] }}\n"
        );
    }
    fixture.write_package(&package);
    fixture.run_load();
    for index in 0..collations.len() {
        fixture.source.execute(&format!("INSERT INTO f{index} (code) VALUES {words}"));
    }
    let surrogate_key = fixture.warehouse.query_value("SELECT sk FROM d0 WHERE code = 'y'");
    fixture.source.execute("UPDATE d0 SET code = 'Y' WHERE code = 'y'");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_value("SELECT sk FROM d0 WHERE code = 'Y'"), surrogate_key);
    for (index, collation) in collations.iter().enumerate() {
        let build_query = |key: &str| {
            format!("SELECT f.id, d.code FROM f{index} f JOIN d{index} d ON d.{key} = f.{key} ORDER BY f.id")
        };
        assert_eq!(
            fixture.warehouse.query_rows(&build_query("sk")),
            fixture.source.query_rows(&build_query("code")),
            "{collation}"
        );
    }
    fixture.assert_verified();
}

fn masks_hide_values(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE people (email varchar(50) PRIMARY KEY, card varchar(20), illness enum('secret'));
         CREATE TABLE visits (id int PRIMARY KEY, email varchar(50), FOREIGN KEY (email) REFERENCES people (email) ON DELETE CASCADE);
         INSERT INTO people VALUES ('secret1', 'secret-1234', 1); INSERT INTO visits VALUES (1, 'SECRET1')",
    );
    fixture.write_package(
        "[mask]\nkey = 'a key of at least thirty-two characters'\n\
         columns = { '*.email' = 'hash', '*.card' = 'last4', '*.illness' = 'null' }\n\
         [[table]]\nsource = 'people'\n[[table]]\nsource = 'visits'",
    );
    fixture.run_load();
    fixture.source.execute(
        "INSERT INTO people VALUES ('secret2', 'secret-5678', 1); INSERT INTO visits VALUES (2, 'Secret2');
         DELETE FROM people WHERE email = 'secret1'",
    );
    let changes = fixture.run_command("changes").expect_exit(0, &["5678"]).stdout;
    fixture.run_load();
    let rows = fixture.warehouse.query_value("SELECT * FROM people JOIN visits USING (email)");
    assert!(rows.contains("5678") && !(rows + &changes).to_lowercase().contains("secret"));
    assert_same_rows(&fixture, "id FROM visits");
    fixture.assert_verified();
}

fn text_is_compared_as_the_server_does(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE sales (id int PRIMARY KEY, state varchar(9), code varchar(9), kind enum('web', 'Shop'));
         CREATE TABLE codes (code varchar(9) PRIMARY KEY, n int); INSERT INTO codes VALUES ('paid', 1), ('É', 2);
         INSERT INTO sales VALUES (1, 'paid', 'PAID', 1), (2, 'PAÍD', 'e', 2), (3, 'paid ', 'é', 2), (4, NULL, NULL, NULL)",
    );
    let condition = "t.state = 'Paid' OR t.code IN ('E', 'x') AND t.kind <> 'WEB'";
    let flag = "CASE WHEN t.state = t.code THEN 1 ELSE CASE t.kind WHEN 'shop' THEN 2 END END";
    let queries = [
        "SELECT min(id) AS id, count(*) AS n FROM sales GROUP BY state",
        "SELECT s.id, c.n FROM sales s JOIN codes c ON c.code = s.code WHERE s.state IN ('PAID')",
    ];
    let grouped = queries[0].replace("SELECT", "SELECT state,");
    fixture.write_package(&format!(
        "[[table]]\nsource = 'sales'\ntarget = 'q0'\nwhere = \"{condition}\"\nselect = {{ id = 't.id', n = \"{flag}\" }}\n\
         [[table]]\ntarget = 'q1'\nquery = \"{grouped}\"\n[[table]]\ntarget = 'q2'\nquery = \"{}\"\n\
         [[table]]\ntarget = 'codes_used'\nquery = 'SELECT DISTINCT code FROM sales'",
        queries[1]
    ));
    let filtered = format!("SELECT id, {flag} FROM sales t WHERE {condition}");
    for sql in [
        "DO 0",
        "UPDATE sales SET state = 'new', code = 'Paid' WHERE id = 2; INSERT INTO sales VALUES (5, 'NEW', 'new', 1), (6, 'païd', 'E', 2)",
    ] {
        fixture.source.execute(sql);
        fixture.run_load();
        for (index, query) in [filtered.as_str(), queries[0], queries[1]].iter().enumerate() {
            let actual = fixture.warehouse.query_rows(&format!("SELECT id, n FROM q{index} ORDER BY 1"));
            assert_eq!(actual, fixture.source.query_rows(&format!("{query} ORDER BY 1")), "{query}");
        }
        let expected_count = fixture.source.query_value("SELECT count(DISTINCT code) FROM sales");
        assert_eq!(fixture.warehouse.query_value("SELECT count(code) FROM codes_used"), expected_count);
    }
    fixture.assert_verified();
}
