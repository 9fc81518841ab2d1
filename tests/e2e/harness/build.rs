use std::{collections::BTreeMap, path::PathBuf, sync::LazyLock};

use serde_json::Value;

use super::cargo::cargo;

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
