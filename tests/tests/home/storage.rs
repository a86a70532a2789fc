//! Caches and named homes last, within their bounds.

use std::io::Write;
use std::process::Stdio;

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::{Value, json};

use crate::support::{Calls, contains, failed, sbx, spawn_until_ready, utf8};

in_every_mode!(
    caches_last_for_one_workspace,
    the_next_project_at_a_path_has_caches_of_its_own,
    the_hosts_caches_are_read_and_never_written,
    a_copy_and_read_only_read_the_caches_and_never_change_them,
    strict_and_a_sandbox_without_a_workspace_have_none,
    a_lasting_sandbox_keeps_its_caches_when_it_ends,
    runs_at_the_same_time_lose_nothing,
    caches_stay_within_their_limit,
    uv_is_told_to_copy_from_its_cache,
    variables_move_the_caches,
    a_token_in_a_hidden_path_is_not_kept,
    the_hosts_npm_index_is_not_shown,
    the_newer_of_a_kept_file_and_the_hosts_wins,
    a_download_on_the_host_is_noticed_among_many_kept_files,
    a_file_that_was_only_opened_is_not_kept,
    nothing_left_in_a_cache_stops_or_redirects_a_start,
    nothing_left_in_a_named_home_stops_or_redirects_a_start,
    a_go_build_is_warm_the_second_time,
    a_named_home_lasts_and_is_shared,
    another_sandbox_with_the_home_cannot_uncover_a_hidden_file,
    a_grant_that_another_sandbox_with_the_home_removes_gets_a_warning,
    a_decoy_in_the_home_is_not_taken_for_the_repository,
    a_named_home_follows_the_settings_but_keeps_edits,
    a_named_home_needs_a_plain_name_and_its_place,
    a_named_home_lasts_with_strict_and_with_a_copy,
    df_shows_what_prune_then_frees,
);

/// The output of a script that must succeed with no warning.
#[track_caller]
fn quiet(world: &World, flags: &[&str], script: &str) -> String {
    let ran = world.run(flags, &format!("set -e; {script}"));
    assert_eq!(ran.stderr, "", "{script}: {ran:#?}");
    ran.success()
}

fn stored(world: &World) -> Vec<Value> {
    let usage: Value = sbx(world, &["df", "--json"]).success().parse().unwrap();
    usage["items"].as_array().unwrap().clone()
}

/// All that a change to the host's home would show in.
fn host_home(world: &World) -> String {
    world.on_host("find ~ -printf '%p %y %m %s %T@ %C@\\n' | sort")
}

fn caches_last_for_one_workspace(mode: Mode) {
    let world = World::new(mode);
    let other = world.write("other/file", "").with_file_name("");
    let files = "~/.cache/tool/a ~/.npm/_cacache/a ~/go/pkg/mod/a ~/.cargo/registry/a ~/.unlisted/a";
    quiet(&world, &[], &format!("for f in {files}; do mkdir -p ${{f%/a}}; echo x >$f; done"));
    let count = format!("cat {files} 2>/dev/null | wc -l");
    assert_eq!(quiet(&world, &[], &count), "4");
    assert_eq!(quiet(&world, &["--workspace", utf8(&other)], &count), "0");
    quiet(&world, &[], "rm -r ~/.cache/tool ~/go/pkg/mod/a");
    assert_eq!(quiet(&world, &[], &count), "2");
    assert_eq!(world.on_host("ls -A ~"), "");
}

fn the_next_project_at_a_path_has_caches_of_its_own(mode: Mode) {
    let world = World::new(mode);
    let clone = world.write("clone/file", "").with_file_name("");
    let flags = ["--workspace", utf8(&clone)];
    quiet(&world, &flags, "mkdir -p ~/.cache; echo poison >~/.cache/a");
    quiet(&world, &flags, "test -e ~/.cache/a");
    std::fs::remove_dir_all(&clone).unwrap();
    world.write("clone/file", "");
    quiet(&world, &flags, "test ! -e ~/.cache/a");
}

