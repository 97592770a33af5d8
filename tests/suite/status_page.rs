//! The status page in Chromium. With `NIGHTLOAD_TEST_SCREENSHOTS=DIRECTORY`, each state is also saved as a picture.

use std::sync::{Arc, Mutex};

use fake_sqlserver::{FakeServer, Fault, When};
use jiff::SignedDuration;
use lazy_regex::regex_is_match;
use serde_json::json;
use test_support::browser::Browser;

use crate::database::{Database, DatabaseKind};
use crate::fixture::{TestFixture, wait_until};
use crate::lag::load_tables;
use crate::status_server::StatusServer;

const MARKUP_NAME: &str = "<script>document.title=1</script><img src=x>";
const DESKTOP_WIDTH: u32 = 1100;
const PHONE_WIDTH: u32 = 360;

const STAR_TABLES: &str = "
    [[table]]
    source = 'customers'
    target = 'dim_customer'
    kind = 'dimension'
    surrogate_key = 'customer_sk'
    [[table]]
    source = 'orders'
    target = 'fact_orders'
    kind = 'fact'
    select = { id = 'id', customer_id = 'customer_id', doubled = 'amount * 2' }
    lookup.customer_sk = { dimension = 'dim_customer', on = ['customer_id'] }
    [[table]]
    target = 'customer_count'
    query = \"SELECT count(*) AS total FROM ref('dim_customer')\"
";

struct StatusPage(Browser);

impl StatusPage {
    fn open(&mut self, server: &StatusServer) {
        self.0.run_command(json!(["open", format!("http://127.0.0.1:{}/", server.port)]));
    }

    /// Returns the element's whole text once it contains `expected`.
    #[track_caller]
    fn wait_for_text(&mut self, selector: &str, expected: &str) -> String {
        let mut text = String::new();
        wait_until(&format!("{selector} shows `{expected}`"), || {
            std::thread::sleep(std::time::Duration::from_millis(100));
            text = self.0.get_text(selector);
            text.contains(expected)
        });
        text
    }

    fn set_width(&mut self, width: u32) {
        self.0.run_command(json!(["resize", width, 800]));
    }

    fn save_screenshots(&mut self, name: &str) {
        let Ok(directory) = std::env::var("NIGHTLOAD_TEST_SCREENSHOTS") else { return };
        for width in [PHONE_WIDTH, DESKTOP_WIDTH] {
            self.set_width(width);
            self.0.run_command(json!(["screenshot", format!("{directory}/{name}-{width}.png")]));
        }
    }
}

fn create_fake_sqlserver() -> Database {
    let database = test_support::sqlserver::Database::new_fake(Default::default());
    Database::from_sqlserver(database)
}

fn get_fake_server(database: &Database) -> (&FakeServer, &str) {
    let database = database.as_sqlserver();
    (database.fake_server(), &database.name)
}

/// Two runs of a star schema that reports to `control`, and a third package there.
fn load_star_schema(control: &Database) -> TestFixture {
    let fixture = TestFixture::new(DatabaseKind::Sqlite, DatabaseKind::Sqlite);
    fixture.source.execute(&format!(
        "CREATE TABLE customers (id int PRIMARY KEY); INSERT INTO customers VALUES (1);
         CREATE TABLE orders (id int PRIMARY KEY, customer_id int, amount int);
         CREATE TABLE \"{MARKUP_NAME}\" (id int PRIMARY KEY)"
    ));
    let control_section = format!("[control]\nurl = '{}'\n", control.url);
    fixture.write_package(&format!("{control_section}{STAR_TABLES}[[table]]\nsource = '\"{MARKUP_NAME}\"'"));
    let other = fixture.add_warehouse();
    other.write_package(&format!("{control_section}[[table]]\nsource = 'customers'"));
    other.edit_package("name = 'shop'", "name = 'billing'");
    other.run_load();
    fixture.run_load();
    fixture.source.execute("INSERT INTO orders VALUES (1, 1, 5), (2, 1, 6), (3, 1, 7)");
    fixture.run_load();
    fixture
}

