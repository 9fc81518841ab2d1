//! What cannot be seen from outside: the work and the memory that a queue takes.

use std::{
    sync::{Arc, Mutex},
    task::Wake,
    time::Duration,
};

use didbot_budget::{HourlyBudget, SECOND, WindowBudget};

use super::*;

/// Runs calls to their end as an executor would, and counts how often they ask.
#[derive(Default)]
struct Run {
    due: Arc<Mutex<Vec<usize>>>,
    timers: BTreeMap<usize, Micros>,
    asks: usize,
    now: Micros,
}

struct Task(usize, Arc<Mutex<Vec<usize>>>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.1.lock().unwrap().push(self.0);
    }
}

impl Run {
    fn to_end(schedule: &mut Schedule, calls: &[Call]) -> Self {
        let mut run = Self::default();
        let mut left: BTreeMap<_, _> = calls.iter().enumerate().collect();
        run.due.lock().unwrap().extend(0..calls.len());
        while !left.is_empty() {
            let mut due = mem::take(&mut *run.due.lock().unwrap());
            if due.is_empty() {
                run.now = *run.timers.values().min().expect("someone keeps a timer");
                due.extend(
                    run.timers.iter().filter(|(_, at)| **at == run.now).map(|(task, _)| *task),
                );
            }
            for task in due {
                let Some(call) = left.get(&task) else { continue };
                let waker = Arc::new(Task(task, run.due.clone())).into();
                run.asks += 1;
                run.timers.remove(&task);
                match schedule.ask(CallId(task as u64), Demand::of(call), &waker, run.now).unwrap()
                {
                    Decision::Send(receipt) => {
                        left.remove(&task);
                        schedule.finish(&receipt, &Answer { outcome: None, limits: None }, run.now);
                    }
                    Decision::Wait(Blocked { until, .. }) => {
                        run.timers.extend(until.map(|until| (task, until)))
                    }
                }
                schedule.to_wake.drain(..).for_each(Waker::wake);
            }
        }
        run
    }
}

/// A window for each channel, and three limits that all share and that bind by turns.
fn schedule() -> Schedule {
    let window =
        |limit, millis| WindowBudget::new(limit, Duration::from_millis(millis), ["putRecord"]);
    let budget = Budget::builder()
        .ops(HourlyBudget::new(50 * 3_600, 30))
        .window("channel", window(5, 1_000).with_scope("channel"))
        .window("long", window(50, 1_000))
        .window("short", window(20, 300));
    Schedule::new(budget.build().unwrap(), SECOND / 10, 0)
}

fn lines(count: usize, channel: impl Fn(usize) -> usize) -> Vec<Call> {
    let line = |n| Call::new("putRecord").with_scope("channel", channel(n).to_string());
    (0..count).map(line).collect()
}

#[test]
fn the_work_of_a_slot_does_not_grow_with_the_queue() {
    let spreads: [fn(usize) -> usize; 4] = [|_| 0, |n| n, |n| n / 20, |n| n % 25];
    for (index, channel) in spreads.into_iter().enumerate() {
        let asks_per_slot =
            |count| Run::to_end(&mut schedule(), &lines(count, channel)).asks as f64 / count as f64;
        let (few, many) = (asks_per_slot(500), asks_per_slot(5_000));
        assert!(many < few * 1.3 && many < 10.0, "spread {index}: {few} asks, then {many}");
    }
}

#[test]
fn memory_is_given_back_once_scopes_are_idle() {
    let window = WindowBudget::new(1, Duration::from_secs(1), ["putRecord"]).with_scope("channel");
    let budget = Budget::builder().window("channel", window).build().unwrap();
    let mut schedule = Schedule::new(budget, 0, 0);
    let run = Run::to_end(&mut schedule, &lines(2_000, |n| n / 2));
    assert!(schedule.counters.capacity() >= 1_000);

    let (call, later) = (&lines(1, |n| n)[0], run.now + SECOND);
    let decision = schedule.ask(CallId(2_000), Demand::of(call), Waker::noop(), later);
    assert!(matches!(decision, Ok(Decision::Send(_))));
    assert!(schedule.waiters.is_empty());
    assert!(schedule.counters.capacity() + schedule.queues.capacity() < 200);
}
