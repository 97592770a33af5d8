//! Decodes `pgoutput` messages into the changes of captured tables.
//!
//! Invariant: the sink receives each transaction between two positions once, and no position is reported until the log
//! before the first one has been verified to be the one that was loaded.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use nightload_core::connector::{BatchPreference, CapturedTable, ChangeSink};
use nightload_core::model::{Change, DateTimeValue, Position};
use nightload_core::{Error, Result};

use super::former_columns::TableVersions;
use super::layout::{self, TupleLayout};
use super::partitions::PartitionCatalog;
use super::pgoutput::{self, Message, Relation, Tuple};
use super::position::{Lsn, PostgresPosition};
use super::slot::require_not_past;

/// Each table's columns as the log last described them. A connection describes a table once.
pub type Relations = HashMap<u32, Relation>;

pub struct Decoder<'a> {
    captured_tables: &'a [CapturedTable],
    /// By OID, the index of the captured table of each table and partition that stores rows.
    leaves: HashMap<u32, usize>,
    partitions: PartitionCatalog,
    /// If set, changes are recorded here instead of being sent to the sink.
    pub versions: Option<&'a mut TableVersions>,
    layouts: HashMap<u32, TupleLayout>,
    pub relations: Relations,
    from: &'a PostgresPosition,
    to: &'a PostgresPosition,
    sink: &'a mut dyn ChangeSink,
    reached: Lsn,
    /// Transactions before this were sent from an earlier copy of the slot.
    sent_until: Lsn,
    last_commit: Option<(Lsn, i64)>,
    /// Set until the log before `from` has been verified to be the one that was loaded.
    verification: Option<Verification>,
    transaction: Option<Transaction>,
    pub is_finished: bool,
    row_buffers: [Vec<u8>; 2],
}

/// The last published commit before `from` that the slot has sent again. It must equal `from.last_commit`.
struct Verification {
    last_commit: Option<(Lsn, i64)>,
}

struct Transaction {
    commit: Lsn,
    time: i64,
    xid: u32,
    is_in_range: bool,
    is_announced: bool,
    /// Older servers also send transactions that changed no published table.
    is_published: bool,
}

impl<'a> Decoder<'a> {
    pub fn new(
        captured_tables: &'a [CapturedTable],
        leaves: HashMap<u32, usize>,
        partitions: PartitionCatalog,
        from: &'a PostgresPosition,
        to: &'a PostgresPosition,
        sink: &'a mut dyn ChangeSink,
    ) -> Self {
        Self {
            captured_tables,
            leaves,
            partitions,
            versions: None,
            layouts: HashMap::new(),
            relations: Relations::new(),
            from,
            to,
            sink,
            reached: from.lsn,
            sent_until: Lsn(0),
            last_commit: from.last_commit,
            verification: None,
            transaction: None,
            is_finished: false,
            row_buffers: Default::default(),
        }
    }

    /// The slot sends commits from `confirmed` on.
    pub fn start_reading(&mut self, confirmed: Lsn) -> Result<()> {
        require_not_past(confirmed, self.from)?;
        let last_commit = self.from.last_commit.filter(|(commit, _)| *commit < confirmed);
        self.verification = Some(Verification { last_commit });
        Ok(())
    }

    /// Continues from another copy of the slot, which repeats the transactions that have been sent.
    pub fn restart_reading(&mut self, confirmed: Lsn) -> Result<()> {
        self.sent_until = self.reached;
        require_not_past(confirmed, self.from)
    }

    pub fn get_end_lsn(&self) -> Lsn {
        self.to.get_upper_bound()
    }

    pub fn prefers_low_latency(&self) -> bool {
        self.sink.prefers_low_latency()
    }

    pub fn get_batch_preference(&self) -> BatchPreference {
        self.sink.get_read_limit().batch_preference
    }

    pub fn get_reached_lsn(&self) -> Lsn {
        self.reached
    }

