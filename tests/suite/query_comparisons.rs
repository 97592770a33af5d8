//! Queries over enums and collated text, which give the result that the source gives.

use crate::database::DatabaseKind::{ClickHouse, Postgres, SqlServer, Sqlite};
use crate::database::{Database, DatabaseKind};
use crate::fixture::TestFixture;
use crate::query_tables::format_query_table;

const TICKETS: &str = "CREATE EXTENSION citext; CREATE TYPE stage AS ENUM ('new', 'paid', 'done');
    CREATE TABLE tickets (id int PRIMARY KEY, team int, stage stage, email citext);
    INSERT INTO tickets VALUES (1, 1, 'new', 'A@x'), (2, 1, 'paid', 'a@x'), (3, 1, 'done', 'b@x'), (4, 2, NULL, NULL)";

const CHAIN: &str = "WITH RECURSIVE chain (id, phase, address) AS (SELECT id, stage, email FROM tickets WHERE id = 1
    UNION ALL SELECT t.id, t.stage, t.email FROM chain c JOIN tickets t ON t.id = c.id + 1";

/// Each query has the columns `a` and `b`. Any spelling may stand for a group, so they are compared in lower case.
#[track_caller]
fn assert_source_results(fixtures: &[&TestFixture], queries: &[&str], changes: &[&str]) {
    let tables = queries.iter().enumerate().map(|(index, sql)| format_query_table(&format!("q{index}"), sql, ""));
    let package: String = tables.collect();
    let query_rows = |database: &Database, sql: &str| {
        let normalize = |row: &String| row.to_lowercase().replace(' ', "");
        let mut rows: Vec<_> = database.query_rows(sql).iter().map(normalize).collect();
        rows.sort();
        rows
    };
    for change in ["SELECT 1"].iter().chain(changes) {
        fixtures[0].source.execute(change);
        for fixture in fixtures {
            fixture.write_package(&package);
            fixture.run_load();
            for (index, sql) in queries.iter().enumerate() {
                let actual = query_rows(&fixture.warehouse, &format!("SELECT a, b FROM q{index}"));
                assert_eq!(actual, query_rows(&fixture.source, sql), "{sql}\nafter {change}");
            }
        }
    }
    fixtures[0].assert_verified();
}

#[test]
fn enums_and_citext_compare_as_in_the_source() {
    let queries = [
        "SELECT id AS a, stage AS b FROM tickets WHERE stage > 'new'",
        "SELECT team AS a, min(stage) AS b FROM tickets GROUP BY team HAVING max(stage) > 'paid'",
        "SELECT team AS a, count(*) FILTER (WHERE stage BETWEEN 'paid' AND 'done') AS b FROM tickets GROUP BY team",
        "SELECT id AS a, lag(stage) OVER (PARTITION BY team ORDER BY stage, id) AS b FROM tickets WHERE stage IS NOT NULL",
        "SELECT id AS a, stage AS b FROM tickets ORDER BY stage DESC NULLS LAST, id LIMIT 1",
        "SELECT email AS a, count(*) AS b FROM tickets GROUP BY email",
        "SELECT x.id AS a, y.id AS b FROM tickets x JOIN tickets y USING (email)",
        "SELECT id AS a, email AS b FROM tickets WHERE email = 'a@X' AND CAST(email AS text) <> 'A@x'",
        &format!(
            "{CHAIN} WHERE c.phase < 'done' AND c.address = 'A@X') SELECT id AS a, phase > 'paid' AS b FROM chain"
        ),
        &format!("{CHAIN}) SELECT address AS a, max(phase) AS b FROM chain GROUP BY address"),
    ];
    let postgres = TestFixture::postgres();
    postgres.source.execute(TICKETS);
    let sqlite = TestFixture::from_databases(postgres.source.clone(), Database::new(Sqlite));
    let change = "UPDATE tickets SET stage = 'done', email = 'B@X' WHERE id IN (1, 4)";
    assert_source_results(&[&postgres, &sqlite], &queries, &[change]);
}

