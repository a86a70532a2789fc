//! Where a pull goes: mirrors, the user's proxy, and plain HTTP.

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, World};
use serde_json::json;

use super::auth::require_login;
use super::image::Image;
use super::server::{Reply, Server};
use super::{BASIC, PASSWORD, contains, login, pull, refused};

#[test]
fn mirrors_are_tried_in_order_and_get_no_login() {
    let (world, image) = (World::new(Mode::User), Image::of(&["a", "b"]));
    let registry = Server::with(&image, |request, _| require_login(request));
    let greedy = Server::with(&image, |request, _| require_login(request));
    let damaged = Server::with(&image, |request, image| {
        request.is_for(&image.layers[1]).then(|| Reply::new(200, vec![0; image.blobs[&image.layers[1]].len()]))
    });
    let mirrors = format!("{0}={1},{0}=http://{2}/cache", registry.address, greedy.address, damaged.address);
    let keys = json!({ "credentials": login(), "caller_env": { "SBX_REGISTRY_MIRRORS": mirrors } });
    let pulled = pull(&world, &registry.name(), keys).unwrap();
    contains(pulled["warnings"].to_string(), &[&format!("the mirror {} was passed over", greedy.address)]);
    assert_eq!(greedy.headers("", "authorization"), [""]);
    assert_eq!(damaged.headers("/v2/cache/team/app/", "authorization"), ["", "", "", ""]);
    assert_eq!(damaged.requests("?ns=127.0.0.1").len(), 4);
    assert_eq!(registry.requests("").len(), registry.requests(&image.layers[1]).len());
}

#[test]
fn a_pull_goes_through_the_proxy_and_uses_plain_http_only_where_it_may() {
    let world = World::new(Mode::User);
    // Behind a proxy no name is resolved, so all of these lead to this one server.
    let proxy = Server::with(&Image::of(&["a"]), |request, _| match &*request.method {
        "CONNECT" if request.header("proxy-authorization") != format!("Basic {BASIC}") => Some(Reply::new(407, "")),
        "CONNECT" => Some(Reply::new(200, "")),
        _ if request.is_for("/moved/") => Some(Reply::new(302, "").header("Location", "http://other.test/")),
        _ if request.is_for("/private/") => {
            Some(Reply::new(401, "").header("WWW-Authenticate", r#"Bearer realm="http://registry.test/token""#))
        }
        _ => None,
    });
    let through = |user: &str, plain: &str, name: &str| {
        let url = format!("http://{user}{}", proxy.address);
        let env = json!({ "HTTPS_PROXY": url, "HTTP_PROXY": url, "SBX_HTTP_REGISTRIES": plain });
        pull(&world, name, json!({ "caller_env": env, "credentials": login() }))
    };
    let (user, plain) = (&format!("ada:{PASSWORD}@"), "registry.test");
    through(user, plain, "registry.test/app").unwrap();
    assert!(!proxy.requests("registry.test:80").is_empty());
    refused(through("", plain, "registry.test/app"), ErrorKind::Denied, &["407", "USER:PASSWORD@"]);
    refused(through(user, "", "registry.test/app"), ErrorKind::Io, &["TLS", "SBX_HTTP_REGISTRIES"]);
    refused(through(user, plain, "registry.test/moved"), ErrorKind::Denied, &["other.test over plain HTTP"]);
    refused(through(user, plain, "registry.test/private"), ErrorKind::Denied, &["gets no login"]);
    assert_eq!(proxy.requests("other.test").len() + proxy.requests("/token").len(), 0);
}
