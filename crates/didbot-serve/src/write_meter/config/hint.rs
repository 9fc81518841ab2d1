//! Says what to type in place of the usual slips in a TOML file.
//!
//! A line may hold a secret, so a hint repeats nothing from it but a number.

const CURLY_QUOTES: [char; 8] = ['“', '”', '„', '‘', '’', '‚', '«', '»'];

/// The fix for a `line` of which the reader said `message`. `key` is the key's whole path, if the
/// line is sound TOML.
pub(crate) fn hint(line: &str, key: Option<&str>, message: &str) -> Option<String> {
    let code = line.split('#').next().unwrap_or_default().trim();
    let numbers = || code.split('=').skip(1).filter_map(grouped_number);
    let wants = |kind: &str| message.ends_with(kind);
    let hint = match key {
        None if code.starts_with([';', '/']) => "start a comment with #",
        _ if !message.starts_with("unknown field")
            && let Some(number) = numbers().next() =>
        {
            return Some(format!("write the number as {number}"));
        }
        None if code.contains(CURLY_QUOTES) => {
            r#"type straight quotes, as in "text", not curly ones"#
        }
        None if message.starts_with("invalid unquoted key") => {
            r#"put such a name in quotes, as in [accounts."did:plc:abc"]"#
        }
        None if code.contains(':') && !code.contains('=') => "write key = value, not key: value",
        None if message.starts_with("string values must be quoted") => {
            r#"put text in quotes, as in "8 MiB" or "5m", and write a count in digits alone"#
        }
        Some(_) if message.starts_with("unknown field") && is_header_with_dots(code) => {
            r#"put a name that has dots in quotes, as in [routes."a.b"]"#
        }
        Some(key) if key.ends_with("listen") => {
            r#"write an IP address and a port in quotes, as in "127.0.0.1:3001"; a host name such as localhost is not looked up"#
        }
        Some(key)
            if ["timeout", "period", "keep", "hold"].iter().any(|end| key.ends_with(end))
                && wants("a string") =>
        {
            r#"write a time in quotes with its unit, as in "30s" or "5m""#
        }
        Some(_) if wants("u32") => "write a whole number from 0 to 4_294_967_295, without quotes",
        Some(_) if wants("a boolean") => "write true or false, without quotes",
        Some(_) if wants("a sequence") => r#"write a list, as in ["one", "two"]"#,
        _ => return None,
    };
    Some(hint.into())
}

fn is_header_with_dots(code: &str) -> bool {
    code.starts_with('[') && code.matches('.').count() > 1 && !code.contains(['"', '\''])
}

/// `3_600`, if the value at the start of `text` is `3,600`, `3.600`, `3 600` or `3'600`.
fn grouped_number(text: &str) -> Option<String> {
    let is_separator = |c: char| ",.'’".contains(c) || c.is_whitespace();
    let text = text.trim_start();
    let end = text.find(|c: char| !c.is_ascii_digit() && !is_separator(c));
    let (number, rest) = text.split_at(end.unwrap_or(text.len()));
    // More may follow only in an inline table. Otherwise this is a size or an address.
    if !rest.is_empty() && !rest.starts_with('}') && !number.trim_end().ends_with(',') {
        return None;
    }
    let number = number.trim_end_matches(is_separator);
    let groups = Vec::from_iter(number.split(is_separator));
    let is_grouped = (2..=7).contains(&groups.len())
        && (1..=3).contains(&groups[0].len())
        && groups[1..].iter().all(|group| group.len() == 3);
    is_grouped.then(|| groups.join("_"))
}
