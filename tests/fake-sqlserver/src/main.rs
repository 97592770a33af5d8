//! Runs the fake server by hand: `fake-sqlserver [PORT [DATABASE...]]`.

use fake_sqlserver::{FakeServer, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let port = arguments
        .next()
        .map_or(Ok(0), |port| port.parse())
        .map_err(|_| "usage: fake-sqlserver [PORT [DATABASE...]]")?;
    let server = FakeServer::start_with(Options { port, ..Options::default() })?;
    println!("{}", server.url("master"));
    for database in arguments {
        server.create_database(&database)?;
        println!("{}", server.url(&database));
    }
    loop {
        std::thread::park();
    }
}
