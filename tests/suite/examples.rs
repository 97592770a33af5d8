//! The packages in examples/, and the commands that a new user starts with.

use nightload_connectors::sqlite::client::Sqlite;

use crate::database::{Backend, Database, DatabaseKind};
use crate::fixture::{CommandOutput, TestFixture, format_row_counts};
use crate::manual::read_repository_file;

#[test]
fn the_demo_builds_a_star_schema_with_the_sources_totals() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    let report = fixture.run_json("demo --dir demo");
    assert_eq!(report["ok"], true);
    assert_eq!(
        format_row_counts(&report["incremental_load"]),
        [
            "regions 0 0 0",
            "dim_customer 0 100 6",
            "dim_product 0 30 0",
            "fact_orders 588 0 12",
            "fact_order_lines 1764 0 36"
        ]
    );
    let total = |file: &str, sql: &str| {
        let database = Sqlite::open(&fixture.directory.path().join("demo").join(file), false).unwrap();
        database
            .query(&format!("SELECT count(*), sum(quantity * round(unit_price * 100)) FROM {sql}"), ())
            .unwrap()
            .remove(0)
            .0
    };
    let star = "fact_order_lines AS l JOIN dim_product USING (product_sk) JOIN fact_orders USING (order_id)
        JOIN dim_customer USING (customer_sk) WHERE NOT l.is_deleted";
    assert_eq!(total("warehouse.db", star), total("shop.db", "order_lines"));
    fixture.expect_exit("demo --dir demo", 2, &["is not empty"]);
}

#[test]
fn the_sales_mart_equals_the_sources_daily_totals() {
    for kind in [DatabaseKind::Sqlite, DatabaseKind::Postgres] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, kind);
        fixture.source.execute(&read_repository_file("examples/shop/shop.sql").replace("n < 100000", "n < 1000"));
        std::fs::write(fixture.get_package_path(), read_repository_file("examples/sales-mart/nightload.toml")).unwrap();
        fixture.edit_package("sqlite:shop.db", &fixture.source.url);
        fixture.edit_package("sqlite:mart.db", &fixture.warehouse.url);
        for (change, command) in [
            ("", "run"),
            (&read_repository_file("examples/shop/day.sql"), "run"),
            ("UPDATE orders SET ordered_at = '2024-01-01 12:00:00' WHERE ordered_at < '2025-01-02'", "run"),
            (
                "UPDATE orders SET status = 'new' WHERE order_id % 7 = 0; UPDATE order_lines SET quantity = 9 WHERE order_id % 9 = 0",
                "reload",
            ),
        ] {
            fixture.source.execute(change);
            fixture.run_json(command);
            let totals = fixture.source.query_rows(
                "SELECT date(ordered_at), count(*), sum(CAST(round(quantity * unit_price * 100) AS int))
                 FROM order_lines JOIN orders USING (order_id) WHERE status <> 'new' GROUP BY 1 ORDER BY 1",
            );
            assert!(totals.len() > 3);
            assert_eq!(
                fixture.warehouse.query_rows("SELECT day, lines, cents FROM daily_sales ORDER BY day"),
                totals,
                "{change}"
            );
        }
    }
}

#[test]
fn the_wholesale_warehouse_is_adopted_on_sqlserver() {
    adopt_wholesale(TestFixture::new(DatabaseKind::SqlServer, DatabaseKind::SqlServer));
}

#[test]
fn the_wholesale_warehouse_is_adopted_on_postgres() {
    adopt_wholesale(TestFixture::postgres());
}

fn run_wholesale_script(database: &Database, file: &str) {
    let mut script = read_repository_file(&format!("examples/wholesale/{file}"));
    if database.kind == DatabaseKind::Postgres {
        let mut sed = std::process::Command::new("sed");
        let sed = sed
            .args(["-f", "postgres.sed", file])
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/wholesale"));
        script = String::from_utf8(sed.output().unwrap().stdout).unwrap();
    }
    script.split("\nGO\n").for_each(|batch| database.execute(batch));
}

