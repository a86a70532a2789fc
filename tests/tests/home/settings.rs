//! The user's settings for git and other tools are inside, and their secrets are not.

use sandboxd_tests::{Mode, World, finish, in_every_mode};

use crate::support::{contains, failed};

in_every_mode!(
    no_secret_of_any_tool_is_inside,
    the_flags_that_a_lost_registry_names_work,
    git_works_as_outside,
    npm_and_pip_read_what_they_do_outside,
    a_file_that_cannot_be_used_gets_one_warning,
    a_bom_and_crlf_do_no_harm,
    why_names_what_was_left_out,
);

/// Files in the home. `{S}` stands for a secret, and `{P}` for a plain setting that must come in.
const FILES: [(&str, &str); 38] = [
    (
        ".gitconfig",
        r#"# {S}
        [user]
        name = {P} ; {S}
        [include]
        path = .gitconfig.work
        [credential]
        helper = "!f() { echo password={S}; }; f"
        [http "https://u:{S}@a.test"]
        extraHeader = Authorization: Basic {S}
        proxy = http://u:{S}@p.test
        [url "https://{S}@a.test/"]
        insteadOf = https://a.test/
        [sendemail]
        smtpPass = {S}
        [imap]
        pass = {S}
        [unheard]
        of = {S}
        [alias]
        a = !curl -H \"Authorization: token {S}\" https://a.test
        b = !GH_TOKEN={S} gh pr list
        c = !curl -u u:{S} https://a.test
        "#,
    ),
    (".gitconfig.work", "[alias]\nmine = log --author={P}\n[github]\ntoken = {S}"),
    (".config/git/config", "[remote \"a\"]\nurl = https://a.test/{P}?private_token={S}"),
    (".config/git/ignore", "# {S}\n{P}"),
    (".npmrc", "@a:registry=https://u:{S}@a.test/{P}\n//a.test/:_authToken={S}\n_auth={S}\n_password={S}\nkey={S}"),
    (".config/pnpm/rc", "registry=https://a.test/{P}\n//a.test/:_authToken={S}"),
    (".config/pnpm/config.yaml", "registry: https://u:{S}@a.test/{P}\n//a.test/:_authToken: {S}"),
    (".yarnrc", "registry \"https://u:{S}@a.test/{P}\"\n\"//a.test/:_authToken\" \"{S}\""),
    (
        ".yarnrc.yml",
        "npmRegistryServer: https://a.test/{P}\nnpmAuthToken: {S}\nnpmScopes:\n  a:\n    npmAuthIdent: {S}",
    ),
    (".config/pip/pip.conf", "[global]\nindex-url = https://u:{S}@a.test/{P}\nproxy = u:{S}@p.test"),
    (".pip/pip.conf", "[global]\nextra-index-url =\n  https://a.test/{P}\n  https://{S}@b.test/"),
    (".config/uv/uv.toml", "publish-token = '{S}'\n[[index]]\nurl = 'https://u:{S}@a.test/{P}'"),
    (
        ".condarc",
        "channels:\n  - https://u:{S}@a.test/{P}\n  - https://b.test/t/{S}/c\nproxy_servers:\n  https: http://u:{S}@p.test",
    ),
    (".cargo/config.toml", "[registries.a]\nindex = 'https://u:{S}@a.test/{P}'\ntoken = '{S}'\n[env]\nA = '{S}'"),
    (".config/go/env", "GOPROXY=https://u:{S}@a.test/{P},direct\nGOAUTH=echo {S}"),
    (
        ".m2/settings.xml",
        "<settings><!-- {S} --><mirrors><mirror><id>a</id><url>https://u:{S}@a.test/{P}</url></mirror></mirrors>
        <servers><server><id>a</id><password>{S}</password><passphrase>{S}</passphrase></server></servers>
        <proxies><proxy><password>{S}</password></proxy></proxies>
        <profiles><profile><id>a</id><properties><a>{S}</a></properties></profile></profiles></settings>",
    ),
    (".gradle/gradle.properties", "org.gradle.jvmargs=-Dname={P} -Dhttp.proxyPassword={S}\nrepoKey={S}"),
    (".config/mise/config.toml", "[tools]\nnode = '{P}'\n[env]\nA = '{S}'\n[settings]\ngithub_token = '{S}'"),
    (".asdfrc", "concurrency = {P}\na = {S}"),
    (".editorconfig", "# {S}\n[*]\ncharset = {P}"),
    (".vimrc", "set spelllang={P} \" {S}\nlet $A = '{S}'\nlet g:a = '{S}'\nset key={S}"),
    (".config/nvim/init.lua", "vim.o.spelllang = '{P}' -- {S}\nvim.env.A = '{S}'"),
    (".nanorc", "set speller {P}\n# {S}"),
    (".inputrc", "set comment-begin {P}\n\"\\C-xp\": \"{S}\""),
    (".lesskey", "#command\nx {P}\n#env\nA = {S}"),
    (".tmux.conf", "set -g status-left {P}\nset-environment -g A {S}"),
    (".netrc", "machine a.test login u password {S}"),
    (".git-credentials", "https://u:{S}@a.test"),
    (".config/git/credentials", "https://u:{S}@a.test"),
    (".cargo/credentials.toml", "[registry]\ntoken = '{S}'"),
    (".pypirc", "[pypi]\npassword = {S}"),
    (".local/share/uv/credentials/credentials.toml", "password = '{S}'"),
    (".m2/settings-security.xml", "<settingsSecurity><master>{S}</master></settingsSecurity>"),
    (".gradle/init.gradle", "password = '{S}'"),
    (".bashrc", "export A={S}"),
    (".profile", "export A={S}"),
    (".zshenv", "export A={S}"),
    (".config/fish/config.fish", "set -x A {S}"),
];

