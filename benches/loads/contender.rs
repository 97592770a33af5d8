//! Drives nightload or another loader from a copy of the shop into an empty warehouse.

use std::path::{Path, PathBuf};
use std::process::Command;

use test_support::postgres::find_program;

use crate::by_hand;
use crate::environment::{
    Environment, Package, TABLES, build_psql_command, capture_output, format_shop_tables, qualify_columns, query_text,
};
use crate::report::{Timing, time_command};

const INGESTR: &str = "ingestr==1.0.78";
const STAR_TABLES: &str = include_str!("star.toml");

/// The star's facts and their dimensions' natural keys, in the source and in the warehouse.
const SOURCE_SALES: &str = "SELECT order_id, line_no, status, quantity * unit_price AS amount, customer_id, product_id
    FROM order_lines JOIN orders USING (order_id)";
const WAREHOUSE_SALES: &str = "SELECT order_id, line_no, status, amount, customer_id, product_id
    FROM fact_sales JOIN dim_customer USING (customer_sk) JOIN dim_product USING (product_sk)
    WHERE NOT fact_sales.is_deleted";

/// One query fills the fact, on every core.
const STAR_FACT: &str =
    "SET jit = off; SET work_mem = '64MB'; SET maintenance_work_mem = '512MB'; SET parallel_tuple_cost = 0;
    CREATE TABLE fact_sales AS
    SELECT order_id, line_no, status, quantity * unit_price AS amount, customer_sk, product_sk, false AS is_deleted,
           NULL::timestamptz AS deleted_at
    FROM order_lines LEFT JOIN orders USING (order_id) LEFT JOIN dim_customer USING (customer_id)
    LEFT JOIN dim_product USING (product_id);
    ALTER TABLE fact_sales ADD PRIMARY KEY (order_id, line_no)";

#[derive(Clone, Copy, PartialEq)]
pub enum Loader {
    Plain,
    Star,
    Native,
    /// The bare statements for plain copies. A first load is a COPY pipe, with the keys built after it.
    Pipe,
    /// The bare statements of the star's first load.
    StarPipe,
    Staged,
    Ingestr,
}

impl Loader {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Plain => "nightload, plain copies",
            Self::Star => "nightload, star schema",
            Self::Native => "native replication",
            Self::Pipe => "plain copies by hand",
            Self::StarPipe => "star schema by hand",
            Self::Staged => "staged full reload",
            Self::Ingestr => "ingestr",
        }
    }
}

pub struct Contender<'a> {
    loader: Loader,
    environment: &'a Environment,
    shop: &'a str,
    /// Names every contender's warehouse, and is run for nightload alone.
    package: Package<'a>,
}

