mod faults;
mod fuzz;

use std::{fs, net::Ipv4Addr, path::Path};

use didbot_budget::{DAY, HOUR, SECOND};
use didbot_serve::write_meter::Call;
use http::StatusCode;
use rusqlite::Connection;
use tempfile::TempDir;

use super::{database::Database, file::Error, queue::Batch, timeline::Stop, *};

const ROOMY: Bounds = Bounds { keep: DAY, call_bytes: 1 << 30, refusal_bytes: 1 << 30 };
const START: Start = Start { reading: Reading { at: 0, wall: 0 }, boot: None, stop: None };
/// It was written by didbot-meter 0.1.
const FORMAT_1: &[u8] = include_bytes!("../../../../../tests/e2e/proxy/journal-1.sqlite");

pub(crate) fn admitted(at: Micros, account: &str) -> Record {
    let call = Call::new("createRecord").with_ops(1).with_bytes(300);
    Record::new(at, account.parse().unwrap(), call)
}

pub(crate) fn refunded(at: Micros, account: &str) -> Record {
    Record { is_refunded: true, status: Some(StatusCode::BAD_REQUEST), ..admitted(at, account) }
}

pub(crate) fn refused(at: Micros, account: &str, limit: &str) -> Record {
    let (error, limit) = ("RateLimitExceeded".into(), Some(limit.into()));
    let refused = Refused { error, limit, wait: Some(SECOND), is_enforced: true };
    Record { refusal: Some(Box::new(refused)), is_charged: false, ..admitted(at, account) }
}

pub(crate) fn from_address(number: u32, record: Record) -> Record {
    Record { account: Account::from_address(Ipv4Addr::from(number).into()), ..record }
}

pub(crate) fn calls_of(records: &[Record], account: &str) -> u64 {
    let account: Account = account.parse().unwrap();
    records.iter().filter(|record| record.account == account).map(|record| record.count).sum()
}

fn batch_of(records: impl IntoIterator<Item = Record>) -> (Batch, Reading) {
    let (mut queue, mut at) = (Queue::default(), 0);
    for record in records {
        at = record.at.max(at);
        queue.add(record);
    }
    (queue.take(), Reading { at, wall: at })
}

fn write(database: &mut Database, records: impl IntoIterator<Item = Record>) {
    let (batch, now) = batch_of(records);
    database.write(&batch, &START, now).unwrap();
}

/// A folder with a journal of `records` that was closed.
fn written(records: impl IntoIterator<Item = Record>) -> TempDir {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    write(&mut database, records);
    database.close().unwrap();
    dir
}

fn read(dir: &Path) -> Result<Vec<Record>, Error> {
    let Some(reader) = Reader::open(dir)? else { return Ok(Vec::new()) };
    Ok(reader.last_write(0).iter().flat_map(|&now| reader.records(now)).collect())
}

fn change(dir: &Path, statements: &str) {
    Connection::open(dir.join(file::NAME)).unwrap().execute_batch(statements).unwrap();
}

fn varied() -> Vec<Record> {
    let call = Call::new("applyWrites").with_ops(5).with_bytes(i64::MAX as u64);
    let call = call.with_scope("app", b"%41\xff\0\"").with_collection("a.b.\"c", 3);
    let mut in_shadow = Record { is_refunded: true, held: 3, ..refused(4, "b", "ops") };
    in_shadow.status = Some(StatusCode::UNAUTHORIZED);
    in_shadow.refusal.as_mut().unwrap().is_enforced = false;
    let odd = [
        refused(1, "a", "ops"),
        Record { call, ..admitted(2, "did:x:'; DROP TABLE calls; --") },
        from_address(7, refused(3, "b", "bytes")),
        in_shadow,
        refunded(5, "b"),
        Record { status: Some(StatusCode::FORBIDDEN), ..from_address(7, admitted(6, "b")) },
        // An account whose text is that address.
        Record { held: 2, was_exempt: Some(true), ..admitted(7, "0.0.0.7") },
        Record {
            account: Account::from_address("2001:db8::".parse().unwrap()),
            ..admitted(8, "b")
        },
        // An upload that was cut off, and a call that shadow mode would have held.
        Record { is_charged: true, ..refused(9, "b", "bytes") },
        Record { is_charged: false, held: 5, ..admitted(10, "b") },
    ];
    odd.into_iter().chain((11..200).map(|at| admitted(at, "a"))).collect()
}

