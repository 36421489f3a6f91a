//! What to change after an incident, and which likely-looking changes would not have helped.

use super::evidence::Figures;
use super::{Symptom, Verdict};
use crate::record::{Kind, Traffic};

/// A larger cache is worth it if it would have saved this share of the prompts' tokens.
const WORTHWHILE: f64 = 0.1;

pub(super) fn on(first: &Symptom, figures: &Figures) -> (Vec<String>, Vec<String>) {
    let mut change = Vec::<String>::new();
    let mut futile = Vec::<String>::new();
    let group = first.group.as_deref().unwrap_or("the group");
    if figures.had_drill {
        change.push("A drill was run at about that time. If it was the cause, nothing needs changing.".into());
    }
    match first.points_to {
        Verdict::QueueSaturation => {
            change.push("Add a prefill group, or send fewer or shorter prompts: the limit is arithmetic.".into());
            change.push(if first.kind == Kind::Refused {
                "Have clients obey Retry-After. If they would rather wait, raise the limit that the refusal names."
                    .into()
            } else {
                "Set admission.first_token_budget below the clients' timeout, so that they are refused at once.".into()
            });
            match reuse(&figures.traffic) {
                (true, why) => change.push(format!("Give prefill a larger host cache (hicache_ratio): {why}.")),
                (false, why) => futile.push(format!("More host cache: {why}.")),
            }
            if let Some((_, share)) = figures.fullest_pool().filter(|(_, share)| *share < 0.8) {
                futile.push(format!("A larger KV pool: none was sampled at more than {:.0}% full.", 100.0 * share));
            }
            futile.push("A cap on the number of requests: a few long prompts are enough to fill the budget.".into());
        }
        Verdict::KvPoolExhausted => {
            change.push(format!("Raise kv_tokens of {group}, give it more ranks, or add a group of its role."));
            change.push("Have clients ask for fewer max_tokens, or lower max_running_requests.".into());
            futile.push(
                "More host cache: running requests need their pages on the device. It only shortens a preemption."
                    .into(),
            );
            futile.push("More prefill groups: they would fill the pool sooner.".into());
        }
        Verdict::TransferStalled => {
            change.push("Check the path between the groups. `clusterctl status` shows how hand-offs travel.".into());
            change
                .push("On cards, run with NCCL_DEBUG=INFO, and try hand_off = \"host\" or NCCL_P2P_DISABLE=1.".into());
            futile.push(
                "A longer supervision.watchdog: it only puts off the recompute that ends a stalled hand-off.".into(),
            );
        }
        Verdict::RankCrashed if figures.changed_checkpoint.is_some() => {
            change.extend(figures.changed_checkpoint.map(|cause| format!("The rank cannot come back: {cause}.")));
        }
        Verdict::RankCrashed => {
            change.push(if first.message.contains("OUT_OF_MEMORY") {
                format!("The card ran out of memory. Lower kv_tokens of {group}, and look for other users of the card.")
            } else if first.message.contains("SIGKILL") && figures.oom_kills() > 0 {
                "The kernel killed for memory. Lower kv_tokens or the host cache: `clusterctl check` shows the plan."
                    .into()
            } else if first.message.contains("was killed") {
                "The signal came from outside, and the kernel counted no kill for memory. Find who sent it.".into()
            } else {
                "Read the rank's last words above. `clusterctl logs` shows the requests that it was running.".into()
            });
            futile.push(
                "Restarting the cluster: the supervisor restarts a rank by itself, and replays its requests.".into(),
            );
        }
        Verdict::StepHung => {
            change.push(format!(
                "Find what stopped {group}: a signal, a frozen cgroup, swapping, or a card (see dmesg)."
            ));
            change.push("To cut the pause short, lower supervision.watchdog.".into());
            futile.push("More groups or a longer queue: the work was not too much, it was not being done.".into());
        }
        Verdict::Unknown if first.kind == Kind::ConnectionLimit => {
            change.push("Raise the limit that the first event names, or find the client that uses it up.".into());
        }
        Verdict::Unknown => {
            change.push(format!("Read `clusterctl logs` and the system's log from {} on.", first.began))
        }
        Verdict::Healthy => {}
    }
    change.extend(figures.card_trouble().map(|trouble| format!("Have the hardware looked at: {trouble}.")));
    if matches!(first.points_to, Verdict::TransferStalled | Verdict::RankCrashed | Verdict::StepHung) {
        futile.push("Tighter admission or a larger cache: any queue came after the fault.".into());
    }
    (change, futile)
}

/// Whether a larger cache would have saved much, and the figures that say so.
fn reuse(&Traffic { prompt_tokens, cached_tokens, repeated_tokens, .. }: &Traffic) -> (bool, String) {
    let [cached, repeated] = [cached_tokens, repeated_tokens].map(|tokens| tokens as f64 / prompt_tokens.max(1) as f64);
    let why = format!(
        "{:.0}% of the prompts' tokens had been seen before, and {:.0}% came from a cache",
        100.0 * repeated,
        100.0 * cached
    );
    (repeated - cached >= WORTHWHILE, why)
}
