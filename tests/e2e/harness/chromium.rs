//! Runs Chromium.

use std::{fs, path::Path, process::Command, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpStream, time::timeout};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use super::process::Process;
use crate::proxy::{client, until};

/// A headless Chromium that reaches only loopback. It runs in `dir`, and keeps its profile there.
pub fn chromium(dir: &Path) -> Command {
    let mut command = Command::new("chromium");
    command
        .args(["--headless", "--disable-gpu", "--user-data-dir=profile"])
        .args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
        // It does not start as root with its sandbox on.
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .current_dir(dir);
    command
}

/// A Chromium with one tab, driven over its DevTools protocol.
pub struct Browser {
    socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
    calls: u64,
    _process: Process,
    _profile: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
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
    pub async fn call(&mut self, method: &str, params: Value) -> Value {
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

    pub async fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({ "expression": expression, "returnByValue": true });
        self.call("Runtime.evaluate", params).await["result"]["value"].clone()
    }

    /// Waits until the page has loaded and has the element.
    pub async fn text_of(&mut self, selector: &str) -> String {
        let text = format!(
            "document.readyState == 'complete' && document.querySelector('{selector}').innerText"
        );
        until(selector, async || self.evaluate(&text).await.is_string()).await;
        self.evaluate(&text).await.as_str().unwrap().into()
    }

    /// Returns once the new page has taken the old one's place.
    pub async fn open(&mut self, url: &str) {
        self.leave(&format!("location.assign({})", json!(url))).await;
    }

    /// Runs `script`, which leads to another page, and waits for that page.
    pub async fn leave(&mut self, script: &str) {
        self.evaluate(&format!("window.isOld = true; {script}")).await;
        let has_loaded = "!window.isOld && document.readyState == 'complete'";
        until(script, async || self.evaluate(has_loaded).await == true).await;
    }

    /// Types into the page's one field, in place of what it holds.
    pub async fn type_in(&mut self, text: &str) {
        self.evaluate(
            "{ const field = document.querySelector('input'); field.focus(); field.select() }",
        )
        .await;
        self.call("Input.insertText", json!({ "text": text })).await;
    }

    pub async fn assert_says(&mut self, selector: &str, words: &str) {
        let text = self.text_of(selector).await;
        assert!(text.contains(words), "{selector} lacks {words:?}:\n{text}");
    }

    pub async fn set_width(&mut self, width: u32) {
        let screen =
            json!({ "width": width, "height": 700, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
    }

    /// Checks that nothing sticks out of the screen or of its card, and that no text became markup.
    pub async fn assert_fits(&mut self) {
        let overflowing = "[...document.querySelectorAll('html, section')]
            .filter(box => box.scrollWidth > box.clientWidth).map(box => box.innerText)";
        assert_eq!(self.evaluate(overflowing).await, json!([]));
        assert_eq!(self.evaluate("document.images.length").await, 0);
    }

    /// Saves a picture if `DIDBOT_PICTURES` names a folder. The manual's picture is made this way.
    pub async fn save_picture(&mut self, name: &str) {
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
