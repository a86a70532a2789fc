//! Protected and hidden files, the home directory, variables, and what a workspace cannot change about its policy.

use std::fs;

use sandboxd_protocol::ErrorKind::{Denied, NotFound};
use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;

use crate::support::{Calls, contains, failed, probing, sbx, text, utf8};

in_every_mode!(
    files_that_the_host_executes_are_read_only_and_pinned,
    hide_beats_protect_which_beats_write,
    a_guard_that_the_host_replaced_is_reported,
    a_new_commondir_is_reported,
    a_linked_hooks_directory_is_protected_at_both_ends,
    a_protected_link_stays_wherever_it_leads,
    home_shows_toolchains_without_their_credentials,
    secrets_stay_hidden_when_home_is_granted,
    secret_variables_stay_outside,
    no_profile_is_loaded_from_the_workspace_unless_named,
    a_planted_link_widens_no_grant,
    a_forged_git_pointer_grants_nothing,
);

fn files_that_the_host_executes_are_read_only_and_pinned(mode: Mode) {
    let world = World::new(mode);
    let guarded = [".git/hooks/pre-commit", ".git/config", ".envrc", ".mcp.json", ".vscode/tasks.json", ".claude/a"];
    for path in guarded {
        world.write(format!("workspace/{path}"), "host");
    }
    let mut wire = probing(&world, json!({}));
    for path in guarded {
        wire.probe(&[(&format!("read {path}"), "ok"), (&format!("write {path}"), "EROFS")]);
    }
    wire.probe(&[
        ("write .git/index", "ok"),
        ("write .git/hooks/new", "EROFS"),
        ("remove .envrc", "EBUSY"),
        ("rename .git/index .git/config", "EBUSY"),
        ("rename .git/hooks .git/moved", "EBUSY"),
        ("rename .git moved", "EBUSY"),
        ("link .envrc alias", "EXDEV"),
        ("rename .git/index .git/moved", "ok"),
    ]);
    probing(&world, json!({ "filesystem": { "write": [".envrc"] } }))
        .probe(&[("write .envrc", "ok"), ("write .mcp.json", "EROFS")]);
}

fn hide_beats_protect_which_beats_write(mode: Mode) {
    let world = World::new(mode);
    for path in ["a/b/both", "a/b/protected", "a/b/plain", "keys/key"] {
        world.write(format!("workspace/{path}"), "host");
    }
    let rules = json!({
        "write": ["a/b/both", "a/b/protected", "keys/key"],
        "protect": ["a/b/both", "a/b/protected"],
        "hide": ["a/b/both", "keys"],
    });
    probing(&world, json!({ "filesystem": rules })).probe(&[
        ("read a/b/both", "EACCES"),
        ("list keys", "EACCES"),
        ("read keys/key", "EACCES"),
        (&format!("call {} -100 keys 0o777", libc::SYS_fchmodat), "EROFS"),
        ("read a/b/protected", "ok"),
        ("write a/b/protected", "EROFS"),
        ("write a/b/plain", "ok"),
        ("rename a/b a/moved", "EBUSY"),
        ("rename a moved", "EBUSY"),
    ]);
}

fn a_guard_that_the_host_replaced_is_reported(mode: Mode) {
    let world = World::new(mode);
    world.on_host("touch .envrc .env; ln -s missing .claude");
    let (mut wire, id) = world.sandbox(json!({ "filesystem": { "hide": [".env"] } }));
    assert!(wire.run("true").get("warnings").is_none());
    world.on_host("touch new; mv new .envrc");
    contains(text(&wire.run("true")["warnings"][0]), ".envrc was replaced on the host and is no longer protected");
    world.on_host("touch new; mv new .env; ln -s other new; mv new .claude");
    let removed = sbx(&world, &["rm", &id]);
    failed(&removed, 0, &[".env was replaced on the host and is no longer hidden", ".claude was replaced"]);
}

