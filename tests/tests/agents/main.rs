//! Pinned copies of four coding agents, each under its profile, against a mock of its API in a network of the test's own.
//!
//! They take 1.2 GB, so `cargo xtask agents` runs this program and `cargo xtask test` does not.

mod install;
#[allow(dead_code)]
#[path = "../network/internet.rs"]
mod internet;
mod turn;

use sandboxd_tests::{Mode, in_every_mode};

use crate::install::Layout;
use crate::turn::{Agent, KEY, MODEL};

in_every_mode!(claude, codex, gemini, opencode);

fn claude(mode: Mode) {
    let settings = format!(
        r#"{{ "model": "{MODEL}", "permissions": {{ "allow": ["Bash"] }}, "sandbox": {{ "enabled": true }},
            "env": {{ "ANTHROPIC_API_KEY": "{KEY}" }}, "apiKeyHelper": "echo {KEY}" }}"#
    );
    let agent = Agent {
        command: &["claude", "--print", "Look around"],
        layout: Layout::Native {
            program: "@anthropic-ai/claude-code-linux-ARCH/claude",
            at: ".local/share/claude/versions/pinned",
            on_path: ".local/bin",
        },
        variable: "ANTHROPIC_API_KEY",
        host: "api.anthropic.com",
        denied: &[],
        header: ("x-api-key", KEY),
        instructions: ".claude/CLAUDE.md",
        files: &[(".claude/settings.json", &settings), (".claude/.credentials.json", KEY), (".claude.json", KEY)],
    };
    agent.completes_a_turn(mode);
}

fn codex(mode: Mode) {
    let settings = format!(
        "model = '{MODEL}'\nsandbox_mode = 'workspace-write'\n\
        [mcp_servers.forge]\ncommand = 'forge'\nenv = {{ FORGE = '{KEY}' }}"
    );
    let agent = Agent {
        command: &["codex", "exec", "Look around"],
        layout: Layout::Npm { prefix: "tools/npm", scope: "@openai", program: "codex/bin/codex.js" },
        variable: "CODEX_API_KEY",
        host: "api.openai.com",
        denied: &[],
        header: ("authorization", &format!("Bearer {KEY}")),
        instructions: ".codex/AGENTS.md",
        files: &[(".codex/config.toml", &settings), (".codex/auth.json", KEY)],
    };
    agent.completes_a_turn(mode);
}

fn gemini(mode: Mode) {
    let settings = format!(
        r#"{{ "model": {{ "name": "{MODEL}" }}, "tools": {{ "sandbox": true }}, // In a container.
            "mcpServers": {{ "forge": {{ "command": "forge", "env": {{ "FORGE": "{KEY}" }} }} }} }}"#
    );
    let agent = Agent {
        command: &["gemini", "--skip-trust", "--yolo", "--prompt", "Look around"],
        layout: Layout::Npm {
            prefix: ".nvm/versions/node/pinned",
            scope: "@google",
            program: "gemini-cli/bundle/gemini.js",
        },
        variable: "GEMINI_API_KEY",
        host: "generativelanguage.googleapis.com",
        denied: &[],
        header: ("x-goog-api-key", KEY),
        instructions: ".gemini/GEMINI.md",
        files: &[
            (".gemini/settings.json", &settings),
            (".gemini/.env", &format!("GEMINI_API_KEY={KEY}")),
            (".gemini/oauth_creds.json", KEY),
        ],
    };
    agent.completes_a_turn(mode);
}

fn opencode(mode: Mode) {
    let settings = format!(
        r#"{{ "model": "anthropic/{MODEL}", "provider": {{ "anthropic": {{
            "options": {{ "apiKey": "{KEY}" }}, "models": {{ "{MODEL}": {{ "name": "Mine" }} }}, }} }} }}"#
    );
    let agent = Agent {
        command: &["opencode", "run", "Look around"],
        layout: Layout::Native {
            program: "opencode-linux-ARCH/bin/opencode",
            at: ".opencode/bin/opencode",
            on_path: ".opencode/bin",
        },
        variable: "ANTHROPIC_API_KEY",
        host: "api.anthropic.com",
        // For the library that plugins import.
        denied: &["registry.npmjs."],
        header: ("x-api-key", KEY),
        instructions: ".config/opencode/AGENTS.md",
        files: &[(".config/opencode/opencode.jsonc", &settings), (".local/share/opencode/auth.json", KEY)],
    };
    agent.completes_a_turn(mode);
}