fn check_sqlserver_text(warehouse: DatabaseKind) {
    let queries = [
        "SELECT s.id AS a, p.name AS b FROM sales s JOIN products p ON p.code = s.code",
        "SELECT s.id AS a, p.name AS b FROM sales s LEFT JOIN products p ON p.code = s.code WHERE s.state IN ('PAID', 'new')",
        "SELECT state AS a, sum(id) AS b FROM sales GROUP BY state HAVING state <> 'NEW'",
        "SELECT state AS a, count(DISTINCT code) AS b FROM sales GROUP BY state",
        "SELECT substring(state, 1, 1) AS a, count(*) AS b FROM sales WHERE state LIKE 'P%' GROUP BY substring(state, 1, 1)",
        "SELECT p.name AS a, t.n AS b FROM products p JOIN (SELECT code, count(*) AS n FROM sales GROUP BY code) t ON t.code = p.code",
        "SELECT code AS a, 1 AS b FROM sales EXCEPT SELECT code, 1 FROM products",
        "SELECT name AS a, 1 AS b FROM products WHERE code NOT IN (SELECT code FROM sales WHERE state = 'paid')",
        "SELECT id AS a, row_number() OVER (PARTITION BY state ORDER BY id) AS b FROM sales",
    ];
    let fixture = TestFixture::new(SqlServer, warehouse);
    fixture.source.execute(
        "CREATE TABLE products (code nvarchar(9) COLLATE Latin1_General_CI_AI PRIMARY KEY, name nvarchar(9));
         CREATE TABLE sales (id int PRIMARY KEY, code nvarchar(9) COLLATE Latin1_General_CI_AI,
                             state nvarchar(9) COLLATE Latin1_General_CI_AS);
         INSERT INTO products VALUES (N'Café', N'coffee'), (N'öl', N'beer'), (N'tea', N'tea');
         INSERT INTO sales VALUES (1, N'CAFE', N'paid'), (2, N'cafe ', N'Paid '), (3, N'Öl', N'New'), (4, N'x', NULL)",
    );
    let change = "DELETE FROM sales WHERE id = 2; INSERT INTO sales VALUES (5, N'TEA', N'PAID'), (6, N'X', N'new');
                  UPDATE products SET code = N'OL' WHERE name = N'beer'";
    assert_source_results(&[&fixture], &queries, &[change]);

    fixture.write_package(&format_query_table("q", "SELECT id FROM sales WHERE code LIKE 'c%'", ""));
    fixture.expect_exit("run", 2, &["collation of `code`", "lower(code)"]);
    fixture.edit_package("code LIKE 'c%'", "code = state");
    fixture.expect_exit("run", 2, &["another collation", "`lower` around both"]);
}

#[test]
fn sqlserver_text_keeps_its_collation_in_postgres() {
    check_sqlserver_text(Postgres);
}

#[test]
fn sqlserver_text_keeps_its_collation_in_sqlite() {
    check_sqlserver_text(Sqlite);
}

#[test]
#[ignore = "slow"]
fn sqlserver_text_keeps_its_collation_in_clickhouse() {
    check_sqlserver_text(ClickHouse);
}

