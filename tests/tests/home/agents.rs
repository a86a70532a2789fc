//! The profiles of coding agents, with a shell in the agent's place. `cargo xtask agents` runs the agents themselves.

use sandboxd_tests::{Mode, World, in_every_mode};
use serde_json::json;

use crate::support::{Calls, contains, failed, sbx};

in_every_mode!(
    an_agent_has_a_home_of_its_own,
    what_an_agent_outside_would_run_is_guarded_or_reported,
    what_appears_behind_a_link_is_reported,
);

const CLAUDE: [&str; 2] = ["--profile", "claude"];
const OWN_CLAUDE: &str = "home/.config/sandboxd/profiles/claude.toml";

fn an_agent_has_a_home_of_its_own(mode: Mode) {
    let world = World::new(mode);
    let settings =
        "\u{feff}{ \"model\": \"mine\", // Hunter2x\r\n \"env\": { \"ANTHROPIC_API_KEY\": \"Hunter2x\" } }\r\n";
    world.write("home/.claude/settings.json", settings);
    world.write("home/.claude/skills/a/SKILL.md", "skill\n");
    for path in [".claude/.credentials.json", ".claude.json", ".claude/skills/a/.env", ".codex/AGENTS.md"] {
        world.write(world.home.join(path), "Hunter2x");
    }
    // As the native installer leaves it.
    world.write("home/.local/share/claude/versions/1", "#!/bin/sh\necho agent");
    world.on_host(
        "cd ~/.local; chmod +x share/claude/versions/1; mkdir bin; ln -s $PWD/share/claude/versions/1 bin/claude",
    );
    let on_host = || world.on_host("find ~ -type f -exec cksum {} + | sort");
    let before = on_host();

    let script = "set -e; ~/.local/bin/claude; cd ~/.claude; cat skills/a/SKILL.md; tr -d ' \n' <settings.json
        grep -rs Hunter2x ~ || true; echo login >.credentials.json; echo hook >settings.json
        ! touch skills/planted ~/.local/share/claude/versions/1 2>/dev/null";
    assert_eq!(world.run(&CLAUDE, script).success(), "agent\nskill\n{\"model\":\"mine\"}");
    assert_eq!(world.run(&CLAUDE, "cat ~/.claude/.credentials.json").success(), "login");
    assert_eq!(on_host(), before);
    for flags in [&[][..], &["--profile", "codex"]] {
        world.run(flags, "test ! -e ~/.claude").success();
    }
}

fn what_an_agent_outside_would_run_is_guarded_or_reported(mode: Mode) {
    let world = World::new(mode);
    let files = [".claude/settings.local.json", ".mcp.json", ".codex/config.toml", ".gemini/settings.json"];
    let files = [&files[..], &["opencode.json", "opencode.jsonc", ".opencode/plugins/a.js", ".agents/a"]].concat();
    let write =
        format!("for f in {}; do mkdir -p $(dirname $f) && echo {{}} >$f && echo $f; done; true", files.join(" "));

    let first = world.run(&CLAUDE, &format!("git init -q; {write}"));
    assert_eq!(Vec::from_iter(first.success().lines()), files);
    for file in &files {
        let top = world.workspace.join(file.split('/').next().unwrap());
        assert_eq!(first.stderr.matches(&format!("{} has appeared", top.display())).count(), 1, "{first:#?}");
    }
    assert_eq!(first.stderr.matches("has appeared").count(), files.len(), "{first:#?}");

    let second = world.run(&CLAUDE, &write);
    assert!(second.success().is_empty() && !second.stderr.contains("has appeared"), "{second:#?}");
}

fn what_appears_behind_a_link_is_reported(mode: Mode) {
    let world = World::new(mode);
    world.on_host("ln -s servers.json .mcp.json; git init -q; rm -r .git/hooks; ln -s ../hooks .git/hooks");
    assert_eq!(world.run(&CLAUDE, "touch other").stderr, "");
    let ran = world.run(&CLAUDE, "echo {} >.mcp.json; mkdir hooks");
    failed(&ran, 0, &["workspace/servers.json has appeared", "workspace/hooks has appeared"]);
}

#[test]
fn the_users_own_file_of_an_agents_name_wins_and_can_extend_it() {
    let world = World::new(Mode::User);
    let which =
        |name| world.run(&["--profile", name], "echo $OWN ${CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC+agent}").success();
    let row = || {
        let listed = sbx(&world, &["profile", "list"]).success();
        String::from_iter(listed.lines().filter(|row| row.starts_with("claude ")))
    };
    assert_eq!(which("claude"), "agent");
    contains(row(), "built-in");
    let (mut copy, id) = world.sandbox(json!({ "profile": "claude", "filesystem": { "copy_on_write": true } }));

    world.write(OWN_CLAUDE, "env.set.OWN = 'own'");
    assert_eq!([which("claude"), which("built-in:claude")], ["own", "agent"]);
    assert!(row().contains(OWN_CLAUDE) && !row().contains("built-in"), "{}", row());
    // A copy starts again after an apply, with the rules that it was made with.
    copy.output("touch new");
    sbx(&world, &["apply", &id]).success();
    assert_eq!(copy.output("echo ${OWN-unset}"), "unset");

    world.write(OWN_CLAUDE, "extends = 'claude'\nenv.set.OWN = 'own'");
    assert_eq!(which("claude"), "own agent");
    for (extended, wanted) in [("claude", "own agent"), ("codex", "")] {
        world.write("workspace/sbx.toml", format!("extends = '{extended}'"));
        sbx(&world, &["trust", "--yes"]).success();
        assert_eq!(world.run(&[], "echo $OWN ${CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC+agent}").success(), wanted);
    }
}

