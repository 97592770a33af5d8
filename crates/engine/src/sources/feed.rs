//! Reads the log of one of several sources on a thread of its own, and sends it to the merge in packets.
//!
//! Invariant: every group gets its changes in commit order. Lagging groups are read first, up to the position of the
//! others, and a group that is held is not read at all.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::SyncSender;

use nightload_core::connector::{CapturedTable, ChangeSink};
use nightload_core::model::{CaptureMethod, Change, DateTimeValue, Position, Row, SourceGroup};
use nightload_core::{Error, Result};

use super::member::{Member, TableSelection};
use super::position::SourcePosition;

const PACKET_BYTES: usize = 64 << 10;
const MAX_PACKET_EVENTS: usize = 2048;

/// A `Change` whose rows are ranges of `Packet::bytes`.
#[derive(Clone)]
pub enum PackedChange {
    Insert(Range<usize>),
    Update { old: Option<Range<usize>>, new: Range<usize> },
    Delete(Range<usize>),
    Truncate,
}

/// A call of `ChangeSink`.
pub enum Event {
    Begin(DateTimeValue),
    Change { table_index: usize, change: PackedChange, is_complete: bool },
    Cascading(bool),
    Rewritten { table_index: usize },
    Boundary { position: Box<SourcePosition>, is_pausing: bool },
}

#[derive(Default)]
pub struct Packet {
    pub events: Vec<Event>,
    pub bytes: Vec<u8>,
}

impl PackedChange {
    fn pack(change: Change<'_>, bytes: &mut Vec<u8>) -> Self {
        let mut append_row = |row: Row<'_>| {
            bytes.extend_from_slice(row.bytes());
            bytes.len() - row.bytes().len()..bytes.len()
        };
        match change {
            Change::Insert(new) => Self::Insert(append_row(new)),
            Change::Update { old, new } => Self::Update { old: old.map(&mut append_row), new: append_row(new) },
            Change::Delete(old) => Self::Delete(append_row(old)),
            Change::Truncate => Self::Truncate,
        }
    }

    pub fn unpack(self, bytes: &[u8]) -> Change<'_> {
        let get_row = |range: Range<usize>| Row::new(&bytes[range]);
        match self {
            Self::Insert(new) => Change::Insert(get_row(new)),
            Self::Update { old, new } => Change::Update { old: old.map(get_row), new: get_row(new) },
            Self::Delete(old) => Change::Delete(get_row(old)),
            Self::Truncate => Change::Truncate,
        }
    }
}

/// What the feeds of one read share.
pub struct FeedSettings<'a> {
    pub captured_tables: &'a [CapturedTable],
    pub suspended_names: BTreeSet<String>,
    pub prefers_low_latency: bool,
    /// The merge needs no further transaction.
    pub is_stopped: AtomicBool,
}

impl FeedSettings<'_> {
    pub fn is_held(&self, group: &SourceGroup) -> bool {
        group.list_source_names().any(|name| self.suspended_names.contains(name))
    }
}

/// The range of one source's log to read.
pub struct FeedRange {
    pub from: SourcePosition,
    pub to: Position,
    /// The read ends before the first commit after this time.
    pub until: Option<DateTimeValue>,
    /// The time up to which all sources that it is joined to are complete, if the read is aligned with them.
    pub aligned_time: Option<DateTimeValue>,
}

/// The last event of a complete read is a boundary at the position reached.
pub fn read_feed(
    member: &mut Member,
    range: FeedRange,
    settings: &FeedSettings<'_>,
    sender: &SyncSender<Result<Packet>>,
) -> Result<()> {
    let FeedRange { from, to, until, aligned_time } = range;
    let own_tables = settings.captured_tables.iter().filter(|captured| captured.table.name.source_name == member.name);
    let has_tracking = own_tables.clone().any(|captured| captured.capture == CaptureMethod::Tracking);
    let mut sink = FeedSink {
        settings,
        sender,
        packet: Packet::default(),
        routes: Vec::new(),
        position: from,
        lagging_index: None,
        until: until.into_iter().chain(aligned_time).min(),
        undated_range: member.end_time.zip(aligned_time).filter(|_| has_tracking),
        has_refused: false.into(),
    };
    let groups = own_tables.map(|captured| &captured.source_group);
    sink.position.hold_groups(groups.filter(|group| settings.is_held(group)).cloned().collect());
    while !sink.has_refused.get()
        && let Some(index) = sink.position.split_oldest_resumed(|group| settings.is_held(group))
    {
        sink.catch_up(member, index)?;
    }
    if !sink.has_refused.get() {
        sink.lagging_index = None;
        let selection = TableSelection::new(&member.name, settings.captured_tables, |group| !settings.is_held(group));
        sink.position.position = sink.read_range(member, selection, &sink.position.position.clone(), &to)?;
    }
    sink.packet.events.push(Event::Boundary { position: Box::new(sink.position.clone()), is_pausing: false });
    sink.send_packet()
}

