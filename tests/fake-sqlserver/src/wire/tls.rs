//! A self-signed certificate, and the TLS handshake that TDS wraps in its own packets.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use openssl::asn1::Asn1Time;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{Ssl, SslContext, SslMethod, SslStream, SslVersion};
use openssl::x509::extension::SubjectAlternativeName;
use openssl::x509::{X509, X509Name};

use super::packet::{PRELOGIN, frame, read_packet};
use crate::error::{Error, Result};

/// A context for `localhost` and `127.0.0.1`, and its certificate as PEM.
pub fn self_signed() -> Result<(SslContext, Vec<u8>)> {
    let key = PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?)?)?;
    let mut name = X509Name::builder()?;
    name.append_entry_by_nid(Nid::COMMONNAME, "localhost")?;
    let name = name.build();
    let mut certificate = X509::builder()?;
    certificate.set_version(2)?;
    certificate.set_subject_name(&name)?;
    certificate.set_issuer_name(&name)?;
    certificate.set_pubkey(&key)?;
    certificate.set_not_before(&*Asn1Time::from_unix(0)?)?;
    certificate.set_not_after(&*Asn1Time::days_from_now(30)?)?;
    let names = SubjectAlternativeName::new()
        .dns("localhost")
        .ip("127.0.0.1")
        .build(&certificate.x509v3_context(None, None))?;
    certificate.append_extension(names)?;
    certificate.sign(&key, MessageDigest::sha256())?;
    let certificate = certificate.build();

    let mut context = SslContext::builder(SslMethod::tls_server())?;
    context.set_max_proto_version(Some(SslVersion::TLS1_2))?;
    context.set_certificate(&certificate)?;
    context.set_private_key(&key)?;
    Ok((context.build(), certificate.to_pem()?))
}

pub fn accept(context: &SslContext, socket: TcpStream) -> Result<SslStream<Tunnel>> {
    let tunnel = Tunnel { socket, handshaking: true, unread: io::Cursor::default() };
    let mut stream = SslStream::new(Ssl::new(context)?, tunnel)?;
    stream.accept().map_err(|error| Error::new(Error::DISCONNECTED, error.to_string()))?;
    stream.get_mut().handshaking = false;
    Ok(stream)
}

pub struct Tunnel {
    socket: TcpStream,
    handshaking: bool,
    unread: io::Cursor<Vec<u8>>,
}

impl Read for Tunnel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.handshaking {
            return self.socket.read(buffer);
        }
        while self.unread.position() == self.unread.get_ref().len() as u64 {
            self.unread = io::Cursor::new(read_packet(&mut self.socket)?.data);
        }
        self.unread.read(buffer)
    }
}

impl Write for Tunnel {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if !self.handshaking {
            return self.socket.write(data);
        }
        self.socket.write_all(&frame(PRELOGIN, true, data))?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.flush()
    }
}
