//! What can happen to the files, while a proxy is stopped and while it runs.

use std::{collections::BTreeMap, ffi::OsString};

use super::*;

const PAGE: usize = 4_096;

type Files = BTreeMap<OsString, Vec<u8>>;

fn files_in(dir: &Path) -> Files {
    let entries = dir.read_dir().unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
}

/// A journal that has read its past, as a proxy's has, and that only the test flushes.
fn started(dir: &Path) -> Journal {
    let journal = Journal::open(Some(dir.into()), Micros::MAX);
    journal.restore(|past| _ = past.map(|past| past.records(journal.timeline.read()).count()));
    assert!(journal.flush(), "{:?}", journal.problems());
    journal
}

fn spend(journal: &Journal, account: &str, calls: usize) {
    (0..calls).for_each(|_| journal.add(admitted(journal.next_at(), account)));
    assert!(journal.flush(), "{:?}", journal.problems());
}

#[track_caller]
fn assert_tells(journal: &Journal, words: &str) {
    assert!(journal.problems().concat().contains(words), "{:?}", journal.problems());
}

#[test]
fn reading_changes_no_file_whichever_of_them_are_there() {
    let dir = TempDir::new().unwrap();
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    write(&mut database, varied());
    let of_a_killed_proxy = files_in(dir.path());
    let mut without_index = of_a_killed_proxy.clone();
    without_index.remove(&OsString::from("journal.sqlite-shm")).unwrap();
    database.close().unwrap();

    for files in [of_a_killed_proxy, without_index, files_in(dir.path())] {
        let copy = TempDir::with_prefix("a folder?#%41").unwrap();
        files.iter().for_each(|(name, bytes)| fs::write(copy.path().join(name), bytes).unwrap());
        assert_eq!(read(copy.path()).unwrap(), varied(), "{:?}", files.keys());
        assert!(files_in(copy.path()) == files, "{:?}", files.keys());
    }
}

#[test]
fn a_reader_that_holds_no_lock_knows_when_the_file_was_written_under_it() {
    let dir = written(varied());
    let reader = Reader::open(dir.path()).unwrap().unwrap();
    assert!(!reader.is_outdated());
    let mut database = Database::open(dir.path(), ROOMY).unwrap();
    write(&mut database, (200..999).map(|at| admitted(at, "a")));
    database.close().unwrap();
    assert!(reader.is_outdated());
}

#[test]
fn a_bad_row_costs_only_itself() {
    for value in [
        "bytes = -1",
        "ops = 1 << 40",
        "account = ''",
        "route = CAST(x'ff' AS TEXT)",
        "scopes = '['",
        "address = 'nowhere'",
        "status = 7",
        "at = -1",
        "at = at + 1000000000000",
        "at = 1 << 62",
    ] {
        let dir = written((1..=100).map(|at| admitted(at, "a")));
        change(dir.path(), &format!("UPDATE calls SET {value} WHERE at = 50"));
        let reader = Reader::open(dir.path()).unwrap().unwrap();
        let now = reader.last_write(0).unwrap();
        assert_eq!((now.at, reader.records(now).count()), (100, 99), "{value}");
        assert_eq!((reader.bad_rows(), reader.has_bad_pages()), (1, false), "{value}");
    }
}

#[test]
fn time_goes_on_from_the_last_row_if_the_clock_is_lost_or_behind_it() {
    for (statement, wall) in [
        ("UPDATE clock SET at = at - 1", DAY + 9),
        ("UPDATE clock SET at = 0", 5),
        ("UPDATE clock SET at = 200000000000000000", 5),
        ("UPDATE clock SET wall = -1", 5),
        ("DROP TABLE clock", 5),
    ] {
        let dir = written([admitted(DAY, "a"), refused(DAY + 9, "a", "ops")]);
        change(dir.path(), statement);
        let last_write = Reader::open(dir.path()).unwrap().unwrap().last_write(5);
        assert_eq!(last_write, Some(Reading { at: DAY + 9, wall }), "{statement}");
    }
}

#[test]
fn a_bad_page_costs_only_its_own_rows_and_the_file_is_rebuilt() {
    for (torn, cut_off) in [(&[40][..], 0), (&[9, 10, 30, 31, 32, 60], 0), (&[], 2)] {
        let dir = written((1..=10_000).map(|n| admitted(DAY + n * 1_000, "a")));
        let mut bytes = fs::read(dir.path().join(file::NAME)).unwrap();
        torn.iter().for_each(|page| bytes[page * PAGE..][..PAGE].fill(0xff));
        bytes.truncate(bytes.len() - cut_off * PAGE);
        fs::write(dir.path().join(file::NAME), &bytes).unwrap();
        let readable = read(dir.path()).unwrap();
        assert!(
            (1..=(torn.len() + cut_off) * 140).contains(&(10_000 - readable.len())),
            "{}",
            readable.len()
        );

        let journal = started(dir.path());
        assert_tells(&journal, "the old file was kept as damaged-1.sqlite");
        journal.close();
        assert!(fs::read(dir.path().join("damaged-1.sqlite")).unwrap() == bytes);
        assert!(read(dir.path()).unwrap() == readable);
        Database::open(dir.path(), ROOMY).unwrap().check().unwrap();
    }
}

