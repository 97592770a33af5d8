//! What differs where a provider runs the server: who turns CDC on, and who lifts the limit on large values.

use nightload_core::Result;

use crate::sqlserver::client::{SqlServer, quote_text};

pub const REMOVE_SIZE_LIMIT: &str = "EXEC sys.sp_configure 'max text repl size', -1; RECONFIGURE";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hosting {
    /// Also Azure SQL Managed Instance, which has `sysadmin`.
    SelfManaged,
    AzureSqlDatabase,
    AmazonRds,
    CloudSql,
}

impl Hosting {
    pub fn detect(server: &mut SqlServer) -> Result<Self> {
        if server.edition == 5 {
            return Ok(Self::AzureSqlDatabase);
        }
        // Only a login that may run a procedure sees it, whereas any login sees the database `rdsadmin`.
        let rows = server.query_if_permitted(
            "SELECT COALESCE(OBJECT_ID(N'msdb.dbo.rds_cdc_enable_db'), DB_ID(N'rdsadmin')),
                    OBJECT_ID(N'msdb.dbo.gcloudsql_cdc_enable_db')",
        )?;
        Ok(match rows.iter().flatten().next() {
            Some(row) if row.get_optional(0).is_some() => Self::AmazonRds,
            Some(row) if row.get_optional(1).is_some() => Self::CloudSql,
            _ => Self::SelfManaged,
        })
    }

    pub fn build_enable_cdc(self, database: &str) -> String {
        self.build_database_call("enable", database)
    }

    pub fn build_disable_cdc(self, database: &str) -> String {
        self.build_database_call("disable", database)
    }

    fn build_database_call(self, action: &str, database: &str) -> String {
        match self {
            Self::SelfManaged | Self::AzureSqlDatabase => format!("EXEC sys.sp_cdc_{action}_db"),
            Self::AmazonRds => format!("EXEC msdb.dbo.rds_cdc_{action}_db {}", quote_text(database)),
            Self::CloudSql => format!("EXEC msdb.dbo.gcloudsql_cdc_{action}_db {}", quote_text(database)),
        }
    }

    /// How to lift `max text repl size`, if it can be lifted.
    pub fn describe_size_limit_removal(self) -> Option<&'static str> {
        match self {
            Self::SelfManaged => Some(REMOVE_SIZE_LIMIT),
            Self::AzureSqlDatabase => None,
            Self::AmazonRds => Some("set `max text repl size (b)` to -1 in the instance's parameter group"),
            Self::CloudSql => Some("set the database flag `max text repl size (b)` to -1"),
        }
    }
}

/// The most bytes that the application may write to a captured large column, unless there is no limit.
pub fn read_large_value_limit(server: &mut SqlServer) -> Result<Option<i64>> {
    let rows = server
        .client
        .query("SELECT CAST(value_in_use AS bigint) FROM sys.configurations WHERE name = N'max text repl size (B)'")?;
    let limit = rows.first().map(|row| row.parse(0)).transpose()?;
    Ok(limit.filter(|limit| (0..i64::from(i32::MAX)).contains(limit)))
}
