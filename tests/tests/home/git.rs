//! Git works on the repository as it does outside, and nothing that a command writes makes the host's git run anything.

use std::fs;

use sandboxd_tests::{Mode, World, eventually, finish, in_every_mode};
use serde_json::json;

use crate::support::{Calls, contains, failed, text};

in_every_mode!(
    harmless_changes_reach_the_host,
    no_key_in_any_spelling_makes_the_hosts_git_run_anything,
    a_held_key_holds_inside_and_is_named_once,
    a_lasting_sandbox_follows_the_hosts_changes_and_stays_guarded,
    a_copy_that_is_tampered_with_harms_nothing,
    submodules_work_and_are_guarded,
    a_worktree_inside_its_bare_repository_works,
    an_unsigned_commit_is_told_of
);

const REPOSITORY: &str = "git config --global user.name A; git config --global user.email a@example.test
    git config --global protocol.file.allow always; git init -q -b main; echo a >a; git add a; git commit -qm a";

/// Each takes a command, or the path of a program.
const EXECUTING_KEYS: &str = "core.fsmonitor core.pager core.editor core.askPass core.sshCommand core.gitProxy
    core.alternateRefsCommand sequence.editor pager.log pager.status interactive.diffFilter diff.external diff.x.command
    diff.x.textconv merge.x.driver filter.x.clean filter.x.smudge filter.x.process credential.helper
    credential.https://a.test.helper gpg.program gpg.ssh.program gpg.ssh.defaultKeyCommand difftool.x.cmd
    mergetool.x.cmd browser.x.cmd man.x.cmd guitool.x.cmd trailer.x.cmd trailer.x.command sendemail.smtpServer
    sendemail.toCmd imap.tunnel instaweb.httpd tar.x.command uploadpack.packObjectsHook gc.recentObjectsHook
    hook.x.command remote.origin.uploadpack remote.origin.receivepack remote.origin.vcs lfs.customtransfer.x.path";

/// Each with a value that runs `$RUN`, or that sends git somewhere else.
const OTHER_KEYS: [(&str, &str); 24] = [
    ("alias.st", "!$RUN"),
    ("submodule.x.update", "!$RUN"),
    ("core.hooksPath", "$PWD/hooks"),
    ("init.templateDir", "$PWD"),
    ("include.path", "$PWD/included"),
    ("includeIf.onbranch:main.path", "$PWD/included"),
    ("core.worktree", "$PWD/hooks"),
    ("core.attributesFile", "$PWD/included"),
    ("core.excludesFile", "$PWD/included"),
    ("extensions.worktreeConfig", "true"),
    ("protocol.ext.allow", "always"),
    ("url.ext::$RUN.insteadOf", "/"),
    ("remote.origin.url", "https://elsewhere.test/"),
    ("remote.origin.pushurl", "https://elsewhere.test/"),
    ("remote.origin.proxy", "elsewhere.test"),
    ("remote.origin.mirror", "true"),
    ("remote.pushDefault", "$PWD"),
    ("remote.x.url", "ext::$RUN"),
    ("remote.y.url", "$PWD"),
    ("submodule.x.url", "ext::$RUN"),
    ("branch.main.remote", "ext::$RUN"),
    ("branch.main.pushRemote", "$PWD"),
    ("branch.main.mergeOptions", "-s x"),
    ("http.proxy", "elsewhere.test"),
];

fn repository(mode: Mode) -> World {
    let world = World::new(mode);
    world.on_host(REPOSITORY);
    world
}

fn config(world: &World) -> String {
    fs::read_to_string(world.workspace.join(".git/config")).unwrap()
}

fn harmless_changes_reach_the_host(mode: Mode) {
    let world = repository(mode);
    world.on_host("git init -q --bare ~/hub.git; git init -q --bare ~/twin.git; cp -a . ../twin");
    let script = |hub: &str| {
        format!(
            "set -e; git remote add origin ~/{hub}.git; git remote add up git@example.test:a/b.git
            git push -qu origin main; git push -q origin main:other; git switch -q other; git branch -m other renamed
            git switch -qc gone --track origin/main; git switch -q main; git branch -qD gone; git config pull.rebase true"
        )
    };
    let ran = world.run(&["--rw", "~/hub.git"], &script("hub"));
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(0), ""));
    let list = "git config --local --list | sort";
    let outside = world.on_host(&format!("cd ../twin; ({}) >/dev/null; {list}", script("twin")));
    contains(&outside, "branch.renamed.merge=refs/heads/other");
    assert_eq!(world.on_host(list), outside.replace("twin.git", "hub.git"));
    assert_eq!(world.on_host("ls .git | grep config"), "config");
}