fn the_hosts_caches_are_read_and_never_written(mode: Mode) {
    let world = World::new(mode);
    for name in ["uv/read", "uv/changed", "uv/d/removed", "unlisted/token"] {
        world.write(world.home.join(".cache").join(name), "host\n");
    }
    let before = host_home(&world);
    quiet(&world, &[], "cd ~/.cache/uv; echo own >>changed; echo own >d/new; rm d/removed; test ! -e ../unlisted");
    assert_eq!(quiet(&world, &[], "cd ~/.cache/uv; cat read changed d/new"), "host\nhost\nown\nown");
    assert_eq!(host_home(&world), before);
}

fn a_copy_and_read_only_read_the_caches_and_never_change_them(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.cache/uv/host", "host\n");
    quiet(&world, &[], "cd ~/.cache; echo kept | tee a uv/a");
    let read = "cd ~/.cache; cat a uv/*";
    for flags in [&["--cow"][..], &["--profile", "read-only"]] {
        let ran = world.run(flags, &format!("set -e; {read}; echo changed | tee a uv/b >uv/host; rm uv/a"));
        assert_eq!(ran.success(), "kept\nkept\nhost");
        assert_eq!(quiet(&world, &[], read), "kept\nkept\nhost");
    }
}

/// Flags for `strict` that also start where cgroups or ID-mapping are missing.
fn strict(world: &World) -> [&'static str; 2] {
    world.write("strict.toml", "extends = 'strict'\n[layers]\ncgroup = 'optional'\nid_mapping = 'optional'");
    ["--profile", "../strict.toml"]
}

fn strict_and_a_sandbox_without_a_workspace_have_none(mode: Mode) {
    let world = World::new(mode);
    let script = "cat ~/.cache/a ~/.cache/uv/a 2>/dev/null || :; mkdir -p ~/.cache; echo other >~/.cache/a";
    quiet(&world, &[], "mkdir -p ~/.cache; echo kept >~/.cache/a");
    for _ in 0..2 {
        let mut wire = world.connect();
        let id = wire.call("create_sandbox", json!({ "caller_env": { "HOME": world.home } }))["sandbox_id"].take();
        wire.call("use_sandbox", json!({ "sandbox_id": id }));
        assert_eq!(wire.output(script), "");
        wire.call("destroy_sandbox", json!({ "sandbox_id": id }));
    }
    world.write("home/.cache/uv/a", "host");
    for _ in 0..2 {
        assert_eq!(world.run(&strict(&world), script).success(), "");
    }
    assert_eq!((quiet(&world, &[], "cat ~/.cache/a").as_str(), stored(&world).len()), ("kept", 1));
}

fn a_lasting_sandbox_keeps_its_caches_when_it_ends(mode: Mode) {
    let mut world = World::new(mode);
    let (mut wire, id) = world.sandbox(json!({}));
    wire.output("mkdir -p ~/.cache; echo removed >~/.cache/a");
    wire.start("echo started; cat");
    assert_eq!(world.run(&[], "cat ~/.cache/a").stdout, "");
    sbx(&world, &["rm", &id]).success();
    assert_eq!(quiet(&world, &[], "cat ~/.cache/a"), "removed");

    let (mut wire, _) = world.sandbox(json!({}));
    wire.output("echo stopped >~/.cache/a");
    world.restart();
    assert_eq!(quiet(&world, &[], "cat ~/.cache/a"), "stopped");
}

fn runs_at_the_same_time_lose_nothing(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.cache/uv/host", "");
    quiet(&world, &[], "echo old >~/.cache/uv/old");
    let start = |name| {
        let script = format!(
            "set -e; cd ~/.cache/uv; mkdir d; touch d/{name}; yes {name} | head -n 100000 >same
            echo ready; read; grep -q old old; test $(uniq same) = {name}"
        );
        spawn_until_ready(world.sbx(&["run", "--", "bash", "-c", &script]).stdin(Stdio::piped())).0
    };
    let mut runs = ["a", "b", "c", "d"].map(start);
    runs.iter_mut().for_each(|run| run.stdin.take().unwrap().write_all(b"\n").unwrap());
    runs.iter_mut().for_each(|run| assert!(run.wait().unwrap().success()));
    let read = "cd ~/.cache/uv; echo d/*; uniq same | wc -l; wc -l <same";
    assert_eq!(quiet(&world, &[], read), "d/a d/b d/c d/d\n1\n100000");
}

