//! What only SQL Server does, where it meets another database.

use test_support::sqlserver::extremes;

use crate::database::Database;
use crate::database::DatabaseKind::{self, Postgres, SqlServer, Sqlite};
use crate::fixture::TestFixture;

/// By copy and by log into `other`, and from there back, where the server casts each value to its original type.
fn extremes_go_there_and_back(other: DatabaseKind) {
    // Capture garbles text in another code page than the database's.
    let types: Vec<_> = extremes::EXTREMES.iter().filter(|(native, _)| !native.contains("COLLATE")).collect();
    let columns: String = types.iter().enumerate().map(|(index, (native, _))| format!(", c{index} {native}")).collect();
    let insert = |id: usize| {
        let values: String = types.iter().map(|(_, values)| format!(", {}", values[id % values.len()].0)).collect();
        format!("INSERT t VALUES ({id}{values});")
    };
    let outbound = TestFixture::new(SqlServer, other);
    outbound.source.execute(&format!("CREATE TABLE t (id int PRIMARY KEY{columns}); INSERT t (id) VALUES (-1)"));
    outbound.source.execute(&(0..3).map(insert).collect::<String>());
    outbound.source.execute(&test_support::sqlserver::format_enable_cdc("t"));
    outbound.write_copy_package(&["t"]);
    assert_eq!(outbound.run_load(), ["t 4 0 0"]);
    outbound.source.execute(&(3..6).map(insert).collect::<String>());
    assert_eq!(outbound.run_load(), ["t 3 0 0"]);
    outbound.assert_verified();

    // Times in SQLite are read with six digits, and a `sql_variant` arrives as text.
    let each = |format_cast: &dyn Fn(&str, String) -> String| -> String {
        types
            .iter()
            .enumerate()
            .map(|(index, (native, _))| format!(", {} AS c{index}", format_cast(native, format!("c{index}"))))
            .collect()
    };
    let exact = each(&|native, name| match (other, native) {
        (Sqlite, _) if native.ends_with("(7)") => name + " || ''",
        // PostgreSQL has the seventh digit in a column of its own.
        (Postgres, "time(7)") => format!("to_char({name}, 'HH24:MI:SS.US') || {name}_100ns"),
        (Postgres, _) if native.ends_with("(7)") => {
            format!("to_char({name}, 'YYYY-MM-DD HH24:MI:SS.US') || {name}_100ns")
        }
        _ => name,
    });
    outbound.warehouse.execute(&format!("CREATE VIEW v AS SELECT id{exact} FROM t"));
    let inbound = TestFixture::from_databases(outbound.warehouse.into(), Database::new(SqlServer));
    inbound.write_package("[[table]]\nsource = 'v'\ncapture = 'full'");
    inbound.run_load();
    let casts = each(&|native, name| if native == "sql_variant" { name } else { format!("CAST({name} AS {native})") });
    let original = outbound.source.query_rows("SELECT * FROM t ORDER BY id");
    assert_eq!(inbound.warehouse.query_rows(&format!("SELECT id{casts} FROM v ORDER BY id")), original);
}

#[test]
fn extremes_go_to_postgres_and_back() {
    extremes_go_there_and_back(Postgres);
}

#[test]
fn extremes_go_to_sqlite_and_back() {
    extremes_go_there_and_back(Sqlite);
}

#[test]
fn extremes_go_to_sqlserver_and_back() {
    extremes_go_there_and_back(SqlServer);
}

#[test]
fn extremes_of_postgres_arrive_or_are_refused() {
    let fixture = TestFixture::new(Postgres, SqlServer);
    fixture.source.execute(
        r#"CREATE TABLE t (id int PRIMARY KEY, b bool, i int8, f float8, n numeric, wide numeric(60, 20), d date, at timestamp,
                           tz timestamptz, clock time, s text, v varchar(1), y bytea, u uuid, j jsonb, a int[], span interval);
           INSERT INTO t VALUES (1, true, -9223372036854775808, 1.7976931348623157e308, -9999999999999999999999999999.9999999999,
               1e39 + 1e-20, '0001-01-01', '9999-12-31 23:59:59.999999', '0001-01-01 00:00+00', '23:59:59.999999',
               E'a\\\n ', '😀', '\x00ff00', '00112233-4455-6677-8899-aabbccddeeff', '{"é": [1]}', '{1,NULL}', '-1 year 2 days')"#,
    );
    fixture.write_copy_package(&["t"]);
    fixture.run_load();
    fixture.source.execute("INSERT INTO t SELECT 2, b, i, f, n, wide, d, at, tz, clock, s, v, y, u, j, a, span FROM t");
    fixture.run_load();
    let expected = "1|-9223372036854775808|1.7976931348623157e308|-9999999999999999999999999999.9999999999|\
        1000000000000000000000000000000000000000.00000000000000000001|0001-01-01|9999-12-31 23:59:59.999999|\
        0001-01-01 00:00:00|23:59:59.999999|a\\\n |😀|0x00FF00|00112233-4455-6677-8899-aabbccddeeff|{\"é\": [1]}|{1,NULL}";
    let select = "SELECT b, i, f, n, wide, d, at, tz, clock, s, v, y, u, j, a FROM t";
    assert_eq!(fixture.warehouse.query_rows(select), [expected; 2]);
    fixture.assert_verified();
    for (column, value) in
        [("f", "NaN"), ("n", "0.00000000001"), ("d", "0001-12-31 BC"), ("at", "infinity"), ("clock", "24:00")]
    {
        fixture.source.execute(&format!("INSERT INTO t (id, {column}) VALUES (7, '{value}')"));
        fixture.expect_exit("reload", 2, &["id=7", &format!("column `{column}`")]);
        fixture.source.execute("DELETE FROM t WHERE id = 7");
    }
    assert_eq!(fixture.warehouse.query_rows(select), [expected; 2]);
}

