//! Runs a command and answers a question through the client: `cargo run --example client`.

use sandboxd_client::protocol::processes::RunCommand;
use sandboxd_client::protocol::terminals::{ExecStatus, OpenShell, ShellExec, ShellWait, ShellWrite, Until};
use sandboxd_client::{Client, Result};

fn main() -> Result<()> {
    let mut client = Client::discover()?;
    let ran = client.call(&RunCommand { command: "echo hi; exit 3".into(), ..Default::default() })?;
    assert_eq!((ran.stdout.as_str(), ran.outcome.exit_code), ("hi\n", Some(3)));

    let session_id = client.call(&OpenShell::default())?.session_id;
    let command = "read -p 'Name? ' name; echo Hello, $name".into();
    let asked = client.call(&ShellExec { session_id: session_id.clone(), command, ..Default::default() })?;
    assert_eq!((asked.status, asked.output.as_str()), (ExecStatus::WaitingForInput, "Name? "));

    client.call(&ShellWrite { session_id: session_id.clone(), input: "Ada\n".into(), ..Default::default() })?;
    let done = client.call(&ShellWait { session_id, until: Until::Command, ..Default::default() })?;
    assert_eq!(done.output, "Ada\nHello, Ada\n");
    print!("{}{}", asked.output, done.output);
    Ok(())
}