fn caches_stay_within_their_limit(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.cache/uv/host", "");
    world.write("small.toml", "limits.caches = '1M'");
    world.write("none.toml", "limits.caches = 0");
    let (small, none) = (["--profile", "../small.toml"], ["--profile", "../none.toml"]);
    let list = "ls ~/.cache/uv | xargs";
    quiet(&world, &small, "head -c 600K /dev/zero >~/.cache/uv/first");
    failed(&world.run(&small, "head -c 2M /dev/zero >~/.cache/uv/large"), 0, &["nothing was added", "limits.caches"]);
    assert_eq!(quiet(&world, &none, &format!("{list}; touch ~/.cache/uv/unkept")), "host");
    assert_eq!(quiet(&world, &small, list), "first host");
    quiet(&world, &small, "head -c 600K /dev/zero >~/.cache/uv/second");
    assert_eq!(quiet(&world, &small, list), "host second");
}

fn uv_is_told_to_copy_from_its_cache(mode: Mode) {
    assert_eq!(quiet(&World::new(mode), &[], "echo $UV_LINK_MODE"), "copy");
}

fn variables_move_the_caches(mode: Mode) {
    let world = World::new(mode);
    for name in ["go/host", "xdg/uv/host", "xdg/unlisted/token"] {
        world.write(name, "host\n");
    }
    let run = |script: &str| {
        let places = [("GOCACHE", "go"), ("XDG_CACHE_HOME", "xdg"), ("PIP_CACHE_DIR", "missing/pip")];
        let mut sbx = world.sbx(&["run", "--", "bash", "-ec", script]);
        finish(sbx.envs(places.map(|(name, place)| (name, world.top.join(place))))).success()
    };
    let own = "$GOCACHE/a $XDG_CACHE_HOME/a $XDG_CACHE_HOME/uv/a $PIP_CACHE_DIR/a";
    run(&format!("mkdir -p $PIP_CACHE_DIR; echo own | tee {own}; test ! -e $XDG_CACHE_HOME/unlisted"));
    assert_eq!(run(&format!("cat {own} $GOCACHE/host $XDG_CACHE_HOME/uv/host | xargs")), "own own own own host host");
    assert_eq!(world.on_host("find ../go ../xdg -name a; test ! -e ../missing"), "");
}

fn a_token_in_a_hidden_path_is_not_kept(mode: Mode) {
    let world = World::new(mode);
    let login = "mkdir -p ~/.cache/huggingface; cd ~/.cache/huggingface; echo Hunter2x >token; echo $$ >model";
    for _ in 0..2 {
        quiet(&world, &[], login);
        assert_eq!(quiet(&world, &[], "ls ~/.cache/huggingface"), "model");
    }
    let mut search = std::process::Command::new("find");
    assert_eq!(finish(search.arg(world.top.join("daemon")).args(["-name", "token"])).success(), "");
}

fn the_hosts_npm_index_is_not_shown(mode: Mode) {
    let world = World::new(mode);
    let install = || {
        world.write("home/.npm/_cacache/index-v5/a/bucket", "https://u:Hunter2x@a.test/\n");
        world.write("home/.npm/_cacache/content-v2/a", "package\n");
    };
    let read = "grep -rh '' ~/.npm | sort";
    install();
    assert_eq!(quiet(&world, &[], read), "package");
    assert_eq!(quiet(&world, &["--home", "mine"], read), "package");
    quiet(&world, &[], "cd ~/.npm/_cacache/index-v5; mkdir a; echo own >>a/bucket");
    install();
    assert_eq!(quiet(&world, &[], read), "own\npackage");
}

