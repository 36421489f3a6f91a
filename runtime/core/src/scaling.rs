//! Decides how many replicas a group should have, and which of them should prefill and which decode.
//!
//! It adds quickly and takes away slowly. If what it took away is soon needed again, then next time it waits twice as
//! long, and for a lighter load.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::scheduler::Snapshot;
use crate::{Role, Time};

/// A replica is given up only if the others would be at most this busy.
const SPARE_UTILISATION: f32 = 0.6;
/// A change of role loads nothing, so it needs only this many times `up_after` of evidence.
const ROLE_PATIENCE: u32 = 4;
const MOST_CAUTION: u32 = 8;
/// After a replica was given up too soon, the load must fall to this share of what it was then.
const LIGHTER: f32 = 0.6;
/// However that went, one is given up if the others would be no busier than this.
const IDLE_UTILISATION: f32 = 0.1;
/// In `down_after`: how soon a replica must be needed again to have gone too soon, and how long that is remembered.
const TOO_SOON: u32 = 6;
const MEMORY: u32 = 72;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ScalingConfig {
    pub target_wait: Duration,
    pub up_after: Duration,
    pub down_after: Duration,
}

impl Default for ScalingConfig {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { target_wait: seconds(2), up_after: seconds(15), down_after: seconds(300) }
    }
}

/// One replica, at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub role: Role,
    wait_s: f32,
    utilisation: f32,
}

impl Reading {
    pub fn new(role: Role, work: &Snapshot, max_running: u32, total_tokens: u64) -> Self {
        let held = (work.running as f32 / max_running as f32).max(work.used_tokens as f32 / total_tokens as f32);
        let computes_prompts = role != Role::Decode && work.prefilling > 0;
        Self { role, wait_s: work.predicted_wait_s, utilisation: if computes_prompts { 1.0 } else { held } }
    }
}

/// A role has lost a replica.
#[derive(Clone, Copy, Debug)]
struct Reduction {
    at: Time,
    role: Role,
    /// What the others were expected to have.
    utilisation: f32,
}

/// For the replicas of one `[[group]]`.
#[derive(Debug)]
pub struct Autoscaler {
    roles: Vec<Role>,
    /// Since the roles last changed.
    history: VecDeque<(Time, Vec<Reading>)>,
    /// It multiplies the patience for taking a replica away.
    caution: u32,
    last_reduction: Option<Reduction>,
    /// Those that had to be undone.
    mistakes: Vec<Reduction>,
}

impl Default for Autoscaler {
    fn default() -> Self {
        Self { roles: Vec::new(), history: VecDeque::new(), caution: 1, last_reduction: None, mistakes: Vec::new() }
    }
}