#[test]
fn decimals_that_sqlite_stores_as_text_are_joined_and_grouped_as_numbers() {
    let queries = [
        "SELECT count(*) AS a, min(id) AS b FROM prices GROUP BY any_scale",
        "SELECT count(*) AS a, min(id) AS b FROM prices GROUP BY coalesce(any_scale, wide)",
        "SELECT count(DISTINCT any_scale) AS a, count(DISTINCT wide) AS b FROM prices",
        "SELECT count(*) AS a, 0 AS b FROM (SELECT DISTINCT any_scale FROM prices) d",
        "SELECT id AS a, count(*) OVER (PARTITION BY any_scale) AS b FROM prices",
        "SELECT x.id AS a, y.id AS b FROM prices x JOIN prices y ON x.wide = y.wider",
        "SELECT x.id AS a, y.id AS b FROM prices x JOIN prices y ON x.wide = y.wide",
        "SELECT x.id AS a, y.id AS b FROM prices x JOIN prices y USING (any_scale)",
        "SELECT x.id AS a, y.id AS b FROM prices x LEFT JOIN prices y ON x.any_scale = y.id",
        "SELECT x.id AS a, y.id AS b FROM prices x JOIN prices y ON x.narrow = y.wider",
        "SELECT x.id AS a, y.id AS b FROM prices x JOIN prices y ON x.wide * 1.0 = y.wider",
        "SELECT id AS a, 0 AS b FROM prices WHERE wide IN (SELECT wider FROM prices)",
        "SELECT id AS a, 0 AS b FROM prices WHERE wide NOT IN (SELECT any_scale FROM prices WHERE any_scale > 0)",
        "SELECT id AS a, 0 AS b FROM prices WHERE wide = wider OR any_scale = 123456789012345678.50",
        "SELECT count(*) AS a, 0 AS b FROM (SELECT wide FROM prices EXCEPT SELECT wider FROM prices) d",
        "SELECT p.id AS a, g.size AS b FROM prices p
         JOIN (SELECT any_scale, count(*) AS size FROM prices GROUP BY any_scale) g ON g.any_scale = p.wider",
    ];
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(
        "CREATE TABLE prices (id int PRIMARY KEY, any_scale numeric, narrow numeric(10, 2), wide numeric(22, 2), wider numeric(24, 4));
         INSERT INTO prices VALUES (1, 1.0, 5, 5, 5), (2, 1.00, 7.1, 7.1, 7.1), (3, 5, 1, 1, 2), (4, NULL, NULL, 5, NULL),
             (5, 123456789012345678.5, 0, 123456789012345678.5, 123456789012345678.5), (6, 123456789012345678.500, 0, 0, 0)",
    );
    let change = "UPDATE prices SET any_scale = 5.000, wider = 1 WHERE id = 2; DELETE FROM prices WHERE id = 5";
    assert_source_results(&[&fixture], &queries, &[change]);

    let labeled = "SELECT count(*) AS size FROM prices GROUP BY coalesce(any_scale, 'none')";
    fixture.write_package(&format_query_table("labeled", labeled, ""));
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT size FROM labeled ORDER BY 1"), ["1", "1", "1", "2"]);
}

#[test]
fn a_recomputed_query_reads_the_decimals_that_sqlite_stores_as_text_as_numbers() {
    let chain = "WITH RECURSIVE chain (id, amount) AS (SELECT id, amount FROM parts WHERE id = 1
        UNION ALL SELECT p.id, p.amount FROM chain c JOIN parts p ON p.id = c.id + 1
        WHERE c.amount > 8.5 AND c.amount / 4 > 2.1 AND c.id / 4 = 0)";
    let queries = [
        "SELECT id AS a, 0 AS b FROM chain WHERE amount > 9.5",
        "SELECT id AS a, 0 AS b FROM chain WHERE coalesce(amount, 0) < 10",
        "SELECT min(id) AS a, count(*) AS b FROM chain GROUP BY amount",
        "SELECT id AS a, 0 AS b FROM chain ORDER BY amount, id LIMIT 1",
        "SELECT id / 2 AS a, 0 AS b FROM chain WHERE amount / 4 > 2.4",
        "SELECT p.id AS a, 0 AS b FROM (SELECT id, -amount AS debt FROM chain) c JOIN parts p ON 1 / c.debt < -0.1",
    ]
    .map(|sql| format!("{chain} {sql}"));
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(
        "CREATE TABLE parts (id int PRIMARY KEY, amount numeric);
         INSERT INTO parts VALUES (1, 10), (2, 9.0), (3, 9.00), (4, 100.25)",
    );
    let change = "UPDATE parts SET amount = 11 WHERE id = 2";
    assert_source_results(&[&fixture], &queries.each_ref().map(String::as_str), &[change]);

    fixture.source.execute("UPDATE parts SET amount = 1.0000000000000000001 WHERE id = 2");
    fixture.expect_exit("run", 2, &["1.0000000000000000001", "round it"]);
    fixture.source.execute(change);
    fixture.run_load();
    fixture.assert_verified();
}

