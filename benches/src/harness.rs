//! Interleaved rounds, medians, and the table that is printed.

use std::{
    env,
    fmt::Display,
    path::PathBuf,
    process::{Command, Stdio},
    time::Instant,
};

/// Runs the contenders in turn, `rounds` times over, and gives the median of each one's results.
/// Taking turns spreads the machine's moods over all of them.
pub fn medians<const N: usize>(
    rounds: usize,
    mut contenders: [&mut dyn FnMut() -> f64; N],
) -> [f64; N] {
    let mut results = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for (contender, results) in contenders.iter_mut().zip(&mut results) {
            results.push(contender());
        }
    }
    results.map(median)
}

pub fn median(mut results: Vec<f64>) -> f64 {
    let middle = results.len() / 2;
    *results.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// The nanoseconds that `work` takes.
#[expect(clippy::disallowed_methods, reason = "a benchmark measures real time")]
pub fn nanos(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64
}

/// The mean nanoseconds of `step`, run once for each of `0..count`.
pub fn nanos_each(count: usize, step: impl FnMut(usize)) -> f64 {
    nanos(|| (0..count).for_each(step)) / count as f64
}

/// Builds `didbot-meter` as it is released, and gives its path.
pub fn release_program() -> PathBuf {
    let root = PathBuf::from(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let mut build = Command::new(root.join("packaging/build"));
    // Some build scripts watch what cargo has set for this program, and would be run again.
    for (name, _) in env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        build.env_remove(name);
    }
    assert!(build.stdout(Stdio::null()).status().expect("bash runs").success());
    root.join("target/dist/didbot-meter/didbot-meter")
}

pub fn print_head() {
    println!("| work | ours | peer | ratio | target |\n|---|---|---|---|---|");
}

/// Prints a row that sets our figure beside a peer's, both in `unit`. The ratio's goal is `bound`.
pub fn compare(work: &str, unit: &str, ours: f64, (peer_name, peer): (&str, f64), bound: f64) {
    let ratio = ours / peer;
    let (ours, peer, verdict) =
        (figure(ours), figure(peer), if ratio <= bound { "met" } else { "**missed**" });
    println!(
        "| {work} | {ours} {unit} | {peer_name}: {peer} {unit} | {ratio:.3} | ≤ {bound:.2}, {verdict} |"
    );
}

/// Prints a row with no target.
pub fn report(work: &str, ours: impl Display, peer: impl Display) {
    println!("| {work} | {ours} | {peer} | | |");
}

pub fn figure(value: f64) -> String {
    if value < 100.0 { format!("{value:.1}") } else { format!("{value:.0}") }
}
