//! Messages, cut into packets.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use crate::error::{Error, Result};
use crate::value::bytes::unsigned;
use crate::value::collation::from_utf16;

pub const BATCH: u8 = 1;
pub const RPC: u8 = 3;
pub const REPLY: u8 = 4;
pub const ATTENTION: u8 = 6;
pub const BULK: u8 = 7;
pub const TRANSACTION: u8 = 14;
pub const LOGIN: u8 = 16;
pub const PRELOGIN: u8 = 18;

const HEADER: usize = 8;
const LAST: u8 = 1;
/// The client gave up on the message while sending it.
pub const IGNORE: u8 = 2;

pub struct Message {
    pub kind: u8,
    pub status: u8,
    pub data: Vec<u8>,
}

pub fn frame(kind: u8, last: bool, data: &[u8]) -> Vec<u8> {
    let [high, low] = ((data.len() + HEADER) as u16).to_be_bytes();
    [&[kind, last.into(), high, low, 0, 0, 1, 0], data].concat()
}

pub fn read_packet(stream: &mut dyn Read) -> io::Result<Message> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header)?;
    let length = usize::from(u16::from_be_bytes([header[2], header[3]]));
    let mut data = vec![0; length.checked_sub(HEADER).ok_or(ErrorKind::InvalidData)?];
    stream.read_exact(&mut data)?;
    Ok(Message { kind: header[0], status: header[1], data })
}

pub trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub struct Channel {
    pub socket: TcpStream,
    /// The socket, or TLS over it.
    pub stream: Box<dyn Stream>,
    pub packet_size: usize,
    /// Reply bytes that do not fill a packet yet.
    pub pending: Vec<u8>,
    pub sent_bytes: usize,
}

impl Channel {
    pub fn new(socket: TcpStream) -> Result<Self> {
        Ok(Self {
            stream: Box::new(socket.try_clone()?),
            socket,
            packet_size: 4096,
            pending: Vec::new(),
            sent_bytes: 0,
        })
    }

    pub fn receive(&mut self) -> Result<Message> {
        let mut message = read_packet(&mut self.stream)?;
        while message.status & LAST == 0 {
            let next = read_packet(&mut self.stream)?;
            if next.kind != message.kind {
                // An attention may cut a message short.
                message = next;
                continue;
            }
            message.status |= next.status;
            message.data.extend(next.data);
        }
        Ok(message)
    }

    /// Sends the packets that are full, and if the message ends here, the rest as well.
    pub fn send(&mut self, end: bool) -> Result<()> {
        let room = self.packet_size - HEADER;
        let full = self.pending.len().saturating_sub(1) / room * room;
        for chunk in self.pending[..full].chunks(room) {
            self.stream.write_all(&frame(REPLY, false, chunk))?;
        }
        self.pending.drain(..full);
        self.sent_bytes += full;
        if end {
            self.stream.write_all(&frame(REPLY, true, &std::mem::take(&mut self.pending)))?;
        }
        Ok(())
    }

    /// Whether the client has spoken out of turn or gone: either way it wants no more of this reply.
    pub fn interrupted(&self) -> bool {
        let peeked = self.socket.set_nonblocking(true).and_then(|()| self.socket.peek(&mut [0]));
        let quiet = peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.socket.set_nonblocking(false).is_err() || !quiet
    }
}

/// Reads the fields of a message.
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| Error::protocol("the message ends early"))
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    /// A little-endian number of so many bytes.
    pub fn number(&mut self, width: usize) -> Result<usize> {
        Ok(unsigned(self.bytes(width)?) as usize)
    }

    /// UTF-16 text after a count of characters that takes so many bytes.
    pub fn text(&mut self, width: usize) -> Result<String> {
        let count = self.number(width)?;
        Ok(from_utf16(self.bytes(count * 2)?))
    }
}