const WHOLE_AMOUNTS: &str = "CREATE TABLE sales (id int PRIMARY KEY, team int, amount numeric(10, 2), units int);
    INSERT INTO sales VALUES (1, 1, 10, 3), (2, 1, 9, 4), (3, 2, 7, 5);
    CREATE TABLE stock (id int PRIMARY KEY, amount int); INSERT INTO stock VALUES (1, 7), (2, 9)";

/// SQLite stores those amounts and their totals as integers.
#[test]
fn a_quotient_of_computed_decimals_keeps_its_fraction_in_sqlite() {
    let steps = |input: &str| {
        format!(
            "WITH RECURSIVE input AS ({input}), steps (a, x) AS (SELECT id, value / 4 FROM input WHERE id = 1
             UNION ALL SELECT id, value / 4 FROM steps JOIN input ON id = a + 1) SELECT a, x FROM steps"
        )
    };
    let queries = [
        "SELECT team AS a, sum(amount) / count(*) AS x FROM sales GROUP BY team",
        "SELECT team AS a, sum(amount * units) / sum(units) AS x FROM sales GROUP BY team",
        "SELECT team AS a, sum(units) / count(amount) AS x FROM sales GROUP BY team",
        "SELECT team AS a, coalesce(max(round(amount)), 0) / 4 AS x FROM sales GROUP BY team",
        "SELECT team AS a, 0 AS x FROM sales GROUP BY team HAVING sum(amount) / 4 > 1.5",
        "SELECT id AS a, units / sum(amount) OVER (PARTITION BY team) AS x FROM sales",
        "SELECT id AS a, lag(amount) OVER (PARTITION BY team ORDER BY id) / 4 AS x FROM sales",
        "SELECT id AS a, units / (SELECT sum(amount) FROM sales) AS x FROM sales",
        "SELECT id AS a, units / (SELECT amount + 1 FROM sales WHERE team = 2) AS x FROM sales",
        "SELECT id AS a, value / 4 AS x FROM (SELECT id, amount + 1 AS value FROM sales ORDER BY id LIMIT 2) s",
        "SELECT id AS a, amount / 4 AS x FROM (SELECT id, amount FROM stock UNION ALL SELECT -id, amount FROM sales) s",
        &steps("SELECT id, amount + 1 AS value FROM sales"),
        &steps("SELECT team AS id, sum(amount) AS value FROM sales GROUP BY team"),
        &steps("SELECT id, amount AS value FROM stock"),
    ]
    .map(|sql| format!("SELECT a, CAST(round(x * 1000) AS int) AS b FROM ({sql}) q"));
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(WHOLE_AMOUNTS);
    let change = "UPDATE sales SET amount = 13 WHERE id = 2";
    assert_source_results(&[&fixture], &queries.each_ref().map(String::as_str), &[change]);

    let totals = format_query_table("totals", "SELECT team, sum(amount) AS total FROM sales GROUP BY team", "");
    fixture.write_package(&(totals + &format_query_table("quarters", "SELECT total / 4 AS x FROM ref('totals')", "")));
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT x FROM quarters ORDER BY x"), ["1.75", "5.75"]);
}

