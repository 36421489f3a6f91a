//! The worker processes, and the one that forks them. That one builds the trie of tokens, so a worker starts at once.
//!
//! A worker has two threads. One does the jobs. The other reads them, and ends the process when its socket closes or a
//! limit is passed.

use std::collections::HashMap;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use bulkhead_platform::{Usage, exit_at_once};
use prost::Message;

use crate::compiler::Cursor;
use crate::wire::{Answer, Mask, Step, Task, Verdict, WorkerJob, frame};
use crate::{Compiler, Flaw, Outline};

/// Beyond what it shares with its parent.
const MAX_MEMORY_BYTES: u64 = 160 << 20;
/// Compiling recurses along a chain of references. Only what is used counts as memory.
const STACK_BYTES: usize = 512 << 20;
const POLL: Duration = Duration::from_millis(5);

/// The whole life of the process that forks workers: one for each socket that comes over its standard input.
pub fn serve(vocabulary: &Path) -> anyhow::Result<()> {
    let vocabulary = serde_json::from_slice(&std::fs::read(vocabulary)?)?;
    let compiler = Compiler::new(vocabulary).map_err(|error| error.to_string());
    // llguidance turns its own panics into errors.
    std::panic::set_hook(Box::new(|_| {}));
    // SAFETY: this process has started no thread.
    let socket = unsafe { bulkhead_platform::fork_for_each_socket() }?;
    let worker = Worker { socket, at_start: Usage::now(), job: Mutex::default() };
    let (jobs, queue) = mpsc::channel();
    std::thread::scope(|scope| {
        let work = || {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| worker.work(&compiler, queue)));
            exit_at_once(1)
        };
        if std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).is_ok() {
            let _ = worker.read_jobs(&jobs);
        }
        exit_at_once(0)
    })
}

struct Worker {
    socket: UnixStream,
    at_start: Usage,
    job: Mutex<Option<Running>>,
}

struct Running {
    began: Duration,
    limit: Duration,
    suspect: Flaw,
}

impl Worker {
    fn job(&self) -> MutexGuard<'_, Option<Running>> {
        self.job.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_jobs(&self, jobs: &mpsc::Sender<WorkerJob>) -> anyhow::Result<()> {
        let mut reader = BufReader::new(Watch { worker: self, is_polling: false });
        loop {
            let mut length = [0; 4];
            reader.read_exact(&mut length)?;
            let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
            reader.read_exact(&mut bytes)?;
            let job = WorkerJob::decode(&*bytes)?;
            let began = Usage::now().processor_time;
            let limit = Duration::from_micros(job.limit_us);
            *self.job() = Some(Running { began, limit, suspect: Flaw::default() });
            jobs.send(job)?;
        }
    }

    fn work(&self, compiler: &Result<Compiler, String>, queue: mpsc::Receiver<WorkerJob>) {
        let mut start = None::<Cursor>;
        let mut outputs = HashMap::new();
        let flaw = |cause: &String| Flaw { cause: cause.clone(), ..Flaw::default() };
        for WorkerJob { task, closed, .. } in queue {
            closed.iter().for_each(|output| _ = outputs.remove(output));
            let answer = compiler.as_ref().map_err(flaw).and_then(|compiler| match task.expect("a job has a task") {
                Task::Write(outline) => {
                    let outline: Outline = serde_json::from_str(&outline).map_err(|error| flaw(&error.to_string()))?;
                    let suspect = |slot, path: &str| {
                        self.job()
                            .iter_mut()
                            .for_each(|job| (job.suspect.slot, job.suspect.path) = (slot, path.into()));
                    };
                    outline
                        .write(compiler, &suspect)
                        .map(|(lark, costliest)| Answer { lark, ..verdict(Verdict::Done, &costliest) })
                }
                Task::Compile(lark) => {
                    start = compiler.compile(&lark).map_err(|cause| flaw(&cause))?;
                    start.as_ref().map(|_| Answer::default()).ok_or_else(Flaw::default)
                }
                Task::Step(Step { output, token, wants_mask, draft }) => {
                    let cursor =
                        outputs.entry(output).or_insert_with(|| start.as_ref().expect("it is compiled").fork());
                    token.is_none_or(|token| cursor.advance(token)).then_some(()).ok_or_else(Flaw::default)?;
                    let masks = if wants_mask { cursor.masks_along(&draft) } else { Vec::new() };
                    Ok(Answer { masks: masks.into_iter().map(|bits| Mask { bits }).collect(), ..Answer::default() })
                }
            });
            // The lock is held while it answers, so that a limit does not give a second answer.
            let mut job = self.job();
            let running = job.take().expect("its job was noted");
            let (took, memory_bytes) = self.hold_to_limits(&running);
            let answer = answer.unwrap_or_else(|flaw| verdict(Verdict::Failed, &flaw));
            self.answer(&Answer { took_us: took.as_micros() as u64, memory_bytes, ..answer });
        }
    }

    /// Returns the job's time and the worker's memory, unless either is too much.
    fn hold_to_limits(&self, Running { began, limit, suspect }: &Running) -> (Duration, u64) {
        let now = Usage::now();
        let took = now.processor_time - *began;
        let bytes = now.peak_bytes.saturating_sub(self.at_start.peak_bytes);
        let (over, cause) = match () {
            () if bytes > MAX_MEMORY_BYTES => {
                (Verdict::OverMemory, format!("{} MiB of memory", MAX_MEMORY_BYTES >> 20))
            }
            () if took > *limit => (Verdict::OverTime, format!("{limit:?} of processor time")),
            () => return (took, bytes),
        };
        self.answer(&verdict(over, &Flaw { cause: format!("it takes more than {cause}"), ..suspect.clone() }));
        exit_at_once(0)
    }

    fn answer(&self, answer: &Answer) {
        if (&self.socket).write_all(&frame(answer)).is_err() {
            exit_at_once(0);
        }
    }
}

fn verdict(verdict: Verdict, flaw: &Flaw) -> Answer {
    Answer { verdict: verdict.into(), flaw: serde_json::to_string(flaw).unwrap_or_default(), ..Answer::default() }
}

/// Reads the socket, and meanwhile holds a running job to its limits.
struct Watch<'a> {
    worker: &'a Worker,
    is_polling: bool,
}

impl Read for Watch<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let is_busy = self.worker.job().as_ref().map(|job| self.worker.hold_to_limits(job)).is_some();
            if std::mem::replace(&mut self.is_polling, is_busy) != is_busy {
                self.worker.socket.set_read_timeout(is_busy.then_some(POLL))?;
            }
            match (&self.worker.socket).read(buffer) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {}
                outcome => return outcome,
            }
        }
    }
}
