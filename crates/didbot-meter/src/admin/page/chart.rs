//! Stacked bars, one for each minute of an hour or each hour of a day.

use didbot_budget::Unit;
use maud::{Markup, html};

use crate::limits::amount;

pub(super) struct Chart {
    /// From the bottom up. All have as many values.
    pub(super) series: Vec<Series>,
    pub(super) unit: Unit,
    /// Where to draw a line.
    pub(super) bound: Option<u64>,
}

pub(super) struct Series {
    /// The CSS class that gives it its colour.
    pub(super) class: &'static str,
    pub(super) label: &'static str,
    /// Oldest first.
    pub(super) values: Vec<u64>,
}

impl Chart {
    pub(super) fn is_empty(&self) -> bool {
        self.series.iter().all(|series| sum(&series.values) == 0)
    }

    /// Each series' sum. Their ids start with `prefix`.
    pub(super) fn totals(&self, prefix: &str) -> Markup {
        html! {
            dl {
                @for Series { class, label, values } in &self.series {
                    div {
                        dt { i class=(class) {} (label) }
                        dd id={ (prefix) (class) } { (amount(self.unit, sum(values))) }
                    }
                }
            }
        }
    }

    pub(super) fn minutes(&self) -> Markup {
        self.render("Writes in each minute of the last hour", "min", ["an hour ago", "30 min ago"])
    }

    pub(super) fn hours(&self) -> Markup {
        self.render("Writes in each hour of the last day", "h", ["a day ago", "12 h ago"])
    }

    fn render(&self, label: &str, time_unit: &str, times: [&str; 2]) -> Markup {
        let count = self.series.first().map_or(0, |series| series.values.len());
        let bar = |index| Vec::from_iter(self.series.iter().map(|series| series.values[index]));
        let bars = Vec::from_iter((0..count).map(bar));
        let tallest = bars.iter().map(sum).chain(self.bound).max().unwrap_or(0);
        // A flood of refusals must not flatten what is drawn against the line.
        let admitted = bars.iter().map(|bar| bar[0]).max().unwrap_or(0);
        let ceiling = self.bound.map_or(u64::MAX, |bound| bound.saturating_mul(2).max(admitted));
        let top = axis_top(tallest.min(ceiling));
        let percent = |part: u64| format!("{:.2}%", 100.0 * part.min(top) as f64 / top as f64);
        let title = |age: usize, bar: &[u64]| {
            let parts = self.series.iter().zip(bar);
            let parts = parts
                .map(|(series, part)| format!("{} {}", amount(self.unit, *part), series.label));
            format!("{age} {time_unit} ago: {}", Vec::from_iter(parts).join(", "))
        };
        html! {
            figure.chart role="img" aria-label=(label) {
                .scale { @for mark in [top, top / 2, 0] { span { (amount(self.unit, mark)) } } }
                .bars {
                    @for (bar, age) in bars.iter().zip((0..count).rev()) {
                        div title=(title(age, bar)) {
                            @for (Series { class, .. }, &part) in self.series.iter().zip(bar) {
                                @if part > 0 { i class=(class) style={ "height:" (percent(part)) } {} }
                            }
                        }
                    }
                    @if let Some(bound) = self.bound { hr style={ "bottom:" (percent(bound)) }; }
                }
                .times { span { (times[0]) } span { (times[1]) } span { "now" } }
            }
        }
    }
}

fn sum<'a>(parts: impl IntoIterator<Item = &'a u64>) -> u64 {
    parts.into_iter().fold(0, |sum, part| sum.saturating_add(*part))
}

/// The least round number that is no lower than `tallest` and has a whole half.
fn axis_top(tallest: u64) -> u64 {
    let step = 2 * 10_u64.pow((tallest / 2).max(1).ilog10());
    tallest.max(10).checked_next_multiple_of(step).unwrap_or(u64::MAX)
}

#[test]
fn the_axis_ends_on_a_round_number_at_or_above_the_tallest_bar() {
    assert_eq!([0, 10, 11, 21, 199, 200, 4_321].map(axis_top), [10, 10, 12, 40, 200, 200, 6_000]);
}
