//! Finds a request's route by its method and path.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use smallvec::SmallVec;

use crate::pattern::{Parameter, Segment, decode, segments};

/// The names of the five built-in routes.
pub const BUILT_IN_ROUTES: [&str; 5] =
    ["createRecord", "putRecord", "deleteRecord", "uploadBlob", "applyWrites"];

/// Where a meter tells its budget.
pub const BUDGET_PATH: &str = "/xrpc/_budget";

/// The method of a route that matches every method.
pub(crate) const ANY_METHOD: &str = "ANY";

const BUILT_IN_PREFIX: &[u8] = b"com.atproto.repo.";

/// The form in which a lenient server compares segments.
fn fold(segment: &str) -> SmallVec<[u8; 64]> {
    let mut folded = SmallVec::from_slice(&decode(segment));
    folded.make_ascii_lowercase();
    folded
}

/// Whether the last segment but one is `xrpc`.
pub(crate) fn is_xrpc(path: &str) -> bool {
    segments(path).nth_back(1).is_some_and(|segment| *fold(segment) == *b"xrpc")
}

/// Whether it ends in `xrpc/` and what may be a method's name, such as `com.example.doThing`.
pub(crate) fn is_xrpc_method(path: &str) -> bool {
    let dots = |name: Cow<'_, [u8]>| name.iter().filter(|&&byte| byte == b'.').count();
    is_xrpc(path) && segments(path).next_back().map(decode).map_or(0, dots) >= 2
}

/// Whether `path` ends in [`BUDGET_PATH`], however it is spelled.
pub fn is_budget_path(path: &str) -> bool {
    let last = segments(path).next_back().map(decode);
    last.is_some_and(|last| last.eq_ignore_ascii_case(b"_budget")) && is_xrpc(path)
}

/// The index in [`BUILT_IN_ROUTES`] of the route that the path's last segment names.
pub(crate) fn built_in(method: &str, path: &str) -> Option<usize> {
    if method != "POST" {
        return None;
    }
    let usual = path.strip_prefix("/xrpc/com.atproto.repo.");
    if let Some(index) = BUILT_IN_ROUTES.iter().position(|route| Some(*route) == usual) {
        return Some(index);
    }
    let last = decode(segments(path).next_back()?);
    let (prefix, name) = last.split_at_checked(BUILT_IN_PREFIX.len())?;
    let index =
        BUILT_IN_ROUTES.iter().position(|route| name.eq_ignore_ascii_case(route.as_bytes()));
    index.filter(|_| prefix.eq_ignore_ascii_case(BUILT_IN_PREFIX))
}

/// The declared routes, by their patterns.
///
/// axum compares paths exactly, while other servers ignore letter case, percent-encoding and a
/// trailing slash. A request must be charged under both, so there is a tree for each.
#[derive(Debug, Default)]
pub(crate) struct Paths {
    exact: Node,
    lenient: Node,
    /// The routes whose last segment but one is the literal `xrpc`.
    xrpc_routes: BTreeSet<usize>,
}

impl Paths {
    /// Adds a route, and returns an earlier one that a lenient server could not tell from it.
    ///
    /// A free route must be spelled exactly, since axum may send another spelling to another handler.
    pub(crate) fn insert(
        &mut self,
        method: &str,
        pattern: &[Segment],
        route: usize,
        is_free: bool,
    ) -> Option<usize> {
        let trimmed = match pattern {
            [rest @ .., Segment::Literal(last)] if last.is_empty() => rest,
            _ => pattern,
        };
        if matches!(trimmed, [.., Segment::Literal(text), _] if *fold(text) == *b"xrpc") {
            self.xrpc_routes.insert(route);
        }
        let method = method.to_ascii_uppercase();
        let exact = self.exact.at(pattern, |text| text.as_bytes().into());
        let twin = exact.methods.insert(method.clone(), route);
        if is_free && !self.is_xrpc_route(route) {
            return twin;
        }
        let lenient = self.lenient.at(trimmed, |text| fold(text).into_boxed_slice());
        lenient.methods.insert(method, route).or(twin)
    }

    pub(crate) fn find(&self, method: &str, path: &str) -> Option<usize> {
        let trimmed = path.strip_suffix('/').unwrap_or(path);
        let exact = || self.exact.find(method, Some(path), true);
        let lenient = || self.lenient.find(method, Some(trimmed), false);
        // To axum, another spelling of one route's literal is another route's parameter. To an
        // XRPC server, another spelling of a method's name is still that method.
        if is_xrpc(path) {
            let lenient = lenient();
            lenient.filter(|&route| self.is_xrpc_route(route)).or_else(exact).or(lenient)
        } else {
            exact().or_else(lenient)
        }
    }

    pub(crate) fn is_xrpc_route(&self, route: usize) -> bool {
        self.xrpc_routes.contains(&route)
    }
}

/// The patterns that begin with the same segments.
#[derive(Debug, Default)]
struct Node {
    literals: BTreeMap<Box<[u8]>, Node>,
    parameters: BTreeMap<Shape, Node>,
    methods: BTreeMap<String, usize>,
}

/// A parameter without its name. Shapes sort in the order in which axum tries them.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    /// The longest prefix first, then `{name}` before `{*name}`, then the longest suffix.
    rank: (Reverse<usize>, bool, Reverse<usize>),
    prefix: Box<[u8]>,
    suffix: Box<[u8]>,
    is_rest: bool,
}

