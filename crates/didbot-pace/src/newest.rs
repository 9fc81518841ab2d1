//! Keeps only the newest value of things that change faster than they may be written.

use std::{
    collections::HashMap,
    future::{poll_fn, ready},
    hash::Hash,
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use didbot_budget::Call;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::{
    driver::lock,
    error::PaceError,
    pacer::Pacer,
    schedule::{Demand, checked_charges},
    slot::PendingSlot,
};

/// For each key that is being sent, the value that is still to go, if any.
type Unsent<K, V> = Mutex<HashMap<K, Option<(Call, V)>>>;

/// Takes the values that [`Pacer::keep_newest`] sends. Clones feed the same sender.
#[derive(Debug)]
pub struct KeepNewest<K, V> {
    pacer: Pacer,
    unsent: Arc<Unsent<K, V>>,
    /// Tells the sender of each key that it is not sending yet.
    keys: mpsc::UnboundedSender<K>,
}

/// How sending a value ended, for [`Pacer::keep_newest`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Do not send it again.
    Done,
    /// The server refused it. The pacer waits, as after [`Pacer::limited`], and then sends it
    /// again, unless a newer value has come.
    Limited {
        /// The limit that the refusal named.
        limit: Option<String>,
        /// The wait that it told.
        wait: Duration,
    },
}

impl Pacer {
    /// Holds only the newest value for each key, and passes it to `send` when its slot comes.
    ///
    /// A key's values are sent in order, one at a time, and its last value is always sent. A value
    /// that is replaced while it waits costs nothing. Keys do not wait for each other.
    ///
    /// The returned future does the sending, so spawn it or join it. It ends once every
    /// [`KeepNewest`] is dropped and the last values are sent. Its result is an error if a key's
    /// last value became too large for the budget, or waited too long. If you drop the future
    /// early, nothing more is sent.
    ///
    /// ```
    /// # use didbot_pace::{Budget, Call, Outcome, Pacer};
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let pacer = Pacer::new(Budget::builder().build()?);
    /// let (cards, sender) = pacer.keep_newest(|card: &str, percent: u32| async move {
    ///     println!("{card} is at {percent}%");
    ///     Outcome::Done
    /// });
    /// let sender = tokio::spawn(sender);
    /// for percent in 0..=100 {
    ///     cards.set("build", Call::new("edit").with_scope("card", "build"), percent)?;
    /// }
    /// drop(cards);
    /// sender.await??;
    /// # Ok(()) }
    /// ```
    pub fn keep_newest<K, V, F, Fut>(
        &self,
        send: F,
    ) -> (KeepNewest<K, V>, impl Future<Output = Result<(), PaceError>> + use<K, V, F, Fut>)
    where
        K: Clone + Eq + Hash,
        V: Clone,
        F: Fn(K, V) -> Fut,
        Fut: Future<Output = Outcome>,
    {
        let (keys, mut new_keys) = mpsc::unbounded_channel();
        let newest = KeepNewest { pacer: self.clone(), unsent: Arc::default(), keys };
        let sender = Sender { pacer: self.clone(), unsent: newest.unsent.clone(), send };
        let sending = async move {
            stream::poll_fn(|cx| new_keys.poll_recv(cx))
                .map(|key| sender.send_all(key))
                .buffer_unordered(usize::MAX)
                .fold(Ok(()), |so_far, sent| ready(so_far.and(sent)))
                .await
        };
        (newest, sending)
    }
}

impl<K: Clone + Eq + Hash, V> KeepNewest<K, V> {
    /// Makes `value` the newest for `key`. `call` is what it costs to send. This never waits.
    ///
    /// # Errors
    ///
    /// If no wait can make the call fit. The value before it then stays the newest.
    pub fn set(&self, key: K, call: Call, value: V) -> Result<(), PaceError> {
        checked_charges(&self.pacer.budget(), Demand::of(&call))?;
        let before = lock(&self.unsent).insert(key.clone(), Some((call, value)));
        if before.is_none()
            && let Err(mpsc::error::SendError(key)) = self.keys.send(key)
        {
            // The sending was cancelled, so nothing else would remove it.
            lock(&self.unsent).remove(&key);
        }
        Ok(())
    }
}

impl<K, V> Clone for KeepNewest<K, V> {
    fn clone(&self) -> Self {
        Self { pacer: self.pacer.clone(), unsent: self.unsent.clone(), keys: self.keys.clone() }
    }
}

struct Sender<K, V, F> {
    pacer: Pacer,
    unsent: Arc<Unsent<K, V>>,
    send: F,
}

impl<K: Clone + Eq + Hash, V: Clone, F: Fn(K, V) -> Fut, Fut: Future<Output = Outcome>>
    Sender<K, V, F>
{
    /// Sends a key's values until none is left.
    async fn send_all(&self, key: K) -> Result<(), PaceError> {
        let mut last = Ok(());
        loop {
            let mut pending = PendingSlot::new(&self.pacer.0);
            // The lock is held from spending the charges to taking the value. Otherwise a newer
            // value with another price could be sent in its place.
            let next = poll_fn(|cx| {
                let mut unsent = lock(&self.unsent);
                let Some(Some((call, _))) = unsent.get(&key) else {
                    unsent.remove(&key);
                    return Poll::Ready(None);
                };
                let slot = pending.poll_unreported(cx, Demand::of(call));
                let next = slot.map(|slot| Some((slot, unsent.get_mut(&key)?.take()?)));
                // The hook may call `set`.
                drop(unsent);
                pending.report();
                next
            });
            let Some((slot, (call, value))) = next.await else { return last };
            if slot.is_ok()
                && let Outcome::Limited { limit, wait } =
                    (self.send)(key.clone(), value.clone()).await
            {
                self.pacer.limited(&call, limit.as_deref(), wait);
                lock(&self.unsent).entry(key.clone()).or_default().get_or_insert((call, value));
            }
            last = slot.map(drop);
        }
    }
}
