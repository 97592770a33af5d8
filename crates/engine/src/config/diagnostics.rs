//! Collects the errors of a package file, so that `check` can report all of them at once.
//!
//! Invariant: whatever is built while an error is recorded is incomplete, and is used only to find more errors.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};

use nightload_core::{Error, Result};

#[derive(Default)]
pub struct Diagnostics {
    errors: RefCell<Vec<Error>>,
    /// The indexes of the `[[table]]` entries that have an error.
    invalid_tables: RefCell<HashSet<usize>>,
    /// For `Plan::notices`.
    notices: RefCell<BTreeSet<String>>,
}

impl Diagnostics {
    pub fn add_error(&self, error: Error) {
        let mut errors = self.errors.borrow_mut();
        if errors.iter().all(|known| known.cause != error.cause) {
            errors.push(error);
        }
    }

    pub fn add_table_error(&self, table_index: usize, error: Error) {
        self.invalidate_table(table_index);
        self.add_error(error);
    }

    /// Marks the `[[table]]` at `table_index` as incomplete. The error may be recorded for a table that it reads.
    pub fn invalidate_table(&self, table_index: usize) {
        self.invalid_tables.borrow_mut().insert(table_index);
    }

    /// Returns the value of `result`, or records its error for the `[[table]]` at `table_index`.
    pub fn collect_error<T>(&self, table_index: usize, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.add_table_error(table_index, error)).ok()
    }

    pub fn add_notice(&self, notice: String) {
        self.notices.borrow_mut().insert(notice);
    }

    pub fn take_notices(&self) -> Vec<String> {
        self.notices.take().into_iter().collect()
    }

    pub fn has_errors(&self) -> bool {
        !self.errors.borrow().is_empty()
    }

    pub fn has_table_errors(&self, table_index: usize) -> bool {
        self.invalid_tables.borrow().contains(&table_index)
    }

    pub fn get_first_error(&self) -> Option<Error> {
        self.errors.borrow().first().cloned()
    }

    pub fn take_errors(&self) -> Vec<Error> {
        self.errors.take()
    }

    /// Returns the first recorded error, with the number of further errors in its remedy, or else `result`.
    pub fn into_result<T>(self, result: Result<T>) -> Result<T> {
        if !self.has_errors() {
            return result;
        }
        if let Err(error) = result {
            self.add_error(error);
        }
        let mut errors = self.take_errors();
        let mut first = errors.remove(0);
        if let Some(remedy) = &mut first.remedy
            && !errors.is_empty()
        {
            remedy.push_str(&format!("\n`nightload check` lists {} more", errors.len()));
        }
        Err(first)
    }
}
