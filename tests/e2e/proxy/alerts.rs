//! The Prometheus alert rules.

use std::process::Command;

use super::{
    status::{ADMIN, page},
    *,
};

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_rules_and_each_fires_when_it_should() {
    let check = ["check", "rules", "--lint-fatal", "../config/alerts.yml"];
    for args in [&check[..], &["test", "rules", "e2e/proxy/alerts-test.yml"]] {
        let output = Command::new("promtool").args(args).output().expect("promtool is on PATH");
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success(), "{printed}");
    }
}

#[tokio::test]
async fn the_proxy_exports_every_metric_and_label_that_the_rules_use() {
    let proxy = in_front_of(echo(), ADMIN).await;
    let metrics = page(&proxy, "/metrics").await;

    let words =
        include_str!("../../../config/alerts.yml").split([' ', '\n', '(', '{', '}', '[', ',']);
    let used = |word: &&str| {
        word.starts_with("didbot_") || word.contains("=\"") && !word.starts_with("job")
    };
    let used = Vec::from_iter(words.filter(used));
    assert!(used.len() > 10);
    for word in used {
        assert!(metrics.contains(word), "{word} is not in:\n{metrics}");
    }
}
