use std::{collections::BTreeMap, env, path::PathBuf, process::Command, sync::LazyLock};

use serde_json::Value;

/// The path of one of the workspace's programs or examples, freshly built.
pub fn built(name: &str) -> PathBuf {
    static PROGRAMS: LazyLock<BTreeMap<String, PathBuf>> = LazyLock::new(build_all);
    PROGRAMS.get(name).unwrap_or_else(|| panic!("the workspace has no program {name}")).clone()
}

fn build_all() -> BTreeMap<String, PathBuf> {
    let args = ["build", "--workspace", "--bins", "--examples", "--message-format=json"];
    let output = cargo().args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let program = |message: Value| {
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    messages.map(Result::unwrap).filter_map(program).collect()
}

/// Cargo, without what it set for this program. Some build scripts watch that, and would be run again.
fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    let is_ours =
        |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for name in env::vars().map(|(name, _)| name).filter(is_ours) {
        cargo.env_remove(name);
    }
    cargo
}