#[test]
fn the_page_shows_runs_and_late_tables_and_keeps_the_users_state() {
    let mut page = StatusPage(Browser::start());
    let control = Database::new(DatabaseKind::Sqlite);
    let fixture = load_star_schema(&control);
    let server = StatusServer::start(&fixture, "serve --max-lag 100ms");
    page.open(&server);
    page.wait_for_text("#headline", "Up to date");

    let last_run = page.wait_for_text("#runs summary", "3 rows");
    assert!(regex_is_match!(r"^\d+ \w+, [\d:]{8} CES?T \(.+ ago\) ok [\d.]+ m?s 3 rows$", &last_run), "{last_run}");
    for (input, is_open) in [("click", true), ("tap", false), ("press", true)] {
        let key = (input == "press").then_some("Enter");
        page.0.run_command([input, "#runs summary"].into_iter().chain(key).collect());
        assert_eq!(page.0.get_text("#runs details").contains("fact_orders 3 0 0"), is_open, "{input}");
    }
    page.wait_for_text("#packages", "billing");
    let edges = page.0.evaluate("[...document.querySelectorAll('#lineage path')].map((edge) => edge.textContent)");
    for edge in ["orders → fact_orders", "dim_customer → fact_orders", "dim_customer → customer_count"] {
        assert!(edges.as_array().unwrap().iter().any(|actual| actual.as_str().unwrap().ends_with(edge)), "{edges}");
    }
    assert!(page.0.get_text("#tables").contains(MARKUP_NAME));
    assert_eq!(page.0.evaluate("document.querySelectorAll('main img, main script').length"), 0);

    // The server started after both runs, so only the run log can supply their lag.
    let sample: serde_json::Value = serde_json::from_str(&server.get("/status.json")).unwrap();
    let recorded_lag = &sample["runs"][1]["lag_seconds"];
    assert!(recorded_lag.as_f64() > Some(0.0), "{sample}");
    assert!(sample["lags"].as_array().unwrap().iter().any(|point| point[1] == *recorded_lag), "{sample}");

    page.0.evaluate("getSelection().selectAllChildren(document.querySelector('#runs td'))");
    fixture.source.execute("DELETE FROM orders WHERE id = 1");
    page.wait_for_text("#headline", "fact_orders is behind by");
    assert!(page.0.get_text("#tables tbody tr.error:first-child").starts_with("fact_orders"));
    assert_eq!(page.0.evaluate("getSelection().toString().trim()"), "fact_orders");
    page.save_screenshots("late");

    page.set_width(PHONE_WIDTH);
    let misplaced_values = page.0.evaluate(
        "[...document.querySelectorAll('td:not(:first-child), [open] summary > span')]
            .filter((cell) => cell.checkVisibility() || !cell.closest('details:not([open])'))
            .filter((cell) => !cell.checkVisibility() || cell.getBoundingClientRect().right > innerWidth
                || cell.scrollWidth > cell.clientWidth || cell.offsetHeight > 30)
            .map((cell) => cell.textContent)",
    );
    assert_eq!(misplaced_values, json!([]));

    server.process.kill();
    page.wait_for_text("#headline", "nightload does not answer");
    assert_eq!(page.0.evaluate("getComputedStyle(document.querySelector('#facts')).opacity < 1"), true);
    assert!(page.0.get_text("#runs").contains("3 rows"));
}