fn the_newer_of_a_kept_file_and_the_hosts_wins(mode: Mode) {
    let world = World::new(mode);
    let inside = |script| quiet(&world, &[], &format!("mkdir -p ~/.cache/uv; cd ~/.cache/uv; {script}"));
    let outside = |script| world.on_host(&format!("mkdir -p ~/.cache/uv; cd ~/.cache/uv; {script}"));

    // The host has no such cache at first.
    inside("mkdir -p a/b; echo own | tee db other a/b/index; chmod 555 a/b");
    outside("echo host >db");
    assert_eq!(inside("cat db other"), "host\nown");
    // A shadow, whose time a command cannot move ahead.
    inside("echo own >>db; touch -d tomorrow db");
    assert_eq!(inside("cat db"), "host\nown");
    outside("echo HOST >db");
    assert_eq!(inside("cat db"), "HOST");
    // The host gets a name that only the workspace had.
    outside("mkdir -p a/b; echo host >a/b/index");
    assert_eq!(inside("cat a/b/index other; stat -c %a a/b"), "host\nown\n555");

    // The host's file changes while the sandbox that changed it still runs.
    let (mut wire, id) = world.sandbox(json!({}));
    wire.output("echo own >~/.cache/uv/db");
    outside("echo later >db");
    sbx(&world, &["rm", &id]).success();
    assert_eq!(inside("cat db"), "later");
}

fn a_download_on_the_host_is_noticed_among_many_kept_files(mode: Mode) {
    let world = World::new(mode);
    let fill = "mkdir -p ~/.npm/_cacache; cd ~/.npm/_cacache; mkdir -p tmp index/{100..300}";
    world.on_host(&format!("{fill}; echo old | tee index/{{100..300}}/bucket"));
    quiet(&world, &[], &format!("{fill}; echo own | tee index/{{100..300}}/bucket"));
    let read = "cat ~/.npm/_cacache/index/{299,300}/bucket";
    assert_eq!(quiet(&world, &[], read), "own\nown");
    world.on_host("cd ~/.npm/_cacache; echo new >tmp/a; mv tmp/a index/300/bucket");
    assert_eq!(quiet(&world, &[], read), "own\nnew");
}

fn a_file_that_was_only_opened_is_not_kept(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.cache/pre-commit/db.db", "host");
    quiet(&world, &[], ": <>~/.cache/pre-commit/db.db");
    assert_eq!(stored(&world), [Value::Null; 0]);
    // The same size and time do not make it the same file.
    for content in ["mine", "next"] {
        let replace = format!("cd ~/.cache/pre-commit; printf {content} >new; touch -r db.db new; mv new db.db");
        quiet(&world, &[], &replace);
        assert_eq!(quiet(&world, &[], "cat ~/.cache/pre-commit/db.db"), content);
    }
}

/// Each leaves something at `$p`, which is on the way to a later sandbox's mounts or settings.
const OBSTACLES: [&str; 8] = [
    "ln -s $OLDPWD $p",
    "ln -s $OLDPWD/../outside $p",
    "ln -s $p $p",
    "touch $p; chmod 0 $p",
    "mkfifo $p",
    "mkdir -p $p/wheels $p/registry; touch $p/a; chmod 0 $p/* $p",
    "mkdir $p; touch $p/$'\\xff\\n'; chmod 500 $p",
    "touch $p $p.~{1..200}~",
];

/// Has a sandbox leave each obstacle at `~/{place}`. Then the host gets the cache `{place}/{cache}`, which the next
/// sandbox must show.
fn check_obstacles(mode: Mode, flags: &[&str], place: &str, cache: &str) {
    for obstacle in OBSTACLES {
        let world = World::new(mode);
        world.write("outside/file", "");
        quiet(&world, flags, &format!("cd; mkdir -p .cache; touch .cache/kept; p=~/{place}; {obstacle}"));
        world.write(world.home.join(place).join(cache).join("file"), "host");
        world.write("home/.cargo/config.toml", "[alias]\nb = 'build'");
        let before = host_home(&world);
        for _ in 0..2 {
            let ran = world.run(flags, &format!("cd ~/{place}/{cache} && cat file && touch new ~/.cache/kept"));
            assert_eq!((ran.stdout.as_str(), ran.code), ("host", Some(0)), "{obstacle}: {ran:#?}");
        }
        assert_eq!(
            (world.on_host("find . ../outside -mindepth 1"), host_home(&world)),
            ("../outside/file".into(), before)
        );
        sbx(&world, &["df"]).success();
        sbx(&world, &["prune"]).success();
    }
}

fn nothing_left_in_a_cache_stops_or_redirects_a_start(mode: Mode) {
    check_obstacles(mode, &[], ".cache/pip", "wheels");
}

