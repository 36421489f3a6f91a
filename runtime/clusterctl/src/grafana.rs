//! Puts a dashboard into a folder through Grafana's HTTP API.

use anyhow::{Context, ensure};
use bulkhead_telemetry::log::printable;
use serde_json::{Value, json};

use crate::json_api::JsonApi;

const FOLDERS_PER_PAGE: usize = 1000;
const MAX_PAGES: usize = 100;

pub struct Grafana(JsonApi);

impl Grafana {
    pub fn new(url: &str) -> anyhow::Result<Self> {
        JsonApi::new(url, "GRAFANA_TOKEN").map(Self)
    }

    /// Returns where it is. Grafana puts a dashboard at the root if it does not understand the folder, and reports
    /// success, so it is read back.
    pub fn upload(&self, dashboard: Value, folder: &str) -> anyhow::Result<String> {
        ensure!(!folder.is_empty(), "--folder is empty");
        let found =
            self.find_folder(folder)?.map_or_else(|| self.0.state("/api/folders", &json!({"title": folder})), Ok)?;
        let folder_uid = found["uid"].as_str().context("Grafana gave the folder no uid")?;
        let path = format!("/api/dashboards/uid/{}", dashboard["uid"].as_str().unwrap_or_default());
        let message = "from clusterctl dashboard";
        let body = json!({"dashboard": dashboard, "folderUid": folder_uid, "overwrite": true, "message": message});
        self.0.state("/api/dashboards/db", &body)?;
        let meta = &self.0.get(&path)?["meta"];
        ensure!(
            meta["folderUid"] == folder_uid,
            "Grafana took the dashboard, but has it in the folder with the uid {}, and not in {folder:?} ({folder_uid:?})",
            meta["folderUid"]
        );
        let title = &found["title"];
        let url = meta["url"].as_str().unwrap_or_default();
        Ok(printable(&format!("The dashboard is in the folder {title} (uid {folder_uid}), at {url}")))
    }

    /// Grafana's titles differ by more than letter case.
    fn find_folder(&self, name: &str) -> anyhow::Result<Option<Value>> {
        let is_it = |folder: &&Value| {
            folder["uid"] == name
                || folder["title"].as_str().is_some_and(|title| title.to_lowercase() == name.to_lowercase())
        };
        for page in 1..=MAX_PAGES {
            let reply = self.0.get(&format!("/api/folders?limit={FOLDERS_PER_PAGE}&page={page}"))?;
            let folders = reply.as_array().context("that is not Grafana: it has no list of folders")?;
            if let Some(found) = folders.iter().find(is_it) {
                return Ok(Some(found.clone()));
            } else if folders.len() < FOLDERS_PER_PAGE {
                break;
            }
        }
        // A folder inside another is not listed, and can be named by its uid.
        let is_uid = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        Ok(is_uid.then(|| self.0.get(&format!("/api/folders/{name}")).ok()).flatten())
    }
}
