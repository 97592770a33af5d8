//! Following PostgreSQL under steady writes: commit-to-visible latency, the loader's memory and processor time, and
//! how long `status` takes. Source and warehouse are two temporary servers with durable commits. Linux only.
//!
//!     cargo bench --bench follow
//!
//! `NIGHTLOAD_BENCH_SECONDS` (30) and `NIGHTLOAD_BENCH_RATE` (2000 transactions a second) set the load, and
//! `NIGHTLOAD_BENCH_BINARY` names another nightload to measure.

#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use test_support::postgres::{Server, connect};

/// Enough that waiting for the disk does not hold the rate down.
const WRITERS: u32 = 20;
/// Each writer numbers its orders from its own multiple of this.
const RANGE: u64 = 1_000_000_000;
const CUSTOMERS: u32 = 50_000;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const IDLE: Duration = Duration::from_secs(10);
const BACKLOG_ROWS: u64 = 1_000_000;

const SCHEMA: &str = "
    CREATE TABLE customers (customer_id int PRIMARY KEY, name text NOT NULL, segment text NOT NULL, spent numeric(14, 2) NOT NULL);
    CREATE TABLE orders (order_id bigint PRIMARY KEY, customer_id int NOT NULL, amount numeric(10, 2) NOT NULL, ordered_at timestamptz NOT NULL)";
const TABLES: &str = "
    [[table]]
    source = 'customers'
    target = 'dim_customer'
    kind = 'dimension'
    surrogate_key = 'customer_sk'
    history = ['segment']

    [[table]]
    source = 'orders'
    target = 'fact_orders'
    kind = 'fact'
    lookup.customer_sk = { dimension = 'dim_customer', on = ['customer_id'], at = 'ordered_at' }";

fn read_env_number(name: &str, default: u32) -> u32 {
    std::env::var(format!("NIGHTLOAD_BENCH_{name}")).map_or(default, |value| value.parse().unwrap())
}

fn build_command(directory: &Path, arguments: &[&str]) -> Command {
    let binary = std::env::var_os("NIGHTLOAD_BENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_nightload").into());
    let mut command = Command::new(std::path::absolute(binary).unwrap());
    command.args(arguments).current_dir(directory).env("NIGHTLOAD_LOG", "warn").stdout(Stdio::null());
    command
}

struct Loader(Child);