fn a_new_commondir_is_reported(mode: Mode) {
    let world = World::new(mode);
    world.write("workspace/.git/config", "");
    assert_eq!(world.run(&[], "touch .git/other").stderr, "");
    failed(&world.run(&[], "echo elsewhere >.git/commondir"), 0, &["warning", ".git/commondir has appeared"]);

    world.on_host("git init -q ../main; git -C ../main -c user.name=n -c user.email=e commit -q --allow-empty -m m");
    world.on_host("git -C ../main worktree add -q ../linked");
    let ran = world.run(&["--workspace", "../linked"], "echo elsewhere >../main/.git/commondir");
    failed(&ran, 0, &["warning", "main/.git/commondir has appeared"]);
}

fn a_linked_hooks_directory_is_protected_at_both_ends(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir -p .git tools/hooks; touch tools/hooks/hook; ln -s ../tools/hooks .git/hooks");
    probing(&world, json!({})).probe(&[
        ("read .git/hooks/hook", "ok"),
        ("write .git/hooks/hook", "EROFS"),
        ("write tools/hooks/hook", "EROFS"),
        ("remove .git/hooks", "EBUSY"),
        ("rename tools moved", "EBUSY"),
        ("write tools/other", "ok"),
    ]);
}

fn a_protected_link_stays_wherever_it_leads(mode: Mode) {
    let world = World::new(mode);
    world.on_host("mkdir -p .git tools fixed ../unseen; touch fixed/envrc ../unseen/own");
    world.on_host("ln -s fixed/envrc .envrc; ln -s /dev/null .git/hooks; ln -s ../unseen/own own");
    world.on_host("ln -s tools/agent .claude; ln -s ../../unseen tools/agent; ln -s ../missing .mcp.json");
    world.on_host("ln -s .codex .codex");
    probing(&world, json!({ "filesystem": { "read": ["fixed"], "protect": ["own"] } })).probe(&[
        ("read .envrc", "ok"),
        ("remove .envrc", "EBUSY"),
        ("remove .git/hooks", "EBUSY"),
        ("remove own", "EBUSY"),
        ("read own", "ENOENT"),
        ("remove .mcp.json", "EBUSY"),
        ("remove .codex", "EBUSY"),
        ("remove .claude", "EBUSY"),
        ("remove tools/agent", "EBUSY"),
        ("rename tools moved", "EBUSY"),
        ("write tools/other", "ok"),
    ]);
    failed(&world.run(&[], "rm .mcp.json"), 1, &["workspace/.mcp.json", "change the link on the host"]);
    // In a copy, it is the review that guards the built-in ones.
    let profile = world.write("profile.toml", "[filesystem]\nprotect = ['own']");
    let in_copy = world.run(&["--cow", "--profile", utf8(&profile)], "rm .claude && ! rm own && echo held");
    assert_eq!(in_copy.success(), "held");
}

const CREDENTIALS: [&str; 7] = [
    ".ssh/id",
    ".aws/credentials",
    ".netrc",
    ".npmrc",
    ".git-credentials",
    ".cargo/credentials.toml",
    ".config/gh/hosts",
];

fn home_shows_toolchains_without_their_credentials(mode: Mode) {
    let world = World::new(mode);
    let shown =
        [".cargo/bin/a", ".rustup/a", ".pyenv/a", ".nvm/a", ".local/share/uv/python/a", "go/bin/a", ".local/bin/a"];
    for path in shown.into_iter().chain([".cargo/registry/a"]) {
        world.write(format!("home/{path}"), "tool");
    }
    for path in CREDENTIALS {
        world.write(format!("home/{path}"), "dummy-secret");
    }
    world.write("home/.gitconfig", "[user]\nname = Ada\n[http]\nextraHeader = dummy-secret\n");
    world.write("home/.cargo/config.toml", "[alias]\nb = 'build'\n[registries.own]\ntoken = 'dummy-secret'\n");
    world.on_host("chmod 700 ~");

    let mut wire = probing(&world, json!({}));
    for path in shown {
        wire.probe(&[(&format!("read ~/{path}"), "ok"), (&format!("write ~/{path}"), "EROFS")]);
    }
    assert_eq!(
        wire.output("grep -rl dummy-secret ~; grep -c Ada ~/.gitconfig; grep -c build ~/.cargo/config.toml"),
        "1\n1"
    );
    wire.probe(&[("write ~/.cargo/registry/a", "ok"), ("write ~/new", "ok"), ("list ~/.ssh", "ENOENT")]);
    assert_eq!(world.on_host("cat ~/.cargo/registry/a; test ! -e ~/new"), "tool");

    let mut strict = probing(&world, json!({ "profile": "strict", "layers": { "cgroup": "optional" } }));
    assert_eq!(strict.output("ls -A ~"), "");
}

