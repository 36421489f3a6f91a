//! The node agent: the process that users know as the node agent, and the router and rank processes that it
//! starts.

pub mod amendment;
pub mod banner;
pub mod binary;
pub mod bundle;
mod children;
pub mod entry;
mod languages;
pub mod node;
pub mod peers;
mod ports;
mod rank_process;
mod router_process;
pub mod run_dir;
pub mod signals;
mod spec;
pub mod task;

/// Like `println!`, but a closed pipe is an error and not a panic.
#[macro_export]
macro_rules! say {
    ($($text:tt)*) => {
        std::io::Write::write_all(&mut std::io::stdout(), (format!($($text)*) + "\n").as_bytes())
    };
}

/// Runs everything on the calling thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup or a disk that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