    /// Returns false if `message` was not consumed, because it is past the end of the read.
    #[inline]
    pub fn decode_message(&mut self, message: &[u8]) -> Result<bool> {
        if self.is_finished {
            return Ok(false);
        }
        match pgoutput::parse_message(message)? {
            Message::Begin { commit, .. } if commit >= self.get_end_lsn() => {
                self.advance_to(commit)?;
                return Ok(false);
            }
            Message::Begin { commit, time, xid } => {
                let is_in_range = commit >= self.sent_until
                    && !self.from.contains_transaction(commit, xid)
                    && self.to.contains_transaction(commit, xid);
                self.transaction =
                    Some(Transaction { commit, time, xid, is_in_range, is_announced: false, is_published: false });
                self.verify_history(commit)?;
            }
            Message::Commit { end } => self.commit_transaction(end)?,
            Message::Relation { oid, relation } => {
                self.layouts.remove(&oid);
                self.relations.insert(oid, relation);
            }
            Message::Write { oid, .. } if self.versions.is_some() => self.record_version(oid)?,
            Message::Write { oid, is_update, old, new } => {
                if self.accept_change(&[oid])? {
                    self.write_row_change(oid, is_update, old, new)?;
                } else {
                    self.require_skippable(oid)?;
                }
            }
            Message::Truncate(oids) => {
                if self.accept_change(&oids)? && self.versions.is_none() {
                    self.write_truncate(&oids)?;
                }
            }
            Message::Other => {}
        }
        Ok(true)
    }

    fn commit_transaction(&mut self, end: Lsn) -> Result<()> {
        let Some(transaction) = self.transaction.take() else { return Ok(()) };
        if !transaction.is_published || transaction.commit < self.sent_until.max(self.from.since) {
            return Ok(());
        }
        let commit = Some((transaction.commit, transaction.time));
        match &mut self.verification {
            Some(verification) => verification.last_commit = commit,
            None => self.last_commit = commit,
        }
        self.reached = self.reached.max(end);
        self.report_boundary(false)
    }

    /// Records that every commit before `lsn` has been sent.
    pub fn advance_to(&mut self, lsn: Lsn) -> Result<()> {
        if self.transaction.is_none() && !self.is_finished {
            self.verify_history(lsn)?;
            self.reached = self.reached.max(lsn.min(self.get_end_lsn()));
            self.is_finished = lsn >= self.get_end_lsn();
        }
        Ok(())
    }

    pub fn report_boundary(&mut self, is_pausing: bool) -> Result<()> {
        // A read up to a snapshot selects transactions by id, so no LSN describes its partial progress.
        if self.to.snapshot.is_some() || self.verification.is_some() {
            return Ok(());
        }
        let build_position = || advance_position(self.from, self.reached, self.last_commit).to_position();
        self.sink.end_transaction(&build_position, is_pausing)
    }

    pub fn get_position(&self) -> Result<Position> {
        match &self.to.snapshot {
            Some(snapshot) => PostgresPosition { snapshot: Some(snapshot.clone()), ..self.from.clone() }.to_position(),
            None => advance_position(self.from, self.reached, self.last_commit).to_position(),
        }
    }

    fn verify_history(&mut self, lsn: Lsn) -> Result<()> {
        match self.verification.take_if(|_| lsn >= self.from.lsn) {
            Some(verification) if verification.last_commit != self.from.last_commit => Err(Error::gap(
                [],
                format!("the source's log before {} is not the one that was loaded: it was restored", self.from.lsn),
            )),
            _ => Ok(()),
        }
    }

    /// Records that the transaction changed the relations `oids`, and returns whether to send the change.
    #[inline]
    fn accept_change(&mut self, oids: &[u32]) -> Result<bool> {
        let Some(transaction) = &mut self.transaction else {
            return Err(Error::failed("the source sent a change outside a transaction"));
        };
        let is_in_range = transaction.is_in_range && oids.iter().any(|oid| self.leaves.contains_key(oid));
        if is_in_range && !transaction.is_announced {
            let time = DateTimeValue::from_micros(transaction.time);
            if !self.sink.accepts_transaction(time) {
                self.reached = transaction.commit;
                self.is_finished = true;
                return Ok(false);
            }
            self.sink.begin_transaction(time)?;
            transaction.is_announced = true;
        }
        transaction.is_published = true;
        Ok(is_in_range)
    }

