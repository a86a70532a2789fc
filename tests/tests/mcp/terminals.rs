//! Programs on a terminal, driven with only what the tools return.

use sandboxd_tests::{Mode, World, eventually, finish};
use serde_json::{Value, json};

use crate::installed;
use crate::session::{Session, text};

const MENU: &str = r#"
import curses
items = ["apple", "banana", "cherry", "damson"]
def choose(screen):
    chosen = 3
    while True:
        for row, item in enumerate(items):
            screen.addstr(row, 2, item, curses.A_REVERSE if row == chosen else curses.A_NORMAL)
        screen.addstr(6, 0, "Choose one")
        key = screen.getch()
        if key == 10:
            return items[chosen]
        chosen = (chosen + (key == curses.KEY_DOWN)) % len(items)
print("picked", curses.wrapper(choose))
"#;

struct Terminal {
    session: Session,
    id: Value,
}

impl Terminal {
    fn open(world: &World, flags: &[&str]) -> Self {
        let mut session = Session::start(world, &[&["--tools", "terminals"], flags].concat());
        Self { id: session.call("open_shell", json!({}))["session_id"].clone(), session }
    }

    #[track_caller]
    fn call(&mut self, tool: &str, mut arguments: Value) -> Value {
        arguments["session_id"] = self.id.clone();
        self.session.call(tool, arguments)
    }

    /// The first screen of which `holds` is true.
    fn screen(&mut self, holds: impl Fn(&Value) -> bool) -> Value {
        let mut screen = Value::Null;
        eventually("the screen has changed", || {
            screen = self.call("shell_screen", json!({}));
            holds(&screen)
        });
        screen
    }

    fn shows(&mut self, words: &str) -> Value {
        self.screen(|screen| screen["lines"].to_string().contains(words))
    }

    /// Presses `Down` until the item that `selected` reads off the screen is `wanted`, and then `Enter`.
    fn pick(&mut self, wanted: &str, selected: impl Fn(&Value) -> Option<String>) {
        let mut passed = Vec::new();
        loop {
            let now = selected(&self.screen(|screen| selected(screen).is_some_and(|it| passed.last() != Some(&it))));
            let now = now.unwrap();
            assert!(!passed.contains(&now), "{wanted} is not among {passed:?}");
            self.call("shell_keys", json!({ "keys": [if now == wanted { "Enter" } else { "Down" }] }));
            if now == wanted {
                return;
            }
            passed.push(now);
        }
    }
}

#[test]
fn the_third_item_of_a_curses_menu_is_picked_by_its_highlight() {
    let world = World::new(Mode::User);
    world.write("workspace/menu.py", MENU);
    let mut terminal = Terminal::open(&world, &[]);
    terminal.call("shell_write", json!({ "input": "python3 menu.py\n" }));
    let third = text(&terminal.shows("Choose one")["lines"][2]).trim().to_owned();
    terminal.pick(&third, |screen| {
        let mut bars = screen["highlights"].as_array()?.iter().filter(|it| text(&it["style"]).contains("reverse"));
        Some(text(&bars.next()?["text"]).to_owned()).filter(|_| bars.next().is_none())
    });
    assert_eq!(terminal.call("shell_expect", json!({ "pattern": r"picked (\w+)\s" }))["captures"][1], "cherry");
}

#[test]
fn the_prompts_of_create_vite_are_answered() {
    let world = World::new(Mode::User);
    let [node, directory] = installed::node();
    let package = directory.join("node_modules/create-vite");
    finish(std::process::Command::new("cp").arg("-r").arg(package).arg(&world.workspace)).success();
    let mut terminal = Terminal::open(&world, &["--ro", node.to_str().unwrap()]);
    terminal
        .call("shell_write", json!({ "input": format!("{} create-vite/index.js; echo code=$?\n", node.display()) }));
    terminal.shows("Project name");
    terminal.call("shell_write", json!({ "input": "app\n" }));
    let marked = |screen: &Value| {
        let line = screen["lines"].as_array()?.iter().find_map(|line| text(line).split_once('●'))?;
        Some(line.1.split('/').next()?.trim().to_owned())
    };
    for (question, answer) in
        [("Select a framework", "Vue"), ("Select a variant", "JavaScript"), ("DevTools", "No"), ("Install with", "No")]
    {
        terminal.shows(question);
        terminal.pick(answer, marked);
    }
    assert_eq!(terminal.call("shell_expect", json!({ "pattern": r"code=(\d+)" }))["captures"][1], "0");
    assert_eq!(world.on_host("cd app; echo src/*.*"), "src/App.vue src/main.js src/style.css");
}

#[test]
fn a_denial_in_a_terminal_comes_whole_and_with_its_note() {
    let world = World::new(Mode::User);
    let mut terminal = Terminal::open(&world, &["--profile", "read-only", "--result-bytes", "2000"]);
    let command = |name| format!("seq 5000; touch \"$PWD/{name}\"");
    let executed = terminal.call("shell_exec", json!({ "command": command("a") }));
    let batched = terminal.call("shell_batch", json!({ "steps": [{ "type": "exec", "command": command("b") }] }));
    terminal.call("shell_exec", json!({ "command": format!("read; {}", command("c")) }));
    terminal.call("shell_write", json!({ "input": "\n" }));
    let waited = terminal.call("shell_wait", json!({ "until": "command" }));
    for (name, result, part) in
        [("a", &executed, &executed), ("b", &batched, &batched["steps"][0]), ("c", &waited, &waited)]
    {
        assert_eq!(part["denials"][0]["target"], json!(world.workspace.join(name)), "{result}");
        assert!(!part["denials"].to_string().contains("left out") && text(&result["note"]).contains("not an outage"));
    }
}
