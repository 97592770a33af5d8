//! Queries as analysts write them, and query tables in combination with other features.

use crate::database::{Database, DatabaseKind};
use crate::fixture::TestFixture;
use crate::query_tables::format_query_table;

const SCHEMA: &str = "
    CREATE TABLE buyers (id int PRIMARY KEY, city varchar(9), credit int);
    CREATE TABLE sales (id int PRIMARY KEY, buyer int, qty int);
    INSERT INTO buyers VALUES (1, 'oslo', 5), (2, 'rome', 1), (3, NULL, NULL);
    INSERT INTO sales VALUES (1, 1, 2), (2, 1, 6), (3, 2, 4), (4, NULL, 1)";

const CHANGES: [&str; 3] = [
    "INSERT INTO sales VALUES (5, 3, 6), (6, 2, NULL), (7, 9, 3); UPDATE buyers SET city = 'oslo', credit = 7 WHERE id = 2",
    "DELETE FROM sales WHERE buyer IS NULL OR id = 2; DELETE FROM buyers WHERE id = 1; INSERT INTO buyers VALUES (4, 'bern', 3)",
    "DELETE FROM sales",
];

/// Each has the columns `a` and `b`.
const INCREMENTAL_QUERIES: &[&str] = &[
    "SELECT city AS a, sum(qty) AS b FROM sales JOIN buyers ON buyers.id = buyer GROUP BY ROLLUP (city) ORDER BY 1",
    "SELECT grouping(buyer, qty) AS a, count(*) AS b FROM sales GROUP BY GROUPING SETS ((buyer), (qty), ())",
    "SELECT b.city AS a, count(*) FILTER (WHERE qty > 2) AS b FROM buyers b, sales s WHERE s.buyer = b.id GROUP BY a",
    "SELECT id AS a, (SELECT count(*) FROM sales WHERE buyer = buyers.id AND qty < credit) AS b FROM buyers",
    "SELECT id AS a, (SELECT qty FROM sales WHERE buyer = buyers.id ORDER BY id DESC LIMIT 1) AS b FROM buyers",
    "SELECT id AS a, id NOT IN (SELECT buyer FROM sales) AS b FROM buyers",
    "SELECT id AS a, credit = ANY (SELECT qty FROM sales WHERE buyer = buyers.id) AS b FROM buyers",
    "SELECT buyer AS a, sum(qty) AS b FROM sales GROUP BY 1 HAVING sum(qty) > (SELECT avg(qty) FROM sales)",
    "SELECT b.id AS a, s.total AS b FROM buyers b, LATERAL (SELECT sum(qty) AS total FROM sales WHERE buyer = b.id) s",
    "SELECT b.id AS a, s.qty AS b FROM buyers b LEFT JOIN LATERAL
     (SELECT qty FROM sales WHERE buyer = b.id ORDER BY id LIMIT 2) s ON true",
    "SELECT DISTINCT ON (buyer) buyer AS a, id AS b FROM sales ORDER BY buyer, id DESC",
    "SELECT id AS a, qty + credit AS b FROM sales FULL JOIN buyers USING (id)",
    "SELECT s.id AS a, c.city AS b FROM sales s LEFT JOIN buyers b ON b.id = s.buyer
     LEFT JOIN buyers c ON c.id = coalesce(b.credit, s.qty)",
    "SELECT s.id AS a, b.id AS b FROM sales s, buyers b WHERE s.buyer = b.id AND qty > 3 OR s.buyer = b.id AND credit > 3",
    "SELECT buyer AS a, 1 AS b FROM sales EXCEPT ALL SELECT id, 1 FROM buyers",
    "SELECT buyer AS a, sum(sum(qty)) OVER w AS b FROM sales GROUP BY buyer, qty WINDOW w AS (PARTITION BY buyer)",
    "SELECT v.name AS a, s.id AS b FROM (VALUES (2, 'two'), (6, 'six')) v (qty, name) NATURAL LEFT JOIN sales s",
    "SELECT max(qty) AS a, count(DISTINCT buyer) AS b FROM sales",
    "SELECT b.id AS a, count(s.*) AS b FROM buyers b LEFT JOIN sales s ON s.buyer = b.id GROUP BY b.id",
    "SELECT count(b.*) AS a, count(s.*) AS b FROM buyers b FULL JOIN (SELECT buyer FROM sales) s ON s.buyer = b.id",
    "SELECT id AS a, qty AS b FROM sales ORDER BY qty DESC, id LIMIT 2 OFFSET 1",
    "SELECT buyer AS a, sum(qty) AS b FROM sales GROUP BY 1 ORDER BY a DESC NULLS LAST FETCH FIRST 2 ROWS ONLY",
    "SELECT id AS a, (SELECT id FROM buyers WHERE credit = 1) AS b FROM sales",
];

