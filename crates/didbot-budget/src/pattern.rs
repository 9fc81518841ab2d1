//! A route's path pattern, in axum's syntax: `/files/{name}`, `/img/{id}.png` or `/{*rest}`.

use std::{borrow::Cow, mem, str::Split};

use percent_encoding::percent_decode_str;

/// Bounds the depth to which a search for a route recurses.
const MAX_SEGMENTS: usize = 64;

/// What a pattern has between two slashes.
#[derive(Debug)]
pub(crate) enum Segment {
    Literal(String),
    Parameter(Parameter),
}

/// A `{name}` or a `{*name}`, with the literal text around it. Its value is a scope.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// The name of the scope.
    pub name: String,
    /// The position of its segment. The empty segment before the first slash is 0.
    pub(crate) position: usize,
    pub(crate) prefix: String,
    pub(crate) suffix: String,
    /// Whether it takes all of the path that is left, slashes too.
    pub(crate) is_rest: bool,
}

impl Parameter {
    /// Hands `found` its percent-decoded value in a path that its pattern matches.
    pub(crate) fn with_value(&self, path: &str, found: impl FnOnce(&[u8])) {
        let text = match self.is_rest {
            true => path.splitn(self.position + 1, '/').nth(self.position),
            false => segments(path).nth(self.position),
        };
        let text = decode(text.unwrap_or_default());
        let end = text.len().saturating_sub(decode(&self.suffix).len());
        found(text.get(decode(&self.prefix).len()..end).unwrap_or_default());
    }
}

pub(crate) fn decode(segment: &str) -> Cow<'_, [u8]> {
    if segment.contains('%') {
        percent_decode_str(segment).into()
    } else {
        segment.as_bytes().into()
    }
}

/// A path's segments, from the empty one before its first slash, less one trailing slash.
pub(crate) fn segments(path: &str) -> Split<'_, char> {
    path.strip_suffix('/').unwrap_or(path).split('/')
}

/// A pattern's segments, or what is wrong with it. One that is misread would meter nothing.
pub(crate) fn parse(pattern: &str) -> Result<Vec<Segment>, &'static str> {
    if !pattern.starts_with('/') {
        return Err("must start with /");
    } else if pattern.contains(['?', '#']) {
        return Err("must not have a query or a fragment");
    } else if segments(pattern).skip(1).count() > MAX_SEGMENTS {
        return Err("must have at most 64 segments");
    }
    let parsed: Vec<_> = pattern.split('/').enumerate().map(segment).collect::<Result<_, _>>()?;
    let mut names = Vec::new();
    for segment in &parsed {
        let Segment::Parameter(parameter) = segment else { continue };
        if names.contains(&&parameter.name) {
            return Err("must not have the same {name} twice");
        }
        names.push(&parameter.name);
        let is_last = parameter.position + 1 == parsed.len() && parameter.suffix.is_empty();
        if parameter.is_rest && !is_last {
            return Err("must have nothing after its {*name}");
        }
    }
    Ok(parsed)
}

fn segment((position, mut rest): (usize, &str)) -> Result<Segment, &'static str> {
    const BRACE: &str = "must write a parameter as {name} or {*name}, and a brace as {{ or }}";
    if rest.starts_with([':', '*']) {
        return Err("must write a parameter as {name} or {*name}, not as :name or *name");
    }
    let (mut literal, mut parameter) = (String::new(), None);
    while let Some(at) = rest.find(['{', '}']) {
        literal += &rest[..at];
        let (brace, after) = rest[at..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            literal += brace;
            rest = after;
            continue;
        }
        let (inside, after) = after.split_once('}').filter(|_| brace == "{").ok_or(BRACE)?;
        let name = inside.strip_prefix('*').unwrap_or(inside);
        if name.is_empty() || name.contains(['{', '*']) {
            return Err(BRACE);
        } else if parameter.is_some() {
            return Err("must have at most one {name} in a segment");
        }
        let (prefix, is_rest) = (mem::take(&mut literal), name != inside);
        parameter =
            Some(Parameter { name: name.into(), position, prefix, suffix: String::new(), is_rest });
        rest = after;
    }
    literal += rest;
    Ok(match parameter {
        Some(parameter) => Segment::Parameter(Parameter { suffix: literal, ..parameter }),
        None => Segment::Literal(literal),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_that_would_be_misread_is_a_fault() {
        let deepest = "/a".repeat(64);
        for pattern in ["/", "/a/{b}/c:d/{e}/", "/v{*rest}", "/{a}.json", "/{{{a}}}", &deepest] {
            assert_eq!(parse(pattern).err(), None, "{pattern}");
        }
        let misplaced = ["/{*a}/", "/{*a}/b", "/{*a}.png", "/{a}{b}", "/{a}/{*a}"];
        let malformed = ["", "a", "/a?b", "/:id", "/*", "/{}", "/{*}", "/{a", "/a}", "/{a/b}"];
        for pattern in misplaced.into_iter().chain(malformed) {
            assert!(parse(pattern).is_err(), "{pattern}");
        }
        assert!(parse(&(deepest + "/a")).is_err());
    }
}
