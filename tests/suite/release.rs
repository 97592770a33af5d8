//! The binaries of released versions, built from git history and cached in the target directory.
//!
//! `NIGHTLOAD_TEST_RELEASE_<format version>` names a binary that is already built.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::fixture::{CommandOutput, TestFixture};

/// The format version and commit of each release.
const RELEASE_COMMITS: &[(u32, &str)] = &[(1, "a7a6398a57aa6faeca94660e3aab5bc27b5cc6b9")];

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

static RELEASES: LazyLock<Vec<Option<Release>>> = LazyLock::new(|| {
    RELEASE_COMMITS.iter().map(|(format_version, commit)| Release::find_or_build(*format_version, commit)).collect()
});

pub struct Release {
    binary: PathBuf,
}

/// Calls `test` with each release, or skips the test if a release's commit is missing.
pub fn for_each_release(mut test: impl FnMut(&Release)) {
    for (release, (_, commit)) in RELEASES.iter().zip(RELEASE_COMMITS) {
        match release {
            Some(release) => test(release),
            None => test_support::skip_test(&format!("the git history, with commit {commit}")),
        }
    }
}

impl Release {
    fn find_or_build(format_version: u32, commit: &str) -> Option<Self> {
        let prebuilt = std::env::var_os(format!("NIGHTLOAD_TEST_RELEASE_{format_version}"));
        let binary = prebuilt.map(PathBuf::from).or_else(|| build_commit(commit))?;
        Some(Self { binary })
    }

    /// Like `TestFixture::run_command`, with the released binary.
    pub fn run_command(&self, fixture: &TestFixture, arguments: &str) -> CommandOutput {
        let mut command = Command::new(&self.binary);
        command.args(arguments.split_whitespace()).current_dir(fixture.directory.path());
        CommandOutput::from_child(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    #[track_caller]
    pub fn load(&self, fixture: &TestFixture) {
        self.run_command(fixture, "run").expect_exit(0, &[]);
    }
}

/// Returns the path of the binary, or `None` if the repository lacks `commit`.
fn build_commit(commit: &str) -> Option<PathBuf> {
    let cache_directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let name = format!("nightload-{commit}");
    let file_name = format!("{name}{}", std::env::consts::EXE_SUFFIX);
    let binary = cache_directory.join(&file_name);
    if binary.exists() {
        return Some(binary);
    }
    let lookup = Command::new("git").args(["-C", REPOSITORY, "cat-file", "-e", commit]).output();
    if !lookup.is_ok_and(|output| output.status.success()) {
        return None;
    }
    let checkout = tempfile::tempdir_in(cache_directory).unwrap();
    let checkout = checkout.path();
    let archive = checkout.join("source.tar");
    require_success(Command::new("git").args(["-C", REPOSITORY, "archive", commit, "--output"]).arg(&archive));
    require_success(Command::new("tar").arg("-xf").arg(&archive).current_dir(checkout));

    // With the current lock file and target directory, compiled dependencies are reused. An example gets the same
    // dependency features as the tests do, and does not overwrite the current binary.
    std::fs::copy(Path::new(REPOSITORY).join("Cargo.lock"), checkout.join("Cargo.lock")).unwrap();
    std::fs::copy(checkout.join("src/main.rs"), checkout.join(format!("examples/{name}.rs"))).unwrap();
    let target_directory = cache_directory.parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--workspace", "--example", &name, "--target-dir"]).arg(target_directory);
    // A different profile keeps these packages' artifacts apart from those of the current ones.
    for package in ["nightload", "fake-sqlserver"] {
        cargo.args(["--config", &format!("profile.dev.package.{package}.debug-assertions=false")]);
    }
    cargo.args(["--config", "profile.dev.package.libsqlite3-sys.opt-level=1"]);
    // CI gives the tests an empty certificate store, but cargo may have to download a crate.
    if std::env::var_os("SSL_CERT_FILE").is_some_and(|path| path == "/dev/null") {
        cargo.env_remove("SSL_CERT_FILE");
    }
    require_success(cargo.env("CARGO_INCREMENTAL", "0").current_dir(checkout));
    std::fs::rename(target_directory.join("debug/examples").join(file_name), &binary).unwrap();
    Some(binary)
}

fn require_success(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
}
