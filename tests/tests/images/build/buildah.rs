//! The Dockerfiles in `dockerfiles` give the files and the configuration that buildah gives for them.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::{Value, json};

use super::describe;
use super::tree::{self, Tree};
use crate::stored::as_root;

in_every_mode!(the_image_is_buildahs);

/// The others stand on the first.
const NAMES: [&str; 11] = [
    "base",
    "variables",
    "copy",
    "owners",
    "archives",
    "stages",
    "commands",
    "removal",
    "users",
    "settings",
    "ignoring",
];

/// Makes the directory `context`, and a copy with a `.dockerignore`.
const CONTEXT: &str = r#"umask 022; mkdir -p context/{src/{sub,empty},logs,cache/keep} root/{bin,etc,home/ann,root,usr/lib}
    cd root; mkdir dev proc sys run; mkdir -m 1777 tmp; ln -s usr/lib lib; cp /bin/busybox bin
    for name in sh cat chmod chown cp env id ln mkdir mkfifo mv rm touch vi; do ln -s busybox bin/$name; done
    printf 'root:x:0:0::/root:/bin/sh\nann:x:1000:1000::/home/ann:/bin/sh\n' >etc/passwd
    printf 'root:x:0:\nann:x:1000:\nops:x:50:ann\n' >etc/group
    echo own | tee etc/{hosts,hostname,resolv.conf}; chown 1000:1000 home/ann; tar -cf ../context/base.tar *
    cd ../context
    for name in a.txt b.txt 'with space' run.sh src/{main.c,.hidden,sub/deep.c,sub/deep.o} logs/{a,keep}.log \
        cache/{junk,keep/this}; do echo "$name" >"$name"; done
    chmod 755 run.sh; chmod 640 b.txt; chmod 750 src/sub; ln -s main.c src/link; ln -s /nowhere src/dangling
    tar -cf plain.tar --mtime=@1 --owner=33 --group=44 src; tar -czf packed.tar.gz --mtime=@1 -C logs a.log keep.log
    xz -0k plain.tar; echo text | gzip -n >not-a-tar.gz
    cp -a . ../ignoring
    printf '# A comment\n**/*.o\n/logs/*.log\n!logs/keep.log\ncache\n!cache/keep\n*.tar*\n' >../ignoring/.dockerignore"#;

static BUILDAHS: LazyLock<Vec<(Tree, Value)>> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    let run = |command: &mut Command| finish(command.current_dir(&dir)).success();
    run(Command::new("bash").args(["-ec", CONTEXT]));
    let buildah = |args: &[&str]| {
        let mut command = Command::new("unshare");
        command.args(["--mount", "--net", "buildah", "--storage-driver=vfs"]).env("TMPDIR", dir.path());
        run(command.arg("--root").arg(dir.path().join("store")).arg("--runroot").arg(dir.path().join("run")).args(args))
    };
    let build = |name: &str| {
        let (arguments, tag) = (arguments(dir.path(), name), format!("localhost/{name}"));
        let flags = ["build", "--isolation=chroot", "--format=docker", "--pull-never", "--identity-label=false"];
        buildah(&[&flags[..], &arguments.each_ref().map(String::as_str)].concat());
        let root = buildah(&["mount", &buildah(&["from", "--pull-never", &tag])]);
        let mut inspected: Value = serde_json::from_str(&buildah(&["inspect", "--type=image", &tag])).unwrap();
        (tree::of_directory(Path::new(&root), |_, id| id.into()), as_ours(inspected["Docker"].take()))
    };
    // Buildah spends most of its time asleep.
    let base = build(NAMES[0]);
    std::thread::scope(|scope| {
        let others = Vec::from_iter(NAMES[1..].iter().map(|name| scope.spawn(move || build(name))));
        [base].into_iter().chain(others.into_iter().map(|thread| thread.join().unwrap())).collect()
    })
});

/// The arguments of a build in the directory `top`, for either program.
fn arguments(top: &Path, name: &str) -> [String; 4] {
    let file = format!("{name}.Dockerfile");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/images/build/dockerfiles").join(&file);
    std::fs::copy(source, top.join(&file)).unwrap();
    let context = if name == "ignoring" { name } else { "context" };
    [format!("--tag=localhost/{name}"), format!("--file={file}"), "--build-arg=GIVEN=given".into(), context.into()]
}

/// Buildah moves a variable that is set again to the end, and Docker does not.
fn with_sorted_variables(mut config: Value) -> Value {
    config["env"].as_array_mut().unwrap().sort_by_key(Value::to_string);
    config
}

/// Docker's configuration, with the names and units of `ImageConfig`.
fn as_ours(image: Value) -> Value {
    let config = &image["config"];
    let list = |key: &str| config[key].as_array().cloned().unwrap_or_default();
    let map = |key: &str| config[key].as_object().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let healthcheck = config.get("Healthcheck").map(|check| {
        let time = |key: &str| check[key].as_u64().map(|nanoseconds| nanoseconds / 1_000_000);
        json!({ "test": check["Test"], "interval_ms": time("Interval"), "timeout_ms": time("Timeout"),
            "start_period_ms": time("StartPeriod"), "start_interval_ms": null, "retries": check["Retries"] })
    });
    json!({
        "env": list("Env"), "user": text(&config["User"]), "working_dir": text(&config["WorkingDir"]),
        "entrypoint": list("Entrypoint"), "cmd": list("Cmd"), "shell": list("Shell"), "labels": map("Labels"),
        "exposed_ports": Vec::from_iter(map("ExposedPorts").keys()), "volumes": Vec::from_iter(map("Volumes").keys()),
        "stop_signal": text(&config["StopSignal"]), "healthcheck": healthcheck, "on_build": list("OnBuild"),
        "author": text(&image["author"]),
    })
}

fn the_image_is_buildahs(mode: Mode) {
    let (theirs, world) = (&*BUILDAHS, World::with_range(mode));
    as_root(&world, &format!("{CONTEXT}; chown -hR {0}:{0} . ../ignoring", mode.uid()));
    let mut differences = Vec::new();
    for (name, (their_tree, their_config)) in NAMES.iter().zip(theirs) {
        finish(world.sbx(&["image", "build"]).args(arguments(&world.top, name)).current_dir(&world.top)).success();
        let tag = format!("localhost/{name}");
        let (our_tree, our_config) = (tree::of_image(&world, &tag), describe(&world, &tag)["config"].take());
        let (our_config, their_config) =
            (with_sorted_variables(our_config), with_sorted_variables(their_config.clone()));
        differences.extend(tree::changes(their_tree, &our_tree).iter().map(|line| format!("{name}, ours: {line}")));
        differences.extend(tree::changes(&our_tree, their_tree).iter().map(|line| format!("{name}, theirs: {line}")));
        differences.extend((our_config != their_config).then(|| format!("{name}:\n{our_config}\n{their_config}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