struct FeedSink<'a> {
    settings: &'a FeedSettings<'a>,
    sender: &'a SyncSender<Result<Packet>>,
    packet: Packet,
    /// For each table of the current range, its indexes in `FeedSettings::captured_tables`.
    routes: Vec<Vec<usize>>,
    /// As of the start of the current range.
    position: SourcePosition,
    /// The lagging entry that the current range advances; `None` for all other groups.
    lagging_index: Option<usize>,
    until: Option<DateTimeValue>,
    /// Change tracking dates its changes when they are read, which is always too late for an aligned read. So a commit
    /// from the first of these times on gets the second.
    undated_range: Option<(DateTimeValue, DateTimeValue)>,
    has_refused: std::cell::Cell<bool>,
}

impl FeedSink<'_> {
    /// Reads the groups of the lagging entry at `index` up to the next position.
    fn catch_up(&mut self, member: &mut Member, index: usize) -> Result<()> {
        let lagging = self.position.lagging[index].clone();
        let selection =
            TableSelection::new(&member.name, self.settings.captured_tables, |group| lagging.groups.contains(group));
        if !selection.tables.is_empty() {
            self.lagging_index = Some(index);
            let next_position = self.position.get_next_position(index).clone();
            self.position.lagging[index].position =
                self.read_range(member, selection, &lagging.position, &next_position)?;
        }
        if !self.has_refused.get() {
            self.position.merge_into_next(index);
        }
        Ok(())
    }

    fn read_range(
        &mut self,
        member: &mut Member,
        selection: TableSelection,
        from: &Position,
        to: &Position,
    ) -> Result<Position> {
        let TableSelection { tables, routes } = selection;
        self.routes = routes;
        member.call_change_log(&tables, |change_log| change_log.read_changes(&tables, from, to, self))
    }

    fn date_commit(&self, time: DateTimeValue) -> DateTimeValue {
        self.undated_range.filter(|(end_time, _)| time >= *end_time).map_or(time, |(_, aligned_time)| aligned_time)
    }

    fn add_change(&mut self, table_index: usize, change: Change<'_>, is_complete: bool) -> Result<()> {
        let change = PackedChange::pack(change, &mut self.packet.bytes);
        for &table_index in &self.routes[table_index] {
            self.packet.events.push(Event::Change { table_index, change: change.clone(), is_complete });
        }
        self.send_full_packet()
    }

    fn send_full_packet(&mut self) -> Result<()> {
        let is_full = self.packet.bytes.len() >= PACKET_BYTES || self.packet.events.len() >= MAX_PACKET_EVENTS;
        if is_full { self.send_packet() } else { Ok(()) }
    }

    fn send_packet(&mut self) -> Result<()> {
        let packet = std::mem::take(&mut self.packet);
        self.sender.send(Ok(packet)).map_err(|_| Error::failed("the merge of the logs has ended"))
    }
}

impl ChangeSink for FeedSink<'_> {
    fn accepts_transaction(&self, time: DateTimeValue) -> bool {
        let is_within_limit = self.until.is_none_or(|until| self.date_commit(time) <= until);
        let is_accepted = is_within_limit && !self.settings.is_stopped.load(Ordering::Relaxed);
        self.has_refused.set(self.has_refused.get() || !is_accepted);
        is_accepted
    }

    fn prefers_low_latency(&self) -> bool {
        self.settings.prefers_low_latency
    }

    fn begin_transaction(&mut self, time: DateTimeValue) -> Result<()> {
        let time = self.date_commit(time);
        self.packet.events.push(Event::Begin(time));
        Ok(())
    }

    fn write_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        self.add_change(table_index, change, false)
    }

    fn add_complete_change(&mut self, table_index: usize, change: Change<'_>) -> Result<()> {
        self.add_change(table_index, change, true)
    }

    fn set_cascading(&mut self, is_cascading: bool) {
        self.packet.events.push(Event::Cascading(is_cascading));
    }

    fn mark_rewritten(&mut self, table_index: usize) -> Result<()> {
        self.packet.events.extend(self.routes[table_index].iter().map(|&table_index| Event::Rewritten { table_index }));
        Ok(())
    }

    fn end_transaction(&mut self, get_position: &dyn Fn() -> Result<Position>, is_pausing: bool) -> Result<()> {
        let mut position = Box::new(self.position.clone());
        match self.lagging_index {
            Some(index) => position.lagging[index].position = get_position()?,
            None => position.position = get_position()?,
        }
        self.packet.events.push(Event::Boundary { position, is_pausing });
        if is_pausing || self.settings.prefers_low_latency { self.send_packet() } else { self.send_full_packet() }
    }
}