fn nothing_left_in_a_named_home_stops_or_redirects_a_start(mode: Mode) {
    check_obstacles(mode, &["--home", "mine"], ".cargo", "registry");
    let world = World::new(mode);
    quiet(&world, &["--home", "mine"], "echo kept >~/.note; chmod 0 ~");
    assert_eq!(quiet(&world, &["--home", "mine"], "cat ~/.note"), "kept");
}

fn a_go_build_is_warm_the_second_time(mode: Mode) {
    let world = World::new(mode);
    if finish(world.command("sh").args(["-c", "command -v go"])).code != Some(0) {
        assert!(std::env::var_os("CI").is_none(), "go is not installed");
        return eprintln!("skipped: go is not installed");
    }
    world.write("workspace/go.mod", "module a.test/a\n\ngo 1.18\n");
    world.write("workspace/a.go", "package a\n\nfunc A() int { return 1 }\n");
    // `-v` names each package that is compiled.
    assert_eq!(quiet(&world, &[], "go build -v 2>&1"), "a.test/a");
    assert_eq!(quiet(&world, &[], "go build -v 2>&1"), "");
}

fn a_named_home_lasts_and_is_shared(mode: Mode) {
    let mut world = World::new(mode);
    let other = world.write("other/file", "").with_file_name("");
    let (mut wire, _) = world.sandbox(json!({ "filesystem": { "named_home": "mine" } }));
    wire.output("echo first >~/note");
    quiet(&world, &["--home", "mine", "--workspace", utf8(&other)], "echo second >>~/note");
    assert_eq!(wire.output("cat ~/note"), "first\nsecond");
    world.restart();
    assert_eq!(quiet(&world, &["--home", "mine"], "cat ~/note"), "first\nsecond");
    quiet(&world, &["--home", "another"], "test ! -e ~/note");
    quiet(&world, &[], "test ! -e ~/note");
    assert_eq!(world.on_host("ls -A ~"), "");
}

fn another_sandbox_with_the_home_cannot_uncover_a_hidden_file(mode: Mode) {
    let world = World::new(mode);
    let secret = world.write("home/b/granted/secret", "Hunter2x");
    let (granted, first) = (secret.with_file_name(""), world.write("home/a/granted/secret", "").with_file_name(""));
    let (mut other, _) = world.sandbox(json!({ "filesystem": { "named_home": "mine" } }));
    other.output("cd; mkdir -p a/granted b/granted; touch a/granted/secret b/granted/secret");
    // This is `renameat2`, and its flag exchanges the two.
    let call = format!("syscall {}, -100, $n[0], -100, $n[1], 2", if cfg!(target_arch = "x86_64") { 316 } else { 276 });
    other.start(&format!("cd; echo started; timeout 120 perl -e '@n = qw(a b); 1 until {call}'"));
    let flags = ["--home", "mine", "--ro", utf8(&granted), "--hide", utf8(&secret)];
    world.write("beside.toml", format!("[filesystem]\nwrite = [{first:?}]\nprotect = [{first:?}]"));
    world.write("around.toml", format!("[filesystem]\nsystem = [{0:?}]\nprotect = [{0:?}]", world.top));
    let (beside, around) = (["--profile", "../beside.toml"], ["--profile", "../around.toml"]);
    for more in [&[][..], &beside, &around].repeat(15) {
        let read = "for i in {1..20}; do cat ~/{a,b}/granted/secret; done 2>/dev/null; echo ran";
        let ran = world.run(&[&flags, more].concat(), read);
        assert!(ran.stdout == "ran\n" || more == beside && ran.stderr.contains("has moved its place"), "{ran:#?}");
    }
}

fn a_decoy_in_the_home_is_not_taken_for_the_repository(mode: Mode) {
    let world = World::new(mode);
    world.on_host("git init -q ~/w");
    let (workspace, script) = (world.home.join("w"), "echo ready; read a");
    let mut run = world.sbx(&["run", "--home", "mine", "--workspace", utf8(&workspace), "--", "sh", "-c", script]);
    let mut run = spawn_until_ready(run.stdin(Stdio::piped()).stderr(Stdio::piped())).0;
    quiet(&world, &["--home", "mine"], "cd; mv w moved; mkdir -p w/.git; touch w/.git/config");
    world.on_host("git -C ~/w config a.b c");
    run.stdin.take().unwrap().write_all(b"\n").unwrap();
    contains(String::from_utf8(run.wait_with_output().unwrap().stderr).unwrap(), "is no longer protected");
}

