//! Downloads one file into the cache. It gets its name only when it is whole, and an interrupted one is resumed.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use sha2::{Digest, Sha256};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::{Snapshot, create_parent, write_atomically};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_READ_TIMEOUT_S: u32 = 60;
/// In a row, with no progress.
const TRIES: u32 = 5;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 5;
/// Smaller files are over before a line about them could be read.
const ANNOUNCE_ABOVE_BYTES: u64 = 10 << 20;
const SHA256_DIGITS: usize = 64;
const IN_REVISION: &AsciiSet = &CONTROLS.add(b'/').add(b'+');

pub struct Downloader {
    agent: Agent,
    endpoint: String,
    id: String,
    token: Option<String>,
    tries: u32,
}

/// It may be over by then.
#[derive(Debug, thiserror::Error)]
#[error("the hub answered {status}")]
struct Busy {
    status: StatusCode,
    wait: Option<Duration>,
}

struct Metadata {
    commit: String,
    /// The name of the file's blob. For a large file it is its SHA-256.
    etag: String,
    bytes: Option<u64>,
}

impl Downloader {
    pub fn new(id: &str, token: Option<String>) -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let read_timeout_s = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(Duration::from_secs(read_timeout_s.unwrap_or(DEFAULT_READ_TIMEOUT_S).into())));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            id: id.into(),
            token,
            tries: TRIES,
        }
    }

    /// For files that can be done without.
    pub fn impatient(self) -> Self {
        Self { tries: 1, ..self }
    }

    /// `file` is one that every model has.
    pub fn commit_of(&self, revision: &str, file: &str) -> anyhow::Result<String> {
        let what =
            if revision == "main" { "model".into() } else { format!("model, or it has no revision {revision:?}") };
        Ok(self.describe(revision, file)?.with_context(|| format!("{} has no such {what}", self.endpoint))?.commit)
    }

    /// Returns whether the commit has this file.
    pub fn fetch(&self, snapshot: &Snapshot, file: &str) -> anyhow::Result<bool> {
        let Some(metadata) = self.describe(&snapshot.commit, file)? else {
            return write_atomically(&snapshot.absence_marker(file), "").map(|()| false);
        };
        let blob = snapshot.repository.join("blobs").join(&metadata.etag);
        let link = snapshot.folder().join(file);
        self.fill(&blob, &self.url(&snapshot.commit, file), file, &metadata)
            .with_context(|| format!("cannot download {file}"))?;
        create_parent(&link)?;
        let blobs = format!("{}blobs", "../".repeat(2 + file.matches('/').count()));
        match std::os::unix::fs::symlink(Path::new(&blobs).join(&metadata.etag), &link) {
            Err(error) if !link.exists() => Err(error).with_context(|| format!("cannot create {}", link.display())),
            _ => Ok(true),
        }
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.endpoint, self.id, utf8_percent_encode(revision, IN_REVISION))
    }

    fn authorize<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// `progress` is what has come so far. Each new high gives all the tries back.
    fn retrying<T>(
        &self,
        progress: impl Fn() -> u64,
        mut call: impl FnMut() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut failures = 0;
        let mut furthest = progress();
        loop {
            let error = match call() {
                Ok(outcome) => return Ok(outcome),
                Err(error) => error,
            };
            let is_passing = error.is::<Busy>() || error.is::<ureq::Error>() || error.is::<io::Error>();
            let has_advanced = progress() > furthest;
            (failures, furthest) = if has_advanced { (0, progress()) } else { (failures + 1, furthest) };
            if !is_passing || failures >= self.tries {
                return Err(error);
            }
            let backoff = if has_advanced { Duration::ZERO } else { FIRST_BACKOFF * (1 << (failures - 1)) };
            let wait = error.downcast_ref::<Busy>().and_then(|busy| busy.wait);
            wait.inspect(|wait| eprintln!("{error}, and asks for a wait of {wait:?}"));
            std::thread::sleep(wait.unwrap_or(backoff).min(LONGEST_WAIT));
        }
    }

    fn describe(&self, revision: &str, file: &str) -> anyhow::Result<Option<Metadata>> {
        self.retrying(|| 0, || self.describe_once(self.url(revision, file)))
    }

    /// A redirect to a file server carries the answer itself. Any other is followed, and only the hub gets the token.
    fn describe_once(&self, mut url: String) -> anyhow::Result<Option<Metadata>> {
        let origin = |url: &str| {
            let uri = url.parse::<Uri>().ok()?;
            Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
        };
        for _ in 0..MAX_REDIRECTS {
            let is_hub = |url: &str| origin(url) == origin(&self.endpoint);
            let request = if is_hub(&url) { self.authorize(self.agent.head(&url)) } else { self.agent.head(&url) };
            let response = request.config().max_redirects(0).build().call();
            let response = response.with_context(|| format!("cannot reach {}", origin(&url).unwrap_or_default()))?;
            let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            let next = header("location").filter(|_| response.status().is_redirection()).map(|location| {
                if location.starts_with('/') { origin(&url).unwrap_or_default() + location } else { location.into() }
            });
            let has_answer = header("x-repo-commit").and(header("x-linked-etag").or(header("etag"))).is_some();
            if let Some(next) = next.filter(|next| !has_answer || is_hub(next) && header("x-linked-size").is_none()) {
                url = next;
                continue;
            }
            if response.status() == StatusCode::NOT_FOUND {
                return Ok(None);
            }
            check_status(&response)?;
            // Both become file names.
            let digits = |value: Option<&str>| {
                let value = value.unwrap_or_default().trim_start_matches("W/").trim_matches('"');
                ensure!(
                    !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'),
                    "{url} did not answer as a hub does"
                );
                Ok(value.to_owned())
            };
            let length =
                header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
            return Ok(Some(Metadata {
                commit: digits(header("x-repo-commit"))?,
                etag: digits(header("x-linked-etag").or(header("etag")))?,
                bytes: length.and_then(|bytes| bytes.parse().ok()),
            }));
        }
        bail!("{url} redirects too often")
    }

    fn fill(&self, blob: &Path, url: &str, name: &str, metadata: &Metadata) -> anyhow::Result<()> {
        // Not the name that the Python library gives its own partial files, since it does not take this lock.
        let path = blob.with_extension("bulkhead.incomplete");
        create_parent(&path)?;
        let mut partial = File::options().create(true).read(true).append(true).open(&path)?;
        partial.lock()?;
        if blob.exists() {
            let _ = fs::remove_file(&path);
            return Ok(());
        }
        let bar = progress_bar(name, metadata.bytes);
        let held = || path.metadata().map_or(0, |file| file.len());
        let outcome = self.retrying(held, || self.append(&mut partial, url, metadata, &bar));
        bar.finish_and_clear();
        outcome?;
        if metadata.etag.len() == SHA256_DIGITS && sha256(&mut partial)? != metadata.etag {
            fs::remove_file(&path)?;
            bail!("what arrived does not match its checksum");
        }
        partial.sync_all()?;
        Ok(fs::rename(&path, blob)?)
    }

    fn append(&self, partial: &mut File, url: &str, metadata: &Metadata, bar: &ProgressBar) -> anyhow::Result<()> {
        let held = partial.metadata()?.len();
        if metadata.bytes == Some(held) {
            return Ok(());
        }
        let mut request = self.authorize(self.agent.get(url));
        if held > 0 && metadata.bytes.is_some_and(|bytes| held < bytes) {
            request = request.header("range", format!("bytes={held}-"));
        }
        let response = request.call()?;
        check_status(&response)?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            partial.set_len(0)?;
        }
        bar.set_position(partial.metadata()?.len());
        io::copy(&mut bar.wrap_read(response.into_body().into_reader()), partial).context("the transfer broke off")?;
        let held = partial.metadata()?.len();
        match metadata.bytes.filter(|bytes| *bytes != held) {
            Some(bytes) => Err(io::Error::other(format!("the transfer broke off at {held} of {bytes} bytes")).into()),
            None => Ok(()),
        }
    }
}