const VARIABLES: [(&str, &str); 14] = [
    ("PIP_INDEX_URL", "https://u:{S}@a.test/{P}"),
    ("UV_DEFAULT_INDEX", "https://{S}@a.test/{P}"),
    ("npm_config_registry", "https://u:{S}@a.test/{P}"),
    ("GOPROXY", "https://u:{S}@a.test/{P}"),
    ("EDITOR", "{P}"),
    ("PAGER", "env TOKEN={S} less"),
    ("UV_INDEX_A_PASSWORD", "{S}"),
    ("npm_config__authToken", "{S}"),
    ("YARN_NPM_AUTH_TOKEN", "{S}"),
    ("CARGO_REGISTRY_TOKEN", "{S}"),
    ("MISE_GITHUB_TOKEN", "{S}"),
    ("GIT_CONFIG_COUNT", "1"),
    ("GIT_CONFIG_KEY_0", "http.extraHeader"),
    ("GIT_CONFIG_VALUE_0", "X-Id: {S}"),
];

fn no_secret_of_any_tool_is_inside(mode: Mode) {
    // No word or shape gives it away.
    const SECRET: &str = "Hunter2x";
    let world = World::new(mode);
    let mut plain = Vec::new();
    let mut fill = |text: &str| {
        let marker = format!("plain{}x", plain.len());
        plain.extend(text.contains("{P}").then(|| marker.clone()));
        text.replace("{S}", SECRET).replace("{P}", &marker)
    };
    for (path, text) in FILES {
        world.write(world.home.join(path), fill(text));
    }
    let script = "grep -Rs -D skip '' ~ /run; env; git config --list";
    let mut sbx = world.sbx(&["run", "--", "bash", "-c", script]);
    let ran = finish(sbx.envs(VARIABLES.map(|(name, value)| (name, fill(value)))));
    plain.iter().for_each(|marker| contains(ran.success(), marker));
    assert!(!ran.stdout.contains(SECRET) && !ran.stderr.contains(SECRET), "{ran:#?}");
}

fn the_flags_that_a_lost_registry_names_work(mode: Mode) {
    const URL: &str = "https://a.test/t/Hunter2x/";
    let world = World::new(mode);
    let run = |flags: &[&str]| {
        let words = [&["run"], flags, &["--", "sh", "-c", "echo $PIP_INDEX_URL"]].concat();
        finish(world.sbx(&words).env("PIP_INDEX_URL", URL))
    };
    failed(&run(&[]), 0, &["is left out", "-e hands it over"]);
    assert_eq!(run(&["-e", "PIP_INDEX_URL"]).success(), URL);

    world.write("home/.npmrc", format!("registry={URL}"));
    failed(&world.run(&[], "true"), 0, &["registry is left out", "--ro", "--hide"]);
    for (flag, seen) in [("--ro", format!("registry={URL}")), ("--hide", String::new())] {
        let ran = world.run(&[flag, "~/.npmrc"], "cat ~/.npmrc 2>/dev/null; true");
        assert_eq!((ran.success(), ran.stderr.as_str()), (seen, ""));
    }
}

