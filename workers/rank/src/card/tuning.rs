//! Runs the tuning child, drops any variant that ends or hangs it, and keeps the results on disk.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bulkhead_cuda::{Choices, Dropped, Fault, Tuning, TuningEvent, replace_file};
use bulkhead_proto::internal::Remark;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::child::{Checks, Reply, Request, TuningJob};

const FORMAT_VERSION: u32 = 1;
/// Between two replies, while no variant is on trial. Compiling and loading take far less.
const PREPARING_TIMEOUT: Duration = Duration::from_secs(180);
/// A trial takes under a second on a card.
const LEAST_TRIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A child that is killed from outside, as for lack of memory, is started again this often.
const MOST_KILLS: usize = 3;
const SIGKILL: i32 = 9;
const BEAT: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct TuningSupervisor {
    /// Makes a command that runs [`super::serve_tuning_request`].
    pub command: Arc<dyn Fn() -> io::Result<Command> + Send + Sync>,
    /// A variant that shows no progress for this long has hung.
    pub watchdog: Duration,
}

#[derive(Clone, Copy)]
pub(super) struct Observer<'a> {
    /// It is called many times a second.
    pub progress: &'a dyn Fn(),
    pub log: &'a dyn Fn(Remark),
}

#[derive(Serialize, Deserialize)]
struct CacheFile {
    format: u32,
    /// Everything that the results depend on.
    identity: String,
    tuning: Tuning,
}

struct Cache {
    path: PathBuf,
    identity: String,
}

/// A child that ended without its last reply.
struct Failure {
    /// What it last said.
    during: TuningEvent,
    fault: Fault,
    was_killed: bool,
}

/// It is killed when this is dropped.
struct Running(Child);

impl TuningSupervisor {
    /// From the cache, or else by tuning now. Whatever goes wrong, the rank can serve with the rest.
    pub(super) fn choices(&self, job: &TuningJob, identity: String, observer: Observer) -> Choices {
        let cache = Cache::of(job, identity);
        let mut tuning = cache.read();
        if !tuning.finished.contains(&job.key) {
            observer.inform(format!(
                "tuning the kernels for cuda:{}, which is done once for this kind of card and model",
                job.ordinal
            ));
            let _lock = cache.lock(observer.progress);
            // Another rank may have done it meanwhile.
            tuning = cache.read();
            if !tuning.finished.contains(&job.key) {
                let started = Instant::now();
                match self.tune(job, &mut tuning, observer) {
                    Ok(()) => observer.inform(format!(
                        "tuned the kernels for cuda:{} in {:.1}s",
                        job.ordinal,
                        started.elapsed().as_secs_f64()
                    )),
                    Err(error) => observer.warn(format!(
                        "tuning stopped on cuda:{}, and the rest takes the plain kernels: {error:#}",
                        job.ordinal
                    )),
                }
                cache.write(&tuning).unwrap_or_else(|error| observer.warn(format!("{error:#}")));
            }
        }
        tuning.choices(job.key)
    }

    /// Times every case of these jobs again, for cards of the kind that `identity` names. The results take the place of
    /// the cache's for those cases. A variant that was dropped stays so.
    pub fn retune(&self, jobs: &[TuningJob], identity: String) -> anyhow::Result<Tuning> {
        let cache = Cache::of(&jobs[0], identity);
        let observer = Observer { progress: &|| {}, log: &|remark| eprintln!("{}", remark.text) };
        let _lock = cache.lock(observer.progress);
        let earlier = cache.read();
        let mut tuning = Tuning { dropped: earlier.dropped.clone(), ..Tuning::default() };
        for job in jobs {
            if !tuning.finished.contains(&job.key) {
                self.tune(job, &mut tuning, observer)?;
            }
        }
        cache.write(&tuning.clone().over(earlier)).map(|()| tuning)
    }

    pub fn check(&self, job: &TuningJob) -> anyhow::Result<Checks> {
        match self.ask(&Request::Check(job.clone()), &mut |_| {}, &|| {})? {
            Ok(Reply::Checked(checks)) => Ok(checks),
            Ok(_) => bail!("the checks gave some other answer"),
            Err(Failure { fault, .. }) => bail!("the checks on cuda:{} {fault}", job.ordinal),
        }
    }

