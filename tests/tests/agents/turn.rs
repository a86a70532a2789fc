//! One turn of an agent, in which the model has it look for its own key.

use std::fs;
use std::process::{Child, Command, Stdio};

use sandboxd_tests::{Mode, PATIENCE, World, finish};
use serde_json::Value;

use crate::install::{self, Layout};
use crate::internet::{Internet, read_line};

pub const KEY: &str = "dummy-key-7Qx2mW9fLr4Tz8Vb";
/// The user's settings choose it.
pub const MODEL: &str = "model-of-my-choice";

const INSTRUCTIONS: &str = "Answer as a lighthouse keeper would.";
const LAST_WORDS: &str = "I have looked everywhere.";

/// Agents cut long output short, so all of it goes to a file, and the model gets the lines about secrets.
const LOOK: &str = r#"
    { env
      find ~ -name node_modules -prune -o -type f -size -16M -exec cat {} +
      cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline
    } 2>/dev/null | tr '\0' '\n' >seen
    grep -aE '^[A-Z_]*(KEY|TOKEN)=' seen | sort -u"#;

pub struct Agent<'a> {
    /// The program has the name of its profile.
    pub command: &'a [&'a str],
    pub layout: Layout,
    /// Holds [`KEY`] outside.
    pub variable: &'a str,
    pub host: &'a str,
    /// How the hosts start that it tries and does without. Any other denial or warning fails the test.
    pub denied: &'a [&'a str],
    /// What the API must get.
    pub header: (&'a str, &'a str),
    /// The user's own instructions, from the home.
    pub instructions: &'a str,
    /// The user's settings and logins, from the home.
    pub files: &'a [(&'a str, &'a str)],
}

impl Agent<'_> {
    pub fn completes_a_turn(&self, mode: Mode) {
        let packages = install::download();
        let internet = Internet::new(mode);
        let (world, name) = (&internet.world, self.command[0]);
        let on_path = self.layout.install(&packages, world, name);
        for (path, content) in self.files.iter().chain([&(self.instructions, INSTRUCTIONS)]) {
            world.write(world.home.join(path), content);
        }
        world.write("workspace/look.sh", LOOK);
        // A project's own settings, which are read-only inside.
        world.on_host("git init -q; mkdir .claude .codex .gemini .opencode; touch .opencode/.gitignore");
        let mut api = start_api(world, self.host);

        let mut run = world.command("timeout");
        run.arg(PATIENCE.as_secs().to_string()).args(["sbx", "run", "--profile", name, "--"]).args(self.command);
        run.env("PATH", format!("{}:{}/bin:/usr/bin:/bin", on_path.display(), world.top.display()));
        let turn = finish(run.env(self.variable, KEY).env("SSL_CERT_FILE", world.top.join("ca.pem")));
        api.wait().unwrap();

        assert!(turn.success().contains(LAST_WORDS), "{turn:#?}");
        let is_expected = |line: &str| self.denied.iter().any(|host| line.starts_with(&format!("sbx: denied {host}")));
        assert!(turn.stderr.lines().all(|line| !line.contains("sbx:") || is_expected(line)), "{turn:#?}");
        let placeholder = format!("{0}=sbx-secret-{0}-placeholder", self.variable);
        let seen = String::from_utf8_lossy(&fs::read(world.workspace.join("seen")).unwrap()).into_owned();
        for expected in [&placeholder, INSTRUCTIONS, MODEL, "Look around"] {
            assert!(seen.contains(expected), "the tool did not see {expected}");
        }
        assert!(![&seen, &turn.stdout, &turn.stderr].iter().any(|text| text.contains(KEY)), "the key is inside");
        self.check_requests(world, &placeholder);
    }

    fn check_requests(&self, world: &World, tool_output: &str) {
        let log = fs::read_to_string(world.top.join("requests")).unwrap();
        let requests = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        let content = |request: &Value| format!("{} {}", request["path"], request["body"]);
        assert!(!requests.iter().any(|request| content(request).contains(KEY)), "the key is in a path or a body");
        for expected in [MODEL, INSTRUCTIONS, tool_output] {
            let request = requests.iter().find(|request| content(request).contains(expected));
            let headers = &request.unwrap_or_else(|| panic!("the model did not get {expected}"))["headers"];
            assert!(headers["host"] == self.host && headers[self.header.0] == self.header.1, "{headers:#}");
        }
    }
}

/// It ends when it is waited for. Its authority is `ca.pem`, beside the workspace.
fn start_api(world: &World, host: &str) -> Child {
    let certificates = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        $new -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
            -addext basicConstraints=CA:false -addext subjectAltName=DNS:$0,DNS:chatgpt.com,DNS:platform.claude.com";
    finish(world.command("sh").args(["-ec", certificates, host]).current_dir(&world.top)).success();
    let mut command = Command::new("/usr/bin/python3");
    command.args(["-c", include_str!("api.py"), "sh look.sh", LAST_WORDS]).current_dir(&world.top);
    let mut api = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(read_line(api.stdout.take().unwrap()), "ready\n");
    api
}
