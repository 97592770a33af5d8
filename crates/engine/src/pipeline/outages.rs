//! What a load does about the sources that are down or have a gap, while it goes on with the others.
//!
//! Invariant: a run in which a source was suspended is recorded as failed, and waiting for that source delays no other.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use nightload_core::sql::join_list;
use nightload_core::{Error, ErrorKind, Result};

use super::gap::GapScope;
use crate::config::Package;
use crate::plan::Model;
use crate::sources::{Outages, open_source};
use crate::state::Session;

const MAX_LISTED_TABLES: usize = 10;
/// The longest time between two attempts to connect to a source that is down.
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// A gap rarely ends without a `reload`, and finding it again costs every source its connection.
const GAP_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The error for a run with `outages`: each of their causes, and the kind and remedy of the most severe.
pub fn describe_outages(outages: &Outages, model: Option<&Model>) -> Option<Error> {
    let most_severe = outages.values().max_by_key(|outage| outage.exit_code())?;
    let mut lines: Vec<_> = outages.values().map(|outage| outage.cause.clone()).collect();
    let source_names = join_list(outages.keys(), String::clone);
    lines.extend(model.map(|model| {
        format!("held back until {source_names} can be read: {}; the other tables are loaded", list_held_tables(model))
    }));
    Some(Error { cause: lines.join("\n"), ..most_severe.clone() })
}

fn list_held_tables(model: &Model) -> String {
    let held_targets = model.targets.iter().filter(|target| target.replica.is_none() && model.is_held(target));
    let labels: Vec<_> = held_targets.map(|target| target.get_label(model)).collect();
    let listed = join_list(labels.iter().take(MAX_LISTED_TABLES), String::clone);
    match labels.len().saturating_sub(MAX_LISTED_TABLES) {
        0 => listed,
        unlisted_count => format!("{listed} and {unlisted_count} more"),
    }
}

/// Tries to connect to each suspended source on a thread of its own, until it is dropped.
pub struct OutageMonitor {
    /// Receives the name of each source that has answered.
    receiver: mpsc::Receiver<String>,
    /// Dropping these ends the threads.
    _stop_senders: Vec<mpsc::Sender<()>>,
}

impl OutageMonitor {
    /// The first attempts follow after `first_delay`.
    pub fn start(session: &Session<'_>, first_delay: Duration) -> Self {
        let (sender, receiver) = mpsc::channel();
        let mut stop_senders = Vec::new();
        for (name, outage) in session.source.list_outages() {
            let (stop_sender, stop_receiver) = mpsc::channel();
            stop_senders.push(stop_sender);
            let package = session.warehouse_session.package.clone();
            let capture = session.warehouse_session.get_capture(&name);
            let delay = if outage.kind == ErrorKind::Gap { GAP_RETRY_DELAY } else { first_delay };
            let sender = sender.clone();
            std::thread::spawn(move || {
                if wait_for_source(&package, &name, &capture, delay, &stop_receiver) {
                    // Sending fails only if the connection that waited has ended.
                    drop(sender.send(name));
                }
            });
        }
        Self { receiver, _stop_senders: stop_senders }
    }

    /// The sources that have answered since the last call.
    pub fn take_recovered_names(&self) -> Vec<String> {
        self.receiver.try_iter().collect()
    }
}

/// Returns false if `stop_receiver` is disconnected before the source answers.
fn wait_for_source(
    package: &Package,
    name: &str,
    capture: &str,
    mut delay: Duration,
    stop_receiver: &mpsc::Receiver<()>,
) -> bool {
    while stop_receiver.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
        match open_source(package, name, capture, false) {
            Ok(_) => return true,
            Err(error) => log::debug!("{}", error.cause),
        }
        delay = (delay * 2).min(MAX_PROBE_INTERVAL);
    }
    false
}

impl Session<'_> {
    /// Suspends each of several sources that has a gap or fails, so that a command can report on the others.
    pub fn suspend_failed_sources(&mut self) -> Result<()> {
        while self.warehouse_session.package.has_several_sources() {
            let assessment = self.build_plan(None).and_then(|plan| {
                self.pin_checkpoint(false)?;
                self.assess_capture(&plan, &GapScope::default())
            });
            match assessment {
                Ok(_) => break,
                Err(error) if self.source.suspend_source(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails with an outage if one of the targets at `indexes` is held back.
    pub fn require_not_held(&self, model: &Model, indexes: impl IntoIterator<Item = usize>) -> Result<()> {
        let groups = indexes.into_iter().map(|index| &model.targets[index].source_group);
        self.source.require_available(groups.flat_map(|group| group.list_source_names()))
    }
}
