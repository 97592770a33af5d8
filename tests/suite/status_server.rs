//! A running `nightload serve`, and requests to it.

use std::io::{Read, Write};
use std::net::TcpStream;

use test_support::find_free_port;

use crate::fixture::{RunningProcess, TestFixture, wait_until};

pub struct StatusServer {
    pub process: RunningProcess,
    pub port: u16,
}

impl StatusServer {
    pub fn start(fixture: &TestFixture, command: &str) -> Self {
        let port = find_free_port();
        Self::wait_until_listening(fixture.spawn(&format!("{command} --listen {port}")), port)
    }

    pub fn wait_until_listening(mut process: RunningProcess, port: u16) -> Self {
        wait_until("it listens", || process.has_ended() || TcpStream::connect(("127.0.0.1", port)).is_ok());
        assert!(!process.has_ended(), "{:?}", process.wait());
        Self { process, port }
    }

    /// The code, the head and the body of the response.
    pub fn send_request(&self, request: &str, host: &str) -> (u16, String, String) {
        let (mut stream, mut response) = (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), String::new());
        stream.write_all(format!("{request} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), head.to_owned(), body.to_owned())
    }

    pub fn get(&self, path: &str) -> String {
        self.send_request(&format!("GET {path}"), "localhost").2
    }

    #[track_caller]
    pub fn wait_for_health(&self, code: u16, word: &str) {
        wait_until(&format!("health is {word}"), || {
            let (actual, _, body) = self.send_request("GET /healthz", "localhost");
            (actual, body.trim()) == (code, word)
        });
    }

    #[track_caller]
    pub fn wait_for_metric(&self, line: &str) -> String {
        let mut metrics = String::new();
        wait_until(&format!("the metrics have {line}"), || {
            metrics = self.get("/metrics");
            metrics.lines().any(|actual| actual == line)
        });
        metrics
    }
}
