//! Prometheus sees no increase in a series' first sample, so none may first appear with an event.

use std::collections::BTreeMap;

use super::*;
use crate::harness::program::free_port;

/// The value of each series.
async fn scrape(proxy: &Program) -> BTreeMap<String, String> {
    let response = client().get(format!("{}/metrics", proxy.admin_url)).send().await.unwrap();
    let text = response.text().await.unwrap();
    let samples =
        text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
    samples.map(|(series, value)| (series.into(), value.into())).collect()
}

#[tokio::test]
async fn every_series_is_there_before_the_first_request_and_each_counter_starts_at_0() {
    for mode in ["enforce", "shadow"] {
        let config = init::recommended(mode).replace("limit = 10\n", "limit = 1\n");
        let proxy = in_front_of(echo(), &config).await;
        let pds_down = Program::serve(&config, &format!("http://127.0.0.1:{}", free_port()));
        for (proxy, least_changed) in [(&proxy, 10), (&pds_down, 6)] {
            let before = scrape(proxy).await;
            for (series, value) in &before {
                assert!(!series.contains("_total") || value == "0", "{series} {value}");
            }

            let handle =
                || post(proxy, "/xrpc/com.atproto.identity.updateHandle", ALICE).body("{}");
            for request in [
                handle(),
                handle(),
                post(proxy, APPLY, ALICE).body("not JSON"),
                post(proxy, CREATE, ALICE).body(vec![0; 1_000_001]),
                post(proxy, CREATE, ALICE).header("content-encoding", "zstd").body("{}"),
                post(proxy, UPLOAD, ALICE).body("blob"),
                client().post(format!("{}{CREATE}", proxy.url)),
            ] {
                request.send().await.unwrap();
            }

            let after = scrape(proxy).await;
            assert_eq!(Vec::from_iter(after.keys()), Vec::from_iter(before.keys()));
            let changed = after.iter().filter(|&(series, value)| &before[series] != value).count();
            assert!(changed >= least_changed, "{mode}: {changed}");
        }
    }
}
