//! One function for each parser. It takes any bytes, and panics if something that must hold does not.

use std::path::Path;
use std::sync::LazyLock;

use sandbox_core::plan::{self, Answer, Caller, Identity, Mount, MountKind, Plan};
use sandbox_core::text_file::parse_toml;
use sandboxd_approval::{Action, Call, Gate, Policy};
use sandboxd_dockerfile::plan::Action as Step;
use sandboxd_dockerfile::{Dockerfile, Options, Patterns};
use sandboxd_egress::Rules;
use sandboxd_init::files::{Output, Reply};
use sandboxd_init::messages::{Event, Report};
use sandboxd_protocol::approval::{Approval, Class, Mode};
use sandboxd_protocol::method::{Visitor, parse_params};
use sandboxd_protocol::rpc::{Incoming, Request};
use sandboxd_protocol::spec::ProfileFile;
use sandboxd_protocol::stream::{Down, Frame, Up};
use sandboxd_protocol::{Method, text};
use sandboxd_settings::repository::{Base, Merged};
use serde_json::Value;

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 10] = [
    ("wire", wire),
    ("profile", profile),
    ("init", init),
    ("terminal", terminal),
    ("classifier", classifier),
    ("dns", dns),
    ("peek", peek),
    ("git_config", git_config),
    ("git_objects", git_objects),
    ("dockerfile", dockerfile),
];

/// A request line, an answer line, or a frame.
pub fn wire(input: &[u8]) {
    struct Parse(Request);
    impl Visitor for Parse {
        fn visit<M: Method>(&mut self) {
            if let Some(Ok(params)) = (self.0.method == M::NAME).then(|| parse_params::<M>(&self.0.params)) {
                let written = serde_json::to_string(&params).expect("parameters can be written");
                parse_params::<M>(&written).expect("what a client writes, the daemon reads");
            }
        }
    }
    match Request::parse(input) {
        Ok(request) => sandboxd_protocol::visit(&mut Parse(request)),
        Err(refusal) => assert!(serde_json::from_slice::<Value>(&refusal).is_ok_and(|line| line["error"].is_object())),
    }
    drop(Incoming::parse(input));
    if let Some((&kind, payload)) = input.split_first() {
        drop(Down::from_parts(kind, payload.into()));
        assert!(Up::from_parts(kind, payload.into()).is_none_or(|frame| frame.into_parts() == (kind, payload.into())));
    }
    assert!(!text::escape(input).contains(char::is_control));
}

/// A profile's text, and the rules in it.
pub fn profile(input: &[u8]) {
    let file: ProfileFile = match parse_toml(Path::new("file"), &String::from_utf8_lossy(input)) {
        Ok(file) => file,
        Err(error) => return assert!(error.message.starts_with("file:"), "{error:?} names no line"),
    };
    let shown = toml::to_string(&file).expect("a profile can be shown");
    parse_toml::<ProfileFile>(Path::new("shown"), &shown).expect("a profile that is shown can be read");
    drop(Policy::new(&file.approval));
    let network = &file.network;
    file.secrets.iter().for_each(|(name, secret)| drop(sandboxd_egress::secrets::check(name, secret)));
    if let Ok(rules) = Rules::parse(network) {
        network.allow.iter().chain(&network.deny).for_each(|entry| drop(rules.explain(entry)));
    }
}

/// What a worker hears from inside a sandbox, and what a launcher hears from a worker.
pub fn init(input: &[u8]) {
    drop((postcard::from_bytes::<Report>(input), postcard::from_bytes::<Event>(input)));
    drop(postcard::from_bytes::<Answer>(input));
    if let Ok(Ok(reply)) = postcard::from_bytes::<sandboxd_protocol::Result<Reply>>(input) {
        serde_json::to_vec(&Output::from(reply)).expect("a reply can be passed on");
    }
    let caller = Caller { uid: 1000, gid: 1000, groups: Vec::new() };
    if let Ok(plan) = postcard::from_bytes::<Plan>(input)
        && (0..4).any(|sources| plan.check(&caller, sources).is_ok())
    {
        assert_eq!(plan.identity, Identity::Caller);
        for Mount { at, kind } in &plan.mounts {
            let at = at.as_path();
            let is_free = if *kind == MountKind::Device { plan::can_be_device(at) } else { !plan::is_reserved(at) };
            assert!(at.is_absolute() && at.iter().all(|part| part != "..") && is_free, "{at:?}");
        }
    }
}

