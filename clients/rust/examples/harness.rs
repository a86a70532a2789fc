//! What an integration test does with the harness: `cargo run --features harness --example harness`.

use sandboxd_client::harness::Sandbox;
use sandboxd_client::protocol::terminals::Until;

fn main() {
    let sandbox = Sandbox::start();
    assert_eq!(sandbox.run("echo hi | tee note").stdout, "hi\n");

    let mut shell = sandbox.shell();
    shell.exec("greeting=$(cat note)");
    assert_eq!(shell.exec("echo $greeting there").output, "hi there\n");

    let mut program = sandbox.spawn("rm", &["-i", "note"]);
    program.expect(r"note.*\? ");
    program.send("y\n");
    assert_eq!(program.wait(Until::Exit).exit_code, Some(0));
    assert_eq!(sandbox.run("ls").stdout, "");
}
