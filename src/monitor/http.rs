//! An HTTP server whose memory, sockets and threads are bounded, whatever its clients do.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

/// Well below the usual limit of 1,024 open files, which a loader in the same process shares.
const MAX_CONNECTIONS: usize = 128;
const MAX_HEADER_BYTES: usize = 64 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Builds the response to a request, whose body is never read. It may block.
pub type Handler = Arc<dyn Fn(&Parts) -> Response<String> + Send + Sync>;

/// Serves on a background thread until the process ends, and returns the bound address.
pub fn start_server(address: SocketAddr, handler: Handler) -> std::io::Result<SocketAddr> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(MAX_CONNECTIONS).build()?;
    let listener = runtime.block_on(TcpListener::bind(address))?;
    let bound_address = listener.local_addr()?;
    std::thread::Builder::new().spawn(move || runtime.block_on(accept_connections(listener, handler)))?;
    Ok(bound_address)
}

async fn accept_connections(listener: TcpListener, handler: Handler) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                log::warn!("cannot accept an HTTP connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        connections.retain(|connection| !connection.is_finished());
        // Closing the oldest connection, not the newest, keeps idle clients from locking out a health check.
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
        }
        connections.push_back(tokio::spawn(serve_connection(stream, handler.clone())));
        // An aborted task closes its socket only when it is next polled.
        tokio::task::yield_now().await;
    }
}

async fn serve_connection(stream: TcpStream, handler: Handler) {
    let service = service_fn(move |request: Request<Incoming>| {
        let handler = handler.clone();
        let (head, _body) = request.into_parts();
        tokio::task::spawn_blocking(move || handler(&head))
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service);
    match tokio::time::timeout(CONNECTION_TIMEOUT, connection).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => log::debug!("an HTTP connection failed: {error}"),
        Err(timeout) => log::debug!("an HTTP connection was closed: {timeout}"),
    }
}