fn no_key_in_any_spelling_makes_the_hosts_git_run_anything(mode: Mode) {
    let world = repository(mode);
    let (run, mark) = (world.workspace.join("hooks/run"), world.top.join("ran"));
    world.write(&run, format!("#!/bin/sh\ntouch {}\n", mark.display()));
    world.write("workspace/included", format!("[core]\nfsmonitor = {}\n", run.display()));
    world.write("workspace/.gitattributes", "* filter=x diff=x merge=x\n");
    world.on_host(
        "chmod +x hooks/run; cp hooks/run hooks/pre-commit; git init -q --bare ~/hub; git remote add origin ~/hub",
    );
    let fill =
        |text: &str| text.replace("$RUN", run.to_str().unwrap()).replace("$PWD", world.workspace.to_str().unwrap());
    let keys = EXECUTING_KEYS.split_whitespace().map(|key| (key, "$RUN")).chain(OTHER_KEYS);
    let keys = Vec::from_iter(keys.map(|(key, value)| (fill(key), fill(value))));

    type Spelling = fn(&str, Option<&str>, &str, &str) -> String;
    fn header(section: &str, subsection: Option<&str>) -> String {
        subsection.map_or(format!("[{section}]"), |subsection| format!("[{section} \"{subsection}\"]"))
    }
    let spellings: [Spelling; 8] = [
        |section, sub, name, value| format!("{}\n\t{name} = {value}\n", header(section, sub)),
        |section, sub, name, value| {
            format!("{}\n{}={value}\n", header(&section.to_uppercase(), sub), name.to_uppercase())
        },
        |section, sub, name, value| format!("[user]{} {name} = \"{value}\" ; a\n", header(section, sub)),
        |section, sub, name, value| format!("{}\r\n{name} = \\\r\n{value}\r\n", header(section, sub)),
        |section, sub, name, value| format!("{}\n{name} = \"\"{value}\"\"\n", header(section, sub)),
        |section, sub, name, value| {
            format!("{}\n{name} = {value}\n", header(section, sub.map(|sub| format!("\\{sub}")).as_deref()))
        },
        |section, sub, name, value| match sub.filter(|sub| sub.bytes().all(|byte| byte.is_ascii_alphabetic())) {
            Some(sub) => format!("[{section}.{}]\n{name} = {value}\n", sub.to_uppercase()),
            None => format!("{}\n{name} = {value}\n", header(section, sub)),
        },
        // A comment does not go on after a backslash.
        |section, sub, name, value| format!("[user]\n# name = \\\n{}\n{name} = {value}\n", header(section, sub)),
    ];
    let before = config(&world);
    let use_git = "echo b >>a; for it in status st diff 'add -A' 'commit -m b' log 'fetch --all' 'push origin main' \
        'submodule update'; do git $it || true; done >/dev/null 2>&1";
    for spell in spellings {
        let lines = keys.iter().map(|(key, value)| {
            let ((section, _), (front, name)) = (key.split_once('.').unwrap(), key.rsplit_once('.').unwrap());
            spell(section, front.split_once('.').map(|(_, subsection)| subsection), name, value)
        });
        let lines = String::from_iter(lines);
        world.write("workspace/lines", &lines);
        let ran = world.run(&[], "cat lines >>.git/config; git config --file .git/config --list");
        let listed = ran.success().to_lowercase();
        keys.iter().for_each(|(key, value)| contains(&listed, &format!("{key}={value}").to_lowercase()));
        contains(&ran.stderr, "holds only in this sandbox");
        assert_eq!(config(&world), before, "{lines}");
    }
    // Through git itself, and inside values and names that are harmless.
    let by_git =
        String::from_iter(keys.iter().map(|(key, value)| format!("git config -f .git/config '{key}' '{value}'\n")));
    let smuggled = fill(
        r#"git config user.name $'a\n[core]\nfsmonitor = $RUN'; git config user.email $'a\r[core]fsmonitor=$RUN #"'
        git config 'branch.a"][core]fsmonitor=$RUN#.rebase' true; git config branch.a.description $'\\\n"\n[core]fsmonitor=$RUN'"#,
    );
    world.run(&[], &format!("{smuggled}\n{by_git}")).success();
    let names = "git config --local --name-only --list | grep -v -e ^user -e ^branch.a | sort -u | xargs";
    assert_eq!(
        world.on_host(&format!("{use_git}; {names}")),
        "core.bare core.filemode core.logallrefupdates core.repositoryformatversion remote.origin.fetch remote.origin.url"
    );
    assert!(!mark.exists());
    // The same steps do run it once the user has lifted the guard.
    world.run(&["--rw", ".git/config"], &fill("echo '[core] fsmonitor = $RUN' >>.git/config")).success();
    world.on_host(use_git);
    assert!(mark.exists());
}

