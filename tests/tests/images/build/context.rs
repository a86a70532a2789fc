//! `COPY` reads only the context, with the caller's rights, and writes only to the image.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{CWD, RenameFlags};
use sandboxd_tests::{Mode, in_every_mode};

use super::tree::{self, built_changes};
use super::{build, request, world};
use crate::handmade::Tar;
use crate::stored::{as_root, contains};

in_every_mode!(no_path_or_link_leads_out);

fn no_path_or_link_leads_out(mode: Mode) {
    let world = world(mode);
    let outside = world.write("outside/canary", "canary");
    let (file, dir) = (outside.display(), outside.parent().unwrap().display());
    world.on_host(&format!("mkdir links; cd links; ln -s {file} absolute; ln -s ../../outside up; ln -s {dir} dir"));
    for source in ["../outside/canary", &file.to_string(), "links/absolute", "links/up/canary", "links/dir/"] {
        for line in [format!("COPY {source} /got"), format!("RUN --mount=source={source},target=/got true")] {
            let refused = build(&world, &[], &format!("FROM small\n{line}"));
            assert_eq!(refused.code, Some(125), "{line}");
            contains(refused.stderr, "neither `..` nor a link leads out");
        }
    }
    build(&world, &[], "FROM small\nCOPY links/*/can* ../out*/* /got/\nCOPY links /").success();
    let links = [format!("/absolute 120777 0:0 {file}"), format!("/dir 120777 0:0 {dir}")];
    assert_eq!(built_changes(&world), [&*links[0], &links[1], "/up 120777 0:0 ../../outside"]);

    // Links in an image lead to that image's files.
    world.write("workspace/through.tar", Tar::new().symlink("out", &dir.to_string()).file("out/canary", "").end());
    world.write("workspace/up.tar", Tar::new().file("../../outside/canary", "").end());
    for (line, error) in [
        ("COPY --from=built /absolute /got", "is not among the files"),
        ("COPY Dockerfile /dir/canary", "leads nowhere in the image"),
        ("ADD through.tar /", "leads nowhere in the image"),
        ("ADD up.tar /", "could lead out"),
    ] {
        contains(build(&world, &[], &format!("FROM built\n{line}")).stderr, error);
    }
    assert_eq!(std::fs::read_to_string(outside).unwrap(), "canary");
}

#[test]
fn a_directory_that_becomes_a_link_meanwhile_is_not_followed() {
    let world = world(Mode::User);
    world.write("outside/file", "canary");
    let (dir, link) = (world.write("workspace/dir/file", "own").with_file_name(""), world.top.join("link"));
    world.on_host("ln -s \"$PWD/../outside\" ../link");
    let (dir, is_over) = (dir.components().as_path(), AtomicBool::new(false));
    let mut built = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let start = std::time::Instant::now();
            while !is_over.load(Ordering::Relaxed) && start.elapsed() < sandboxd_tests::PATIENCE {
                rustix::fs::renameat_with(CWD, dir, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                std::thread::yield_now();
            }
        });
        for source in ["dir/file", ".", "d*/*"].iter().cycle() {
            if world
                .connect()
                .try_call("build_image", request(&world, &format!("FROM scratch\nCOPY {source} /")))
                .is_ok()
            {
                built.push(tree::of_image(&world, "built"));
            }
            if built.len() == 12 {
                break;
            }
        }
        is_over.store(true, Ordering::Relaxed);
    });
    assert!(built.iter().flatten().all(|(_, line)| !line.contains("canary")), "{built:?}");
}

#[test]
fn the_caller_gains_no_file() {
    let world = world(Mode::User);
    as_root(&world, "echo 'FROM canary' >workspace/roots; chmod 600 workspace/roots; mkdir -m 700 closed");
    for line in ["COPY roots /", "COPY . /", "ADD roots /"] {
        contains(build(&world, &[], &format!("FROM small\n{line}")).stderr, "read `roots`: permission denied");
    }
    contains(build(&world, &["-f", "roots"], "").stderr, "permission denied");
    let mut closed = request(&world, "FROM small");
    closed["context"] = world.top.join("closed").to_str().into();
    contains(world.connect().refusal("build_image", closed), "permission denied");
}

