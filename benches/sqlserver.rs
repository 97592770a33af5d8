//! Rows a second for bulk loading and for reading changes, beside the bare driver on the same server.
//!
//!     NIGHTLOAD_TEST_SQLSERVER=<url> NIGHTLOAD_BENCH_ROWS=200000 cargo bench --bench sqlserver

#![allow(clippy::unwrap_used)]

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use mssql_tds::connection::bulk_copy::{BulkCopy, BulkLoadRow};
use mssql_tds::connection::tds_client::{ResultSet, TdsClient};
use mssql_tds::connection_provider::tds_connection_provider::TdsConnectionProvider;
use mssql_tds::core::TdsResult;
use mssql_tds::datatypes::column_values::ColumnValues;
use mssql_tds::message::bulk_load::StreamingBulkLoadWriter;
use nightload_connectors::REGISTRY;
use nightload_core::Result;
use nightload_core::connector::{CapturedTable, ChangeSink, SourceSettings, WarehouseSettings};
use nightload_core::model::{CaptureMethod, Change, DateTimeValue, Position, Row, Rows, TableName};
use nightload_core::sql::{Select, Statement, TableKind};
use test_support::sqlserver::{Database, parse_url};

/// In transactions of a hundred.
static ROWS: LazyLock<usize> =
    LazyLock::new(|| std::env::var("NIGHTLOAD_BENCH_ROWS").map_or(200_000, |rows| rows.parse().unwrap()));
const ROUNDS: usize = 5;
const COLUMNS: &str =
    "id int NOT NULL, customer bigint, amount money, ordered datetime2(6), status varchar(12), note nvarchar(60)";

struct Counter(usize);

impl ChangeSink for Counter {
    fn accepts_transaction(&self, _: DateTimeValue) -> bool {
        true
    }

    fn begin_transaction(&mut self, _: DateTimeValue) -> Result<()> {
        Ok(())
    }

    fn write_change(&mut self, _: usize, _: Change<'_>) -> Result<()> {
        self.0 += 1;
        Ok(())
    }

    fn end_transaction(&mut self, _: &dyn Fn() -> Result<Position>, _: bool) -> Result<()> {
        Ok(())
    }
}

struct Values<'a>(&'a [ColumnValues]);

#[async_trait::async_trait]
impl BulkLoadRow for Values<'_> {
    async fn write_to_packet(&self, writer: &mut StreamingBulkLoadWriter<'_>, index: &mut usize) -> TdsResult<()> {
        for value in self.0 {
            writer.write_column_value(*index, value).await?;
            *index += 1;
        }
        Ok(())
    }
}

async fn query(client: &mut TdsClient, sql: &str, mut each: impl FnMut(Vec<ColumnValues>)) {
    client.execute(sql.to_owned(), ()).await.unwrap();
    while client.on_rows()
        && let Some(row) = client.next_row().await.unwrap()
    {
        each(row);
    }
    client.close_query().await.unwrap();
}

/// Seconds by the clock, and of this thread's processor time where Linux tells it.
fn measure(work: &mut dyn FnMut()) -> [f64; 2] {
    let busy = || {
        let nanos = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?.split(' ').next()?.parse::<f64>().ok();
        nanos.map(|nanos| nanos / 1e9)
    };
    let (start, before) = (Instant::now(), busy());
    work();
    [start.elapsed().as_secs_f64(), busy().zip(before).map_or(f64::NAN, |(after, before)| after - before)]
}

fn compare_with_driver(operation: &str, ours: &mut dyn FnMut(), bare: &mut dyn FnMut()) {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [measure(ours), measure(bare)]).collect();
    for (metric, name) in ["elapsed", "client CPU"].into_iter().enumerate() {
        let [ours, bare] = [0, 1].map(|contender| {
            let mut seconds: Vec<_> = rounds.iter().map(|round| round[contender][metric]).collect();
            seconds.sort_by(f64::total_cmp);
            seconds[ROUNDS / 2]
        });
        let [fast, floor] = [ours, bare].map(|seconds| *ROWS as f64 / seconds);
        println!("| {operation}, {name} | {fast:.0} | {floor:.0} | {:.2} |", ours / bare);
    }
}

