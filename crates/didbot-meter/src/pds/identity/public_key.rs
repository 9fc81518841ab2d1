//! The two kinds of key that the AT Protocol signs with.

use k256::ecdsa::signature::Verifier;
use serde_json::Value;

use super::jwt::Jwt;

#[derive(Clone, Copy)]
pub(super) enum PublicKey {
    K256(k256::ecdsa::VerifyingKey),
    P256(p256::ecdsa::VerifyingKey),
}

impl PublicKey {
    /// The `#atproto` key in the DID document of `did`.
    pub(super) fn from_document(did: &str, document: &Value) -> Option<Self> {
        let method = document["verificationMethod"].as_array()?.iter().find(|method| {
            let id = method["id"].as_str().unwrap_or_default();
            id.strip_prefix(did).unwrap_or(id) == "#atproto"
        })?;
        // Decoding base58 is quadratic. A buffer with room for any real key cuts it short.
        let mut bytes = [0; 128];
        let base58 = method["publicKeyMultibase"].as_str()?.strip_prefix('z')?;
        let len = bs58::decode(base58).onto(&mut bytes).ok()?;

        match (method["type"].as_str()?, &bytes[..len]) {
            ("Multikey", [0xe7, 0x01, point @ ..])
            | ("EcdsaSecp256k1VerificationKey2019", point) => {
                k256::ecdsa::VerifyingKey::from_sec1_bytes(point).ok().map(Self::K256)
            }
            ("Multikey", [0x80, 0x24, point @ ..])
            | ("EcdsaSecp256r1VerificationKey2019", point) => {
                p256::ecdsa::VerifyingKey::from_sec1_bytes(point).ok().map(Self::P256)
            }
            _ => None,
        }
    }

    pub(super) fn has_signed(&self, jwt: &Jwt<'_>) -> bool {
        match (self, &*jwt.header.alg) {
            // The PDS takes either of a signature's two forms; `k256` takes only the low one.
            (Self::K256(key), "ES256K") => k256::ecdsa::Signature::from_slice(jwt.signature)
                .and_then(|signature| key.verify(jwt.signed, &signature.normalize_s()))
                .is_ok(),
            (Self::P256(key), "ES256") => p256::ecdsa::Signature::from_slice(jwt.signature)
                .and_then(|signature| key.verify(jwt.signed, &signature))
                .is_ok(),
            _ => false,
        }
    }
}