fn check_status(response: &Response<Body>) -> anyhow::Result<()> {
    match response.status() {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            bail!("there is no such model, or it is gated or private; check the name, or set HF_TOKEN")
        }
        status if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() => {
            let header = |name| response.headers().get(name)?.to_str().ok();
            // The hub's own header is such as `"api";r=0;t=55`.
            let seconds = header("retry-after")
                .or_else(|| header("ratelimit")?.split(';').find_map(|it| it.trim().strip_prefix("t=")));
            Err(Busy { status, wait: seconds.and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs) }.into())
        }
        status if status.is_client_error() => bail!("the hub answered {status}"),
        _ => Ok(()),
    }
}

/// The bar shows only on a terminal, so a log gets a line.
fn progress_bar(name: &str, bytes: Option<u64>) -> ProgressBar {
    let Some(bytes) = bytes.filter(|bytes| *bytes > ANNOUNCE_ABOVE_BYTES) else { return ProgressBar::hidden() };
    eprintln!("Downloading {name} ({})", indicatif::HumanBytes(bytes));
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} at {bytes_per_sec}, {eta} left");
    ProgressBar::new(bytes).with_style(style.expect("the template is valid"))
}

fn sha256(file: &mut File) -> io::Result<String> {
    let mut hasher = Sha256::new();
    file.rewind()?;
    io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}
