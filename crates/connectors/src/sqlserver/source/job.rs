//! Monitors the capture job, which copies the log into the change tables some seconds after each commit.
//!
//! A stopped job looks like an idle database, so progress is inferred from a captured commit or from an empty scan.
//! Scans are hidden without VIEW DATABASE STATE and on a replica; the only sign is then the dummy commit that the job
//! writes every five minutes. The same holds while a secondary is behind; see `replicas`.
//!
//! Invariant: `wait_for_capture_job` succeeds only once every earlier commit is in the change tables.

use std::time::{Duration, Instant};

use nightload_core::cancellation::sleep_unless_cancelled;
use nightload_core::connector::{Record, SourceSettings};
use nightload_core::model::DateTimeValue;
use nightload_core::{Error, ErrorKind, Result};

use super::position::Lsn;
use super::replicas::{self, Secondaries};
use crate::sqlserver::client::{Client, SqlServer};

/// How long the job may be silent before it counts as stopped, unless `capture_timeout` is set.
const DEFAULT_CAPTURE_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// Added to that where no finished scan shows that the job is alive. It exceeds the interval of the dummy commits.
const TIMEOUT_EXTENSION: Duration = Duration::from_secs(6 * 60);
/// Slightly more than the job's default polling interval, within which a job that has just started shows progress.
const STARTUP_GRACE_PERIOD: Duration = Duration::from_secs(6);
const DEFAULT_RETENTION: Duration = Duration::from_secs(3 * 86_400);
const SECONDS_PER_DAY: f64 = 86_400.0;

pub const REMEDY: &str = "start SQL Server Agent, then run EXEC sys.sp_cdc_start_job; after a failover or a restore, \
    first run EXEC sys.sp_cdc_add_job N'capture'; sys.dm_cdc_errors lists the job's failures; if the job pauses \
    for longer by design, raise `capture_timeout` under [source]";

/// The job's state at one time. Times are UTC.
#[derive(Clone)]
pub struct CaptureJobStatus {
    pub now: DateTimeValue,
    pub newest: Option<(Lsn, DateTimeValue)>,
    pub can_see_scans: bool,
    pub secondaries: Secondaries,
    /// Minutes that the server's clock is ahead of UTC.
    offset: i64,
    /// The newest first.
    scans: Vec<Scan>,
    /// When the newest capture instance was made.
    enabled: Option<DateTimeValue>,
}

#[derive(Clone, PartialEq)]
struct Scan {
    id: i64,
    began: DateTimeValue,
    ended: Option<DateTimeValue>,
    failed: bool,
    transaction_count: u64,
    /// A run of empty scans shares one row.
    empty_scan_count: u64,
    /// Its phase and counters, which move while it works through a large transaction.
    counters: Vec<Option<String>>,
}

/// When a waiting loader last saw the job advance, by the server's clock.
#[derive(Default)]
struct Progress {
    commit_seen_at: Option<DateTimeValue>,
    scan_advanced_at: Option<DateTimeValue>,
}

impl Scan {
    fn found_nothing(&self) -> bool {
        self.ended.is_some() && !self.failed && self.transaction_count == 0
    }
}

