//! Fetches a model from the Hugging Face hub, into the cache that other tools use too.
//!
//! A model that is whole in the cache is used as it is, with no network at all.

mod download;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bulkhead_models::{
    ADAPTER_FILES, INDEX_FILE, MODELOPT_FILE, MODULES_FILE, PROCESSOR_FILES, WEIGHTS_FILE, check_folder, module_files,
    shard_names, tokenizer_files,
};
use download::Downloader;

const CONFIG_FILE: &str = "config.json";
const OPTIONAL_FILES: [&str; 3] = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"];

/// `owner/name`, in the characters that the hub allows.
pub fn is_id(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

#[derive(Clone, Copy)]
pub struct Model<'a> {
    pub id: &'a str,
    pub revision: &'a str,
    /// Then it has only a config.json and weights, and is no model that could be served.
    pub is_head: bool,
}

impl Model<'_> {
    /// Its folder, if that has all that it cannot do without.
    pub fn cached(self) -> Option<PathBuf> {
        self.whole_snapshot().map(|snapshot| snapshot.folder())
    }

    /// `before_download` is called if the hub is needed.
    pub fn fetch(self, before_download: impl FnOnce()) -> anyhow::Result<PathBuf> {
        if let Some(snapshot) = self.whole_snapshot() {
            // Other tools do not record which optional files a model lacks, so the hub is asked, if it can be.
            let downloader = Downloader::new(self.id, token()).impatient();
            let obtain = |file: &str| snapshot.knows(file).map_or_else(|| downloader.fetch(&snapshot, file), Ok);
            if let Some(error) = (!is_offline()).then(|| snapshot.gather(self.is_head, obtain).err()).flatten() {
                eprintln!("warning: {} is served as the cache has it, since {error:#}", self.id);
            }
            return Ok(snapshot.folder());
        }
        before_download();
        self.download(CONFIG_FILE, |snapshot, obtain| {
            snapshot.gather(self.is_head, obtain).and_then(|()| self.refer_to(snapshot))
        })
    }

    /// Its folder, as an adapter, if the cache has it.
    pub fn cached_adapter(self) -> Option<PathBuf> {
        let is_whole = |snapshot: &Snapshot| ADAPTER_FILES.iter().all(|file| snapshot.knows(file) == Some(true));
        self.snapshot().ok().filter(is_whole).map(|snapshot| snapshot.folder())
    }

    pub fn fetch_adapter(self) -> anyhow::Result<PathBuf> {
        let gather = |snapshot: &Snapshot, obtain: &Obtain| {
            ADAPTER_FILES.iter().try_for_each(|file| obtain(file).map(drop)).and_then(|()| self.refer_to(snapshot))
        };
        self.cached_adapter().map_or_else(|| self.download(ADAPTER_FILES[0], gather), Ok)
    }

    fn refer_to(self, snapshot: &Snapshot) -> anyhow::Result<()> {
        if is_commit(self.revision) { Ok(()) } else { write_atomically(&self.reference()?, &snapshot.commit) }
    }

    /// A folder that has what describes the model, and perhaps nothing else.
    pub fn fetch_config(self) -> anyhow::Result<PathBuf> {
        let cached = self.snapshot().ok().filter(|snapshot| snapshot.knows(CONFIG_FILE) == Some(true));
        let download = || self.download(CONFIG_FILE, |snapshot, obtain| snapshot.gather_config(obtain));
        match cached {
            Some(snapshot) if snapshot.knows(MODELOPT_FILE).is_some() => Ok(snapshot.folder()),
            cached => download().or_else(|error| cached.map(|snapshot| snapshot.folder()).ok_or(error)),
        }
    }

    /// `first` is a file that it must have.
    fn download(
        self,
        first: &str,
        gather: impl Fn(&Snapshot, &Obtain) -> anyhow::Result<()>,
    ) -> anyhow::Result<PathBuf> {
        let Self { id, revision, .. } = self;
        ensure!(!is_offline(), "{id} is not in the cache, and HF_HUB_OFFLINE is set");
        let download = || {
            let downloader = Downloader::new(id, token());
            let snapshot = Snapshot { repository: repository(id)?, commit: downloader.commit_of(revision, first)? };
            gather(&snapshot, &|file| snapshot.knows(file).map_or_else(|| downloader.fetch(&snapshot, file), Ok))?;
            anyhow::Ok(snapshot.folder())
        };
        download().with_context(|| format!("cannot get {id}, which is no folder here, from the hub"))
    }

    fn whole_snapshot(self) -> Option<Snapshot> {
        let snapshot = self.snapshot().ok()?;
        snapshot.gather(self.is_head, |file| Ok(snapshot.knows(file) == Some(true))).ok().map(|()| snapshot)
    }

    fn snapshot(self) -> anyhow::Result<Snapshot> {
        let commit = if is_commit(self.revision) {
            self.revision.to_lowercase()
        } else {
            std::fs::read_to_string(self.reference()?)?
        };
        Ok(Snapshot { repository: repository(self.id)?, commit: commit.trim().into() })
    }

    fn reference(self) -> anyhow::Result<PathBuf> {
        Ok(repository(self.id)?.join("refs").join(self.revision))
    }
}

