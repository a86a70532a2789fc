//! The reference registry, with a login, and images that umoci made and skopeo pushed.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use sandboxd_tests::{Finished, Mode, World, eventually, finish, in_every_mode};
use serde_json::{Value, json};

use super::image;
use super::{BASIC, PASSWORD, check_not_kept, contains};
use crate::handmade::{ARCHITECTURE, digest};

in_every_mode!(images_that_other_tools_pushed_are_pulled_and_run);

/// Makes the layout `oci`, whose `app` has `/tag` over a layer of busybox, and whose `foreign` is for another machine.
const BUILD: &str = "
umoci init --layout oci; umoci new --image oci:base
mkdir -p base/bin; cp /bin/busybox base/bin; ln -s busybox base/bin/cat
umoci insert --image oci:base base /
mkdir app; echo app >app/tag
umoci insert --image oci:base --tag app app /
umoci config --image oci:base --tag foreign --architecture s390x";

struct Registry<'a> {
    world: &'a World,
    server: Child,
    address: String,
}

impl<'a> Registry<'a> {
    /// `http` is added to that section of its configuration.
    fn start(world: &'a World, mut http: Value) -> Self {
        let dir = world.top.join("registry");
        fs::create_dir_all(&dir).unwrap();
        http["addr"] = json!("127.0.0.1:0");
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": dir.join("storage") } },
            "auth": { "htpasswd": { "realm": "test", "path": dir.join("users") } },
            "http": http,
        });
        fs::write(dir.join("config.yml"), config.to_string()).unwrap();
        script(world, &format!("htpasswd -cbB -C 4 users ada {PASSWORD}; {BUILD}"));
        let log = File::create(dir.join("log")).unwrap();
        let mut command = Command::new("docker-registry");
        command.args(["serve", "config.yml"]).current_dir(&dir).stdout(log.try_clone().unwrap()).stderr(log);
        let mut registry = Self { world, server: command.spawn().unwrap(), address: String::new() };
        let listening = regex::Regex::new(r#"listening on (127\.0\.0\.1:\d+)[,"]"#).unwrap();
        eventually("the registry listens", || {
            let log = fs::read_to_string(dir.join("log")).unwrap();
            assert!(registry.server.try_wait().unwrap().is_none(), "{log}");
            listening.captures(&log).map(|found| registry.address = found[1].to_owned()).is_some()
        });
        registry.add_index();
        registry
    }

    /// Pushes a tag of the layout, and returns its name in the registry.
    fn push(&self, tag: &str, flags: &str) -> String {
        let name = format!("{}/{tag}:1", self.address);
        let copy = format!("skopeo --insecure-policy copy -q --dest-tls-verify=false --dest-creds ada:{PASSWORD}");
        script(self.world, &format!("{copy} --digestfile digest {flags} oci:oci:{tag} docker://{name}"));
        name
    }

    /// Tags an index of `foreign` and then `app` as `index`.
    fn add_index(&self) {
        let layout = self.world.top.join("registry/oci");
        let mut top: Value = serde_json::from_slice(&fs::read(layout.join("index.json")).unwrap()).unwrap();
        let name = "org.opencontainers.image.ref.name";
        let entries = [("foreign", "s390x"), ("app", ARCHITECTURE)].map(|(tag, architecture)| {
            let found = top["manifests"].as_array().unwrap().iter().find(|it| it["annotations"][name] == tag).unwrap();
            let platform = json!({ "os": "linux", "architecture": architecture });
            json!({ "mediaType": found["mediaType"], "digest": found["digest"], "size": found["size"], "platform": platform })
        });
        let index = json!({ "schemaVersion": 2, "manifests": entries }).to_string();
        fs::write(layout.join("blobs").join(digest(index.as_bytes()).replace(':', "/")), &index).unwrap();
        let mut entry = image::descriptor("index.v1+json", index.as_bytes());
        entry["annotations"] = json!({ name: "index" });
        top["manifests"].as_array_mut().unwrap().push(entry);
        fs::write(layout.join("index.json"), top.to_string()).unwrap();
    }

    fn store_login(&self) {
        self.world
            .write("home/.docker/config.json", json!({ "auths": { &self.address: { "auth": BASIC } } }).to_string());
    }
}

