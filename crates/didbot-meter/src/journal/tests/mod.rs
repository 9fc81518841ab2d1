mod fuzz;

use std::{fs, path::Path};

use didbot_budget::{DAY, HOUR, SECOND};
use didbot_serve::write_meter::{Call, Config, ManualClock, WriteMeter};
use tempfile::TempDir;

use super::{queue::REFUSALS_PER_ACCOUNT, write::Database, *};

const ROOMY: Bounds = Bounds { keep: DAY, call_bytes: 1 << 30, refusal_bytes: 1 << 30 };

pub(crate) fn admitted(at: Micros, account: &str) -> Record {
    let call = Call::new("createRecord").with_ops(1).with_bytes(300);
    Record { at, account: account.parse().unwrap(), call, outcome: Outcome::Admitted }
}

pub(crate) fn refused(at: Micros, account: &str, limit: &str) -> Record {
    let (error, limit) = ("RateLimitExceeded".into(), Some(limit.into()));
    let refused = Refused { error, limit, wait: Some(SECOND), is_enforced: true, count: 1 };
    Record { outcome: Outcome::Refused(Box::new(refused)), ..admitted(at, account) }
}

fn queue_of(records: impl IntoIterator<Item = Record>) -> Queue {
    let mut queue = Queue::new(usize::MAX, 0);
    for record in records {
        match record.outcome {
            Outcome::Admitted => queue.add_charge(record).finish(false),
            Outcome::Refunded => queue.add_charge(record).finish(true),
            Outcome::Refused(_) => queue.add_refusal(record),
        }
    }
    queue
}

fn write(database: &mut Database, records: impl IntoIterator<Item = Record>) {
    let mut queue = queue_of(records);
    let now = Reading { at: queue.last_at, wall: 0 };
    database.write(&queue.take(), &[], now).unwrap();
}

fn read(dir: &Path) -> Result<Vec<Record>, Error> {
    let mut records = Vec::new();
    if let Some(reader) = Reader::open(dir)? {
        let last_write = reader.last_write()?;
        last_write.inspect(|it| drop(it.date_of(it.at)));
        reader.records(last_write.map_or(0, |it| it.at), |record| records.push(record.clone()))?;
        reader.handles()?;
        reader.unidentified()?;
    }
    Ok(records)
}

fn calls_of(records: &[Record], account: &str) -> u64 {
    records.iter().filter(|it| it.account.as_str() == account).map(Record::count).sum()
}

fn varied() -> Vec<Record> {
    let call = Call::new("applyWrites").with_ops(5).with_bytes(i64::MAX as u64);
    let call = call.with_scope("app", b"%41\xff\0\"").with_collection("a.b.\"c", 3);
    let odd = Record { call, ..admitted(2, "did:x:'; DROP TABLE calls; --") };
    let plain = (4..200).map(|at| admitted(at, "a"));
    [refused(1, "a", "ops"), odd, refused(3, "b", "bytes")].into_iter().chain(plain).collect()
}

#[test]
fn records_are_read_as_they_were_written_and_in_order() {
    let dir = TempDir::new().unwrap();
    write(&mut Database::open(dir.path(), ROOMY).unwrap(), varied());
    assert_eq!(read(dir.path()).unwrap(), varied());
}

#[test]
fn handles_and_unidentified_writes_are_read_as_they_were_written() {
    let dir = TempDir::new().unwrap();
    let (account, mut batch) = ("a".parse::<Account>().unwrap(), queue_of([]).take());
    batch.handles.insert(account.clone(), "a.test".into());
    batch.unidentified.insert(MINUTE, 3);
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    for at in [HOUR, 2 * HOUR] {
        database.write(&batch, &[], Reading { at, wall: 0 }).unwrap();
    }
    let reader = Reader::open(dir.path()).unwrap().unwrap();
    assert_eq!(reader.handles().unwrap(), [(account, "a.test".into(), 2 * HOUR)]);
    assert_eq!(reader.unidentified().unwrap(), [(MINUTE, 6)]);
}

#[test]
fn a_file_is_read_only_if_it_is_a_journal_of_our_format_with_a_sound_clock() {
    let error_after = |change: &str| {
        let dir = TempDir::new().unwrap();
        write(&mut Database::open(dir.path(), ROOMY).unwrap(), varied());
        let connection = rusqlite::Connection::open(dir.path().join(file::NAME)).unwrap();
        connection.execute_batch(change).unwrap();
        read(dir.path()).err().map(|error| error.to_string()).unwrap_or_default()
    };
    let latest = timeline::END_OF_TIME / 2;
    assert_eq!(error_after(&format!("UPDATE clock SET at = {latest}")), "");
    for (change, words) in [
        (&*format!("UPDATE clock SET at = {latest} + 1"), "is damaged (its clock"),
        ("UPDATE clock SET wall = 1 << 62", "is damaged"),
        ("UPDATE calls SET bytes = -1", "is damaged"),
        ("DROP TABLE handles", "is damaged (no such table"),
        ("PRAGMA application_id = 7", "is damaged (it is another program's"),
        ("PRAGMA user_version = 0", "is damaged (it is another program's"),
        ("PRAGMA user_version = 2", "has format 2"),
    ] {
        let error = error_after(change);
        assert!(error.starts_with(words), "{change}: {error}");
    }
}

