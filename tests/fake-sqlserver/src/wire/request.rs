//! Reads each kind of request and hands it to the session.

use super::codec::WireType;
use super::packet::{ATTENTION, BATCH, BULK, Fields, IGNORE, Message, RPC, TRANSACTION};
use super::request_log::record_request;
use crate::error::{Error, Result, fail};
use crate::exec::{Argument, Done, Event, Session};
use crate::parse::ast::Name;
use crate::value::collation::from_utf16;

const SP_EXECUTESQL: usize = 10;
const RESET_CONNECTION: u8 = 0x18;

pub fn run(session: &mut Session, message: &Message) -> Result<()> {
    let mut fields = Fields(&message.data);
    if message.status & IGNORE != 0 {
        return Ok(());
    }
    if message.status & RESET_CONNECTION != 0 {
        return Err(Error::not_modelled("resetting a connection"));
    }
    if matches!(message.kind, BATCH | RPC | TRANSACTION) {
        let headers = fields.number(4)?;
        fields.bytes(headers.saturating_sub(4))?;
    }
    session.quiet = message.kind == TRANSACTION;
    match message.kind {
        BATCH => batch(session, &from_utf16(fields.0)),
        RPC => call(session, fields),
        TRANSACTION => batch(session, &transaction_request(fields)?),
        BULK => bulk(session, fields),
        ATTENTION => session.send(Event::Done(Done { attention: true, ..Done::default() })),
        kind => Err(Error::protocol(format!("message type {kind}"))),
    }
}

fn batch(session: &mut Session, sql: &str) -> Result<()> {
    record_request(session, sql.into())?;
    session.run_batch(sql)
}

fn call(session: &mut Session, mut fields: Fields) -> Result<()> {
    let name = match fields.0.starts_with(&[0xff, 0xff]) {
        true if fields.number(4)? >> 16 == SP_EXECUTESQL => "sp_executesql".into(),
        true => return Err(Error::not_modelled("prepared statements and cursors")),
        false => fields.text(2)?,
    };
    fields.bytes(2)?;
    let mut arguments = Vec::new();
    while !fields.0.is_empty() {
        let name = Some(fields.text(1)?).filter(|name| !name.is_empty());
        let output = fields.byte()? & 1 != 0;
        let wire = WireType::read_info(&mut fields)?;
        arguments.push(Argument { name, output, ty: wire.ty, value: wire.read_value(&mut fields, false)? });
    }
    if arguments.len() > 2100 {
        fail!(8003, "The incoming request has too many parameters. The server supports a maximum of 2100 parameters.");
    }
    let text = match arguments.first().map(|first| &first.value) {
        Some(crate::value::Value::Text(sql)) if name.ends_with("sp_executesql") => sql.clone(),
        _ => format!("EXEC {name}"),
    };
    record_request(session, text)?;
    session.run_call(&Name::parse(&name), arguments)
}

/// The T-SQL that does what a transaction manager request asks.
fn transaction_request(mut fields: Fields) -> Result<String> {
    let name = |fields: &mut Fields| {
        let bytes = fields.number(1)?;
        let name = from_utf16(fields.bytes(bytes)?);
        Ok::<_, Error>(if name.is_empty() { name } else { format!(" [{}]", name.replace(']', "]]")) })
    };
    let begin = |fields: &mut Fields| {
        let levels = ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE", "SNAPSHOT"];
        let level = levels.get(fields.number(1)?.wrapping_sub(1));
        let set = level.map(|level| format!("SET TRANSACTION ISOLATION LEVEL {level}; "));
        Ok::<_, Error>(set.unwrap_or_default() + "BEGIN TRANSACTION")
    };
    match fields.number(2)? {
        5 => begin(&mut fields),
        request @ (7 | 8) => {
            let end = format!("{} TRANSACTION{}", if request == 7 { "COMMIT" } else { "ROLLBACK" }, name(&mut fields)?);
            Ok(if fields.byte()? == 0 { end } else { format!("{end}; {}", begin(&mut fields)?) })
        }
        9 => Ok(format!("SAVE TRANSACTION{}", name(&mut fields)?)),
        _ => Err(Error::not_modelled("distributed transactions")),
    }
}

fn bulk(session: &mut Session, mut fields: Fields) -> Result<()> {
    if fields.byte()? != 0x81 {
        return Err(Error::protocol("bulk data without column metadata"));
    }
    let mut columns = Vec::new();
    for _ in 0..fields.number(2)? {
        fields.bytes(6)?;
        let wire = WireType::read_info(&mut fields)?;
        if wire.ty.kind.is_legacy_lob() {
            fields.text(2)?;
        }
        fields.text(1)?;
        columns.push(wire);
    }
    let mut rows = Vec::new();
    loop {
        match fields.byte()? {
            0xd1 => rows.push(columns.iter().map(|wire| wire.read_value(&mut fields, true)).collect::<Result<_>>()?),
            0xfd => break,
            token => return Err(Error::protocol(format!("token 0x{token:02X} in bulk data"))),
        }
    }
    session.run_bulk(&columns.iter().map(|wire| wire.ty).collect::<Vec<_>>(), rows)
}
