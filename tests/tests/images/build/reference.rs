//! What Debian 12's buildah predates or does otherwise, as the Dockerfile reference has it.

use sandboxd_tests::{Mode, World, finish, in_every_mode};
use serde_json::json;

use super::tree::built_changes;
use super::{build, describe, world};
use crate::stored::{contains, run_in};

in_every_mode!(here_documents_are_scripts_and_files, a_layer_has_only_what_the_command_made);

fn here_documents_are_scripts_and_files(mode: Mode) {
    let world = world(mode);
    let dockerfile = r#"# syntax=docker/dockerfile:1
FROM small
ARG WORD=arg
RUN <<EOF
# Not a comment of the Dockerfile's.
own=shell
echo $own $WORD >/lines
EOF
RUN <<EOF
#!/bin/awk -f
BEGIN { print "interpreted" >"/shebang" }
EOF
RUN <<ONE cat >/one && <<'TWO' cat >/two
$WORD
ONE
$WORD
TWO
RUN echo $((1 << 4)) "<<no" >/shift
COPY <<-EOF /expanded
	"${WORD}" \$WORD
	EOF
COPY --chmod=755 <<"EOF" /quoted
	${WORD}
EOF
COPY <<a.txt <<b.txt /dir/
a
a.txt
b
b.txt
"#;
    build(&world, &[], dockerfile).success();
    let expected = [
        "/dir 40755 0:0",
        "/dir/a.txt 100644 0:0 a\n",
        "/dir/b.txt 100644 0:0 b\n",
        "/expanded 100644 0:0 \"arg\" $WORD\n",
        "/lines 100644 0:0 shell arg\n",
        "/one 100644 0:0 arg\n",
        "/quoted 100755 0:0 \t${WORD}\n",
        "/shebang 100644 0:0 interpreted\n",
        "/shift 100644 0:0 16 <<no\n",
        "/two 100644 0:0 $WORD\n",
    ];
    assert_eq!(built_changes(&world), expected);
}

/// `small` has no `/dev`, `/proc`, `/sys`, `/run`, `/tmp` or `/etc/hosts`.
fn a_layer_has_only_what_the_command_made(mode: Mode) {
    let world = world(mode);
    world.write("workspace/input", "bound\n");
    world.write("home/.gitconfig", "[user]\nname = Ann\n");
    world.on_host("ln -s home ../linked-home");
    let dockerfile = r#"FROM small
RUN echo changed | tee -a /etc/hosts /etc/hostname && rm /etc/resolv.conf && touch /dev/shm/file
RUN --mount=target=/mnt/deep/context --mount=type=tmpfs,target=/home --mount=type=cache,target=/var/cache/own \
    cp /mnt/deep/context/input /copied && touch /mnt/deep/context/new /home/new /var/cache/own/new
RUN echo $(ls -A / /home) "[$TERM$CI$TOKEN]" $HTTP_PROXY >/seen
"#;
    let mut command = super::command(&world, &["--build-arg=HTTP_PROXY=proxy", "--disk=64M"], dockerfile);
    finish(command.env("HOME", world.top.join("linked-home")).env("CI", "1").env("TOKEN", "dummy")).success();
    let seen = "/seen 100644 0:0 /: bin copied dev etc home proc root run sys /home: ann [] proxy\n";
    assert_eq!(built_changes(&world), ["/copied 100644 0:0 bound\n", seen]);
    assert!(!describe(&world, "built").to_string().contains("proxy") && !world.workspace.join("new").exists());
}

#[test]
fn newer_flags_and_substitutions_work() {
    let world = world(Mode::User);
    ["a/x.c", "a/x.o", "b/c/y.c"].iter().for_each(|path| _ = world.write(format!("workspace/{path}"), ""));
    let dockerfile = "# escape=`
FROM small AS first
ARG FILE=app.tar.gz
ENV SHORT=${FILE%%.*} END=${FILE##*.} `
    OTHER=${FILE/app/lib}
COPY --parents --link */*.c b/./c /parents/
COPY --exclude=*.o --chmod=u+x,go= a /some
USER ann
WORKDIR /home/ann/new
SHELL [\"/bin/ash\", \"-c\"]
CMD line
FROM first
RUN false";
    build(&world, &["--target", "first"], dockerfile).success();
    let files = built_changes(&world);
    let expected = [
        "/home/ann/new 40755 1000:1000",
        "/parents 40755 0:0",
        "/parents/a 40755 0:0",
        "/parents/a/x.c 100644 0:0",
        "/parents/c 40755 0:0",
        "/parents/c/y.c 100644 0:0",
        "/some 40755 0:0",
        "/some/x.c 100700 0:0",
    ];
    assert_eq!(files, expected);
    assert_eq!(run_in(&world, "built", "echo $SHORT $END $OTHER $PWD $USER"), "app gz lib.tar.gz /home/ann/new ann");
    assert_eq!(describe(&world, "built")["config"]["cmd"], json!(["/bin/ash", "-c", "line"]));
}

#[test]
fn files_are_read_as_editors_save_them() {
    let world = world(Mode::User);
    ["kept", "ignored"].iter().for_each(|name| _ = world.write(format!("workspace/{name}"), ""));
    world.write("workspace/.dockerignore", "\u{feff}ignored\r\n.dockerignore\r\nDockerfile");
    build(&world, &[], "\u{feff}FROM small\r\nCOPY . \\\r\n /\r\nRUN <<EOF\r\necho a >/b\r\nEOF").success();
    assert_eq!(built_changes(&world), ["/b 100644 0:0 a\n", "/kept 100644 0:0"]);
}

#[test]
fn a_base_passes_its_configuration_on() {
    let world = World::new(Mode::User);
    world.import_small_image("small", "", &["--config.cmd=old", "--config.label=a=b", "--config.workingdir=/made"]);
    build(&world, &[], "FROM small\nRUN touch here").success();
    assert_eq!(built_changes(&world), ["/made 40755 0:0", "/made/here 100644 0:0"]);
    let config = describe(&world, "built")["config"].take();
    assert_eq!((&config["cmd"], &config["labels"]), (&json!(["old"]), &json!({ "a": "b" })));
}

#[test]
fn without_a_range_all_is_roots_and_the_build_says_so() {
    let world = World::new(Mode::Rootless);
    world.import_small_image("small", "", &[]);
    let built = build(&world, &[], "FROM small\nUSER ann\nRUN id -u >/id");
    built.success();
    contains(built.stderr, "commands do not run as the image's `ann`");
    assert_eq!(built_changes(&world), ["/id 100644 0:0 0\n"]);
}