#[test]
fn text_keys_match_across_collations_and_can_be_indexed() {
    let fixture = TestFixture::new(Postgres, SqlServer);
    fixture.source.execute(
        "CREATE TABLE shops (code text PRIMARY KEY, city text); INSERT INTO shops VALUES ('ж', 'oslo');
         CREATE TABLE sales (id int PRIMARY KEY, shop text, at timestamptz); INSERT INTO sales VALUES (1, 'ж', '2100-01-01')",
    );
    fixture.warehouse.execute(
        "CREATE TABLE shops (sk int IDENTITY PRIMARY KEY, code varchar(9) COLLATE Cyrillic_General_CI_AS, city nvarchar(9),
                             valid_from datetime2, valid_to datetime2)",
    );
    fixture.write_package(
        "[[table]]\nsource = 'shops'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         [[table]]\nsource = 'sales'\nlookup.sk = { dimension = 'shops', on = ['shop'], at = 'at' }\n\
         [[table]]\nsource = 'sales'\ntarget = 'wide'\njoin.s = { source = 'shops', on = ['shop'] }\n\
         select = { id = 't.id', city = 's.city' }",
    );
    fixture.run_load();
    fixture.source.execute("UPDATE shops SET city = 'rome'; INSERT INTO sales VALUES (2, 'я', now())");
    fixture.run_load();
    let looked_up = "SELECT d.code, d.city FROM sales f JOIN shops d ON d.sk = f.sk ORDER BY f.id";
    assert_eq!(fixture.warehouse.query_rows(looked_up), ["ж|rome", "я|NULL"]);
    assert_eq!(fixture.warehouse.query_rows("SELECT city FROM wide ORDER BY id"), ["rome", "NULL"]);
    fixture.assert_verified();
}

#[test]
fn a_join_matches_text_of_two_collations() {
    let fixture = TestFixture::new(SqlServer, SqlServer);
    fixture.source.execute(
        "CREATE TABLE shops (code nvarchar(9) COLLATE Latin1_General_CI_AS PRIMARY KEY, city int); INSERT shops VALUES ('a', 1);
         CREATE TABLE sales (id int PRIMARY KEY, shop nvarchar(9) COLLATE Latin1_General_BIN2); INSERT sales VALUES (1, 'A')",
    );
    fixture.write_package(
        "[[table]]\nsource = 'sales'\njoin.s = { source = 'shops', on = ['shop'] }\nselect = { id = 't.id', city = 's.city' }",
    );
    fixture.run_load();
    fixture.source.execute("UPDATE shops SET city = 2");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT city FROM sales"), ["2"]);
}

#[test]
fn a_key_is_widened_under_our_indexes_and_a_key_that_is_too_long_is_refused() {
    let fixture = TestFixture::new(Postgres, SqlServer);
    fixture.source.execute("CREATE TABLE t (id int, code text, PRIMARY KEY (id, code)); INSERT INTO t VALUES (1, 'a')");
    fixture.write_package("[[table]]\nsource = 't'\n[[table]]\nsource = 't'\ntarget = 'dim'\nsurrogate_key = 'sk'");
    fixture.run_load();
    let indexes = "SELECT name, type_desc, is_unique, is_primary_key FROM sys.indexes
                   WHERE object_id IN (OBJECT_ID('t'), OBJECT_ID('dim')) ORDER BY name";
    let before = fixture.warehouse.query_rows(indexes);
    fixture.source.execute("ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (5000000000, 'b')");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id FROM dim ORDER BY sk"), ["1", "5000000000"]);
    assert_eq!((before.len(), fixture.warehouse.query_rows(indexes)), (3, before));
    fixture.assert_verified();
    fixture.source.execute("INSERT INTO t VALUES (2, repeat('x', 450))");
    fixture.expect_exit("run", 2, &["900 bytes", "shorter `key`"]);
}
