use std::time::Duration;

use super::*;

const CLEAN: &str = r#"name = "a"
[admission]
first_token_budget = "90s"
max_queued_requests = 32
[supervision]
watchdog = "1500ms"
[[group]]
role = "prefill"
[[group]]
role = "prefill"
collectives = "shared-memory"
device = "cuda:2,3"
cuda_graphs = false
hicache_size = "20GB"
"#;

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cluster.toml");
    std::fs::write(&path, bytes).unwrap();
    let mut config = Config::load(Some(&path)).map_err(|error| error.to_string())?;
    config.models.iter_mut().for_each(|model| model.base.clear());
    Ok(config)
}

#[test]
fn an_empty_file_is_one_group_of_both_roles_and_unnamed_groups_are_numbered() {
    let names = |config: Config| config.groups.into_iter().map(|group| group.name).collect::<Vec<_>>();
    assert_eq!(names(load("").unwrap()), ["both-0"]);
    assert_eq!(names(load("[group]\nrole = 'decode'").unwrap()), ["decode-0"]);
    assert_eq!(names(load(CLEAN).unwrap()), ["prefill-0", "prefill-1"]);
}

#[test]
fn a_file_as_people_save_it_reads_as_a_clean_one() {
    let clean = load(CLEAN).unwrap();
    assert_eq!(clean.admission.first_token_budget, Some(Duration::from_secs(90)));
    assert_eq!((clean.groups[1].tp, clean.groups[1].cards()), (2, Some(vec![2, 3])));
    assert_eq!(clean.groups[1].host_cache, HostCache::Bytes(20_000_000_000));
    assert_eq!(clean.supervision.watchdog, Duration::from_millis(1500));
    for (from, to) in [
        ("name", "\u{feff}name"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("prefill", "Prefill"),
        ("role", "Role"),
        ("[admission]", "[Admission]"),
        ("first_token_budget", "FIRST-TOKEN-BUDGET"),
        ("shared-memory", "shared_memory"),
        ("cuda:2,3", "CUDA: 2, 3"),
        ("cuda:2,3", "cuda:2, cuda:3"),
        ("false", "\"False\""),
        ("20GB", "20 gb"),
        ("20GB", "20G"),
        ("20GB", "0.02 Terabytes"),
        ("20GB", "19531250KiB"),
        ("\"20GB\"", "20"),
        ("32", "\"32\""),
        ("\"90s\"", "90"),
        ("90s", "90 Seconds"),
        ("90s", "1min 30sec"),
        ("90s", "1.5M"),
        ("1500ms", "1.5s"),
        ("1500ms", "1500 milliseconds"),
    ] {
        assert_eq!(load(CLEAN.replace(from, to)).as_ref(), Ok(&clean), "{to:?}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(load(&utf16[2..]).as_ref(), Ok(&clean));
    assert_eq!(load(utf16).as_ref(), Ok(&clean));
    assert_eq!(load([b"# caf\xe9\n", CLEAN.as_bytes()].concat()), Ok(clean));
}

#[test]
fn a_node_needs_only_its_name_and_ranks_are_divided_among_nodes_in_order() {
    let nodes =
        "[[node]]\nname = 'a'\n[[node]]\nname = 'b'\nssh = 'me@fd00::2'\n[[node]]\nname = 'c'\naddress = 'c.lan:9'";
    let Config { nodes, groups, .. } =
        load(format!("{nodes}\n[[group]]\n[[group]]\ntp = 5\nnode = ['c', 'b']")).unwrap();
    let found = nodes.iter().map(|node| (&*node.ssh, node.address.as_deref().unwrap(), node.router));
    assert_eq!(
        Vec::from_iter(found),
        [("a", "a:8002", true), ("me@fd00::2", "[fd00::2]:8002", false), ("c", "c.lan:9", false)]
    );
    assert_eq!(
        (groups[0].node_of(0), [0, 1, 2, 3, 4].map(|rank| groups[1].node_of(rank))),
        ("a", ["c", "c", "c", "b", "b"])
    );
}

#[test]
fn replicas_are_dealt_over_nodes_and_a_later_file_keeps_what_the_load_decided() {
    let file =
        |keys| load(format!("[[node]]\nname = 'a'\n[[node]]\nname = 'b'\n[[group]]\nname = 'g'\n{keys}")).unwrap();
    let gist = |config: &Config| {
        Vec::from_iter(config.groups.iter().map(|it| format!("{} {} {}", it.name, role_name(it.role), it.nodes[0])))
    };
    let mut running = file("role = 'auto'\nmax_replicas = 4\nreplica_nodes = ['b', 'a']");
    assert_eq!(gist(&running), ["g decode b", "g.1 prefill a"]);
    running.scale("g", 4).unwrap();
    assert!(running.scale("g", 5).unwrap_err().to_string().contains("from 2 to 4 replicas"));

    let mut narrower = file("role = 'auto'\nmax_replicas = 3\nreplica_nodes = ['b', 'a']");
    narrower.carry_over(&running).unwrap();
    assert_eq!(gist(&narrower), ["g decode b", "g.1 prefill a", "g.2 decode b"]);
    let mut fixed = file("replicas = 2");
    fixed.carry_over(&running).unwrap();
    assert_eq!(gist(&fixed), ["g both a", "g.1 both a"]);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (source, expected) in [
        (
            "\n[admission]\nmax_queued_request = 1",
            "line 3: unknown key `admission.max_queued_request`; the nearest known key is `admission.max_queued_requests`",
        ),
        (
            "[router]\nwatchdog = 1",
            "line 2: unknown key `router.watchdog`; the nearest known key is `supervision.watchdog`",
        ),
        ("[[groups]]", "line 1: unknown key `groups`; the nearest known key is `group`"),
        (
            "[[group]]\nrole = \"prefil\"",
            "line 2: group.role is \"prefil\", and must be one of \"prefill\", \"decode\", \"both\", \"auto\"",
        ),
        ("[[group]]\ntp = 0", "line 2: group.tp is 0, and must be a whole number from 1 to 256"),
        ("[[group]]\ntp = 1\nTP = 2", "group.tp is given twice"),
        (
            "[[group]]\nname = \"a\"\n[[group]]\nname = \"a\"",
            "line 4: group.name is \"a\", and so is an earlier group's",
        ),
        ("[[group]]\ndevice = \"cuda:a\"", "line 2: group.device is \"cuda:a\", and must be"),
        ("[[group]]\ntp = 4\ndevice = \"cuda:0,1\"", "line 3: group.device lists 2 cards"),
        ("[[group]]\nhicache_ratio = 2\nhicache_size = 2", "line 3: group.hicache_size cannot be set together"),
        ("[[group]]\nhicache_size = \"2 pages\"", "line 2: group.hicache_size is \"2 pages\", and must be a size"),
        ("[[group]]\nhicache_ratio = nan", "line 2: group.hicache_ratio is nan"),
        ("[model]\nquantize = \"int4\"", "line 2: model.quantize is \"int4\", and must be one of"),
        ("name = \"../x\"", "line 1: name is \"../x\""),
        ("model = \"x\"", "line 1: model must be a heading, [model]"),
        ("a_later_key = 1\nversion = 2", "line 2: version is 2, and this release reads only version 1"),
        ("[router]\nhttp = \"http://a:1\"", "line 2: router.http is \"http://a:1\", and must be a host and a port"),
        (
            "[supervision]\nwatchdog = \"10 parsecs\"",
            "line 2: supervision.watchdog is \"10 parsecs\", and must be a time",
        ),
        ("[supervision]\nwatchdog = -1", "line 2: supervision.watchdog is -1, and must be a time"),
        ("[[group]]\nnode = 'a'", "line 2: group.node is \"a\", and there is no [[node]]"),
        ("[[node]]\nname = 'a'\n[[group]]\nnode = 'b'", "line 4: group.node names \"b\", and the nodes are a"),
        (
            "[[node]]\n[[node]]\n[[group]]\nnode = ['node-0', 'node-1']",
            "line 4: group.node must name from 1 to tp × pp (1)",
        ),
        ("[[node]]\nssh = '-oProxyCommand=x'", "line 2: node.ssh is \"-oProxyCommand=x\", and must be a host"),
        ("[[node]]\nssh = 'a;$(b)'", "line 2: node.ssh is"),
        ("[[node]]\nssh = 'a:22'", "a port or any other option goes in ssh's own config"),
        ("[[node]]\naddress = '0.0.0.0'", "line 2: node.address must be a host that the other nodes can reach"),
        ("[[node]]\nssh = 'a'\n[[node]]\naddress = 'A:8002'", "node node-0 and node node-1 have the same address"),
        ("[[node]]\nrouter = false", "needs router = true"),
        ("[[model]]\n[[model]]", "line 2: two models answer to"),
        ("[[model]]\nname = 'a'\n[[model]]\nname = 'b'\naliases = ['a']", "line 5: two models answer to \"a\""),
        ("[[model]]\nname = 'a'\n[[model]]\nname = 'b'\n[[group]]", "line 3: no [[group]] has model = \"b\""),
        ("[[group]]\nmodel = 'b'", "line 2: group.model is \"b\", and there is"),
        ("[[model]]\nname = 'a'\n[[model]]\ncanary_of = 'c'\ncanary_share = '5%'", "line 4: model.canary_of must be"),
        ("[[model]]\nname = 'a'\n[[model]]\ncanary_of = 'a'", "line 4: model.canary_of needs canary_share"),
        ("\n[[tenant]]\nname = 'a'", "line 2: each [[tenant]] needs a name and a key_file"),
        ("[[tenant]]\nname = 'a'\nkey_file = 'k'\nmodels = ['x']", "line 4: tenant.models has \"x\""),
        ("[[tenant]]\nname = 'a'\nkey_file = 'k'\nweight = 0", "line 4: tenant.weight is 0"),
        ("[[tenant]]\nname = 'default'\nkey_file = 'k'", "line 2: tenant.name is \"default\""),
        (
            "[[tenant]]\ntokens_per_min = 1",
            "line 2: unknown key `tenant.tokens_per_min`; the nearest known key is `tenant.tokens_per_minute`",
        ),
        ("[[adapter]]\nname = 'a:b'\npath = 'x'", "line 2: an adapter's name must be"),
        ("[[group]]\nmin_replicas = 3\nmax_replicas = 2", "line 3: group.max_replicas must be at least min_replicas"),
        ("[[group]]\nmin_replicas = 3", "line 2: group.min_replicas needs max_replicas"),
        ("[[group]]\nrole = 'auto'\nreplicas = 1", "line 3: role = \"auto\" needs at least 2 replicas"),
        ("[[group]]\ndevice = 'cuda:0'\nreplicas = 2", "line 3: replicas on one node cannot share the cards"),
        ("[[group]]\nworkers = true", "line 2: group.workers needs a [[node]]"),
        ("[[group]]\ndisk_cache_size = '1GB'", "line 2: group.disk_cache_size needs disk_cache_dir"),
        ("\nname = “a”", "use straight quotes"),
    ] {
        let message = load(source).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

/// cluster.json is what release 0.1.0 made of that file. It is also the form in which its nodes hold a configuration.
#[test]
fn a_file_of_version_1_means_what_it_meant_to_the_first_release() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/released");
    let mut config = Config::load(Some(&folder.join("cluster.toml"))).unwrap();
    config.router.read_secrets().unwrap();
    config.models.iter_mut().for_each(|model| model.base.clear());
    let released: Config = serde_json::from_slice(&std::fs::read(folder.join("cluster.json")).unwrap()).unwrap();
    assert_eq!(config, released);
}
