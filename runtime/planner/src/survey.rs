//! Looks at a node, and finds and checks the models and adapters that a configuration gives it.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bulkhead_config::folders::{state_folder, write_private};
use bulkhead_config::{Adapter, Config, Model, digest_of};
use bulkhead_core::AdapterId;
use bulkhead_models::{ModelConfig, Stamps};
use xxhash_rust::xxh3::xxh3_64;

use crate::hardware::{Gpus, Hardware};
use crate::inventory::{CheckedAdapter, Drafter, Inventory, LocalModel};
use crate::model::{self, Source};
use crate::numa::{Numa, SYSFS};

pub struct Survey<'a> {
    pub config: &'a Config,
    pub node: &'a str,
    /// Where adapters are left for ranks. With none it only looks, and downloads nothing.
    pub run_dir: Option<&'a Path>,
    /// It is told what is about to be downloaded.
    pub on_download: &'a dyn Fn(&str),
}

#[derive(Debug, thiserror::Error)]
#[error("it has not been downloaded")]
struct NotDownloaded;

impl Survey<'_> {
    /// `None` if anything would have to be downloaded.
    pub fn if_downloaded(config: &Config, node: &str) -> anyhow::Result<Option<Inventory>> {
        match (Survey { config, node, run_dir: None, on_download: &|_| () }).node(None) {
            Err(error) if error.is::<NotDownloaded>() => Ok(None),
            found => found.map(Some),
        }
    }

    /// `earlier` is that of the agent whose place this one takes. Its folders are kept, and read as they are now.
    pub fn node(&self, earlier: Option<&Inventory>) -> anyhow::Result<Inventory> {
        let find = |settings| self.find_folders(settings, earlier.and_then(|it| it.model_for(settings)));
        let wanted = self.config.models_on(self.node);
        let folders =
            wanted.iter().map(|settings| self.named(settings, find(settings))).collect::<Result<Vec<_>, _>>()?;
        let hardware = Hardware::choose(self.config, self.node)?;
        let mut models = Vec::new();
        for (settings, folders) in wanted.into_iter().zip(folders) {
            let mut model = self.named(settings, self.check_model(settings, folders, &hardware))?;
            // The folder of one that came through the API may be gone by now.
            let known = earlier.and_then(|it| it.model(model.key())).into_iter().flat_map(|it| &it.adapters);
            model.adapters.extend(known.filter(|adapter| adapter.settings.load.is_some()).cloned());
            self.named(settings, self.add_adapters(settings, &mut model))?;
            models.push(model);
        }
        Ok(Inventory {
            models,
            numa: Numa::read(SYSFS.as_ref(), &hardware.gpus().map(Gpus::usable).unwrap_or_default()),
            available_bytes: bulkhead_platform::available_memory_bytes()
                .context("cannot tell how much memory is free")?,
            hardware,
        })
    }

    /// Adds what a running node lacks.
    pub fn extend(&self, inventory: &mut Inventory) -> anyhow::Result<()> {
        for settings in self.config.models_on(self.node) {
            let known = inventory.model_for(settings).cloned();
            let mut model = self.named(settings, known.map_or_else(|| self.another(settings, inventory), Ok))?;
            self.named(settings, self.add_adapters(settings, &mut model))?;
            inventory.models.retain(|other| other.key() != model.key());
            inventory.models.push(model);
        }
        Ok(())
    }

    /// A new model, or new weights for one that it has.
    fn another(&self, settings: &Model, inventory: &Inventory) -> anyhow::Result<LocalModel> {
        let updated = settings.update.as_ref().and_then(|update| {
            inventory
                .models
                .iter()
                .find(|it| (it.id, it.settings_digest) == (update.model_id, settings.settings_digest()))
        });
        let Some(before) = updated else {
            return self.check_model(settings, self.find_folders(settings, None)?, &inventory.hardware);
        };
        let folder = self.obtain(model::update_source(settings)?.context("there is no update")?, "the weights")?;
        let model = self.check_model(settings, [folder, before.language_folder.clone()], &inventory.hardware)?;
        let [old, new] = [before, &model].map(|it| ModelConfig::random(&it.config)?.with_options(settings.options()));
        ensure!(
            old?.has_the_shape_of(&new?),
            "{} is of another shape; `clusterctl apply` swaps a model",
            model.folder.display()
        );
        Ok(LocalModel { adapters: before.adapters.clone(), ..model })
    }

    fn named<T>(&self, settings: &Model, outcome: anyhow::Result<T>) -> anyhow::Result<T> {
        if self.config.models.len() > 1 {
            outcome.with_context(|| format!("model {}", settings.served_name()))
        } else {
            outcome
        }
    }

    /// Those of its weights and of its tokenizer.
    fn find_folders(&self, settings: &Model, known: Option<&LocalModel>) -> anyhow::Result<[PathBuf; 2]> {
        if let Some(known) = known {
            return Ok([known.folder.clone(), known.language_folder.clone()]);
        }
        let own = self.obtain(model::source(settings)?, "the model")?;
        let updated = model::update_source(settings)?.map(|source| self.obtain(source, "the weights")).transpose()?;
        Ok([updated.unwrap_or(own.clone()), own])
    }

    fn obtain(&self, source: Source, what: &str) -> anyhow::Result<PathBuf> {
        match (source, self.run_dir) {
            (Source::Folder(folder), _) => Ok(folder),
            (Source::Hub(on_hub), Some(_)) => on_hub.fetch(|| (self.on_download)(what)),
            (Source::Hub(on_hub), None) => Ok(on_hub.cached().ok_or(NotDownloaded)?),
        }
    }

    fn check_model(
        &self,
        settings: &Model,
        [folder, language_folder]: [PathBuf; 2],
        hardware: &Hardware,
    ) -> anyhow::Result<LocalModel> {
        let drafter =
            model::drafter_source(settings, |on_hub| self.obtain(Source::Hub(on_hub), "the drafter").map(Some))?;
        // First, so that a file that is written meanwhile shows as changed.
        let stamps = Stamps::of(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
        let mut model_config = ModelConfig::open(&folder, settings.weights)?.with_options(settings.options())?;
        let drafter =
            drafter.map(|it| Drafter::survey(it, &mut model_config, &folder, settings.weights)).transpose()?;
        if let Some(gpus) = hardware.gpus().filter(|_| self.config.computes_on(settings, self.node)) {
            gpus.check_can_run(&model_config)?;
        }
        let weights = self.run_dir.map(|_| stamps.full_digest(&state_folder().join("digests"))).transpose();
        let weights = weights.context("cannot read the weights")?.unwrap_or(0);
        stamps.check_unchanged(&folder)?;
        let checkpoint = format!("{:032x}", weights ^ u128::from(model_config.digest()) << 64);
        let describe_chat = || {
            let path_of = |name: &str| language_folder.join(name);
            model::language(settings, model_config.config(), model_config.vocabulary(), path_of)?.describe_chat()
        };
        Ok(LocalModel {
            id: settings.update.as_ref().map_or(digest_of(&(settings.source_digest(), &checkpoint)), |it| it.model_id),
            weights_serial: settings.weights_serial(),
            chat_report: self.run_dir.is_none().then(describe_chat).transpose()?.unwrap_or_default(),
            fingerprint: bulkhead_rank::fingerprint(model_config.numerics_digest(), &hardware.arithmetic()).0,
            folder,
            language_folder,
            stamps,
            checkpoint,
            drafter,
            ..LocalModel::imagine(settings, &model_config)
        })
    }

    fn add_adapters(&self, settings: &Model, model: &mut LocalModel) -> anyhow::Result<()> {
        for adapter in self.config.adapters_of(settings) {
            if model.adapter(adapter).is_none() {
                let checked = self.check_adapter(adapter, (settings, model));
                model.adapters.push(checked.with_context(|| format!("cannot use the adapter {}", adapter.name))?);
            }
        }
        Ok(())
    }

    fn check_adapter(
        &self,
        adapter: &Adapter,
        (settings, model): (&Model, &LocalModel),
    ) -> anyhow::Result<CheckedAdapter> {
        let folder = match (model::folder_or_hub("its path", &settings.base, &adapter.path, false)?, self.run_dir) {
            (Source::Folder(folder), _) => folder,
            (Source::Hub(on_hub), Some(_)) => on_hub.fetch_adapter()?,
            (Source::Hub(on_hub), None) => on_hub.cached_adapter().ok_or(NotDownloaded)?,
        };
        let bytes = ModelConfig::random(&model.config)?.read_adapter(&folder)?.to_bytes()?;
        let id = xxh3_64(&bytes);
        self.run_dir.map(|run_dir| write_private(&run_dir.join(AdapterId(id).file()), &bytes)).transpose()?;
        Ok(CheckedAdapter { settings: adapter.clone(), id, bytes: bytes.len() as u64 })
    }
}
