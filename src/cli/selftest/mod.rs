//! `nightload selftest`: loads sample tables between two scratch databases of a SQL Server.
//!
//! Invariant: it writes only to the databases that it creates, and changes no server setting.

mod scenario;

use std::path::Path;

use nightload_connectors::REGISTRY;
use nightload_connectors::sqlserver::client::{SqlServer, accepts, get_setting_separator, parse_options};
use nightload_core::connector::ConnectionString;
use nightload_core::{Error, Result};
use nightload_engine::commands::admin::teardown;
use nightload_engine::config::Package;
use serde::Serialize;

use self::scenario::{STEPS, Scenario};
use super::output::escape_control_characters;
use super::{CommandStatus, GlobalOptions, install_signal_handler};

/// Test nightload on your own SQL Server, in two scratch databases
#[derive(clap::Args)]
#[command(after_help = "\
Creates and drops two databases named nightload_selftest_…, and exits with 4 if a step fails.

Example:
  nightload selftest --server 'sqlserver://db1?IntegratedSecurity=true'")]
pub struct Args {
    /// A login that may create databases and turn CDC on, and no database
    #[arg(long, value_name = "URL")]
    server: String,
    /// Use Change Tracking throughout, for an edition without CDC
    #[arg(long)]
    without_cdc: bool,
}

#[derive(Serialize)]
struct StepResult {
    step: &'static str,
    error: Option<String>,
}

pub fn run(options: &GlobalOptions, args: Args) -> Result<CommandStatus> {
    let connection_string = parse_server_url(&args.server)?;
    let mut server = SqlServer::connect(&connection_string)?;
    install_signal_handler()?;
    let prefix = format!("nightload_selftest_{:08x}", fastrand::u32(..));
    let names = ["source", "warehouse"].map(|role| format!("{prefix}_{role}"));
    let separator = get_setting_separator(&connection_string);
    let urls = names.each_ref().map(|name| format!("{}{separator}database={name}", args.server.trim()));
    let package = build_package(&urls, args.without_cdc)?;

    let mut results = Vec::new();
    let mut record = |step, result: Result<()>| {
        results.push(StepResult { step, error: result.as_ref().err().map(Error::to_string) });
        result.is_ok()
    };
    let created = names.iter().try_for_each(|name| server.client.execute(&format!("CREATE DATABASE {name}")));
    if record("create the databases", created) {
        match Scenario::open(&package, &urls) {
            Ok(mut scenario) => {
                let has_passed = STEPS.iter().all(|(step, run_step)| record(step, run_step(&mut scenario)));
                log::info!("the scenario {}; removing its databases", if has_passed { "passed" } else { "failed" });
                // This also removes the Agent jobs.
                record("remove capture", teardown(&package, None, None).map(drop));
            }
            Err(error) => drop(record("connect to the databases", Err(error))),
        }
    }
    let dropped = names.each_ref().map(|name| drop_database(&mut server, name));
    record("drop the databases", dropped.into_iter().collect());

    let has_passed = results.iter().all(|result| result.error.is_none());
    let version = server.version.map(|number| number.to_string()).join(".");
    let object = serde_json::json!({ "package": package.name, "ok": has_passed, "version": version, "steps": results });
    options.output().print(&object, || {
        format!("SQL Server {version}\n{}", results.iter().map(format_result).collect::<String>())
    })?;
    Ok(CommandStatus::from_check(has_passed))
}

fn parse_server_url(url: &str) -> Result<ConnectionString> {
    let connection_string = ConnectionString::new(url, Path::new(""))?;
    if !accepts(connection_string.text()) {
        return Err(Error::setup("--server does not name a SQL Server", "write sqlserver://user:password@host"));
    }
    if !parse_options(&connection_string)?.context.database.is_empty() {
        return Err(Error::setup("--server names a database", "remove it; the test creates its own"));
    }
    Ok(connection_string)
}

/// The package stays in memory, since its URLs may hold a password.
fn build_package([source_url, warehouse_url]: &[String; 2], without_cdc: bool) -> Result<Package> {
    let [source_url, warehouse_url] = [source_url, warehouse_url].map(|url| toml::Value::from(url.as_str()));
    let capture = if without_cdc { "tracking" } else { "cdc" };
    let text = format!(
        "name = 'selftest'\nsource.url = {source_url}\nwarehouse.url = {warehouse_url}\ndefaults.capture = '{capture}'\n{}",
        include_str!("tables.toml")
    );
    Package::parse(text, Path::new("selftest.toml"), REGISTRY)
}

fn drop_database(server: &mut SqlServer, name: &str) -> Result<()> {
    // Sessions that were just closed may linger. Azure ends them by itself.
    let disconnect = match server.is_azure() {
        true => String::new(),
        false => format!("ALTER DATABASE {name} SET SINGLE_USER WITH ROLLBACK IMMEDIATE;"),
    };
    let mut drop_if_present = || -> Result<()> {
        if server.client.query(&format!("SELECT 1 FROM sys.databases WHERE name = N'{name}'"))?.is_empty() {
            return Ok(());
        }
        server.client.execute(&format!("{disconnect}DROP DATABASE {name}"))
    };
    drop_if_present().map_err(|error| error.add_context(name))
}

fn format_result(result: &StepResult) -> String {
    let Some(error) = &result.error else { return format!("ok    {}\n", result.step) };
    let lines: String = error.lines().map(|line| format!("      {}\n", escape_control_characters(line))).collect();
    format!("FAIL  {}\n{lines}", result.step)
}
