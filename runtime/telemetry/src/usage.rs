//! What each tenant has used, in files that nothing deletes.
//!
//! Each file is one router's, for at most an hour. Its first line has the format's version, and each other line has
//! what was used since the line before. A line counts only if it is whole, so a torn write is never counted twice.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Write};
use std::ops::{AddAssign, Range};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::record::now_us;

const FORMAT_VERSION: u32 = 1;
const FOLDER: &str = "usage";
const WRITE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// A machine that loses power loses no more than this.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);
const FILE_SPAN: Duration = Duration::from_hours(1);
const MINUTE_US: u64 = 60_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub requests: u64,
    /// With the cached ones.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

/// By tenant, and then by model or adapter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals(pub BTreeMap<String, BTreeMap<String, Usage>>);

#[derive(Serialize, Deserialize)]
struct Header {
    bulkhead_usage: u32,
}

#[derive(Serialize, Deserialize)]
struct Line {
    at_us: u64,
    tenants: Totals,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.output_tokens += other.output_tokens;
    }
}

impl Totals {
    fn entry(&mut self, tenant: &str, model: &str) -> &mut Usage {
        self.0.entry(tenant.into()).or_default().entry(model.into()).or_default()
    }

    pub fn add(&mut self, other: &Self) {
        for (tenant, models) in &other.0 {
            models.iter().for_each(|(model, usage)| *self.entry(tenant, model) += *usage);
        }
    }
}

/// One tenant's use of one model, since it was last written.
#[derive(Default)]
pub struct Account(Mutex<Usage>);

impl Account {
    pub fn add(&self, usage: Usage) {
        *locked(&self.0) += usage;
    }
}

type Accounts = Mutex<BTreeMap<[String; 2], Arc<Account>>>;

/// A router's. A thread of its own does the writing.
pub struct Ledger {
    accounts: Arc<Accounts>,
    /// With whether the file is to be closed.
    flushes: mpsc::Sender<(bool, oneshot::Sender<()>)>,
}

impl Ledger {
    pub fn start(recorder_folder: &Path) -> io::Result<Self> {
        let accounts = Arc::<Accounts>::default();
        let (flushes, asked) = mpsc::channel::<(bool, oneshot::Sender<()>)>();
        let shared = Arc::clone(&accounts);
        let mut writer = Writer::new(recorder_folder.join(FOLDER));
        std::thread::Builder::new().name("usage".into()).spawn(move || {
            let mut interval = IDLE_INTERVAL;
            while let flush @ (Ok(_) | Err(mpsc::RecvTimeoutError::Timeout)) = asked.recv_timeout(interval) {
                locked(&shared).retain(|[tenant, model], account| {
                    let is_in_use = Arc::strong_count(account) > 1;
                    let usage = Some(std::mem::take(&mut *locked(&account.0))).filter(|it| *it != Usage::default());
                    usage.into_iter().for_each(|usage| *writer.unwritten.entry(tenant, model) += usage);
                    is_in_use
                });
                writer.write(now_us(), matches!(flush, Ok((true, _))));
                flush.into_iter().for_each(|(_, done)| _ = done.send(()));
                interval = if writer.is_done() && locked(&shared).is_empty() { IDLE_INTERVAL } else { WRITE_INTERVAL };
            }
        })?;
        Ok(Self { accounts, flushes })
    }

    pub fn account(&self, tenant: &str, model: &str) -> Arc<Account> {
        let mut accounts = locked(&self.accounts);
        if accounts.is_empty() {
            // It wakes the writer.
            let _ = self.flushes.send((false, oneshot::channel().0));
        }
        Arc::clone(accounts.entry([tenant.into(), model.into()]).or_default())
    }

