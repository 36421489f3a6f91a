//! Starts processes, most of which cannot outlive their parent.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sendfd::RecvWithFd;

use crate::os;

/// A command that runs this executable again and hands it the descriptors in `inherit`, under the same numbers.
///
/// Spawn it from a thread that lives as long as the process, and keep its standard input open: see [`become_child`].
pub fn child_command(inherit: Vec<RawFd>) -> io::Result<Command> {
    let mut command = Command::new(os::own_executable()?);
    // A process group of its own keeps a terminal's Ctrl-C for the parent, which drains in order.
    command.arg0("clusterctl").stdin(Stdio::piped()).process_group(0);
    let before_exec = move || {
        os::die_with_parent();
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGTTOU] {
            // SAFETY: ignoring a signal installs no handler. systemd sends SIGTERM to a whole service at once.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        keep_open(&inherit)
    };
    // SAFETY: the closure makes only async-signal-safe calls and does not allocate.
    unsafe { command.pre_exec(before_exec) };
    Ok(command)
}

/// A command whose process outlives this one and its terminal, and has the descriptors in `inherit`.
pub fn detached_command(program: &Path, inherit: Vec<RawFd>) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/");
    let before_exec = move || {
        // SAFETY: a new process leads no group, so this cannot fail, and it touches no memory.
        unsafe { libc::setsid() };
        keep_open(&inherit)
    };
    // SAFETY: the closure makes only async-signal-safe calls and does not allocate.
    unsafe { command.arg0("clusterctl").pre_exec(before_exec) };
    command
}

/// This process's own image, even if its file has been replaced.
pub fn own_executable() -> io::Result<PathBuf> {
    os::own_executable()
}

fn keep_open(descriptors: &[RawFd]) -> io::Result<()> {
    // SAFETY: clearing close-on-exec touches no memory.
    let has_failed = descriptors.iter().any(|fd| unsafe { libc::fcntl(*fd, libc::F_SETFD, 0) } == -1);
    if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// As [`inherited`], but it closes the original, so that no child gets it.
///
/// # Safety
/// Nothing else in this process may own the descriptor.
pub unsafe fn take_inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the caller gives it up.
    inherited(fd).inspect(|_| drop(unsafe { OwnedFd::from_raw_fd(fd) }))
}

/// The first call in a process that [`child_command`] started: it will exit when its parent's end of the pipe closes.
///
/// It returns the process's standard output, which is for the parent alone. Whatever a library prints there from now
/// on goes to the log.
pub fn become_child() -> io::Result<File> {
    os::name_process();
    std::thread::spawn(|| {
        while io::stdin().read(&mut [0]).is_ok_and(|count| count > 0) {}
        exit_at_once(0);
    });
    let to_parent = inherited(libc::STDOUT_FILENO)?;
    // SAFETY: replacing a standard descriptor touches no memory, and leaves it open.
    unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) };
    Ok(to_parent.into())
}

/// Forks for each socket that is sent over standard input, and returns that socket in the child. The parent exits when
/// its input closes. A child gives way to others for the processor, and is the first to be killed for memory.
///
/// # Safety
/// The process must have no other thread.
pub unsafe fn fork_for_each_socket() -> io::Result<UnixStream> {
    os::name_process();
    let control = UnixStream::from(inherited(libc::STDIN_FILENO)?);
    // SAFETY: ignoring a signal installs no handler. Children are then reaped by the kernel.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    loop {
        let mut received = [-1];
        if control.recv_with_fd(&mut [0], &mut received)?.1 == 0 {
            exit_at_once(0);
        }
        // SAFETY: the descriptor has just arrived, so nothing else owns it.
        let socket = unsafe { UnixStream::from_raw_fd(received[0]) };
        // SAFETY: with one thread, no lock is held in the copy. If it fails, the socket closes and its sender sees
        // that.
        if unsafe { libc::fork() } == 0 {
            os::die_with_parent();
            os::lower_thread_priority();
            let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
            return Ok(socket);
        }
    }
}

/// Whatever this process and its later children write to standard error goes to `file`.
pub fn redirect_errors(file: &File) {
    // SAFETY: replacing a standard descriptor touches no memory, and leaves it open.
    unsafe { libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO) };
}

/// Runs no exit handlers: the CUDA driver's would wait for a card that hangs.
pub fn exit_at_once(code: i32) -> ! {
    // SAFETY: it ends the process, and touches no memory.
    unsafe { libc::_exit(code) }
}

/// Whether this process was started with the signal ignored, as `nohup` does with SIGHUP.
pub fn ignores_signal(signal: i32) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads the present one.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}

/// A handle on a descriptor that the parent passed down.
pub fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: duplicating a descriptor touches no memory, and fails if it is not open.
    match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// For this process, or a child that has not been waited for, so that its id cannot have been reused.
pub fn send_signal(pid: u32, signal: i32) {
    // SAFETY: plain integers.
    unsafe { libc::kill(pid as libc::pid_t, signal) };
}

/// The user that this process runs as.
pub fn user_id() -> u32 {
    // SAFETY: geteuid cannot fail.
    unsafe { libc::geteuid() }
}

/// Lets bulk work on the calling thread give way to the threads that serve streams.
pub fn lower_thread_priority() {
    os::lower_thread_priority();
}

/// Raises the limit on open files towards `wanted`, and returns the limit now in force.
pub fn raise_open_file_limit(wanted: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointers are valid for the length of each call.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit);
        let raised = libc::rlimit { rlim_cur: limit.rlim_cur.max(wanted).min(limit.rlim_max), ..limit };
        if libc::setrlimit(libc::RLIMIT_NOFILE, &raw const raised) == 0 { raised.rlim_cur } else { limit.rlim_cur }
    }
}
