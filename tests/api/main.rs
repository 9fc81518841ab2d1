//! Rewrites the listings of the public API beside this file. CI fails if that changes them.

use std::{error::Error, fs, path::Path};

#[path = "../e2e/harness/cargo.rs"]
#[expect(unreachable_pub, reason = "it is the test harness's too")]
mod cargo;

const CRATES: [&str; 4] = ["didbot-budget", "didbot-config", "didbot-pace", "didbot-serve"];

fn main() -> Result<(), Box<dyn Error>> {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    let target = tests.join("../target");
    // The whole workspace, because its dependencies have been built with those features already.
    let status = cargo::cargo()
        .args(["doc", "--quiet", "--workspace", "--lib", "--no-deps", "--all-features"])
        .env("CARGO_TARGET_DIR", &target)
        .env("RUSTDOC", tests.join("api/unstable-rustdoc"))
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .status()?;
    if !status.success() {
        return Err("rustdoc failed".into());
    }
    for name in CRATES {
        let json = target.join(format!("doc/{}.json", name.replace('-', "_")));
        let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
        fs::write(tests.join(format!("api/{name}.txt")), api.to_string())?;
    }
    Ok(())
}
