//! Credentials, and requests that another site could make a browser send.

use std::assert_matches;

use onceward_dashboard::{Access, AccessError};

use crate::fixture::{TOKEN, TestSite, encode_parameter};
use crate::http::Response;

const PAUSE_URL: &str = "change-queue?kind=inbox&queue=orders&action=pause";
const SAME_ORIGIN: (&str, &str) = ("Sec-Fetch-Site", "same-origin");

fn is_paused(site: &TestSite) -> bool {
    site.engine.queues().unwrap().iter().any(|queue| queue.is_paused)
}

fn get_cookie(response: &Response) -> (&'static str, &str) {
    ("Cookie", response.get_header("set-cookie").unwrap().split(';').next().unwrap())
}

#[test]
fn a_short_token_is_refused() {
    assert_matches!(Access::token(" ".repeat(20)), Err(AccessError::TokenTooShort(0)));
    assert_matches!(Access::token("admin"), Err(AccessError::TokenTooShort(5)));
}

#[test]
fn a_token_opens_a_session_that_returns_to_the_shared_link_and_ends_at_sign_out() {
    let site = TestSite::start_with(Access::token(TOKEN).unwrap(), |dashboard| dashboard);
    let sign_in_url =
        site.get("messages?queue=bank").assert_page(401, "Dashboard token").find_url("sign-in");
    site.post(PAUSE_URL, "").assert_page(401, "Sign in");
    site.post(&sign_in_url, "token=wrong").assert_page(401, "not valid");
    site.post(&sign_in_url, "").assert_page(401, "not valid");
    let form = format!("token={}", encode_parameter(TOKEN));
    assert_eq!(site.get(&format!("sign-in?{form}")).get_header("set-cookie"), None);
    assert!(!is_paused(&site));

    let response =
        site.send("POST", &sign_in_url, &[SAME_ORIGIN, ("Origin", "https://localhost")], &form);
    assert_eq!(response.get_header("location"), Some("messages?queue=bank"));
    assert!(
        response.get_header("set-cookie").unwrap().ends_with("; HttpOnly; SameSite=Lax; Secure")
    );
    let headers = [SAME_ORIGIN, get_cookie(&response)];
    site.send("GET", "messages", &headers, "").assert_page(200, "charge");
    let redirect = site.send("POST", "sign-in?page=//other.invalid", &headers, &form);
    assert_eq!(redirect.get_header("location"), Some("overview"));
    site.send("POST", "sign-out", &headers, "");
    site.send("GET", "messages", &headers, "").assert_page(401, "Sign in");
}

#[test]
fn a_one_time_link_works_once() {
    let (access, link) = Access::one_time_link().unwrap();
    let site = TestSite::start_with(access, |dashboard| dashboard);
    site.get("sign-in").assert_page(401, "It works once");
    let first = site.get(&link);
    assert_eq!(first.get_header("location"), Some("overview"));
    site.get(&link).assert_page(401, "It works once");
    assert_eq!(site.send("GET", &link, &[get_cookie(&first)], "").status, 303);
    site.send("GET", "overview", &[get_cookie(&first)], "").assert_page(200, "running");
}

#[test]
fn only_a_post_from_the_same_origin_makes_a_change() {
    let site = TestSite::start();
    let origin = format!("http://{}", site.address);
    for headers in [
        &[][..],
        &[("Sec-Fetch-Site", "cross-site")],
        &[("Sec-Fetch-Site", "same-site"), ("Origin", &origin)],
        &[("Origin", "null")],
        &[("Origin", "http://127.0.0.1:1")],
    ] {
        site.send("POST", PAUSE_URL, headers, "").assert_page(403, "nothing was changed");
    }
    assert_eq!(
        ["GET", "PUT"].map(|it| site.send(it, PAUSE_URL, &[SAME_ORIGIN], "").status),
        [405, 405]
    );
    assert!(!is_paused(&site));
    assert_eq!(site.send("POST", PAUSE_URL, &[("Origin", &origin)], "").status, 303);
    assert!(is_paused(&site));
}

#[test]
fn only_addresses_and_allowed_names_are_answered_and_every_answer_has_the_policy() {
    let site =
        TestSite::start_with(Access::anyone(), |dashboard| dashboard.allow_host("ops.invalid"));
    for (host, status) in [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("OPS.invalid", 200),
        ("rebound.invalid", 421),
        ("127.0.0.1.rebound.invalid", 421),
        ("", 421),
    ] {
        let response = site.send("GET", "queues", &[("Host", host)], "");
        assert_eq!(response.status, status, "{host}");
        let policy = response.get_header("content-security-policy").unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
        assert_eq!(response.get_header("cache-control"), Some("no-store"));
    }
}