#[test]
fn time_goes_on_from_the_last_row_if_the_clock_is_behind_it() {
    for last in [admitted(9, "a"), refused(9, "a", "ops")] {
        let (dir, now) = (TempDir::new().unwrap(), Reading { at: 1, wall: 5 });
        let batch = queue_of([last]).take();
        Database::open(dir.path(), ROOMY).unwrap().write(&batch, &[], now).unwrap();
        let last_write = Reader::open(dir.path()).unwrap().unwrap().last_write().unwrap();
        assert_eq!(last_write, Some(Reading { at: 9, wall: 5 }));
    }
}

#[test]
fn a_refund_reaches_the_file_whether_it_comes_before_or_after_the_row() {
    let dir = TempDir::new().unwrap();
    let journal = Journal::open(Some(dir.path().into()), DAY);
    let [early, late, kept] = ["a", "b", "c"].map(|it| journal.add(admitted(0, it)).unwrap());
    early.finish(true);
    journal.flush();
    late.finish(true);
    kept.finish(false);
    journal.flush();
    let outcomes = Vec::from_iter(read(dir.path()).unwrap().into_iter().map(|it| it.outcome));
    assert_eq!(outcomes, [Outcome::Refunded, Outcome::Refunded, Outcome::Admitted]);
    assert!(journal.start_handover().charges.is_empty());
}

#[test]
fn calls_older_than_keep_are_removed() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    write(&mut database, [admitted(1, "a"), refused(2, "a", "ops"), admitted(3, "a")]);
    write(&mut database, [admitted(DAY + 3, "a")]);
    assert_eq!(read(dir.path()).unwrap(), [admitted(3, "a"), admitted(DAY + 3, "a")]);
}

#[test]
fn a_full_file_loses_its_oldest_calls_and_stops_growing() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), Bounds { call_bytes: 200_000, ..ROOMY }).unwrap();
    for batch in 0..30 {
        write(&mut database, (1..=1_000).map(|n| admitted(batch * 1_000 + n, "a")));
    }
    drop(database);
    let records = read(dir.path()).unwrap();
    assert!(records.len() > 3_000 && records[0].at == 30_001 - records.len() as u64);
    assert!(fs::metadata(dir.path().join(file::NAME)).unwrap().len() < 300_000);
}

#[test]
fn a_flood_of_refusals_is_counted_in_few_rows() {
    let flood =
        (1..=50_000).map(|at| refused(at, "flood", if at % 5 == 0 { "bytes" } else { "ops" }));
    let batch = queue_of(flood.chain([refused(50_001, "quiet", "ops")])).take();
    let records = Vec::from_iter(batch.refusals.into_values().flatten());
    assert_eq!(records.len(), REFUSALS_PER_ACCOUNT + 1);
    let by_bytes = records.iter().filter_map(Record::refused).filter(|it| it.reason() == "bytes");
    assert_eq!(by_bytes.map(|it| it.count).sum::<u64>(), 10_000);
    assert_eq!((calls_of(&records, "flood"), calls_of(&records, "quiet")), (50_000, 1));
}

#[test]
fn a_long_flood_of_refusals_pushes_out_only_its_own() {
    let dir = TempDir::new().unwrap();
    let bounds = Bounds { call_bytes: 200_000, refusal_bytes: 50_000, ..ROOMY };
    let mut database = Database::open(dir.path(), bounds).unwrap();
    let quiet = |n| if n % 2 == 0 { admitted(n, "quiet") } else { refused(n, "quiet", "ops") };
    write(&mut database, (1..=100).map(quiet));
    for batch in 1..100 {
        let flood = |n: u64| refused(batch * 1_000 + n, ["one", "two"][n as usize % 2], "ops");
        write(&mut database, (0..200).map(flood));
    }
    let records = read(dir.path()).unwrap();
    assert_eq!(calls_of(&records, "quiet"), 100);
    assert!(records.len() < 600 && records.last().unwrap().at == 99_199, "{}", records.len());
}

#[test]
fn a_flood_of_refusals_takes_no_room_from_the_calls_of_a_full_file() {
    let dir = TempDir::new().unwrap();
    let bounds = Bounds { call_bytes: 200_000, refusal_bytes: 200_000, ..ROOMY };
    let mut database = Database::open(dir.path(), bounds).unwrap();
    write(&mut database, (1..=10_000).map(|at| admitted(at, "quiet")));
    let before = calls_of(&read(dir.path()).unwrap(), "quiet");
    assert!((1..10_000).contains(&before));
    for batch in 11..70 {
        write(&mut database, (0..100).map(|n| refused(batch * 1_000 + n, "flood", "ops")));
    }
    assert_eq!(calls_of(&read(dir.path()).unwrap(), "quiet"), before);
}

