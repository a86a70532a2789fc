//! git's configuration, compared with what git itself reads.

use std::fs;
use std::process::Command;

use crate::Home;

/// Runs git in the repository that [`Home::read`] names.
fn git(home: &Home, args: &[&str]) -> String {
    fs::create_dir_all(home.path("work/project")).unwrap();
    let mut git = Command::new("git");
    git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", home.path("")).envs(&home.variables);
    let output =
        git.env("GIT_CONFIG_NOSYSTEM", "1").current_dir(home.path("work/project")).args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// What git lists outside, and what it lists once the home has nothing but the copies.
fn outside_and_inside(mut home: Home) -> [Vec<String>; 2] {
    let list = |home: &Home| {
        let all = git(home, &["config", "--list", "-z"]);
        all.split('\0').filter(|entry| !entry.starts_with("include")).map(str::to_owned).collect()
    };
    git(&home, &["init", "-q", "-b", "main"]);
    let (outside, settings) = (list(&home), home.read());
    assert_eq!(settings.warnings, [""; 0]);
    settings.files.iter().for_each(|file| drop(fs::remove_file(&file.source)));
    for file in settings.files {
        file.content.iter().for_each(|content| home.write(file.at.to_str().unwrap(), content));
    }
    home.variables = settings.variables;
    [outside, list(&home)]
}

const ORDINARY: &str = r##"# A comment.
[user]
    name = "Cookie  Monster; Jr." ; Another.
    email = 1234567+a1b2c3d4e5f6g7h8@users.noreply.example.test
[Core]
    autoCRLF = input
    pager = LESS=FRX less -x4
    editor = /nix/store/0c9b5sxvrk1k4x7j2h8l3f6d9g2m5p8q-vim-9.1/bin/vim -f
    quotepath
    sshCommand = ssh -o IdentitiesOnly=yes -i ~/.ssh/work
    hooksPath =
[branch] sort = -authordate
[branch.Main]
    rebase = merges
[branch "Odd \"one\" \\ here.x"]
    remote = origin
[alias]
    mine = log --author=me
    pw = push --force-with-lease
    up = "!git push -u origin HEAD:main"
    lg = log --graph --pretty=format:'%Cred%h%Creset -%C(yellow)%d%Creset %s %Cgreen(%cr) %C(bold blue)<%an>%Creset'
    br = for-each-ref --sort=-committerdate --format='%(refname:short) %(authorname) %(upstream:track)'
    out = log @{u}..HEAD@{1}
    sync = "!f() { BASE=main; TOP=$(git rev-parse --show-toplevel); \
        git rebase \"${1:-$BASE}\" # done\n\t}; f "
    squash = !GIT_SEQUENCE_EDITOR=: git rebase -i --autosquash
    scan = !git secrets --scan
    leaks = log --grep=password
    ignore = "!gi() { curl -sL https://ignore.example.test/api/$@ ;}; gi"
    pr = !open https://example.test/compare?expand=1
    url = "!git remote get-url origin | sed 's#git@\\(.*\\):#https://\\1/#'"
    who = !git log --format='%an:%ae' | sort -u
[filter "lfs"]
    clean = git-lfs clean -- %f
    required = true
[diff "sops"]
    textconv = sops -d
[merge "ours"]
    driver = true
[url "git@example.test:"]
    insteadOf = https://example.test/
[url "ssh://git@example.test:2222/"]
    pushInsteadOf = ex:
[http "https://example.test"]
    sslCAInfo = /etc/ssl/corp.pem
    postBuffer = 524288000
[safe]
    directory = *
    directory = /srv/secret-project
[color "diff"]
    meta = "#ff0000 bold"
[unheard]
    of = 12
"##;

#[test]
fn ordinary_settings_are_the_same_to_git() {
    let [outside, inside] = outside_and_inside(Home::with(&[(".gitconfig", ORDINARY)]));
    assert_eq!(Vec::from_iter(outside.iter().filter(|entry| !inside.contains(entry))), [""; 0]);
    assert_eq!(outside, inside);
}

#[test]
fn includes_keep_their_order_and_conditions() {
    let top = "[user]\nname = first\n[include]\npath = dot/a\npath = missing\n[user]\nname = last
        [includeIf \"gitdir:./work/\"]\npath = ~/dot/work\n[includeIf \"gitdir:~/other/\"]\npath = dot/never
        [includeIf \"onbranch:main\"]\npath = dot/branch\n[includeIf \"onbranch:next\"]\npath = dot/never
        [includeIf \"hasconfig:remote.*.url:git@example.test:corp/**\"]\npath = dot/remote
        [remote \"origin\"]\nurl = git@example.test:corp/a";
    let mut home = Home::with(&[
        (".gitconfig", top),
        ("xdg/git/config", "[user]\nname = xdg"),
        ("dot/a", "[user]\nname = a\n[includeIf \"gitdir/i:PROJECT/\"]\npath = b"),
        ("dot/b", "[user]\nname = b"),
        ("dot/work", "[user]\nname = work"),
        ("dot/branch", "[user]\nname = branch"),
        ("dot/remote", "[user]\nname = remote"),
        ("dot/never", "[user]\nname = never"),
    ]);
    home.set("XDG_CONFIG_HOME", "~/xdg");
    let [outside, inside] = outside_and_inside(home);
    let names: Vec<&str> = inside.iter().filter_map(|entry| entry.strip_prefix("user.name\n")).collect();
    assert_eq!(names, ["xdg", "first", "a", "b", "last", "work", "branch", "remote"]);
    assert_eq!(outside, inside);
}

#[test]
fn variables_name_the_file_and_add_settings() {
    let mut home = Home::with(&[(".gitconfig", "[a]\nb = 1"), ("other", "[a]\nb = 2"), ("more", "[a]\nb = 4")]);
    home.set("GIT_CONFIG_GLOBAL", "~/other");
    home.set("GIT_CONFIG_COUNT", "3");
    let pairs = [("http.extraHeader", "X-Id: Hunter2x"), ("a.b", "3"), ("include.path", "~/more")];
    for (index, (key, value)) in pairs.into_iter().enumerate() {
        home.set(&format!("GIT_CONFIG_KEY_{index}"), key);
        home.set(&format!("GIT_CONFIG_VALUE_{index}"), value);
    }
    let [mut outside, inside] = outside_and_inside(home);
    outside.retain(|entry| !entry.starts_with("http."));
    assert_eq!(outside, inside);
    assert_eq!(Vec::from_iter(inside.iter().filter_map(|entry| entry.strip_prefix("a.b\n"))), ["2", "3", "4"]);
}

#[test]
fn settings_with_a_secret_stay_out() {
    let settings = [
        "[credential]\nhelper = !echo Hunter2x",
        "[credential \"https://Hunter2x@a.test\"]\nusername = Hunter2x",
        "[http]\nextraHeader = X-Id: Hunter2x",
        "[http \"https://u:Hunter2x@a.test\"]\ncookieFile = ~/Hunter2x",
        "[http]\nsslKey = ~/Hunter2x",
        "[http]\nproxy = u:Hunter2x@a.test:8080",
        "[sendemail]\nsmtpPass = Hunter2x",
        "[sendemail \"work\"]\nsmtpPass = 1234",
        "[imap]\npass = Hunter2x",
        "[github]\noauth-token = Hunter2x",
        "[core]\nunheard = Hunter2x",
        "[bank]\npin = 1234",
        "[bank]\ncode = 123456",
        "[url \"https://u:Hunter2x/more@a.test/\"]\ninsteadOf = a:",
        "[url \"https://a.test/t/Hunter2x/\"]\ninsteadOf = a:",
        "[remote \"a\"]\nurl = u:Hunter2x@a.test:repo",
        "[remote \"a\"]\nurl = https://u:a Hunter2x@a.test/",
        "[remote \"a\"]\nurl = https://Hunter2x'x@a.test/",
        "[remote \"a\"]\nurl = https://a.test/DUMMY-SECRET-1/repo",
        "[remote \"a\"]\nurl = https://a.test/k3J9x0Qw7Lm2Zp5R/repo",
        "[user]\nname = ghp_Hunter2x",
        "[filter \"a\"]\nclean = openssl enc -aes-256-cbc -k Hunter2x",
        "[filter \"a\"]\nclean = openssl enc -pass pass:Hunter2x",
    ];
    let aliases = [
        "curl -H \\\"Authorization: token Hunter2x\\\" https://a.test",
        "curl -H 'X-Id: Hunter2x' https://a.test",
        "curl https://a.test -su u:Hunter2x",
        "/usr/bin/curl --user=u:Hunter2x",
        "fetch -u u:Hunter2x",
        "GH_TOKEN=Hunter2x gh pr list",
        "export ANY='Hunter2x'; deploy",
        "env db_pass=Hunter2x deploy",
        "deploy --api-key Hunter2x",
        "deploy --token=Hunter2x",
        "deploy ${TOKEN:-Hunter2x}",
        "echo Hunter2x | gh auth login --with-token",
        "echo '{\\\"password\\\": \\\"Hunter2x\\\"}'",
        "echo DUMMY-SECRET-1",
        "sshpass -p Hunter2x ssh a",
        "mysql -pHunter2x",
        "git -c http.extraHeader='X: Hunter2x' fetch",
        "deploy 0123456789abcdef0123456789abcdef",
        "deploy 123e4567-e89b-12d3-a456-426614174000",
        "deploy wJalrXUtnFEMIbPxRfiCYzQ",
    ];
    let aliases = aliases.map(|alias| format!("[alias]\na = \"!{alias}\""));
    for text in settings.into_iter().chain(aliases.iter().map(String::as_str)) {
        let file = Home::with(&[(".gitconfig", text)]).read().files.remove(0);
        assert!(file.content.is_none() && !file.left_out.is_empty(), "{text}: {file:?}");
        assert!(!file.left_out[0].contains("whole file") && !file.left_out[0].contains("DUMMY"), "{text}: {file:?}");
    }
}

#[test]
fn urls_lose_their_secrets() {
    for (url, wanted) in [
        ("https://u:Hunter2x@a.test/r", "https://a.test/r"),
        ("https://Hunter2x@a.test:8443", "https://a.test:8443"),
        ("https://me@corp.test:Hunter2x@a.test/", "https://a.test/"),
        ("ssh://u:Hunter2x@[::1]:22/r", "ssh://[::1]:22/r"),
        ("https://a.test/r?x=Hunter2x", "https://a.test/r"),
        ("https://a.test/@corp/r?Hunter2x", "https://a.test/@corp/r"),
    ] {
        let home = Home::with(&[(".gitconfig", &format!("[url \"{url}\"]\ninsteadOf = {url} # Hunter2x"))]);
        assert_eq!(home.copy(".gitconfig"), format!("[url \"{wanted}\"]\n\tinsteadOf = {wanted}\n"));
    }
}

#[test]
fn signing_is_taken_out_and_reported_where_it_applies() {
    for (text, signs) in [
        ("[commit]\ngpgSign", true),
        ("[commit]\ngpgsign = 1\n[tag]\ngpgsign = true\n[push]\ngpgSign = true", true),
        ("[commit]\ngpgsign = true\ngpgsign = off", false),
        ("[includeIf \"gitdir:~/work/\"]\npath = on", true),
        ("[includeIf \"gitdir:project/.git\"]\npath = on", true),
        ("[includeIf \"gitdir:~/play/\"]\npath = on", false),
        ("[includeIf \"onbranch:any\"]\npath = on", true),
        ("[include]\npath = on\n[commit]\ngpgsign = false", false),
    ] {
        let settings = Home::with(&[(".gitconfig", text), ("on", "[commit]\ngpgsign = yes")]).read();
        assert_eq!(settings.signs_commits, signs, "{text}");
        assert!(settings.files.iter().flat_map(|file| &file.content).all(|copy| !copy.contains("gpg")), "{text}");
    }
}

#[test]
fn named_files_are_shown_unless_they_may_hold_secrets() {
    let files = [
        ("hooks/pre-commit", ""),
        ("ca.pem", "-----BEGIN CERTIFICATE-----"),
        ("both.pem", "-----BEGIN EC PRIVATE KEY-----"),
        ("bin/clean", "#!/bin/sh\ntr a b\n"),
        ("bin/deploy", "#!/bin/sh\nTOKEN=Hunter2x deploy\n"),
        ("dot/more", ""),
    ];
    for (text, shown, warnings) in [
        ("[core]\nhooksPath = ~/hooks/", Some("hooks"), 0),
        ("[core]\nhooksPath = hooks", None, 0),
        ("[core]\nhooksPath = /dev/null", None, 0),
        ("[core]\nhooksPath = ~/", None, 1),
        ("[core]\nhooksPath = ~/hooks/..", None, 1),
        ("[core]\nhooksPath = ~/dot\n[include]\npath = dot/more", None, 1),
        ("[http \"https://a.test\"]\nsslCAInfo = ~/ca.pem", Some("ca.pem"), 0),
        ("[http]\nsslCAInfo = ~/both.pem", None, 1),
        ("[user]\nsigningKey = ~/ca.pem", None, 0),
        ("[filter \"a\"]\nclean = ~/bin/clean %f", Some("bin/clean"), 0),
        ("[alias]\na = !~/bin/deploy", None, 0),
        ("[alias]\na = !~/ca.pem", None, 0),
    ] {
        let home = Home::with(&files);
        home.write(".gitconfig", text);
        let settings = home.read();
        assert_eq!(settings.shown, Vec::from_iter(shown.map(|path| home.path(path))), "{text}");
        assert_eq!(settings.warnings.len(), warnings, "{text}");
    }
}

#[test]
fn nothing_that_an_untrusted_file_names_is_read_or_shown() {
    let text = "[user]\nname = a\n[core]\nexcludesFile = ~/private\n[include]\npath = private";
    let mut home = Home::with(&[(".gitconfig", text), ("private", "[user]\nname = Hunter2x")]);
    home.untrusted.push(home.path(".gitconfig"));
    let settings = home.read();
    assert_eq!((settings.files.len(), settings.shown.len(), settings.warnings.len()), (1, 0, 1), "{settings:#?}");
    assert!(settings.files[0].content.as_ref().unwrap().contains("name = a"));

    home.write(".gitconfig", "[user]\nname = a\n[core]\nhooksPath = .husky");
    assert_eq!(home.read().warnings, [""; 0]);
}