fn adopt_wholesale(fixture: TestFixture) {
    run_wholesale_script(&fixture.source, "source.sql");
    run_wholesale_script(&fixture.warehouse, "warehouse.sql");
    std::fs::write(fixture.get_package_path(), read_repository_file("examples/wholesale/nightload.toml")).unwrap();
    let nightload = |arguments: &str| {
        let mut command = fixture.build_command(arguments);
        CommandOutput::from_child(
            command
                .env("SOURCE_URL", &fixture.source.url)
                .env("WAREHOUSE_URL", &fixture.warehouse.url)
                .spawn()
                .unwrap(),
        )
        .expect_exit(0, &[])
        .parse_json()
    };
    assert_eq!(
        format_row_counts(&nightload("run --json")),
        [
            "Dimension.City 0 0 0",
            "Dimension.Customer 0 0 0",
            "Dimension.Employee 0 0 0",
            "Fact.Sale 2 0 0",
            "Dimension.Date 427 0 0",
            "Dimension.Product 1 0 0",
            "Fact.Movement 2 0 1"
        ]
    );
    run_wholesale_script(&fixture.source, "day.sql");
    let take_requests = || match &fixture.warehouse.backend {
        Backend::SqlServer(database) if database.take_usage().is_some() => database.fake_server().take_requests(),
        _ => Vec::new(),
    };
    take_requests();
    nightload("run --json");
    let lengths: Vec<_> = take_requests().iter().map(|sql| sql.chars().count()).collect();
    assert!(lengths.iter().all(|length| *length < 40_000) && lengths.iter().sum::<usize>() < 200_000, "{lengths:?}");
    run_wholesale_script(&fixture.source, "stock.sql");
    nightload("run --json");
    assert_eq!(nightload("verify --json")["ok"], true);

    let customers = r#"SELECT "Customer Key", "Customer", "Category", "Lineage Key", CASE WHEN "Valid To" > '9999-01-01' THEN 'open' ELSE 'closed' END
        FROM "Dimension"."Customer" ORDER BY 1"#;
    assert_eq!(
        fixture.warehouse.query_rows(customers),
        [
            "0|Unknown|N/A|0|open",
            "1|Harbour Ropes|Chandler|0|closed",
            "2|Harbour Supply|Chandler|0|open",
            "3|Harbour Kiosk|Kiosk|0|closed",
            "4|Harbour Kiosk|Corner shop|2|open"
        ]
    );
    assert_eq!(
        fixture.warehouse.query_rows(r#"SELECT "City Key", "Latest Population" FROM "Dimension"."City" ORDER BY 1"#),
        ["0|0", "1|290000", "2|21500"]
    );
    assert_eq!(fixture.warehouse.query_value(r#"SELECT COUNT(*) FROM "Dimension"."Employee""#), "3");
    let sales = r#"SELECT "Source Line ID", "City Key", "Customer Key", "Bill To Customer Key", "Salesperson Key", "Invoice Date Key", "Total", "Lineage Key"
        FROM "Fact"."Sale" ORDER BY "Sale Key""#;
    assert_eq!(
        fixture.warehouse.query_rows(sales),
        ["1|1|1|1|1|2021-03-01|45.00|0", "2|1|3|2|0|2024-06-01|4.80|2", "4|2|4|2|2|2099-01-01|9.50|2"]
    );
    let movements = r#"SELECT m."Source Movement ID", d."Date", d."Fiscal Period", p."ProductName", p."Barcode", m."Cost"
        FROM "Fact"."Movement" m JOIN "Dimension"."Date" d ON d."Date Key" = m."Date Key"
        LEFT JOIN "Dimension"."Product" p ON p."Product Key" = m."Product Key" ORDER BY m."Date Key""#;
    assert_eq!(
        fixture.warehouse.query_rows(movements),
        [
            "NULL|2023-11-20|202401|NULL|NULL|100.00",
            "2|2024-03-04|202405|Rope|7031234567890|84.00",
            "3|2024-06-01|202408|Hemp rope|7031234567890|-6.30",
            "4|2025-01-02|202503|Hemp rope|7031234567890|44.00",
        ]
    );
}

conformance!(init_proposes_a_star_schema_that_loads);

fn init_proposes_a_star_schema_that_loads(fixture: TestFixture) {
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY, created_at {time} NOT NULL, is_deleted int); INSERT INTO customers VALUES (1, '2020-01-01', 0);
         CREATE TABLE invoices (id int PRIMARY KEY, customer_id int, issued {time} NOT NULL,
             FOREIGN KEY (customer_id) REFERENCES customers (id));
         CREATE TABLE payments (id int PRIMARY KEY, invoice_id int, payer_id int,
             FOREIGN KEY (invoice_id) REFERENCES invoices (id), FOREIGN KEY (payer_id) REFERENCES customers (id));
         CREATE TABLE notes (line varchar(9)); INSERT INTO notes VALUES ('a');
         INSERT INTO invoices VALUES (1, 1, '2020-01-01'); INSERT INTO payments VALUES (1, 1, 1)",
    );
    fixture.source.execute("CREATE VIEW active AS SELECT id FROM customers");
    let init = || {
        let mut command = fixture.build_command("init --json");
        let command = command.args(["--source", "${FROM}", "--warehouse", "${TO}"]);
        CommandOutput::from_child(
            command.env("FROM", &fixture.source.url).env("TO", &fixture.warehouse.url).spawn().unwrap(),
        )
    };
    assert_eq!(
        init().expect_exit(0, &[]).parse_json()["package"],
        fixture.directory.path().file_name().unwrap().to_str().unwrap()
    );
    init().expect_exit(2, &["nightload.toml exists"]);
    fixture.edit_package("${FROM}", &fixture.source.url);
    fixture.edit_package("${TO}", &fixture.warehouse.url);
    assert_eq!(
        fixture.run_load(),
        ["dim_customers 1 0 0", "fact_invoices 1 0 0", "notes 1 0 0", "fact_payments 1 0 0"]
    );
    let star = "SELECT COUNT(*) FROM fact_payments p JOIN dim_customers c ON c.customers_sk = p.payer_sk JOIN fact_invoices i ON i.customer_sk = c.customers_sk";
    assert_eq!(fixture.warehouse.query_value(star), "1");
    // The view's lines need only their comment marks taken off.
    fixture.edit_package("# [[table]]\n# source", "[[table]]\nsource");
    fixture.edit_package("# capture", "capture");
    assert!(fixture.run_load().contains(&"active 1 0 0".to_owned()));
}

#[test]
fn init_shortens_names_that_the_warehouse_cannot_have() {
    let fixture = TestFixture::new(DatabaseKind::SqlServer, DatabaseKind::Postgres);
    let long = "Größe".repeat(12);
    fixture.source.execute(&format!(
        "CREATE TABLE [{long}A] ([{long}ID] int PRIMARY KEY, [{long}1] int, [{long}2] int);
         CREATE TABLE [{long}B] (id int PRIMARY KEY, [{long}ID] int REFERENCES [{long}A] ([{long}ID]));
         INSERT INTO [{long}A] VALUES (1, 2, 3); INSERT INTO [{long}B] VALUES (1, 1), (2, 1)"
    ));
    assert_eq!(run_init_and_load(&fixture), ["1", "2"]);
}

#[test]
fn init_gives_clashing_names_distinct_ones() {
    let fixture = TestFixture::new(DatabaseKind::Postgres, DatabaseKind::Sqlite);
    fixture.source.execute(
        r#"CREATE TABLE a (a_id int PRIMARY KEY, a_sk int, "Name" text, name text, nightload_note text);
           CREATE TABLE b (id int PRIMARY KEY, a_id int REFERENCES a, a_sk text); CREATE TABLE dim_a (id int PRIMARY KEY);
           INSERT INTO a VALUES (1, 2, 'x', 'y', 'z'); INSERT INTO b VALUES (1, 1, 'p'), (2, 1, 'q')"#,
    );
    assert_eq!(run_init_and_load(&fixture), ["1", "2", "0"]);
    assert_eq!(fixture.warehouse.query_value("SELECT a_sk, Name, name_2, source_nightload_note FROM dim_a"), "2|x|y|z");
}

/// Returns the number of rows that each table received.
fn run_init_and_load(fixture: &TestFixture) -> Vec<String> {
    let mut init = fixture.build_command("init");
    CommandOutput::from_child(
        init.args(["--source", &fixture.source.url, "--warehouse", &fixture.warehouse.url]).spawn().unwrap(),
    )
    .expect_exit(0, &[]);
    let password = lazy_regex::regex_captures!("://[^:/]*:([^@]*)@", &fixture.source.url).map_or("", |(_, text)| text);
    let file = std::fs::read_to_string(fixture.get_package_path()).unwrap();
    std::fs::write(fixture.get_package_path(), file.replace("${SOURCE_PASSWORD}", password)).unwrap();
    let run = fixture.run_json("run");
    fixture.assert_verified();
    run["tables"].as_array().unwrap().iter().map(|table| table["inserted"].to_string()).collect()
}

#[test]
fn init_sees_the_foreign_keys_of_partitions_and_writes_no_password() {
    let fixture = TestFixture::postgres();
    fixture.source.execute(
        "CREATE TABLE customers (id int PRIMARY KEY); CREATE TABLE payments (id int PRIMARY KEY, customer_id int) PARTITION BY RANGE (id);
         CREATE TABLE early PARTITION OF payments (FOREIGN KEY (customer_id) REFERENCES customers) FOR VALUES FROM (0) TO (9)",
    );
    let source = fixture.source.url.replace('@', ":hush@");
    fixture.expect_exit(
        &format!("init --source {source} --warehouse sqlite:dwh.db"),
        0,
        &["2 tables", "set SOURCE_PASSWORD"],
    );
    let file = std::fs::read_to_string(fixture.get_package_path()).unwrap();
    assert!(file.contains("lookup.customer_sk") && !file.contains("hush") && !file.contains("early"), "{file}");
}

#[test]
fn a_package_without_a_log_needs_no_setup() {
    let fixture = TestFixture::postgres();
    fixture.source.execute("CREATE TABLE notes (line text)");
    fixture.write_package("[[table]]\nsource = 'notes'\ncapture = 'full'");
    fixture.expect_exit("setup", 0, &["no capture is needed"]);
}

#[test]
fn completions_and_the_man_page_cover_the_commands() {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    for shell in ["bash", "zsh", "fish", "powershell"] {
        fixture.expect_exit(&format!("generate completions {shell}"), 0, &["import-ssis", "dry-run"]);
    }
    fixture.expect_exit("generate man", 0, &[".TH nightload", "NIGHTLOAD RELOAD", r"\-\-replace"]);
}

#[test]
fn dbt_sources_list_the_targets_and_their_freshness_query_runs() {
    for warehouse in [DatabaseKind::Postgres, DatabaseKind::SqlServer] {
        let fixture = TestFixture::new(DatabaseKind::Sqlite, warehouse);
        fixture.source.execute(
            r#"CREATE TABLE orders (id int PRIMARY KEY, "a: {{b}}" int);
               CREATE TABLE lines (id int PRIMARY KEY, order_id int)"#,
        );
        fixture.write_package(
            "[[table]]\nsource = 'orders'\ntarget = 'mart.Orders'
             [[table]]\nsource = 'lines'\njoin.o = { source = 'orders', on = 'order_id' }",
        );
        fixture.run_load();

        let expected_lines = [
            r#"  - name: "shop""#,
            r#"  - name: "shop_mart""#,
            r#"      - name: "Orders""#,
            r#"{ name: "a: {{ '{' }}{{ '{' }}b}}", data_type: "bigint" }"#,
            "warn_after: { count: 90, period: minute }",
            "error_after: { count: 50, period: hour }",
        ];
        let text = fixture.run_command("generate dbt-sources --warn-after 90m").expect_exit(0, &expected_lines).stdout;
        assert!(!text.contains("nightload_mirror"), "{text}");
        let quoted_query = text.lines().find_map(|line| line.trim().strip_prefix("loaded_at_query: ")).unwrap();
        let query: String = serde_json::from_str(quoted_query).unwrap();
        assert!(fixture.warehouse.query_value(&query).starts_with("20"), "{query}");
    }
}
