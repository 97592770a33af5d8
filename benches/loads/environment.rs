//! Two PostgreSQL servers, the shop, and packages to time on them.

use std::path::PathBuf;
use std::process::Command;

use nightload_core::model::name::build_slug;
use nightload_core::sql::join_list;
use test_support::postgres::{Server, find_program};

use crate::Options;
use crate::report::{Timing, time_command};

const SETTINGS: &str = "shared_buffers = '2GB'\nmax_wal_size = '8GB'\nmax_slot_wal_keep_size = '30GB'\n\
    wal_retrieve_retry_interval = '50ms'\nclient_min_messages = warning";

const EVICT_TABLE_FILES: &str = r"find data/base -size +1M -exec dd if={} iflag=nocache count=0 status=none \;";

/// The shop's tables and their keys, largest first.
pub const TABLES: [(&str, &str); 5] = [
    ("order_lines", "order_id, line_no"),
    ("orders", "order_id"),
    ("customers", "customer_id"),
    ("products", "product_id"),
    ("regions", "region_id"),
];

pub struct Environment {
    pub options: Options,
    pub source: Server,
    pub warehouse: Server,
    pub directory: tempfile::TempDir,
}

pub fn build_psql_command(url: &str) -> Command {
    let mut command = Command::new(find_program("psql"));
    command.args(["-XqAt", "-v", "ON_ERROR_STOP=1", url]);
    command
}

pub fn capture_output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub fn query_text(url: &str, sql: &str) -> String {
    capture_output(build_psql_command(url).args(["-c", sql]))
}

pub fn qualify_columns(alias: &str, columns: &str) -> String {
    join_list(columns.split(", "), |column| format!("{alias}.{column}"))
}

/// A `[[table]]` for each name, with the same settings.
pub fn format_copy_tables<'a>(tables: impl IntoIterator<Item = &'a str>, settings: &str) -> String {
    tables.into_iter().map(|table| format!("[[table]]\nsource = '{table}'\n{settings}\n")).collect()
}

pub fn format_shop_tables(settings: &str) -> String {
    format_copy_tables(TABLES.map(|(table, _)| table), settings)
}

impl Environment {
    pub fn start(options: Options) -> Self {
        let small_cache = if options.cold_warehouse { "shared_buffers = '32MB'" } else { "" };
        let (source, warehouse) = (Server::start(SETTINGS), Server::start(&format!("{SETTINGS}\n{small_cache}")));
        Self { options, source, warehouse, directory: tempfile::tempdir().unwrap() }
    }

    pub fn is_selected(&self, name: &str) -> bool {
        !self.options.skip.iter().any(|skipped| name.contains(skipped))
    }

    pub fn create_shop_database(&self, scale: f64) -> String {
        let url = self.source.create_database(&format!("shop_{:08x}", fastrand::u32(..)));
        self.run_workload_script(&url, "shop", scale, 0);
        query_text(&url, "VACUUM (FREEZE, ANALYZE)");
        url
    }

    pub fn run_workload_script(&self, url: &str, script: &str, scale: f64, day: u32) {
        let file = self.options.workload.join(script).with_extension("sql");
        capture_output(
            build_psql_command(url)
                .args(["-v", &format!("scale={scale}"), "-v", &format!("day={day}"), "-f"])
                .arg(file),
        );
    }

    /// Makes a warehouse database of this name anew.
    pub fn recreate_warehouse(&self, name: &str) -> String {
        let name = build_slug(name);
        self.warehouse.drop_database(&name).unwrap();
        self.warehouse.create_database(&name)
    }

    /// Copies the source database at `template_url`, in place of the last copy.
    pub fn recreate_source_from(&self, template_url: &str) -> String {
        let template = query_text(template_url, "SELECT current_database()");
        self.source.drop_database("source").unwrap();
        query_text(
            &self.source.url("postgres"),
            &format!("CREATE DATABASE source TEMPLATE {template} STRATEGY FILE_COPY"),
        );
        self.source.url("source")
    }

    /// Gives every contender the same start: its tables cached, and nothing left for either server to write.
    pub fn warm_up(&self, url: &str) {
        if url.starts_with("postgres") {
            query_text(
                url,
                "CREATE EXTENSION IF NOT EXISTS pg_prewarm SCHEMA pg_catalog;
                 SELECT sum(pg_prewarm(oid)) FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'i')",
            );
        }
        for server in [&self.source, &self.warehouse] {
            query_text(&server.url("postgres"), "CHECKPOINT");
        }
        capture_output(&mut Command::new("sync"));
        if self.options.cold_warehouse {
            self.warehouse.run_shell_script(EVICT_TABLE_FILES);
        }
    }

    pub fn create_package(&self, name: &str, source: &str, warehouse: &str, tables: &str) -> Package<'_> {
        let file = self.directory.path().join(format!("{:08x}.toml", fastrand::u32(..)));
        let text = format!("name = 'bench'\n[source]\nurl = '{source}'\n[warehouse]\nurl = '{warehouse}'\n{tables}");
        std::fs::write(&file, text).unwrap();
        Package {
            environment: self,
            name: name.to_owned(),
            file,
            source: source.to_owned(),
            warehouse: warehouse.to_owned(),
        }
    }

    /// Frees the disk for the next suite.
    pub fn clear(&self) {
        for server in [&self.source, &self.warehouse] {
            let url = server.url("postgres");
            query_text(&url, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots");
            for name in
                query_text(&url, "SELECT datname FROM pg_database WHERE datname !~ '^(postgres|template)'").lines()
            {
                server.drop_database(name).unwrap();
            }
        }
    }
}

pub struct Package<'a> {
    environment: &'a Environment,
    pub name: String,
    file: PathBuf,
    source: String,
    pub warehouse: String,
}

impl Package<'_> {
    /// Fails unless the command succeeds.
    pub fn time(&self, arguments: &str) -> Timing {
        time_command(
            Command::new(&self.environment.options.nightload).args(arguments.split(' ')).arg("-c").arg(&self.file),
        )
    }

    pub fn first_load(&self) -> Timing {
        self.environment.warm_up(&self.source);
        let timing = self.time("run");
        if self.warehouse.starts_with("postgres") {
            query_text(&self.warehouse, "VACUUM ANALYZE");
        }
        timing
    }

    pub fn catch_up(&self) -> Timing {
        self.environment.warm_up(&self.warehouse);
        self.time("run")
    }
}
