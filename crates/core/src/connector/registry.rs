//! Finds the connector for a connection string, and opens it.

use std::path::Path;

use super::{ConnectionString, Source, SourceSettings, Warehouse, WarehouseSettings, replace_password};
use crate::sql::Dialect;
use crate::{Error, Result};

type OpenSource = fn(&ConnectionString, SourceSettings) -> Result<Box<dyn Source>>;
type OpenWarehouse = fn(&ConnectionString, &WarehouseSettings) -> Result<Box<dyn Warehouse>>;
type RelocateUrl = fn(&str, &Path) -> Result<String>;

/// One kind of database. It may be only a source, or only a warehouse.
pub struct Connector {
    /// A connection string of this kind, for error messages.
    pub example: &'static str,
    pub accepts: fn(&str) -> bool,
    pub dialect: &'static dyn Dialect,
    pub source: Option<OpenSource>,
    pub warehouse: Option<OpenWarehouse>,
    /// For a url that names a file: rewrites it for a package file in the given directory.
    pub relocate_url: Option<RelocateUrl>,
}

/// The connectors of a build.
#[derive(Clone, Copy, Default)]
pub struct Registry(&'static [Connector]);

impl Registry {
    pub const fn new(connectors: &'static [Connector]) -> Self {
        Self(connectors)
    }

    pub fn find_connector(self, connection_string: &ConnectionString) -> Result<&'static Connector> {
        self.0.iter().find(|connector| (connector.accepts)(connection_string.text())).ok_or_else(|| {
            let examples: Vec<_> = self.0.iter().map(|connector| connector.example).collect();
            Error::setup(
                "the url does not name a database that nightload knows",
                format!("write {}", examples.join(" or ")),
            )
        })
    }

    pub fn open_source(
        self,
        connection_string: &ConnectionString,
        settings: SourceSettings,
    ) -> Result<Box<dyn Source>> {
        let Some(open) = self.find_connector(connection_string)?.source else {
            return Err(Error::setup("this database can only be a warehouse", "name another one as the source"));
        };
        let context = format!("source {}", settings.name);
        open(connection_string, settings).map_err(|error| error.add_context(context.trim_end()))
    }

    pub fn open_warehouse(
        self,
        connection_string: &ConnectionString,
        settings: &WarehouseSettings,
    ) -> Result<Box<dyn Warehouse>> {
        let Some(open) = self.find_connector(connection_string)?.warehouse else {
            return Err(Error::setup("this database can only be a source", "name another one as the warehouse"));
        };
        let warehouse = open(connection_string, settings)?;
        if settings.cluster.is_some() && !warehouse.is_clustered() {
            let cause = format!("`cluster` has no meaning for {}", warehouse.dialect().engine());
            return Err(Error::setup(cause, "remove it"));
        }
        Ok(warehouse)
    }

    /// Returns `url` as a package file in `directory` should have it: with `${variable}` in place of its password, and
    /// with a path that is valid there.
    pub fn format_url_for_file(self, url: &str, variable: &str, directory: &Path) -> Result<String> {
        let url = url.trim();
        let connector = self.0.iter().find(|connector| (connector.accepts)(url));
        let needs_relocation = !directory.as_os_str().is_empty() && !url.contains("${");
        match connector.and_then(|connector| connector.relocate_url) {
            Some(relocate_url) if needs_relocation => relocate_url(url, directory),
            _ => Ok(replace_password(url, variable)),
        }
    }
}