    /// Returns when all usage so far has been given to the disk.
    pub async fn flush(&self, closes_file: bool) {
        let (done, is_done) = oneshot::channel();
        let _ = self.flushes.send((closes_file, done));
        let _ = is_done.await;
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Writer {
    folder: PathBuf,
    /// It is kept for as long as the disk refuses it.
    unwritten: Totals,
    file: Option<OpenFile>,
    is_failing: bool,
}

struct OpenFile {
    path: PathBuf,
    file: File,
    opened: Instant,
    unsynced_since: Option<Instant>,
    /// All that it holds, by the time of each minute's last line.
    minutes: Vec<Line>,
}

impl Writer {
    fn new(folder: PathBuf) -> Self {
        Self { folder, unwritten: Totals::default(), file: None, is_failing: false }
    }

    fn is_done(&self) -> bool {
        self.unwritten.0.is_empty() && self.file.as_ref().is_none_or(|open| open.unsynced_since.is_none())
    }

    fn write(&mut self, at_us: u64, closes_file: bool) {
        let outcome = if self.unwritten.0.is_empty() { Ok(()) } else { self.append(at_us) };
        if let (Err(error), false) = (&outcome, self.is_failing) {
            tracing::error!("usage cannot be written in {}, and is kept in memory: {error}", self.folder.display());
        }
        self.is_failing = outcome.is_err();
        if let Some(open) = &mut self.file
            && open.unsynced_since.take_if(|since| closes_file || since.elapsed() > SYNC_INTERVAL).is_some()
        {
            let _ = open.file.sync_data();
        }
        // If this fails, the file stays as it is.
        self.file.take_if(|open| closes_file || open.opened.elapsed() > FILE_SPAN).map(OpenFile::compact);
    }

    fn append(&mut self, at_us: u64) -> io::Result<()> {
        // Nothing is written after a line that may be torn.
        let mut open = self.file.take().map_or_else(|| OpenFile::create(&self.folder, at_us), Ok)?;
        let line = Line { at_us, tenants: self.unwritten.clone() };
        open.file.write_all(text_of(&line).as_bytes())?;
        self.unwritten = Totals::default();
        match open.minutes.last_mut().filter(|last| last.at_us / MINUTE_US == at_us / MINUTE_US) {
            Some(last) => {
                last.at_us = at_us;
                last.tenants.add(&line.tenants);
            }
            None => open.minutes.push(line),
        }
        open.unsynced_since.get_or_insert_with(Instant::now);
        self.file = Some(open);
        Ok(())
    }
}

impl OpenFile {
    fn create(folder: &Path, at_us: u64) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let path = folder.join(format!("{at_us}-{:016x}.jsonl", fastrand::u64(..)));
        let mut file = File::create_new(&path)?;
        file.write_all(text_of(&Header { bulkhead_usage: FORMAT_VERSION }).as_bytes())
            .inspect_err(|_| _ = fs::remove_file(&path))?;
        Ok(Self { path, file, opened: Instant::now(), unsynced_since: None, minutes: Vec::new() })
    }

    /// Leaves a line for each minute.
    fn compact(self) -> io::Result<()> {
        let draft = self.path.with_extension("part");
        let mut file = File::create(&draft)?;
        let text =
            text_of(&Header { bulkhead_usage: FORMAT_VERSION }) + &String::from_iter(self.minutes.iter().map(text_of));
        file.write_all(text.as_bytes()).and_then(|()| file.sync_data()).and_then(|()| fs::rename(draft, self.path))
    }
}

fn text_of(line: &impl Serialize) -> String {
    serde_json::to_string(line).expect("every key is a string") + "\n"
}

/// Within a period, by the name of each file, since nodes may share a folder.
pub fn read(recorder_folder: &Path, period_us: &Range<u64>) -> anyhow::Result<BTreeMap<String, Totals>> {
    let folder = recorder_folder.join(FOLDER);
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    let mut all = BTreeMap::new();
    let entries = match fs::read_dir(&folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(all),
        entries => entries.with_context(|| cannot_read(&folder))?,
    };
    for entry in entries {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "jsonl") {
            let totals = read_file(&entry.path(), period_us).with_context(|| cannot_read(&entry.path()))?;
            all.insert(entry.file_name().to_string_lossy().into(), totals);
        }
    }
    Ok(all)
}

fn read_file(path: &Path, period_us: &Range<u64>) -> anyhow::Result<Totals> {
    let (mut file, mut text, mut totals) = (BufReader::new(File::open(path)?), Vec::new(), Totals::default());
    file.read_until(b'\n', &mut text)?;
    let version = serde_json::from_slice::<Header>(&text).map_or(FORMAT_VERSION, |header| header.bulkhead_usage);
    ensure!(version <= FORMAT_VERSION, "it has format {version}, and this release reads up to {FORMAT_VERSION}");
    for number in 2.. {
        text.clear();
        file.read_until(b'\n', &mut text)?;
        if !text.ends_with(b"\n") {
            break;
        }
        let line: Line = serde_json::from_slice(&text)
            .with_context(|| format!("line {number} is damaged; mend it, or delete it to leave its usage out"))?;
        if period_us.contains(&line.at_us) {
            totals.add(&line.tenants);
        }
    }
    Ok(totals)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requests(folder: &Path, period_us: Range<u64>) -> u64 {
        read(folder, &period_us).unwrap().values().flat_map(|it| it.0.get("a")).map(|models| models["m"].requests).sum()
    }

    fn write_one(writer: &mut Writer, at_us: u64, closes_file: bool) {
        writer.unwritten.entry("a", "m").requests += 1;
        writer.write(at_us, closes_file);
    }

    #[test]
    fn a_closed_file_has_a_line_a_minute_and_a_torn_line_is_not_counted() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(folder.path().join(FOLDER));
        (0..180).for_each(|second| write_one(&mut writer, second * 1_000_000, second == 179));
        assert_eq!([0..u64::MAX, MINUTE_US..2 * MINUTE_US].map(|period| requests(folder.path(), period)), [180, 60]);
        let path = fs::read_dir(&writer.folder).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read_to_string(&path).unwrap();
        assert_eq!(whole.lines().count(), 4);
        fs::write(&path, whole.trim_end()).unwrap();
        assert_eq!(requests(folder.path(), 0..u64::MAX), 120);
        fs::write(&path, whole.replacen("tenants", "", 1)).unwrap();
        assert!(format!("{:#}", read(folder.path(), &(0..1)).unwrap_err()).contains("line 2 is damaged"));
        fs::write(&path, "{\"bulkhead_usage\": 2}\n").unwrap();
        assert!(format!("{:#}", read(folder.path(), &(0..1)).unwrap_err()).contains("has format 2"));
    }

    #[test]
    fn what_the_disk_refuses_is_written_once_it_can_be() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(folder.path().join(FOLDER));
        fs::write(&writer.folder, "").unwrap();
        (0..3).for_each(|at_us| write_one(&mut writer, at_us, false));
        fs::remove_file(&writer.folder).unwrap();
        write_one(&mut writer, 3, false);
        assert_eq!(requests(folder.path(), 0..u64::MAX), 4);
    }
}
