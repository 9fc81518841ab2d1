//! `[calls]`: the bucket that every attempt spends, and the cap on calls in flight.
//!
//! They guard this process, so they stay in its memory whatever the store.

use std::{
    num::NonZeroU32,
    sync::{Arc, OnceLock},
};

use didbot_budget::{Bucket, Call, Micros, Rate, Unit, name};

use super::{
    charge::Payer,
    clock::Clock,
    refusal::Exceeded,
    store::Quota,
    table::{Entry, Key, Part, Scopes, Secret, Table},
};

pub(super) struct CallLimiter {
    /// Made when it is first needed, as most configs have no `[calls]`.
    table: OnceLock<Table<Scopes<CallState>>>,
    secret: Secret,
    clock: Clock,
}

/// The calls of an account, or of one value of its scope.
#[derive(Clone, Copy, Default)]
struct CallState {
    /// The bucket, and the rate that it was last counted at.
    bucket: Option<(Bucket, Rate)>,
    in_flight: u32,
}

impl CallState {
    /// Its bucket at `rate`. What was spent at another rate stays spent, up to the burst.
    fn bucket_at(&self, rate: &Rate, now: Micros) -> Bucket {
        let deficit = self.bucket.map_or(0, |(bucket, old)| bucket.deficit(&old, now));
        Bucket { full_at: rate.refilled(now) + deficit.min(rate.scaled(rate.burst)) }
    }

    fn out_of_calls(&self, rate: Option<Rate>, now: Micros) -> Option<Exceeded> {
        let rate = rate?;
        let wait = rate.wait(self.bucket_at(&rate, now).deficit(&rate, now), 1)?;
        Some(Exceeded {
            span: rate.time_to_fill(),
            ..Exceeded::full(name::CALLS, rate.burst, wait)
        })
    }

    fn left(&self, now: Micros) -> Option<CallsLeft> {
        let (bucket, rate) = self.bucket?;
        Some(CallsLeft {
            per_second: NonZeroU32::new(rate.refill.try_into().ok()?)?,
            burst: rate.burst.try_into().ok()?,
            deficit: bucket.deficit(&rate, now).try_into().ok()?,
        })
    }

    fn idle_at(&self) -> Micros {
        match self.in_flight {
            0 => self.bucket.map_or(0, |(bucket, rate)| rate.time_for(bucket.full_at)),
            _ => Micros::MAX,
        }
    }
}

impl Entry for Scopes<CallState> {
    type Context = ();

    fn sweep(&mut self, (): &(), now: Micros) -> bool {
        self.sweep_values(now) && self.unscoped.idle_at() <= now
    }
}

impl CallLimiter {
    pub(super) fn new(secret: Secret, clock: Clock) -> Self {
        Self { table: OnceLock::new(), secret, clock }
    }

    #[inline]
    pub(super) fn binds(payer: &Payer<'_>) -> bool {
        payer.policy.options().calls.is_on() && !payer.plan.is_exempt
    }

    /// Spends a call, even if the cap then refuses it, and counts it as in flight if there is a cap.
    pub(super) fn enter(
        &self,
        payer: &Payer<'_>,
        call: &Call,
    ) -> Result<(Option<InFlight>, Option<CallsLeft>), Exceeded> {
        let (limits, max_scopes) = (&payer.policy.options().calls, payer.policy.max_scopes());
        let (key, scope) = (payer.key, self.scope_of(payer, call));
        let left = self.table().update(key, |scopes, now| {
            let room = scopes.make_room(scope.as_slice(), max_scopes, now);
            room.map_err(|idle_at| Exceeded::scopes(max_scopes, idle_at, now))?;
            let mut state = scopes.get(scope).copied().unwrap_or_default();
            let at_cap = limits.in_flight.filter(|&cap| state.in_flight >= cap);
            let at_cap = at_cap.map(|cap| Exceeded::in_flight(cap.into()));
            let outcome = if let Some(exceeded) = state.out_of_calls(limits.rate(), now) {
                state.bucket = limits.rate().map(|rate| (state.bucket_at(&rate, now), rate));
                Err(exceeded.or_longer(at_cap))
            } else {
                state.bucket = limits.rate().map(|rate| {
                    let mut bucket = state.bucket_at(&rate, now);
                    bucket.charge(&rate, now, 1);
                    (bucket, rate)
                });
                state.in_flight += u32::from(limits.in_flight.is_some() && at_cap.is_none());
                at_cap.map_or(Ok(()), Err)
            };
            scopes.update(scope, |kept| *kept = state, CallState::idle_at);
            outcome.map(|()| state.left(now))
        })?;
        let counted = || Counted { part: self.table().part(key).clone(), key, scope };
        Ok((limits.in_flight.map(|_| InFlight(Box::new(counted()))), left))
    }