/// SQLite stores a result with more than 15 digits as text, which it sorts after every number.
#[test]
fn computed_decimals_are_compared_and_sorted_as_numbers_in_sqlite() {
    let queries = [
        "SELECT id AS a, 0 AS b FROM (SELECT id, price * rate AS x FROM fees ORDER BY id LIMIT 9) s WHERE x > 50000",
        "SELECT id AS a, 0 AS b FROM (SELECT id, price AS x FROM fees UNION ALL SELECT -id, id FROM fees) s WHERE x > 4",
        "SELECT count(*) AS a, 0 AS b FROM (SELECT price FROM fees UNION SELECT id FROM fees) s",
        "SELECT id AS a, 0 AS b FROM fees ORDER BY price * rate DESC LIMIT 1",
        "SELECT id AS a, rank() OVER (PARTITION BY team ORDER BY -price * rate) AS b FROM fees",
        "SELECT id AS a, count(*) OVER (PARTITION BY team ORDER BY price RANGE 90000 PRECEDING) AS b FROM fees",
        "SELECT team AS a, rank() OVER (ORDER BY max(price * rate)) AS b FROM fees GROUP BY team",
        "SELECT team AS a, 0 AS b FROM fees GROUP BY team HAVING sum(tax) = 0.3",
        "SELECT id AS a, 0 AS b FROM fees f WHERE price * rate = (SELECT min(price * rate) FROM fees WHERE team = f.team)",
        "SELECT id AS a, 0 AS b FROM fees JOIN (SELECT max(price * rate) AS x FROM fees WHERE id < 3) m ON x = price * rate",
        "SELECT id AS a, t.team AS b FROM fees JOIN (SELECT team, sum(tax) AS total FROM fees GROUP BY team) t ON total = tax",
    ];
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(
        "CREATE TABLE fees (id int PRIMARY KEY, team int, price numeric(19, 4), rate numeric(12, 8), tax numeric(4, 1));
         INSERT INTO fees VALUES (1, 1, 12345.6789, 1.23456789, 0.3), (2, 1, 99999.1234, 0.98765432, 1),
             (3, 1, 200000, 1, 2), (4, 2, 3, 1.11111111, 0.1), (5, 2, 987.6543, 1.0000000700, 0.2)",
    );
    let change = "UPDATE fees SET price = 300000.1234, rate = 1.00000001 WHERE id = 1";
    assert_source_results(&[&fixture], &queries, &[change]);
}

#[test]
fn an_exact_product_beside_a_rounded_value_keeps_its_digits_in_sqlite() {
    let queries = [
        "SELECT id AS a, CASE WHEN total + 1 > 0 THEN price * rate END AS b FROM fees, (SELECT sum(rate) AS total FROM fees) t",
        "SELECT id AS a, CASE WHEN price / rate > 0 THEN price * rate END AS b FROM fees",
    ];
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(
        "CREATE TABLE fees (id int PRIMARY KEY, price numeric(12, 4), rate numeric(12, 8));
         INSERT INTO fees VALUES (1, 12345.6789, 1.23456789)",
    );
    assert_source_results(&[&fixture], &queries, &["INSERT INTO fees VALUES (2, 99999.1233, 0.98765433)"]);
}

#[test]
fn totals_of_decimals_have_no_rounding_error_in_sqlite() {
    let queries = [
        "SELECT journal AS a, 0 AS b FROM entries GROUP BY journal HAVING sum(amount) <> 0",
        "SELECT journal AS a, 0 AS b FROM entries GROUP BY journal HAVING sum(amount) = 0.10 OR avg(amount) = 0",
        "SELECT count(*) AS a, 0 AS b FROM (SELECT DISTINCT sum(amount) FROM entries GROUP BY journal) s",
        "SELECT journal AS a, 0 AS b FROM entries GROUP BY journal HAVING sum(DISTINCT amount) FILTER (WHERE id < 7) = 0.1",
        "SELECT id AS a, 0 AS b FROM (SELECT id, sum(amount) OVER (PARTITION BY journal ORDER BY id ROWS 1 PRECEDING) AS pair
             FROM entries) s WHERE pair = -0.1 OR pair = 0.1",
        "SELECT id AS a, count(*) OVER (PARTITION BY journal ORDER BY amount RANGE 0.1 PRECEDING) AS b FROM entries",
        "WITH RECURSIVE steps (n, x) AS (SELECT 0, amount + 0 FROM entries WHERE id = 1
             UNION ALL SELECT n + 1, x + 0.1 FROM steps WHERE x < 0.8) SELECT count(*) AS a, 0 AS b FROM steps",
        "WITH RECURSIVE steps (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM steps WHERE n < 3
             AND n IN (SELECT journal FROM entries GROUP BY journal HAVING sum(amount) = 0)) SELECT max(n) AS a, 0 AS b FROM steps",
    ];
    for amount_type in ["numeric(10, 2)", "numeric"] {
        let fixture = TestFixture::new(Postgres, Sqlite);
        fixture.source.execute(&format!(
            "CREATE TABLE entries (id int PRIMARY KEY, journal int, amount {amount_type});
             INSERT INTO entries VALUES (1, 1, .1), (2, 1, .2), (3, 1, -.3), (4, 2, 100.10), (5, 2, -100), (6, 3, .1),
                 (7, 4, .7), (8, 4, .8), (9, 5, NULL)"
        ));
        assert_source_results(&[&fixture], &queries, &["INSERT INTO entries VALUES (0, 3, 0.10)"]);
    }
}

