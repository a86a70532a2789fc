//! The files and variables of the other tools.

use crate::Home;

#[track_caller]
fn check(path: &str, text: &str, wanted: &str) {
    assert_eq!(Home::with(&[(path, text)]).copy(path), wanted);
}

#[test]
fn npm() {
    let text = "; Hunter2x\nregistry = \"https://u:Hunter2x@a.test/\"\n@corp:registry=https://b.test/npm/ # Hunter2x
//b.test/Hunter2x/:_authToken=Hunter2x\n_auth=Hunter2x\nHunter2x\nYWJj=\notp=1234\nunheard=Hunter2x\nsave-exact=true
cache=/var/cache/npm\nhttps-proxy=http://p.test\nomit[]=dev\ninit.author.name=A B\nloglevel=warn;Hunter2x\n";
    let wanted = "registry=\"https://a.test/\"\n@corp:registry=https://b.test/npm/\nsave-exact=true\nomit[]=dev
init.author.name=A B\nloglevel=warn\n";
    check(".npmrc", text, wanted);
    let left_out = Home::with(&[(".npmrc", text)]).read().files.remove(0).left_out;
    assert_eq!(left_out[..4], ["registry (a part of its value)", "*:_authToken", "_auth", "line 6"]);
}

#[test]
fn yarn() {
    let text = "# Hunter2x\n\"@a:registry\" \"https://Hunter2x@a.test\"\n\"//a.test/:_authToken\" Hunter2x
env:\n  A Hunter2x\n--install.ignore-engines true\n";
    check(".yarnrc", text, "\"@a:registry\" \"https://a.test\"\n--install.ignore-engines true\n");
    let text = "nodeLinker: pnp # Hunter2x\nnpmAuthIdent: u:Hunter2x\nenableTelemetry: false
npmScopes:\n  corp: {npmRegistryServer: 'https://a.test', npmAuthToken: Hunter2x}
npmRegistries:\n  //a.test:\n    npmAlwaysAuth: true\n    npmAuthToken: >\n      Hunter2x\nunsafeHttpWhitelist: [a.test]";
    let wanted = "enableTelemetry: false\nnodeLinker: \"pnp\"\nnpmScopes:\n  corp:
    npmRegistryServer: \"https://a.test\"\nunsafeHttpWhitelist: [\"a.test\"]\n";
    check(".yarnrc.yml", text, wanted);
    check(".yarnrc.yml", "# Hunter2x\n", "");
}

#[test]
fn pip_and_uv() {
    let text = "[global]\nindex_url: https://u:Hunter2x@a.test/simple\nextra-index-url =\n  https://b.test/t/Hunter2x/
  # Hunter2x\n  https://c.test/\ncache-dir = /c\nunheard = a\n  timeout = Hunter2x\n[list]\nproxy = http://p.test\n";
    let wanted = "[global]\nindex_url = https://a.test/simple\nextra-index-url = \n    https://c.test/\n";
    let copy = |path, text, url| Home::with(&[(path, text)]).copy_without(path, &[url]);
    assert_eq!(copy(".config/pip/pip.conf", text, "extra-index-url"), wanted);
    let text = "native-tls = true\ncache-dir = '/c'\n[[index]]\nname = 'a'\nurl = 'https://u:Hunter2x@a.test/'
password = 'Hunter2x'\n[[index]]\nname = 'b'\nurl = 'https://b.test/t/Hunter2x/'";
    let wanted = "native-tls = true\n\n[[index]]\nname = \"a\"\nurl = \"https://a.test/\"\n";
    assert_eq!(copy(".config/uv/uv.toml", text, "index.url"), wanted);
}

