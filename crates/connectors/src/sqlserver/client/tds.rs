//! A blocking wrapper of one connection of the asynchronous TDS driver.
//!
//! Invariant: every wait for the server goes through the watchdog.

use std::collections::HashMap;

use mssql_tds::connection::client_context::ClientContext;
use mssql_tds::connection::tds_client::{BufferedRowPoll, ExecuteOptions, ResultSet, StatementResult, TdsClient};
use mssql_tds::connection_provider::tds_connection_provider::TdsConnectionProvider;
use nightload_core::connector::Record;
use nightload_core::model::{Cell, Column, Row, RowWriter, Rows, TableName, Type, describe_key};
use nightload_core::sql::TableKind;
use nightload_core::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Runtime};

use super::decode::Decoder;
use super::options::ConnectionOptions;
use super::watchdog::Watchdog;
use super::{bulk, errors};

const CANCEL_TIMEOUT_SECONDS: u32 = 30;

pub struct Client {
    driver: Box<TdsClient>,
    runtime: Runtime,
    pub(super) watchdog: Watchdog,
    /// The reply that came with sending a batch.
    first_result: Option<StatementResult>,
    conversion_buffer: Vec<u8>,
}

pub enum Reply {
    /// Rows follow; those left unread are skipped.
    Rows,
    RowsAffected(u64),
}