#[test]
fn what_sandboxes_may_not_read_is_left_out() {
    let world = world(Mode::Rootless);
    ["home/.ssh/key", "home/notes", "workspace/.env"].iter().for_each(|path| _ = world.write(path, "dummy"));
    world.write("workspace/profile.toml", "filesystem.hide = ['.env']");
    world.write(".dockerignore", "bin\n!home/.ssh/key\n!**/.env");
    world.write("Dockerfile", "FROM scratch\nCOPY . /");
    let mut command = world.sbx(&["image", "build", "-t=built", "--profile=./profile.toml", ".."]);
    let built = sandboxd_tests::finish(&mut command);
    built.success();
    let tree = tree::of_image(&world, "built");
    assert!(tree.contains_key("/home/notes"));
    for path in ["home/.ssh", "workspace/.env", "daemon/state"] {
        assert!(!tree.keys().any(|known| known.contains(path)), "{path} is in {tree:?}");
        contains(&built.stderr, &format!("`{path}` is left out of the context"));
    }
}

#[test]
fn no_link_makes_another_file_the_dockerfile_or_the_ignore_file() {
    let world = world(Mode::User);
    ["outside/file", "home/.ssh/key", "workspace/app/.env"].iter().for_each(|path| _ = world.write(path, "[canary"));
    ["outside/Dockerfile", "workspace/app/real"].iter().for_each(|path| _ = world.write(path, "FROM small"));
    world.write("workspace/profile.toml", "filesystem.hide = ['app/.env']");
    let build = |links: &str, flags: &[&str]| {
        world.on_host(&format!("cd app; find .. -type l -delete; {links}"));
        let mut command = world.sbx(&["image", "build", "-t=built", "--profile=./profile.toml", "app"]);
        sandboxd_tests::finish(command.args(flags))
    };
    let (leads_out, is_hidden) = ("a link leads out of the context", "sandboxes may not read");
    for (links, flags, error) in [
        ("ln -s ../../outside/file Dockerfile", &[][..], leads_out),
        ("ln -s .env Containerfile", &[], is_hidden),
        ("ln -s ../../outside dir", &["-f=app/dir/file"], leads_out),
        ("", &["-f=app/.env"], is_hidden),
        ("ln -s ~/.ssh/key ../beside", &["-f=beside"], is_hidden),
        ("ln -s ~/.ssh/key .dockerignore", &["-f=app/real"], leads_out),
        ("ln -s .env real.dockerignore", &["-f=app/real"], is_hidden),
        ("cp real ..; ln -s ../outside/file ../real.dockerignore", &["-f=real"], leads_out),
    ] {
        let refused = build(links, flags);
        assert!(refused.code == Some(125) && !refused.stderr.contains("canary"), "{links}: {}", refused.stderr);
        contains(refused.stderr, error);
    }
    build("ln -s real Dockerfile", &[]).success();
    build("", &["-f=../outside/Dockerfile"]).success();
}

#[test]
fn a_context_is_neither_hidden_nor_behind_a_planted_link() {
    let world = world(Mode::User);
    ["home/.ssh/keys/key", "outside/file"].iter().for_each(|path| _ = world.write(path, "dummy"));
    world.write("workspace/Dockerfile", "FROM scratch\nCOPY . /");
    world.on_host("ln -s ~/.ssh app; ln -s ../outside planted; ln -s outside ../own");
    let build = |context| sandboxd_tests::finish(&mut world.sbx(&["image", "build", "-t=a", "-f=Dockerfile", context]));
    for context in ["app", "../home/.ssh", "../home/.ssh/keys"] {
        contains(build(context).stderr, "sandboxes may not read");
    }
    contains(build("planted").stderr, "a link that a command could have made");
    build("../own").success();
}