#[test]
fn a_table_that_is_dropped_while_in_use_costs_no_call() {
    for table in ["calls", "clock", "refusals"] {
        let dir = TempDir::new().unwrap();
        let journal = started(dir.path());
        spend(&journal, "a", 3);
        change(dir.path(), &format!("DROP TABLE {table}"));
        spend(&journal, "a", 1);
        assert_tells(&journal, "was damaged");
        assert_eq!(calls_of(&read(dir.path()).unwrap(), "a"), 4, "{table}");
    }
}

#[test]
fn files_that_are_deleted_while_in_use_are_written_again_whole() {
    for name in ["", "journal.sqlite", "journal.sqlite-wal", "journal.sqlite-shm"] {
        let dir = written([admitted(1, "earlier")]);
        let journal = started(dir.path());
        spend(&journal, "a", 2);
        let path = dir.path().join(name);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        spend(&journal, "a", 1);
        assert_tells(&journal, "while in use");
        let records = read(dir.path()).unwrap();
        assert_eq!([calls_of(&records, "earlier"), calls_of(&records, "a")], [1, 3], "{name}");
    }
}

#[test]
fn a_backup_that_is_unpacked_while_in_use_costs_no_call() {
    for (is_unlinked_first, is_backup_of_a_running_proxy) in
        [(true, true), (true, false), (false, true), (false, false)]
    {
        let dir = written((1..=500).map(|at| admitted(at, "earlier")));
        let of_a_stopped_proxy = files_in(dir.path());
        let journal = started(dir.path());
        spend(&journal, "a", 2);
        let backup =
            if is_backup_of_a_running_proxy { files_in(dir.path()) } else { of_a_stopped_proxy };
        spend(&journal, "a", 500);
        journal.close();
        let journal = started(dir.path());
        spend(&journal, "a", 4);
        for (name, bytes) in backup {
            if is_unlinked_first {
                fs::remove_file(dir.path().join(&name)).unwrap();
            }
            fs::write(dir.path().join(name), bytes).unwrap();
        }
        spend(&journal, "a", 1);
        assert!(!journal.problems().is_empty());
        assert!(matches!(file::lock(dir.path()), Err(Error::Locked)));
        journal.close();
        let records = read(dir.path()).unwrap();
        let calls = [calls_of(&records, "earlier"), calls_of(&records, "a")];
        assert_eq!(calls, [500, 507], "{is_unlinked_first} {is_backup_of_a_running_proxy}");
    }
}

#[test]
fn a_backup_that_takes_the_place_of_a_new_journal_adds_its_calls() {
    let (dir, backup) = (TempDir::new().unwrap(), written([admitted(1, "earlier")]));
    let journal = started(dir.path());
    spend(&journal, "a", 1);
    fs::rename(backup.path().join(file::NAME), dir.path().join(file::NAME)).unwrap();
    spend(&journal, "a", 1);
    assert_tells(&journal, "the other was kept as replaced-1.sqlite");
    let records = read(dir.path()).unwrap();
    assert_eq!([calls_of(&records, "earlier"), calls_of(&records, "a")], [1, 2]);
}

#[test]
fn a_checkpoint_by_another_program_is_no_problem() {
    let dir = TempDir::new().unwrap();
    let journal = started(dir.path());
    spend(&journal, "a", 2);
    change(dir.path(), "PRAGMA wal_checkpoint(TRUNCATE)");
    spend(&journal, "a", 1);
    assert_eq!((calls_of(&read(dir.path()).unwrap(), "a"), journal.problems()), (3, vec![]));
}

#[test]
fn a_file_that_could_not_be_read_at_the_start_loses_nothing_once_it_can() {
    let dir = written([admitted(DAY, "a")]);
    change(dir.path(), "PRAGMA user_version = 3");
    let journal = Journal::open(Some(dir.path().into()), DAY);
    assert!(!journal.flush());
    assert_tells(&journal, "is not restored");
    change(dir.path(), "PRAGMA user_version = 2");
    spend(&journal, "a", 1);
    assert_eq!(calls_of(&read(dir.path()).unwrap(), "a"), 2);
}

#[test]
fn a_jump_of_the_wall_clock_is_told_for_an_hour_and_not_taken_for_downtime() {
    let (dir, problems) = (TempDir::new().unwrap(), Arc::<Mutex<Problems>>::default());
    let mut writer = Writer::new(dir.path().into(), ROOMY, START, None, Arc::clone(&problems));
    let mut tick = |at, wall| {
        assert!(writer.flush(Default::default, || Reading { at, wall }));
        problems.lock().list(at)
    };
    assert!(tick(0, 9 * DAY).is_empty() && tick(SECOND, 9 * DAY + 2 * SECOND).is_empty());
    assert!(tick(2 * SECOND, 7 * DAY + 3 * SECOND)[0].contains("jumped back by 2d"));

    let last_write = Reader::open(dir.path()).unwrap().unwrap().last_write(0);
    assert_eq!(last_write, Some(Reading { at: 2 * SECOND, wall: 7 * DAY + 3 * SECOND }));
    assert!(tick(HOUR + 2 * SECOND, 7 * DAY + HOUR + 3 * SECOND).is_empty());
}
