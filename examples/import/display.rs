//! Tells the user how far the import has come, and what it waits for.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use didbot_pace::{Call, Pacer, Wait};
use humantime::{format_duration, format_rfc3339_seconds};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressState, ProgressStyle};

/// The least time that `calls` will take.
pub(crate) fn time_for(pacer: &Pacer, calls: &[Call]) -> Result<String> {
    Ok(in_seconds(pacer.estimate_for(calls)?))
}

/// Shows `bar`, with the time left for those of `calls` that are not yet written.
pub(crate) fn show(bar: &ProgressBar, pacer: &Pacer, calls: Vec<Call>) -> Result<()> {
    let records = |call: &Call| u64::from(call.ops().unwrap_or(0));
    let ends = Vec::from_iter(calls.iter().scan(0, |end, call| {
        *end += records(call);
        Some(*end)
    }));
    bar.set_length(ends.last().copied().unwrap_or(0));
    let pacer = pacer.clone();
    let left = move |state: &ProgressState, out: &mut dyn fmt::Write| {
        let written = ends.partition_point(|&end| end <= state.pos());
        _ = out.write_str(&time_for(&pacer, &calls[written..]).unwrap_or_default());
    };
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len}, {left} left")?;
    bar.set_style(style.with_key("left", left));
    bar.set_draw_target(ProgressDrawTarget::stderr());
    bar.enable_steady_tick(Duration::from_secs(1));
    Ok(())
}

/// Prints a line, because the bar is hidden when the output is not a terminal.
pub(crate) fn announce(bar: &ProgressBar, wait: &Wait) {
    let until = format_rfc3339_seconds(SystemTime::now() + wait.duration());
    let limit = match wait.limit() {
        "RateLimit" => "the PDS's own rate limit".into(),
        name => format!("the limit `{name}`"),
    };
    bar.suspend(|| {
        eprintln!("waiting until {until} ({}) for {limit}", in_seconds(wait.duration()))
    });
}

fn in_seconds(time: Duration) -> String {
    format_duration(Duration::from_secs(time.as_secs_f64().round() as u64)).to_string()
}