    /// Each restart drops a variant or a case, or counts a kill, so it comes to an end.
    fn tune(&self, job: &TuningJob, tuning: &mut Tuning, observer: Observer) -> anyhow::Result<()> {
        let mut kills = 0;
        loop {
            let request = Request::Tune(job.clone(), tuning.clone());
            let mut note = |event: TuningEvent| {
                if let TuningEvent::Dropped(dropped) = &event {
                    observer.warn(format!("dropped a variant on cuda:{}: {dropped}", job.ordinal));
                }
                tuning.note(&event);
            };
            match self.ask(&request, &mut note, observer.progress)? {
                Ok(_) => break,
                Err(Failure { was_killed: true, .. }) => {
                    kills += 1;
                    ensure!(
                        kills < MOST_KILLS,
                        "its process was killed {kills} times, by a person or for lack of memory"
                    );
                }
                Err(Failure { during: TuningEvent::Trying(trial), fault, .. }) => {
                    note(TuningEvent::Dropped(Dropped { trial, fault }))
                }
                Err(Failure { during: TuningEvent::Opening(case), fault: fault @ Fault::Fails(_), .. }) => {
                    observer.warn(format!(
                        "{case} takes the plain variant on cuda:{}, since tuning it {fault}",
                        job.ordinal
                    ));
                    note(TuningEvent::Tuned(case));
                }
                Err(Failure { fault, .. }) => bail!("its process {fault}"),
            }
        }
        tuning.finished.insert(job.key);
        Ok(())
    }

    fn ask(
        &self,
        request: &Request,
        note: &mut dyn FnMut(TuningEvent),
        progress: &dyn Fn(),
    ) -> anyhow::Result<Result<Reply, Failure>> {
        let spawned = (self.command)()?.stdout(Stdio::piped()).spawn();
        let mut child = Running(spawned.context("cannot start a process to tune in")?);
        let output = BufReader::new(child.0.stdout.take().expect("it was piped"));
        let (lines, received) = mpsc::channel();
        std::thread::Builder::new()
            .name("tuning".into())
            .spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| lines.send(line)))?;
        let line = serde_json::to_string(request)? + "\n";
        // It fails only if the child has ended, and the loop below finds out why.
        let _ = child.0.stdin.as_mut().expect("a child's is piped").write_all(line.as_bytes());

        let mut during = TuningEvent::Preparing;
        let mut heard = Instant::now();
        let fault = loop {
            progress();
            let limit = if matches!(during, TuningEvent::Trying(_)) {
                self.watchdog.max(LEAST_TRIAL_TIMEOUT)
            } else {
                PREPARING_TIMEOUT
            };
            match received.recv_timeout(BEAT).map(|line| serde_json::from_str(&line)) {
                Ok(Ok(Reply::Event(event))) => {
                    during = event.clone();
                    heard = Instant::now();
                    note(event);
                }
                Ok(Ok(Reply::Failed(cause))) => break Fault::Fails(cause),
                Ok(Ok(last)) => return Ok(Ok(last)),
                Err(RecvTimeoutError::Timeout) if heard.elapsed() < limit => {}
                Err(RecvTimeoutError::Timeout) => break Fault::Hangs,
                Ok(Err(_)) | Err(RecvTimeoutError::Disconnected) => {
                    child.0.kill()?;
                    let status = child.0.wait()?;
                    let fault = Fault::Fails(status.to_string());
                    let was_killed = status.signal() == Some(SIGKILL);
                    return Ok(Err(Failure { during, fault, was_killed }));
                }
            }
        };
        Ok(Err(Failure { during, fault, was_killed: false }))
    }
}

impl Observer<'_> {
    fn inform(self, text: String) {
        (self.log)(Remark { text, is_warning: false });
    }

    fn warn(self, text: String) {
        (self.log)(Remark { text, is_warning: true });
    }
}

impl Drop for Running {
    /// The wait is for the card's memory, which the rank is about to want.
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Cache {
    fn of(job: &TuningJob, identity: String) -> Self {
        let name = format!("{:016x}.json", xxh3_64(identity.as_bytes()));
        Self { path: job.cache.join("tuning").join(name), identity }
    }

    /// A file that cannot be read is as good as none.
    fn read(&self) -> Tuning {
        let file = fs::read(&self.path).ok().and_then(|bytes| serde_json::from_slice::<CacheFile>(&bytes).ok());
        file.filter(|file| file.format == FORMAT_VERSION && file.identity == self.identity)
            .map(|file| file.tuning)
            .unwrap_or_default()
    }

    fn write(&self, tuning: &Tuning) -> anyhow::Result<()> {
        let file = CacheFile { format: FORMAT_VERSION, identity: self.identity.clone(), tuning: tuning.clone() };
        replace_file(&self.path, &serde_json::to_vec(&file)?)
            .with_context(|| format!("cannot keep the tuning in {}", self.path.display()))
    }

    /// One rank tunes at a time, and the others then find its results. Where there are no locks, each tunes for itself.
    fn lock(&self, progress: &dyn Fn()) -> Option<File> {
        fs::create_dir_all(self.path.with_file_name("")).ok()?;
        let file = File::create(self.path.with_extension("lock")).ok()?;
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            progress();
            std::thread::sleep(BEAT);
        }
        Some(file)
    }
}
