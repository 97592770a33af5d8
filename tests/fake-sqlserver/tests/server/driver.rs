//! A blocking wrapper around the driver.

use fake_sqlserver::{FakeServer, PASSWORD, USER};
use mssql_tds::connection::bulk_copy::{BulkCopy, BulkLoadRow};
use mssql_tds::connection::client_context::ClientContext;
use mssql_tds::connection::tds_client::{ResultSet, TdsClient};
use mssql_tds::connection_provider::tds_connection_provider::TdsConnectionProvider;
use mssql_tds::core::{EncryptionSetting, TdsResult};
use mssql_tds::datatypes::column_values::ColumnValues;
use mssql_tds::error::Error;
use mssql_tds::message::bulk_load::StreamingBulkLoadWriter;
use tokio::runtime::Runtime;

pub type Rows = Vec<Vec<ColumnValues>>;

pub struct Driver {
    pub runtime: Runtime,
    pub client: TdsClient,
}

impl Driver {
    pub fn connect(server: &FakeServer) -> TdsResult<Self> {
        Self::connect_with(server, |_| {})
    }

    pub fn connect_with(server: &FakeServer, adjust: impl FnOnce(&mut ClientContext)) -> TdsResult<Self> {
        let mut context = ClientContext::default();
        (context.user_name, context.password, context.database) = (USER.into(), PASSWORD.into(), "shop".into());
        context.encryption_options.mode = EncryptionSetting::Required;
        context.encryption_options.trust_server_certificate = true;
        context.connect_retry_count = 0;
        adjust(&mut context);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let address = format!("tcp:127.0.0.1,{}", server.port());
        let client = runtime.block_on(TdsConnectionProvider {}.create_client(context, &address, None))?;
        Ok(Self { runtime, client })
    }

    /// The rows of all results of the request just sent.
    pub fn read(&mut self) -> TdsResult<Rows> {
        self.runtime.block_on(async {
            let mut rows = Vec::new();
            while self.client.on_rows() || self.client.advance_to_rows().await? {
                while let Some(row) = self.client.next_row().await? {
                    rows.push(row);
                }
                if !self.client.advance_to_rows().await? {
                    break;
                }
            }
            self.client.close_query().await?;
            Ok(rows)
        })
    }

    pub fn rows(&mut self, sql: &str) -> TdsResult<Rows> {
        self.runtime.block_on(self.client.execute(sql.into(), ()))?;
        self.read()
    }

    /// The rows as `a,b; c,d`, or `error 208`.
    pub fn ask(&mut self, sql: &str) -> String {
        match self.rows(sql) {
            Ok(rows) => {
                rows.iter().map(|row| row.iter().map(show).collect::<Vec<_>>().join(",")).collect::<Vec<_>>().join("; ")
            }
            Err(error) => describe(&error),
        }
    }

    pub fn bulk(&mut self, table: &str, rows: Rows, keep_nulls: bool) -> TdsResult<u64> {
        let mut copy = BulkCopy::new(&mut self.client, table).keep_nulls(keep_nulls);
        Ok(self.runtime.block_on(copy.write_to_server_zerocopy(rows.into_iter().map(BulkRow)))?.rows_affected)
    }
}

pub fn describe(error: &Error) -> String {
    match error {
        Error::SqlServerError { diagnostics } => {
            // Shown when a test fails.
            println!("{error}");
            format!("error {}", diagnostics.errors[0].number)
        }
        _ => {
            println!("{error}");
            "broken".into()
        }
    }
}

fn show(value: &ColumnValues) -> String {
    match value {
        ColumnValues::Null => "NULL".into(),
        ColumnValues::Bit(bit) => u8::from(*bit).to_string(),
        ColumnValues::TinyInt(n) => n.to_string(),
        ColumnValues::SmallInt(n) => n.to_string(),
        ColumnValues::Int(n) => n.to_string(),
        ColumnValues::BigInt(n) => n.to_string(),
        ColumnValues::Decimal(n) | ColumnValues::Numeric(n) => n.to_string(),
        ColumnValues::String(text) => text.to_utf8_string(),
        ColumnValues::Bytes(bytes) => format!("0x{}", hex::encode_upper(bytes)),
        ColumnValues::Uuid(uuid) => uuid.to_string(),
        other => format!("{other:?}"),
    }
}

struct BulkRow(Vec<ColumnValues>);

#[async_trait::async_trait]
impl BulkLoadRow for BulkRow {
    async fn write_to_packet(&self, writer: &mut StreamingBulkLoadWriter<'_>, column: &mut usize) -> TdsResult<()> {
        for value in &self.0 {
            writer.write_column_value(*column, value).await?;
            *column += 1;
        }
        Ok(())
    }
}

/// Checks what each batch answers, and reports all that differ.
#[track_caller]
pub fn check(driver: &mut Driver, cases: &[(&str, &str)]) {
    let answers = cases.iter().map(|&(sql, expected)| (sql, expected, driver.ask(sql)));
    let wrong = answers.filter(|(_, expected, answer)| answer != expected);
    let wrong: Vec<_> =
        wrong.map(|(sql, expected, answer)| format!("{sql}\n  expected {expected}\n  but got  {answer}")).collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
