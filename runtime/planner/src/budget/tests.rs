//! Plans for a server with eight cards and two NUMA nodes of 240 GB, written out as its sysfs would have it.

use std::path::Path;

use bulkhead_cuda::Card;
use bulkhead_models::ModelConfig;
use serde_json::json;

use super::*;
use crate::hardware::{Gpus, Hardware};
use crate::inventory::{Inventory, LocalModel};
use crate::numa::Numa;
use crate::plan::Agent;
use bulkhead_config::Config;

const GB: u64 = 1_000_000_000;
const BUSES: [&str; 8] = ["16", "27", "3A", "4B", "98", "A9", "BA", "CB"];

fn write(root: &Path, name: &str, text: &str) {
    std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
    std::fs::write(root.join(name), text).unwrap();
}

/// Groups on cards have the first four and the last four.
fn plan(file: &str, on_cards: bool, available_bytes: u64) -> Result<(Plan, String), String> {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    write(root, "devices/system/node/online", "0-2\n");
    for (node, cpus) in ["0-31,64-95\n", "32-63,96-127\n", "\n"].into_iter().enumerate() {
        let fields = [
            ("MemTotal", 247_000_000),
            ("MemFree", 204_375_000),
            ("Active(file)", 20_000_000),
            ("Inactive(file)", 10_000_000),
        ];
        let meminfo = fields.map(|(name, count)| format!("Node {node} {name}:  {count} kB\n")).concat();
        write(root, &format!("devices/system/node/node{node}/meminfo"), &(meminfo + "Node 0 HugePages_Free:     0\n"));
        write(root, &format!("devices/system/node/node{node}/cpulist"), cpus);
    }
    let card = |(ordinal, bus): (usize, &str)| {
        write(
            root,
            &format!("bus/pci/devices/0000:{}:00.0/numa_node", bus.to_lowercase()),
            &format!("{}\n", ordinal / 4),
        );
        let name = "a card".into();
        let bus_id = format!("0000:{bus}:00.0");
        Card { ordinal, name, bus_id, architecture: 120, multiprocessors: 188, free_bytes: 96 * GB, ..Card::default() }
    };
    let cards = BUSES.into_iter().enumerate().map(card).map(Ok).collect();
    let gpus = Gpus { cards, architecture: 120, nvrtc: (13, 0), ..Gpus::default() };
    write(root, "cluster.toml", file);
    let config = Config::load(Some(&root.join("cluster.toml"))).unwrap();
    let models = config.models.iter().map(|model| LocalModel::imagine(model, &llama())).collect();
    let mut inventory = Inventory::imagine(models, gpus.clone(), Numa::read(root, &gpus.usable()), available_bytes);
    if !on_cards {
        inventory.hardware = Hardware::Cpu { kernels: "portable".into(), why: String::new() };
    }

    let agents = config.nodes.iter().map(|node| Agent::new(&config, node.clone(), inventory.clone())).collect();
    let plan = Plan::empty(config.clone(), Vec::new()).revise(&config, agents, &[]);
    let plan = plan.map_err(|error| format!("{error:#}"))?;
    let budget = Budget::of(&plan).to_string();
    Ok((plan, budget))
}

fn llama() -> ModelConfig {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 131_072,
    });
    ModelConfig::random(&config).unwrap()
}

fn numa_nodes(plan: &Plan) -> Vec<Vec<Option<u32>>> {
    plan.groups.iter().map(|group| group.ranks.iter().map(|placement| placement.numa_node).collect()).collect()
}

fn split(prefill: &str, decode: &str) -> String {
    format!("[[group]]\nrole = 'prefill'\ntp = 4\n{prefill}\n[[group]]\nrole = 'decode'\ntp = 4\n{decode}")
}

#[test]
fn ranks_follow_their_cards_unless_a_node_is_named() {
    let (plain, _) = plan(&split("", ""), true, 480 * GB).unwrap();
    assert_eq!(numa_nodes(&plain), [[Some(0); 4], [Some(1); 4]]);
    assert_eq!(plain.agents[0].inventory.numa.available_bytes, [(0, 240 * GB), (1, 240 * GB)].into());
    assert_eq!(numa_nodes(&plan(&split("numa_node = 1", ""), true, 480 * GB).unwrap().0), [[Some(1); 4]; 2]);
    assert_eq!(numa_nodes(&plan(&split("numa_node = 1", ""), false, 480 * GB).unwrap().0), [[Some(1); 4], [None; 4]]);
    assert!(plan(&split("numa_node = 2", ""), true, 480 * GB).err().unwrap().contains("with CPUs are [0, 1]"));
}