impl Client {
    pub fn connect(options: ConnectionOptions) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let driver = match &options.token_command {
            None => log_in(&runtime, &options.context)?,
            Some(command) => {
                let log_in_with = |token| {
                    let mut context = options.context.clone();
                    context.access_token = Some(token);
                    log_in(&runtime, &context)
                };
                match log_in_with(command.get_token()?) {
                    // The token may have expired since it was fetched.
                    Err(error) if error.kind == ErrorKind::Setup => log_in_with(command.renew_token()?)?,
                    result => result?,
                }
            }
        };
        let watchdog = Watchdog::new(options, |options, sql| Self::connect(options)?.query(sql));
        Ok(Self { driver, runtime, watchdog, first_result: None, conversion_buffer: Vec::new() })
    }

    /// Starts a batch, cancelling one whose replies were left unread.
    pub fn send_batch(&mut self, sql: String) -> Result<()> {
        self.send_with(sql, ExecuteOptions::new())
    }

    fn send_with(&mut self, sql: String, options: ExecuteOptions<'_>) -> Result<()> {
        log::trace!("{sql}");
        self.first_result = None;
        self.watchdog
            .block_on(&self.runtime, self.driver.cancel_query(CANCEL_TIMEOUT_SECONDS))?
            .map_err(errors::convert_error)?;
        self.first_result = Some(
            self.watchdog.block_on(&self.runtime, self.driver.execute(sql, options))?.map_err(errors::convert_error)?,
        );
        Ok(())
    }

    /// `None` once the batch has ended.
    pub fn read_reply(&mut self) -> Result<Option<Reply>> {
        loop {
            let result = match self.first_result.take() {
                Some(result) => result,
                None => self.watchdog.block_on(&self.runtime, self.driver.advance())?.map_err(errors::convert_error)?,
            };
            match result {
                StatementResult::Rows => return Ok(Some(Reply::Rows)),
                StatementResult::NoRows { rows_affected: Some(count) } => return Ok(Some(Reply::RowsAffected(count))),
                StatementResult::NoRows { rows_affected: None } => {}
                StatementResult::End => return Ok(None),
            }
        }
    }

    /// Moves on to the next result that has rows, if there is one.
    pub fn next_rows(&mut self) -> Result<bool> {
        loop {
            match self.read_reply()? {
                Some(Reply::RowsAffected(_)) => {}
                reply => return Ok(reply.is_some()),
            }
        }
    }

    /// The name of the current result's first column.
    pub fn get_first_column_name(&self) -> &str {
        self.driver.get_metadata().first().map_or("", |column| &column.column_name)
    }

    pub fn find_column_index(&self, name: &str) -> Option<usize> {
        self.driver.get_metadata().iter().position(|column| column.column_name == name)
    }

    /// Puts the next row of the current result in `row`. `key` is only for naming the row in an error.
    pub fn next_row(&mut self, columns: &[Column], key: &[usize], row: &mut Vec<u8>) -> Result<bool> {
        let mut decoder = Decoder::new(columns, RowWriter::reuse(row, columns.len()), &mut self.conversion_buffer);
        // Most rows are in the driver's buffer already, and entering the runtime would cost as much as decoding.
        let has_row = match self.driver.try_next_buffered_row_into(&mut decoder) {
            Ok(BufferedRowPoll::Complete) => Ok(true),
            Ok(BufferedRowPoll::Exhausted) => Ok(false),
            Ok(BufferedRowPoll::Partial) => {
                self.watchdog.block_on(&self.runtime, self.driver.finish_row_into(&mut decoder))?.map(|()| true)
            }
            Ok(BufferedRowPoll::Pending) => {
                self.watchdog.block_on(&self.runtime, self.driver.next_row_into(&mut decoder))?
            }
            Err(error) => Err(error),
        };
        match (has_row.map_err(errors::convert_error)?, decoder.conversion_error) {
            (_, Some(error)) => {
                Err(Error::from(error).add_context(format!("key {}", describe_key(Row::new(row), columns, key))))
            }
            (has_row, None) => Ok(has_row),
        }
    }

    /// The rest of the current result, as text. Bytes read as `0x` and hex digits.
    pub fn read_records(&mut self) -> Result<Vec<Record>> {
        let names = self.driver.get_metadata().iter().map(|column| &column.column_name);
        let columns: Vec<_> = names.map(|name| Column::new(name, Type::Other)).collect();
        let mut records = Vec::new();
        let mut row = Vec::new();
        while self.next_row(&columns, &[0], &mut row)? {
            let texts = Row::new(&row).cells().map(|cell| match cell {
                Cell::Value(text) => Some(String::from_utf8_lossy(text).into_owned()),
                _ => None,
            });
            records.push(Record(texts.collect()));
        }
        Ok(records)
    }

    /// The rows of each query in `sql`.
    pub fn query_results(&mut self, sql: &str) -> Result<Vec<Vec<Record>>> {
        self.send_batch(sql.to_owned())?;
        let mut results = Vec::new();
        while self.next_rows()? {
            results.push(self.read_records()?);
        }
        Ok(results)
    }

    /// The rows of each query that ran, under the name of its first column.
    pub fn query_named_results(&mut self, sql: &str) -> Result<HashMap<String, Vec<Record>>> {
        self.send_batch(sql.to_owned())?;
        let mut results = HashMap::new();
        while self.next_rows()? {
            results.insert(self.get_first_column_name().to_owned(), self.read_records()?);
        }
        Ok(results)
    }

    /// The rows of the last query in `sql`.
    pub fn query(&mut self, sql: &str) -> Result<Vec<Record>> {
        Ok(self.query_results(sql)?.pop().unwrap_or_default())
    }

    pub fn query_row(&mut self, sql: &str) -> Result<Record> {
        self.query(sql)?.pop().ok_or_else(|| Error::failed("the server gave no answer to a query that has one"))
    }

    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.execute_with_timeout(sql, 0)
    }

    /// Cancels `sql` after `seconds`, unless that is 0.
    pub fn execute_with_timeout(&mut self, sql: &str, seconds: u32) -> Result<()> {
        self.send_with(sql.to_owned(), ExecuteOptions::new().timeout_secs(seconds))?;
        while self.read_reply()?.is_some() {}
        Ok(())
    }

    /// A NULL in a column that has a default may be replaced by that. After an error some of the rows may be in the table.
    pub fn load_rows(
        &mut self,
        table: &TableName,
        kind: TableKind,
        columns: &[Column],
        key: &[usize],
        rows: &Rows,
    ) -> Result<()> {
        self.watchdog
            .block_on(&self.runtime, Box::pin(bulk::load_rows(&mut self.driver, table, kind, columns, key, rows)))?
    }
}

fn log_in(runtime: &Runtime, context: &ClientContext) -> Result<Box<TdsClient>> {
    let connecting = Box::pin(TdsConnectionProvider {}.create_client(context.clone(), &context.data_source, None));
    runtime.block_on(connecting).map(Box::new).map_err(|error| errors::convert_connect_error(error, context))
}
