//! Damaged files and rows, through a replay and a start. `PROPTEST_CASES` sets how many are tried.

use std::sync::LazyLock;

use proptest::{collection::vec, option, prelude::*, sample::select, test_runner::RngSeed};

use super::{recorder::Recorder, *};
use crate::{
    cli::replay::replay,
    setup::{Flags, Setup},
};

const EVERY_KIND_OF_LIMIT: &str = "
    meter.hold = '20s'
    calls.per_second = 5
    buckets.follows = { collections = ['a.b.*'], scope = 'app', per_day = 9, burst = 9 }
    buckets.relay = { shared = true, unit = 'bytes', per_hour = 900, burst = 900 }
    windows.daily = { unit = 'ops', limit = 99, period = '1d' }";

#[rustfmt::skip]
const COLUMNS: &[&str] = &[
    "calls.at", "calls.account", "calls.route", "calls.ops", "calls.bytes", "calls.scopes",
    "calls.collections", "calls.refunded", "refusals.at", "refusals.account", "refusals.route",
    "refusals.ops", "refusals.bytes", "refusals.collections", "refusals.count", "refusals.error",
    "refusals.limit_name", "refusals.wait", "refusals.enforced", "unidentified.at",
    "unidentified.count", "handles.account", "handles.handle", "handles.at", "clock.at", "clock.wall",
    "calls.count", "calls.address", "calls.status", "calls.held", "calls.exempt", "refusals.address",
    "refusals.held", "clock.boot_at", "stops.at", "stops.wall", "stops.length",
];
#[rustfmt::skip]
const VALUES: &[&str] = &[
    "NULL", "0", "1", "-1", "4294967295", "4294967296", "9223372036854775807", "-9223372036854775808",
    "100000000000000000", "253402300799000000", "''", "'[]'", "'applyWrites'", r#"'{"a":-1}'"#,
    r#"'{"app":"%"}'"#, r#"'{"a.b.c":4294967295}'"#, "CAST(x'ff00' AS TEXT)", "hex(zeroblob(9999))",
];

/// A journal with rows in every table.
static GOOD_FILE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let dir = TempDir::new().unwrap();
    let (mut batch, _) = batch_of(varied());
    batch.handles.insert("a".parse().unwrap(), "a.test".into());
    batch.unidentified.insert(0, 3);
    let stop = Some(Stop { from: Reading { at: 100, wall: 100 }, length: 1 });
    // No time passes since a moment in the future, so the calls are of the last hour.
    let now = Reading { at: MINUTE, wall: timeline::END_OF_TIME };
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    database.write(&batch, &Start { stop, ..START }, now).unwrap();
    database.close().unwrap();
    fs::read(dir.path().join(file::NAME)).unwrap()
});

/// Whatever `dir` holds, a replay ends without a panic. A proxy starts on it, and then either
/// writes a journal that can be read, or says why not.
fn assert_survives(dir: &Path) {
    let setup = Setup::new(EVERY_KIND_OF_LIMIT.parse().unwrap(), Flags::default()).unwrap();
    let _ = replay(&setup, dir);

    let journal = Arc::new(Journal::open(Some(dir.into()), Micros::MAX));
    let history = Arc::new(crate::admin::history::History::new());
    let (_, restore) = Recorder::new(&setup.config, Arc::clone(&journal), Some(history)).unwrap();
    journal.restore(restore);
    journal.add(admitted(journal.next_at(), "new"));
    journal.flush();
    let has_it = read(dir).is_ok_and(|records| calls_of(&records, "new") == 1);
    let problems = journal.problems();
    assert!(
        has_it || problems.iter().any(|problem| problem.contains("the journal")),
        "{problems:?}"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_are_survived(
        // Most of a page is empty, but for its header at the start and its rows at the end.
        changes in vec((0..12_isize, -300..120_isize, any::<u8>()), 1..6),
        cut in option::weighted(0.1, 0..GOOD_FILE.len()),
    ) {
        let mut bytes = GOOD_FILE.clone();
        for (page, offset, byte) in changes {
            bytes[(page * 4096 + offset).rem_euclid(GOOD_FILE.len() as isize) as usize] = byte;
        }
        bytes.truncate(cut.unwrap_or(usize::MAX));
        let dir = TempDir::new()?;
        fs::write(dir.path().join(file::NAME), bytes)?;
        assert_survives(dir.path());
    }

    #[test]
    fn any_values_are_survived(changes in vec((select(COLUMNS), select(VALUES)), 1..8)) {
        let dir = TempDir::new()?;
        fs::write(dir.path().join(file::NAME), &*GOOD_FILE)?;
        let connection = Connection::open(dir.path().join(file::NAME))?;
        for (column, value) in changes {
            let (table, column) = column.split_once('.').unwrap();
            // SQLite itself refuses a value of the wrong type.
            let _ = connection.execute(&format!("UPDATE OR IGNORE {table} SET {column} = {value}"), []);
        }
        drop(connection);
        assert_survives(dir.path());
    }
}
