//! The requests that wait for one node. Accounts take turns, so a flood waits behind itself.
//!
//! This is fair queueing by round numbers. A request goes into the round after the one that is being
//! sent, or after its account's last if that is later. Rounds leave in order.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::cluster::Endpoint;

/// Past this, a larger batch saves the server nothing more.
const MAX_BATCH_REQUESTS: usize = 128;
/// An account has one request in a round, so this is all that its flood can put into a batch.
const MAX_BATCH_ROUNDS: u64 = 16;
/// So many batches fit into the timeout, which leaves room for a slow server.
const BATCHES_PER_TIMEOUT: u32 = 8;

/// One attempt at a request.
pub(super) struct Request {
    /// A hash of the account's key.
    pub(super) account: u64,
    pub(super) keys: SmallVec<[String; 2]>,
    pub(super) argument: Vec<u8>,
    /// About the most that it takes the server to run.
    pub(super) cost: Duration,
    /// The last attempt got [`Reply::Ask`].
    pub(super) is_asking: bool,
    /// An earlier attempt got [`Reply::NoScript`].
    pub(super) needs_script: bool,
}

/// A request and its caller. Dropping it tells the caller that the store failed.
pub(super) struct Job {
    pub(super) request: Request,
    pub(super) caller: oneshot::Sender<Reply>,
}

impl Job {
    pub(super) fn reply(self, reply: Reply) {
        // The caller may have gone.
        let _ = self.caller.send(reply);
    }
}

/// All but `Answer` are Redis's errors of the same names, and mean that the request did not run.
#[derive(Clone)]
pub(super) enum Reply {
    Answer(Vec<u8>),
    /// The keys of its script call are in different slots.
    CrossSlot,
    /// The server does not have the script.
    NoScript,
    /// Another node owns its slot.
    Moved(Endpoint),
    /// Its slot is on the way to another node, and its key is no longer here.
    Ask(Endpoint),
}

pub(super) struct Queue {
    /// By round, and then by order of arrival.
    jobs: BTreeMap<(u64, u64), Job>,
    /// The round of the last job, for each account that has jobs here.
    last_rounds: HashMap<u64, u64>,
    round: u64,
    arrivals: u64,
    max_batch_cost: Duration,
}

impl Queue {
    /// A queue whose batches the server can answer well within `timeout`.
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            jobs: BTreeMap::new(),
            last_rounds: HashMap::new(),
            round: 0,
            arrivals: 0,
            max_batch_cost: timeout / BATCHES_PER_TIMEOUT,
        }
    }

    pub(super) fn push(&mut self, job: Job) {
        let round = self.last_rounds.entry(job.request.account).or_insert(self.round);
        *round += 1;
        self.arrivals += 1;
        self.jobs.insert((*round, self.arrivals), job);
    }

    pub(super) fn clear(&mut self) {
        self.jobs.clear();
        self.last_rounds.clear();
    }

    /// The next jobs to send, if there are any. Jobs whose callers have gone are dropped.
    pub(super) fn pop_batch(&mut self) -> Option<Vec<Job>> {
        let first = self.pop_before(u64::MAX)?;
        let end = self.round + MAX_BATCH_ROUNDS;
        let (mut cost, mut batch) = (first.request.cost, vec![first]);
        while batch.len() < MAX_BATCH_REQUESTS
            && cost < self.max_batch_cost
            && let Some(job) = self.pop_before(end)
        {
            cost += job.request.cost;
            batch.push(job);
        }
        Some(batch)
    }

    /// The next job that has a caller, if its round is before `end`.
    fn pop_before(&mut self, end: u64) -> Option<Job> {
        loop {
            let next = self.jobs.first_entry().filter(|next| next.key().0 < end)?;
            let ((round, _), job) = next.remove_entry();
            self.round = round;
            if self.last_rounds.get(&job.request.account) == Some(&round) {
                self.last_rounds.remove(&job.request.account);
            }
            if !job.caller.is_closed() {
                return Some(job);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue() -> Queue {
        Queue::new(Duration::from_millis(100))
    }

    /// Queues a request that costs `micros` for each of `accounts`, and returns their callers.
    fn push(
        queue: &mut Queue,
        accounts: impl IntoIterator<Item = u64>,
        micros: u64,
    ) -> Vec<oneshot::Receiver<Reply>> {
        let push_one = |account| {
            let (caller, reply) = oneshot::channel();
            let (keys, argument, is_asking, needs_script) = Default::default();
            let cost = Duration::from_micros(micros);
            let request = Request { account, keys, argument, cost, is_asking, needs_script };
            queue.push(Job { request, caller });
            reply
        };
        accounts.into_iter().map(push_one).collect()
    }

    fn next_accounts(queue: &mut Queue) -> Vec<u64> {
        queue.pop_batch().iter().flatten().map(|job| job.request.account).collect()
    }

    #[test]
    fn a_neighbour_is_in_the_next_batch_however_long_a_flood_is() {
        let mut queue = queue();
        let _flood = push(&mut queue, [7; 8_000], 100);
        assert_eq!(next_accounts(&mut queue), [7; 16]);
        let _neighbours = push(&mut queue, [1, 1, 2], 100);
        assert_eq!(next_accounts(&mut queue)[..6], [7, 1, 2, 7, 1, 7]);
    }

    #[test]
    fn a_stream_of_new_accounts_does_not_starve_one_that_waits() {
        let mut queue = queue();
        let mut callers = push(&mut queue, [0, 0], 20_000);
        let sent = (1..5).flat_map(|account| {
            callers.extend(push(&mut queue, [account], 20_000));
            next_accounts(&mut queue)
        });
        assert_eq!(Vec::from_iter(sent), [0, 1, 0, 2]);
    }

    #[test]
    fn dearer_requests_make_smaller_batches() {
        for (micros, batch) in [(10, 128), (250, 50), (2_500, 5), (1 << 20, 1)] {
            let mut queue = queue();
            let _callers = push(&mut queue, 0..130, micros);
            assert_eq!(next_accounts(&mut queue).len(), batch);
        }
    }

    #[test]
    fn requests_whose_callers_have_gone_are_not_sent_and_leave_nothing() {
        let mut queue = queue();
        drop(push(&mut queue, [1; 1_000], 100));
        let _caller = push(&mut queue, [1], 100);
        drop(push(&mut queue, [2], 100));
        assert_eq!(next_accounts(&mut queue), [1]);
        assert!(queue.pop_batch().is_none() && queue.last_rounds.is_empty());
    }
}
