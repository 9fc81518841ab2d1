//! The `simulate` example, and through it how fairly a bucket is shared over days.

use std::{fs, process::Command};

use crate::harness::built;

fn simulate(args: &[&str]) -> String {
    let output = Command::new(built("simulate")).args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Each row's heavy accounts, people refused, bound used, most over least, and the relay's peaks.
fn rows(table: &str) -> Vec<[Option<f64>; 6]> {
    let cell = |text: &str| match text.trim() {
        "-" => None,
        "none" => Some(0.0),
        number => Some(number.trim_end_matches('%').parse().unwrap()),
    };
    let row = |line: &str| Vec::from_iter(line.split_terminator('|').skip(2).map(cell));
    table.lines().skip(2).map(|line| row(line).try_into().unwrap()).collect()
}

fn manual() -> String {
    fs::read_to_string("../docs/host.md").unwrap()
}

#[test]
fn people_are_served_and_the_heavy_share_the_rest_within_the_relays_limits() {
    // The manual's whole table takes too long without optimisation. These rows have every habit.
    let table = simulate(&["--traffic", "mixed,late", "--heavy", "3,20"]);
    let alone = simulate(&["--traffic", "as-told,crowd", "--heavy", "1"]);
    let all = [rows(&table), rows(&alone)].concat();
    assert_eq!(all.len(), 6);
    for row @ [heavy, refused, used, spread, hour, day] in all {
        assert!(hour.unwrap() < 100.0 && day.unwrap() < 100.0, "{row:?}");
        if heavy <= Some(20.0) {
            assert!(refused.unwrap() <= if heavy <= Some(3.0) { 0.0 } else { 2.0 }, "{row:?}");
            assert!((95.0..=100.0).contains(&used.unwrap()), "{row:?}");
            assert!(heavy == Some(1.0) || spread.unwrap() <= 1.5, "{row:?}");
        }
    }
    let manual = manual();
    for line in table.lines().chain(alone.lines()) {
        assert!(manual.contains(line), "docs/host.md lacks {line}");
    }
}

#[test]
fn an_operators_config_is_enforced_in_memory_and_can_pass_the_relays_limits() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "meter.mode = 'shadow'\nstore.url_env = 'NOT_SET'").unwrap();
    let path = file.path().to_str().unwrap();
    let table = simulate(&[path, "--traffic", "as-told", "--heavy", "1", "--days", "1"]);
    let [[_, refused, used, _, hour, day]] = rows(&table)[..] else { panic!("{table}") };
    assert_eq!((refused, used), (Some(0.0), None));
    // One account makes 4,600 events in its first hour and 87,400 in a day, and people add theirs.
    assert!((177.0..200.0).contains(&hour.unwrap()), "{table}");
    assert!((416.0..440.0).contains(&day.unwrap()), "{table}");
}
