//! The connections of a source.

use nightload_core::connector::SourceSettings;
use nightload_core::model::Watermark;
use nightload_core::{Error, Result};

use super::log_reader::LogReader;
use super::position::MysqlPosition;
use crate::mysql::client::Mysql;

/// A pass reads the log twice if it has to resolve the actions of foreign keys.
const MAX_IDLE_READERS: usize = 2;

pub struct MysqlSource {
    pub mysql: Mysql,
    pub settings: SourceSettings,
    /// Each has stopped between two transactions. The most recently used is last.
    pub idle_readers: Vec<LogReader>,
    /// The last result of `get_end_position`.
    pub last_end: Option<Watermark>,
}

impl MysqlSource {
    /// Opens another session on the same server, which a load balancer might not give.
    pub fn connect_again(&self) -> Result<Mysql> {
        let other = Mysql::connect(&self.mysql.options)?;
        if other.server_id != self.mysql.server_id {
            return Err(Error::transient("two connections to the url have reached different servers"));
        }
        Ok(other)
    }

    /// Returns a reader whose next transaction is the first after `position`. Fails with a gap if there can be none.
    pub fn take_reader(&mut self, position: &MysqlPosition) -> Result<LogReader> {
        match self.idle_readers.iter().position(|reader| reader.is_at(position)) {
            Some(index) => Ok(self.idle_readers.remove(index)),
            None => LogReader::open(&mut self.mysql, position),
        }
    }

    pub fn keep_reader(&mut self, reader: LogReader) {
        if self.idle_readers.len() == MAX_IDLE_READERS {
            self.idle_readers.remove(0);
        }
        self.idle_readers.push(reader);
    }
}
