//! What `PATH` finds outside is found inside, and little else comes with it.

use std::fs;

use sandboxd_tests::{Finished, Mode, World, finish, in_every_mode};

use crate::support::{contains, failed, world_with_disk};

in_every_mode!(
    programs_on_the_path_are_found,
    a_virtual_environment_on_the_path_works,
    the_path_shows_nothing_wide_or_secret,
    another_projects_command_cannot_widen_what_the_path_shows,
    a_path_that_is_missing_can_be_optional,
    files_that_settings_name_come_without_secrets,
    covered_links_in_a_granted_home_do_not_break_git_or_come_into_sight
);

fn run_with(world: &World, variables: &str, flags: &str, script: &str) -> Finished {
    finish(world.command("bash").args(["-c", &format!(r#"{variables} sbx run {flags} -- bash -c "$0""#), script]))
}

fn program(world: &World, path: &str, body: &str) {
    let path = world.write(path, format!("#!/bin/sh\n{body}\n"));
    world.on_host(&format!("chmod +x {}", path.display()));
}

fn programs_on_the_path_are_found(mode: Mode) {
    let world = World::new(mode);
    program(&world, "home/bin/make", "echo own-make");
    program(&world, "home/.local/share/tool/1", "echo linked");
    program(&world, "home/opt/bin/prefixed", "cat ~/opt/lib/data");
    program(&world, "home/js/node_modules/a/cli", "cat ~/js/node_modules/b/data");
    program(&world, "elsewhere/bin/far", "echo far");
    for (path, text) in
        [("opt/lib/data", "library"), ("js/node_modules/b/data", "module"), (".local/share/tool/token", "")]
    {
        world.write(world.home.join(path), format!("{text}\n"));
    }
    world.on_host(
        "mkdir ~/.local/bin; ln -s ../share/tool/1 ~/.local/bin/tool; ln -s ~/opt/bin/prefixed ~/js/node_modules/a/cli ~/bin
        ln -s home ../linked-home; mkdir ~/libraries
        echo 'int f(void) { return 0; }' | cc -shared -fPIC -xc - -o ~/libraries/libf.so
        echo 'int f(void); int main(void) { return f(); }' | cc -xc - -L ~/libraries -lf -o uses-f",
    );
    world.write("empty.toml", "filesystem.home = 'empty'");
    let script = "make; tool; prefixed; cli; far; ./uses-f && ls ~/.local/share/tool";
    for home in ["home", "linked-home"] {
        let top = world.top.display();
        let variables = format!(
            "HOME={top}/{home} LD_LIBRARY_PATH=$HOME/libraries PATH=$HOME/bin:$HOME/.local/bin:{top}/elsewhere/bin:$PATH"
        );
        assert_eq!(run_with(&world, &variables, "", script).success(), "own-make\nlinked\nlibrary\nmodule\nfar\n1");
        failed(&run_with(&world, &variables, "", "touch ~/bin/new"), 1, &["PATH"]);
        failed(&run_with(&world, &variables, "--profile ../empty.toml", "tool"), 127, &["--ro"]);
    }
}

fn a_virtual_environment_on_the_path_works(mode: Mode) {
    let world = World::new(mode);
    world.on_host("python3 -m venv --without-pip ~/project; cd ~/project/lib/*/site-packages; echo 'print(7)' >own.py");
    world.write("home/project/.env", "");
    world.write("home/project/pip.conf", "[global]\nindex-url = https://user:Hunter2x@a.test/\n");
    let ran = run_with(
        &world,
        "PATH=~/project/bin:$PATH",
        "",
        "python -m own; test ! -e ~/project/.env && cat ~/project/pip.conf",
    );
    assert!(ran.success().starts_with("7\n") && ran.stdout.contains("https://a.test/"), "{ran:#?}");
}

fn the_path_shows_nothing_wide_or_secret(mode: Mode) {
    let world = World::new(mode);
    for path in [
        "home/notes",
        "home/.ssh/id",
        "home/data/file",
        "home/plain",
        "beside/file",
        "home/node/etc/npmrc",
        "home/node/.condarc",
        "home/.config/tool",
        "home/dotfiles/zshrc",
    ] {
        world.write(path, "_authToken=Hunter2x\n");
    }
    program(&world, "home/private/program", "Hunter2x");
    world.on_host(
        "mkdir ~/bin bin ~/node/bin ~/node/conda-meta; chmod +x ~/.ssh/id; ln -s ~/.ssh/id ~/plain ~/data ~/bin
        ln -s ~/data planted; ln -s ~/private/program bin; ln -s dotfiles/zshrc ~/.zshrc",
    );
    let path = "PATH=/:/tmp:~:${PWD%/*}:~/.ssh:~/.config:~/dotfiles:~/bin:~/node/bin:$PWD/bin:$PWD/planted:.:$PATH";
    let ran = run_with(&world, path, "", "grep -Rs Hunter2x ~ ../beside .; ls ~/node");
    assert_eq!(ran.success(), "bin\nconda-meta\netc");
}

fn another_projects_command_cannot_widen_what_the_path_shows(mode: Mode) {
    let world = World::new(mode);
    world.write("home/documents/file", "Hunter2x");
    let plant = "mkdir -p a/bin b; ln -s ~/documents a/include; ln -s ~/documents b/bin
        printf '[global]\ncert = %s' ~/documents >a/pip.conf";
    world.run(&[], plant).success();
    world.on_host("mkdir ../next");
    let ran = run_with(&world, "cd ../next; PATH=$OLDPWD/a/bin:$OLDPWD/b/bin:$PATH", "", "ls ../workspace/a; ls -A ~");
    assert_eq!(ran.success(), "bin\npip.conf");
}

fn a_path_that_is_missing_can_be_optional(mode: Mode) {
    let world = World::new(mode);
    let profile = "[filesystem]\nread_if_present = ['~/data', '$UNSET/a']\nwrite_if_present = ['.claude', '~/out']";
    world.write("own.toml", profile);
    let flags = ["--profile", "../own.toml"];
    assert_eq!(world.run(&flags, "ls -A ~").success(), "");
    for path in ["home/data/file", "home/out/file", "workspace/.claude/file"] {
        world.write(path, "a");
    }
    assert_eq!(world.run(&flags, "cat ~/data/file; touch ~/out/new .claude/new; ! touch ~/data/new").success(), "a");
    assert!(world.home.join("out/new").exists() && world.workspace.join(".claude/new").exists());
    world.run(&["--cow", "--profile", "../own.toml"], "touch .claude/in-copy").success();
    assert!(!world.workspace.join(".claude/in-copy").exists());
}

fn covered_links_in_a_granted_home_do_not_break_git_or_come_into_sight(mode: Mode) {
    let world = world_with_disk(mode);
    world.write("disk/gitconfig", "[user]\nname = Ada\n");
    world.write("home/.ssh/known_hosts", "");
    world.on_host("ln -s /mnt/gitconfig ~/.gitconfig; ln -s /mnt/key ~/.ssh/work");
    for flag in ["--ro", "--rw"] {
        world.run(&[flag, "~"], "git init -q && git status").success();
    }
    let flags = ["--ro", "~", "--ro", "~/.ssh/known_hosts", "--hide", "~/.ssh/work"];
    assert_eq!(world.run(&flags, "ls -A ~/.ssh").success(), "known_hosts");
}

fn files_that_settings_name_come_without_secrets(mode: Mode) {
    let world = World::new(mode);
    world.write("home/certificates/authority.pem", "public\n");
    world.write("home/certificates/client.key", "-----BEGIN PRIVATE KEY-----\nHunter2x\n");
    world.write("home/.npmrc", "registry=https://a.test/\n_auth=Hunter2x\n");
    // As a manager of dotfiles lays them out.
    world.write(
        "home/dotfiles/git/config",
        "[core]\nexcludesFile = ~/.config/git/ignore\nhooksPath = ~/.config/git/hooks",
    );
    world.write("home/dotfiles/git/ignore", "ignored\n");
    program(&world, "home/dotfiles/git/hooks/post-checkout", "echo hooked >&2");
    world.on_host("mkdir ~/.config; ln -s ../dotfiles/git ~/.config/git; git init -q");
    let script = "grep -Rs Hunter2x ~; cat $SSL_CERT_DIR/*.pem; git check-ignore ignored; git hook run post-checkout";
    let ran = run_with(&world, "SSL_CERT_DIR=~/certificates", "", script);
    assert_eq!((ran.success().as_str(), ran.stderr.as_str()), ("public\nignored", "hooked\n"));
    assert_eq!(world.run(&["--ro", "~"], "cat ~/.npmrc").success(), "registry=https://a.test/");
    failed(&world.run(&["--hide", "~/.npmrc"], "cat ~/.npmrc"), 1, &["No such file"]);

    program(&world, "home/dotfiles/git/hooks/pre-push", "curl https://a:Hunter2x@a.test/");
    failed(&world.run(&[], "! grep -Rs Hunter2x ~"), 0, &["pre-push: left out"]);
    let granted = world.run(&["--ro", "~/.config/git/hooks/pre-push"], "grep -q Hunter2x ~/.config/git/hooks/pre-push");
    assert_eq!((granted.code, granted.stderr.as_str()), (Some(0), ""));

    // A copy is stored with the caller's variables.
    let variables = "PIP_INDEX_URL=https://user:Hunter2x@a.test/";
    run_with(&world, variables, "--cow", "touch changed").success();
    let stored =
        std::process::Command::new("grep").arg("-rh").arg("a.test").arg(world.top.join("daemon/state")).output();
    let stored = String::from_utf8(stored.unwrap().stdout).unwrap();
    contains(&stored, "https://a.test/");
    assert!(!stored.contains("Hunter2x") && fs::exists(world.workspace.join("changed")).is_ok_and(|it| !it));
}
