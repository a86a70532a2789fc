//! A sandbox signs with the keys in a real agent, logs in to a real sshd with them, and can do nothing else to them.

use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};

use sandboxd_tests::{Finished, Mode, finish, in_every_mode};
use serde_json::json;

use crate::internet::{Internet, PUBLIC, read_line, serve};

in_every_mode!(git_signs_and_pushes, the_agent_only_lists_and_signs);

/// In a mount namespace of its own, with the test's directory as `$0`.
const SSHD: &str = r#"mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd; mount --bind "$0/passwd" /etc/passwd
exec /usr/sbin/sshd -i -f /dev/null -h "$0/host" -o "AuthorizedKeysFile $0/home/.ssh/work.pub" -o "StrictModes no""#;

struct Agent {
    internet: Internet,
    process: Child,
}

impl Agent {
    /// It has the keys `first` and `work`.
    fn start(mode: Mode) -> Self {
        let internet = Internet::new(mode);
        let world = &internet.world;
        let mut agent = world.command("ssh-agent");
        let mut process = agent.args(["-D", "-a"]).arg(world.top.join("agent")).stdout(Stdio::piped()).spawn().unwrap();
        read_line(process.stdout.as_mut().unwrap());
        // ssh-keygen needs a name for the user, which the machine may lack.
        let script =
            "mkdir -p home/.ssh; for key in home/.ssh/{first,work} host; do ssh-keygen -qt ed25519 -N '' -f $key; done
            SSH_AUTH_SOCK=agent ssh-add -q home/.ssh/{first,work}; chown -R $0 home";
        finish(Command::new("bash").args(["-ec", script, &mode.uid().to_string()]).current_dir(&world.top)).success();
        Self { internet, process }
    }

    fn run(&self, flags: &[&str], script: &str) -> Finished {
        let world = &self.internet.world;
        finish(
            world
                .sbx(&["run"])
                .args(flags)
                .args(["--", "bash", "-ec", script])
                .env("SSH_AUTH_SOCK", world.top.join("agent")),
        )
    }

    /// The key and the purpose of each signature in the audit log.
    fn signatures(&self) -> Vec<String> {
        let log = self.internet.world.connect().call("read_audit", json!({ "event": "signature" }));
        let entries = log["entries"].as_array().unwrap().iter();
        entries
            .map(|entry| format!("{} {}", entry["key"].as_str().unwrap(), entry["target"].as_str().unwrap()))
            .collect()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn git_signs_and_pushes(mode: Mode) {
    let agent = Agent::start(mode);
    let world = &agent.internet.world;
    let (top, uid) = (world.top.clone(), mode.uid());
    world.write(
        "passwd",
        format!("git:x:{uid}:{uid}::{}:/bin/sh\nsshd:x:61099:61099::/run/sshd:/bin/false\n", top.display()),
    );
    serve(&format!("{PUBLIC}:22"), move |link| {
        let end = || OwnedFd::from(link.try_clone().unwrap());
        Command::new("unshare")
            .args(["--mount", "sh", "-ec", SSHD])
            .arg(&top)
            .stdin(end())
            .stdout(end())
            .status()
            .unwrap();
    });
    world.write("home/.ssh/config", "Include forge\nHost *\n  SetEnv TOKEN=dummy-token\n  ControlPath ~/.ssh/%C\n");
    world.write("home/.ssh/forge", "Host forge\r\n  HostName=web.test\r\n  User git\r\n  IdentityFile ~/.ssh/work\r\n");
    world.write(
        "home/.gitconfig",
        "[user]\nname = a\nemail = a@a.test\nsigningkey = ~/.ssh/work\n[commit]\ngpgsign\n[gpg]\nformat = ssh\n",
    );
    world.on_host(
        "echo web.test $(cat ../host.pub) >~/.ssh/known_hosts; git init -q -b main; git init -q --bare ../far.git",
    );

    let script = "git commit -qm signed --allow-empty; git push -q forge:far.git main; ls ~/.ssh; cat ~/.ssh/config";
    let pushed = agent.run(&["--ssh-agent", "--allow", "web.test:22"], script);
    let seen = pushed.success();
    assert!(
        seen.starts_with("config\nknown_hosts\nwork.pub\n") && !seen.contains("dummy") && pushed.stderr.is_empty(),
        "{pushed:#?}"
    );
    world.on_host("echo a@a.test $(cat ~/.ssh/work.pub) >../signers");
    let mut verify = Command::new("git");
    verify.args([
        "-c",
        "safe.directory=*",
        "-c",
        "gpg.ssh.allowedSignersFile=signers",
        "--git-dir=far.git",
        "verify-commit",
        "main",
    ]);
    finish(verify.current_dir(&world.top)).success();
    let listed = finish(Command::new("ssh-keygen").arg("-lf").arg(world.home.join(".ssh/work.pub"))).success();
    let key = listed.split(' ').nth(1).unwrap();
    assert_eq!(agent.signatures(), [format!("{key} a signature for git"), format!("{key} a login as git")]);

    let unsigned =
        agent.run(&[], "git commit -qm unsigned --allow-empty; echo ${SSH_AUTH_SOCK-none}; ls -A ~ | grep -c ssh || :");
    assert!(unsigned.success() == "none\n0" && unsigned.stderr.contains("not signed"), "{unsigned:#?}");
}

fn the_agent_only_lists_and_signs(mode: Mode) {
    let agent = Agent::start(mode);
    let world = &agent.internet.world;
    let script = "ssh-keygen -qt ed25519 -N '' -f /tmp/new; ssh-add -L >/tmp/listed
        for change in /tmp/new '-d /tmp/listed' -D; do ssh-add -q $change && echo changed; done
        SSH_ASKPASS=echo SSH_ASKPASS_REQUIRE=force ssh-add -x && echo locked
        printf '\\377\\377\\377\\377' | python3 -c \"$1\"
        ssh-add -l | wc -l";
    let send = "import os, socket, sys; link = socket.socket(socket.AF_UNIX); link.connect(os.environ['SSH_AUTH_SOCK'])
link.send(sys.stdin.buffer.read()); assert not link.recv(9)";
    for network in ["none", "host"] {
        let refused = agent.run(&["--ssh-agent", "--net", network], &script.replace("$1", send));
        assert_eq!(refused.success(), "2");
    }
    let refused = agent.run(&["--ssh-agent"], "ssh-add -D");
    assert!(refused.stderr.contains("can only list keys and sign"), "{refused:#?}");
    assert!(agent.signatures().is_empty());

    // A grant of its directory does not lead round the relay.
    let (top, real) = (world.top.to_str().unwrap(), world.top.join("agent"));
    let direct = agent.run(&["--ssh-agent", "--ro", top], &format!("SSH_AUTH_SOCK={} ssh-add -l", real.display()));
    assert_eq!(direct.code, Some(2), "{direct:#?}");
    let missing = world.run(&["--ssh-agent"], "true");
    assert!(missing.code == Some(125) && missing.stderr.contains("SSH_AUTH_SOCK"), "{missing:#?}");
}
