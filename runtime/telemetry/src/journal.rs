//! A node's records: the latest in memory, and all of them in the flight recorder.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::record::{Record, Series};
use crate::recorder::{self, Recorder};

/// For each series. It is half an hour of a busy cluster's gauges.
const REMEMBERED_RECORDS: usize = 3600;

/// The latest records. They go to the disk too, but a diagnosis of a running cluster does not depend on that.
#[derive(Clone)]
pub struct Journal {
    recent: Arc<Mutex<[VecDeque<Arc<Record>>; 3]>>,
    recorder: Arc<Recorder>,
    folder: PathBuf,
}

impl Journal {
    pub fn open(folder: PathBuf, bytes: u64) -> std::io::Result<Self> {
        Ok(Self { recent: Arc::default(), recorder: Arc::new(Recorder::start(folder.clone(), bytes)?), folder })
    }

    pub fn add(&self, record: Record) {
        let record = Arc::new(record);
        let series = &mut self.recent()[record.series() as usize];
        series.drain(..usize::from(series.len() == REMEMBERED_RECORDS));
        series.push_back(Arc::clone(&record));
        self.recorder.write(record);
    }

    pub fn flush(&self) {
        self.recorder.flush();
    }

    /// What is on the disk, and what has not got there, in the order of time.
    pub fn history(&self, all: &[Series], since_us: u64) -> Vec<Record> {
        let mut records = Vec::new();
        for &series in all {
            let recent = self.read(&[series]);
            // During an upgrade the disk also has what the node's other supervisor writes.
            let remembered = HashSet::<_>::from_iter(recent.iter().map(|record| record.at_us));
            let stored = recorder::read(&self.folder, &[series], since_us).unwrap_or_else(|error| {
                tracing::warn!("going by what the node has in memory, since {error:#}");
                Vec::new()
            });
            records.extend(stored.into_iter().filter(|record| !remembered.contains(&record.at_us)));
            records.extend(recent.iter().filter(|record| record.at_us >= since_us).map(|record| Record::clone(record)));
        }
        records.sort_by_key(|record| record.at_us);
        records
    }

    /// The same, from memory alone.
    pub fn latest(&self, all: &[Series], since_us: u64) -> Vec<Record> {
        self.read(all).iter().filter(|record| record.at_us >= since_us).map(|record| Record::clone(record)).collect()
    }

    /// The records that the disk could not keep up with.
    pub(crate) fn dropped(&self) -> u64 {
        self.recorder.dropped()
    }

    pub(crate) fn read(&self, series: &[Series]) -> Vec<Arc<Record>> {
        let mut records = Vec::new();
        series.iter().for_each(|series| records.extend(self.recent()[*series as usize].iter().cloned()));
        records.sort_by_key(|record| record.at_us);
        records
    }

    fn recent(&self) -> MutexGuard<'_, [VecDeque<Arc<Record>>; 3]> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