#[test]
fn a_flood_from_many_accounts_leaves_room_in_the_queue_for_anothers_refusal() {
    let flood = (0..50_000).map(|n| refused(0, &(n % 500).to_string(), "ops"));
    let queue = queue_of(flood.chain([refused(0, "quiet", "ops")]));
    let records = Vec::from_iter(queue.batch.refusals.into_values().flatten());
    assert_eq!((calls_of(&records, "7"), calls_of(&records, "quiet"), queue.dropped), (100, 1, 0));
}

#[test]
fn a_flood_of_calls_that_the_pds_turns_down_pushes_out_none_that_was_spent() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), Bounds { call_bytes: 200_000, ..ROOMY }).unwrap();
    write(&mut database, (1..=100).map(|at| admitted(at, "quiet")));
    for batch in 1..20 {
        let flood =
            |n: u64| Record { outcome: Outcome::Refunded, ..admitted(batch * 1_000 + n, "a") };
        write(&mut database, (0..1_000).map(flood));
    }
    let records = read(dir.path()).unwrap();
    assert!(calls_of(&records, "quiet") == 100 && records.len() < 10_000);
}

#[test]
fn the_queue_holds_fewer_calls_when_they_are_large() {
    let names = (0..200).map(|n| format!("{n:0>317}"));
    let call = names.fold(Call::new("applyWrites"), |call, it| call.with_collection(it, 1));
    let mut queue = Queue::new(1_000, 0);
    for n in 0..200 {
        queue.add_charge(Record { call: call.clone(), ..admitted(0, "a") });
        queue.add_refusal(Record { call: call.clone(), ..refused(0, &n.to_string(), "ops") });
    }
    assert_eq!((queue.batch.charges.len(), queue.batch.refusals.len()), (7, 146));
}

#[test]
fn a_queue_that_is_never_written_stays_bounded_and_counts_what_it_drops() {
    let mut queue = Queue::new(10, 0);
    for n in 0..30_000 {
        queue.add_charge(admitted(0, "a"));
        queue.add_refusal(refused(0, &n.to_string(), "ops"));
    }
    assert_eq!((queue.batch.charges.len(), queue.batch.refusals.len()), (10, 20_000));
    assert_eq!(queue.dropped, 29_990 + 10_000);
}

#[test]
fn a_jump_of_the_wall_clock_is_told_for_an_hour_and_not_taken_for_downtime() {
    let (dir, problems) = (TempDir::new().unwrap(), Arc::<Mutex<Problems>>::default());
    let mut writer = Writer::new(dir.path().into(), ROOMY, Arc::clone(&problems));
    let mut tick = |at, wall| {
        assert!(writer.flush(Default::default, || Reading { at, wall }));
        problems.lock().list(at)
    };
    assert!(tick(0, 9 * DAY).is_empty() && tick(SECOND, 9 * DAY + 2 * SECOND).is_empty());
    assert!(tick(2 * SECOND, 7 * DAY + 3 * SECOND)[0].contains("jumped back by 2d"));

    let last_write = Reader::open(dir.path()).unwrap().unwrap().last_write().unwrap();
    assert_eq!(last_write, Some(Reading { at: 2 * SECOND, wall: 7 * DAY + 3 * SECOND }));
    assert!(tick(HOUR + 2 * SECOND, 7 * DAY + HOUR + 3 * SECOND).is_empty());
}

#[test]
fn a_file_that_is_deleted_while_in_use_is_made_again() {
    let dir = TempDir::new().unwrap();
    let state = dir.path().join("state");
    let journal = Journal::open(Some(state.clone()), DAY);
    journal.flush();
    fs::remove_dir_all(&state).unwrap();
    journal.add(admitted(0, "a"));
    journal.flush();
    assert_eq!(calls_of(&read(&state).unwrap(), "a"), 1);
    assert!(journal.problems()[0].contains("was deleted"));
}

#[test]
fn only_a_body_that_was_too_large_and_has_no_size_is_cut_short() {
    let is_cut_short = |error: &str, bytes| {
        let mut record = refused(1, "a", "bytes");
        record.call.set_cost(1, bytes);
        let Outcome::Refused(refused) = &mut record.outcome else { unreachable!() };
        refused.error = error.into();
        record.is_cut_short()
    };
    assert!(is_cut_short("PayloadTooLarge", 0));
    assert!(!is_cut_short("PayloadTooLarge", 9) && !is_cut_short("RateLimitExceeded", 0));
}

#[tokio::test]
async fn a_charge_that_is_copied_to_another_meter_is_refunded_there_too() {
    let meter = WriteMeter::builder(&Config::default()).clock(ManualClock::new()).build().unwrap();
    let charge = queue_of([]).add_charge(admitted(1, "a"));
    let left = async || meter.budget(&charge.record.account).await.ops().unwrap().remaining();
    charge.copy_to(&meter);
    assert_eq!(left().await, Some(999));
    charge.finish(true);
    assert_eq!(left().await, Some(1_000));
}
