//! Attributes the replies to a multi-statement batch to its statements.
//!
//! Invariant: one statement may give any number of replies, so each is followed by a query for `STATEMENT_MARKER`.
//! The last row count before a marker is that of the statement; triggers report theirs earlier.

use nightload_core::sql::Statement;
use nightload_core::{Error, Result};

pub const STATEMENT_MARKER: &str = "nightload: end of statement";

pub struct RowCountCollector<'a> {
    statements: Vec<&'a Statement>,
    row_counts: Vec<u64>,
    current_count: u64,
}

impl<'a> RowCountCollector<'a> {
    pub fn new(statements: Vec<&'a Statement>) -> Self {
        Self { statements, row_counts: Vec::new(), current_count: 0 }
    }

    /// The first statement whose marker has not arrived.
    pub fn get_current_statement(&self) -> Option<&'a Statement> {
        self.statements.get(self.row_counts.len()).copied()
    }

    /// Whether the current statement returns its row count as a result row.
    pub fn expects_count_row(&self) -> bool {
        matches!(self.get_current_statement(), Some(Statement::Count { .. }))
    }

    pub fn record_row_count(&mut self, row_count: u64) {
        self.current_count = row_count;
    }

    pub fn record_marker(&mut self) {
        self.row_counts.push(std::mem::take(&mut self.current_count));
    }

    /// Names the table of the current statement in `error`.
    pub fn add_table_context(&self, error: Error) -> Error {
        match self.get_current_statement() {
            Some(statement) => statement.add_table_context(error),
            None => error,
        }
    }

    /// Fails if a marker is missing.
    pub fn into_row_counts(self) -> Result<Vec<u64>> {
        if self.get_current_statement().is_some() {
            return Err(self.add_table_context(Error::failed("the server did not finish a batch")));
        }
        Ok(self.row_counts)
    }
}

#[cfg(test)]
mod tests {
    use nightload_core::model::TableName;

    use super::*;

    #[test]
    fn each_statement_gets_the_last_count_before_its_marker() {
        let statement = Statement::Analyze(TableName::new("dw", "t"));
        let mut collector = RowCountCollector::new(vec![&statement, &statement]);
        collector.record_row_count(9);
        collector.record_row_count(2);
        collector.record_marker();
        collector.record_marker();
        assert_eq!(collector.into_row_counts().unwrap(), [2, 0]);
    }

    #[test]
    fn a_missing_marker_is_an_error() {
        let statement = Statement::Analyze(TableName::new("dw", "t"));
        assert!(RowCountCollector::new(vec![&statement]).into_row_counts().is_err());
    }
}