const RECOMPUTED_QUERIES: &[&str] = &[
    "SELECT id AS a, qty AS b FROM sales ORDER BY qty DESC FETCH FIRST 2 ROWS WITH TIES",
    "SELECT id AS a, qty AS b FROM sales WHERE qty >= ALL (SELECT credit FROM buyers WHERE credit > 0)",
    "SELECT id AS a, generate_series(1, qty) AS b FROM sales",
    "WITH RECURSIVE n (i) AS (SELECT min(id) FROM buyers UNION ALL SELECT i + 1 FROM n WHERE i < 4)
     SELECT i AS a, qty AS b FROM n LEFT JOIN sales ON id = i",
];

fn create_fixture(source: DatabaseKind, warehouse: DatabaseKind) -> TestFixture {
    let fixture = TestFixture::new(source, warehouse);
    fixture.source.execute(SCHEMA);
    fixture
}

#[test]
fn each_shape_equals_its_query_in_the_source() {
    let fixture = create_fixture(DatabaseKind::Postgres, DatabaseKind::Postgres);
    let queries = [INCREMENTAL_QUERIES, RECOMPUTED_QUERIES].concat();
    let tables = queries.iter().enumerate().map(|(index, sql)| format_query_table(&format!("q{index}"), sql, ""));
    fixture.write_package(&tables.collect::<String>());
    for change in ["SELECT 1"].into_iter().chain(CHANGES) {
        fixture.source.execute(change);
        fixture.run_load();
        for (index, sql) in queries.iter().enumerate() {
            let actual = fixture.warehouse.query_rows(&format!("SELECT a, b FROM q{index} ORDER BY a, b"));
            let expected = fixture.source.query_rows(&format!("SELECT a, b FROM ({sql}) q ORDER BY a, b"));
            assert_eq!(actual, expected, "{sql}\nafter {change}");
        }
    }
    fixture.assert_verified();
    for table in fixture.run_json("explain")["tables"].as_array().unwrap() {
        let index: usize = table["target"].as_str().unwrap()[1..].parse().unwrap();
        let expected = if index < INCREMENTAL_QUERIES.len() { "incremental" } else { "recompute" };
        assert_eq!(table["maintenance"], expected, "{}", queries[index]);
    }
}

fn check_refs_to_loaded_tables(fixture: &TestFixture) {
    let by_member = "SELECT d.city, sum(f.qty) AS qty FROM ref('sales') f JOIN ref('buyers') d ON d.sk = f.buyer_sk GROUP BY d.city";
    fixture.write_package(&format!(
        "[[table]]\nsource = 'buyers'\nkind = 'dimension'\nsurrogate_key = 'sk'\nhistory = true\n\
         [[table]]\nsource = 'sales'\nkind = 'fact'\nlookup.buyer_sk = {{ dimension = 'buyers', on = 'buyer', current = true }}\n{}",
        format_query_table("totals", by_member, "")
    ));
    for change in ["UPDATE buyers SET credit = 0 WHERE id = 3"].into_iter().chain(CHANGES) {
        fixture.source.execute(change);
        fixture.run_load();
        let mut actual = fixture.warehouse.query_rows("SELECT city, qty FROM totals");
        let mut expected =
            fixture.source.query_rows("SELECT city, sum(qty) FROM sales JOIN buyers b ON b.id = buyer GROUP BY city");
        actual.sort();
        expected.sort();
        assert_eq!(actual, expected, "{change}");
    }
    fixture.assert_verified();
}

#[test]
fn a_ref_follows_surrogate_keys_in_sqlite() {
    check_refs_to_loaded_tables(&create_fixture(DatabaseKind::Sqlite, DatabaseKind::Sqlite));
}

#[test]
fn a_ref_follows_surrogate_keys_in_sqlserver() {
    check_refs_to_loaded_tables(&create_fixture(DatabaseKind::SqlServer, DatabaseKind::SqlServer));
}