fn secrets_stay_hidden_when_home_is_granted(mode: Mode) {
    let world = World::new(mode);
    for path in CREDENTIALS.into_iter().chain(["notes", ".bashrc"]) {
        world.write(format!("home/{path}"), "dummy");
    }
    let mut wire = probing(&world, json!({ "filesystem": { "write": ["~"] } }));
    wire.probe(&[("write ~/notes", "ok"), ("write ~/.bashrc", "EROFS"), ("rename ~/.cargo ~/moved", "EBUSY")]);
    for path in CREDENTIALS {
        wire.probe(&[(&format!("read ~/{path}"), "EACCES")]);
    }
    probing(&world, json!({ "filesystem": { "read": ["~", "~/.ssh"] } }))
        .probe(&[("read ~/.ssh/id", "ok"), ("read ~/.netrc", "EACCES")]);
}

fn secret_variables_stay_outside(mode: Mode) {
    let world = World::with(mode, |command, _| _ = command.env("DAEMON_TOKEN", "dummy-secret"));
    let script = "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true";
    let run = |flags: &[&str]| {
        let mut command = world.sbx(&["run"]);
        command.args(flags).args(["--", "sh", "-c", script]).env("LC_TIME", "C");
        finish(command.envs(["API_TOKEN", "SSH_AUTH_SOCK", "https_proxy"].map(|name| (name, "dummy-secret")))).success()
    };
    let seen = run(&[]);
    assert!(!seen.contains("dummy-secret") && !seen.contains("SBX_SOCKET") && seen.contains("LC_TIME=C"), "{seen}");
    assert!(!world.connect().output(script).contains("dummy-secret"));
    let passed = run(&["-e", "API_TOKEN", "-e", "A=b=c"]);
    assert!(passed.contains("API_TOKEN=dummy-secret") && passed.contains("A=b=c"), "{passed}");
}

fn no_profile_is_loaded_from_the_workspace_unless_named(mode: Mode) {
    let world = World::new(mode);
    let profile = "[env]\nset = { LOADED = 'yes' }\n";
    let places = ["sandboxd.toml", ".sbx.toml", "default.toml", "own.toml", "profiles/own.toml"];
    for path in places.into_iter().chain(["sandboxd/profiles/default.toml", "sandboxd/profiles/own.toml"]) {
        world.write(format!("workspace/{path}"), profile);
    }
    let mut wire = world.connect();
    let mut spec = json!({ "workspace": world.workspace, "profile": "own", "caller_env": { "HOME": world.home } });
    wire.refuses("create_sandbox", spec.clone(), NotFound, "own");
    spec["caller_env"]["XDG_CONFIG_HOME"] = json!(world.workspace);
    wire.refuses("create_sandbox", spec.clone(), Denied, "inside the workspace");
    spec["profile"] = json!("default");
    assert_eq!(wire.call("run_command", json!({ "command": "echo $LOADED", "sandbox": spec }))["stdout"], "\n");

    world.on_host("mkdir -p ~/.config/sandboxd/profiles; ln -s $PWD/own.toml ~/.config/sandboxd/profiles/linked.toml");
    failed(&world.run(&["--profile", "linked"], "true"), 125, &["inside the workspace"]);
    assert_eq!(world.run(&[], "echo $LOADED").success(), "");
    assert_eq!(world.run(&["--profile", "./own.toml"], "echo $LOADED").success(), "yes");
}

