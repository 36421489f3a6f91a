//! The flight recorder's files: JSON lines, in segments of which the oldest are deleted.
//!
//! A segment is named `SERIES-MICROSECONDS.jsonl`, and its first line has the format's version. It is never written to
//! again after an error or by a later launch, so a torn line is always a last line, and costs only itself.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::record::{Record, Series};

const FORMAT_VERSION: u32 = 1;
const SEGMENTS_PER_SERIES: u64 = 8;
const QUEUED_RECORDS: usize = 16_384;
/// A machine that loses power loses no more than this.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// Records from two processes reach the file slightly out of order.
const DISORDER_US: u64 = 60_000_000;

#[derive(Serialize, Deserialize)]
struct Header {
    bulkhead_flight_recorder: u32,
}

enum Request {
    Write(Arc<Record>),
    Flush(mpsc::Sender<()>),
}

/// Hands records to a thread that writes them.
pub(crate) struct Recorder {
    requests: mpsc::SyncSender<Request>,
    dropped: Arc<AtomicU64>,
}

impl Recorder {
    pub fn start(folder: PathBuf, bytes: u64) -> io::Result<Self> {
        let (requests, queue) = mpsc::sync_channel(QUEUED_RECORDS);
        let dropped = Arc::<AtomicU64>::default();
        let mut writers = Series::ALL.map(|series| Writer::new(folder.clone(), series, bytes / 3));
        let lost = Arc::clone(&dropped);
        let mut has_warned = false;
        std::thread::Builder::new().name("recorder".into()).spawn(move || {
            for request in queue {
                match request {
                    Request::Flush(done) => _ = done.send(()),
                    Request::Write(record) => {
                        let Err(error) = writers[record.series() as usize].write(&record) else { continue };
                        lost.fetch_add(1, Ordering::Relaxed);
                        if !std::mem::replace(&mut has_warned, true) {
                            let folder = folder.display();
                            tracing::warn!(
                                "the flight recorder cannot write in {folder}, and will keep trying: {error}"
                            );
                        }
                    }
                }
            }
        })?;
        Ok(Self { requests, dropped })
    }