fn git_works_as_outside(mode: Mode) {
    let world = World::new(mode);
    let config = format!(
        "[user]\nname = A\nemail = home@example.test\n[includeIf \"gitdir:{}/\"]\npath = .gitconfig.work
        [core]\nhooksPath = ~/hooks\nattributesFile = ~/attributes\n[alias]\nlast = log -1 --format='%ae %s'
        [filter \"upper\"]\nclean = ~/scripts/upper",
        world.workspace.display()
    );
    world.write("home/.gitconfig", config);
    world.write("home/.gitconfig.work", "[user]\nemail = work@example.test");
    world.write("home/.config/git/ignore", "*.local");
    world.write("home/attributes", "*.txt filter=upper");
    world.write("home/hooks/commit-msg", "#!/bin/sh\necho hooked > \"$1\"");
    world.write("home/scripts/upper", "#!/bin/sh\ntr a-z A-Z");
    world.on_host("chmod +x ~/hooks/* ~/scripts/*");
    let script = "git init -q -b main; echo a > a.txt; touch a.local; git add -A; git commit -qm a
        git last; git ls-files; git show HEAD:a.txt";
    let outside = world.on_host(&format!("mkdir outside; cd outside; {script}"));
    assert_eq!(outside, "work@example.test hooked\na.txt\nA");
    assert_eq!(world.run(&[], &format!("mkdir inside; cd inside; {script}")).success(), outside);
}

fn npm_and_pip_read_what_they_do_outside(mode: Mode) {
    let world = World::new(mode);
    world.write(
        "home/.npmrc",
        "@a:registry = \"https://a.test/\"\nsave-prefix=~\nupdate-notifier=false\n//a.test/:_authToken=a",
    );
    world.write(
        "home/.config/pip/pip.conf",
        "[global]\ntimeout: 61\nfind-links =\n  https://a.test/\n  https://b.test/",
    );
    for (tool, script) in [
        ("npm", "npm config get @a:registry save-prefix"),
        ("python3 -m pip", "python3 -m pip config list | grep -e timeout -e find-links"),
    ] {
        if finish(world.command("sh").args(["-c", &format!("{tool} config list")])).code != Some(0) {
            assert!(std::env::var_os("CI").is_none(), "{tool} is not installed");
            eprintln!("skipped: {tool} is not installed");
            continue;
        }
        let outside = world.on_host(script);
        contains(&outside, "https://a.test/");
        assert_eq!(world.run(&[], script).success(), outside);
    }
}

fn a_file_that_cannot_be_used_gets_one_warning(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.gitconfig", "[user]\nname = marker\n[include]\npath = .gitconfig");
    world.write("home/.cargo/config.toml", "[alias]\na = 'marker'\ntoken = marker");
    world.write("home/.yarnrc", "registry marker\n".repeat(1 << 20));
    world.write("home/.asdfrc", "concurrency = auto");
    world.on_host("mkfifo ~/.npmrc");
    let ran = world.run(&[], "grep -Rsh -D skip '' ~");
    assert_eq!(ran.success(), "concurrency=auto");
    for file in [".gitconfig", ".cargo/config.toml", ".yarnrc", ".npmrc"] {
        assert_eq!(ran.stderr.lines().filter(|line| line.contains(file)).count(), 1, "{file}: {ran:#?}");
    }
    assert!(!ran.stderr.contains("marker"), "{ran:#?}");
}

fn a_bom_and_crlf_do_no_harm(mode: Mode) {
    let world = World::new(mode);
    world.write("home/.gitconfig", "\u{feff}[user]\r\n\tname = A \\\r\nB\r\n");
    world.write("home/.npmrc", "\u{feff}registry=https://a.test/\r\n_auth=a\r\n");
    let ran = world.run(&[], "git config user.name; cat ~/.npmrc");
    assert_eq!((ran.success().as_str(), ran.stderr.as_str()), ("A B\nregistry=https://a.test/", ""));
}

fn why_names_what_was_left_out(mode: Mode) {
    let world = World::new(mode);
    let file = world.write("home/.npmrc", "registry=https://a.test/\n//a.test/:_authToken=Hunter2x\nunheard=Hunter2x");
    let answer = finish(world.sbx(&["why"]).arg(file)).success();
    contains(&answer, "_authToken");
    contains(&answer, "unheard");
    assert!(!answer.contains("Hunter2x"), "{answer}");
}