#[test]
fn the_file_that_opencode_needs_is_asked_for() {
    let world = World::new(Mode::User);
    let warnings = |after| {
        world.on_host(after);
        world.run(&["--profile", "opencode"], "true").stderr
    };
    assert_eq!(warnings("true"), "");
    contains(warnings("mkdir .opencode"), ".opencode/.gitignore");
    assert_eq!(warnings("touch .opencode/.gitignore"), "");
}

#[test]
fn a_key_is_a_placeholder_with_the_proxy_and_absent_without() {
    let world = World::new(Mode::User);
    let key = |flags| {
        let run = format!("sbx run --profile claude {flags} -- sh -c 'echo ${{ANTHROPIC_API_KEY-unset}}'");
        world.on_host(&format!("ANTHROPIC_API_KEY=dummy-key-0123456789 {run}"))
    };
    assert_eq!(
        ["", "--net none", "--net host"].map(key),
        ["sbx-secret-ANTHROPIC_API_KEY-placeholder", "unset", "unset"]
    );
}

#[test]
fn no_key_comes_in_with_free_text() {
    const RANDOM: &str = "4f9Xq2Lm7Zr8Tb1Vc6Ny3Hd5";
    let world = World::new(Mode::User);
    for (path, text) in [
        ("CLAUDE.md", "mine is Hunter2x-own".to_owned()),
        ("skills/a/SKILL.md", "npm_config_registry and sk-learn-is-a-library".to_owned()),
        ("skills/a/run.sh", "call Hunter2x-own".to_owned()),
        ("skills/a/.env.local", "A=Hunter2x".to_owned()),
        ("skills/a/token.json", format!(r#"{{ "client_secret": "{RANDOM}" }}"#)),
        ("skills/a/.git/config", "url = https://me:Hunter2x@a.test".to_owned()),
        ("hooks/a.sh", format!("call sk-or-v1-{RANDOM}")),
        ("hooks/b.sh", format!("curl https://hooks.a.test/services/{RANDOM}")),
    ] {
        world.write(format!("home/.claude/{path}"), text + "\n");
    }
    (0..1025).for_each(|index| drop(world.write(format!("home/.claude/commands/{index}"), "")));
    world.write("home/.claude/commands/deep/key", "Hunter2x");
    let script = format!("cd ~/.claude; cat CLAUDE.md skills/a/SKILL.md; grep -rsl -e Hunter2x -e {RANDOM} .; true");
    let mut sbx = world.sbx(&["run", "--profile", "claude", "--", "sh", "-c", &script]);
    let ran = sandboxd_tests::finish(sbx.env("ANTHROPIC_API_KEY", "Hunter2x-own"));
    let expected = "mine is sbx-secret-ANTHROPIC_API_KEY-placeholder\nnpm_config_registry and sk-learn-is-a-library";
    assert_eq!((ran.success().as_str(), ran.stderr.matches("left out").count()), (expected, 7), "{ran:#?}");
}

#[test]
fn settings_are_chosen_by_name() {
    let world = World::new(Mode::User);
    world.write("home/.gemini/GEMINI.md", "mine");
    let run = |names: &str| {
        world.write("own.toml", format!("\nfilesystem.settings = [{names}]"));
        world.run(&["--profile", "../own.toml"], "cat ~/.gemini/GEMINI.md")
    };
    assert_eq!(run("'gemini'").success(), "mine");
    failed(&run("'gemni'"), 125, &["own.toml:2:", "did you mean `gemini`?"]);
    failed(&run("'npm'"), 125, &["it takes claude, codex, gemini, opencode"]);
}

#[test]
fn init_offers_the_users_registries_and_allows_none() {
    let world = World::new(Mode::User);
    world.write("home/.npmrc", "registry=https://a:Hunter2x@npm.test/");
    world.on_host("PIP_INDEX_URL=https://pip.test:8443/simple sbx init");
    let written = world.on_host("cat sbx.toml");
    contains(&written, "\n# allow = [\"npm.test\", \"pip.test:8443\"]\n");
    assert!(!written.contains("Hunter2x") && !sbx(&world, &["profile", "show"]).success().contains("npm.test"));

    world.on_host("sed -i 's/^# allow/allow/' sbx.toml; sbx trust --yes");
    contains(sbx(&world, &["profile", "show"]).success(), "pip.test:8443");
}
