//! One run: every account's calls go through a real meter, in the order of their times.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    time::Duration,
};

use anyhow::Context;
use didbot_serve::write_meter::{Account, Call, Config, ManualClock, Refusal, WriteMeter};
use rand::{SeedableRng, rngs::StdRng};

use crate::{
    relay::{Counter, DAY},
    traffic::{self, Heavy, Poster, Shape},
};

/// What all runs have in common.
#[derive(clap::Args)]
pub(crate) struct Options {
    /// Accounts that make about 100 writes a day.
    #[arg(long, default_value_t = 40, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    people: u32,
    /// The length of each run.
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=365))]
    days: u32,
    /// The accounts that the relay allows this host. Its limits on events follow from that.
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(..=100_000_000))]
    account_limit: u32,
    /// The same seed gives the same table.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Options {
    pub(crate) fn span(&self) -> Duration {
        DAY * self.days
    }
}

pub(crate) struct Outcome {
    /// The share of people's writes that were refused. People do not try again.
    pub(crate) people_refused: f64,
    /// All calls that were admitted.
    pub(crate) events: u64,
    /// The calls admitted for each heavy account, from when the last of them joined.
    pub(crate) heavy_events: Vec<u64>,
    /// The highest count of the relay's hourly and daily counters, as shares of their limits.
    pub(crate) relay_peaks: [f64; 2],
    /// How the shape's [`Poster`] fared: the posts that passed, and the longest that one waited.
    pub(crate) posted: u32,
    pub(crate) longest_wait: Duration,
}

/// A meter, and the relay that hears of each call that it admits.
struct Host {
    meter: WriteMeter,
    clock: ManualClock,
    relay: [Counter; 2],
    events: u64,
}

impl Host {
    async fn write(&mut self, at: Duration, account: &Account, call: &Call) -> Result<(), Refusal> {
        self.clock.advance(at - self.clock.elapsed());
        drop(self.meter.charge(account, call).await?);
        self.relay.iter_mut().for_each(|counter| counter.add_event(at));
        self.events += 1;
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Writer {
    Heavy(usize),
    Person(usize),
    Poster,
}

pub(crate) async fn run(
    config: &Config,
    options: &Options,
    shape: Shape,
    heavy_count: usize,
) -> anyhow::Result<Outcome> {
    let clock = ManualClock::new();
    let meter = WriteMeter::builder(config).clock(clock.clone()).build()?;
    let mut host =
        Host { meter, clock, relay: Counter::for_host(options.account_limit), events: 0 };
    let mut rng = StdRng::seed_from_u64(options.seed);

    let (mut people, mut heavy, mut due) = (Vec::new(), Vec::new(), BinaryHeap::new());
    for number in 0..options.people as usize {
        let times = traffic::person(options.days, &mut rng);
        due.extend(times.into_iter().map(|time| Reverse((time, Writer::Person(number)))));
        people.push(format!("person-{number}").parse()?);
    }
    let (people_writes, post) = (due.len(), traffic::posts(1));
    for number in 0..heavy_count {
        let habit = shape.heavy(number, options.span());
        heavy.push((format!("heavy-{number}").parse()?, habit));
    }
    let Poster { mut records, mut posts, is_patient } = shape.poster().unwrap_or_default();
    if records > 0 {
        // The heavy accounts start when this import is done.
        due.push(Reverse((traffic::noon(options.span()), Writer::Poster)));
    } else {
        let starts = heavy.iter().map(|(_, habit)| habit.from).zip((0..).map(Writer::Heavy));
        due.extend(starts.map(Reverse));
    }
    let all_joined = heavy.iter().map(|(_, habit)| habit.from).max().unwrap_or_default();

    let (mut people_refused, mut heavy_events) = (0_u32, vec![0; heavy_count]);
    let (poster, mut refused_heavy) = ("poster".parse()?, BTreeSet::new());
    let (mut posted, mut longest_wait, mut waited) = (0, Duration::ZERO, Duration::ZERO);
    while let Some(Reverse((now, writer))) = due.pop() {
        match writer {
            Writer::Poster => {
                let pause = match host.write(now, &poster, &post).await {
                    Err(refusal) if is_patient => {
                        let wait = wait_of(refusal)?;
                        waited += if records == 0 { wait } else { Duration::ZERO };
                        wait
                    }
                    Ok(()) if records > 0 => {
                        records -= 1;
                        if records > 0 {
                            Heavy::ROUND_TRIP
                        } else {
                            due.extend(
                                (0..heavy_count)
                                    .map(|number| Reverse((now, Writer::Heavy(number)))),
                            );
                            traffic::thinking(&mut rng)
                        }
                    }
                    outcome => {
                        (posts, posted) = (posts - 1, posted + u32::from(outcome.is_ok()));
                        longest_wait = longest_wait.max(std::mem::take(&mut waited));
                        if is_patient { traffic::thinking(&mut rng) } else { Duration::ZERO }
                    }
                };
                if posts > 0 {
                    due.push(Reverse((now + pause, writer)));
                }
            }
            Writer::Person(number) => {
                people_refused += u32::from(host.write(now, &people[number], &post).await.is_err());
            }
            Writer::Heavy(number) => {
                let (account, habit) = &heavy[number];
                let pause = match host.write(now, account, &habit.call).await {
                    Ok(()) => {
                        heavy_events[number] += u64::from(now >= all_joined);
                        Heavy::ROUND_TRIP
                    }
                    Err(refusal) => {
                        if shape == Shape::Rush
                            && refused_heavy.insert(number)
                            && refused_heavy.len() == heavy_count
                        {
                            due.push(Reverse((now, Writer::Poster)));
                        }
                        habit.pause(wait_of(refusal)?, &mut rng)
                    }
                };
                if now + pause < habit.until {
                    due.push(Reverse((now + pause, writer)));
                }
            }
        }
    }
    Ok(Outcome {
        people_refused: f64::from(people_refused) / people_writes as f64,
        events: host.events,
        heavy_events,
        relay_peaks: host.relay.map(|counter| counter.peak()),
        posted,
        longest_wait,
    })
}

fn wait_of(refusal: Refusal) -> anyhow::Result<Duration> {
    refusal.wait().ok_or(refusal).context("this traffic can never pass")
}
