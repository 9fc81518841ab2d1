//! Runs days of traffic through a real meter in virtual time, and prints how people, heavy accounts
//! and the relay fare under a config. `docs/host.md` explains the table.
//!
//! ```sh
//! cargo run --release --example simulate -- didbot.toml
//! ```

mod relay;
mod run;
mod traffic;

use std::{
    io::{Write, stdout},
    path::PathBuf,
    time::Duration,
};

use clap::{Parser, ValueEnum};
use didbot_serve::write_meter::{Config, WriteMeter};
use serde_json::Value;

use self::{
    relay::{DAY, HOUR},
    run::{Options, Outcome},
    traffic::Shape,
};

const HEAD: &str = "\
| traffic     | heavy | people refused | bound used | most/least | relay's hour | relay's day | posted | longest wait |
|-------------|------:|---------------:|-----------:|-----------:|-------------:|------------:|-------:|-------------:|";

/// Shows how people, heavy accounts and the relay fare under a config.
#[derive(Parser)]
struct Args {
    /// A config file. The default is examples/simulate/host.toml.
    config: Option<PathBuf>,
    /// The shapes of traffic to run. The default is all of them.
    #[arg(long, value_delimiter = ',')]
    traffic: Vec<Shape>,
    /// The numbers of heavy accounts to run each shape with.
    #[arg(long, value_delimiter = ',', default_value = "1,3,20")]
    heavy: Vec<u16>,
    #[command(flatten)]
    options: Options,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Args { config, traffic, heavy, options } = Args::parse();
    let config = config.map_or_else(|| include_str!("host.toml").parse(), Config::load)?;
    let config = enforced_in_memory(&config)?;
    let bound = shared_bound(&WriteMeter::new(&config)?, options.span())?;

    writeln!(stdout(), "{HEAD}")?;
    for &shape in if traffic.is_empty() { Shape::value_variants() } else { &traffic } {
        let counts = shape.fixed_count().map_or(heavy.clone(), |count| vec![count]);
        // With one account, these two are the same as flat-out.
        let is_repeat = |count| count == 1 && matches!(shape, Shape::Late | Shape::Mixed);
        for &count in counts.iter().filter(|count| !is_repeat(**count)) {
            let outcome = run::run(&config, &options, shape, count.into()).await?;
            writeln!(stdout(), "{}", row(shape, &outcome, bound))?;
        }
    }
    Ok(())
}

/// A simulation must not spend the budgets in a live store, and learns nothing in shadow mode.
fn enforced_in_memory(config: &Config) -> serde_json::Result<Config> {
    let mut sections = serde_json::to_value(config)?;
    sections["store"] = Value::Null;
    sections["meter"]["mode"] = "enforce".into();
    serde_json::from_value(sections)
}

/// The most calls in `span` under the tightest shared bucket of calls, if there is one.
fn shared_bound(meter: &WriteMeter, span: Duration) -> serde_json::Result<Option<f64>> {
    let budget = serde_json::to_value(meter.default_budget())?;
    let buckets = budget["buckets"].as_object().into_iter().flat_map(|all| all.values());
    let counts_posts = |bucket: &&Value| {
        let routes = bucket["routes"].as_array();
        bucket["shared"] == true
            && bucket["unit"] == "calls"
            && routes.is_none_or(|routes| routes.contains(&"createRecord".into()))
    };
    let bound = |bucket: &Value| {
        let figure = |key: &str| bucket[key].as_f64().unwrap_or(0.0);
        figure("burst")
            + figure("perHour") * span.div_duration_f64(HOUR)
            + figure("perDay") * span.div_duration_f64(DAY)
    };
    Ok(buckets.filter(counts_posts).map(bound).reduce(f64::min))
}

fn row(shape: Shape, outcome: &Outcome, bound: Option<f64>) -> String {
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
    let Outcome { people_refused, events, heavy_events: heavy, relay_peaks, posted, longest_wait } =
        outcome;

    let name = or_dash(shape.to_possible_value().map(|value| value.get_name().into()));
    let refused = if *people_refused == 0.0 { "none".into() } else { percent(*people_refused) };
    // The other shapes last for hours, which is too short a time for these two figures.
    let is_lasting = shape.fixed_count().is_none();
    let used = or_dash(bound.filter(|_| is_lasting).map(|bound| percent(*events as f64 / bound)));
    let extremes = heavy.iter().max().zip(heavy.iter().min());
    let extremes = extremes.filter(|_| is_lasting && heavy.len() > 1);
    let spread =
        or_dash(extremes.map(|(most, least)| format!("{:.2}", *most as f64 / *least as f64)));
    let (count, [hour, day]) = (heavy.len(), relay_peaks.map(percent));
    let posted = or_dash(shape.poster().map(|poster| format!("{posted}/{}", poster.posts)));
    let patient = shape.poster().filter(|poster| poster.is_patient);
    let wait = or_dash(patient.map(|_| format!("{:.0} s", longest_wait.as_secs_f64())));
    format!(
        "| {name:11} | {count:5} | {refused:>14} | {used:>10} | {spread:>10} | {hour:>12} | {day:>11} \
         | {posted:>6} | {wait:>12} |"
    )
}
