mod fuzz;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use hmac::{Hmac, KeyInit, Mac};
use k256::ecdsa::signature::Signer;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    time::{self, Duration},
};

use super::{public_key::PublicKey, *};

const SECRET: &[u8] = b"the PDS's secret";
const K256: &[u8] = &[0xe7, 0x01];
const ACCESS: &str = r#"{"typ":"at+jwt","alg":"HS256"}"#;
const ALICE: &str = r#"{"sub":"did:plc:alice","exp":1000}"#;

fn token(header: &str, claims: &str, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let signed = format!("{}.{}", BASE64.encode(header), BASE64.encode(claims));
    format!("{signed}.{}", BASE64.encode(sign(signed.as_bytes())))
}

fn hs256(signed: &[u8]) -> Vec<u8> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(SECRET).unwrap();
    mac.chain_update(signed).finalize().into_bytes().to_vec()
}

fn document(kind: &str, prefix: &[u8], point: &[u8]) -> serde_json::Value {
    let multibase = format!("z{}", bs58::encode([prefix, point].concat()).into_string());
    let method = json!({"id": "did:plc:a#atproto", "type": kind, "publicKeyMultibase": multibase});
    json!({ "verificationMethod": [method] })
}

fn account_at(now: f64, token: &str) -> Option<String> {
    let mut buffer = Vec::new();
    let jwt = Jwt::parse(token, &mut buffer)?;
    let account = access::verify(&jwt, now, Scheme::Bearer, &Secret::new(SECRET).unwrap());
    Some(account.ok()?.as_str().into())
}

#[test]
fn an_access_token_names_its_account_until_the_second_it_expires() {
    let token = token(ACCESS, ALICE, hs256);
    assert_eq!(account_at(999.9, &token).unwrap(), "did:plc:alice");
    assert_eq!(account_at(1000.0, &token), None);
}

#[test]
fn an_oauth_tokens_client_is_its_app_and_a_long_one_is_hashed() {
    let app_of = |client_id: &str| {
        let claims = json!({ "sub": "did:plc:alice", "cnf": {}, "client_id": client_id });
        let (token, mut buffer) = (token(ACCESS, &claims.to_string(), hs256), Vec::new());
        let jwt = Jwt::parse(&token, &mut buffer).unwrap();
        let account = access::verify(&jwt, 0.0, Scheme::Dpop, &Secret::new(SECRET).unwrap());
        account.unwrap().scope(APP_SCOPE).unwrap().to_vec()
    };
    assert_eq!(app_of("https://app.example/client.json"), b"https://app.example/client.json");
    let [one, other] = ["1", "2"].map(|end| app_of(&("a".repeat(256) + end)));
    assert!(one != other && one.len() == 64);
}

#[test]
fn a_token_that_could_be_read_two_ways_names_no_account() {
    let twice = r#"{"sub":"did:plc:alice","s\u0075b":"did:plc:bob"}"#;
    assert_eq!(account_at(0.0, &token(ACCESS, twice, hs256)), None);
    let unsigned = r#"{"typ":"at+jwt","alg":"none"}"#;
    assert_eq!(account_at(0.0, &token(unsigned, ALICE, hs256)), None);
}

#[test]
fn a_service_token_verifies_with_its_own_key_and_algorithm_only() {
    let k256 = k256::ecdsa::SigningKey::from_slice(&[7; 32]).unwrap();
    let p256 = p256::ecdsa::SigningKey::from_slice(&[7; 32]).unwrap();
    let key = |kind: &str, prefix: &[u8], point: &[u8]| {
        PublicKey::from_document("did:plc:a", &document(kind, prefix, point)).unwrap()
    };
    let keys = [
        key("Multikey", K256, k256.verifying_key().to_sec1_point(true).as_bytes()),
        key(
            "EcdsaSecp256k1VerificationKey2019",
            &[],
            k256.verifying_key().to_sec1_point(true).as_bytes(),
        ),
        key("Multikey", &[0x80, 0x24], p256.verifying_key().to_sec1_point(true).as_bytes()),
    ];
    let verified = |alg: &str, sign: &dyn Fn(&[u8]) -> Vec<u8>| {
        let (token, mut buffer) =
            (token(&json!({"alg": alg}).to_string(), ALICE, sign), Vec::new());
        let jwt = Jwt::parse(&token, &mut buffer).unwrap();
        keys.map(|key| key.has_signed(&jwt))
    };
    let low = |signed: &[u8]| -> k256::ecdsa::Signature { k256.sign(signed) };
    let high = |signed: &[u8]| {
        let (r, s) = low(signed).split_scalars();
        k256::ecdsa::Signature::from_scalars(r, -s).unwrap().to_bytes().to_vec()
    };
    let by_p256 =
        |signed: &[u8]| Signer::<p256::ecdsa::Signature>::sign(&p256, signed).to_bytes().to_vec();

    assert_eq!(verified("ES256K", &|signed| low(signed).to_bytes().to_vec()), [true, true, false]);
    assert_eq!(verified("ES256K", &high), [true, true, false]);
    assert_eq!(verified("ES256", &by_p256), [false, false, true]);
    assert_eq!(verified("ES256K", &by_p256), [false; 3]);
    assert_eq!(verified("HS256", &hs256), [false; 3]);
}

#[tokio::test]
async fn a_new_key_is_fetched_when_a_signature_fails_but_not_at_once() {
    let signers = [1, 2].map(|byte| k256::ecdsa::SigningKey::from_slice(&[byte; 32]).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
    let documents = signers.clone().map(|signer| {
        document("Multikey", K256, signer.verifying_key().to_sec1_point(true).as_bytes())
    });
    // A PDS that describes the account with its old key, then with its new one, and is then gone.
    tokio::spawn(async move {
        for document in documents {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(stream.read(&mut [0; 1024]).await.unwrap() > 0);
            let response = format!("HTTP/1.0 200 OK\r\n\r\n{}", json!({ "didDoc": document }));
            stream.write_all(response.as_bytes()).await.unwrap();
        }
    });

    let (keys, upstream) = (Keys::default(), Client::new(address, Duration::from_secs(60)));
    let has_signed = async |signer: &k256::ecdsa::SigningKey| {
        let sign = |signed: &[u8]| {
            Signer::<k256::ecdsa::Signature>::sign(signer, signed).to_bytes().to_vec()
        };
        let (token, mut buffer) = (token(r#"{"alg":"ES256K"}"#, ALICE, sign), Vec::new());
        let (jwt, account) =
            (Jwt::parse(&token, &mut buffer).unwrap(), "did:plc:a".parse().unwrap());
        keys.has_signed(&account, &jwt, &Default::default(), &upstream).await.ok()
    };
    // The clock runs in between, or it would jump to the fetch's timeout while a socket is read.
    let skip = async |seconds| {
        time::pause();
        time::advance(Duration::from_secs(seconds)).await;
        time::resume();
    };
    let [old, new] = &signers;

    assert_eq!([has_signed(old).await, has_signed(new).await], [Some(true), Some(false)]);
    skip(5).await;
    assert_eq!([has_signed(new).await, has_signed(old).await], [Some(true), Some(false)]);
    skip(500).await;
    assert_eq!(has_signed(new).await, Some(true));
    skip(100).await;
    assert_eq!(has_signed(new).await, None);
}