/// Gets a file, and returns whether it exists.
type Obtain<'a> = dyn Fn(&str) -> anyhow::Result<bool> + 'a;

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_offline() -> bool {
    env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// One commit of a repository, in the cache's layout.
struct Snapshot {
    repository: PathBuf,
    commit: String,
}

impl Snapshot {
    fn folder(&self) -> PathBuf {
        self.repository.join("snapshots").join(&self.commit)
    }

    fn absence_marker(&self, file: &str) -> PathBuf {
        self.repository.join(".no_exist").join(&self.commit).join(file)
    }

    /// Whether the commit has this file, if the cache can say.
    fn knows(&self, file: &str) -> Option<bool> {
        let is_here = self.folder().join(file).exists();
        (is_here || self.absence_marker(file).exists()).then_some(is_here)
    }

    fn gather_config(&self, obtain: &Obtain) -> anyhow::Result<()> {
        ensure!(obtain(CONFIG_FILE)?, "it has no {CONFIG_FILE}");
        obtain(MODULES_FILE)?;
        module_files(&self.folder())?.iter().try_for_each(|file| obtain(file).map(drop))?;
        obtain(MODELOPT_FILE).map(drop)
    }

    fn gather_language(&self, obtain: &Obtain) -> anyhow::Result<()> {
        // Before gigabytes are fetched in vain.
        let config = check_folder(&self.folder())?;
        if !config["vision_config"].is_null() {
            PROCESSOR_FILES.into_iter().try_for_each(|file| obtain(file).map(drop))?;
        }
        let names = tokenizer_files(&config);
        let has_tokenizer = names.iter().try_fold(false, |has, name| anyhow::Ok(has || obtain(name)?))?;
        ensure!(has_tokenizer, "it has no {}", names.join(" or "));
        OPTIONAL_FILES.into_iter().try_for_each(|file| obtain(file).map(drop))
    }

    /// Has `obtain` get each file that serving needs. It returns whether the file exists.
    fn gather(&self, is_head: bool, obtain: impl Fn(&str) -> anyhow::Result<bool>) -> anyhow::Result<()> {
        let require = |file: &str| {
            ensure!(obtain(file)?, "it has no {file}");
            Ok(())
        };
        self.gather_config(&obtain)?;
        if !is_head {
            self.gather_language(&obtain)?;
        }
        if self.knows(INDEX_FILE) != Some(true) && obtain(WEIGHTS_FILE)? {
            return Ok(());
        }
        if !obtain(INDEX_FILE)? {
            bail!("it has no safetensors weights");
        }
        shard_names(&self.folder().join(INDEX_FILE))?.iter().try_for_each(|shard| require(shard))
    }
}

fn repository(id: &str) -> anyhow::Result<PathBuf> {
    let cache = path_variable("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
    Ok(cache
        .context("there is no home folder for the cache; set HF_HOME")?
        .join(format!("models--{}", id.replace('/', "--"))))
}

fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn path_variable(name: &str) -> Option<PathBuf> {
    let path = env::var(name).ok().filter(|path| !path.is_empty())?;
    Some(bulkhead_config::folders::resolve(&env::current_dir().ok()?, &path))
}

fn token() -> Option<String> {
    let file = path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let variables = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].map(|name| env::var(name).ok());
    let all = variables.into_iter().chain([file.and_then(|file| bulkhead_config::text_file::read(&file).ok())]);
    all.flatten().map(|token| token.trim().to_owned()).find(|token| !token.is_empty())
}

fn write_atomically(path: &Path, contents: &str) -> anyhow::Result<()> {
    let draft = path.with_extension(format!("{}.incomplete", std::process::id()));
    create_parent(path)?;
    std::fs::write(&draft, contents)
        .and_then(|()| std::fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn create_parent(path: &Path) -> anyhow::Result<()> {
    path.parent().map_or(Ok(()), |folder| {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))
    })
}
