//! Writes what a session says as TDS tokens.

use super::codec::{WireType, put};
use super::login::VERSION;
use super::packet::Channel;
use crate::error::Result;
use crate::exec::{Client, Done, Event, Scope};
use crate::value::Kind;
use crate::value::collation::to_utf16;

const ENVCHANGE: u8 = 0xe3;

/// UTF-16 text after a count of characters that takes so many bytes.
fn text(value: &str, width: usize) -> Vec<u8> {
    let (mut out, data) = (Vec::new(), to_utf16(value));
    put(&mut out, data.len() / 2, width);
    out.extend(data);
    out
}

pub struct Reply {
    pub channel: Channel,
    columns: Vec<WireType>,
    /// Held back until we know whether more follows it.
    done: Option<Done>,
}

impl Reply {
    pub fn new(channel: Channel) -> Self {
        Self { channel, columns: Vec::new(), done: None }
    }

    /// Ends the message.
    pub fn finish(&mut self) -> Result<()> {
        let done = self.done.take().filter(|done| done.scope != Scope::InProcedure);
        self.write_done(done.unwrap_or_default(), false);
        self.channel.send(true)
    }

    pub fn accept_login(&mut self, packet_size: usize, redirect: Option<u16>) {
        self.token(0xad, &[&[1, 0x74, 0, 0, 4], &text("Microsoft SQL Server", 1), &VERSION]);
        self.token(ENVCHANGE, &[&[4], &text(&packet_size.to_string(), 1), &text("4096", 1)]);
        if let Some(port) = redirect {
            let route = [&[0][..], &port.to_le_bytes(), &text("127.0.0.1", 2)].concat();
            self.token(ENVCHANGE, &[&[20], &(route.len() as u16).to_le_bytes(), &route, &[0, 0]]);
        }
    }

    fn token(&mut self, token: u8, parts: &[&[u8]]) {
        let body = parts.concat();
        self.channel.pending.push(token);
        put(&mut self.channel.pending, body.len(), 2);
        self.channel.pending.extend(body);
    }

    fn message(&mut self, token: u8, number: i32, severity: u8, message: &str) {
        let message: String = message.chars().take(2047).collect();
        let origin = [text("FAKE", 1), text("", 1), vec![1, 0, 0, 0]].concat();
        self.token(token, &[&number.to_le_bytes(), &[1, severity], &text(&message, 2), &origin]);
    }

    fn write_done(&mut self, done: Done, more: bool) {
        let out = &mut self.channel.pending;
        out.push(match done.scope {
            Scope::Batch => 0xfd,
            Scope::Procedure => 0xfe,
            Scope::InProcedure => 0xff,
        });
        let flags = [(more, 1), (done.failed, 2), (done.count.is_some(), 0x10), (done.attention, 0x20)];
        put(out, flags.iter().filter(|flag| flag.0).map(|flag| flag.1).sum(), 2);
        put(out, done.verb as usize, 2);
        put(out, done.count.unwrap_or(0), 8);
    }
}

impl Client for Reply {
    fn send(&mut self, event: Event) -> Result<()> {
        if let Some(done) = self.done.take() {
            self.write_done(done, true);
        }
        let out = &mut self.channel.pending;
        match event {
            Event::Columns(fields) => {
                self.columns = fields.iter().map(|field| WireType::new(field.value.ty, field.value.nullable)).collect();
                out.push(0x81);
                put(out, fields.len(), 2);
                for (field, wire) in fields.iter().zip(&self.columns) {
                    let value = &field.value;
                    put(out, if value.ty.kind == Kind::RowVersion { 0x50 } else { 0 }, 4);
                    let flags =
                        [(value.nullable, 1), (true, 8), (value.identity.is_some(), 0x10), (value.computed, 0x20)];
                    put(out, flags.iter().filter(|flag| flag.0).map(|flag| flag.1).sum(), 2);
                    wire.write_info(out);
                    if value.ty.kind.is_legacy_lob() {
                        out.push(1);
                        out.extend(text("table", 2));
                    }
                    out.extend(text(&field.name, 1));
                }
            }
            Event::Row(row) => {
                // Built aside, so that a value that fails leaves no half row behind.
                let mut token = vec![0xd1];
                self.columns.iter().zip(row).try_for_each(|(wire, value)| wire.write_value(&mut token, value))?;
                out.extend(token);
            }
            Event::Done(done) => self.done = Some(done),
            Event::Error(error) => self.message(0xaa, error.number, error.severity(), &error.message),
            Event::Info(message) => self.message(0xab, 0, 0, message),
            Event::Status(status) => out.extend([0x79].into_iter().chain(status.to_le_bytes())),
            Event::Output(ordinal, argument) => {
                out.push(0xac);
                put(out, ordinal, 2);
                out.extend(text(argument.name.as_deref().unwrap_or(""), 1));
                out.extend([1, 0, 0, 0, 0, 1, 0]);
                let wire = WireType::new(argument.ty, true);
                wire.write_info(out);
                wire.write_value(out, &argument.value)?;
            }
            Event::Database(database) => {
                self.token(ENVCHANGE, &[&[1], &text(&database.name, 1), &[0]]);
                self.token(ENVCHANGE, &[&[7, 5], &database.collation.to_wire(), &[0]]);
            }
            Event::Began(id) => self.token(ENVCHANGE, &[&[8, 8], &id.to_le_bytes(), &[0]]),
            Event::Ended { id, committed } => {
                self.token(ENVCHANGE, &[&[if committed { 9 } else { 10 }, 0, 8], &id.to_le_bytes()]);
            }
        }
        self.channel.send(false)
    }

    fn interrupted(&self) -> bool {
        self.channel.interrupted()
    }

    fn meets_faults(&self) -> bool {
        true
    }
}
