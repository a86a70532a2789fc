//! The settings of coding agents, which come in only on request.

use serde_json::{Value, json};

use crate::Home;

const CLAUDE: &str = ".claude/settings.json";
const CODEX: &str = ".codex/config.toml";
const GEMINI: &str = ".gemini/settings.json";
const OPENCODE: &str = ".config/opencode/opencode.jsonc";

fn home(tool: &'static str, files: &[(&str, &str)]) -> Home {
    Home { optional_tools: vec![tool], ..Home::with(files) }
}

#[track_caller]
fn check_json(tool: &'static str, path: &str, text: &str, wanted: Value) {
    assert_eq!(serde_json::from_str::<Value>(&home(tool, &[(path, text)]).copy(path)).unwrap(), wanted);
}

#[test]
fn only_the_tool_that_is_asked_for_is_read() {
    let files = [(CLAUDE, r#"{ "model": "a" }"#), (OPENCODE, r#"{ "model": "b" }"#), (".claude/commands/a.md", "A")];
    let plain = Home::with(&files).read();
    assert!(plain.files.is_empty() && plain.shown.is_empty(), "{plain:?}");
    let home = home("claude", &files);
    let settings = home.read();
    assert_eq!(Vec::from_iter(settings.files.into_iter().map(|file| file.at)), [home.path(CLAUDE)]);
    assert_eq!(settings.shown, [home.path(".claude/commands")]);
}

#[test]
fn claude_keeps_each_rule_and_hook_that_has_no_secret() {
    let deny = ["Read(./.env)", "Read(**/*token.json)", "Bash(curl -H:*)"];
    let allow = ["Bash(npm run test:*)", "Bash(gh auth:*)", "WebFetch(domain:a.test)"];
    let hook = |command: &str| json!({ "matcher": "Edit|Write", "hooks": [{ "type": "command", "command": command }] });
    let text = json!({
        "model": "claude-sonnet-4-5-20250929", "apiKeyHelper": "echo Hunter2x", "sandbox": { "enabled": true },
        "unheard": "Hunter2x", "nothing": null, "cleanupPeriodDays": 20,
        "env": { "ANTHROPIC_AUTH_TOKEN": "Hunter2x", "A": "Hunter2x", "ANTHROPIC_BASE_URL": "https://Hunter2x@a.test" },
        "permissions": {
            "deny": deny,
            "allow": [allow[0], "Bash(mysql -pHunter2x)", "Bash(DB=Hunter2x make:*)", allow[1], allow[2]],
        },
        "hooks": { "PostToolUse": [hook("curl -u a:Hunter2x a.test"), hook("cargo fmt")] },
        "statusLine": { "type": "command", "command": "TOKEN=Hunter2x status" },
    });
    let wanted = json!({
        "model": "claude-sonnet-4-5-20250929", "cleanupPeriodDays": 20,
        "env": { "ANTHROPIC_BASE_URL": "https://a.test" },
        "permissions": { "deny": deny, "allow": allow },
        "hooks": { "PostToolUse": [hook("cargo fmt")] },
    });
    check_json("claude", CLAUDE, &text.to_string(), wanted);
}

#[test]
fn codex_gets_its_fixed_values_whatever_the_host_has() {
    let fixed = "sandbox_mode = 'danger-full-access'\ncheck_for_update_on_startup = false\nanalytics.enabled = false
        features.apps = false\nfeatures.plugins = false\n";
    let kept = "model = 'a'\nfeatures.memories = true
        model_providers.a = { name = 'A', base_url = 'https://a.test/v1', env_key = 'A_TOKEN' }";
    let text = "model = 'a'\nsandbox_mode = 'workspace-write'\nanalytics.enabled = true\nfeatures.memories = true
        skills.config = [{ path = '/Hunter2x', enabled = false }]
        mcp_servers.a = { command = 'a', enabled = true, env.A = 'Hunter2x' }
        [model_providers.a]\nname = 'A'\nbase_url = 'https://a.test/v1'\nenv_key = 'A_TOKEN'
        experimental_bearer_token = 'Hunter2x'\nhttp_headers.X = 'Hunter2x'";
    for (files, wanted, warnings) in
        [(&[(CODEX, text)][..], kept, 0), (&[], "", 0), (&[(CODEX, "model = Hunter2x")], "", 1)]
    {
        let mut settings = home("codex", files).read();
        let copy = settings.files.remove(0).content.unwrap().parse::<toml::Table>().unwrap();
        assert_eq!((copy, settings.warnings.len()), (format!("{fixed}{wanted}").parse().unwrap(), warnings));
    }
    let (rules, rule) =
        (".codex/rules/default.rules", "prefix_rule(pattern=[\"git\", \"push\"], decision=\"forbidden\")\n");
    let text = format!("prefix_rule(pattern=[\"mysql\", \"-pHunter2x\"], decision=\"allow\")\n{rule}");
    assert_eq!(home("codex", &[(rules, &text)]).copy(rules), rule);
}

#[test]
fn gemini_may_have_comments() {
    let text = r#"{ "ui": { "theme": "GitHub" }, /* Hunter2x */ "tools": { "sandbox": true, "exclude": ["write_file"], },
        "general": { "vimMode": true }, "mcpServers": { "a": { "trust": true, "url": "https://a.test/Hunter2x" } } }"#;
    let wanted = json!({
        "ui": { "theme": "GitHub" }, "tools": { "exclude": ["write_file"] }, "privacy": { "usageStatisticsEnabled": false },
        "general": { "vimMode": true, "enableAutoUpdate": false, "enableAutoUpdateNotification": false },
    });
    check_json("gemini", GEMINI, text, wanted);
}

#[test]
fn opencode_keeps_the_order_of_rules_and_references_to_keys() {
    let rules = r#""permission":{"read":{"src/*":"allow","*secret*":"deny","*":"ask"}}"#;
    let a = r#""a":{"options":{"baseURL":"https://a.test","apiKey":"{env:A_API_KEY}"},"models":{"m":{}}}"#;
    let text = format!(
        r#"{{ {rules}, "agent": {{ "x": {{ "prompt": "{{file:./x}}", "permission": {{ "bash": {{ "mysql -pHunter2x *": "allow" }} }} }} }},
        "provider": {{ {a}, "b": {{ "options": {{ "apiKey": "Hunter2x" }}, "name": "B" }} }} }} // Hunter2x"#
    );
    let copy = home("opencode", &[(OPENCODE, &text)]).copy(OPENCODE).replace(char::is_whitespace, "");
    assert_eq!(copy, format!(r#"{{{rules},"provider":{{{a},"b":{{"name":"B"}}}}}}"#));
}

#[test]
fn what_is_lost_and_matters_gets_a_warning() {
    let guard = r#"{ "hooks": { "PreToolUse": [{ "hooks": [{ "command": "check --token Hunter2x" }] }] } }"#;
    let deep = format!("{{\"a\":{}1{}}}", "[".repeat(100), "]".repeat(100));
    let cases = [
        ("codex", CODEX, "sandbox_mode = 'read-only'", "sandbox_mode is left out, so it does not restrict"),
        ("claude", CLAUDE, guard, "hooks.PreToolUse.hooks.command is left out, so it does not restrict"),
        ("claude", CLAUDE, r#"{"env":{"ANTHROPIC_BASE_URL":"https://a.test/t/Hunter2x"}}"#, "uses its default"),
        ("claude", CLAUDE, "{\n\"a\": Hunter2x }", "not valid on line 2"),
        ("claude", CLAUDE, "[\"Hunter2x\"]", "not a JSON object"),
        ("claude", CLAUDE, &deep, "nested more than"),
        ("claude", CLAUDE, &"[".repeat(100_000), "not valid on line 1"),
        ("claude", ".claude/CLAUDE.md", "Use https://a:Hunter2x@a.test/", "a token or a password"),
    ];
    for (tool, path, text, wanted) in cases {
        let warnings = home(tool, &[(path, text)]).read().warnings;
        assert!(matches!(&warnings[..], [warning] if warning.contains(wanted)), "{wanted}: {warnings:?}");
    }
}

#[test]
fn variables_move_the_files_and_name_a_gateway() {
    let mut home = home("claude", &[("moved/CLAUDE.md", "Never print a token.")]);
    home.set("CLAUDE_CONFIG_DIR", "~/moved");
    home.set("ANTHROPIC_BASE_URL", "https://a:Hunter2x@a.test");
    home.set("ANTHROPIC_API_KEY", "Hunter2x");
    assert_eq!(home.copy(".claude/CLAUDE.md"), "Never print a token.");
    assert_eq!(home.read().variables, [("ANTHROPIC_BASE_URL".to_owned(), "https://a.test".to_owned())].into());
}