#[test]
fn records_are_read_as_they_were_written_and_in_order() {
    assert_eq!(read(written(varied()).path()).unwrap(), varied());
}

#[test]
fn handles_and_unidentified_writes_are_read_as_they_were_written() {
    let dir = TempDir::new().unwrap();
    let (account, mut batch) = ("a".parse::<Account>().unwrap(), Batch::default());
    batch.handles.insert(account.clone(), "a.test".into());
    batch.unidentified.insert(MINUTE, 3);
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    let readings = [HOUR, 2 * HOUR].map(|at| Reading { at, wall: 0 });
    readings.iter().for_each(|&now| database.write(&batch, &START, now).unwrap());
    let reader = Reader::open(dir.path()).unwrap().unwrap();
    assert_eq!(Vec::from_iter(reader.handles()), [(account, "a.test".into(), 2 * HOUR)]);
    assert_eq!(Vec::from_iter(reader.unidentified(readings[1])), [(MINUTE, 6)]);
}

#[test]
fn format_1_reads_the_same_before_and_after_it_is_given_todays_tables() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join(file::NAME), FORMAT_1).unwrap();
    let before = read(dir.path()).unwrap();
    assert_eq!(before.len(), 11);
    assert!(before.iter().all(|record| record.refusal.is_some() || record.was_exempt.is_none()));

    Database::open(dir.path(), ROOMY).unwrap().close().unwrap();
    assert_eq!(read(dir.path()).unwrap(), before);
    let layout = |dir: &TempDir| -> (String, String) {
        let query = "SELECT (SELECT group_concat(json_array(t.name, c.cid, c.name, c.type, c.[notnull],
                                                            c.dflt_value, c.pk) ORDER BY t.name, c.cid)
                             FROM sqlite_schema t, pragma_table_info(t.name) c),
                            (SELECT group_concat(sql ORDER BY name) FROM sqlite_schema WHERE type = 'index')";
        let connection = Connection::open(dir.path().join(file::NAME)).unwrap();
        connection.query_row(query, [], |row| row.try_into()).unwrap()
    };
    assert_eq!(layout(&dir), layout(&written([])));
}

#[test]
fn a_journal_is_known_by_its_numbers_or_else_by_its_tables() {
    let after = |statements: &str| {
        let dir = written(varied());
        change(dir.path(), statements);
        read(dir.path()).map(|records| records == varied()).map_err(|error| error.to_string())
    };
    assert_eq!(after("PRAGMA application_id = 0; PRAGMA user_version = 0"), Ok(true));
    for (statements, words) in [
        ("PRAGMA application_id = 7", "is damaged (it is another program's"),
        ("PRAGMA application_id = 0; PRAGMA user_version = 0; DROP TABLE calls", "is damaged"),
        ("PRAGMA user_version = 3", "has format 3"),
    ] {
        assert!(after(statements).unwrap_err().starts_with(words), "{statements}");
    }
}

#[test]
fn a_call_has_one_row_with_what_is_known_of_it_in_the_end() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    let call = Call::new("uploadBlob").with_bytes(77);
    let ended = Record { call, status: Some(StatusCode::OK), ..admitted(3, "c") };
    write(&mut database, [admitted(1, "a"), refunded(1, "a"), admitted(2, "b"), admitted(3, "c")]);
    write(&mut database, [refunded(2, "b"), ended.clone()]);
    assert_eq!(read(dir.path()).unwrap(), [refunded(1, "a"), refunded(2, "b"), ended]);
}

#[test]
fn refunded_calls_take_one_row_a_minute_for_each_payer() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    for second in 0..120 {
        // Each call is written while it is in flight.
        let times = (0..50).map(|n| second * SECOND + n);
        write(&mut database, times.clone().map(|at| admitted(at, "a")));
        let of_address = from_address(1, refunded(second * SECOND + 50, "a"));
        write(&mut database, times.map(|at| refunded(at, "a")).chain([of_address]));
    }
    let counts = Vec::from_iter(read(dir.path()).unwrap().iter().map(|record| record.count));
    assert_eq!(counts, [3_000, 60, 3_000, 60]);
}