impl Node {
    /// The node at the end of `pattern`, whose text is stored as `spell` spells it.
    fn at(&mut self, pattern: &[Segment], spell: fn(&str) -> Box<[u8]>) -> &mut Self {
        pattern.iter().fold(self, |node, segment| match segment {
            Segment::Literal(text) => node.literals.entry(spell(text)).or_default(),
            Segment::Parameter(Parameter { prefix, suffix, is_rest, .. }) => {
                let (prefix, suffix, is_rest) = (spell(prefix), spell(suffix), *is_rest);
                let rank = (Reverse(prefix.len()), is_rest, Reverse(suffix.len()));
                node.parameters.entry(Shape { rank, prefix, suffix, is_rest }).or_default()
            }
        })
    }

    /// The route for the rest of a path, which is `None` once its last segment has been matched.
    fn find(&self, method: &str, path: Option<&str>, is_exact: bool) -> Option<usize> {
        let Some(path) = path else {
            // Servers answer HEAD by running the GET handler.
            let get = || self.methods.get("GET").filter(|_| method == "HEAD");
            return self
                .methods
                .get(method)
                .or_else(get)
                .or_else(|| self.methods.get(ANY_METHOD))
                .copied();
        };
        let (segment, rest) =
            path.split_once('/').map_or((path, None), |(first, rest)| (first, Some(rest)));
        let folded = (!is_exact).then(|| fold(segment));
        let segment = folded.as_deref().unwrap_or(segment.as_bytes());

        let by_parameter = |(shape, node): (&Shape, &Node)| {
            let value = segment.strip_prefix(&*shape.prefix)?.strip_suffix(&*shape.suffix)?;
            // axum lets a parameter be empty only if a slash comes right after it.
            let may_be_empty = shape.suffix.is_empty()
                && (rest.is_some() || (!is_exact && shape.prefix.is_empty() && !shape.is_rest));
            let rest = rest.filter(|_| !shape.is_rest);
            (may_be_empty || !value.is_empty()).then(|| node.find(method, rest, is_exact))?
        };
        let by_literal =
            self.literals.get(segment).and_then(|node| node.find(method, rest, is_exact));
        by_literal.or_else(|| self.parameters.iter().find_map(by_parameter))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pattern;

    fn paths(routes: &[&str]) -> Paths {
        let mut paths = Paths::default();
        for (index, (method, path)) in
            routes.iter().filter_map(|route| route.split_once(' ')).enumerate()
        {
            assert_eq!(paths.insert(method, &pattern::parse(path).unwrap(), index, false), None);
        }
        paths
    }

    #[test]
    fn a_built_in_route_is_known_however_it_is_spelled() {
        for path in [
            "/xrpc/com.atproto.repo.putRecord",
            "/xrpc/com.atproto.repo.putRecord/",
            "/api/v1/XRPC/COM.ATPROTO.REPO.PUTRECORD",
            "/%63om.atproto.repo%2eputRecor%44",
        ] {
            assert_eq!(built_in("POST", path), Some(1), "{path}");
        }
    }

    #[test]
    fn other_requests_are_no_built_in_route() {
        assert_eq!(built_in("GET", "/xrpc/com.atproto.repo.putRecord"), None);
        for path in ["", "/", "/xrpc/com.atproto.sync.putRecord", "/com.atproto.repo.putRecord/x"] {
            assert_eq!(built_in("POST", path), None, "{path}");
        }
    }

    #[test]
    fn the_budget_path_may_be_nested_but_needs_its_xrpc() {
        assert!(is_budget_path(BUDGET_PATH) && is_budget_path("/v1/XRPC/%5fBudget/"));
        assert!(!is_budget_path("/files/_budget") && !is_budget_path("/xrpc/_health"));
    }

    #[test]
    fn a_literal_beats_a_scope_unless_it_leads_nowhere() {
        let paths =
            paths(&["POST /c/{channel}/lines", "post /c/All/lines/", "GET /c/{channel}/pins"]);
        let find = |method, path| paths.find(method, path);
        assert_eq!(find("POST", "/c/7/lines"), Some(0));
        assert_eq!(find("POST", "/C/%61ll/LINES"), Some(1));
        assert_eq!(find("GET", "/c/all/pins/"), Some(2));
        assert_eq!(find("HEAD", "/c/all/pins"), Some(2));
        assert_eq!(find("POST", "/c/all/pins"), None);
        assert_eq!(find("POST", "/c/7/lines/8"), None);
        assert_eq!(find("POST", "/v1/c/7/lines"), None);
    }

    #[test]
    fn another_spelling_of_a_literal_is_a_parameter_unless_it_names_an_xrpc_method() {
        let paths = paths(&["GET /f/all", "GET /f/{name}", "GET /xrpc/a.b", "GET /xrpc/{method}"]);
        let found = ["/f/all", "/f/ALL", "/f/%61ll", "/F/ALL", "/xrpc/A.B", "/xrpc/a.c"];
        assert_eq!(found.map(|path| paths.find("GET", path)), [0, 1, 1, 0, 2, 3].map(Some));
    }

    #[test]
    fn a_parameter_whose_value_is_xrpc_changes_nothing() {
        let paths = paths(&["GET /{project}/all", "GET /{project}/{name}"]);
        assert_eq!(paths.find("GET", "/xrpc/ALL"), Some(1));
    }

    #[test]
    fn the_parameter_with_the_most_text_around_it_wins() {
        let paths =
            paths(&["GET /{*r}", "GET /{a}", "GET /{a}.gz", "GET /{a}.tar.gz", "GET /v{a}"]);
        let found = ["/a/b", "/.gz", "/a.gz", "/a.tar.gz", "/v1.gz", "/v"];
        assert_eq!(found.map(|path| paths.find("GET", path)), [0, 1, 2, 3, 4, 1].map(Some));
        assert_eq!(paths.find("GET", "/"), None);
    }
}
