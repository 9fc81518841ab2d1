//! `[calls]`: the bucket that every attempt spends, and the cap on calls in flight.
//!
//! They guard this process, so they stay in its memory whatever the store.

use std::sync::Arc;

use didbot_budget::{Bucket, Call, Micros, Rate, name};

use super::{
    clock::Clock,
    key::{Key, Secret},
    policy::{Payer, Policy},
    refusal::Exceeded,
    table::{Entry, Scopes, Shard, Table},
};

pub(super) struct CallLimiter {
    table: Table<Scopes<CallState>>,
    rate: Option<Rate>,
    max_in_flight: Option<u32>,
    scope: Option<String>,
    max_scopes: usize,
    secret: Secret,
}

/// The calls of an account, or of one value of its scope.
#[derive(Clone, Copy, Default)]
struct CallState {
    bucket: Bucket,
    in_flight: u32,
}

impl CallState {
    fn idle_at(&self, rate: &Option<Rate>) -> Micros {
        match self.in_flight {
            0 => rate.map_or(0, |rate| rate.time_for(self.bucket.full_at)),
            _ => Micros::MAX,
        }
    }
}

impl Entry for Scopes<CallState> {
    type Context = Option<Rate>;

    fn sweep(&mut self, rate: &Option<Rate>, now: Micros) -> bool {
        self.sweep_values(now) && self.unscoped.idle_at(rate) <= now
    }
}

impl CallLimiter {
    /// `None` if neither limit is on.
    pub(super) fn new(Policy { rules, secret, .. }: &Policy, clock: &Clock) -> Option<Self> {
        let calls = &rules.spec().calls;
        calls.per_second.or(calls.in_flight)?;
        Some(Self {
            table: Table::new(rules.calls_rate(), clock),
            rate: rules.calls_rate(),
            max_in_flight: calls.in_flight,
            scope: calls.scope.clone(),
            max_scopes: rules.max_scopes(),
            secret: *secret,
        })
    }

    /// Spends a call, even if the cap then refuses it, and counts it as in flight if there is a cap.
    pub(super) fn enter(
        &self,
        payer: &Payer<'_>,
        call: &Call,
    ) -> Result<Option<InFlight>, Exceeded> {
        let (key, scope) = (payer.key, self.scope_of(payer, call));
        self.table.update(key, |scopes, now| {
            let room = scopes.make_room(scope.as_slice(), self.max_scopes, now);
            room.map_err(|idle_at| Exceeded::scopes(self.max_scopes, idle_at, now))?;
            let state = scopes.get(scope).copied().unwrap_or_default();
            let at_cap = self.max_in_flight.filter(|&cap| state.in_flight >= cap);
            let at_cap = at_cap.map(|cap| Exceeded::in_flight(cap.into()));
            if let Some(exceeded) = self.out_of_calls(&state, now) {
                return Err(exceeded.or_longer(at_cap));
            }
            let spend = |state: &mut CallState| {
                self.rate.inspect(|rate| state.bucket.charge(rate, now, 1));
                state.in_flight += u32::from(self.max_in_flight.is_some() && at_cap.is_none());
            };
            scopes.update(scope, spend, |state| state.idle_at(&self.rate));
            at_cap.map_or(Ok(()), Err)
        })?;
        let counted = || Counted { shard: self.table.shard(key).clone(), key, scope };
        Ok(self.max_in_flight.map(|_| InFlight(Box::new(counted()))))
    }

    /// How the bucket would refuse the next attempt, if it would.
    pub(super) fn check(&self, payer: &Payer<'_>, call: &Call) -> Option<Exceeded> {
        let (shard, scope) = (self.table.shard(payer.key), self.scope_of(payer, call));
        shard.read(payer.key, |scopes, now| self.out_of_calls(scopes.get(scope)?, now))
    }

    fn scope_of(&self, payer: &Payer<'_>, call: &Call) -> Option<Key> {
        let name = self.scope.as_ref()?;
        Some(self.secret.scope(name, payer.scope(name, call)?))
    }

    fn out_of_calls(&self, state: &CallState, now: Micros) -> Option<Exceeded> {
        let rate = self.rate.as_ref()?;
        let wait = rate.wait(state.bucket.deficit(rate, now), 1)?;
        Some(Exceeded {
            span: rate.time_to_fill(),
            ..Exceeded::full(name::CALLS, rate.burst, wait)
        })
    }
}

/// A call counts as in flight until this is dropped. Boxed, since most permits have none.
pub(super) struct InFlight(Box<Counted>);

struct Counted {
    shard: Arc<Shard<Scopes<CallState>>>,
    key: Key,
    scope: Option<Key>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Counted { shard, key, scope } = &*self.0;
        shard.update(*key, |scopes, _| {
            scopes.update(*scope, |it| it.in_flight -= 1, |it| it.idle_at(&shard.context));
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::write_meter::config::Settings;

    use super::*;
    use crate::write_meter::clock::ManualClock;

    #[test]
    fn an_account_is_dropped_once_its_calls_are_back_and_none_is_in_flight() {
        let config = "calls = { per_second = 1, burst = 1, in_flight = 1 }".parse().unwrap();
        let (policy, clock) = (Policy::new(&Settings::new(&config).unwrap()), ManualClock::new());
        let limiter = CallLimiter::new(&policy, &clock.clone().into()).unwrap();
        let enter =
            |name: &str| limiter.enter(&policy.payer(&name.parse().unwrap()), &Call::new("send"));
        let accounts_after = |millis| {
            clock.advance(Duration::from_millis(millis));
            (0..300).for_each(|_| drop(enter("busy")));
            limiter.table.len() - 1
        };
        let (in_flight, _) = (enter("slow").unwrap(), enter("done").is_ok());
        assert_eq!([accounts_after(999), accounts_after(1_000)], [2, 1]);
        drop(in_flight);
        assert_eq!(accounts_after(1_000), 0);
    }
}