impl Autoscaler {
    /// Call it about each second, with a reading for each replica. It returns a role for each that there should be, if
    /// that is a change.
    pub fn observe(
        &mut self,
        config: &ScalingConfig,
        (bounds, roles_follow_load): (RangeInclusive<u32>, bool),
        readings: Vec<Reading>,
        now: Time,
    ) -> Option<Vec<Role>> {
        let roles = Vec::from_iter(readings.iter().map(|reading| reading.role));
        if roles != self.roles {
            self.history.clear();
            self.roles = roles;
        }
        self.history.push_back((now, readings));
        let longest = self.caution * config.down_after.max(ROLE_PATIENCE * config.up_after);
        while self.history.get(1).is_some_and(|(then, _)| now - *then >= longest) {
            self.history.pop_front();
        }
        self.mistakes.retain(|mistake| now - mistake.at < MEMORY * config.down_after);
        let mut roles = self.roles.clone();
        let all = [Role::Prefill, Role::Decode, Role::Both];
        let target_s = config.target_wait.as_secs_f32();
        let waits = all.map(|role| Some((role, self.means(role, config.up_after, now)?.0)));
        match waits.into_iter().flatten().filter(|(_, wait_s)| *wait_s > target_s).max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((strained, wait_s)) => {
                let other = if strained == Role::Prefill { Role::Decode } else { Role::Prefill };
                let room = bounds.end().saturating_sub(roles.len() as u32) as usize;
                let can_lend = roles_follow_load && self.can_spare(other, config, ROLE_PATIENCE * config.up_after, now);
                if let Some(lent) = roles.iter().rposition(|role| *role == other).filter(|_| can_lend) {
                    roles[lent] = strained;
                } else {
                    let wanted = if wait_s > 4.0 * target_s { self.count(strained).div_ceil(2) } else { 1 };
                    let role = if roles_follow_load && self.count(other) == 0 { other } else { strained };
                    roles.extend(std::iter::repeat_n(role, wanted.min(room)));
                }
            }
            None if roles.len() as u32 > *bounds.start() => {
                let is_spare = |role: &Role| self.can_spare(*role, config, config.down_after, now);
                // The last replica is the one that stops, so the idle one takes on its role.
                let idle = all.into_iter().find(is_spare)?;
                roles.swap_remove(self.roles.iter().rposition(|role| *role == idle)?);
            }
            None => {}
        }
        (roles != self.roles).then(|| self.note_change(roles, config, now))
    }

    fn note_change(&mut self, roles: Vec<Role>, config: &ScalingConfig, now: Time) -> Vec<Role> {
        let count = |wanted: Role| roles.iter().filter(|role| **role == wanted).count();
        if let Some(last) = self.last_reduction.take() {
            let is_undone = count(last.role) > self.count(last.role);
            let was_too_soon = is_undone && now - last.at < TOO_SOON * self.caution * config.down_after;
            self.caution = if was_too_soon { (2 * self.caution).min(MOST_CAUTION) } else { self.caution.div_ceil(2) };
            self.mistakes.extend(was_too_soon.then_some(last));
        }
        self.last_reduction = self.roles.iter().find(|role| count(**role) < self.count(**role)).and_then(|&role| {
            let watched = now - self.history.front()?.0;
            let busy = self.means(role, watched.min(config.down_after), now)?.1;
            Some(Reduction { at: now, role, utilisation: busy * self.count(role) as f32 / count(role) as f32 })
        });
        // If the change fails, it is tried again only on new evidence.
        self.history.clear();
        roles
    }

    fn count(&self, wanted: Role) -> usize {
        self.roles.iter().filter(|role| **role == wanted).count()
    }

    /// The wait and the utilisation of a role's replicas, if there are any and they have been watched for that long.
    fn means(&self, role: Role, window: Duration, now: Time) -> Option<(f32, f32)> {
        self.history.front().filter(|(first, _)| now - *first >= window && self.count(role) > 0)?;
        let recent = self.history.iter().rev().take_while(|(then, _)| now - *then <= window);
        let readings = recent.flat_map(|(_, readings)| readings).filter(|reading| reading.role == role);
        let (count, wait_s, busy) =
            readings.fold((0.0, 0.0, 0.0), |sums, it| (sums.0 + 1.0, sums.1 + it.wait_s, sums.2 + it.utilisation));
        Some((wait_s / count, busy / count))
    }

    fn can_spare(&self, role: Role, config: &ScalingConfig, patience: Duration, now: Time) -> bool {
        let count = self.count(role) as f32;
        let own = self.mistakes.iter().filter(|mistake| mistake.role == role);
        let most = own.map(|it| LIGHTER * it.utilisation).fold(SPARE_UTILISATION, f32::min).max(IDLE_UTILISATION);
        let is_quiet = |window| {
            self.means(role, window, now).is_some_and(|(wait_s, busy)| {
                wait_s < config.target_wait.as_secs_f32() / 2.0 && busy * count < most * (count - 1.0)
            })
        };
        is_quiet(config.up_after) && is_quiet(self.caution * patience)
    }
}
