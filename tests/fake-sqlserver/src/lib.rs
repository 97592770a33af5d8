//! A stand-in for SQL Server 2012 that real drivers can talk to. The README says what it models.
//!
//! ```
//! use fake_sqlserver::{FakeServer, Fault, When};
//!
//! let server = FakeServer::start()?;
//! server.create_database("shop")?;
//! server.execute("shop", "CREATE TABLE t (id int PRIMARY KEY); INSERT t VALUES (1)")?;
//! server.inject(When::after("COMMIT"), Fault::Disconnect);
//! // Point the code under test at `server.url("shop")`.
//! assert_eq!(server.query("shop", "SELECT id FROM t")?, [["1"]]);
//! # Ok::<(), fake_sqlserver::Error>(())
//! ```

mod bind;
mod catalog;
mod cdc;
mod control;
mod error;
mod exec;
mod faults;
mod locks;
mod parse;
mod server;
mod sqlite;
mod system;
mod tracking;
mod value;
mod wire;

use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle, Scope};
use std::time::Duration;

pub use control::{Backup, Connection, Control, HeldRowversion};
pub use error::{Error, Result};
pub use faults::{Fault, When};
pub use jiff::SignedDuration;
use openssl::ssl::SslContext;
use server::Server;
pub use server::{Edition, Hosting, Options, PASSWORD, USER, Usage};
pub use system::SecondaryKind;

const CAPTURE_INTERVAL: Duration = Duration::from_millis(10);
/// Expressions are translated by recursion, and generated SQL can nest deeply.
const SESSION_STACK: usize = 64 << 20;
const CERTIFICATE: &str = "certificate.pem";

/// A server on a loopback port, which stops and deletes its files when dropped. Its controls are [`Control`]'s.
pub struct FakeServer {
    server: Arc<Server>,
    control: Control,
    address: SocketAddr,
    threads: Vec<JoinHandle<()>>,
}

impl FakeServer {
    pub fn start() -> Result<Self> {
        Self::start_with(Options::default())
    }

    pub fn start_with(options: Options) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))?;
        let (address, server) = (listener.local_addr()?, Arc::new(Server::new(options)?));
        let (tls, certificate) = wire::tls::self_signed()?;
        std::fs::write(server.directory.path().join(CERTIFICATE), certificate)?;
        let (listening, capturing) = (server.clone(), server.clone());
        let threads = vec![
            thread::spawn(move || listen(&listening, &listener, &tls)),
            thread::spawn(move || run_jobs(&capturing)),
        ];
        Ok(Self { control: Control::new(server.clone()), server, address, threads })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// A URL that logs in as `sa` and trusts the certificate.
    pub fn url(&self, database: &str) -> String {
        format!("sqlserver://{USER}:{PASSWORD}@{}/{database}?TrustServerCertificate=true", self.address)
    }

    /// The self-signed certificate, as PEM. It names `localhost` and `127.0.0.1`.
    pub fn certificate_path(&self) -> PathBuf {
        self.server.directory.path().join(CERTIFICATE)
    }
}

impl std::ops::Deref for FakeServer {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

impl Drop for FakeServer {
    fn drop(&mut self) {
        self.server.stopping.store(true, SeqCst);
        // Connecting wakes the listener, which then sees that it is to stop.
        let stopped =
            TcpStream::connect(self.address).is_ok() && self.threads.drain(..).all(|thread| thread.join().is_ok());
        assert!(stopped || thread::panicking(), "a thread of the fake server panicked");
    }
}

fn warn(outcome: Result<()>) {
    match outcome {
        Err(error) if error.number != Error::DISCONNECTED => eprintln!("fake-sqlserver: {error}"),
        _ => {}
    }
}

fn listen(server: &Arc<Server>, listener: &TcpListener, tls: &SslContext) {
    thread::scope(|scope| {
        for socket in listener.incoming().take_while(|_| !server.stopping.load(SeqCst)) {
            warn(socket.map_err(Error::from).and_then(|socket| accept(scope, server, socket, tls)));
        }
        warn(Control::new(server.clone()).disconnect_all());
    });
}

fn accept<'s>(scope: &'s Scope<'s, '_>, server: &'s Arc<Server>, socket: TcpStream, tls: &'s SslContext) -> Result<()> {
    /// Hangs up even if the session panics, so that the client fails instead of waiting.
    struct Registration<'s>(&'s Server, i64);
    impl Drop for Registration<'_> {
        fn drop(&mut self) {
            if let Some(socket) = self.0.sockets.lock().remove(&self.1) {
                warn(socket.shutdown(Shutdown::Both).map_err(Error::from));
            }
        }
    }
    let registration = Registration(server, server.next_id());
    server.sockets.lock().insert(registration.1, socket.try_clone()?);
    thread::Builder::new().stack_size(SESSION_STACK).spawn_scoped(scope, move || {
        let _registration = registration;
        warn(wire::serve(server, socket, tls));
    })?;
    Ok(())
}

fn run_jobs(server: &Arc<Server>) {
    let control = Control::new(server.clone());
    while !server.stopping.load(SeqCst) {
        let databases = server.databases.lock().clone();
        for database in databases {
            warn(cdc::tick(server, &database, || control.session(&database.name)));
        }
        thread::sleep(CAPTURE_INTERVAL);
    }
}
