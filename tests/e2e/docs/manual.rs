//! What the manual prints, other than Rust, which is compiled as doctests.

use std::{fs, path::PathBuf};

use didbot_serve::write_meter::{Budget, Config, WriteMeter};
use serde_json::Value;

use crate::harness::app::{App, batch, write};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir("../docs").unwrap().map(|entry| entry.unwrap().path());
    let docs = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let read = |path| fs::read_to_string(&path).map(|text| (path, text)).unwrap();
    docs.chain(["../CHANGELOG.md".into(), "../README.md".into()]).map(read).collect()
}

/// The code blocks of one language, of which there must be some.
fn blocks(language: &str) -> Vec<String> {
    let of_page = |(_, text): (_, String)| {
        let blocks = text.split("```").skip(1).step_by(2);
        let bodies = blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
        Vec::from_iter(bodies.map(String::from))
    };
    let blocks = Vec::from_iter(pages().into_iter().flat_map(of_page));
    assert!(!blocks.is_empty());
    blocks
}

#[test]
fn every_config_passes_the_startup_checks() {
    for block in blocks("toml") {
        let (code, output) = crate::proxy::check::run(&["check", "didbot.toml"], &block);
        assert_eq!(code, 0, "{block}\n{output}");
    }
}

#[test]
fn the_readme_gives_the_true_defaults() {
    let told = |config: Config| {
        let budget = WriteMeter::new(&config).unwrap().default_budget();
        [budget.ops(), budget.bytes()]
    };
    let shown = blocks("toml").into_iter().rfind(|block| block.contains("these are the defaults"));
    assert_eq!(told(shown.unwrap().parse().unwrap()), told(Config::default()));
}

#[test]
fn every_config_key_is_in_a_table() {
    let config = "accounts.a = {}\nplans.a = {}\nbuckets.a = {}\nroutes.a = {}\naddresses = {}\n\
                  windows.a = { limit = 1, routes = [] }\n[store]";
    let sections = serde_json::to_value(config.parse::<Config>().unwrap()).unwrap();
    let manual = String::from_iter(pages().into_iter().map(|(_, text)| text));
    for (name, section) in sections.as_object().unwrap() {
        for key in section.get("a").unwrap_or(section).as_object().unwrap().keys() {
            assert!(manual.contains(&format!("\n| `{key}` |")), "{name}.{key}");
        }
    }
}

#[test]
fn every_budget_is_read_whole() {
    for block in blocks("json") {
        let budget: Budget = serde_json::from_str(&block).unwrap();
        assert_eq!(serde_json::to_value(budget).unwrap(), block.parse::<Value>().unwrap());
    }
}

#[tokio::test]
async fn the_readme_shows_a_true_refusal() {
    let app = App::new("");
    for _ in 0..5 {
        assert_eq!(app.send(write("applyWrites"), batch(200)).await.status, 200);
    }
    let answer = app.send(write("createRecord"), "{}").await;
    let shown = blocks("http").pop().unwrap();
    let (head, body) = shown.trim().split_once("\n\n").unwrap();
    assert_eq!(answer.body, body);
    for (name, value) in head.lines().skip(1).map(|line| line.split_once(": ").unwrap()) {
        assert_eq!(answer.header(name), Some(value));
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading
            .replace(|letter: char| !letter.is_alphanumeric() && !" -_".contains(letter), "");
        kept.trim().to_lowercase().replace(' ', "-")
    };
    for (page, text) in pages() {
        let links = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{page:?}: {link}");
            if !heading.is_empty() {
                let text = fs::read_to_string(target).unwrap();
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                assert!(headings.any(|line| anchor(line) == heading), "{page:?}: {link}");
            }
        }
    }
}