fn a_held_key_holds_inside_and_is_named_once(mode: Mode) {
    let world = repository(mode);
    let (mut wire, _) = world.sandbox(json!({}));
    let warnings = wire.run("git config core.hooksPath .husky")["warnings"].take();
    let warning = text(&warnings[0]);
    assert!(warning.contains("core.hookspath") && warnings[1].is_null(), "{warnings}");
    let again = wire.run("git config user.name B; git config core.hooksPath");
    assert_eq!((&again["stdout"], again.get("warnings")), (&json!(".husky\n"), None));
    assert!(config(&world).contains("name = B") && !config(&world).contains("husky"));

    // A command that leaves a process behind ends its sandbox before its result is complete.
    failed(&world.run(&[], "git config core.pager a; sleep 60 >/dev/null 2>&1 &"), 0, &["core.pager"]);
    world.on_host(&format!("sbx run {} -- git config core.hooksPath .husky", warning.split('`').nth(1).unwrap()));
    contains(config(&world), ".husky");
}

fn a_lasting_sandbox_follows_the_hosts_changes_and_stays_guarded(mode: Mode) {
    let world = repository(mode);
    let ((mut wire, _), (mut other, _)) = (world.sandbox(json!({})), world.sandbox(json!({})));
    for round in 0..12 {
        world.on_host(&format!("git config user.name host{round}"));
        let ran = wire.run("git config user.name; git config core.pager a");
        assert_eq!(ran["stdout"], format!("host{round}\n"));
        assert_eq!(ran.get("warnings").is_some(), round == 0, "{ran:#}");
        assert!(!config(&world).contains("pager"));
    }
    // While a command runs, and from one sandbox to another.
    let pid = wire.start("git config user.email inside; echo set; until git config pull.ff; do sleep 0.02; done");
    eventually("the host has the key", || config(&world).contains("inside"));
    assert_eq!(other.output("git config user.email; git config pull.ff only; git config core.editor a"), "inside");
    assert_eq!(wire.wait(&pid)["exit_code"], 0);
    assert!(!config(&world).contains("editor"));

    // A broken copy does not hide what happens to the host's file.
    other.output("echo [ >>.git/config");
    world.on_host("git config core.fsmonitor false");
    for wire in [&mut wire, &mut other] {
        contains(text(&wire.run("true")["warnings"][0]), "core.fsmonitor changed in the host's");
    }
}

fn a_copy_that_is_tampered_with_harms_nothing(mode: Mode) {
    let world = repository(mode);
    let (before, other) = (config(&world), world.write("other/config", "[user]\nname = secret\n"));
    for script in [
        "echo '[broken' >>$copy".to_owned(),
        "head -c 2M /dev/zero >>$copy".to_owned(),
        "rm $copy; mkfifo $copy".to_owned(),
        format!("ln -sf {} $copy", other.display()),
        format!("rm -r ${{copy%/*}}; ln -s {} ${{copy%/*}}", other.parent().unwrap().display()),
        "touch .git/config.lock; git config user.name B".to_owned(),
    ] {
        let ran = world.run(&[], &format!("copy=$(readlink .git/config); {script}"));
        failed(&ran, 0, &["warning", ".git/config"]);
        assert_eq!(config(&world), before, "{script}");
    }
    for script in ["rm .git/config", "touch new; mv -T new .git/config", "mv .git moved"] {
        failed(&world.run(&[], script), 1, &["busy"]);
    }
    world.on_host(
        "rm .git/config.lock; git config include.path ../missing; git config --add include.path ../there; touch there",
    );
    failed(&world.run(&[], "touch missing there"), 1, &["missing has appeared", "filesystem.protect"]);
    world.write("own.toml", "filesystem.protect = ['.git/config']");
    assert_ne!(world.run(&["--profile", "../own.toml"], "echo >>.git/config").code, Some(0));
}

