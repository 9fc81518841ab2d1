//! Packs records into `applyWrites` bodies as large as the budget allows.

use std::iter;

use anyhow::{Context, Result, ensure};
use didbot_pace::{Budget, Call, HourlyBudget, Pacer};
use serde_json::json;

use crate::{
    input::Input,
    progress::Progress,
    records::{self, Record},
};

/// What the reference PDS accepts, for a server that tells no limits.
const DEFAULT_MAX_WRITES: u32 = 200;
const DEFAULT_MAX_BYTES: u64 = 1_000_000;

const CLOSE: &str = "]}";

pub(crate) struct Batch {
    pub(crate) body: String,
    /// What it costs.
    pub(crate) call: Call,
    pub(crate) records: u64,
    pub(crate) first_line: u64,
    pub(crate) last: Record,
}

/// The batches of the records that `progress` has not passed, each of at most `max_records`.
pub(crate) fn pack(
    input: &Input,
    progress: &Progress,
    pacer: &Pacer,
    max_records: u64,
) -> Result<impl Iterator<Item = Result<Batch>> + use<>> {
    let (pacer, budget) = (pacer.clone(), pacer.budget());
    let max_body = budget.max_body_bytes().unwrap_or(DEFAULT_MAX_BYTES).min(burst(budget.bytes()));
    let max_writes = budget.max_batch_writes().unwrap_or(DEFAULT_MAX_WRITES);
    let max_writes = batch_share(&budget, budget.ops(), "ops").min(max_writes.into());
    let max_bytes = batch_share(&budget, budget.bytes(), "bytes").min(max_body);
    let size = |body: &str, write: &str| (body.len() + write.len() + CLOSE.len()) as u64;

    let (keys, open) =
        (progress.keys(), format!(r#"{{"repo":{},"writes":["#, json!(progress.did())));
    let with_write = move |record: Record| {
        let write = json!({
            "$type": "com.atproto.repo.applyWrites#create",
            "collection": record.collection,
            "rkey": keys.of(&record),
            "value": record.value,
        });
        (record, write.to_string())
    };
    let left = records::read(input)?.skip(progress.records().try_into()?);
    let mut writes = left.map(move |record| record.map(with_write)).peekable();

    // The call with one more record, or an error if a named bucket or a window could never admit it.
    let grown = move |call: &Call, record: &Record, bytes| {
        let call = call.clone().with_ops(call.ops().unwrap_or(0) + 1).with_bytes(bytes);
        let call = [call.with_collection(&record.collection, 1)];
        pacer.estimate_for(&call).map(|_| call).map(|[call]| call)
    };

    Ok(iter::from_fn(move || {
        let batch = writes.next()?.and_then(|(first, write)| {
            let (line, length, bytes) = (first.line, write.len(), size(&open, &write));
            ensure!(
                bytes <= max_body,
                "line {line}: its write of {length} bytes does not fit in a request of {max_body}"
            );
            let call = grown(&Call::new("applyWrites"), &first, bytes);
            let call = call.with_context(|| format!("line {line}"))?;
            let body = open.clone() + &write;
            let mut batch = Batch { body, call, records: 1, first_line: line, last: first };
            while batch.records < max_writes.min(max_records)
                && let Some(Ok((record, write))) = writes.peek()
                && let bytes = size(&batch.body, write) + 1
                && bytes <= max_bytes
                && let Ok(call) = grown(&batch.call, record, bytes)
                && let Some(Ok((record, write))) = writes.next()
            {
                batch.body.extend([",", &write]);
                (batch.call, batch.records, batch.last) = (call, batch.records + 1, record);
            }
            batch.body += CLOSE;
            Ok(batch)
        });
        Some(batch)
    }))
}

fn burst(bucket: Option<HourlyBudget>) -> u64 {
    bucket.map_or(u64::MAX, |bucket| bucket.burst())
}

/// The most of `unit` to put in a batch. Half of the account's `own` bucket leaves it room to
/// refill while a batch is on its way. A shared bucket is seldom near full, so it gives an eighth.
fn batch_share(budget: &Budget, own: Option<HourlyBudget>, unit: &str) -> u64 {
    let shared = budget.named_limits().filter(|limit| limit.is_shared() && limit.unit() == unit);
    shared.map(|limit| limit.capacity() / 8).fold(burst(own) / 2, u64::min)
}
