//! A second warehouse connection, which fills temporary tables from the last commit while the first one writes.
//!
//! Invariant: it runs a job only if the first connection has applied no batch since that commit.

use std::sync::Arc;
use std::thread::JoinHandle;

use nightload_core::Result;
use nightload_core::connector::Warehouse;
use nightload_core::model::{Column, Rows, TableName};
use nightload_core::sql::{Select, Statement, TableKind};
use nightload_core::threads::resume_if_panicked;

use crate::config::Package;
use crate::state::WarehouseSession;

/// Rows pass between the connections in blocks of this size.
const BLOCK_BYTES: usize = 1 << 20;

/// A temporary table, with the columns that pass between the connections.
pub type TransferredTable = (TableName, Vec<Column>);

pub struct SideJob {
    /// It is copied from the first connection.
    pub input: TransferredTable,
    pub statements: Vec<Statement>,
    /// Their rows are added to the first connection's tables.
    pub outputs: Vec<TransferredTable>,
}

struct RunningJob {
    /// Returns the connection, with its transaction open.
    thread: JoinHandle<Result<Box<dyn Warehouse>>>,
    outputs: Vec<TransferredTable>,
}

pub struct SideConnection<'a> {
    package: &'a Package,
    /// The first connection has written nothing that a job reads since its last commit.
    pub is_current: bool,
    idle_connection: Option<Box<dyn Warehouse>>,
    job: Option<RunningJob>,
}

impl<'a> SideConnection<'a> {
    /// The first connection must have no uncommitted writes.
    pub fn new(package: &'a Package) -> Self {
        Self { package, is_current: true, idle_connection: None, job: None }
    }

    /// Returns false if the warehouse refuses another connection, so that `main` has to do the job.
    pub fn start_job(&mut self, main: &mut dyn Warehouse, job: SideJob) -> Result<bool> {
        let mut side = match self.idle_connection.take().map_or_else(|| WarehouseSession::connect(self.package), Ok) {
            Ok(side) => side,
            Err(error) => {
                log::debug!("totals are moved without a second connection: {}", error.cause);
                return Ok(false);
            }
        };
        let SideJob { input, statements, outputs } = job;
        side.begin_side_read()?;
        let create_table = |(table, columns): &TransferredTable| Statement::CreateTemporaryTable {
            table: table.clone(),
            columns: columns.clone(),
            index: Vec::new(),
        };
        side.execute_statements(&Vec::from_iter(outputs.iter().chain([&input]).map(create_table)))?;
        transfer_rows(main, &mut *side, &input)?;
        let thread = std::thread::spawn(move || side.execute_statements(&statements).map(|_| side));
        self.job = Some(RunningJob { thread, outputs });
        Ok(true)
    }

    pub fn has_job(&self) -> bool {
        self.job.is_some()
    }

    /// Waits for the job, if there is one, and gives `main` its outputs.
    pub fn finish_job(&mut self, main: &mut dyn Warehouse) -> Result<()> {
        let Some(RunningJob { thread, outputs }) = self.job.take() else { return Ok(()) };
        let mut side = resume_if_panicked(thread.join())?;
        outputs.iter().try_for_each(|table| transfer_rows(&mut *side, main, table))?;
        side.commit_transaction()?;
        self.idle_connection = Some(side);
        Ok(())
    }
}

fn transfer_rows(from: &mut dyn Warehouse, to: &mut dyn Warehouse, (table, columns): &TransferredTable) -> Result<()> {
    let mut load_rows = |rows: Rows| {
        let (table, columns, rows) = (table.clone(), columns.clone(), Arc::new(rows));
        let load = Statement::BulkLoad { table, kind: TableKind::Temporary, columns, key: Vec::new(), rows };
        to.execute_statements(&[load]).map(drop)
    };
    let mut rows = Rows::default();
    from.scan_rows(columns, &Select::scan_unaliased(table), &mut |row| {
        rows.push(row);
        if rows.bytes().len() < BLOCK_BYTES { Ok(()) } else { load_rows(std::mem::take(&mut rows)) }
    })?;
    if rows.is_empty() { Ok(()) } else { load_rows(rows) }
}
