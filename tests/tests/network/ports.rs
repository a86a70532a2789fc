//! Published ports.

use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};
use std::net::{TcpListener, TcpStream};

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, PATIENCE, Wire, finish, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, OWN, get};

in_every_mode!(a_server_started_in_one_call_is_opened_from_the_host, ports_come_and_go_on_a_live_sandbox);

/// Serves the workspace from inside, and returns once it listens.
pub fn start_server(wire: &mut Wire, address: &str, port: u16) {
    let line = format!("python3 -u -m http.server --bind {address} {port}");
    let pid = wire.call("run_command", json!({ "command": line, "wait": false }))["pid"].clone();
    let first = wire.call("read_process_output", json!({ "pid": pid, "wait_ms": PATIENCE.as_secs() * 1000 }));
    assert!(first["data"].as_str().unwrap().starts_with("Serving"), "{first}");
}

fn a_server_started_in_one_call_is_opened_from_the_host(mode: Mode) {
    let internet = Internet::new(mode);
    let world = &internet.world;
    world.write("workspace/page", "from inside");
    let server = ["python3", "-m", "http.server", "--bind", "127.0.0.1", "3000"];
    finish(world.sbx(&["run", "-d", "-p", "8080:3000", "--"]).args(server)).success();
    sandboxd_tests::eventually("the server answers", || {
        get(8080, "/page").is_ok_and(|page| page.ends_with("from inside"))
    });
    assert_eq!(TcpStream::connect((OWN, 8080)).unwrap_err().kind(), ConnectionRefused);
    // The port is free as soon as its sandbox has ended.
    for _ in 0..3 {
        world.run(&["-p", "8081:3000"], "true").success();
    }
}

fn ports_come_and_go_on_a_live_sandbox(mode: Mode) {
    let internet = Internet::new(mode);
    internet.world.write("workspace/page", "from inside");
    for network in [json!({}), json!({ "allow": ["web.test"] })] {
        let (mut wire, id) = internet.world.sandbox(json!({ "network": network }));
        let mut host_ports = Vec::new();
        for (address, port) in [("127.0.0.1", 80), ("::1", 3001), ("0.0.0.0", 3002)] {
            let published = wire.call("publish_port", json!({ "host_port": 0, "port": port }));
            let host_port = u16::try_from(published["host_port"].as_u64().unwrap()).unwrap();
            assert_eq!(get(host_port, "/page").unwrap_err().kind(), ConnectionReset);
            start_server(&mut wire, address, port);
            assert!(get(host_port, "/page").unwrap().ends_with("from inside"), "{address}");
            host_ports.push(host_port);
        }
        wire.call("unpublish_port", json!({ "host_port": host_ports[0] }));
        assert_eq!(get(host_ports[0], "/").unwrap_err().kind(), ConnectionRefused);
        assert_eq!(wire.refusal("unpublish_port", json!({ "host_port": host_ports[0] })).kind, ErrorKind::NotFound);
        let sbx = |args: &[&str]| finish(&mut internet.world.sbx(args)).success();
        assert_eq!(sbx(&["port", "add", &id, "8080:3001"]), "127.0.0.1:8080");
        assert!(sbx(&["ls"]).contains("8080:3001") && get(8080, "/page").unwrap().ends_with("from inside"));
        sbx(&["port", "rm", &id, "8080"]);
        assert_eq!(get(8080, "/").unwrap_err().kind(), ConnectionRefused);
        wire.call("destroy_sandbox", json!({ "sandbox_id": id }));
        TcpListener::bind(("127.0.0.1", host_ports[1])).unwrap();
    }
}