    fn record_version(&mut self, oid: u32) -> Result<()> {
        if self.accept_change(&[oid])?
            && let (Some(versions), Some(transaction)) = (&mut self.versions, &self.transaction)
            && let Some((relation, table_index)) = self.relations.get(&oid).zip(self.leaves.get(&oid))
        {
            versions.record_change(*table_index, &relation.columns, transaction.commit);
        }
        Ok(())
    }

    /// A change to a relation that belongs to no captured table now may be to a partition that did.
    fn require_skippable(&mut self, oid: u32) -> Result<()> {
        let Some(transaction) = self.transaction.as_ref().filter(|transaction| transaction.is_in_range) else {
            return Ok(());
        };
        if self.is_finished
            || self.captured_tables.is_empty()
            || !self.sink.accepts_transaction(DateTimeValue::from_micros(transaction.time))
        {
            return Ok(());
        }
        match self.relations.get(&oid) {
            Some(relation) => self.partitions.require_unrelated(oid, relation, self.captured_tables),
            None => Ok(()),
        }
    }

    fn write_truncate(&mut self, oids: &[u32]) -> Result<()> {
        let xid = self.transaction.as_ref().map_or(0, |transaction| transaction.xid);
        for (table_index, captured_table) in self.captured_tables.iter().enumerate() {
            let leaves = self.leaves.iter().filter(|(_, owner)| **owner == table_index).map(|(oid, _)| *oid);
            let (truncated, remaining): (Vec<_>, Vec<_>) = leaves.partition(|oid| oids.contains(oid));
            if truncated.is_empty() {
                continue;
            }
            // A partition that was added later had no rows to truncate. One that the log has described already existed.
            let is_complete = remaining.is_empty()
                || remaining.iter().all(|oid| !self.relations.contains_key(oid))
                    && self.partitions.are_added_since(&remaining, xid)?;
            if !is_complete {
                let name = &captured_table.table.name;
                return Err(Error::gap(
                    [name.clone()],
                    format!("{name}: a partition was truncated, and the log does not say which rows it had"),
                ));
            }
            self.sink.write_change(table_index, Change::Truncate)?;
        }
        Ok(())
    }

    #[inline]
    fn write_row_change(
        &mut self,
        oid: u32,
        is_update: bool,
        old: Option<Tuple<'_>>,
        new: Option<Tuple<'_>>,
    ) -> Result<()> {
        let layout = match self.layouts.entry(oid) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (Some(relation), Some(&index)) = (self.relations.get(&oid), self.leaves.get(&oid)) else {
                    return Err(Error::failed("the source sent a change to a table that it had not described"));
                };
                entry.insert(TupleLayout::new(index, &self.captured_tables[index], &relation.columns)?)
            }
        };
        let captured_table = &self.captured_tables[layout.table_index];
        if !layout.has_old_key && (is_update || new.is_none()) {
            return Err(layout::build_missing_key_gap(captured_table));
        }
        let [old_bytes, new_bytes] = &mut self.row_buffers;
        let old = old.map(|old| layout.decode_row(captured_table, old, None, old_bytes)).transpose()?;
        let new = new.map(|new| layout.decode_row(captured_table, new, old, new_bytes)).transpose()?;
        let change = match (old, new) {
            (old, Some(new)) if is_update => Change::Update { old, new },
            (_, Some(new)) => Change::Insert(new),
            (Some(old), None) => Change::Delete(old),
            (None, None) => return Err(Error::failed("the source sent a change without a row")),
        };
        // With an identity that is an index, an update that changes nothing has no old row.
        if layout.has_old_row && (old.is_some() || !is_update) {
            self.sink.add_complete_change(layout.table_index, change)
        } else {
            self.sink.write_change(layout.table_index, change)
        }
    }
}

fn advance_position(from: &PostgresPosition, lsn: Lsn, last_commit: Option<(Lsn, i64)>) -> PostgresPosition {
    PostgresPosition {
        system: from.system.clone(),
        lsn,
        last_commit,
        since: from.since,
        snapshot: from.snapshot.clone().filter(|snapshot| snapshot.until > lsn),
    }
}