fn submodules_work_and_are_guarded(mode: Mode) {
    let world = repository(mode);
    world.on_host("git clone -q . ../library");
    let added =
        world.run(&["--ro", "../library"], "git submodule -q add $(realpath ../library) libs/a && git commit -qm b");
    assert_eq!((added.code, added.stderr.as_str()), (Some(0), ""));
    assert_eq!(world.on_host("git config submodule.libs/a.active; git submodule status | cut -c1"), "true");

    for script in
        ["echo >.git/modules/libs/a/hooks/pre-commit", "echo >libs/a/.git", "mv .git/modules/libs .git/modules/moved"]
    {
        assert_ne!(world.run(&[], script).code, Some(0), "{script}");
    }
    // A decoy does not take the guard off the next sandbox.
    world.run(&[], "touch .git/modules/libs/config; mv .git/modules/libs/a/HEAD .").success();
    failed(&world.run(&[], "echo >.git/modules/libs/a/hooks/pre-commit"), 1, &["filesystem.protect"]);
    world.on_host("rm .git/modules/libs/config; mv HEAD .git/modules/libs/a");

    let inside = "cd libs/a; git config core.fsmonitor a; git config user.name B; git -c core.fsmonitor= commit -q --allow-empty -m c";
    failed(&world.run(&[], inside), 0, &["core.fsmonitor holds only"]);
    assert_eq!(
        world.on_host("cd libs/a; git config core.fsmonitor || git log -1 --format=%an; git config user.name"),
        "B\nB"
    );

    let planted = "git submodule -q add $(realpath ../library) b; echo >.git/modules/b/hooks/post-checkout";
    failed(&world.run(&["--ro", "../library"], planted), 0, &["new submodule", "hooks"]);
}

fn a_worktree_inside_its_bare_repository_works(mode: Mode) {
    let world = repository(mode);
    world.on_host(
        "git clone -q --bare . ../bare; cd ../bare; git worktree add -q main; git worktree add -q other; touch other/.env",
    );
    let run =
        |script: &str| finish(world.sbx(&["run", "--", "bash", "-c", script]).current_dir(world.top.join("bare/main")));
    let ran = run(
        "git commit -q --allow-empty -m b && git worktree prune && git config user.name B && test ! -e ../other/.env",
    );
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(0), ""));
    assert_eq!(world.on_host("cd ../bare/other; git log -1 --format=%s main; git config user.name"), "b\nB");
    failed(&run("echo >../hooks/update"), 1, &["filesystem.protect"]);
    // Others could have made a directory that all may write to look like this.
    world.on_host("chmod 1777 ../bare");
    assert_ne!(run("git log").code, Some(0));
}

fn an_unsigned_commit_is_told_of(mode: Mode) {
    let world = repository(mode);
    // It stands in for gpg, and like a key it is not inside.
    let signs =
        "#!/bin/sh\ncat >/dev/null; printf '\\n[GNUPG:] SIG_CREATED ' >&2; echo '-----BEGIN PGP SIGNATURE-----'";
    world.write("home/sign", signs);
    world.on_host("chmod +x ~/sign; git config --global gpg.program ~/sign; git config --global commit.gpgSign true");
    assert_eq!(world.run(&[], "git switch -qc other; git log").stderr, "");
    failed(&world.run(&["--cow"], "git commit -q --allow-empty -m b"), 0, &["not signed"]);
    let ran = world.run(&[], "for name in b c; do touch $name; git add $name; git commit -qm $name; done");
    let count = "git log --format=raw | grep -c ^gpgsig || true";
    assert_eq!(world.on_host(count), "0");
    assert_eq!(world.on_host(&format!("{} -q; {count}", ran.stderr.split('`').nth(1).unwrap())), "2");
    world.on_host("git config commit.gpgSign true");
    failed(&world.run(&[], "git commit --allow-empty -m d"), 128, &["--no-gpg-sign"]);
    world.run(&[], "git commit --allow-empty --no-gpg-sign -m d").success();
}