fn main() {
    let (database, table) = (Database::new(), TableName::new("dbo", "orders"));
    let address = parse_url(&database.url);
    database.execute(&format!("CREATE TABLE orders ({COLUMNS}, PRIMARY KEY (id)); CREATE TABLE hundred (n int)"));
    (0..100).for_each(|n| database.execute(&format!("INSERT hundred VALUES ({n})")));
    let mut source = REGISTRY
        .open_source(&address, SourceSettings { capture: "nightload_bench".into(), ..Default::default() })
        .unwrap();
    let orders = source.connection().describe_tables(&[table]).unwrap().remove(0).unwrap();
    let feeds = [CapturedTable {
        columns: orders.columns.clone(),
        table: orders,
        key: vec![0],
        capture: CaptureMethod::Cdc,
        source_group: Default::default(),
    }];
    source.require_capture_admin().unwrap().set_up_capture(&feeds).unwrap();
    let start = source.require_change_log().unwrap().get_start_position(&feeds).unwrap();
    for index in 0..*ROWS / 100 {
        database.execute(&format!(
            "INSERT orders SELECT {index} * 100 + n, n * 7919, n * 12.34, SYSUTCDATETIME(), 'shipped',
                                  CONCAT(N'Leave it with the neighbour at number ', n) FROM hundred"
        ));
    }
    let end = source.require_change_log().unwrap().get_end_position(&feeds, true).unwrap().position;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let login = nightload_connectors::sqlserver::client::parse_options(&address).unwrap().context;
    let server = login.data_source.clone();
    let mut client = runtime.block_on(TdsConnectionProvider {}.create_client(login, &server, None)).unwrap();
    println!("| Work | nightload, rows/s | Bare driver, rows/s | Time against it |\n|---|---|---|---|");

    let changes = format!(
        "SELECT [__$start_lsn], [__$operation], id, customer, amount, ordered, status, note FROM cdc.{}_CT
         ORDER BY [__$start_lsn], [__$command_id], [__$seqval], [__$operation]",
        database.query_rows("SELECT capture_instance FROM cdc.change_tables")[0]
    );
    let mut read = || {
        let mut counter = Counter(0);
        source.require_change_log().unwrap().read_changes(&feeds, &start, &end, &mut counter).unwrap();
        assert_eq!(counter.0, *ROWS);
    };
    compare_with_driver("Reading changes", &mut read, &mut || runtime.block_on(query(&mut client, &changes, drop)));

    let (mut rows, mut values) = (Rows::default(), Vec::new());
    let mut keep = |row: Row<'_>| {
        rows.push(row);
        Ok(())
    };
    source.connection().scan_rows(&feeds[0].columns, &Select::scan_native("orders"), &mut keep).unwrap();
    runtime.block_on(query(&mut client, "SELECT * FROM orders", |row| values.push(row)));
    let (table, columns) = (TableName::new_temporary("stage"), feeds[0].columns.clone());
    let statements = [
        Statement::CreateTemporaryTable { table: table.clone(), columns: columns.clone(), index: Vec::new() },
        Statement::BulkLoad { table, kind: TableKind::Temporary, columns, key: vec![0], rows: Arc::new(rows) },
    ];
    let mut warehouse = REGISTRY.open_warehouse(&address, &WarehouseSettings::default()).unwrap();
    let mut load = || {
        warehouse.begin_write().unwrap();
        warehouse.execute_statements(&statements).unwrap();
        warehouse.commit_transaction().unwrap();
    };
    compare_with_driver("Bulk loading", &mut load, &mut || {
        runtime.block_on(async {
            query(&mut client, &format!("BEGIN TRANSACTION; CREATE TABLE #stage ({COLUMNS})"), drop).await;
            let mut copy = BulkCopy::new(&mut client, "#stage").keep_nulls(true).table_lock(true);
            copy.write_to_server_zerocopy(values.iter().map(|row| Values(row))).await.unwrap();
            drop(copy);
            query(&mut client, "COMMIT; DROP TABLE #stage", drop).await;
        });
    });
}
