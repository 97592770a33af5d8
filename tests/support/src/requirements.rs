//! What the tests need beyond Rust: how to find each requirement, and how to install it.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::mysql::{Flavor, find_server_program};
use crate::python::has_module;
use crate::{postgres, skip_test};

pub struct Requirement {
    /// Names the requirement and how to install it.
    description: &'static str,
    is_installed: LazyLock<bool>,
}

pub static POSTGRES: Requirement =
    Requirement::new("PostgreSQL's server programs: apt install postgresql, or set NIGHTLOAD_TEST_PG_BIN", || {
        postgres::find_bin_directory().is_some()
    });
pub static POSTGRES_18: Requirement =
    Requirement::new("PostgreSQL 18: set NIGHTLOAD_TEST_PG18_BIN to the directory of its programs", || {
        std::env::var_os("NIGHTLOAD_TEST_PG18_BIN").is_some()
    });
pub static MYSQL: Requirement =
    Requirement::new("MySQL: set NIGHTLOAD_TEST_MYSQL_BIN to the directory of its mysqld", || {
        find_server_program(Flavor::Mysql).is_some()
    });
pub static MARIADB: Requirement =
    Requirement::new("MariaDB: apt install mariadb-server-core mariadb-client-core", || {
        find_server_program(Flavor::Mariadb).is_some()
    });
pub static PGBOUNCER: Requirement =
    Requirement::new("PgBouncer: apt install pgbouncer", || find_executable("pgbouncer").is_some());
pub static CHDB: Requirement =
    Requirement::new("ClickHouse: pip install -r tests/clickhouse/requirements.txt", || has_module("chdb"));
pub static BROWSER: Requirement =
    Requirement::new("a browser: apt install chromium, and pip install -r tests/browser/requirements.txt", || {
        find_executable("chromium").is_some() && has_module("playwright")
    });
pub static PROMTOOL: Requirement =
    Requirement::new("promtool: apt install prometheus", || find_executable("promtool").is_some());
pub static LOCALES: Requirement =
    Requirement::new("locale sources: apt install locales", || Path::new("/usr/share/i18n/locales/ja_JP").exists());

impl Requirement {
    const fn new(description: &'static str, probe: fn() -> bool) -> Self {
        Self { description, is_installed: LazyLock::new(probe) }
    }

    pub fn is_installed(&self) -> bool {
        *self.is_installed
    }

    /// Skips the calling test if the requirement is missing.
    #[track_caller]
    pub fn require(&self) {
        if !self.is_installed() {
            skip_test(self.description);
        }
    }
}

/// Searches the `PATH`, and then Debian's directory for servers.
pub fn find_executable(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
    directories.map(|directory| directory.join(name)).find(|file| file.exists())
}

/// Names every missing requirement before the first test starts.
pub(crate) fn report_missing_requirements() {
    let requirements = [&POSTGRES, &POSTGRES_18, &MYSQL, &MARIADB, &PGBOUNCER, &CHDB, &BROWSER, &PROMTOOL, &LOCALES];
    let missing: Vec<_> = requirements.into_iter().filter(|requirement| !requirement.is_installed()).collect();
    if !missing.is_empty() {
        eprintln!("Tests that need any of these are ignored, or fail in CI. `.ci/run` installs them all.");
    }
    for requirement in missing {
        eprintln!("  {}", requirement.description);
    }
}
