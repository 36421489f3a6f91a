//! Reaches a node through the system's ssh, with the user's own ssh configuration.
//!
//! The scripts are fixed but for a digest and a size. They have no single quote, and so suit any login shell.

use std::process::Stdio;

use anyhow::{Context, ensure};
use tokio::process::Command;

use bulkhead_agent::binary::{self, FOLDER_IN_SHELL};
use bulkhead_agent::task::{Task, TaskProcess, complaint};
use bulkhead_config::Node;

/// Each may be running, or be what an upgrade is rolled back to.
const KEPT_BINARIES: usize = 4;
const IS_ABSENT: i32 = 3;

fn command(node: &Node, script: &str) -> Command {
    let mut command = Command::new("ssh");
    // Several nodes are reached at once, so none may ask for a password.
    let options = ["BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10", "RemoteCommand=none"];
    command.arg("-T").args(options.iter().flat_map(|option| ["-o", option]));
    command.args(["--", &node.ssh, &format!("sh -c 'd={FOLDER_IN_SHELL}; {script}'")]);
    // A terminal's Ctrl-C is for the launcher, which then stops the nodes in order.
    command.process_group(0).kill_on_drop(true).stderr(Stdio::piped());
    command
}

/// Returns false if the script says [`IS_ABSENT`].
async fn run(node: &Node, script: &str, input: Stdio) -> anyhow::Result<bool> {
    let mut process = command(node, script).stdin(input).stdout(Stdio::null()).spawn().context("cannot run ssh")?;
    let why = complaint(&mut process).await;
    let code = process.wait().await?.code();
    ensure!(matches!(code, Some(0 | IS_ABSENT)), why);
    Ok(code == Some(0))
}

pub async fn has_binary(node: &Node, digest: &str) -> anyhow::Result<bool> {
    binary::check_digest(digest)?;
    let script = format!(r#"test -x "$d/{digest}" || exit {IS_ABSENT}; touch "$d/{digest}""#);
    run(node, &script, Stdio::null()).await.with_context(|| format!("ssh to {} failed", node.ssh))
}

/// Copies this binary unless it is there, and returns its digest. It gets its name only once it is whole and has run.
pub async fn install(node: &Node, on_copy: impl FnOnce()) -> anyhow::Result<&'static str> {
    let digest = binary::digest()?;
    if !has_binary(node, digest).await? {
        on_copy();
        let file = binary::open()?;
        let bytes = file.metadata()?.len();
        let first_dropped = KEPT_BINARIES + 1;
        let script = format!(
            r#"umask 077; mkdir -p "$d" && cd "$d" && cat > .$$ && test $(wc -c < .$$) -eq {bytes} && chmod 700 .$$ && ./.$$ --version && mv .$$ {digest} || {{ rm -f "$d/.$$"; exit 1; }}; ls -t | tail -n +{first_dropped} | xargs rm -f"#
        );
        run(node, &script, file.into()).await.context("this binary cannot be copied there, or cannot run there")?;
    }
    Ok(digest)
}

pub async fn start(node: &Node, digest: &str, task: &Task) -> anyhow::Result<TaskProcess> {
    binary::check_digest(digest)?;
    TaskProcess::start(&mut command(node, &format!(r#"exec "$d/{digest}" errand"#)), task).await
}

/// For a task that has one answer.
pub async fn ask(node: &Node, task: &Task) -> anyhow::Result<bulkhead_agent::task::TaskEvent> {
    let ask = async { start(node, install(node, || ()).await?, task).await?.next().await };
    ask.await.with_context(|| format!("node {}", node.name))
}