/// The size of the pieces, a pattern, a NUL, and a program's output.
pub fn terminal(input: &[u8]) {
    let Some((piece, rest)) = in_pieces(input) else { return };
    let (pattern, output) = rest.iter().position(|byte| *byte == 0).map_or((&[][..], rest), |at| rest.split_at(at));
    sandboxd_terminal::fuzzing::output(&String::from_utf8_lossy(pattern), output, piece);
}

/// A command line. It is only classified.
pub fn classifier(input: &[u8]) {
    static GATE: LazyLock<Gate> = LazyLock::new(|| Gate::new(Path::new("/nonexistent"), 0, drop));
    let policy = Policy::new(&Approval { mode: Some(Mode::Ask), ..Approval::default() }).expect("it has no rules");
    let check = |line: &str| GATE.check(&policy, &Call::new(None, "/workspace", Action::Line(line)));
    let line = String::from_utf8_lossy(input);
    if let Ok(checked) = check(&line) {
        assert_eq!(text::escape(&checked.detail).replace('\\', ""), checked.detail.replace('\\', ""));
    }
    // Nothing that follows a write can make it read-only.
    assert!(!check(&format!("touch file; {line}")).is_ok_and(|checked| checked.class == Class::ReadOnly));
}

/// A query to a sandbox's resolver.
pub fn dns(input: &[u8]) {
    sandboxd_egress::fuzzing::dns(input);
}

/// The size of the pieces, and what a TLS or HTTP client sends.
pub fn peek(input: &[u8]) {
    in_pieces(input).into_iter().for_each(|(piece, stream)| sandboxd_egress::fuzzing::stream(stream, piece));
}

/// A sandbox's copy of a repository's configuration.
pub fn git_config(input: &[u8]) {
    const HOST: &[u8] = b"[core]\n\tbare = false\n[remote \"origin\"]\n\turl = https://a.test/r\n";
    let base = Base::new(HOST).expect("it is valid");
    if let Ok(Merged { host: Some(written), .. }) = base.merge(HOST, input, &|_| false) {
        let host = Base::new(&written).expect("what is written can be read");
        assert!(
            host.values("remote", "url").any(|url| url == "https://a.test/r") && host.unusual_keys().is_empty(),
            "{}",
            text::escape(&written)
        );
    }
}

/// Two bytes of an offset, and a pack, a commit or a tree that a sandbox wrote.
pub fn git_objects(input: &[u8]) {
    if let Some((offset, bytes)) = input.split_first_chunk() {
        sandboxd_layers::fuzzing::objects(bytes, u16::from_be_bytes(*offset).into());
    }
}

/// A Dockerfile, and the same bytes as a `.dockerignore`.
pub fn dockerfile(input: &[u8]) {
    drop(Patterns::read("file", input).map(|patterns| patterns.ignores_tree(b"a/b")));
    let options = Options { build_args: Default::default(), target: None, architecture: "amd64" };
    let plan = Dockerfile::parse("file", input)
        .and_then(|file| sandboxd_dockerfile::plan(&file, &options, &Default::default()));
    let stages = match plan {
        Ok(plan) => plan.stages,
        Err(error) => {
            return assert!(
                error.message.starts_with("file:") && !error.message.contains(char::is_control),
                "{error:?}"
            );
        }
    };
    for step in stages.values().flat_map(|stage| &stage.steps) {
        match &step.action {
            Step::Run(run) => assert!(!run.argv.is_empty() && run.mounts.iter().all(|it| it.target.starts_with('/'))),
            Step::Copy(_, placement) => assert!(placement.destination.split('/').all(|name| name != "..")),
        }
    }
}

fn in_pieces(input: &[u8]) -> Option<(usize, &[u8])> {
    input.split_first().map(|(size, rest)| (usize::from(size % 32) + 1, rest))
}