#[test]
fn a_host_cache_of_300_gb_does_not_fit_a_node_of_240_and_the_size_that_is_offered_does() {
    let error = plan(&split("hicache_size = '300GB'", ""), true, 480 * GB).err().unwrap();
    assert!(error.starts_with(
        "there is too little memory on NUMA node 0; the most that prefill-0 can have is hicache_size = \"219.5GiB\""
    ));
    assert!(error.contains(
        "on NUMA node 0: 283.40 GiB, of 223.52 GiB available\n    prefill-0: 4.00 GiB to work in + 279.40 GiB"
    ));
    assert!(plan(&split("hicache_size = '219.5GiB'", ""), true, 480 * GB).is_ok());
    assert!(plan(&split("hicache_size = '219.6GiB'", ""), true, 480 * GB).is_err());
}

#[test]
fn a_ratio_that_is_too_large_for_the_host_is_an_error_and_not_a_smaller_pool_on_the_cards() {
    let error = plan(&split("", "hicache_ratio = 2.0"), true, 480 * GB).err().unwrap();
    let offered = error.split_once("(hicache_ratio = ").unwrap().1.split_once(')').unwrap().0;
    assert!(
        error.contains("on NUMA node 1;")
            && plan(&split("", &format!("hicache_ratio = {offered}")), true, 480 * GB).is_ok()
    );
}

#[test]
fn caches_that_each_fit_are_summed_on_a_node_and_within_the_cgroup() {
    let each = "hicache_size = '150GB'";
    assert!(plan(&split(each, each), true, 480 * GB).is_ok());
    assert!(
        plan(&split(each, &format!("{each}\nnuma_node = 0")), true, 480 * GB)
            .err()
            .unwrap()
            .contains("on NUMA node 0;")
    );
    assert!(plan(&split(each, each), true, 256 * GB).err().unwrap().contains("on the host;"));
}

#[test]
fn a_default_pool_on_the_cpu_leaves_room_for_its_host_cache_on_its_own_node() {
    let (_, budget) = plan("[[group]]\nnuma_node = 1\nhicache_ratio = 3", false, 480 * GB).unwrap();
    assert!(budget.starts_with("  on NUMA node 1: 140."), "{budget}");
}

#[test]
fn each_node_has_its_own_cards_and_its_own_budget() {
    let file = |decode| format!("[[node]]\nname = 'a'\n[[node]]\nname = 'b'\n{}", split("", decode));
    let (spread, budget) = plan(&file("node = ['a', 'b']"), true, 480 * GB).unwrap();
    assert_eq!(spread.groups[1].device(), "cuda:4,5,0,1");
    assert!(budget.contains("on cuda:1 of b: ") && !budget.contains("on cuda:2 of b: "), "{budget}");
    let error = plan(&file("node = 'b'\nhicache_size = '300GB'"), true, 480 * GB).err().unwrap();
    assert!(error.starts_with("there is too little memory on NUMA node 0 of b;"), "{error}");
}

#[test]
fn a_change_leaves_the_other_groups_as_they_are_and_fits_beside_them() {
    let (mut before, _) = plan("[[group]]\ntp = 2\n[[group]]\nname = 'other'", true, 480 * GB).unwrap();
    before.advance();
    let mut config = before.config.clone();
    config.groups[1].tp = 4;
    let after = before.revise(&config, before.present_agents(), &[]).unwrap();
    let gist = |group: &Deployment| (group.id, group.pages, group.device());
    assert_eq!(gist(&after.groups[0]), gist(&before.groups[0]));
    assert!(after.groups[1].id != before.groups[1].id && after.groups[1].device() == "cuda:2,3,4,5");

    config.groups[1].device = bulkhead_config::Device::Cuda(Some(vec![0, 1, 2, 3]));
    let shared = before.revise(&config, before.present_agents(), &[]).unwrap();
    assert_eq!(shared.groups[0].id, before.groups[0].id);
    assert!(shared.groups[0].pages < before.groups[0].pages && shared.groups[0].pages == shared.groups[1].pages);

    before.groups[0].config.kv_tokens = Some(before.longest_request(&before.groups[0]));
    config.groups[0] = before.groups[0].config.clone();
    let error = before.revise(&config, before.present_agents(), &[]).unwrap_err();
    assert!(error.to_string().starts_with("there is too little memory on cuda:0"), "{error}");
}

#[test]
fn room_is_made_only_in_the_memory_that_lacks_it() {
    let (running, _) = plan("[[group]]\ndevice = 'cuda:0'\n[[group]]\ndevice = 'cuda:1'", true, 480 * GB).unwrap();
    let pages = running.groups[0].pages;
    let both = running.with_room_for(&Deployment { id: 7, ..running.groups[0].clone() }).unwrap();
    let [old, other, new] = [0, 1, 2].map(|index| both.groups[index].pages);
    assert!(other == pages && old == new && (pages / 4..pages / 2).contains(&old), "{pages} {old}");
}