#[test]
fn a_padded_column_equals_a_constant_and_a_key_can_be_wide() {
    let fixture = create_fixture(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute("ALTER TABLE buyers ALTER city TYPE char(9)");
    let columns: String = (0..40).map(|index| format!(", credit + {index} AS c{index}")).collect();
    let sql = format!("SELECT DISTINCT credit{columns} FROM buyers WHERE city IN ('oslo', 'bern')");
    for fixture in
        [&fixture, &TestFixture::from_databases(fixture.source.clone(), Database::new(DatabaseKind::Postgres))]
    {
        fixture.write_package(&format_query_table("credits", &sql, ""));
        fixture.run_load();
        assert_eq!(fixture.warehouse.query_rows("SELECT credit, c39 FROM credits"), ["5|44"]);
    }
}

#[test]
fn history_survives_a_corrected_duplicate_and_an_edit() {
    let fixture = create_fixture(DatabaseKind::Postgres, DatabaseKind::Postgres);
    let sql = "SELECT city, sum(qty) AS qty FROM sales JOIN buyers b ON b.id = buyer WHERE qty > 0 GROUP BY b.id, city";
    fixture.write_package(&format_query_table("totals", sql, "key = 'city'\nhistory = true"));
    let query_versions =
        || fixture.warehouse.query_rows("SELECT qty FROM totals WHERE city = 'oslo' ORDER BY valid_from");
    fixture.run_load();

    fixture.source.execute("UPDATE buyers SET city = 'oslo' WHERE id = 2");
    fixture.expect_exit("run", 2, &["nightload.toml:", "key (city)", "not unique"]);
    fixture.source.execute("UPDATE buyers SET city = 'rome' WHERE id = 2");
    fixture.source.execute("UPDATE sales SET qty = 3 WHERE id = 1");
    fixture.run_load();
    assert_eq!(query_versions(), ["8", "9"]);

    for qty in [4, 5] {
        fixture.source.execute(&format!("UPDATE sales SET qty = {qty} WHERE id = 1"));
    }
    fixture.edit_package("qty > 0", "qty > 0 AND credit > 0");
    fixture.run_load();
    assert_eq!(query_versions(), ["8", "9", "10", "11"]);
    fixture.assert_verified();
}

#[test]
fn a_query_adopts_a_table_runs_steps_and_follows_its_source_columns() {
    let fixture = create_fixture(DatabaseKind::Postgres, DatabaseKind::Postgres);
    fixture.warehouse.execute(
        "CREATE TABLE totals (sk {identity}, buyer bigint, qty numeric); CREATE TABLE audit (op text, buyer bigint);
         INSERT INTO totals (sk, buyer, qty) VALUES (70, NULL, 1), (71, 1, 0)",
    );
    let settings = "surrogate_key = 'sk'\nafter = 'INSERT INTO audit SELECT _op, buyer FROM {changes}'";
    let totals = format_query_table("totals", "SELECT buyer, sum(qty) AS qty FROM sales GROUP BY buyer", settings);
    let members = format_query_table("members", "SELECT sk, buyer, qty FROM ref('totals')", "");
    let copy = format_query_table("cities", "SELECT DISTINCT city FROM buyers", "");
    fixture.write_package(
        &[totals, members, copy, format_query_table("wide", "SELECT * FROM buyers", "types.credit = 'numeric(4, 1)'")]
            .concat(),
    );
    let query_rows = |sql| fixture.warehouse.query_rows(sql);
    fixture.run_load();
    fixture.source.execute("UPDATE sales SET qty = 9 WHERE id = 4");
    fixture.run_load();
    assert_eq!(query_rows("SELECT sk, buyer, qty FROM totals ORDER BY sk"), ["1|2|4", "70|NULL|9", "71|1|8"]);
    assert_eq!(query_rows("SELECT sk, buyer, qty FROM members ORDER BY sk"), ["1|2|4", "70|NULL|9", "71|1|8"]);
    assert_eq!(query_rows("SELECT op, buyer FROM audit ORDER BY buyer"), ["U|1", "I|2", "U|NULL"]);

    fixture
        .source
        .execute("ALTER TABLE buyers ADD grade int DEFAULT 3; ALTER TABLE sales ALTER qty TYPE numeric(9, 1)");
    fixture.source.execute("UPDATE sales SET qty = 0.5 WHERE id = 3");
    fixture.edit_package("DISTINCT city", "DISTINCT credit");
    fixture.run_load();
    assert_eq!(query_rows("SELECT credit, grade FROM wide WHERE id = 1"), ["5.0|3"]);
    assert_eq!(query_rows("SELECT qty FROM totals WHERE buyer = 2"), ["0.5"]);
    assert_eq!(query_rows("SELECT credit FROM cities ORDER BY credit"), ["1", "5", "NULL"]);
    fixture.assert_verified();

    fixture.write_copy_package(&["buyers"]);
    fixture.run_load();
    assert_eq!(query_rows("SELECT count(*) FROM pg_tables WHERE tablename ~ '^nightload_(block|mirror)'"), ["0"]);
}

#[test]
fn loaded_queries_allow_a_new_source_table_and_report_an_invalid_edit() {
    let fixture = create_fixture(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    let queries = format_query_table("ids", "SELECT id FROM buyers", "")
        + &format_query_table("copies", "SELECT ids.id, city FROM ref('ids') JOIN buyers USING (id)", "");
    fixture.write_package(&queries);
    fixture.run_load();

    // `sales` has every column of `ids`, which the source lacks, so it could be taken for a renamed table.
    fixture.write_package(&format!("{queries}[[table]]\nsource = 'sales'"));
    assert_eq!(fixture.run_load(), ["ids 0 0 0", "copies 0 0 0", "sales 4 0 0"]);

    fixture.edit_package("SELECT id FROM buyers", "SELECT missing FROM buyers");
    fixture.expect_exit("run", 2, &["no column `missing`"]);
}
