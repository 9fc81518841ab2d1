//! Random configs.

use didbot_serve::write_meter::config::PlanSection;
use proptest::{option, prelude::*, prop_oneof, sample::select};

pub const SECOND: u64 = 1_000_000;
pub const HOUR: u64 = 3_600 * SECOND;
pub const YEAR: u64 = 365 * 24 * HOUR;
pub const FOLLOW: &str = "app.bsky.graph.follow";

#[derive(Clone, Debug)]
pub struct Rules {
    /// Ops, bytes, and then the named limits in the meter's order.
    pub limits: Vec<Limit>,
    /// The rate a second and the burst, for each line.
    pub calls: Option<(u64, u64)>,
    pub in_flight: Option<usize>,
    pub max_scopes: usize,
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub name: &'static str,
    pub unit: Unit,
    /// Empty for every route.
    pub routes: &'static [&'static str],
    pub per: Per,
    /// By default, on the plan `other`, and on that plan with the figures from code.
    pub figures: [Figures; 3],
    pub counts: Counts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Ops,
    Follows,
    Bytes,
    /// With the weight of `edit`.
    Calls(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counts {
    All,
    Successes,
    Failures,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Per {
    Account,
    Channel,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Figures {
    Bucket { rate: u64, period: u64, burst: u64 },
    Window { limit: u64, period: u64 },
}

impl Figures {
    pub fn size(self) -> u64 {
        let (Self::Bucket { burst: size, .. } | Self::Window { limit: size, .. }) = self;
        size
    }

    fn closed(self) -> Self {
        match self {
            Self::Bucket { rate, period, .. } => Self::Bucket { rate, period, burst: 0 },
            Self::Window { period, .. } => Self::Window { limit: 0, period },
        }
    }

    /// Whether it refills within a century, and slowly enough.
    fn is_exact_in_doubles(self) -> bool {
        matches!(self, Self::Bucket { rate, burst, .. } if burst / 10_000 < rate && rate <= 1 << 52)
    }

    fn table(self) -> &'static str {
        if matches!(self, Self::Bucket { .. }) { "buckets" } else { "windows" }
    }

    fn toml(self, name: &str) -> String {
        match self {
            Self::Bucket { rate, burst, .. } if ["ops", "bytes"].contains(&name) => {
                format!("{name}_per_hour = {rate}, {name}_burst = {burst}")
            }
            Self::Bucket { rate, period: HOUR, burst } => {
                format!("per_hour = {rate}, burst = {burst}")
            }
            Self::Bucket { rate, burst, .. } => format!("per_day = {rate}, burst = {burst}"),
            Self::Window { limit, period } => {
                format!("limit = {limit}, period = '{}ms'", period / 1_000)
            }
        }
    }
}

impl Rules {
    pub fn toml(&self) -> String {
        let Self { limits, max_scopes, .. } = self;
        let writes = [0, 1].map(|at| limits[at].figures[0].toml(limits[at].name)).join(", ");
        let mut toml = format!(
            "writes = {{ {writes} }}
             limits = {{ max_batch_writes = 1, max_body_bytes = {}, max_scopes = {max_scopes} }}
             routes = {{ send = {{}}, edit = {{}} }}
             accounts.exempt.exempt = true\n",
            limits[1].figures[0].size(),
        );
        if let Some((rate, burst)) = self.calls {
            toml += &format!("calls.per_second = {rate}\ncalls.burst = {burst}\n");
        }
        if let Some(cap) = self.in_flight {
            toml += &format!("calls.in_flight = {cap}\n");
        }
        if self.calls.is_some() || self.in_flight.is_some() {
            toml += "calls.scope = 'line'\n";
        }
        for limit @ Limit { name, figures: [default, ..], .. } in &limits[2..] {
            let (table, figures) = (default.table(), default.toml(name));
            toml += &format!("{table}.{name} = {{ {figures}, {} }}\n", limit.keys());
        }
        toml + &format!("plans.other = {}\n", self.changes(1))
    }

    /// What the host's code changes of the plan `other`.
    pub fn figures_from_code(&self) -> PlanSection {
        self.changes(2).parse::<toml::Value>().unwrap().try_into().unwrap()
    }

    /// An inline table of the figures that differ from those before them.
    fn changes(&self, plan: usize) -> String {
        let changed =
            self.limits.iter().filter(|limit| limit.figures[plan] != limit.figures[plan - 1]);
        let keys = changed.map(|&Limit { name, figures, .. }| match (name, figures[plan]) {
            ("ops" | "bytes", figures) => figures.toml(name),
            (_, figures) => format!("{}.{name} = {{ {} }}", figures.table(), figures.toml(name)),
        });
        format!("{{ {} }}", Vec::from_iter(keys).join(", "))
    }

    pub fn fits_redis(&self) -> bool {
        self.limits[..2].iter().flat_map(|limit| limit.figures).all(Figures::is_exact_in_doubles)
    }
}

impl Limit {
    fn keys(&self) -> String {
        let unit = match self.unit {
            Unit::Ops => "unit = 'ops'".into(),
            Unit::Follows => format!("collections = ['{FOLLOW}']"),
            Unit::Bytes => "unit = 'bytes'".into(),
            Unit::Calls(weight) => format!("unit = 'calls', weights.edit = {weight}"),
        };
        let per = match self.per {
            Per::Account => "",
            Per::Channel => ", scope = 'channel'",
            Per::Host => ", shared = true",
        };
        let routes = if self.routes.is_empty() {
            String::new()
        } else {
            format!(", routes = {:?}", self.routes)
        };
        let counts = format!("{:?}", self.counts).to_lowercase();
        format!("{unit}{per}{routes}, counts = '{counts}'")
    }
}

pub fn rules(max_ops: u64, max_bytes: u64) -> impl Strategy<Value = Rules> {
    let built_in = |name, unit, max: u64| {
        let rate = prop_oneof![select(vec![1, 7, 3_600, max]), 600..100_000_u64, 1..=max];
        // Where these two have room, it is the named limits that refuse.
        let burst = prop_oneof![3 => 1..12_u64, 3 => 500..5_000_u64, 1 => Just(max), 1 => 1..=max];
        let choices = (rate, burst, any::<[bool; 2]>(), 0..8_u8);
        choices.prop_map(move |(rate, burst, [is_faster, is_larger], choice)| {
            let other = |figure: u64, is_more| match (is_more || figure == 1) && figure < max {
                true => figure.saturating_mul(3).min(max),
                false => figure.div_ceil(3),
            };
            let bucket = |rate, burst| Figures::Bucket { rate, period: HOUR, burst };
            let planned = bucket(other(rate, is_faster), other(burst, is_larger));
            let own = bucket(rate.min(50_000) + 1, burst.min(20) + 1);
            let own = match choice {
                0 => own.closed(),
                1..4 => own,
                _ => planned,
            };
            let (figures, counts) = ([bucket(rate, burst), planned, own], Counts::All);
            Limit { name, unit, routes: &[], per: Per::Account, figures, counts }
        })
    };
    const BOTH: &[&str] = &["send", "edit"];
    let named = vec![
        limit("follows", Unit::Follows, &[], Per::Account, bucket(1)),
        limit("host_bytes", Unit::Bytes, BOTH, Per::Host, bucket(1)),
        limit("per_channel", Unit::Ops, BOTH, Per::Channel, bucket(1)),
        limit("relay", Unit::Calls(2), &["send", "edit", "putRecord"], Per::Host, bucket(2)),
        limit("channel", Unit::Calls(1), BOTH, Per::Channel, window(1..4)),
        limit("edits", Unit::Calls(2), &["edit"], Per::Account, window(2..8)),
        limit("quota", Unit::Ops, &[], Per::Account, window(1..20)),
        limit("volume", Unit::Bytes, BOTH, Per::Channel, window(1..6)),
    ];
    let calls = option::weighted(0.4, (1..8_u64, 1..6_u64));
    let in_flight = option::weighted(0.2, 1..6_usize);
    let built_in = (built_in("ops", Unit::Ops, max_ops), built_in("bytes", Unit::Bytes, max_bytes));
    (built_in, named, calls, in_flight, 1..6_usize).prop_map(
        |((ops, bytes), named, calls, in_flight, max_scopes)| {
            let limits = [ops, bytes].into_iter().chain(named.into_iter().flatten()).collect();
            Rules { limits, calls, in_flight, max_scopes }
        },
    )
}

/// A limit that about a third of the configs have.
fn limit(
    name: &'static str,
    unit: Unit,
    routes: &'static [&'static str],
    per: Per,
    figures: BoxedStrategy<Figures>,
) -> BoxedStrategy<Option<Limit>> {
    let change = || option::of((figures.clone(), prop::bool::weighted(0.15)));
    let counts = select(vec![Counts::All, Counts::Successes, Counts::Failures]);
    let choices = (figures.clone(), change(), change(), counts);
    let limit = choices.prop_map(move |(default, planned, own, counts)| {
        let changed = |before: Figures, change: Option<(Figures, bool)>| match (before, change) {
            _ if per == Per::Host => before,
            (_, None) => before,
            (_, Some((_, true))) => before.closed(),
            (Figures::Window { period, .. }, Some((after, _))) => {
                Figures::Window { limit: after.size(), period }
            }
            (_, Some((after, _))) => after,
        };
        let planned = changed(default, planned);
        let figures = [default, planned, changed(planned, own)];
        Limit { name, unit, routes, per, figures, counts }
    });
    option::weighted(0.35, limit).boxed()
}

fn bucket(least_burst: u64) -> BoxedStrategy<Figures> {
    // Odd rates, so that none by the day equals one by the hour.
    let small = ((3..20_000_u64).prop_map(|rate| rate | 1), least_burst..12);
    let large = ((1..64_u64).prop_map(|rate| rate << 33 | 1), 1 << 31..=1_u64 << 40);
    let figures = (prop_oneof![5 => small, 1 => large], select(vec![HOUR, 24 * HOUR]));
    figures.prop_map(|((rate, burst), period)| Figures::Bucket { rate, period, burst }).boxed()
}

fn window(limit: std::ops::Range<u64>) -> BoxedStrategy<Figures> {
    (limit, 1..3_000_u64)
        .prop_map(|(limit, ms)| Figures::Window { limit, period: ms * 1_000 })
        .boxed()
}
