//! "Another machine": a real sshd on loopback, with keys, accounts and a `/run` of the test's own.
//!
//! The test listens, and starts `sshd -i` for each connection. So no port is raced for, and it can cut a link.

use std::fs;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use sandboxd_tests::{Finished, Mode, USER, World, finish};

pub const PASSWORD: &str = "dummy-password";
const SSHD: &str = "/usr/sbin/sshd";
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// Runs in a mount namespace of its own, with the directory of the test's files as `$1`.
const SERVE: &str = r#"mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd
for file in passwd shadow; do mount --bind "$1/$file" "/etc/$file"; done
exec "$0" -i -f "$1/sshd_config" -E "$1/sshd.log""#;

pub struct Server {
    /// The far side.
    pub world: World,
    /// The client's home and current directory, which the far side must never hear of.
    pub near: PathBuf,
    pub url: String,
    files: PathBuf,
    listener: TcpListener,
    links: Arc<Mutex<Vec<(TcpStream, Child)>>>,
    accepting: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(mode: Mode) -> Self {
        assert!(Path::new(SSHD).exists(), "these tests need openssh-server; run `cargo xtask test`");
        let world = World::new(mode);
        let (files, near) = (world.top.join("ssh"), world.top.join("near"));
        [&files, &near.join(".git")].into_iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let user = if mode == Mode::Root { "root" } else { "dev" };
        let url = format!("ssh://{user}@{}", listener.local_addr().unwrap());
        let mut server = Self { world, near, url, files, listener, links: Arc::default(), accepting: None };
        server.make_accounts();
        server.configure_client("");
        let (bin, socket) = (server.world.top.join("bin"), server.world.daemon.socket().to_owned());
        server.set_login_variables(&format!("PATH={}:{SYSTEM_PATH} SBX_SOCKET={}", bin.display(), socket.display()));

        let (listener, links, files) =
            (server.listener.try_clone().unwrap(), server.links.clone(), server.files.clone());
        server.accepting = Some(std::thread::spawn(move || {
            while let Ok((link, _)) = listener.accept() {
                link.set_nodelay(true).unwrap();
                let end = || OwnedFd::from(link.try_clone().unwrap());
                let mut sshd = Command::new("unshare");
                sshd.args(["--mount", "sh", "-ec", SERVE, SSHD]).arg(&files).stdin(end()).stdout(end());
                let mut links = links.lock().unwrap();
                links.push((link, sshd.spawn().unwrap()));
            }
        }));
        server
    }

    /// What a login gets, as `NAME=value` words.
    pub fn set_login_variables(&self, variables: &str) {
        let files = self.files.display();
        let settings = format!(
            "HostKey {files}/host\nAuthorizedKeysFile {files}/client.pub\nStrictModes no\nUsePAM no\n\
             PermitRootLogin yes\nKexAlgorithms curve25519-sha256\nSetEnv {variables}\n"
        );
        fs::write(self.files.join("sshd_config"), settings).unwrap();
    }

    /// Puts `first` ahead of the client's other settings. `ssh` finds its own by the account, not by `HOME`, so the
    /// one in `PATH` is a script that names these.
    pub fn configure_client(&self, first: &str) {
        let files = self.files.display();
        let settings = format!(
            "{first}\nIdentityFile {files}/client\nIdentitiesOnly yes\nUserKnownHostsFile {files}/known\n\
             GlobalKnownHostsFile /dev/null\nHostKeyAlias far\nStrictHostKeyChecking yes\nBatchMode yes\n"
        );
        fs::write(self.files.join("ssh_config"), settings).unwrap();
    }

    /// A program on the near side, with `SBX_HOST` set.
    pub fn command(&self, program: &str) -> Command {
        let path = format!("{}:{}/bin:{SYSTEM_PATH}", self.files.display(), self.world.top.display());
        let mut command = Command::new(program);
        command.env_clear().env("PATH", path).env("HOME", &self.near).env("SBX_HOST", &self.url).env("TERM", "xterm");
        // Nothing listens there, so a subcommand that stayed on this side would fail.
        command.env("SBX_SOCKET", self.near.join("no.sock")).current_dir(&self.near).stdin(Stdio::null());
        command
    }

    pub fn sbx(&self, args: &[&str]) -> Finished {
        finish(self.command("sbx").args(args))
    }

    pub fn workspace(&self) -> &str {
        self.world.workspace.to_str().unwrap()
    }

    pub fn logins(&self) -> usize {
        self.links.lock().unwrap().len()
    }

    pub fn cut_links(&self) {
        // One that has ended by itself cannot be shut down.
        self.links.lock().unwrap().iter().for_each(|(link, _)| drop(link.shutdown(Shutdown::Both)));
    }

    fn make_accounts(&self) {
        for key in ["host", "client"] {
            finish(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(self.files.join(key)))
                .success();
        }
        let hash = finish(Command::new("perl").args(["-e", "print crypt($ARGV[0], '$6$salt$')", PASSWORD])).success();
        let home = self.world.home.display();
        let passwd = format!(
            "root:x:0:0::{home}:/bin/bash\ndev:x:{USER}:{USER}::{home}:/bin/bash\nsshd:x:61099:61099::/run/sshd:/bin/false\n"
        );
        let host_key = fs::read_to_string(self.files.join("host.pub")).unwrap();
        fs::write(self.files.join("passwd"), passwd).unwrap();
        fs::write(self.files.join("shadow"), format!("root:*:1::::::\ndev:{hash}:1::::::\n")).unwrap();
        fs::write(self.files.join("known"), format!("far {host_key}")).unwrap();
        self.set_ssh("#!/bin/sh\nexec /usr/bin/ssh -F \"${0%/*}/ssh_config\" \"$@\"");
    }

    /// Makes a script the `ssh` in `PATH`.
    pub fn set_ssh(&self, script: &str) {
        // Written by another process: a child of this one could still hold it open, and running it would fail.
        let ssh = self.files.join("ssh");
        finish(Command::new("sh").args(["-c", r#"echo "$0" >"$1""#, script]).arg(&ssh)).success();
        fs::set_permissions(ssh, fs::Permissions::from_mode(0o755)).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.accepting.take().map(JoinHandle::join);
        self.cut_links();
        self.links.lock().unwrap().iter_mut().for_each(|(_, sshd)| drop(sshd.wait()));
        if std::thread::panicking() {
            eprintln!("sshd's log:\n{}", fs::read_to_string(self.files.join("sshd.log")).unwrap_or_default());
        }
    }
}