    pub fn write(&self, record: Arc<Record>) {
        if self.requests.try_send(Request::Write(record)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    /// Waits, within a deadline, until all that it was given has been written.
    pub fn flush(&self) {
        let (done, is_done) = mpsc::channel();
        if self.requests.try_send(Request::Flush(done)).is_ok() {
            let _ = is_done.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}

struct Writer {
    folder: PathBuf,
    series: Series,
    bytes: u64,
    /// With the bytes that it has, and when it was last synced.
    segment: Option<(File, u64, Instant)>,
    failed_at: Option<Instant>,
}

impl Writer {
    fn new(folder: PathBuf, series: Series, bytes: u64) -> Self {
        Self { folder, series, bytes, segment: None, failed_at: None }
    }

    fn write(&mut self, record: &Record) -> io::Result<()> {
        if self.failed_at.is_some_and(|then| then.elapsed() < RETRY_AFTER) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let outcome = self.append(record.at_us, &record.to_line());
        self.failed_at = outcome.is_err().then(Instant::now);
        outcome
    }

    fn append(&mut self, at_us: u64, line: &str) -> io::Result<()> {
        let length = line.len() as u64;
        let most = self.bytes / SEGMENTS_PER_SERIES;
        let (mut file, written, mut synced) = match self.segment.take() {
            Some(segment) if segment.1 + length <= most => segment,
            _ => self.begin_segment(at_us, self.bytes - most)?,
        };
        file.write_all(line.as_bytes())?;
        if self.series == Series::Events || synced.elapsed() > SYNC_INTERVAL {
            file.sync_data()?;
            synced = Instant::now();
        }
        self.segment = Some((file, written + length, synced));
        Ok(())
    }

    fn begin_segment(&self, at_us: u64, bytes_to_keep: u64) -> io::Result<(File, u64, Instant)> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let older = segments(&self.folder, self.series)?;
        let mut kept = 0;
        for (_, path) in older.iter().rev() {
            let bytes = path.metadata().map_or(0, |file| file.len());
            kept += bytes;
            // A full disk leaves empty ones.
            if bytes == 0 || kept > bytes_to_keep {
                fs::remove_file(path)?;
            }
        }
        // The clock may have been set back.
        let number = older.last().map_or(at_us, |(last, _)| at_us.max(last + 1));
        let mut file = File::create_new(self.folder.join(format!("{}-{number}.jsonl", name(self.series))))?;
        let header = serde_json::to_string(&Header { bulkhead_flight_recorder: FORMAT_VERSION })? + "\n";
        file.write_all(header.as_bytes())?;
        Ok((file, header.len() as u64, Instant::now()))
    }
}

fn name(series: Series) -> &'static str {
    match series {
        Series::Events => "events",
        Series::Requests => "requests",
        Series::Gauges => "gauges",
    }
}

/// The oldest first, each with the time of its first record.
fn segments(folder: &Path, series: Series) -> io::Result<Vec<(u64, PathBuf)>> {
    let number = |file: &str| file.strip_prefix(name(series))?.strip_prefix('-')?.strip_suffix(".jsonl")?.parse().ok();
    let numbered = |entry: fs::DirEntry| Some((number(entry.file_name().to_str()?)?, entry.path()));
    let mut segments: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(numbered).collect();
    segments.sort_unstable();
    Ok(segments)
}

/// Every whole record of these series from `since_us` on, in the order of time.
pub fn read(folder: &Path, series: &[Series], since_us: u64) -> anyhow::Result<Vec<Record>> {
    let mut records = Vec::new();
    for &series in series.iter().filter(|_| folder.exists()) {
        let segments = segments(folder, series).with_context(|| format!("cannot read {}", folder.display()))?;
        let too_old = segments.iter().skip(1).take_while(|(next, _)| next + DISORDER_US < since_us).count();
        // One may be deleted meanwhile.
        for (path, file) in segments[too_old..].iter().filter_map(|(_, path)| Some((path, File::open(path).ok()?))) {
            let mut lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
            let header = lines.next().and_then(|line| serde_json::from_slice::<Header>(&line).ok());
            let version = header.map_or(FORMAT_VERSION, |header| header.bulkhead_flight_recorder);
            ensure!(
                version <= FORMAT_VERSION,
                "{} has format {version}, and this release reads up to {FORMAT_VERSION}",
                path.display()
            );
            let whole = lines.filter_map(|line| serde_json::from_slice::<Record>(&line).ok());
            records.extend(whole.filter(|record| record.at_us >= since_us));
        }
    }
    records.sort_by_key(|record| record.at_us);
    Ok(records)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Entry, Event};

    fn event(at_us: u64) -> Record {
        Record { at_us, node: None, entry: Entry::Event(Event { message: "é".repeat(20), ..Event::default() }) }
    }

    fn times(folder: &Path, since_us: u64) -> Vec<u64> {
        read(folder, &Series::ALL, since_us).unwrap().iter().map(|record| record.at_us).collect()
    }

    #[test]
    fn it_keeps_the_newest_records_within_its_size_over_many_launches() {
        let folder = tempfile::tempdir().unwrap();
        for launch in 0..20 {
            let mut writer = Writer::new(folder.path().into(), Series::Gauges, 16_000);
            for second in 100 * launch..100 * (launch + 1) {
                writer.write(&event(second * 1_000_000)).unwrap();
                let files = segments(folder.path(), Series::Gauges).unwrap();
                assert!(files.iter().map(|(_, path)| path.metadata().unwrap().len()).sum::<u64>() <= 16_000);
            }
        }
        let kept = times(folder.path(), 0);
        assert!(
            kept.len() > 90 && kept.iter().rev().zip((0..2000).rev()).all(|(at, second)| *at == second * 1_000_000)
        );
        assert_eq!(times(folder.path(), 1_990_000_000).len(), 10);
    }

    #[test]
    fn a_write_that_is_torn_at_any_byte_costs_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(folder.path().into(), Series::Gauges, 1 << 20);
        (1..=2).for_each(|at_us| writer.write(&event(at_us)).unwrap());
        let (_, path) = segments(folder.path(), Series::Gauges).unwrap().remove(0);
        let whole = fs::read(&path).unwrap();
        let line = event(1).to_line().len();
        Writer::new(folder.path().into(), Series::Gauges, 1 << 20).write(&event(3)).unwrap();
        for cut in 0..whole.len() - 1 {
            fs::write(&path, [&whole[..cut], &vec![0; cut % 2 * 9]].concat()).unwrap();
            let expected: &[u64] = if cut >= whole.len() - line { &[1, 3] } else { &[3] };
            assert!(times(folder.path(), 0) == expected || cut == whole.len() - line - 1, "{cut}");
        }
    }

    #[test]
    fn a_later_format_is_named_and_not_misread() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("events-1.jsonl"), "{\"bulkhead_flight_recorder\": 2}\n").unwrap();
        assert!(read(folder.path(), &Series::ALL, 0).unwrap_err().to_string().contains("has format 2"));
    }
}
