//! What tuning has found out about one kind of card, and the choices that follow from it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::variants::{Case, Choices, LaunchMode, Share, StepSize, Variant};

/// cuBLASLt cannot overlap its neighbours, as a dependent launch does.
const LIBRARY_HANDICAP_S: f64 = 2e-6;
/// Launches outside a graph cost the host far more, which a timing on the card does not show.
const NO_GRAPH_HANDICAP: f64 = 1.03;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub timings: Vec<Timing>,
    pub dropped: Vec<Dropped>,
    /// Each of their variants has been tried.
    pub tuned: BTreeSet<Case>,
    /// The models' shares for which every case has been tuned.
    pub finished: BTreeSet<Share>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub case: Case,
    pub variant: Variant,
}

/// Of a variant that gave the plain one's bits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub trial: Trial,
    pub seconds: f64,
    /// The least that the case must read and compute, or 0 where that is not known.
    pub bytes: f64,
    pub flops: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dropped {
    pub trial: Trial,
    pub fault: Fault,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Differs,
    /// With the error, or how the process ended.
    Fails(String),
    Hangs,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TuningEvent {
    /// It is getting on, with nothing that could be dropped.
    Preparing,
    /// It is making this case's inputs, and running the plain variant on them.
    Opening(Case),
    Trying(Trial),
    Timed(Timing),
    Dropped(Dropped),
    Tuned(Case),
}

impl Tuning {
    pub fn note(&mut self, event: &TuningEvent) {
        match event {
            TuningEvent::Preparing | TuningEvent::Opening(_) | TuningEvent::Trying(_) => {}
            TuningEvent::Timed(timing) => self.timings.push(*timing),
            TuningEvent::Dropped(dropped) => self.dropped.push(dropped.clone()),
            TuningEvent::Tuned(case) => _ = self.tuned.insert(*case),
        }
    }

    /// With what was known before of other cases and models. It has all that was dropped before, too.
    pub fn over(mut self, earlier: Self) -> Self {
        self.timings.extend(earlier.timings.into_iter().filter(|timing| !self.tuned.contains(&timing.trial.case)));
        self.tuned.extend(earlier.tuned);
        self.finished.extend(earlier.finished);
        self
    }

    /// A variant that goes wrong for one case is trusted for none.
    pub fn allows(&self, variant: Variant) -> bool {
        !self.dropped.iter().any(|dropped| match (dropped.trial.variant, variant) {
            // The whole step went wrong, with nothing to blame but the kernels that were chosen for it.
            (Variant::Launch(LaunchMode::PLAIN), _) => true,
            (Variant::Launch(bad), Variant::Launch(mode)) => {
                if bad.dependent {
                    mode.dependent
                } else {
                    mode.graphs
                }
            }
            // It is usual for one of its algorithms to add in another order, but not for one to fail.
            (Variant::CublasLt(_), Variant::CublasLt(_)) if dropped.fault != Fault::Differs => true,
            (bad, _) => bad == variant,
        })
    }

    pub fn has_tried(&self, trial: Trial) -> bool {
        !self.allows(trial.variant) || self.timings.iter().any(|timing| timing.trial == trial)
    }

    /// Those that may be used, the best first.
    pub fn ranked(&self) -> Vec<Timing> {
        let cost = |timing: &Timing| match timing.trial.variant {
            Variant::CublasLt(_) => timing.seconds + LIBRARY_HANDICAP_S,
            Variant::Launch(LaunchMode { graphs: false, .. }) => timing.seconds * NO_GRAPH_HANDICAP,
            _ => timing.seconds,
        };
        let mut timings: Vec<_> =
            self.timings.iter().filter(|timing| self.allows(timing.trial.variant)).copied().collect();
        timings.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        timings
    }

    pub fn choices(&self, model: Share) -> Choices {
        let mut choices = Choices::default();
        for Timing { trial, .. } in self.ranked() {
            choices.ranked.entry(trial.case).or_default().push(trial.variant);
        }
        for (size, mode) in StepSize::ALL.into_iter().zip(&mut choices.modes) {
            *mode = match choices.ranked.get(&Case::Step { model, size }).map(Vec::as_slice) {
                Some([Variant::Launch(fastest), ..]) => *fastest,
                _ if self.allows(Variant::Launch(*mode)) => *mode,
                _ => LaunchMode::PLAIN,
            };
        }
        choices
    }
}

impl std::fmt::Display for Dropped {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Trial { case, variant } = self.trial;
        write!(out, "{variant} {}, for {case}", self.fault)
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Differs => write!(out, "gave other bits"),
            Self::Fails(cause) => write!(out, "failed ({cause})"),
            Self::Hangs => write!(out, "hung"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: Share = Share { digest: 1, ranks: 1 };
    const SMALL: Case = Case::Step { model: MODEL, size: StepSize::Small };

    fn mode(graphs: bool, dependent: bool) -> LaunchMode {
        LaunchMode { graphs, dependent }
    }

    fn chosen(seconds: [f64; 4], dropped: Option<LaunchMode>) -> LaunchMode {
        let mut tuning = Tuning::default();
        let trial = |mode| Trial { case: SMALL, variant: Variant::Launch(mode) };
        for (mode, seconds) in
            [mode(false, false), mode(true, false), mode(false, true), mode(true, true)].into_iter().zip(seconds)
        {
            tuning.note(&TuningEvent::Timed(Timing { trial: trial(mode), seconds, bytes: 0.0, flops: 0.0 }));
        }
        tuning.dropped.extend(dropped.map(|mode| Dropped { trial: trial(mode), fault: Fault::Differs }));
        tuning.choices(MODEL).modes[StepSize::Small as usize]
    }

    #[test]
    fn the_fastest_mode_is_chosen_and_a_graph_wins_a_near_tie() {
        assert_eq!(chosen([1.0, 1.0, 0.8, 0.81], None), mode(true, true));
        assert_eq!(chosen([1.0, 1.0, 0.8, 0.9], None), mode(false, true));
        assert_eq!(chosen([1.0, 1.0, 1.1, 1.1], None), mode(true, false));
    }

    #[test]
    fn a_mode_that_was_dropped_takes_with_it_every_other_that_could_have_its_fault() {
        let seconds = [4.0, 3.0, 2.0, 1.0];
        assert_eq!(chosen(seconds, Some(mode(true, true))), mode(true, false));
        assert_eq!(chosen(seconds, Some(mode(false, true))), mode(true, false));
        assert_eq!(chosen(seconds, Some(mode(true, false))), mode(false, true));
        assert_eq!(chosen(seconds, Some(LaunchMode::PLAIN)), LaunchMode::PLAIN);
    }
}
