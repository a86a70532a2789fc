//! `--tools`: a model has the chosen tools, and hears of no others.

use sandboxd_tests::{Mode, World, finish};
use serde_json::{Value, json};

use crate::session::{Session, text};

#[test]
fn a_tool_that_is_not_chosen_is_unknown_and_never_named() {
    let world = World::new(Mode::User);
    let sets = ["commands", "files", "terminals", "network", "snapshots"];
    let listed =
        |sets: &[&str]| world.connect().call("list_tools", json!({ "format": "mcp", "sets": sets }))["tools"].clone();
    let names = |tools: &Value| Vec::from_iter(tools.as_array().unwrap().iter().map(|it| text(&it["name"]).to_owned()));
    assert_eq!(listed(&[]), listed(&sets[..4]));
    for chosen in sets.chunks(1).chain([&sets[..2]]) {
        let mut session = Session::speaking("2025-06-18", &world, &["--tools", &chosen.join(",")], json!({}));
        let id = session.request("tools/list", json!({}));
        let tools = session.result(id)["tools"].clone();
        assert_eq!(tools, listed(chosen));
        let mut told = session.instructions.clone() + &tools.to_string();
        if chosen == ["terminals"] {
            let terminal = session.call("open_shell", json!({}))["session_id"].clone();
            told += &session.call("shell_exec", json!({ "session_id": terminal, "command": "seq 5000" })).to_string();
            told += &session.error("shell_screen", json!({ "session_id": "t0" }));
            assert!(!told.contains("list_shells"));
        }
        for name in names(&listed(&sets)).iter().filter(|name| !names(&tools).contains(name)) {
            assert!(!told.contains(name), "{chosen:?} names {name}");
            session.unknown(name);
        }
    }
}

#[test]
fn a_wrong_set_is_refused_with_the_right_ones() {
    let world = World::new(Mode::User);
    for sets in ["file", "", "files,"] {
        let refused = finish(&mut world.sbx(&["mcp", "--tools", sets]));
        assert!(refused.code != Some(0) && refused.stderr.contains("commands, files, terminals"), "{}", refused.stderr);
    }
}