#[test]
fn the_page_follows_a_first_load_a_killed_run_a_gap_and_a_renamed_column() {
    let mut page = StatusPage(Browser::start());
    let fixture = TestFixture::from_databases(Database::new(DatabaseKind::Sqlite).into(), create_fake_sqlserver());
    fixture.source.execute("CREATE TABLE a (id int PRIMARY KEY, v int); INSERT INTO a VALUES (1, 1)");
    fixture.write_package("[[table]]\nsource = 'a'\nkey = ['id']");
    let copy_lock = Arc::new(Mutex::new(()));
    let copy_guard = copy_lock.lock().unwrap();
    let shared_lock = copy_lock.clone();
    let block_copy = Fault::run(move |_| drop(shared_lock.lock()));
    get_fake_server(&fixture.warehouse).0.inject(When::before("INSERT BULK %nightload_work"), block_copy);
    let loader = fixture.spawn("run");
    let server = StatusServer::start(&fixture, "serve");
    page.open(&server);
    page.wait_for_text("#headline", "The first load is running");
    page.wait_for_text("#progress", "0 of 1 chunks copied");
    page.save_screenshots("first-load");

    loader.kill();
    drop(copy_guard);
    page.wait_for_text("#headline", "The last run did not finish");
    page.wait_for_text("#runs summary", "interrupted");
    server.wait_for_metric("nightload_last_run_success{package=\"shop\"} 0");
    fixture.run_load();

    let trigger = fixture.source.query_rows("SELECT name FROM sqlite_schema WHERE type = 'trigger'").remove(0);
    fixture.source.execute(&format!("DROP TRIGGER \"{trigger}\""));
    fixture.expect_exit("run", 3, &[]);
    page.wait_for_text("#headline", "a reload is needed");
    page.wait_for_text("#problem code", "nightload reload");
    page.save_screenshots("gap");
    fixture.expect_exit("reload", 0, &[]);
    let problem = page.wait_for_text("#problem", "Resolved");
    assert!(!problem.contains("nightload reload"), "{problem}");

    fixture.source.execute("ALTER TABLE a RENAME COLUMN id TO renamed_id");
    page.wait_for_text("#headline", "The package cannot run as it is");
}

#[test]
fn the_page_shows_capture_lag_retention_and_a_stopped_capture_job() {
    let mut page = StatusPage(Browser::start());
    let warehouse = Database::new(DatabaseKind::Sqlite);
    let fixture = load_tables(TestFixture::from_databases(create_fake_sqlserver().into(), warehouse));
    let (source_server, database_name) = get_fake_server(&fixture.source);
    let server = StatusServer::start(&fixture, "serve");
    fixture.source.execute("INSERT INTO b VALUES (1, 1)");
    source_server.capture(database_name).unwrap();
    source_server.shift_clock(SignedDuration::from_hours(70));
    page.open(&server);
    page.wait_for_text("#problem", "retention is running out");
    page.wait_for_text("#facts", "Retention left 2.0 h");

    source_server.stop_capture(database_name).unwrap();
    source_server.shift_clock(SignedDuration::from_mins(30));
    page.wait_for_text("#headline", "Capture has stopped");
    page.wait_for_text("#facts", "Capture lag 30 min");
    page.save_screenshots("capture-stopped");
}

/// SQL Server's lock is covered above.
#[test]
fn a_run_is_running_only_while_its_loader_holds_the_lock() {
    for warehouse_kind in [DatabaseKind::Sqlite, DatabaseKind::Postgres, DatabaseKind::ClickHouse] {
        let fixture = load_tables(TestFixture::new(DatabaseKind::Sqlite, warehouse_kind));
        if warehouse_kind == DatabaseKind::ClickHouse {
            fixture.edit_package(&fixture.warehouse.url, &format!("{}?lease=3s", fixture.warehouse.url));
        }
        let get_last_run = || fixture.run_json("history")["runs"][0].take();
        // After its first pass, a following loader keeps one run open for a minute.
        let loader = fixture.spawn("run --follow");
        wait_until("the first pass has ended", || {
            let run = get_last_run();
            run["run_id"] == 2 && run["status"] == "ok"
        });
        fixture.source.execute("INSERT INTO a VALUES (1, 1)");
        wait_until("a run is open", || get_last_run()["status"] == "running");
        loader.kill();
        wait_until("the run is interrupted", || get_last_run()["status"] == "interrupted");
        fixture.expect_exit("status --max-lag 1d", 4, &["failed", "the loader was killed"]);
    }
}