fn a_planted_link_widens_no_grant(mode: Mode) {
    let world = World::new(mode);
    let secret = world.write("outside/secret", "dummy");
    world.run(&[], "for name in build .venv .vscode; do ln -s ../outside $name; done").success();
    for flag in ["--rw", "--ro"] {
        failed(&world.run(&[flag, "build"], "true"), 125, &["goes through the link"]);
    }
    world.on_host("mkdir -p .git/hooks; ln -s .git/hooks out");
    failed(&world.run(&["--rw", "out"], "touch out/hook"), 125, &["goes through the link"]);
    // Nor does a toolchain or a protected path that has become a link show where it leads.
    let caller_env = json!({ "HOME": world.home, "VIRTUAL_ENV": world.workspace.join(".venv") });
    probing(&world, json!({ "caller_env": caller_env })).probe(&[
        ("read .venv/secret", "ENOENT"),
        ("read .vscode/secret", "ENOENT"),
        (&format!("read {}", secret.display()), "ENOENT"),
    ]);
    assert_eq!(world.run(&["--ro", "../outside"], "cat build/secret").success(), "dummy");
}

fn a_forged_git_pointer_grants_nothing(mode: Mode) {
    let world = World::new(mode);
    for path in ["other/.git/objects/secret", "other/.git/config", "other/.git/hooks/hook"] {
        world.write(path, "");
    }
    let (repository, pointer) = (world.top.join("other/.git"), world.workspace.join(".git"));
    let real_pointer = world.write("real/.git", format!("gitdir: {}/worktrees/w\n", repository.display()));
    let back = world.write("other/.git/worktrees/w/gitdir", utf8(&real_pointer));
    let secret = "read ../other/.git/objects/secret";

    world.write("workspace/inner/worktrees/w/gitdir", utf8(&pointer));
    world.write("workspace/inner/worktrees/w/commondir", utf8(&repository));
    for target in ["../other/.git", "../other/.git/worktrees/w", "inner/worktrees/w"] {
        world.write(&pointer, format!("gitdir: {target}\n"));
        probing(&world, json!({})).probe(&[(secret, "ENOENT")]);
    }
    world.on_host("ln -sf ../real/.git .git");
    probing(&world, json!({})).probe(&[(secret, "ENOENT")]);

    // Once the repository points back, it is shown, with its own guards.
    world.on_host("rm .git; cp ../real/.git .git");
    fs::write(back, utf8(&pointer)).unwrap();
    probing(&world, json!({})).probe(&[
        (secret, "ok"),
        ("write ../other/.git/objects/new", "ok"),
        ("write ../other/.git/hooks/hook", "EROFS"),
        ("rename ../other/.git/config ../other/.git/moved", "EBUSY"),
        ("write ../other/.git/worktrees/w/gitdir", "EROFS"),
        ("write .git", "EROFS"),
    ]);
}

#[test]
fn a_git_pointer_is_guarded_even_where_it_is_not_believed() {
    let world = World::new(Mode::User);
    world.on_host("git init -q --separate-git-dir ../elsewhere");
    probing(&world, json!({})).probe(&[("rename .git moved", "EBUSY"), ("read ../elsewhere/config", "ENOENT")]);
    world.on_host("git init -q --separate-git-dir .bare");
    let cases =
        [("rename .bare/config .bare/moved", "EBUSY"), ("write .bare/hooks/new", "EROFS"), ("write .bare/new", "ok")];
    probing(&world, json!({})).probe(&cases);
}

#[test]
fn a_grant_of_one_entry_of_the_root_is_deeper_than_one_of_the_root() {
    let prelude = "mkdir -m 777 $TOP/dummy; mount --bind $TOP/dummy /srv";
    let world = crate::support::world_after(Mode::User, prelude);
    let access = |workspace: &str, filesystem| {
        let spec = json!({ "workspace": workspace, "filesystem": filesystem });
        world.connect().call("explain", json!({ "target": "/srv/file", "sandbox": spec }))["access"].take()
    };
    let writable = access("/srv", json!({}));
    let read_only = access("/srv", json!({ "workspace_access": "read" }));
    assert_ne!(writable, read_only);
    assert_eq!(access("/srv", json!({ "read": ["/"] })), writable);
    assert_eq!(access("/srv", json!({ "workspace_access": "read", "write": ["/"] })), read_only);
    assert_eq!(access("/usr/share", json!({ "read": ["/srv"], "write": ["/"] })), read_only);
}
