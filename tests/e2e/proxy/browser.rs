//! The status page in Chromium, driven over its DevTools protocol as an operator would use it.

use std::{fs, path::Path};

use axum::{Json, extract::RawQuery, routing::get};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{SinkExt, StreamExt};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use super::{journal::write, status::ADMIN, *};
use crate::harness::{
    chromium,
    journal::{HOUR, PastCalls, SECOND},
    program::Process,
};

const MARKUP: &str = "<img src=x onerror=alert(1)>.test";
const IMPORTER: &str = "did:plc:q7n2xk4vd5hw3jb6tzyr2mfa";

struct Browser {
    socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    calls: u64,
    _process: Process,
    _profile: TempDir,
}

impl Browser {
    async fn start() -> Self {
        let profile = TempDir::new().unwrap();
        let mut command = chromium(profile.path());
        command
            .args(["--remote-debugging-port=0", "--hide-scrollbars", "about:blank"])
            .stderr(std::process::Stdio::null());
        let process = Process(command.spawn().expect("chromium is on PATH"));

        let tab = async || {
            let port =
                fs::read_to_string(profile.path().join("profile/DevToolsActivePort")).ok()?;
            let list = format!("http://127.0.0.1:{}/json/list", port.split_once('\n')?.0);
            let tabs: Vec<Value> = client().get(list).send().await.ok()?.json().await.ok()?;
            let tab = tabs.iter().find(|tab| tab["type"] == "page")?;
            Some(tab["webSocketDebuggerUrl"].as_str()?.to_owned())
        };
        until("Chromium has a tab", async || tab().await.is_some()).await;
        let (socket, _) = connect_async(tab().await.unwrap()).await.unwrap();
        Self { socket, calls: 0, _process: process, _profile: profile }
    }

