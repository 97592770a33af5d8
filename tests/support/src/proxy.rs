//! A TCP proxy on loopback that can delay traffic, count it, and disconnect at a chosen step.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

/// The state that several proxies share. A step is one write by the client.
#[derive(Default)]
pub struct Faults {
    pub step_count: AtomicI64,
    /// The step at which every connection is closed.
    disconnect_step: AtomicI64,
    /// The server receives that step, and only its reply is lost.
    delivers_last_step: AtomicBool,
    pub has_disconnected: AtomicBool,
    /// While set, new connections are refused.
    pub is_down: AtomicBool,
    stays_down: AtomicBool,
    /// One flag for each connection. Once it is set, the connection discards all traffic.
    hang_flags: Mutex<Vec<Arc<AtomicBool>>>,
    open_streams: Mutex<Vec<TcpStream>>,
}

impl Faults {
    pub fn disconnect_at_step(&self, step: i64, delivers_last_step: bool, stays_down: bool) {
        self.step_count.store(0, SeqCst);
        self.disconnect_step.store(step, SeqCst);
        self.delivers_last_step.store(delivers_last_step, SeqCst);
        self.stays_down.store(stays_down, SeqCst);
        self.has_disconnected.store(false, SeqCst);
        self.is_down.store(false, SeqCst);
    }

    pub fn reset(&self) {
        self.disconnect_at_step(0, false, false);
    }

    /// Makes the open connections discard all traffic from now on, without closing them.
    pub fn hang_connections(&self) {
        for is_hung in self.hang_flags.lock().unwrap().drain(..) {
            is_hung.store(true, SeqCst);
        }
    }

    /// Counts one step, disconnects if it is the chosen one, and returns whether the server receives it.
    fn record_step(&self) -> bool {
        let step = self.step_count.fetch_add(1, SeqCst) + 1;
        if step != self.disconnect_step.load(SeqCst) {
            return true;
        }
        self.is_down.store(self.stays_down.load(SeqCst), SeqCst);
        for stream in self.open_streams.lock().unwrap().drain(..) {
            // The client may have closed it already.
            drop(stream.shutdown(Shutdown::Both));
        }
        self.has_disconnected.store(true, SeqCst);
        self.delivers_last_step.load(SeqCst)
    }
}

/// Returns `url` with the proxy's address in place of the server's, which must be on loopback.
pub fn start_proxy(url: &str, faults: &Arc<Faults>, one_way_delay: Duration) -> String {
    let port: String = url.split_once("127.0.0.1:").unwrap().1.chars().take_while(char::is_ascii_digit).collect();
    let server_address = format!("127.0.0.1:{port}");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_url = url.replace(&server_address, &listener.local_addr().unwrap().to_string());
    let faults = faults.clone();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten().filter(|_| !faults.is_down.load(SeqCst)) {
            let Ok(server) = TcpStream::connect(&server_address) else { continue };
            let is_hung = Arc::new(AtomicBool::new(false));
            faults.hang_flags.lock().unwrap().push(is_hung.clone());
            faults.open_streams.lock().unwrap().push(client.try_clone().unwrap());
            for (input, output, faults) in [(&client, &server, Some(faults.clone())), (&server, &client, None)] {
                let input = input.try_clone().unwrap();
                let output = output.try_clone().unwrap();
                let is_hung = is_hung.clone();
                std::thread::spawn(move || forward_traffic(input, output, faults.as_deref(), &is_hung, one_way_delay));
            }
        }
    });
    proxy_url
}

/// Forwards one direction of a connection. `faults` is given for the direction whose writes count as steps.
fn forward_traffic(
    mut input: TcpStream,
    mut output: TcpStream,
    faults: Option<&Faults>,
    is_hung: &Arc<AtomicBool>,
    delay: Duration,
) {
    output.set_nodelay(true).unwrap();
    let (sender, packets) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    let is_output_hung = is_hung.clone();
    std::thread::spawn(move || {
        for (due_time, packet) in packets {
            std::thread::sleep(due_time.saturating_duration_since(Instant::now()));
            if output.write_all(&packet).is_err() {
                break;
            }
        }
        if !is_output_hung.load(SeqCst) {
            drop(output.shutdown(Shutdown::Write));
        }
    });
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = input.read(&mut buffer) {
        let is_delivered = faults.is_none_or(Faults::record_step) && !is_hung.load(SeqCst);
        if is_delivered && sender.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
            break;
        }
    }
}