impl<'a> Contender<'a> {
    pub fn new(environment: &'a Environment, loader: Loader, shop: &'a str) -> Self {
        let published_tables = TABLES.map(|(table, _)| table).join(", ");
        if matches!(loader, Loader::Native | Loader::Ingestr | Loader::Pipe) {
            query_text(shop, &format!("CREATE PUBLICATION peer FOR TABLE {published_tables}"));
        }
        if loader == Loader::Native {
            query_text(shop, "CREATE TABLE marker (id serial PRIMARY KEY); ALTER PUBLICATION peer ADD TABLE marker");
        }
        if loader == Loader::Pipe {
            query_text(shop, &format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", by_hand::SLOT));
        }
        let tables = if loader == Loader::Star { STAR_TABLES.to_owned() } else { format_shop_tables("") };
        let warehouse = environment.recreate_warehouse("warehouse");
        let package = environment.create_package(loader.get_name(), shop, &warehouse, &tables);
        Self { loader, environment, shop, package }
    }

    pub fn first_load(&self) -> Timing {
        let warehouse = &self.package.warehouse;
        if matches!(self.loader, Loader::Plain | Loader::Star) {
            return self.package.first_load();
        }
        if self.loader != Loader::Ingestr {
            let schema =
                capture_output(Command::new(find_program("pg_dump")).args(["-s", "-t", "public.*", self.shop]));
            query_text(
                warehouse,
                &schema.lines().filter(|line| !line.starts_with('\\')).collect::<Vec<_>>().join("\n"),
            );
        }
        if self.loader == Loader::StarPipe {
            query_text(warehouse, include_str!("star_floor.sql"));
        }
        self.environment.warm_up(self.shop);
        let timing = match self.loader {
            Loader::Native => self.replicate(
                &format!("CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION peer WITH (binary)", self.shop),
                "NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate NOT IN ('s', 'r'))",
            ),
            Loader::Ingestr => self.ingest(),
            Loader::StarPipe => {
                let copy = self.pipe(build_star_copy);
                let fill = time_command(build_psql_command(warehouse).args(["-c", STAR_FACT]));
                Timing { seconds: copy.seconds + fill.seconds, ..copy }
            }
            _ => self.pipe(build_plain_copy),
        };
        query_text(warehouse, "VACUUM ANALYZE");
        timing
    }

    pub fn catch_up(&self) -> Timing {
        if self.loader == Loader::Native {
            query_text(self.shop, "INSERT INTO marker DEFAULT VALUES");
        }
        self.environment.warm_up(&self.package.warehouse);
        match self.loader {
            Loader::Plain | Loader::Star => self.package.time("run"),
            Loader::Native => self.replicate(
                "ALTER SUBSCRIPTION native ENABLE",
                &format!(
                    "EXISTS (SELECT FROM marker WHERE id = {})",
                    query_text(self.shop, "SELECT max(id) FROM marker")
                ),
            ),
            Loader::Ingestr => self.ingest(),
            Loader::Pipe => {
                let decoding = by_hand::decode_backlog(self.shop);
                let applying = by_hand::apply_net_changes(self.environment, self.shop, &self.package.warehouse);
                eprintln!("by hand: decoding {:.3} s, applying {:.3} s", decoding.seconds, applying.seconds);
                Timing { seconds: decoding.seconds + applying.seconds, ..applying }
            }
            Loader::StarPipe | Loader::Staged => self.pipe(|table, key, _| {
                let (columns, same_key) = (
                    list_columns(self.shop, table, "attname"),
                    format!("({}) = ({})", qualify_columns("t", key), qualify_columns("s", key)),
                );
                vec![
                    format!("SET work_mem = '1GB'; SET temp_buffers = '1GB'; CREATE TEMP TABLE s (LIKE {table})"),
                    "COPY s FROM STDIN (FORMAT binary); ANALYZE s".to_owned(),
                    format!(
                        "MERGE INTO {table} t USING s ON {same_key} WHEN NOT MATCHED THEN INSERT VALUES ({0})
                         WHEN MATCHED AND t IS DISTINCT FROM s THEN UPDATE SET ({columns}) = ({0})",
                        qualify_columns("s", &columns)
                    ),
                    format!("DELETE FROM {table} t WHERE NOT EXISTS (SELECT FROM s WHERE {same_key})"),
                ]
            }),
        }
    }

    /// Panics unless the warehouse has the source's rows.
    pub fn assert_loaded(&self) {
        let warehouse = &self.package.warehouse;
        if matches!(self.loader, Loader::Star | Loader::StarPipe) {
            let expected = compute_digest(self.shop, SOURCE_SALES);
            return assert_eq!(compute_digest(warehouse, WAREHOUSE_SALES), expected, "fact_sales");
        }
        let is_live = if self.loader == Loader::Ingestr { "NOT _cdc_deleted" } else { "true" };
        for (table, _) in TABLES {
            let columns = list_columns(self.shop, table, "attname || '::' || atttypid::regtype");
            let rows = format!("SELECT {columns} FROM {table}");
            let actual = compute_digest(warehouse, &format!("{rows} WHERE {is_live}"));
            assert_eq!(actual, compute_digest(self.shop, &rows), "{}: {table}", self.package.name);
        }
    }

    pub fn tear_down(&self) {
        match self.loader {
            Loader::Plain | Loader::Star => _ = self.package.time("teardown"),
            Loader::Native => drop(query_text(&self.package.warehouse, "DROP SUBSCRIPTION native")),
            Loader::Ingestr => drop(query_text(self.shop, "SELECT pg_drop_replication_slot('ingestr')")),
            Loader::Pipe => {
                drop(query_text(self.shop, &format!("SELECT pg_drop_replication_slot('{}')", by_hand::SLOT)))
            }
            Loader::StarPipe | Loader::Staged => {}
        }
    }

    /// Timed from the start of the apply worker, so without its launcher's delay, until `done` holds.
    fn replicate(&self, start: &str, done: &str) -> Timing {
        let on_warehouse = |statement: &str| query_text(&self.package.warehouse, statement);
        let wait = |until: &str| {
            format!("DO $$ BEGIN WHILE NOT ({until}) LOOP COMMIT; PERFORM pg_sleep(0.005); END LOOP; END $$")
        };
        let elapsed = "SELECT extract(epoch FROM clock_timestamp() - backend_start)
                       FROM pg_stat_subscription JOIN pg_stat_activity USING (pid) WHERE relid IS NULL";
        let seconds = capture_output(build_psql_command(&self.package.warehouse).args([
            "-c",
            start,
            "-c",
            &wait(done),
            "-c",
            elapsed,
        ]));
        // Its commits are not durable at once, and the slot moves only when they are.
        on_warehouse("CHECKPOINT");
        on_warehouse(&wait("NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate <> 'r')"));
        on_warehouse("SELECT pg_sleep(1); ALTER SUBSCRIPTION native DISABLE");
        query_text(self.shop, &wait("NOT EXISTS (SELECT FROM pg_replication_slots WHERE active)"));
        Timing { seconds: seconds.parse().unwrap(), bytes: None }
    }

    fn ingest(&self) -> Timing {
        let source = self.shop.replacen("postgres://", "postgres+cdc://", 1);
        time_command(
            Command::new("env")
                .arg("-C")
                .arg(self.environment.directory.path())
                .args(["INGESTR_DISABLE_TELEMETRY=true", "DISABLE_TELEMETRY=true"])
                .arg(install_ingestr())
                .args(["ingest", "--yes", "--progress=log", "--incremental-strategy=merge"])
                .arg(format!("--source-uri={source}?sslmode=disable&publication=peer&slot=ingestr&dest_schema=public"))
                .arg(format!("--dest-uri={}?sslmode=disable", self.package.warehouse)),
        )
    }

    /// Pipes each table's binary COPY into a transaction of these statements, two tables at a time. They are
    /// built from the table's name, its key, and the columns that the warehouse has of it.
    fn pipe(&self, statements: impl Fn(&str, &str, &str) -> Vec<String>) -> Timing {
        let psql = format!("{} -Xq -v ON_ERROR_STOP=1", find_program("psql").display());
        let pipelines = TABLES.map(|(table, key)| {
            let columns = list_columns(&self.package.warehouse, table, "attname");
            let load: String =
                statements(table, key, &columns).iter().map(|statement| format!(" -c \"{statement}\"")).collect();
            format!(
                "{psql} {} -c 'COPY {table} ({columns}) TO STDOUT (FORMAT binary)' | {psql} {} -1{load}",
                self.shop, self.package.warehouse
            )
        });
        let two_at_a_time = "printf '%s\\0' \"$@\" | xargs -0 -n1 -P2 bash -o pipefail -c";
        time_command(Command::new("bash").args(["-c", two_at_a_time, "-"]).args(pipelines))
    }
}

fn build_plain_copy(table: &str, key: &str, _columns: &str) -> Vec<String> {
    vec![
        format!("SET maintenance_work_mem = '512MB'; ALTER TABLE {table} DROP CONSTRAINT {table}_pkey"),
        format!("TRUNCATE {table}; COPY {table} FROM STDIN (FORMAT binary, FREEZE)"),
        format!("ALTER TABLE {table} ADD PRIMARY KEY ({key})"),
    ]
}

fn build_star_copy(table: &str, key: &str, columns: &str) -> Vec<String> {
    let analyze = |table: &str| format!("SET default_statistics_target = 10; ANALYZE {table}");
    let Some(entity) = table.strip_suffix('s').filter(|entity| ["customer", "product"].contains(entity)) else {
        return [build_plain_copy(table, key, columns), vec![analyze(table)]].concat();
    };
    let dimension = format!("dim_{entity}");
    vec![
        format!("TRUNCATE {dimension}; COPY {dimension} ({columns}) FROM STDIN (FORMAT binary, FREEZE)"),
        format!("ALTER TABLE {dimension} ADD PRIMARY KEY ({entity}_sk), ADD UNIQUE ({key}, valid_to)"),
        analyze(&dimension),
    ]
}

/// Installs it from PyPI, once.
fn install_ingestr() -> PathBuf {
    let environment_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ingestr");
    if !environment_directory.join("bin/ingestr").exists() {
        capture_output(Command::new("python3").args(["-m", "venv"]).arg(&environment_directory));
        capture_output(Command::new(environment_directory.join("bin/pip")).args(["install", INGESTR]));
    }
    environment_directory.join("bin/ingestr")
}

fn list_columns(shop: &str, table: &str, each: &str) -> String {
    query_text(
        shop,
        &format!(
            "SELECT string_agg({each}, ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
        ),
    )
}

/// The number of `rows`, and the sum of their hashes.
fn compute_digest(url: &str, rows: &str) -> String {
    query_text(url, &format!("SELECT count(*), sum(hash_record_extended(r, 0)) FROM ({rows}) r"))
}
