//! Driving a headless Chromium through `chromedriver`.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::fixture::wait_until;
use crate::http::send_request;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
const FLAGS: [&str; 7] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

pub struct Browser {
    driver: Child,
    address: SocketAddr,
    session_path: String,
}

impl Browser {
    pub fn start() -> Self {
        let command = Command::new("chromedriver").arg("--port=0").stdout(Stdio::piped()).spawn();
        let mut driver = command.expect("chromedriver is not on PATH; see .ci/install-chromium");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port = lines.find_map(|it| {
            it.split_once("successfully on port ")?.1.trim_suffix('.').parse::<u16>().ok()
        });
        let address = ([127, 0, 0, 1], port.unwrap()).into();
        let mut browser = Self { driver, address, session_path: "/session".to_owned() };
        // Chromium has no sandbox for root, and does not start as root without this flag.
        let flags =
            FLAGS.into_iter().chain(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let options = json!({ "goog:chromeOptions": { "args": Vec::from_iter(flags) }, "goog:loggingPrefs": { "browser": "WARNING" } });
        let session = browser.call("", json!({ "capabilities": { "alwaysMatch": options } }));
        browser.session_path += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.set_viewport_width(1280);
        browser
    }

    #[track_caller]
    pub fn call(&self, path: &str, parameters: Value) -> Value {
        let response = send_request(
            self.address,
            &format!("POST {}{path}", self.session_path),
            &[],
            &parameters.to_string(),
        );
        assert_eq!(response.status, 200, "{path} {parameters}: {}", response.body);
        serde_json::from_str::<Value>(&response.body).unwrap()["value"].take()
    }

    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    pub fn open_url(&self, url: &str) {
        self.call("/url", json!({ "url": url }));
    }

    pub fn set_viewport_width(&self, width: u32) {
        let params =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
        self.call(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": params }),
        );
    }

    pub fn set_color_scheme(&self, scheme: &str) {
        let params = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.call(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setEmulatedMedia", "params": params }),
        );
    }

    /// Returns the path of the first element that `xpath` selects.
    #[track_caller]
    fn find_element(&self, xpath: &str) -> String {
        let element = self.call("/element", json!({ "using": "xpath", "value": xpath }));
        format!(
            "/element/{}",
            element.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }

    /// Runs `action`, and waits until it has loaded another document.
    pub fn navigate_with(&self, action: impl FnOnce()) {
        let document_id = self.evaluate("performance.timeOrigin");
        action();
        let is_loaded = format!(
            "performance.timeOrigin !== {document_id} && document.readyState === 'complete'"
        );
        wait_until(|| self.evaluate(&is_loaded) == true);
    }

    /// Clicks the first link or button whose text starts with `text`.
    #[track_caller]
    pub fn click(&self, text: &str) {
        let element = self.find_element(&format!("(//a | //button)[starts-with(., '{text}')]"));
        self.navigate_with(|| drop(self.call(&format!("{element}/click"), json!({}))));
    }

    #[track_caller]
    pub fn fill_field(&self, name: &str, text: &str) {
        let element = self.find_element(&format!("//*[@name='{name}']"));
        self.call(&format!("{element}/clear"), json!({}));
        self.call(&format!("{element}/value"), json!({ "text": text }));
    }

    pub fn press_key(&self, key: &str) {
        let actions = ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        self.call(
            "/actions",
            json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": actions }] }),
        );
    }

    /// Asserts that the page shows `text`, and that no stored markup has become an element.
    #[track_caller]
    pub fn assert_text(&self, text: &str) {
        let page = self.evaluate("[document.body.innerText, document.querySelector('#injected')]");
        assert!(
            page[0].as_str().unwrap().contains(text) && page[1].is_null(),
            "expected {text:?} in {page}"
        );
    }

    /// Returns the script errors, policy violations and failed loads since the last call.
    pub fn take_console_messages(&self) -> Vec<Value> {
        serde_json::from_value(self.call("/se/log", json!({ "type": "browser" }))).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Ending the session closes Chromium, and removes its profile.
        send_request(self.address, &format!("DELETE {}", self.session_path), &[], "");
        let _ = self.driver.kill();
        let _ = self.driver.wait();
    }
}
