//! Mangled tokens, headers and keys. `PROPTEST_CASES` sets how many are tried.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};
use serde_json::Value;

use super::*;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_edit_of_a_token_names_an_account(at in 0..140_usize, cut in 0..3_usize, new in "[\\w.=+/ é-]{0,3}") {
        let token = token(ACCESS, ALICE, hs256);
        let at = at.min(token.len());
        let mut edited = token.clone();
        edited.replace_range(at..token.len().min(at + cut), &new);
        prop_assert_eq!(account_at(0.0, &edited).is_some(), edited == token);
    }

    #[test]
    fn a_signed_token_names_the_account_that_plain_json_finds(
        claims in r#"\{("(sub|s\\u0075b|exp|cnf|x)":("did:[a-z]\\u0041"|"did:a"|"a"|1|1e999|null|\[\]|\{\}),){0,3}"y":0\}"#,
    ) {
        if let Some(account) = account_at(0.0, &token(ACCESS, &claims, hs256)) {
            let claims = claims.replace("1e999", "1");
            let claims: serde_json::Value = serde_json::from_str(&claims).unwrap();
            prop_assert_eq!(claims["sub"].as_str(), Some(&*account));
        }
    }

    #[test]
    fn a_header_gives_a_token_only_as_a_scheme_a_space_and_that_token(
        header in proptest::string::bytes_regex(r"(?i-u)[ \t]?(bearer|dpop|basic|)[ \t]{0,2}[a. \x80-\xff]{0,4}").unwrap(),
    ) {
        let (head, ()) = http::Request::get("/").header(AUTHORIZATION, &*header).body(())?.into_parts();
        let expected = match header.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] {
            [scheme, token] => match &*scheme.to_ascii_lowercase() {
                b"bearer" => Some(Scheme::Bearer).zip(str::from_utf8(token).ok()),
                b"dpop" => Some(Scheme::Dpop).zip(str::from_utf8(token).ok()),
                _ => None,
            },
            _ => None,
        };
        prop_assert_eq!(credentials(&head).ok(), expected);
    }

    #[test]
    fn a_signed_token_of_mangled_json_is_good_only_if_plain_json_says_so(
        edits in vec((0..2_usize, any::<Index>(), 0..3_usize, r#"[\[\]{}",:\\ a0eé-]{0,2}"#), 0..3),
    ) {
        let mut parts = [ACCESS, ALICE].map(|part| Vec::from_iter(part.chars()));
        for (part, at, cut, new) in edits {
            let (len, at) = (parts[part].len(), at.index(parts[part].len()));
            parts[part].splice(at..len.min(at + cut), new.chars());
        }
        let [header, claims] = parts.map(String::from_iter);
        let [plain_header, plain] =
            [&header, &claims].map(|part| serde_json::from_str::<Value>(part).unwrap_or_default());
        let is_good = plain_header["typ"] == "at+jwt"
            && plain_header["alg"] == "HS256"
            && plain.get("exp").is_none_or(|exp| exp.as_f64() > Some(500.0));
        let expected = plain["sub"].as_str().filter(|sub| is_good && sub.starts_with("did:"));
        let expected = expected.filter(|sub| sub.parse::<Account>().is_ok());
        let account = account_at(500.0, &token(&header, &claims, hs256));
        prop_assert_eq!(account.as_deref(), expected, "{} {}", header, claims);
    }

    #[test]
    fn no_key_in_a_document_verifies_a_signature_that_it_did_not_make(
        prefix in select(&[K256, &[0x80, 0x24], &[]][..]),
        (tag, point) in (2..5_u8, vec(any::<u8>(), 31..34)),
        signature in vec(select(&[0_u8, 1, 0x7f, 0xff][..]), 63..66),
        alg in "ES256K?",
    ) {
        let document = document("Multikey", prefix, &[&[tag], &*point].concat());
        let token = token(&json!({ "alg": alg }).to_string(), ALICE, |_| signature.clone());
        let mut buffer = Vec::new();
        let jwt = Jwt::parse(&token, &mut buffer).unwrap();
        prop_assert!(!PublicKey::from_document("did:plc:a", &document).is_some_and(|key| key.has_signed(&jwt)));
    }
}
