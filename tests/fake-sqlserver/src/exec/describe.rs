//! The error rows of `sys.dm_exec_describe_first_result_set`, which compiles a batch and runs none of it.

use super::Session;
use crate::bind::Relation;
use crate::error::{Error, Result};
use crate::parse;
use crate::parse::ast::Command;
use crate::value::row;

impl Session {
    pub fn describe_errors(&mut self, sql: &str) -> Result<Relation> {
        let options = self.options.clone();
        self.options.format_only = true;
        let compiled = self.compile_batch(sql);
        self.options = options;
        let rows = match compiled {
            Ok(()) => Vec::new(),
            Err(error) if error.number == Error::NOT_MODELLED => return Err(error),
            Err(error) => vec![
                row![error.number, &error.message],
                row![11501, "The batch could not be analyzed because of compile errors."],
            ],
        };
        Relation::of_rows(self, "error_number int, error_message nvarchar(4000)", &rows)
    }

    /// Binds top-level SELECT and INSERT statements. The rest is only parsed.
    fn compile_batch(&mut self, sql: &str) -> Result<()> {
        for statement in parse::batch(sql)? {
            match &statement.command {
                Command::Select(ctes, query) => self.fetch(ctes, query, &[]).map(drop)?,
                Command::Insert(insert) => {
                    let table = self.table(&insert.table)?;
                    let positions = self.insert_positions(&table.object, insert.columns.as_deref())?;
                    self.given_rows(insert, &table.object, &positions)?;
                }
                _ => {}
            }
        }
        Ok(())
    }
}
