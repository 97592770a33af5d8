//! A test runner that reports a test as ignored when a server or program that it needs is missing.
//!
//! Invariant: a test that did not run to its end never counts as passed, and with `CI` set it fails.
//!
//! A test target sets `harness = false`, imports this crate's `#[test]` with `#[macro_use] extern crate`, and calls
//! [`run_tests`] from `main`. The command line is libtest's. Output is not captured.

use std::any::Any;
use std::cell::Cell;
use std::ops::Deref;
use std::process::ExitCode;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use clap::Parser;
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::requirements::report_missing_requirements;

const SLOW_TEST_THRESHOLD: Duration = Duration::from_secs(60);

thread_local! {
    static IS_TEST_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// A function with the `#[test]` attribute.
pub struct TestCase {
    /// The function's path, starting with the name of its crate.
    pub path: &'static str,
    pub is_ignored: bool,
    pub function: fn(),
}

inventory::collect!(TestCase);

/// The expansion of `#[test]`.
#[doc(hidden)]
#[macro_export]
macro_rules! register_test {
    ($(#[doc = $doc:literal])* $(#[ignore = $reason:literal])? fn $name:ident() $body:block) => {
        fn $name() $body

        $crate::inventory::submit! {
            $crate::harness::TestCase {
                path: concat!(module_path!(), "::", stringify!($name)),
                is_ignored: !concat!($($reason)?).is_empty(),
                function: $name,
            }
        }
    };
}

/// The panic payload of [`skip_test`].
struct MissingRequirement(String);

/// Ends the calling test as ignored because `requirement` is missing. Panics in CI, and outside a test's own thread.
#[track_caller]
pub fn skip_test(requirement: &str) -> ! {
    let may_skip = IS_TEST_THREAD.get() && std::env::var_os("CI").is_none();
    assert!(may_skip, "missing requirement: {requirement}");
    // Unlike `panic!`, this prints nothing.
    std::panic::resume_unwind(Box::new(MissingRequirement(requirement.to_owned())))
}

/// A value that tests share, created on first use. Unlike `LazyLock`, it is not poisoned by [`skip_test`].
pub struct Shared<T> {
    value: OnceLock<T>,
    create: fn() -> T,
}

impl<T> Shared<T> {
    pub const fn new(create: fn() -> T) -> Self {
        Self { value: OnceLock::new(), create }
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.get_or_init(self.create)
    }
}

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    arguments: Arguments,
    /// Further filters; a test runs if it matches any filter
    extra_filters: Vec<String>,
}

/// Runs the registered tests that the command line selects.
pub fn run_tests() -> ExitCode {
    let CommandLine { mut arguments, extra_filters } = CommandLine::parse();
    if arguments.test_threads.is_none() {
        let thread_count = std::env::var("RUST_TEST_THREADS").ok();
        arguments.test_threads = thread_count.map(|count| count.parse().expect("RUST_TEST_THREADS must be a number"));
    }
    let mut trials: Vec<_> = inventory::iter::<TestCase>().map(build_trial).collect();
    trials.sort_by(|left, right| left.name().cmp(right.name()));

    // libtest-mimic takes only one filter.
    if let Some(first_filter) = arguments.filter.take() {
        let filters = extra_filters.into_iter().chain([first_filter]);
        let selections: Vec<_> =
            filters.map(|filter| Arguments { filter: Some(filter), ..arguments.clone() }).collect();
        trials.retain(|trial| selections.iter().any(|selection| !selection.is_filtered_out(trial)));
    }
    if !arguments.list {
        report_missing_requirements();
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn build_trial(test: &'static TestCase) -> Trial {
    let (_crate_name, name) = test.path.split_once("::").unwrap();
    Trial::ignorable_test(name, move || run_test(name, test.function)).with_ignored_flag(test.is_ignored)
}

/// Runs `function` on a thread called `name`, so that a panic message names its test.
fn run_test(name: &str, function: fn()) -> Result<Completion, Failed> {
    let (sender, receiver) = mpsc::channel::<()>();
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
        let _disconnects_on_exit = sender;
        IS_TEST_THREAD.set(true);
        function();
    })?;
    if receiver.recv_timeout(SLOW_TEST_THRESHOLD) == Err(mpsc::RecvTimeoutError::Timeout) {
        eprintln!("test {name} has been running for over {SLOW_TEST_THRESHOLD:?}");
    }
    let Err(payload) = thread.join() else { return Ok(Completion::Completed) };
    match payload.downcast::<MissingRequirement>() {
        Ok(requirement) => Ok(Completion::ignored_with(format!("needs {}", requirement.0))),
        Err(payload) => Err(get_panic_message(&*payload).into()),
    }
}

fn get_panic_message(payload: &dyn Any) -> &str {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("the test panicked")
}
