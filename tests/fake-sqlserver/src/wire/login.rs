//! PRELOGIN, encryption and LOGIN7.

use std::cell::RefCell;

use openssl::ssl::SslContext;

use super::packet::{Channel, Fields, LOGIN, PRELOGIN};
use super::reply::Reply;
use super::tls;
use crate::error::{Error, Result, fail};
use crate::exec::Session;
use crate::faults::{Fault, Point};
use crate::value::collation::from_utf16;

const ENCRYPT_OFF: u8 = 0;
const ENCRYPT_ON: u8 = 1;
const ENCRYPT_NOT_SUPPORTED: u8 = 2;
/// SQL Server 2012 SP4: 11.0.7001.
pub const VERSION: [u8; 4] = [11, 0, 0x1b, 0x59];

pub struct Login {
    user: String,
    password: String,
    access_token: Option<String>,
    application: String,
    database: String,
    packet_size: usize,
}

fn receive(channel: &mut Channel, kind: u8) -> Result<Vec<u8>> {
    let message = channel.receive()?;
    if message.kind == kind { Ok(message.data) } else { Err(Error::protocol("a message out of turn")) }
}

fn wanted_encryption(prelogin: &[u8]) -> Option<u8> {
    let option =
        prelogin.as_chunks::<5>().0.iter().take_while(|option| option[0] != 0xff).find(|option| option[0] == 1)?;
    prelogin.get(usize::from(u16::from_be_bytes([option[1], option[2]]))).copied()
}

/// The token in the FEDAUTH feature of a LOGIN7 message, if it has one.
fn parse_access_token(login: &[u8]) -> Result<Option<String>> {
    const HAS_EXTENSION: u8 = 0x10;
    const FEDAUTH: u8 = 0x02;
    const TERMINATOR: u8 = 0xff;
    let from = |offset: usize| Fields(login.get(offset..).unwrap_or_default());
    if from(27).byte()? & HAS_EXTENSION == 0 {
        return Ok(None);
    }
    let mut features = from(from(from(56).number(2)?).number(4)?);
    loop {
        let feature_id = features.byte()?;
        if feature_id == TERMINATOR {
            return Ok(None);
        }
        let length = features.number(4)?;
        let mut data = Fields(features.bytes(length)?);
        if feature_id == FEDAUTH {
            let (_options, token_length) = (data.byte()?, data.number(4)?);
            return Ok(Some(from_utf16(data.bytes(token_length)?)));
        }
    }
}

pub fn negotiate(channel: &mut Channel, context: Option<&SslContext>, rejects_handshake: bool) -> Result<Login> {
    let encryption = match (wanted_encryption(&receive(channel, PRELOGIN)?), context) {
        (None | Some(ENCRYPT_NOT_SUPPORTED), _) | (_, None) => ENCRYPT_NOT_SUPPORTED,
        (Some(ENCRYPT_OFF), _) => ENCRYPT_OFF,
        _ => ENCRYPT_ON,
    };
    // Version, encryption, instance and MARS, each with its offset and length; then their values.
    channel.pending.extend([0, 0, 21, 0, 6, 1, 0, 27, 0, 1, 2, 0, 28, 0, 1, 4, 0, 29, 0, 1, 0xff]);
    channel.pending.extend(VERSION.into_iter().chain([0, 0, encryption, 0, 0]));
    channel.send(true)?;
    if rejects_handshake {
        receive(channel, PRELOGIN)?;
        fail!(Error::DISCONNECTED, "The client and the server have no TLS version in common.");
    }
    if let Some(context) = context.filter(|_| encryption != ENCRYPT_NOT_SUPPORTED) {
        channel.stream = Box::new(tls::accept(context, channel.socket.try_clone()?)?);
    }
    let login = receive(channel, LOGIN)?;
    if encryption == ENCRYPT_OFF {
        // Only the login itself was to be encrypted.
        channel.stream = Box::new(channel.socket.try_clone()?);
    }
    let from = |offset: usize| Fields(login.get(offset..).unwrap_or_default());
    let field = |at: usize| from(from(at).number(2)?).bytes(from(at + 2).number(2)? * 2);
    let password: Vec<u8> = field(44)?.iter().map(|byte| (byte ^ 0xa5).rotate_left(4)).collect();
    Ok(Login {
        user: from_utf16(field(40)?),
        password: from_utf16(&password),
        access_token: parse_access_token(&login)?,
        application: from_utf16(field(48)?),
        database: from_utf16(field(68)?),
        packet_size: from(8).number(4)?.clamp(512, 32_767),
    })
}

/// Answers the login, and says whether the session goes on.
pub fn admit(session: &mut Session, reply: &RefCell<Reply>, login: &Login) -> Result<bool> {
    let outcome = enter(session, login);
    match &outcome {
        Ok(redirect) => reply.borrow_mut().accept_login(login.packet_size, *redirect),
        Err(error) if error.number == Error::DISCONNECTED => return Ok(false),
        Err(error) => session.report(error)?,
    }
    reply.borrow_mut().finish()?;
    reply.borrow_mut().channel.packet_size = login.packet_size;
    Ok(outcome == Ok(None))
}

/// Returns the port that the client is sent on to, if any.
fn enter(session: &mut Session, login: &Login) -> Result<Option<u16>> {
    let name = if login.database.is_empty() { "master" } else { &login.database };
    let diverted = session.fire(Point::Login, name)?;
    if let Some(Fault::Redirect(port)) = diverted {
        session.enter(session.database.clone())?;
        return Ok(Some(port));
    }
    let authenticated = match &login.access_token {
        Some(token) => session.server.access_tokens.lock().get(token).cloned(),
        None => {
            let is_valid = session.server.logins.lock().get(&login.user.to_lowercase()) == Some(&login.password);
            is_valid.then(|| login.user.clone())
        }
    };
    let Some(user) = &authenticated else { fail!(18456, "Login failed for user '{}'.", login.user) };
    session.login.clone_from(user);
    session.application.clone_from(&login.application);
    match session.server.database(name) {
        Ok(database) if session.server.allows(user, "CONNECT", &[name]) => session.enter(database)?,
        _ => fail!(4060, "Cannot open database \"{name}\" requested by the login. The login failed."),
    }
    Ok(None)
}
