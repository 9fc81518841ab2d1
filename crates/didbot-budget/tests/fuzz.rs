//! The batch counter, the collection reader and the path matcher, each against a slow and obvious twin.
//! `PROPTEST_CASES` sets how many inputs are tried.

use std::{
    collections::{BTreeMap, BTreeSet},
    str,
};

use didbot_budget::Budget;
use percent_encoding::percent_decode_str;
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use serde_json::{Value, json};

const KEYS: &[&str] = &["writes", r"writ\u0065s", "Writes", "writeſ", "repo", "", r#"\"writes"#];
const LEAVES: &[&str] =
    &["null", "true", "-0.5e3", "7", "{}", r#""],[""#, r#""\\""#, r#""\"é\ud83d\ude00""#];
const SPLICES: &[u8] = b"[]{},:\"\\ \n\0u0e-\xff";

fn object(values: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let member = (select(KEYS), values).prop_map(|(key, value)| format!("\"{key}\" :{value}"));
    vec(member, 0..4).prop_map(|members| format!("{{{}}}", members.join(",")))
}

fn array(values: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    vec(values, 0..6).prop_map(|values| format!("[{}]", values.join(", ")))
}

/// `text`, with up to two bytes added, changed or removed.
fn mangled(text: impl Strategy<Value = String>) -> impl Strategy<Value = Vec<u8>> {
    let edits = vec((any::<Index>(), 0..2_usize, vec(select(SPLICES), 0..2)), 0..3);
    (text, edits).prop_map(|(text, edits)| {
        edits.into_iter().fold(text.into_bytes(), |body, (at, cut, new)| {
            let at = at.index(body.len() + 1);
            [&body[..at], &new, body.get(at + cut..).unwrap_or_default()].concat()
        })
    })
}

/// An object that is often a batch.
fn batch() -> impl Strategy<Value = String> {
    let value = select(LEAVES)
        .prop_map(String::from)
        .prop_recursive(3, 12, 3, |inner| prop_oneof![array(inner.clone()), object(inner)]);
    object(prop_oneof![3 => array(value.clone()), 1 => value])
}

/// How many of an object's keys are `key` in some letter case, repeats included.
fn keys_like(key: &str, text: &str) -> usize {
    let (mut rest, mut depth, mut count) = (text, 0, 0);
    while let Some(next) = rest.chars().next() {
        depth += i32::from("[{".contains(next)) - i32::from("]}".contains(next));
        let mut len = next.len_utf8();
        if next == '"' {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            let string = strings.next().and_then(Result::ok).expect("the text is JSON");
            len = strings.byte_offset();
            let is_key = depth == 1 && rest[len..].trim_start().starts_with(':');
            count += usize::from(is_key && string.to_uppercase() == key.to_uppercase());
        }
        rest = &rest[len..];
    }
    count
}

/// Huge numbers and lone surrogates are JSON, and the PDS takes them, but a tree cannot.
fn is_json_but_no_tree(error: &serde_json::Error) -> bool {
    ["out of range", "surrogate", "end of hex escape"]
        .iter()
        .any(|words| error.to_string().contains(words))
}

/// A budget that reads the collections of records.
fn with_follows() -> Budget {
    let follows = json!({ "collections": ["a.b.follow"], "perDay": 1, "burst": 1 });
    serde_json::from_value(json!({ "buckets": { "follows": follows } })).expect("a sound budget")
}

/// The ways to write a key, and whether each is `collection` to some parser or to all.
const COLLECTION_KEYS: &[(&str, Option<bool>)] = &[
    ("collection", Some(true)),
    ("collection", Some(true)),
    (r"c\u006Fllection", Some(true)),
    ("Collection", Some(false)),
    ("collectıon", Some(false)),
    ("collections", None),
    ("$type", None),
    ("record", None),
];
/// The ways to write a value, and the collection that each is for certain.
const COLLECTION_VALUES: &[(&str, Option<&str>)] = &[
    (r#""a.b.follow""#, Some("a.b.follow")),
    (r#""\u0061\u002eb.follow""#, Some("a.b.follow")),
    (r#""A.B.Follow""#, Some("A.B.Follow")),
    (r#""a.b.post""#, Some("a.b.post")),
    (r#""a.b.follow ""#, None),
    (r#""a.b.follow/x""#, None),
    (r#""a.b.follow\u0000""#, None),
    (r#"["a.b.follow"]"#, None),
    (r#"{"collection": "a.b.post"}"#, None),
    ("null", None),
];

/// A record's text, with its collection if it has one. `Err` means that parsers may differ on it.
fn record() -> impl Strategy<Value = (String, Result<Option<&'static str>, ()>)> {
    vec((select(COLLECTION_KEYS), select(COLLECTION_VALUES)), 0..3).prop_map(|members| {
        let text = members.iter().map(|((key, _), (value, _))| format!("\"{key}\"\t: {value}"));
        let found =
            members.iter().filter_map(|((_, is_exact), (_, name))| Some(((*is_exact)?, *name)));
        let collection = match Vec::from_iter(found)[..] {
            [] => Ok(None),
            [(true, Some(name))] => Ok(Some(name)),
            _ => Err(()),
        };
        (format!("{{{}}}", Vec::from_iter(text).join(",")), collection)
    })
}

const METHODS: &[&str] = &["POST", "GET", "HEAD"];
const LITERALS: &[&str] = &["a", "B", "%61", "xrpc", "", "{}", "{}", "{}"];
const SEGMENTS: &[&str] = &[
    "a",
    "A",
    "%41",
    "b",
    "a%2Fb",
    "%",
    "%ff",
    "é",
    "",
    "XRPC",
    "com.atproto.repo.putRecord",
    "COM.atproto.repo%2EputRecord",
    "com.atproto.repo.putRecords",
];

/// A method and a pattern, whose scopes are named for their positions.
fn route() -> impl Strategy<Value = (&'static str, String)> {
    let pattern = vec(select(LITERALS), 1..4).prop_map(|segments| {
        let named = (1..).zip(segments).map(|(at, it)| it.replace("{}", &format!("{{{at}}}")));
        named.flat_map(|segment| ["/".into(), segment]).collect()
    });
    (select(METHODS), pattern)
}

fn decoded(path: &str) -> Vec<Vec<u8>> {
    let segments = path.strip_suffix('/').unwrap_or(path).split('/');
    segments.map(|segment| percent_decode_str(segment).collect()).collect()
}

type Found = (String, BTreeMap<usize, Vec<u8>>);

/// The best of the routes whose patterns fit a request, and which of its segments are scopes.
fn best_fit(
    routes: &[(&str, String)],
    (method, path): (&str, &str),
    is_exact: bool,
) -> Option<(usize, Vec<bool>)> {
    let split = |path: &str| match is_exact {
        true => Vec::from_iter(path.split('/').map(Vec::from)),
        false => Vec::from_iter(decoded(path).iter().map(|segment| segment.to_ascii_lowercase())),
    };
    let path = split(path);
    let fitting = routes.iter().enumerate().filter_map(|(name, (theirs, pattern))| {
        let pattern = split(pattern);
        let is_scope = Vec::from_iter(pattern.iter().map(|segment| segment.starts_with(b"{")));
        let is_empty_end = |at: usize| is_exact && at + 1 == path.len() && path[at].is_empty();
        let fits_at = |at| if is_scope[at] { !is_empty_end(at) } else { pattern[at] == path[at] };
        let fits = (method == *theirs || (method, *theirs) == ("HEAD", "GET"))
            && pattern.len() == path.len()
            && (0..path.len()).all(fits_at);
        // The earliest literal wins, and then the request's own method.
        fits.then_some((is_scope, method != *theirs, name))
    });
    fitting.min().map(|(is_scope, _, name)| (name, is_scope))
}

/// The name and scopes of a request's route, found by trying every route.
fn slow_route(routes: &[(&str, String)], method: &str, path: &str) -> Option<Found> {
    let is = |path: &str, back, text: &[u8]| {
        decoded(path)
            .iter()
            .nth_back(back)
            .is_some_and(|segment| segment.eq_ignore_ascii_case(text))
    };
    let is_xrpc = |(name, _): &(usize, _)| is(&routes[*name].1, 1, b"xrpc");
    let [exact, lenient] = [true, false].map(|is_exact| best_fit(routes, (method, path), is_exact));
    let declared = lenient.clone().filter(is_xrpc).or(exact).or(lenient);

    let is_at_root = is(path, 1, b"xrpc") && decoded(path).len() == 3;
    let is_built_in = method == "POST" && is(path, 0, b"com.atproto.repo.putRecord");
    if is_built_in && (is_at_root || declared.as_ref().is_none_or(is_xrpc)) {
        return Some(("putRecord".into(), BTreeMap::new()));
    }
    declared.map(|(name, is_scope)| {
        let scopes = decoded(path).into_iter().enumerate().filter(|&(at, _)| is_scope[at]);
        (name.to_string(), scopes.collect())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_batch_costs_the_writes_that_a_json_tree_holds(body in mangled(batch())) {
        let budget = Budget::builder().build()?;
        let call = budget.price("POST", "/xrpc/com.atproto.repo.applyWrites", &body);
        let ops = call.ok().and_then(|call| call?.ops());

        match serde_json::from_slice::<Value>(&body) {
            Ok(tree) => {
                let is_certain = keys_like("writes", str::from_utf8(&body)?) == 1;
                let writes = tree["writes"].as_array().filter(|_| is_certain);
                prop_assert_eq!(ops, writes.map(|writes| writes.len().max(1) as u32));
            }
            Err(error) => prop_assert!(ops.is_none() || is_json_but_no_tree(&error)),
        }
    }

    #[test]
    fn a_record_is_counted_in_its_collection_or_else_refused(
        records in vec(record(), 0..4),
        bom in select(&["", "\u{feff}", " \r\n"][..]),
    ) {
        let budget = with_follows();
        let texts = Vec::from_iter(records.iter().map(|record| record.0.as_str()));
        let batch = format!(r#"{{"collection": "x.y.z", "writes": [{}]}}"#, texts.join(","));
        let singles = records.chunks(1).map(|one| ("putRecord", &one[0].0, one));

        for (method, body, records) in singles.chain([("applyWrites", &batch, &records[..])]) {
            let expected = records.iter().try_fold(BTreeMap::new(), |mut counts, (_, name)| {
                if let Some(name) = name.ok()? {
                    *counts.entry(name).or_default() += 1;
                }
                Some(counts)
            });
            let (path, body) = (format!("/xrpc/com.atproto.repo.{method}"), format!("{bom}{body}"));
            let call = budget.price("POST", &path, body.as_bytes()).ok().flatten();
            prop_assert_eq!(call.as_ref().map(|call| call.collections().collect()), expected, "{}", body);
        }
    }

    #[test]
    fn a_mangled_record_is_in_the_collection_that_a_json_tree_holds(
        record in mangled(record().prop_map(|(text, _)| text)),
    ) {
        let budget = with_follows();
        let collections = |method, body: &[u8]| {
            let call = budget.price("POST", &format!("/xrpc/com.atproto.repo.{method}"), body).ok()??;
            Some(Vec::from_iter(call.collections().map(|(name, ops)| (name.to_owned(), ops))))
        };
        let tree = match serde_json::from_slice::<Value>(&record) {
            Ok(tree) => tree,
            Err(error) => {
                prop_assert!(collections("putRecord", &record).is_none() || is_json_but_no_tree(&error));
                return Ok(());
            }
        };
        let is_plain = |name: &&str| {
            !name.is_empty() && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        let expected = |ops| match keys_like("collection", str::from_utf8(&record).ok()?) {
            0 if tree.is_object() => Some(Vec::new()),
            1 => Some(vec![(tree["collection"].as_str().filter(is_plain)?.to_owned(), ops)]),
            _ => None,
        };
        let twice = [br#"{"writes":["#, &*record, b",", &record, b"]}"].concat();
        prop_assert_eq!(collections("putRecord", &record), expected(1));
        prop_assert_eq!(collections("applyWrites", &twice), expected(2));
    }

    #[test]
    fn a_request_gets_the_route_that_trying_every_route_finds(
        routes in vec(route(), 0..8),
        requests in vec((select(METHODS), vec(select(SEGMENTS), 0..5)), 20),
    ) {
        let told = routes.iter().enumerate().map(|(name, (method, path))| {
            (name.to_string(), json!({ "method": method, "path": path }))
        });
        let budget = serde_json::from_value::<Budget>(json!({ "routes": Value::from_iter(told), "unlisted": "free" }));
        let shapes = routes.iter().map(|(method, path)| (method, decoded(&path.to_lowercase())));
        prop_assert_eq!(budget.is_ok(), BTreeSet::from_iter(shapes).len() == routes.len());
        let Ok(budget) = budget else { return Ok(()) };

        for (method, segments) in requests {
            let path = format!("/{}", segments.join("/"));
            let found = budget.route(method, &path).map(|call| {
                let scopes = (0..5).filter_map(|at| Some((at, call.scope(&at.to_string())?.to_vec())));
                (call.name().to_owned(), scopes.collect())
            });
            prop_assert_eq!(found, slow_route(&routes, method, &path), "{} {}", method, path);
        }
    }
}