impl Drop for Registry<'_> {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}

/// Runs as root, in the registry's directory.
fn script(world: &World, script: &str) {
    let dir = world.top.join("registry");
    fs::create_dir_all(&dir).unwrap();
    finish(world.command("bash").uid(0).gid(0).args(["-ec", script]).env("HOME", &dir).current_dir(&dir)).success();
}

fn sbx(world: &World, args: &[&str]) -> Finished {
    finish(&mut world.sbx(args))
}

fn images_that_other_tools_pushed_are_pulled_and_run(mode: Mode) {
    let world = World::with_range(mode);
    // What is pushed does not depend on the mode, so each mode takes one form.
    let (tag, flags) = match mode {
        Mode::Root => ("app", "--format v2s2"),
        Mode::User => ("app", "--dest-compress --dest-compress-format zstd"),
        Mode::Rootless => ("index", "--all"),
    };
    let registry = Registry::start(&world, json!({}));
    let name = registry.push(tag, flags);
    registry.store_login();
    let ran = sbx(&world, &["run", "--image", &name, "--", "/bin/cat", "/tag"]);
    assert_eq!(ran.success(), "app");
    assert!(ran.stderr.starts_with(&format!("sbx: pulling {name}\n")) && !ran.stderr.contains('\r'), "{ran:?}");
    drop(registry);
    let again = sbx(&world, &["run", "--image", &name, "--", "/bin/cat", "/tag"]);
    assert!(again.success() == "app" && !again.stderr.contains("pulling"), "{again:?}");
    [PASSWORD, BASIC].into_iter().for_each(|secret| check_not_kept(&world, secret));
}

#[test]
fn the_image_commands_work_with_a_registry_that_has_tls() {
    let world = World::new(Mode::User);
    script(
        &world,
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=registry \
            -keyout key.pem -out ../cert.pem -addext subjectAltName=IP:127.0.0.1; chmod 644 ../cert.pem",
    );
    let certificate = world.top.join("cert.pem");
    let registry = Registry::start(&world, json!({ "tls": { "certificate": certificate, "key": "key.pem" } }));
    let name = registry.push("index", "--all --format v2s2");
    let digest = fs::read_to_string(world.top.join("registry/digest")).unwrap();
    let pull = |name: &str, password: &str| {
        let password = File::open(world.write("password", format!("{password}\n"))).unwrap();
        let mut sbx = world.sbx(&["image", "pull", "--json", "--username", "ada", "--password-stdin", name]);
        finish(sbx.env("SSL_CERT_FILE", &certificate).stdin(password))
    };
    contains(sbx(&world, &["image", "pull", &name]).stderr, &["certificate", "SSL_CERT_FILE"]);
    contains(pull(&name, "wrong").stderr, &["refused the login"]);
    contains(pull(&format!("{name}.5"), PASSWORD).stderr, &["has no 1.5 for index", "manifest unknown"]);
    let pinned = format!("{}/index@{digest}", registry.address);
    let [by_tag, by_digest] =
        [&name, &pinned].map(|name| serde_json::from_str::<Value>(&pull(name, PASSWORD).success()).unwrap());
    assert_eq!((&by_tag["image_id"], &by_digest["name"]), (&by_digest["image_id"], &json!(pinned)));

    let id = &by_tag["image_id"].as_str().unwrap()["sha256:".len()..][..12];
    contains(sbx(&world, &["image", "ls"]).success(), &["NAME ", " STORED\n", &name, &pinned, id]);
    let removed = sbx(&world, &["image", "rm", &format!("{name}.5"), &name]);
    assert_eq!((removed.code, removed.stdout), (Some(125), format!("removed {name} ({id})\n")));
    contains(sbx(&world, &["image", "rm", "--json", &pinned]).success(), &[id]);
    assert_eq!(sbx(&world, &["image", "ls", "--json"]).success(), r#"{"images":[]}"#);
    world.write("workspace/tree/file", "content");
    contains(sbx(&world, &["image", "import", "tree", "localhost/tree"]).success(), &["stored localhost/tree:latest"]);
}
