//! What an operator types or pastes to name an account, and which account the PDS says that is.

use percent_encoding::percent_decode_str;

use super::{client::Client, failure::Failure, queries::Repo};

const MAX_HANDLE_BYTES: usize = 253;

#[derive(Debug, PartialEq)]
pub(crate) enum Name {
    Did(String),
    /// In lower case.
    Handle(String),
    /// Neither, but it may be part of one.
    Fragment(String),
}

impl Name {
    /// Takes a handle or a DID, also with an `@`, in quotes, or in a link to a profile or a post.
    pub(crate) fn from_pasted(pasted: &str) -> Self {
        // Both are ASCII. The Bluesky app puts invisible marks of direction around a handle.
        let is_visible = |letter: &char| letter.is_ascii_graphic() || letter.is_alphanumeric();
        let text = String::from_iter(pasted.chars().filter(is_visible));
        let text = text.trim_matches(['"', '\'', '`', '<', '>', '(', ')', ',', '.']);
        let name = match text.split_once("/profile/") {
            Some((_, rest)) => percent_decode_str(first_segment(rest)).decode_utf8_lossy(),
            None => first_segment(text.split_once("://").map_or(text, |(_, rest)| rest)).into(),
        };
        let name = name.trim_start_matches('@');

        let lower = name.to_lowercase();
        if lower.starts_with("did:plc:") && is_did(&lower) {
            Self::Did(lower)
        } else if is_did(name) {
            Self::Did(name.into())
        } else if is_handle(&lower) {
            Self::Handle(lower)
        } else {
            Self::Fragment(lower)
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        let (Self::Did(text) | Self::Handle(text) | Self::Fragment(text)) = self;
        text
    }

    /// Whether it is a `did:plc` of the wrong length, as one that was cut off is.
    pub(crate) fn is_miscopied_did(did: &str) -> bool {
        did.strip_prefix("did:plc:").is_some_and(|id| id.len() != 24)
    }
}

fn first_segment(path: &str) -> &str {
    path.split(['/', '?', '#']).next().unwrap_or_default()
}

fn is_did(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._:%-".contains(&byte);
    let parts = text.strip_prefix("did:").and_then(|rest| rest.split_once(':'));
    parts.is_some_and(|(_, id)| !id.is_empty()) && text.bytes().all(is_allowed)
}

fn is_handle(text: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    text.len() <= MAX_HANDLE_BYTES && text.contains('.') && text.split('.').all(is_label)
}

pub(crate) enum Lookup {
    Found {
        did: String,
        handle: Option<String>,
    },
    /// It is deactivated or taken down, and the PDS does not tell its DID.
    Inactive,
    NotFound,
}

impl Client {
    /// The account that the PDS hosts under this handle or DID.
    pub(crate) async fn look_up(&self, name: &str) -> Result<Lookup, Failure> {
        Ok(match self.describe_repo(name, None).await? {
            Repo::Active(repo) if repo.did.is_empty() => Lookup::NotFound,
            Repo::Active(repo) => {
                let handle = Some(repo.handle).filter(|handle| handle.len() <= MAX_HANDLE_BYTES);
                Lookup::Found { did: repo.did, handle }
            }
            Repo::Inactive if is_did(name) => Lookup::Found { did: name.into(), handle: None },
            // An account that is moving in is deactivated, but a handle on its own domain resolves.
            Repo::Inactive => match self.resolve_handle(name).await? {
                Some(did) => Lookup::Found { did, handle: Some(name.into()) },
                None => Lookup::Inactive,
            },
            Repo::NotFound => Lookup::NotFound,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_is_found_in_what_people_paste() {
        for pasted in [
            " @Al.Example.com\n",
            "\u{202a}@al.example.com\u{202c}",
            "\u{2066}al.example.com\u{2069}\u{200b}",
            "“al.example.com”,",
            "https://bsky.app/profile/al.example.com",
            "bsky.app/profile/al.example.com/post/3k?ref=x",
            "<https://al.example.com/>",
            "at://al.example.com/app.bsky.feed.post/3k",
        ] {
            assert_eq!(
                Name::from_pasted(pasted),
                Name::Handle("al.example.com".into()),
                "{pasted}"
            );
        }
    }

    #[test]
    fn a_did_is_found_in_what_people_paste() {
        for pasted in [
            "DID:PLC:ABC",
            "\"did:plc:abc\"",
            "https://bsky.app/profile/did%3Aplc%3Aabc#top",
            "at://did:plc:abc/app.bsky.feed.post/3k",
        ] {
            assert_eq!(Name::from_pasted(pasted), Name::Did("did:plc:abc".into()), "{pasted}");
        }
        let with_port = "did:web:Example.com%3A8080";
        assert_eq!(Name::from_pasted(with_port), Name::Did(with_port.into()));
    }

    #[test]
    fn anything_else_is_a_fragment() {
        for (pasted, fragment) in [("@User2", "user2"), ("did:plc:", "did:plc:"), ("é.x", "é.x")]
        {
            assert_eq!(Name::from_pasted(pasted), Name::Fragment(fragment.into()));
        }
    }
}