impl CaptureJobStatus {
    pub fn read(server: &mut SqlServer) -> Result<Self> {
        // Scans come before the newest LSN, so that what they captured is in it.
        let sql = format!(
            "IF (HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'VIEW DATABASE STATE') = 1
                 OR HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'VIEW DATABASE PERFORMANCE STATE') = 1)
                AND CAST(DATABASEPROPERTYEX(DB_NAME(), 'Updateability') AS nvarchar(128)) = N'READ_WRITE'
                 SELECT TOP (2) session_id AS scan, start_time, end_time, error_count, tran_count, empty_scan_count,
                        scan_phase, current_lsn, log_record_count, command_count
                 FROM sys.dm_cdc_log_scan_sessions WHERE session_id > 0 ORDER BY session_id DESC;
             {}{}
             SELECT GETDATE() AS clock, DATEPART(tzoffset, SYSDATETIMEOFFSET()), MAX(create_date) FROM cdc.change_tables",
            server.build_versioned_read(
                "SELECT TOP (1) start_lsn AS newest, tran_end_time FROM cdc.lsn_time_mapping ORDER BY start_lsn DESC"
            ),
            Secondaries::build_queries(server)
        );
        let results = server.client.query_named_results(&sql)?;
        let rows = |name: &str| results.get(name).map_or(&[][..], Vec::as_slice);
        let clock = rows("clock").first().ok_or_else(|| Error::failed("the server did not tell its time"))?;
        let offset: i64 = clock.parse(1)?;
        let time = |row: &Record, index| row.parse_instant(index).map(|local| convert_to_utc(local, offset));
        let optional = |row: &Record, index| row.get_optional(index).map(|_| time(row, index)).transpose();
        let scan = |row: &Record| {
            let began = time(row, 1)?;
            Ok(Scan {
                id: row.parse(0)?,
                began,
                // A row that is being used again may still have the end of the scan before.
                ended: optional(row, 2)?.filter(|ended| *ended >= began),
                failed: row.parse_optional::<u64>(3)?.unwrap_or(0) > 0,
                transaction_count: row.parse_optional(4)?.unwrap_or(0),
                empty_scan_count: row.parse_optional(5)?.unwrap_or(0),
                counters: row.0.iter().skip(6).cloned().collect(),
            })
        };
        Ok(Self {
            now: time(clock, 0)?,
            newest: rows("newest").first().map(|row| Ok::<_, Error>((row.parse(0)?, time(row, 1)?))).transpose()?,
            can_see_scans: results.contains_key("scan"),
            secondaries: Secondaries::parse(rows)?,
            offset,
            scans: rows("scan").iter().map(scan).collect::<Result<_>>()?,
            enabled: optional(clock, 2)?,
        })
    }

    /// Every commit before this time has been captured.
    pub fn get_captured_time(&self) -> DateTimeValue {
        let mut scanned = self.scans.iter().filter(|scan| scan.found_nothing()).filter_map(|scan| scan.ended).max();
        if !self.secondaries.has_hardened(&self.secondaries) {
            scanned = scanned.min(self.secondaries.get_hardened_time().map(|local| convert_to_utc(local, self.offset)));
        }
        let latest = scanned.max(self.newest.map(|(_, time)| time));
        latest.or(self.enabled).map_or(self.now, |time| time.min(self.now))
    }

    /// A time alone is unreliable if the clock has been set back.
    fn is_since(&self, earlier: &Self, time: DateTimeValue) -> bool {
        earlier.now < time && time <= self.now
    }

    fn has_commit_since(&self, earlier: &Self) -> bool {
        self.newest > earlier.newest && self.newest.is_some_and(|(_, time)| self.is_since(earlier, time))
    }

    fn has_empty_scan_since(&self, earlier: &Self) -> bool {
        self.scans.iter().filter(|scan| scan.found_nothing() && !earlier.scans.contains(scan)).any(|scan| {
            let before = earlier.scans.iter().find(|old| old.id == scan.id).map_or(0, |old| old.empty_scan_count);
            // The first scan to end may have begun too early.
            self.is_since(earlier, scan.began) || scan.empty_scan_count >= before + 2
        })
    }

    /// The scan that has not ended. A job that was killed may leave one behind.
    fn find_active_scan(&self) -> Option<&Scan> {
        self.scans.first().filter(|scan| scan.ended.is_none() && !scan.failed)
    }

    /// Why commits seem to be captured no longer. `timeout` is the result of `JobSettings::compute_timeout`.
    pub fn explain_stop(&self, timeout: Duration) -> Option<Error> {
        self.explain_stop_since(timeout, &Progress::default())
    }

    fn explain_stop_since(&self, timeout: Duration, progress: &Progress) -> Option<Error> {
        let extended_timeout = timeout.saturating_add(TIMEOUT_EXTENSION);
        let last_commit = self.newest.map(|(_, time)| time).max(self.enabled).max(progress.commit_seen_at);
        let last_scan =
            self.scans.iter().filter(|scan| !scan.failed).map(|scan| scan.ended.unwrap_or(scan.began)).max();
        let silence = self.now.seconds_since(last_commit.max(last_scan).max(progress.scan_advanced_at)?);
        let is_scanning = self.find_active_scan().is_some();
        let max_silence = if self.can_see_scans && !is_scanning { timeout } else { extended_timeout };
        if silence > max_silence.as_secs_f64() {
            let state = match (self.scans.iter().any(|scan| scan.failed), is_scanning) {
                (true, _) => "is failing",
                (false, true) => "has not finished its scan",
                (false, false) => "is not running",
            };
            let cause = format!("the capture job {state}: it has captured nothing for {silence:.0} seconds");
            return Some(Error::failed(cause).remedy(REMEDY));
        }
        let stall = self.now.seconds_since(last_commit?.max(self.get_captured_time()));
        let is_stalled = self.can_see_scans
            && !is_scanning
            && !self.secondaries.has_hardened(&self.secondaries)
            && stall > extended_timeout.as_secs_f64();
        is_stalled.then(|| {
            let cause = format!(
                "the capture job waits for a secondary replica: it has captured nothing for {stall:.0} seconds"
            );
            Error::failed(cause).remedy(replicas::REMEDY)
        })
    }
}

