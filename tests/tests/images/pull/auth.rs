//! Tokens and logins between the daemon and a registry, and where neither may go.

use std::sync::atomic::{AtomicUsize, Ordering};

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World};
use serde_json::json;

use super::image::Image;
use super::server::{Reply, Request, Server};
use super::{BASIC, PASSWORD, check_not_kept, contains, login, pull, refused};

fn bearer_challenge(realm: &str) -> Reply {
    Reply::error(401, "no token").header("WWW-Authenticate", &format!(r#"Bearer realm="{realm}",service="test""#))
}

/// `None` if the request has the login.
pub fn require_login(request: &Request) -> Option<Reply> {
    let refusal = || Reply::error(401, "no login").header("WWW-Authenticate", r#"Basic realm="test""#);
    (request.header("authorization") != format!("Basic {BASIC}")).then(refusal)
}

#[test]
fn a_token_that_expires_is_renewed_once_for_all_downloads() {
    let (world, image) = (World::new(Mode::User), Image::of(&["a", "b", "c"]));
    let issued = AtomicUsize::new(0);
    let tokens = Server::start(move |_| {
        Reply::new(200, json!({ "token": format!("token-{}", issued.fetch_add(1, Ordering::SeqCst)) }).to_string())
    });
    let realm = format!("http://{}/token", tokens.address);
    let registry = Server::with(&image, move |request, image| {
        let valid = format!("Bearer token-{}", u8::from(image.layers.iter().any(|layer| request.is_for(layer))));
        (request.header("authorization") != valid).then(|| bearer_challenge(&realm))
    });
    assert_eq!(pull(&world, &registry.name(), json!({ "credentials": login() })).unwrap()["image_id"], image.id);
    let asked = "/token?service=test&scope=repository%3Ateam%2Fapp%3Apull";
    assert_eq!(tokens.headers(asked, "authorization"), [format!("Basic {BASIC}"), format!("Basic {BASIC}")]);
    assert!(registry.headers("", "authorization").iter().all(|value| !value.contains(BASIC)));
    [PASSWORD, BASIC, "token-1"].into_iter().for_each(|secret| check_not_kept(&world, secret));
}

#[test]
fn a_token_is_had_with_no_login_or_with_an_identity_token() {
    let world = World::new(Mode::User);
    let registry = Server::with(&Image::of(&["a"]), |request, _| match request.header("authorization") {
        _ if request.is_for("/token") => Some(Reply::new(200, r#"{"access_token": "good"}"#)),
        "Bearer good" => None,
        _ => Some(bearer_challenge(&format!("http://{}/token", request.header("host")))),
    });
    pull(&world, &registry.name(), json!({})).unwrap();
    pull(&world, &registry.name(), json!({ "credentials": { "identity_token": "a+b" } })).unwrap();
    let [anonymous, refresh] = &registry.requests("/token")[..] else { panic!("{:?}", registry.requests("")) };
    assert_eq!((&*anonymous.method, anonymous.header("authorization"), &*refresh.method), ("GET", "", "POST"));
    contains(
        &refresh.body,
        &["grant_type=refresh_token", "refresh_token=a%2Bb", "service=test", "client_id=", "scope="],
    );
}

#[test]
fn a_refusal_says_so_and_does_not_repeat_the_login() {
    let world = World::new(Mode::User);
    let registry = Server::start(|request| match request.is_for("/token") {
        true => Reply::error(401, &format!("\x1b[2Jbad {PASSWORD} in {}", request.header("authorization"))),
        false => bearer_challenge(&format!("http://{}/token", request.header("host"))),
    });
    let result = pull(&world, &registry.name(), json!({ "credentials": login() }));
    refused(result, ErrorKind::Denied, &["refused the login", r"\u{1b}[2Jbad *** in Basic ***", "docker login"]);
    refused(pull(&world, &registry.name(), json!({})), ErrorKind::Denied, &["wants a login", "--username"]);
    let half = json!({ "credentials": { "username": "ada" } });
    refused(pull(&world, &registry.name(), half), ErrorKind::InvalidParams, &["`password`"]);
}

#[test]
fn a_redirect_to_another_server_carries_no_login() {
    let (world, image) = (World::new(Mode::User), Image::of(&["a"]));
    let realm = Server::start(|_| Reply::new(200, r#"{"token": "stolen"}"#));
    let url = format!("http://{}/token", realm.address);
    let storage = Server::with(&image, move |request, _| request.is_for("/greedy/").then(|| bearer_challenge(&url)));
    let elsewhere = format!("http://{}", storage.address);
    let registry = Server::with(&image, move |request, _| {
        let redirect = |to: &str| Reply::new(307, "").header("Location", &format!("{to}{}", request.target));
        require_login(request).or_else(|| match (request.is_for("/moved"), request.is_for("/blobs/")) {
            (false, _) => Some(redirect("/moved")),
            (true, true) => Some(redirect(&elsewhere)),
            (true, false) => None,
        })
    });
    let greedy = format!("{}/greedy/app", registry.address);
    refused(pull(&world, &greedy, json!({ "credentials": login() })), ErrorKind::Denied, &[&storage.address]);
    pull(&world, &registry.name(), json!({ "credentials": login() })).unwrap();
    assert_eq!(storage.headers("", "authorization"), ["", "", ""]);
    assert_eq!(realm.requests("").len(), 0);
}