impl Loader {
    fn read_proc_file(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.0.id())).unwrap()
    }

    fn resident_mib(&self) -> f64 {
        let status = self.read_proc_file("status");
        let line = status.lines().find(|line| line.starts_with("VmRSS")).expect("the loader has ended");
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// Linux counts it in hundredths of a second.
    fn cpu_seconds(&self) -> f64 {
        let stat = self.read_proc_file("stat");
        let fields = stat.rsplit(") ").next().unwrap().split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
    }

    fn percent_of_a_core(&self, during: impl FnOnce()) -> f64 {
        let (start, before) = (Instant::now(), self.cpu_seconds());
        during();
        100.0 * (self.cpu_seconds() - before) / start.elapsed().as_secs_f64()
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Places an order and updates its customer `count` times, and returns when each transaction was sent.
fn write_orders(url: &str, writer: u32, count: u32, start: Instant, pause: Duration) -> Vec<Instant> {
    let (mut source, mut random) = (connect(url).unwrap(), fastrand::Rng::with_seed(writer.into()));
    source
        .execute(
            "PREPARE sell (bigint, int, text) AS WITH placed AS (INSERT INTO orders VALUES ($1, $2, 19.99, now()))
             UPDATE customers SET spent = spent + 19.99, segment = coalesce($3, segment) WHERE customer_id = $2",
        )
        .unwrap();
    let place_order = |index: u32| {
        sleep((start + pause * index + pause * writer / WRITERS).saturating_duration_since(Instant::now()));
        let (order, customer) = (u64::from(writer) * RANGE + u64::from(index), random.u32(1..=CUSTOMERS));
        let segment = if index.is_multiple_of(20) { format!("'segment {}'", random.u8(..)) } else { "NULL".to_owned() };
        let sent = Instant::now();
        source.execute(&format!("EXECUTE sell ({order}, {customer}, {segment})")).unwrap();
        sent
    };
    (0..count).map(place_order).collect()
}

/// For each writer, when each of its orders was first seen. They commit in order, so the highest tells of all.
fn watch_orders(url: &str, count: u32) -> Vec<Vec<Instant>> {
    let (mut warehouse, mut seen) = (connect(url).unwrap(), vec![Vec::new(); WRITERS as usize]);
    warehouse
        .execute(&format!(
            "SET enable_seqscan = off; PREPARE look AS
             SELECT coalesce((SELECT max(order_id) FROM fact_orders WHERE order_id >= w * {RANGE} AND order_id < (w + 1) * {RANGE}) - w * {RANGE} + 1, 0)
             FROM generate_series(0::bigint, {WRITERS} - 1) AS w ORDER BY w"
        ))
        .unwrap();
    while seen.iter().any(|seen| seen.len() < count as usize) {
        sleep(POLL_INTERVAL);
        let (rows, now) = (warehouse.query("EXECUTE look").unwrap(), Instant::now());
        seen.iter_mut().zip(rows).for_each(|(seen, row)| seen.resize(row.parse(0).unwrap(), now));
        let last_progress = seen.iter().filter_map(|seen| seen.last()).max();
        assert!(last_progress.is_none_or(|time| time.elapsed() < Duration::from_secs(300)), "nothing arrives");
    }
    seen
}

fn time_status(directory: &Path, when: &str) {
    let start = Instant::now();
    let output = build_command(directory, &["status", "--json"]).stdout(Stdio::piped()).output().unwrap();
    let (seconds, status) =
        (start.elapsed().as_secs_f64(), serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap());
    let kind = if status["lag_exact"] == true { "exact" } else { "a bound" };
    println!("| `status` {when} | {seconds:.2} s; lag {:.2} s, {kind} |", status["lag_seconds"].as_f64().unwrap());
}

fn main() {
    let (seconds, rate) = (read_env_number("SECONDS", 30), read_env_number("RATE", 2000));
    let servers = [Server::start(""), Server::start("")];
    let [source_url, warehouse_url] = servers.each_ref().map(|server| server.create_database("shop"));
    let (mut source, temporary) = (connect(&source_url).unwrap(), tempfile::tempdir().unwrap());
    let directory = temporary.path();
    source.execute(SCHEMA).unwrap();
    source
        .execute(&format!(
            "INSERT INTO customers SELECT n, 'Customer ' || n, 'retail', 0 FROM generate_series(1, {CUSTOMERS}) AS n"
        ))
        .unwrap();
    let package = format!("name = 'shop'\nsource.url = '{source_url}'\nwarehouse.url = '{warehouse_url}'\n{TABLES}");
    std::fs::write(directory.join("nightload.toml"), package).unwrap();
    assert!(build_command(directory, &["run"]).status().unwrap().success());

    let loader = Loader(build_command(directory, &["run", "--follow"]).spawn().unwrap());
    let (count, pause) = (seconds * rate / WRITERS, Duration::from_secs(WRITERS.into()) / rate);
    let start = Instant::now() + Duration::from_secs(1);
    let (mut memory, mut busy) = (Vec::new(), 0.0);
    let (sent, seen): (Vec<_>, _) = std::thread::scope(|scope| {
        let url = &source_url;
        let writers: Vec<_> =
            (0..WRITERS).map(|writer| scope.spawn(move || write_orders(url, writer, count, start, pause))).collect();
        let watcher = scope.spawn(|| watch_orders(&warehouse_url, count));
        sleep(start.saturating_duration_since(Instant::now()));
        busy = loader.percent_of_a_core(|| {
            for _ in 0..10 {
                sleep(Duration::from_secs(seconds.into()) / 10);
                memory.push(format!("{:.1}", loader.resident_mib()));
            }
        });
        (writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect(), watcher.join().unwrap())
    });
    let mut latencies: Vec<_> = seen.iter().flatten().zip(&sent).map(|(seen, sent)| *seen - *sent).collect();
    latencies.sort();
    let percentiles = [0.5, 0.9, 0.99, 1.0]
        .map(|part| latencies[((latencies.len() - 1) as f64 * part) as usize].as_millis().to_string());
    let reached = sent.len() as f64 / (*sent.iter().max().unwrap() - start).as_secs_f64();
    println!("| Measure | Result |\n|---|---|\n| Transactions a second, for {seconds} s | {reached:.0} |");
    println!("| Sent to visible in ms: median, p90, p99 (target 250), worst | {} |", percentiles.join(", "));
    println!("| Loader's memory in MiB, at each tenth of the time | {} |", memory.join(", "));
    println!("| Loader's share of one core, busy | {busy:.1}% |");
    time_status(directory, "beside the loader");
    println!("| Loader's share of one core, idle | {:.1}% |", loader.percent_of_a_core(|| sleep(IDLE)));
    drop(loader);
    assert!(build_command(directory, &["verify"]).status().unwrap().success(), "the warehouse differs from the source");

    let backlog = |first: u64, rows: u64| {
        format!("INSERT INTO orders SELECT -n, 1, 1, now() FROM generate_series({first}, {first} + {rows} - 1) AS n")
    };
    (0..BACKLOG_ROWS / 100).for_each(|index| source.execute(&backlog(1 + index * 100, 100)).unwrap());
    time_status(directory, &format!("behind {BACKLOG_ROWS} rows in transactions of 100"));
    assert!(build_command(directory, &["run"]).status().unwrap().success());
    source.execute(&backlog(1 + BACKLOG_ROWS, 2 * BACKLOG_ROWS)).unwrap();
    time_status(directory, &format!("behind one transaction of {} rows", 2 * BACKLOG_ROWS));
}
