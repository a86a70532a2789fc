//! Where `sbx` finds a login, and which credential helpers it runs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use sandboxd_tests::{Finished, Mode, World, finish};
use serde_json::json;

use super::auth::require_login;
use super::image::Image;
use super::server::Server;
use super::{BASIC, PASSWORD, contains};

fn private_registry() -> Server {
    Server::with(&Image::of(&["a"]), |request, _| require_login(request))
}

/// Writes `docker-credential-test` in `dir`. It has a login for `registry`, and leaves `ran` in the home directory.
fn install_helper(world: &World, dir: &str, registry: &Server) -> PathBuf {
    let answer = json!({ "Username": "ada", "Secret": PASSWORD });
    let script = format!(
        "#!/bin/sh\necho \"$PWD $PATH\" >~/ran\n[ \"$1 $(cat)\" = 'get {}' ] && exec echo '{answer}'\n\
        echo credentials not found in native keychain; exit 1\n",
        registry.address
    );
    install(world, &format!("{dir}/docker-credential-test"), &script)
}

fn install(world: &World, path: &str, script: &str) -> PathBuf {
    let (source, program) = (world.write("script", script), world.top.join(path));
    // A file that this process wrote could still be open in another thread's child, and fail with ETXTBSY.
    finish(Command::new("install").arg("-D").arg(source).arg(&program)).success();
    program
}

#[track_caller]
fn failed(finished: &Finished, words: &[&str]) {
    assert_eq!(finished.code, Some(125), "{finished:?}");
    contains(&finished.stderr, words);
    assert!(!finished.stderr.contains(PASSWORD), "{finished:?}");
}

#[test]
fn a_login_is_found_where_docker_and_podman_keep_it() {
    let (world, registry) = (World::new(Mode::User), private_registry());
    let pull = |variable: &str, path: &str| {
        finish(world.sbx(&["image", "pull", &registry.name()]).env(variable, world.top.join(path)))
    };
    install_helper(&world, "bin", &registry);
    let (host, entry) = (&registry.address, json!({ "auth": BASIC }));
    for (variable, path, file, config) in [
        ("HOME", "home", "home/.docker/config.json", json!({ "auths": { format!("http://{host}/v2/"): entry } })),
        ("DOCKER_CONFIG", "docker", "docker/config.json", json!({ "credsStore": "test", "auths": { host: {} } })),
        (
            "DOCKER_CONFIG",
            "docker",
            "docker/config.json",
            json!({ "credsStore": "no", "credHelpers": { host: "test" } }),
        ),
        ("XDG_RUNTIME_DIR", "run", "run/containers/auth.json", json!({ "auths": { format!("{host}/team"): entry } })),
        ("REGISTRY_AUTH_FILE", "auth.json", "auth.json", json!({ "auths": { host: entry } })),
    ] {
        let file = world.write(file, config.to_string());
        contains(pull(variable, path).success(), &["stored", &registry.name()]);
        fs::remove_file(file).unwrap();
    }
    world.write("home/.docker/config.json", json!({ "auths": { "other.test": entry } }).to_string());
    failed(&pull("HOME", "home"), &["wants a login"]);
    world.write("home/.docker/config.json", json!({ "auths": PASSWORD }).to_string());
    failed(&pull("HOME", "home"), &["config.json: it is malformed", "wants a login"]);
}

#[test]
fn no_helper_is_run_that_a_sandbox_could_have_written() {
    let (world, registry) = (World::new(Mode::User), private_registry());
    world.write("home/.docker/config.json", r#"{"credsStore": "test"}"#);
    world.write("home/.config/sandboxd/profiles/default.toml", "extends = 'default'\nfilesystem.write = ['~/tools']");
    let planted = install_helper(&world, "workspace/bin", &registry);
    world.write("home/project/.git", "");
    ["home/tools", "home/project/bin", "home/safe"]
        .into_iter()
        .for_each(|dir| drop(install_helper(&world, dir, &registry)));
    symlink(planted, world.top.join("bin/docker-credential-test")).unwrap();
    symlink(world.home.join("safe"), world.workspace.join("link")).unwrap();
    let pull = |dirs: &[&str]| {
        let dirs = dirs.iter().map(|dir| world.top.join(dir)).chain(["bin", "/usr/bin"].map(PathBuf::from));
        finish(world.sbx(&["image", "pull", &registry.name()]).env("PATH", std::env::join_paths(dirs).unwrap()))
    };
    let in_reach = ["workspace/bin", "workspace/link", "home/tools", "home/project/bin", "bin"];
    failed(&pull(&in_reach), &["docker-credential-test is not in PATH", "wants a login"]);
    assert!(!world.home.join("ran").exists());
    pull(&[&in_reach[..], &["home/safe"]].concat()).success();
    let path = format!("/ {0}/bin:{0}/home/safe:/usr/bin\n", world.top.display());
    assert_eq!(fs::read_to_string(world.home.join("ran")).unwrap(), path);
}

#[test]
fn another_machine_gets_only_the_login_of_an_image_that_the_user_named() {
    let (world, registry) = (World::new(Mode::User), private_registry());
    install(&world, "bin/ssh", "#!/bin/sh\nunset DOCKER_CONFIG; exec sbx bridge\n");
    world.write("near/config.json", json!({ "auths": { &registry.address: { "auth": BASIC } } }).to_string());
    let profile = format!("extends = 'default'\nsystem.image = '{}'", registry.name());
    world.write("home/.config/sandboxd/profiles/far.toml", profile);
    let create = |flag: &str, value: &str| {
        let mut sbx = world.sbx(&["--host", "ssh://127.0.0.1", "create", flag, value]);
        finish(sbx.env("DOCKER_CONFIG", world.top.join("near")))
    };
    failed(&create("--profile", "far"), &["wants a login"]);
    assert_eq!(registry.headers("", "authorization"), [""]);
    create("--image", &registry.name()).success();
}
