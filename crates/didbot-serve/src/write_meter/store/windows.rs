//! One account's windows.

use didbot_budget::internal::{Micros, Rules, WindowLog};
use smallvec::SmallVec;

use super::Bill;
use crate::write_meter::{
    over::Over,
    table::{Key, Scopes, Secret},
};

/// A slot that a call wants or holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    window: usize,
    scope: Option<Key>,
    /// Set once it is taken.
    free_at: Micros,
}

pub(super) type Slots = Box<[Slot]>;

/// The slots that a bill wants: one in each window of its route whose scope the call has.
pub(super) fn slots(bill: &Bill<'_>, rules: &Rules, secret: &Secret) -> Slots {
    let slot = |&window: &usize| {
        let scope = match &rules.windows()[window].scope {
            Some(name) => Some(secret.scope(name, bill.call.scope(name)?)),
            None => None,
        };
        Some(Slot { window, scope, free_at: 0 })
    };
    bill.route.windows.iter().filter_map(slot).collect()
}

#[derive(Default)]
pub(super) struct Windows(Scopes<Vec<(usize, WindowLog)>>);

impl Windows {
    /// The longest wait among `slots`, if any of them is not free.
    pub(super) fn check(&mut self, slots: &[Slot], rules: &Rules, now: Micros) -> Option<Over> {
        let mut scopes: SmallVec<[Key; 4]> = slots.iter().filter_map(|slot| slot.scope).collect();
        scopes.sort_unstable();
        scopes.dedup();
        let crowded = self.0.make_room(&scopes, rules.max_scopes(), now).err();
        let crowded = crowded.map(|idle_at| Over::scopes(rules.max_scopes(), idle_at, now));
        let over = |slot: &Slot| {
            let window = &rules.windows()[slot.window];
            let (_, log) = self.0.get(slot.scope)?.iter().find(|(it, _)| *it == slot.window)?;
            Some(Over::window(window, log.wait(window.limit.into(), 1, now)?))
        };
        slots.iter().map(over).chain([crowded]).fold(None, Over::longer)
    }

    pub(super) fn take(&mut self, slots: &mut [Slot], rules: &Rules, now: Micros) {
        for slot in slots {
            let window = &rules.windows()[slot.window];
            slot.free_at = now.saturating_add(window.period);
            self.update(*slot, |log| log.add(1, slot.free_at, now));
        }
    }

    pub(super) fn give_back(&mut self, slots: &[Slot], now: Micros) {
        for slot in slots.iter().filter(|slot| slot.free_at > now) {
            self.update(*slot, |log| log.remove(1, slot.free_at));
        }
    }

    pub(super) fn sweep(&mut self, now: Micros) -> bool {
        self.0.sweep(now)
    }

    fn update(&mut self, slot: Slot, change: impl FnOnce(&mut WindowLog)) {
        self.0.update(slot.scope, |logs| {
            let at = logs.iter().position(|(window, _)| *window == slot.window);
            let at = at.unwrap_or_else(|| {
                // Most scopes have one window, and there may be very many scopes.
                logs.reserve_exact(1);
                logs.push((slot.window, WindowLog::default()));
                logs.len() - 1
            });
            change(&mut logs[at].1);
            logs.iter().map(|(_, log)| log.idle_at()).max().unwrap_or(0)
        });
    }
}