#[test]
fn calls_older_than_keep_are_removed_and_leave_no_trace() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    let address = u32::from(Ipv4Addr::new(203, 0, 113, 9));
    let old =
        [admitted(1, "a"), refused(2, "a", "ops")].map(|record| from_address(address, record));
    write(&mut database, old.into_iter().chain([admitted(3, "a")]));
    write(&mut database, [admitted(DAY + 3, "a")]);
    assert_eq!(read(dir.path()).unwrap(), [admitted(3, "a"), admitted(DAY + 3, "a")]);
    for entry in dir.path().read_dir().unwrap() {
        let bytes = fs::read(entry.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("203.0.113.9"));
    }
}

#[test]
fn calls_from_before_a_stop_expire_once_the_proxy_has_run_for_keep() {
    let dir = written([admitted(HOUR, "a")]);
    let stop = Stop { from: Reading { at: HOUR, wall: HOUR }, length: 15 * DAY };
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    let mut calls_after = |start: Start, running_for| {
        let at = HOUR + 15 * DAY + running_for;
        database.write(&Batch::default(), &start, Reading { at, wall: at }).unwrap();
        read(dir.path()).unwrap().len()
    };
    assert_eq!(calls_after(Start { stop: Some(stop), ..START }, 0), 1);
    assert_eq!([calls_after(START, DAY - 1), calls_after(START, DAY + 1)], [1, 0]);
}

#[test]
fn a_full_file_loses_its_oldest_calls_and_stops_growing() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), Bounds { call_bytes: 200_000, ..ROOMY }).unwrap();
    for batch in 0..30 {
        write(&mut database, (1..=1_000).map(|n| admitted(batch * 1_000 + n, "a")));
    }
    database.close().unwrap();
    let records = read(dir.path()).unwrap();
    assert!(records.len() > 2_000 && records[0].at == 30_001 - records.len() as u64);
    assert!(fs::metadata(dir.path().join(file::NAME)).unwrap().len() < 300_000);
}

#[test]
fn a_long_flood_of_refusals_pushes_out_only_its_own() {
    let of_two = |at| refused(at, ["one", "two"][at as usize % 2], "ops");
    let of_addresses = |at| from_address(at as u32, refused(at, "a", "ops"));
    for flood in [of_two, of_addresses] {
        let dir = TempDir::new().unwrap();
        let bounds = Bounds { call_bytes: 200_000, refusal_bytes: 50_000, ..ROOMY };
        let mut database = Database::open(dir.path(), bounds).unwrap();
        let quiet =
            |at| if at % 2 == 0 { admitted(at, "quiet") } else { refused(at, "quiet", "ops") };
        write(&mut database, (1..=100).map(quiet));
        for batch in 1..50 {
            write(&mut database, (0..200).map(|n: u64| flood(batch * 1_000 + n)));
        }
        let records = read(dir.path()).unwrap();
        assert_eq!(calls_of(&records, "quiet"), 100);
        assert!(records.len() < 600 && records.last().unwrap().at == 49_199, "{}", records.len());
    }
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
fn a_flood_from_addresses_pushes_out_neither_an_accounts_call_nor_a_sign_up() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), Bounds { call_bytes: 400_000, ..ROOMY }).unwrap();
    let answered = |at, status| Record { status, ..from_address(at as u32, admitted(at, "a")) };
    let spent = [admitted(1, "quiet"), answered(2, Some(StatusCode::OK))];
    write(&mut database, spent.clone());
    for batch in 1..20 {
        let times = (0..500).map(|n| batch * 1_000 + 2 * n);
        let failed = times.clone().map(|at| answered(at, Some(StatusCode::UNAUTHORIZED)));
        write(
            &mut database,
            failed.chain(times.map(|at| from_address(at as u32, refunded(at + 1, "a")))),
        );
    }
    let records = read(dir.path()).unwrap();
    assert!(records[..2] == spent && records.len() < 9_000, "{}", records.len());
}

#[test]
fn only_a_body_that_was_too_large_and_has_no_size_is_cut_short() {
    let is_cut_short = |error: &str, bytes| {
        let mut record = refused(1, "a", "bytes");
        record.call = record.call.with_bytes(bytes);
        record.refusal.as_mut().unwrap().error = error.into();
        record.is_cut_short()
    };
    assert!(is_cut_short("PayloadTooLarge", 0));
    assert!(!is_cut_short("PayloadTooLarge", 9) && !is_cut_short("RateLimitExceeded", 0));
}
