//! Changes and upgrades from one random cluster to another, through each kind of fault.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_core::Fingerprint;
use bulkhead_core::change::Ending;
use bulkhead_simulation::changes::{Apply, File, GroupEntry, Nodes};
use fastrand::Rng;

use crate::seconds;

const SEEDS: u64 = 300;
/// Two minutes, which is many times what the slowest change takes.
const MAX_STEPS: u32 = 2400;
const AMPLE_MEMORY: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    FailedLoad,
    Interrupt,
    Kill,
    LostNode,
    Partition,
    Rival,
}

fn random_file(random: &mut Rng) -> File {
    let mut nodes = vec!["a".to_string()];
    nodes.extend(["b", "c"].into_iter().filter(|_| random.bool()).map(String::from));
    let mut groups = Vec::new();
    for name in 0..random.u32(1..=4) {
        let node = nodes[random.usize(..nodes.len())].clone();
        groups.push(GroupEntry { name: name.to_string(), node, size: random.u32(1..=2), fails_to_load: false });
    }
    let release = random.u32(..3);
    File { nodes, groups, release, fingerprint: Fingerprint(u64::from(release == 2)) }
}

fn least_memory(files: &[&File]) -> u32 {
    let on = |file: &File, node: &str| file.groups.iter().filter(|it| it.node == node).map(|it| it.size).sum::<u32>();
    files.iter().flat_map(|file| file.nodes.iter().map(|node| on(file, node))).max().unwrap()
}

struct Run {
    nodes: Nodes,
    /// The names under which a group must serve at every moment.
    always_serving: BTreeSet<String>,
}

impl Run {
    /// Until every change has ended, or for `steps`.
    fn drive(&mut self, changes: &mut [Apply], steps: u32) -> Vec<Option<Ending>> {
        let mut endings = vec![None; changes.len()];
        for _ in 0..steps {
            for (change, ending) in changes.iter_mut().zip(&mut endings).filter(|(_, ending)| ending.is_none()) {
                *ending = change.step(&mut self.nodes);
            }
            self.nodes.step();
            assert!(self.nodes.serving().is_superset(&self.always_serving), "a group was stopped too soon");
            if endings.iter().all(Option::is_some) {
                break;
            }
        }
        endings
    }

    fn finish(&mut self, mut changes: Vec<Apply>) -> Ending {
        let endings = self.drive(&mut changes, MAX_STEPS);
        endings.into_iter().map(|ending| ending.expect("a change never ended")).collect::<Vec<_>>().swap_remove(0)
    }

    fn apply(&mut self, file: &File) -> Ending {
        self.finish(vec![Apply::start(&self.nodes, file).unwrap()])
    }

    fn assert_comes_to(&mut self, file: &File) {
        self.nodes.run_for(seconds(5.0));
        self.nodes.assert_runs(file);
    }
}

/// Returns how the change that met the fault ended.
fn play(seed: u64, fault: Fault) -> &'static str {
    println!("seed {seed}");
    let random = &mut Rng::with_seed(seed);
    let [before, mut goal, rival] = [(); 3].map(|()| random_file(random));
    let capacity = if random.bool() { AMPLE_MEMORY } else { least_memory(&[&before, &goal, &rival]) };
    let spares_nodes = !matches!(fault, Fault::LostNode | Fault::Partition | Fault::Rival);
    let kept = before.groups.iter().take(goal.groups.len()).filter(|_| capacity == AMPLE_MEMORY && spares_nodes);
    let always_serving = kept.map(|group| group.name.clone()).collect();
    let mut run = Run { nodes: Nodes::launch(&before, capacity, seed), always_serving };

    let mut attempted = goal.clone();
    attempted.groups[random.usize(..goal.groups.len())].fails_to_load = fault == Fault::FailedLoad;
    let mut changes = vec![Apply::start(&run.nodes, &attempted).unwrap()];
    let mut ending = run.drive(&mut changes, random.u32(1..150)).remove(0);
    let victim = ["b", "c"][random.usize(..2)].to_string();
    match fault {
        _ if ending.is_some() => {}
        Fault::None | Fault::FailedLoad => {}
        Fault::Interrupt | Fault::Kill => ending = changes[0].interrupt(&mut run.nodes),
        Fault::LostNode => {
            run.nodes.lose(&victim);
            goal.nodes.retain(|node| *node != victim);
            goal.groups.retain(|group| group.node != victim);
        }
        Fault::Partition => _ = run.nodes.cut_off.insert(victim),
        Fault::Rival => changes.extend(Apply::start(&run.nodes, &rival)),
    }
    let ending = ending.or_else(|| (fault != Fault::Kill).then(|| run.finish(changes)));
    match &ending {
        Some(Ending::Done) if spares_nodes => run.assert_comes_to(&goal),
        Some(Ending::RolledBack { .. }) if spares_nodes => run.assert_comes_to(&before),
        _ => {}
    }

    // Whatever happened, one more `apply` of either file brings the cluster to it.
    if !spares_nodes {
        run.nodes.cut_off.clear();
        run.nodes.run_for(seconds(5.0));
    }
    let last = if fault != Fault::LostNode && random.bool() { &before } else { &goal };
    assert_eq!(run.apply(last), Ending::Done);
    run.assert_comes_to(last);
    if spares_nodes && capacity == AMPLE_MEMORY {
        assert_eq!(run.nodes.stranded, [], "streams were cut off where no group gives their bits");
    }
    match ending {
        Some(Ending::Done) => "done",
        Some(Ending::RolledBack { .. }) => "rolled back",
        Some(Ending::RollbackFailed { .. }) => "rollback failed",
        Some(Ending::HalfDone { .. }) => "half done",
        Some(Ending::Overtaken) => "overtaken",
        None => "killed",
    }
}

#[track_caller]
fn assert_endings(fault: Fault, expected: &[&str]) {
    let mut counts = BTreeMap::<_, u32>::new();
    (0..SEEDS).for_each(|seed| *counts.entry(play(seed, fault)).or_default() += 1);
    assert!(counts.keys().eq(expected), "{counts:?}");
}

#[test]
fn with_no_fault_every_change_is_done() {
    assert_endings(Fault::None, &["done"]);
}

#[test]
fn a_group_that_cannot_load_rolls_the_change_back() {
    assert_endings(Fault::FailedLoad, &["rolled back"]);
}

#[test]
fn an_interrupt_rolls_back_until_agents_retire() {
    assert_endings(Fault::Interrupt, &["done", "half done", "rolled back"]);
}

#[test]
fn the_next_apply_goes_on_from_a_change_that_was_killed() {
    assert_endings(Fault::Kill, &["done", "killed"]);
}

#[test]
fn a_lost_node_holds_no_change_up() {
    assert_endings(Fault::LostNode, &["done", "rollback failed", "rolled back"]);
}

#[test]
fn a_node_that_was_cut_off_catches_up() {
    assert_endings(Fault::Partition, &["done", "rollback failed", "rolled back"]);
}

#[test]
fn of_two_changes_at_once_one_gives_way() {
    assert_endings(Fault::Rival, &["done", "overtaken"]);
}
