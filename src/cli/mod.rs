//! The command line: each command parses its arguments, calls the library and prints.

mod changes;
mod check;
mod cleanup;
#[cfg(feature = "sqlite")]
mod demo;
mod explain;
mod generate;
mod history;
#[cfg(feature = "sqlserver")]
mod import_ssis;
mod init;
mod logging;
mod output;
mod package_file;
mod rejects;
mod reload;
mod run;
#[cfg(feature = "sqlserver")]
mod selftest;
mod serve;
#[cfg(windows)]
mod service;
mod setup;
mod status;
mod teardown;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};
use nightload_connectors::REGISTRY;
use nightload_core::cancellation::request_cancellation;
use nightload_core::{Error, Result};
use nightload_engine::config::Package;

use self::output::Output;

const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  failed, safe to retry
  2  wrong usage, file or set-up
  3  gap, needs `reload`
  4  check, verify or status --max-lag said no
  5  another process is loading this package";
const DEMO_HINT: &str = if cfg!(feature = "sqlite") { "\n\nTry `nightload demo` first." } else { "" };

/// Keeps a data warehouse in step with its source by change data capture
#[derive(Parser)]
#[command(name = "nightload", version, after_help = format!("{EXIT_CODES}{DEMO_HINT}"))]
struct Cli {
    #[command(flatten)]
    options: GlobalOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Clone, clap::Args)]
struct GlobalOptions {
    /// The package file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "nightload.toml", display_order = 90)]
    config: PathBuf,
    /// Print the result as one JSON object
    #[arg(long, global = true, display_order = 91)]
    json: bool,
    /// The form of the log on standard error
    #[arg(long, global = true, value_enum, default_value = "text", display_order = 92)]
    log_format: logging::Format,
    /// Append the log to this file instead
    #[arg(long, global = true, value_name = "FILE", display_order = 93)]
    log_file: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    #[cfg(feature = "sqlite")]
    Demo(demo::Args),
    Init(init::Args),
    Setup(setup::Args),
    Check(check::Args),
    Explain(explain::Args),
    Run(run::Args),
    /// Do as `run` does, as a Windows service
    #[cfg(windows)]
    Service(run::Args),
    Reload(reload::Args),
    Changes(changes::Args),
    Status(status::Args),
    History(history::Args),
    Rejects(rejects::Args),
    Verify(verify::Args),
    Cleanup(cleanup::Args),
    Serve(serve::Args),
    #[cfg(feature = "sqlserver")]
    ImportSsis(import_ssis::Args),
    #[cfg(feature = "sqlserver")]
    Selftest(selftest::Args),
    Teardown(teardown::Args),
    Generate(generate::Args),
}

/// The exit code of a command that returned no error.
#[derive(Debug, Clone, Copy, PartialEq)]
enum CommandStatus {
    Success = 0,
    SourceDown = 1,
    InvalidFile = 2,
    Gap = 3,
    CheckFailed = 4,
}

impl CommandStatus {
    fn from_check(has_passed: bool) -> Self {
        if has_passed { Self::Success } else { Self::CheckFailed }
    }
}

impl GlobalOptions {
    fn read_package(&self) -> Result<Package> {
        Package::read(&self.config, REGISTRY)
    }

    fn output(&self) -> Output {
        Output { json: self.json }
    }
}

/// How long a shutdown waits for a slow or blocked statement.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// The first Ctrl-C or SIGTERM requests cancellation. A second exits at once, which is safe too.
fn install_signal_handler() -> Result<()> {
    let on_signal = || {
        if request_cancellation() {
            std::process::exit(1);
        }
        std::thread::spawn(|| {
            std::thread::sleep(SHUTDOWN_TIMEOUT);
            log::error!("stopped without waiting any longer for a database; its open transaction is rolled back");
            std::process::exit(1);
        });
    };
    ctrlc::set_handler(on_signal).map_err(Error::failed)
}

pub fn main() -> ExitCode {
    #[cfg(feature = "postgres")]
    nightload_connectors::postgres::client::libpq::remove_time_zone_variable();
    let Cli { options, command } = Cli::parse();
    let logger_result = logging::init_logger(options.log_format, options.log_file.as_deref());
    // If libpq initialized OpenSSL, its state would be freed at exit while other threads still use it.
    #[cfg(feature = "postgres")]
    openssl_sys::init();
    let result = logger_result.and_then(|()| match command {
        #[cfg(feature = "sqlite")]
        Command::Demo(args) => demo::run(&options, args),
        Command::Init(args) => init::run(&options, args),
        Command::Setup(args) => setup::run(&options, args),
        Command::Check(_) => check::run(&options),
        Command::Explain(args) => explain::run(&options, args),
        Command::Run(args) => run::run(&options, args),
        #[cfg(windows)]
        Command::Service(args) => service::run(&options, args),
        Command::Reload(args) => reload::run(&options, args),
        Command::Changes(args) => changes::run(&options, args),
        Command::Status(args) => status::run(&options, args),
        Command::History(args) => history::run(&options, args),
        Command::Rejects(_) => rejects::run(&options),
        Command::Verify(args) => verify::run(&options, args),
        Command::Cleanup(_) => cleanup::run(&options),
        Command::Serve(args) => serve::run(&options, args),
        #[cfg(feature = "sqlserver")]
        Command::ImportSsis(args) => import_ssis::run(&options, args),
        #[cfg(feature = "sqlserver")]
        Command::Selftest(args) => selftest::run(&options, args),
        Command::Teardown(args) => teardown::run(&options, args),
        Command::Generate(args) => generate::run(&options, args),
    });
    ExitCode::from(match result {
        Ok(command_status) => command_status as u8,
        Err(error) => {
            log::error!("{error}");
            let object =
                serde_json::json!({ "error": error.cause, "remedy": error.remedy, "exit_code": error.exit_code() });
            if let Err(print_error) = options.output().print(&object, String::new) {
                log::debug!("{print_error}");
            }
            error.exit_code()
        }
    })
}