#[test]
fn a_recomputed_division_of_a_name_that_is_a_decimal_and_an_integer_is_refused() {
    let fixture = TestFixture::new(Postgres, Sqlite);
    fixture.source.execute(WHOLE_AMOUNTS);
    let sql = "WITH RECURSIVE steps (id, half) AS (SELECT id, amount / 2 FROM stock WHERE id = 1
        UNION ALL SELECT s.id, half FROM steps JOIN sales s ON s.id = steps.id + 1 AND s.amount > 8) SELECT * FROM steps";
    fixture.write_package(&format_query_table("halves", sql, ""));
    fixture.expect_exit("run", 2, &["`amount`", "qualify it"]);
    fixture.edit_package("amount / 2", "stock.amount / 2");
    fixture.run_load();
    assert_eq!(fixture.warehouse.query_rows("SELECT id, half FROM halves ORDER BY id"), ["1|3", "2|3"]);
}

#[test]
fn a_null_array_is_not_the_empty_array() {
    let queries = [
        "SELECT tags AS a, sum(size) AS b FROM posts GROUP BY tags",
        "SELECT tags AS a, max(size) AS b FROM posts GROUP BY tags",
        "SELECT DISTINCT tags AS a, 0 AS b FROM posts",
        "SELECT id AS a, count(*) OVER (PARTITION BY tags) AS b FROM posts",
        "SELECT x.id AS a, y.id AS b FROM posts x JOIN posts y ON x.tags IS NOT DISTINCT FROM y.tags",
        "SELECT tags AS a, 0 AS b FROM posts EXCEPT SELECT tags, 0 FROM posts WHERE size = 10",
    ];
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TABLE posts (id int PRIMARY KEY, tags text[], size int);
         INSERT INTO posts VALUES (1, NULL, 10), (2, '{}', 200), (3, '{a}', 3000), (4, '{NULL}', 7)",
    );
    let changes = ["INSERT INTO posts VALUES (5, NULL, 1)", "DELETE FROM posts WHERE id = 2"];
    assert_source_results(&[&fixture], &queries, &changes);

    fixture.warehouse.execute("DELETE FROM q0 WHERE a = '{a}'");
    fixture.expect_exit("verify", 4, &["nightload_present=1"]);
}

#[test]
fn a_comparison_that_cannot_be_rewritten_is_refused() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(TICKETS);
    for (sql, expected_error) in [
        ("SELECT id FROM tickets WHERE stage > 'lost'", "new, paid, done"),
        ("SELECT id FROM tickets WHERE email ~ 'a'", "lower(email)"),
        ("SELECT id FROM tickets WHERE stage >= ALL (SELECT stage FROM tickets)", "would order an enum"),
        ("SELECT generate_series(1, id), stage AS phase FROM tickets ORDER BY phase LIMIT 1", "the enum `phase`"),
        ("SELECT generate_series(1, max(id)), email AS address FROM tickets GROUP BY 2", "`email` without"),
        (
            &format!("{} WHERE phase < 'done') SELECT id FROM chain", CHAIN.replace("t.stage", "md5(t.email)")),
            "`phase`",
        ),
    ] {
        fixture.write_package(&format_query_table("q", sql, ""));
        fixture.expect_exit("run", 2, &[expected_error]);
    }
}