#[test]
fn cargo() {
    let kept = r#"
        alias = { b = "build --release", t = ["test", "--", "--nocapture"] }
        build = { jobs = 4, rustc-wrapper = "sccache", target-dir = "out", rustflags = ["-C", "target-cpu=native"] }
        net = { git-fetch-with-cli = true, retry = 3 }
        profile.dev.package."*" = { opt-level = "s" }
        source.crates-io.replace-with = "mirror"
        source.mirror.registry = "sparse+https://a.test/index/"
        target.'cfg(target_os = "linux")' = { linker = "clang", rustflags = ["-C", "link-arg=-fuse-ld=mold"] }
        [registries.corp]
        index = "ssh://git@a.test/index.git"
    "#;
    let secrets = r#"
        token = "Hunter2x"
        unheard = "Hunter2x"
        credential-provider = ["echo", "Hunter2x"]
        [registry]
        token = "Hunter2x"
        [env]
        A = { value = "Hunter2x", force = true }
        [target.a]
        runner = ["run", "--key", "Hunter2x"]
    "#;
    let copy = Home::with(&[(".cargo/config.toml", &format!("{kept}{secrets}"))]).copy(".cargo/config.toml");
    assert_eq!(copy.parse::<toml::Table>(), kept.parse());
}

#[test]
fn go_mise_asdf_and_editorconfig() {
    let text = "GOPROXY=https://u:Hunter2x@a.test,https://Hunter2x@b.test|direct\nGOAUTH=echo Hunter2x\nGOCACHE=/c
GOFLAGS=-mod=mod -ldflags=-X=main.apiKey=Hunter2x\nGOPRIVATE=*.a.test\n";
    check(
        ".config/go/env",
        text,
        "GOPROXY=https://a.test,https://b.test|direct\nGOFLAGS=-mod=mod\nGOPRIVATE=*.a.test\n",
    );
    let text =
        "[env]\nA = 'Hunter2x'\nB = 1\n[tools]\nnode = ['22', 'lts']\n'npm:@a/b' = {version = '1', x = 'Hunter2x'}";
    let wanted = "[tools]\nnode = [\"22\", \"lts\"]\n\n[tools.\"npm:@a/b\"]\nversion = \"1\"\n";
    check(".config/mise/config.toml", text, wanted);
    check(".asdfrc", "legacy_version_file = yes\na = Hunter2x", "legacy_version_file=yes\n");
    check(".editorconfig", "root = true\n[*.{c,h}]\nindent_style = tab", "root=true\n[*.{c,h}]\nindent_style=tab\n");
}

#[test]
fn maven_and_gradle() {
    let text = r#"<?xml version="1.0"?><!-- Hunter2x --><settings xmlns="a" b="Hunter2x">
        <servers><server><id>a</id><password>Hunter2x</password></server></servers>
        <proxies><proxy><active>true</active><password>Hunter2x</password></proxy></proxies>
        <mirrors>
          <mirror><id>a &amp; b</id><url>https://u:Hunter2x&#64;a.test/</url><mirrorOf><![CDATA[*]]></mirrorOf></mirror>
          <mirror><id>b</id><url>https://b.test/t/Hunter2x/</url></mirror>
        </mirrors><offline/>
        <profiles><profile><id>p</id><properties><db>Hunter2x</db></properties></profile></profiles></settings>"#;
    let copy = Home::with(&[(".m2/settings.xml", text)]).copy_without(".m2/settings.xml", &["mirrors.mirror.url"]);
    let wanted = "<settings><mirrors><mirror><id>a &amp; b</id><url>https://a.test/</url><mirrorOf>*</mirrorOf></mirror>\
        </mirrors><profiles><profile><id>p</id></profile></profiles></settings>";
    assert_eq!(copy.lines().map(str::trim).collect::<String>(), wanted);

    let text = "! Hunter2x\norg.gradle.jvmargs=-Xmx2g -XX:+HeapDumpOnOutOfMemoryError \\\n  -Dhttp.proxyPassword=Hunter2x
org.gradle.parallel true\norg.gradle.welcome=https\\://u\\:Hunter2x\\u0040a.test\nrepoUser=Hunter2x\nsigning.key=a\\\n  b=1
systemProp.http.proxyPort=8080\n";
    let wanted = "org.gradle.jvmargs=-Xmx2g -XX:+HeapDumpOnOutOfMemoryError\norg.gradle.parallel=true\norg.gradle.welcome=https://a.test\n";
    check(".gradle/gradle.properties", text, wanted);
}

