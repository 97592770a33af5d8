//! The TDS 7.4 protocol, after Microsoft's [MS-TDS].

mod codec;
mod login;
mod packet;
mod reply;
mod request;
mod request_log;
pub mod tls;

use std::cell::RefCell;
use std::net::TcpStream;
use std::rc::Rc;
use std::sync::Arc;

use openssl::ssl::SslContext;

use crate::error::{Error, Reach, Result};
use crate::exec::Session;
use crate::server::Server;
use packet::Channel;
use reply::Reply;

/// Serves one connection until it ends.
pub fn serve(server: &Arc<Server>, socket: TcpStream, tls: &SslContext) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut channel = Channel::new(socket)?;
    let login =
        login::negotiate(&mut channel, server.options.tls.then_some(tls), server.options.rejects_tls_handshake)?;
    let reply = Rc::new(RefCell::new(Reply::new(channel)));
    let mut session = Session::new(server.clone(), reply.clone())?;
    if !login::admit(&mut session, &reply, &login)? {
        return Ok(());
    }
    let ended = serve_requests(server, &mut session, &reply);
    server.traffic.lock().remove(&session.id);
    ended
}

fn serve_requests(server: &Server, session: &mut Session, reply: &RefCell<Reply>) -> Result<()> {
    loop {
        let message = reply.borrow_mut().channel.receive()?;
        server.traffic.lock().entry(session.id).or_default().read_count += 1;
        match request::run(session, &message) {
            Err(error) if error.number == Error::DISCONNECTED => return Err(error),
            Err(error) if error.reach() == Reach::Connection => {
                session.report(&error)?;
                reply.borrow_mut().finish()?;
                return Err(error);
            }
            Err(error) => session.report(&error)?,
            Ok(()) => {}
        }
        record_usage(server, session, message.data.len(), &mut reply.borrow_mut().channel);
        reply.borrow_mut().finish()?;
        server.traffic.lock().entry(session.id).or_default().write_count += 1;
    }
}

/// Precedes the last packet of the reply, so that a client that has its answer finds it counted.
fn record_usage(server: &Server, session: &mut Session, received_bytes: usize, channel: &mut Channel) {
    let mut usage_by_database = server.usage.lock();
    let usage = usage_by_database.entry(session.database.name.clone()).or_default();
    usage.round_trip_count += 1;
    usage.statement_count += std::mem::take(&mut session.statement_count);
    usage.received_bytes += received_bytes as u64;
    usage.sent_bytes += (std::mem::take(&mut channel.sent_bytes) + channel.pending.len()) as u64;
}