fn a_grant_that_another_sandbox_with_the_home_removes_gets_a_warning(mode: Mode) {
    let world = World::new(mode);
    let granted = world.write("home/a/granted/file", "").with_file_name("");
    let mut run = world.sbx(&["run", "--home", "mine", "--rw", utf8(&granted), "--", "sh", "-c", "echo ready; read a"]);
    let mut run = spawn_until_ready(run.stdin(Stdio::piped()).stderr(Stdio::piped())).0;
    quiet(&world, &["--home", "mine"], "rm -r ~/a");
    run.stdin.take().unwrap().write_all(b"\n").unwrap();
    contains(String::from_utf8(run.wait_with_output().unwrap().stderr).unwrap(), "a/granted is no longer the host's");
    assert!(granted.join("file").exists());
}

fn a_named_home_follows_the_settings_but_keeps_edits(mode: Mode) {
    let world = World::new(mode);
    let configure = |name: &str| {
        world.write("home/.npmrc", format!("registry=https://{name}.test/\n//a.test/:_authToken=Hunter2x"));
        world.write("home/.gitconfig", format!("[user]\nname = {name}"));
    };
    let inside = |script| quiet(&world, &["--home", "mine"], script);
    let read = "git config user.name; cat ~/.npmrc";
    for name in ["first", "second"] {
        configure(name);
        assert_eq!(inside(read), format!("{name}\nregistry=https://{name}.test/"));
    }
    inside("echo login >~/.npmrc");
    configure("third");
    assert_eq!(inside(read), "third\nlogin");
    inside("git config --global user.name mine");
    configure("fourth");
    assert_eq!(inside(read), "mine\nlogin");
}

fn a_named_home_needs_a_plain_name_and_its_place(mode: Mode) {
    let world = World::new(mode);
    for name in ["", "..", ".hidden", "a/b", "../caches", "two words", &"a".repeat(65)] {
        failed(&world.run(&["--home", name], "true"), 125, &["cannot name a home"]);
    }
    for flag in ["--rw", "--ro"] {
        failed(&world.run(&["--home", "mine", flag, utf8(&world.home)], "true"), 125, &["leave out one"]);
    }
    assert_eq!(stored(&world), [Value::Null; 0]);
    let granted = world.write("home/a/b/file", "").with_file_name("");
    quiet(&world, &["--home", "mine", "--rw", utf8(&granted)], "echo written >~/a/b/file");
    assert_eq!(world.on_host("cat ~/a/b/file"), "written");
}

fn a_named_home_lasts_with_strict_and_with_a_copy(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.npmrc", "registry=https://a.test/");
    world.write("home/.cache/uv/host", "");
    let strict = [&strict(&world)[..], &["--home", "mine"]].concat();
    assert_eq!(world.run(&strict, "ls -A ~; echo strict >~/note").success(), "");
    world.run(&["--cow", "--home", "mine"], "echo copy >>~/note; touch changed").success();
    assert_eq!(quiet(&world, &["--home", "mine"], "cat ~/note; ls"), "strict\ncopy");
}

fn df_shows_what_prune_then_frees(mode: Mode) {
    let world = World::new(mode);
    quiet(&world, &[], "mkdir -p ~/go/pkg/mod/a; head -c 2M /dev/zero >~/go/pkg/mod/a/b; chmod -R a-w ~/go/pkg/mod/a");
    quiet(&world, &[], "test -e ~/go/pkg/mod/a/b");
    let [cache] = &stored(&world)[..] else { panic!("one item was expected") };
    assert_eq!((&cache["kind"], &cache["name"]), (&json!("cache"), &json!(world.workspace)));
    assert!((2 << 20..3 << 20).contains(&cache["bytes"].as_u64().unwrap()), "{cache}");
    contains(sbx(&world, &["prune"]).success(), "removed cache");
    assert_eq!(stored(&world), [Value::Null; 0]);
    quiet(&world, &[], "test ! -e ~/go/pkg/mod/a");
}