#[test]
fn programs_keep_their_plain_statements_and_whole_blocks() {
    let kept = "let mapleader = \",\"\nvnoremap <leader>y \"+y\nif has(\"syntax\")\n  syntax on\nendif
if has('mouse') | set mouse=a | endif\nautocmd FileType make setlocal noet\n";
    let text = "\" Hunter2x\nset number \" a \"Hunter2x\"\nlet $A = 'Hunter2x'\nset ruler | let g:a = 'Hunter2x'
set key=Hunter2x\nlet g:a = [\n  \\ 'Hunter2x']\nif has('unix')\n  set list\n  let $A = 1\nendif
function! A()\n  set paste\nendfunction\nlua << EOF\nset Hunter2x\nif a then\nEOF\n";
    check(".vimrc", &format!("{text}{kept}"), &format!("set number\n{kept}"));
    check(".vimrc", "set number\nif has('unix')\nset list\n", "");

    let text = "vim.opt.number = true -- Hunter2x\nvim.env.A = 'Hunter2x'\n--[[\nvim.o.a = 'Hunter2x'\n]]
if a then\n  vim.o.list = true\nend\nvim.cmd([[\n  if it's\n]])\nvim.o.shell = shell\nvim.g.a = 'Hunter2x'
vim.keymap.set('n', 'Q', ':q<CR>', { desc = 'Quit' })\n";
    let wanted = "vim.opt.number = true\nvim.keymap.set('n', 'Q', ':q<CR>', { desc = 'Quit' })\n";
    check(".config/nvim/init.lua", text, wanted);

    let kept =
        "set -g status-left '#S #[fg=red]'\nsetw -g mode-keys vi\nbind -T copy-mode-vi v send -X begin-selection\n";
    let text = "set -g mouse on # Hunter2x\nsetenv -g A Hunter2x\nA=Hunter2x\nset -g @a Hunter2x
bind p send-keys \\\n Hunter2x\nif-shell true {\n set -g a 1\n}\n";
    check(".tmux.conf", &format!("{text}{kept}"), &format!("set -g mouse on\n{kept}"));

    let kept = "$if mode=emacs\n\"\\e[A\": history-search-backward\n$endif\nset bell-style none\n";
    check(".inputrc", &format!("\"\\C-xp\": \"Hunter2x\"\n{kept}"), kept);
    check(".nanorc", "set tabsize 4 # Hunter2x\nbind ^P \"Hunter2x\" main", "set tabsize 4\n");
    check(".lesskey", "#command\nx quit\n# Hunter2x\n#env\nA = Hunter2x", "#command\nx quit\n");
    check(".config/git/ignore", "# Hunter2x\nsecret-1.txt\n*.key\n", "secret-1.txt\n*.key\n");
}

#[test]
fn variables_move_the_source_and_only_some_the_copy() {
    for (variable, value, source, at) in [
        ("XDG_CONFIG_HOME", "~/x", "x/uv/uv.toml", ".config/uv/uv.toml"),
        ("NPM_CONFIG_USERCONFIG", "~/x", "x", ".npmrc"),
        ("GRADLE_USER_HOME", "~/x", "x/gradle.properties", ".gradle/gradle.properties"),
        ("CARGO_HOME", "~/x", "x/config.toml", "x/config.toml"),
        ("VIRTUAL_ENV", "~/x", "x/pip.conf", "x/pip.conf"),
    ] {
        let mut home = Home::with(&[(source, "[a]\nb = 1")]);
        home.set(variable, value);
        let file = home.read().files.remove(0);
        assert_eq!((file.source, file.at, file.content.is_some()), (home.path(source), home.path(at), true));
    }
}

#[test]
fn variables_are_filtered_as_settings_are() {
    let cases = [
        ("PIP_INDEX_URL", "https://u:Hunter2x@a.test/", Some("https://a.test/")),
        ("UV_INDEX", "a=https://Hunter2x@a.test/ https://b.test/", Some("a=https://a.test/ https://b.test/")),
        ("UV_OFFLINE", "1", Some("1")),
        ("npm_config_registry", "https://a.test/", Some("https://a.test/")),
        ("GOFLAGS", "-mod=vendor", Some("-mod=vendor")),
        ("EDITOR", "emacs -nw", Some("emacs -nw")),
        ("MANPAGER", "sh -c 'col -bx | bat -l man -p'", Some("sh -c 'col -bx | bat -l man -p'")),
        ("GIT_AUTHOR_DATE", "2020-01-02T03:04:05+00:00", Some("2020-01-02T03:04:05+00:00")),
        ("MISE_NODE_VERSION", "22.1.0", Some("22.1.0")),
        ("ASDF_NODEJS_VERSION", "22.1.0", Some("22.1.0")),
        ("PAGER", "env TOKEN=Hunter2x less", None),
        ("UV_INDEX_A_USERNAME", "Hunter2x", None),
        ("UV_PUBLISH_TOKEN", "1", None),
        ("npm_config_//a.test/:_authToken", "Hunter2x", None),
        ("MISE_GITHUB_TOKEN", "Hunter2x", None),
        ("PIP_PROXY", "http://p.test", None),
        ("PIP_CACHE_DIR", "/c", None),
        ("GOCACHE", "/c", None),
        ("UNHEARD", "1", None),
        ("editor", "vi", None),
    ];
    let mut home = Home::with(&[("ca.pem", "")]);
    cases.iter().for_each(|(name, value, _)| home.set(name, value));
    home.set("GIT_SSL_CAINFO", "~/ca.pem");
    let settings = home.read();
    for (name, _, wanted) in cases {
        assert_eq!(settings.variables.get(name).map(String::as_str), wanted, "{name}");
    }
    assert_eq!(settings.shown, [home.path("ca.pem")]);
}

#[test]
fn a_registry_is_kept_or_its_loss_is_told() {
    let azure = "registry=https://a.test/org/0f8fad5b-d9cb-469f-a165-70867728950e/_packaging/feed/npm/registry/\n";
    assert_eq!(Home::with(&[(".npmrc", azure)]).copy(".npmrc"), azure);
    for token in ["aBcdefghijKlmnop", "abcdefghijklmn42"] {
        let settings = Home::with(&[(".npmrc", &format!("registry=https://a.test/{token}/org/"))]).read();
        assert!(!format!("{settings:?}").contains(token) && settings.warnings[0].contains("registry is left out"));
    }
}

#[test]
fn a_lost_variable_is_named_in_full() {
    let mut home = Home::with(&[]);
    ["PIP_INDEX_URL", "PIP_FIND_LINKS"].iter().for_each(|name| home.set(name, "https://a.test/t/Hunter2x/"));
    let warnings = home.read().warnings;
    let named = Vec::from_iter(warnings.iter().filter_map(|warning| warning.split(" is left out").next()));
    assert_eq!(named, ["the variable PIP_FIND_LINKS", "the variable PIP_INDEX_URL"]);
}

#[test]
fn the_hosts_of_registries_are_listed() {
    let mut home = Home::with(&[
        (".npmrc", "@a:registry=https://u:Hunter2x@NPM.test:8443/x\ninit.author.url=https://me.test"),
        (".config/pip/pip.conf", "[global]\nextra-index-url =\n  https://pip.test/simple\n  http://pip2.test"),
        (".cargo/config.toml", "registries = { a.index = 'sparse+https://cargo.test/', b.index = 'ssh://git.test/' }"),
        (".yarnrc", "registry \"https://planted.test\""),
    ]);
    home.untrusted.push(home.path(".yarnrc"));
    home.set("GOPROXY", "https://go.test,direct");
    assert_eq!(
        Vec::from_iter(home.read().registries),
        ["cargo.test", "go.test", "npm.test:8443", "pip.test", "pip2.test"]
    );
}

#[test]
fn a_file_has_a_secret_only_if_it_has_the_thing_itself() {
    let secrets = ["T=ghp_0123456789abcdefghij", "https://a:b@a.test/", "curl -H 'Authorization: Bearer a'"];
    let patterns =
        ["grep -E 'AKIA[0-9A-Z]{16}|ghp_|PRIVATE KEY-----'", "https://a:$T@a.test/", "Authorization: Bearer $T"];
    assert_eq!([secrets, patterns].map(|texts| texts.map(sandboxd_settings::file_has_secret)), [[true; 3], [false; 3]]);
}
