//! The configs of release 0.1.1. Its Rust is compiled as doctests, from the same file.

use crate::proxy::check::run;

#[test]
fn every_config_of_the_released_manual_passes_the_startup_checks() {
    let blocks = include_str!("../../fixtures/manual-0.1.1.md").split("```toml\n").skip(1);
    let configs = Vec::from_iter(blocks.map(|block| block.split_once("```").unwrap().0));
    assert_eq!(configs.len(), 35);
    for config in configs {
        let (code, output) = run(&["check", "didbot.toml"], config);
        assert_eq!(code, 0, "{config}\n{output}");
    }
}
