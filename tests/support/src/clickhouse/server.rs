//! Temporary ClickHouse servers: the engine that chdb embeds, behind ClickHouse's own HTTP and TCP handlers.

use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use crate::find_free_port;
use crate::python::build_script_command;
use crate::requirements::CHDB;

/// The password of every `User`.
pub const PASSWORD: &str = "change-me";
const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);

/// chdb has no writable access storage, so users are part of the configuration.
pub struct User {
    pub name: String,
    /// Each as `PRIVILEGE ON OBJECT`.
    pub rights: Vec<String>,
    /// The content of the user's settings profile, as XML.
    pub profile: String,
}

pub struct Server {
    /// Logs in as `default`, which has every right.
    pub url: String,
    /// The url of each shard itself, which bypasses the cluster's proxy.
    pub shard_urls: Vec<String>,
    /// Each exits when its standard input closes, however this process ends.
    processes: Vec<Child>,
}

struct Ports {
    http: u16,
    tcp: u16,
}

impl Server {
    /// Starts one server, or two shards and their proxy if `cluster` is given.
    pub fn start(cluster: Option<&str>, users: &[User]) -> Self {
        CHDB.require();
        let shard_count = if cluster.is_some() { 2 } else { 1 };
        let shards: Vec<_> =
            (0..shard_count).map(|_| Ports { http: find_free_port(), tcp: find_free_port() }).collect();
        let remote_servers = cluster.map(|name| format_cluster(name, &shards)).unwrap_or_default();
        let mut processes = Vec::new();
        for ports in &shards {
            // Every insert is synced, which costs nothing in memory.
            let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap().keep();
            std::fs::write(directory.join("config.xml"), format_config(ports, &remote_servers, users)).unwrap();
            processes.push(spawn_script("server.py", &[directory.display().to_string()]));
        }
        let mut http_ports: Vec<_> = shards.iter().map(|ports| ports.http).collect();
        let shard_urls = http_ports.iter().copied().map(format_url).collect();
        if cluster.is_some() {
            http_ports.push(find_free_port());
            let arguments: Vec<_> = http_ports.iter().map(u16::to_string).collect();
            processes.push(spawn_script("cluster_proxy.py", &arguments));
        }
        for (process, port) in processes.iter_mut().zip(&http_ports) {
            wait_until_listening(process, *port);
        }
        Self { url: format_url(*http_ports.last().unwrap()), shard_urls, processes }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Waiting closes the standard input first.
        for process in &mut self.processes {
            process.wait().unwrap();
        }
    }
}

fn format_url(port: u16) -> String {
    format!("clickhouse://127.0.0.1:{port}")
}

fn format_cluster(name: &str, shards: &[Ports]) -> String {
    let format_shard =
        |ports: &Ports| format!("<shard><replica><host>127.0.0.1</host><port>{}</port></replica></shard>", ports.tcp);
    format!("<{name}>{}</{name}>", shards.iter().map(format_shard).collect::<String>())
}

fn format_config(ports: &Ports, remote_servers: &str, users: &[User]) -> String {
    let mut profiles = String::new();
    let mut logins = String::new();
    for User { name, rights, profile } in users {
        let grants: String = rights.iter().map(|right| format!("<query>GRANT {right}</query>")).collect();
        profiles += &format!("<{name}>{profile}</{name}>");
        logins += &format!(
            "<{name}><password>{PASSWORD}</password><profile>{name}</profile><grants>{grants}</grants></{name}>"
        );
    }
    let Ports { http, tcp } = ports;
    format!(
        "<clickhouse>
            <listen_host>127.0.0.1</listen_host>
            <http_port>{http}</http_port>
            <tcp_port>{tcp}</tcp_port>
            <remote_servers>{remote_servers}</remote_servers>
            <access_control_improvements>
                <table_engines_require_grant>true</table_engines_require_grant>
            </access_control_improvements>
            <users_config>config.xml</users_config>
            <profiles><default/>{profiles}</profiles>
            <users><default><password/></default>{logins}</users>
        </clickhouse>"
    )
}

fn spawn_script(name: &str, arguments: &[String]) -> Child {
    build_script_command(&format!("clickhouse/{name}")).args(arguments).stdin(Stdio::piped()).spawn().unwrap()
}

fn wait_until_listening(process: &mut Child, port: u16) {
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    while TcpStream::connect(("127.0.0.1", port)).is_err() {
        assert_eq!(process.try_wait().unwrap(), None, "the process for port {port} exited");
        assert!(Instant::now() < deadline, "nothing listens on port {port} after {STARTUP_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
