//! The fake server, seen through Microsoft's driver.

mod cdc;
mod driver;
mod protocol;
mod sql;
mod tracking;

use fake_sqlserver::{FakeServer, Options, Result};

/// A server with the database `shop`, in which `setup` has run.
fn shop_with(options: Options, setup: &str) -> Result<FakeServer> {
    let server = FakeServer::start_with(options)?;
    server.create_database("shop")?;
    server.execute("shop", setup)?;
    Ok(server)
}

fn shop(setup: &str) -> Result<FakeServer> {
    shop_with(Options::default(), setup)
}