fn convert_to_utc(local: DateTimeValue, offset_minutes: i64) -> DateTimeValue {
    local.plus_micros(-offset_minutes * 60_000_000)
}

/// Waits until the job has captured every commit made before this call. Only progress extends the timeout.
pub fn wait_for_capture_job(server: &mut SqlServer, settings: &SourceSettings) -> Result<CaptureJobStatus> {
    let start = CaptureJobStatus::read(server)?;
    // A scan proves something only if it began after the secondaries had the commits.
    let mut hardened = start.secondaries.has_hardened(&start.secondaries).then(|| start.clone());
    let mut progress = Progress { commit_seen_at: None, scan_advanced_at: start.find_active_scan().map(|_| start.now) };
    let mut previous = start.clone();
    let mut delay = Duration::from_millis(10);
    let started_at = Instant::now();
    let mut known_timeout = None;
    loop {
        sleep_unless_cancelled(delay)?;
        delay = (delay * 2).min(Duration::from_millis(250));
        let current = CaptureJobStatus::read(server)?;
        if current.has_commit_since(&start)
            || hardened.as_ref().is_some_and(|since| current.has_empty_scan_since(since))
        {
            return Ok(current);
        }
        if hardened.is_none() && current.secondaries.has_hardened(&start.secondaries) {
            hardened = Some(current.clone());
        }
        if current.newest != previous.newest {
            progress.commit_seen_at = Some(current.now);
        }
        if current.find_active_scan().is_some_and(|scan| previous.find_active_scan() != Some(scan)) {
            progress.scan_advanced_at = Some(current.now);
        }
        if started_at.elapsed() >= STARTUP_GRACE_PERIOD {
            let timeout = match known_timeout {
                Some(timeout) => timeout,
                None => {
                    log::info!("waiting for SQL Server's capture job to reach the start of this run");
                    *known_timeout.insert(JobSettings::read(server)?.compute_timeout(settings))
                }
            };
            if let Some(error) = current.explain_stop_since(timeout, &progress) {
                return Err(error);
            }
        }
        previous = current;
    }
}

/// The settings of the capture and cleanup jobs, which only the database's owners may see.
#[derive(Default)]
pub struct JobSettings {
    polling_interval: Duration,
    pub retention: Option<Duration>,
}

impl JobSettings {
    pub fn read(server: &mut SqlServer) -> Result<Self> {
        match Self::query_jobs(&mut server.client) {
            // After a restore or a failover the jobs may be missing, which their silence then shows.
            Err(error) if error.kind != ErrorKind::Transient => {
                log::warn!("the settings of the capture jobs are unknown: {}", error.cause);
                Ok(Self::default())
            }
            jobs => jobs,
        }
    }

    fn query_jobs(client: &mut Client) -> Result<Self> {
        let mut jobs = Self::default();
        client.send_batch("IF IS_MEMBER('db_owner') = 1 EXEC sys.sp_cdc_help_jobs".to_owned())?;
        while client.next_rows()? {
            let indexes = ["job_type", "pollinginterval", "retention"].map(|name| client.find_column_index(name));
            let [Some(kind), Some(polling_interval), Some(retention)] = indexes else { continue };
            for row in client.read_records()? {
                match row.get_text(kind) {
                    "capture" => jobs.polling_interval = Duration::from_secs(row.parse(polling_interval)?),
                    _ => jobs.retention = Some(Duration::from_secs(row.parse::<u64>(retention)? * 60)),
                }
            }
        }
        Ok(jobs)
    }

    /// How long the capture job may be silent.
    pub fn compute_timeout(&self, settings: &SourceSettings) -> Duration {
        settings.capture_timeout.unwrap_or(DEFAULT_CAPTURE_TIMEOUT).saturating_add(self.polling_interval)
    }

    /// A warning, if changes of this age in seconds should have been cleaned up. The job runs once a day.
    pub fn check_cleanup_backlog(&self, oldest: f64) -> Option<String> {
        self.retention.filter(|retention| oldest > retention.as_secs_f64() + 2.0 * SECONDS_PER_DAY).map(|_| {
            format!(
                "the cleanup job is not keeping up, so the change tables grow: they hold {:.0} days; \
                 see its history in SQL Server Agent",
                oldest / SECONDS_PER_DAY
            )
        })
    }

    /// `configured` is what the package file asks for.
    pub fn estimate_retention(&self, configured: Option<Duration>) -> Duration {
        self.retention.or(configured).unwrap_or(DEFAULT_RETENTION)
    }
}