    /// How the bucket would refuse the next attempt, if it would.
    pub(super) fn check(&self, payer: &Payer<'_>, call: &Call) -> Option<Exceeded> {
        let (rate, scope) = (payer.policy.options().calls.rate(), self.scope_of(payer, call));
        let part = self.table().part(payer.key);
        part.read(payer.key, |scopes, now| scopes.get(scope)?.out_of_calls(rate, now))
    }

    fn table(&self) -> &Table<Scopes<CallState>> {
        self.table.get_or_init(|| Table::new((), &self.clock))
    }

    pub(super) fn scope_of(&self, payer: &Payer<'_>, call: &Call) -> Option<Key> {
        let name = payer.policy.options().calls.scope.as_ref()?;
        Some(self.secret.scope(name, payer.scope(name, call)?))
    }
}

/// The bucket, just after a call has spent from it. It is kept small, as each request carries one.
#[derive(Clone, Copy)]
pub(super) struct CallsLeft {
    per_second: NonZeroU32,
    burst: u32,
    deficit: u64,
}

impl CallsLeft {
    pub(super) fn quota(self) -> Quota {
        let rate = Rate::per_second(self.per_second.get().into(), self.burst.into());
        Quota {
            name: name::CALLS.into(),
            unit: Unit::Calls,
            amount: 1,
            size: rate.burst,
            left: rate.remaining(self.deficit.into()),
            reset_in: rate.time_for(self.deficit.into()),
            span: rate.time_to_fill(),
        }
    }
}

/// A call counts as in flight until this is dropped. Boxed, since most permits have none.
pub(super) struct InFlight(Box<Counted>);

struct Counted {
    part: Arc<Part<Scopes<CallState>>>,
    key: Key,
    scope: Option<Key>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Counted { part, key, scope } = &*self.0;
        part.update(*key, |scopes, _| {
            scopes.update(*scope, |state| state.in_flight -= 1, CallState::idle_at);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::{borrow::Cow, time::Duration};

    use super::*;
    use crate::write_meter::{charge::Identity, clock::ManualClock, config::Config};

    #[test]
    fn an_account_is_dropped_once_its_calls_are_back_and_none_is_in_flight() {
        let config: Config =
            "calls = { per_second = 1, burst = 1, in_flight = 1 }".parse().unwrap();
        let (policy, clock, secret) =
            (&config.policy().unwrap(), ManualClock::new(), Secret::random());
        let limiter = CallLimiter::new(secret, clock.clone().into());
        let enter = |name: &str| {
            let (account, plan) = (&name.parse().unwrap(), Cow::Borrowed(&policy.plans().defaults));
            let (identity, key) = (Identity::Account(name), secret.payer(name.as_bytes()));
            limiter.enter(&Payer { account, identity, key, policy, plan }, &Call::new("send"))
        };
        let accounts_after = |millis| {
            clock.advance(Duration::from_millis(millis));
            (0..300).for_each(|_| drop(enter("busy")));
            limiter.table().len() - 1
        };
        let (in_flight, _) = (enter("slow").unwrap(), enter("done").is_ok());
        assert_eq!([accounts_after(999), accounts_after(1_000)], [2, 1]);
        drop(in_flight);
        assert_eq!(accounts_after(1_000), 0);
    }
}
