//! The `simulate` example, and through it how fairly a bucket is shared over days.

use std::{fs, process::Command};

use crate::harness::built;

fn simulate(args: &[&str]) -> String {
    let output = Command::new(built("simulate")).args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Each row's heavy accounts, people refused, bound used, most over least, the relay's peaks, the
/// posts that passed, and the longest wait of one.
fn rows(table: &str) -> Vec<[Option<f64>; 8]> {
    let cell = |text: &str| match text.trim() {
        "-" => None,
        "none" => Some(0.0),
        number => Some(number.split(['%', '/', ' ']).next().unwrap().parse().unwrap()),
    };
    let row = |line: &str| Vec::from_iter(line.split_terminator('|').skip(2).map(cell));
    table.lines().skip(2).map(|line| row(line).try_into().unwrap()).collect()
}

/// The rows of one run, which the manual must show as they are.
fn rows_of_the_manual(traffic: &str, heavy: &str) -> Vec<[Option<f64>; 8]> {
    let table = simulate(&["--traffic", traffic, "--heavy", heavy]);
    let manual = fs::read_to_string("../docs/host.md").unwrap();
    for line in table.lines() {
        assert!(manual.contains(line), "docs/host.md lacks {line}");
    }
    let rows = rows(&table);
    for row @ [.., hour, day, _, _] in &rows {
        assert!(hour.unwrap() < 100.0 && day.unwrap() < 100.0, "{row:?}");
    }
    rows
}

#[test]
fn no_person_is_refused_beside_twenty_heavy_accounts_which_share_the_rest_evenly() {
    let [row @ [_, refused, used, spread, ..]] = rows_of_the_manual("flat-out", "20")[..] else {
        panic!("one row");
    };
    assert!(refused == Some(0.0) && used.unwrap() >= 95.0 && spread.unwrap() <= 1.5, "{row:?}");
}

#[test]
fn a_person_can_post_after_a_rush_and_after_their_own_import() {
    let [rush, import, two_imports] = rows_of_the_manual("rush,import,two-imports", "1")[..] else {
        panic!("three rows");
    };
    assert_eq!(rush[6], Some(30.0));
    assert!(import[7].unwrap() <= 30.0 && two_imports[7].unwrap() <= 180.0);
}

#[test]
fn an_operators_config_is_enforced_in_memory_and_can_pass_the_relays_limits() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "meter.mode = 'shadow'\nstore.url_env = 'NOT_SET'").unwrap();
    let path = file.path().to_str().unwrap();
    let table = simulate(&[path, "--traffic", "as-told", "--heavy", "1", "--days", "1"]);
    let [[_, refused, used, _, hour, day, ..]] = rows(&table)[..] else { panic!("{table}") };
    assert_eq!((refused, used), (Some(0.0), None));
    // One account makes 4,600 events in its first hour and 87,400 in a day, and people add theirs.
    assert!((177.0..200.0).contains(&hour.unwrap()), "{table}");
    assert!((416.0..440.0).contains(&day.unwrap()), "{table}");
}
