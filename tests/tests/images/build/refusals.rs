//! What cannot be built is refused with its line, before anything runs.

use sandboxd_protocol::ErrorKind;
use sandboxd_tests::{Mode, finish};
use serde_json::json;

use super::{build, request, world};
use crate::stored::{contains, names};

#[test]
fn a_bad_line_is_named_before_anything_runs() {
    let world = world(Mode::User);
    world.write("workspace/a.tar.bz2", "BZh91AY&SY");
    world.write("workspace/.dockerignore", "ignored");
    world.write("workspace/ignored", "");
    let doubling = format!("ENV A={}", "${FOUR}".repeat(9000));
    let cases = [
        ("COPPY a b", "did you mean COPY?"),
        ("COPY alone", "COPY: "),
        ("COPY --chwon=1 Dockerfile /", "did you mean `--chown`?"),
        ("COPY --chmod=999 Dockerfile /", "`999` is not a mode"),
        ("COPY --from=later /a /\nFROM small AS later\nCOPY --from=0 /a /", "is not an earlier stage"),
        ("COPY missing /", "`missing` is not among the files"),
        ("COPY ignored /", "by .dockerignore"),
        ("COPY [a /", "is malformed"),
        ("ADD https://files.example/a /", "fetch it in a RUN"),
        ("ADD --checksum=sha256:0 Dockerfile /", "`--checksum` is not supported"),
        ("ADD a.tar.bz2 /", "compressed with bzip2"),
        ("RUN --network=host true", "may not widen its own sandbox"),
        ("RUN --security=insecure true", "`--security` is not supported"),
        ("RUN --mount=type=secret,id=a true", "--secret NAME@HOST"),
        ("RUN --mount=type=ssh true", "--ssh-agent"),
        ("RUN --mount=type=cache,target=/proc/a true", "nothing can be mounted"),
        ("RUN <<EOF\ntrue", "does not end"),
        ("RUN []", "RUN"),
        ("ENV A=\"open", "closing `\"` is missing"),
        ("ENV A=${UNSET:?}", "UNSET needs a value"),
        (&doubling, "expand to more than the limit"),
        ("EXPOSE http", "is not a port"),
        ("STOPSIGNAL LOUD", "LOUD"),
        ("SHELL sh -c", "SHELL: "),
        ("FROM --platform=linux/s390x small", "is not this machine's"),
        ("FROM $UNDECLARED", "declare it with an ARG"),
        ("FROM sha256:0123456789abcdef", "there is no image"),
    ];
    for (line, cause) in cases {
        let refused = build(&world, &[], &format!("FROM small\nENV FOUR={}\nRUN echo ran\n{line}", "4".repeat(4096)));
        assert_eq!((refused.code, refused.stderr.lines().count()), (Some(125), 1), "{line}: {}", refused.stderr);
        contains(&refused.stderr, "sbx: Dockerfile:4: ");
        contains(&refused.stderr, cause);
    }
    for (dockerfile, error) in [
        ("", "Dockerfile: it has no FROM"),
        ("RUN true", "Dockerfile:1: only ARG may come before"),
        ("# syntax=frontend.example/other\nFROM small", "Dockerfile:1: the syntax"),
        ("F\0R\0O\0M\0", "save it as UTF-8"),
        (&format!("FROM small\n{}", "RUN true\n".repeat(300)), "Dockerfile:254: the image would pass the limit"),
    ] {
        contains(build(&world, &[], dockerfile).stderr, error);
    }
    world.write("workspace/.dockerignore", "fine\n[");
    contains(build(&world, &[], "FROM small").stderr, ".dockerignore:2: ");
    assert_eq!(names(&world), ["small:latest"]);
}

#[test]
fn a_bad_request_names_the_way_out() {
    let world = world(Mode::User);
    world.on_host("mkfifo fifo");
    for (change, error) in [
        (json!({ "context": "relative" }), "not an absolute path"),
        (json!({ "name": "UPPER CASE" }), "UPPER CASE"),
        (json!({ "target": "tset" }), "there are test"),
        (json!({ "platform": "windows/amd64" }), "is not this machine's"),
        (json!({ "dockerfile": "a" }), "not both"),
        (json!({ "dockerfile_text": null }), "has no Dockerfile"),
        (json!({ "dockerfile_text": null, "dockerfile": "fifo" }), "not a regular file"),
        (json!({ "sandbox": { "filesystem": { "read": ["/srv"] } } }), "use COPY"),
        (json!({ "sandbox": { "env": { "set": { "A": "b" } } } }), "use ENV or ARG"),
        (json!({ "dockerfile_text": "FROM absent", "sandbox": { "pull": false } }), "sbx image pull absent"),
    ] {
        let mut params = request(&world, "FROM small AS test");
        params.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        contains(world.connect().refusal("build_image", params), error);
    }
}

#[test]
fn a_failed_command_is_named_with_its_output() {
    let world = world(Mode::User);
    let dockerfile = "FROM small\n\nRUN printf 'caf\\303\\251\\t\\033[2Jwhy'; exit 3";
    let failed = build(&world, &["--build-arg=UNUSED=1"], dockerfile);
    assert_eq!((failed.code, &*failed.stdout), (Some(1), ""));
    contains(failed.stderr, "\ncafé\t\\u{1b}[2Jwhy\nsbx: Dockerfile:3: the command exited with 3\n");

    let quiet = build(&world, &["-q"], "FROM small\nRUN echo fine\nRUN echo why; false").stderr;
    assert_eq!(quiet, "[2/2] Dockerfile:3: RUN echo why; false\nwhy\nsbx: Dockerfile:3: the command exited with 1\n");

    let mut quiet = request(&world, dockerfile);
    quiet["progress"] = false.into();
    let error = world.connect().refusal("build_image", quiet);
    assert_eq!(error.kind, ErrorKind::StepFailed);
    contains(error, "exited with 3; its output ends with `café");

    let piped =
        finish(world.command("sh").args(["-c", "echo FROM small | sbx image build -t a -f - --build-arg A=1 ."]));
    contains(piped.success(), "stored a:latest");
    contains(piped.stderr, "the build argument A is not used");
}
