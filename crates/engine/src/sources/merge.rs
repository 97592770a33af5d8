//! Merges the logs of several sources in the order of their commit times.
//!
//! Invariant: the order depends only on the logs, since a transaction is sent only when the next one of every other
//! source is known. The sink sees a boundary only where every source is at one.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};

use nightload_core::Result;
use nightload_core::connector::ChangeSink;
use nightload_core::model::DateTimeValue;

use super::feed::{Event, FeedRange, FeedSettings, Packet, read_feed};
use super::member::Member;
use super::position::SourcePositions;

/// How far a source is read ahead of the merge.
const QUEUED_PACKET_COUNT: usize = 8;

/// Sends the `ranges` to `sink`, and returns `positions` with those that they have reached.
pub fn merge_logs(
    ranges: Vec<(&mut Member, FeedRange)>,
    settings: &FeedSettings<'_>,
    positions: SourcePositions,
    sink: &mut dyn ChangeSink,
) -> Result<SourcePositions> {
    std::thread::scope(|scope| {
        let mut feeds = Vec::new();
        for (member, range) in ranges {
            let (sender, receiver) = mpsc::sync_channel(QUEUED_PACKET_COUNT);
            feeds.push(Feed::new(member.name.clone(), receiver));
            scope.spawn(move || {
                if let Err(error) = read_feed(member, range, settings, &sender) {
                    // Sending fails only if the merge has ended with an error of its own.
                    drop(sender.send(Err(error)));
                }
            });
        }
        Merge { feeds, positions, sink }.send_transactions(settings)
    })
}

/// The receiving end of one source's log.
struct Feed {
    source_name: String,
    receiver: Receiver<Result<Packet>>,
    events: std::vec::IntoIter<Event>,
    bytes: Vec<u8>,
    /// The time of the transaction whose changes are next; `None` at the end.
    next_time: Option<DateTimeValue>,
    /// No change has been sent since its last boundary.
    is_at_boundary: bool,
}

impl Feed {
    fn new(source_name: String, receiver: Receiver<Result<Packet>>) -> Self {
        let events = Vec::new().into_iter();
        Self { source_name, receiver, events, bytes: Vec::new(), next_time: None, is_at_boundary: true }
    }

    fn receive_event(&mut self) -> Result<Option<Event>> {
        loop {
            if let Some(event) = self.events.next() {
                return Ok(Some(event));
            }
            let Ok(packet) = self.receiver.recv() else { return Ok(None) };
            let Packet { events, bytes } = packet?;
            self.events = events.into_iter();
            self.bytes = bytes;
        }
    }
}

struct Merge<'s> {
    feeds: Vec<Feed>,
    /// As of each source's last boundary.
    positions: SourcePositions,
    sink: &'s mut dyn ChangeSink,
}

impl Merge<'_> {
    fn send_transactions(mut self, settings: &FeedSettings<'_>) -> Result<SourcePositions> {
        for index in 0..self.feeds.len() {
            self.send_until_next_transaction(index)?;
        }
        while let Some((time, index)) = self.find_earliest_transaction() {
            if !self.sink.accepts_transaction(time) {
                settings.is_stopped.store(true, Ordering::Relaxed);
                // The connectors end their reads themselves, which leaves their connections usable.
                for feed in &mut self.feeds {
                    while feed.receive_event()?.is_some() {}
                }
                break;
            }
            self.sink.begin_transaction(time)?;
            self.feeds[index].is_at_boundary = false;
            self.send_until_next_transaction(index)?;
        }
        Ok(self.positions)
    }

    /// Returns its time, and the index of its feed.
    fn find_earliest_transaction(&self) -> Option<(DateTimeValue, usize)> {
        self.feeds.iter().enumerate().filter_map(|(index, feed)| Some((feed.next_time?, index))).min()
    }

    fn send_until_next_transaction(&mut self, index: usize) -> Result<()> {
        self.feeds[index].next_time = None;
        while let Some(event) = self.feeds[index].receive_event()? {
            let feed = &mut self.feeds[index];
            match event {
                Event::Begin(time) => {
                    feed.next_time = Some(time);
                    break;
                }
                Event::Change { table_index, change, is_complete: true } => {
                    self.sink.add_complete_change(table_index, change.unpack(&feed.bytes))?;
                }
                Event::Change { table_index, change, is_complete: false } => {
                    self.sink.write_change(table_index, change.unpack(&feed.bytes))?;
                }
                Event::Cascading(is_cascading) => self.sink.set_cascading(is_cascading),
                Event::Rewritten { table_index } => self.sink.mark_rewritten(table_index)?,
                Event::Boundary { position, is_pausing } => {
                    feed.is_at_boundary = true;
                    self.positions.sources.insert(feed.source_name.clone(), *position);
                    if self.feeds.iter().all(|feed| feed.is_at_boundary) {
                        self.sink.end_transaction(&|| self.positions.to_position(), is_pausing)?;
                    }
                }
            }
        }
        Ok(())
    }
}
