//! Random configs.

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
    /// By default, and on the plan `other`.
    pub figures: [Figures; 2],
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
        let writes = |plan: usize| {
            [0, 1].map(|at| limits[at].figures[plan].toml(limits[at].name)).join(", ")
        };
        let mut toml = format!(
            "writes = {{ {} }}
             limits = {{ max_batch_writes = 1, max_body_bytes = {}, max_scopes = {max_scopes} }}
             routes = {{ send = {{}}, edit = {{}} }}
             accounts.exempt.exempt = true\n",
            writes(0),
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
        let mut plan = writes(1);
        for limit @ Limit { name, figures: [default, planned], .. } in &limits[2..] {
            let table =
                if matches!(default, Figures::Bucket { .. }) { "buckets" } else { "windows" };
            toml += &format!("{table}.{name} = {{ {}, {} }}\n", default.toml(name), limit.counts());
            if planned != default {
                plan += &format!(", {table}.{name} = {{ {} }}", planned.toml(name));
            }
        }
        toml + &format!("plans.other = {{ {plan} }}\n")
    }

    /// Whether Redis keeps it exact, which it does while a bucket can refill in a century.
    pub fn fits_redis(&self) -> bool {
        self.limits[..2].iter().flat_map(|limit| limit.figures).all(|figures| {
            matches!(figures, Figures::Bucket { rate, burst, .. } if burst / 10_000 < rate && rate <= 1 << 52)
        })
    }
}

impl Limit {
    fn counts(&self) -> String {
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
        format!("{unit}{per}{routes}")
    }
}

pub fn rules(max_ops: u64, max_bytes: u64) -> impl Strategy<Value = Rules> {
    let built_in = |name, unit, max: u64| {
        let rate = prop_oneof![select(vec![1, 7, 3_600, max]), 600..100_000_u64, 1..=max];
        let burst = prop_oneof![4 => 1..12_u64, 1 => Just(max), 1 => 1..=max];
        (rate, burst, any::<[bool; 2]>()).prop_map(move |(rate, burst, [is_faster, is_larger])| {
            let other = |it: u64, is_more| match (is_more || it == 1) && it < max {
                true => it.saturating_mul(3).min(max),
                false => it.div_ceil(3),
            };
            let figures = [(rate, burst), (other(rate, is_faster), other(burst, is_larger))];
            let figures =
                figures.map(|(rate, burst)| Figures::Bucket { rate, period: HOUR, burst });
            Limit { name, unit, routes: &[], per: Per::Account, figures }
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
        limit("volume", Unit::Bytes, BOTH, Per::Channel, window(1..20)),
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
    let limit = (figures.clone(), option::of(figures)).prop_map(move |(default, planned)| {
        let mut planned = planned.filter(|_| per != Per::Host).unwrap_or(default);
        if let (Figures::Window { period, .. }, Figures::Window { limit, .. }) = (default, planned)
        {
            planned = Figures::Window { limit, period };
        }
        Limit { name, unit, routes, per, figures: [default, planned] }
    });
    option::weighted(0.35, limit).boxed()
}

fn bucket(least_burst: u64) -> BoxedStrategy<Figures> {
    // Odd rates, so that none by the day equals one by the hour.
    let small = ((3..20_000_u64).prop_map(|it| it | 1), least_burst..12);
    let large = ((1..64_u64).prop_map(|it| it << 33 | 1), 1 << 31..=1_u64 << 40);
    let figures = (prop_oneof![5 => small, 1 => large], select(vec![HOUR, 24 * HOUR]));
    figures.prop_map(|((rate, burst), period)| Figures::Bucket { rate, period, burst }).boxed()
}

fn window(limit: std::ops::Range<u64>) -> BoxedStrategy<Figures> {
    (limit, 1..3_000_u64)
        .prop_map(|(limit, ms)| Figures::Window { limit, period: ms * 1_000 })
        .boxed()
}