    /// The method's result, which is null if it failed.
    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let call = json!({ "id": self.calls, "method": method, "params": params });
        self.socket.send(call.to_string().into()).await.unwrap();
        loop {
            let message = timeout(Duration::from_secs(60), self.socket.next()).await.unwrap();
            let message: Value =
                serde_json::from_slice(&message.unwrap().unwrap().into_data()).unwrap();
            if message["id"] == self.calls {
                return message["result"].clone();
            }
        }
    }

    async fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({ "expression": expression, "returnByValue": true });
        self.call("Runtime.evaluate", params).await["result"]["value"].clone()
    }

    /// Waits until the page has loaded and has the element.
    async fn text_of(&mut self, selector: &str) -> String {
        let text = format!(
            "document.readyState == 'complete' && document.querySelector('{selector}').innerText"
        );
        until(selector, async || self.evaluate(&text).await.is_string()).await;
        self.evaluate(&text).await.as_str().unwrap().into()
    }

    async fn set_width(&mut self, width: u32) {
        let screen =
            json!({ "width": width, "height": 700, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
    }

    /// Checks that nothing sticks out of the screen or of its card, and that no text became markup.
    async fn assert_fits(&mut self) {
        let overflowing = "[...document.querySelectorAll('html, section')]
            .filter(it => it.scrollWidth > it.clientWidth).map(it => it.innerText)";
        assert_eq!(self.evaluate(overflowing).await, json!([]));
        assert_eq!(self.evaluate("document.images.length").await, 0);
    }

    /// Saves a picture if `DIDBOT_PICTURES` names a folder. The manual's picture is made this way.
    async fn save_picture(&mut self, name: &str) {
        let Some(dir) = std::env::var_os("DIDBOT_PICTURES") else { return };
        let mut clip =
            self.call("Page.getLayoutMetrics", json!({})).await["cssContentSize"].clone();
        clip["scale"] = 1.into();
        let params = json!({ "clip": clip, "captureBeyondViewport": true });
        let picture = self.call("Page.captureScreenshot", params).await;
        let png = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
        fs::write(Path::new(&dir).join(name), png).unwrap();
    }
}

/// A made-up day: three steady bots, and an import in its last hours.
fn write_a_day(dir: &Path) {
    let past = PastCalls::new(dir);
    let bots = [
        ("did:plc:w3kd6ra2lz7ph5ucy4nxe2gt", "weather.example.com", 19),
        ("did:plc:b5tm2zc7yq4fv6sdk3hjr7wn", "transit.example.com", 47),
        ("did:plc:h6ve4pn3xa2gw7ksm5dtc3ly", "photos.example.com", 410),
    ];
    for (bot, (did, handle, seconds)) in (1..).zip(bots) {
        past.name(did, handle);
        let (route, bytes) = if bot == 3 { ("uploadBlob", 900_000) } else { ("createRecord", 400) };
        for n in (0..23 * 3_600 / seconds).filter(|n| n * n / 3 % 11 < 5 + n * seconds / 7_200 % 6)
        {
            past.admit(n * seconds * SECOND + bot, did, route, 1, bytes);
        }
    }
    past.name(IMPORTER, "importer.example.com");
    for n in 0..2_400 {
        past.admit(3 * HOUR - n * 4 * SECOND + 5, IMPORTER, "createRecord", 1, 700);
    }
    for n in 0..140 {
        past.refuse(n * 9 * SECOND + 6, IMPORTER, "daily", 21 * HOUR);
    }
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn an_operator_reads_the_page_and_looks_up_a_complaint_on_a_desk_and_on_a_phone() {
    let dir = TempDir::new().unwrap();
    write_a_day(dir.path());
    let describe = async |RawQuery(query): RawQuery| match query.unwrap().contains("alice") {
        true => Json(json!({ "did": ALICE, "handle": MARKUP })),
        false => Json(json!({})),
    };
    let pds = echo().route("/xrpc/com.atproto.repo.describeRepo", get(describe));
    let config = stock_config(&format!(
        "{ADMIN}\nproxy.state_dir = {:?}
         buckets.relay = {{ shared = true, unit = 'calls', per_hour = 750, burst = 1_500 }}
         windows.daily = {{ unit = 'ops', limit = 3_500, period = '1d' }}
         accounts.'{IMPORTER}'.windows.daily.limit = 2_400",
        dir.path()
    ));
    let proxy = in_front_of(pds, &config).await;
    assert_eq!(write(&proxy, IMPORTER, 1).await, [429]);

    let mut browser = Browser::start().await;
    browser.set_width(1_000).await;
    browser.call("Page.navigate", json!({ "url": proxy.admin_url })).await;
    assert!(browser.text_of("#status").await.contains("It is working"));
    assert!(browser.text_of("#writers").await.contains("100% of daily"));
    assert!(browser.text_of("#accounts").await.contains("daily 141"));
    let bound = "const [line, bars] = ['.shared hr', '.shared .bars'].map(it => document.querySelector(it).getBoundingClientRect());
                 bars.top < line.top && line.bottom < bars.bottom && line.width == bars.width";
    assert_eq!(browser.evaluate(bound).await, true);
    browser.assert_fits().await;
    browser.save_picture("status.png").await;

    assert_eq!(write(&proxy, ALICE, 1).await, [200]);
    until("its handle is known", async || status::page(&proxy, "/").await.contains("onerror"))
        .await;
    browser.set_width(360).await;
    browser.call("Page.navigate", json!({ "url": format!("{}/?again", proxy.admin_url) })).await;
    until("it is shown as text", async || browser.text_of("#writers").await.contains(MARKUP)).await;
    browser.assert_fits().await;
    browser.save_picture("phone.png").await;

    browser.evaluate("document.querySelector('input').focus()").await;
    browser.call("Input.insertText", json!({ "text": "@importer.example.com" })).await;
    browser.evaluate("document.querySelector('button').click()").await;
    let refusals = browser.text_of("#refusals").await;
    assert!(
        refusals.contains("daily: 141 times") && refusals.contains("It had to wait until"),
        "{refusals}"
    );
    let lines = format!("[accounts.\"{IMPORTER}\"]\nwindows.daily.limit = 4_800\n");
    assert_eq!(browser.text_of("pre").await, lines);
    browser.assert_fits().await;
    browser.save_picture("account.png").await;
}
