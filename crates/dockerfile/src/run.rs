//! `RUN`: its here-documents, `--mount` and `--network`.

use sandboxd_protocol::{Error, Result};

use crate::flags::Flags;
use crate::lines::Line;
use crate::plan::{Input, Mount, Selection, Source, Tree};
use crate::variables::Variables;
use crate::{chmod, paths};

/// Where a here-document that starts with `#!` is while it runs.
pub const SCRIPT: &str = "/.heredoc";

/// What a command in shell form comes to.
pub enum Text {
    ForShell(String),
    Script(String),
}

/// The command is the end of `line`, from `start`.
pub fn text(line: &Line, start: usize) -> Text {
    match &line.heredocs[..] {
        [only] if only.marker == (start..line.text.len()) && only.content.starts_with("#!") => {
            Text::Script(only.content.clone())
        }
        [only] if only.marker == (start..line.text.len()) => Text::ForShell(only.content.clone()),
        _ => Text::ForShell(with_heredocs(line, start)),
    }
}

/// The end of `line` from `start`, with its here-documents after it.
pub fn with_heredocs(line: &Line, start: usize) -> String {
    let bodies = line.heredocs.iter().flat_map(|heredoc| ["\n", &heredoc.content, &heredoc.name]);
    [&line.text[start..]].into_iter().chain(bodies).collect()
}

pub fn is_offline(flags: &mut Flags) -> Result<bool> {
    match flags.value(&["network"])?.as_deref() {
        None | Some("default") => Ok(false),
        Some("none") => Ok(true),
        Some(other) => Err(Error::unsupported(format!(
            "`--network={other}` is not supported, since a file may not widen its own sandbox; \
            leave it out, and build with --allow or `--net host`"
        ))),
    }
}

/// `list` is as it is written, and so is the value of a `from` that `find` gets.
pub fn mount(
    list: &str,
    variables: &Variables<'_>,
    cwd: &str,
    find: impl FnOnce(&str) -> Result<Tree>,
) -> Result<Mount> {
    let (from, mut options) = split_off_from(list, variables)?;
    let kind = options.value(&["type"])?.unwrap_or_else(|| "bind".to_owned());
    let refuse = |advice| Err(Error::unsupported(format!("a mount of type `{kind}` is not supported")).advise(advice));
    match &*kind {
        "bind" | "cache" | "tmpfs" => {}
        "secret" => return refuse("leave it out, and build with `--secret NAME@HOST`, which gives commands $NAME"),
        "ssh" => return refuse("leave it out, and build with --ssh-agent"),
        _ => return refuse("use bind, cache or tmpfs"),
    }
    let target = options.value(&["target", "dst", "destination"])?;
    let target = paths::absolute(cwd, &target.ok_or_else(|| Error::invalid("a mount needs a `target`"))?);
    if matches!(target.split('/').nth(1), Some("" | "dev" | "proc" | "run" | "sys")) {
        return Err(Error::invalid(format!(
            "nothing can be mounted at {target}, which is the sandbox's; choose another"
        )));
    }
    let (mut tree, mut cache) = (Tree::Scratch, None);
    let source = if kind == "bind" {
        tree = from.map_or(Ok(Tree::Context), |name| find(&name))?;
        // Whichever is asked for, what is written there is dropped.
        options.switch(&["rw", "readwrite", "ro", "readonly"])?;
        Source::Path(paths::clean(&options.value(&["source", "src"])?.unwrap_or_default()))
    } else if from.is_some() {
        return Err(Error::unsupported("the option `from` is not supported here").advise("leave it out"));
    } else if kind == "cache" {
        let mut id = |name| options.value(&[name])?.map_or(Ok(0), |id| id.parse::<u16>().map_err(|_| malformed(name)));
        let owner = (id("uid")?.into(), id("gid")?.into());
        let mode = options.value(&["mode"])?.map_or(Some(0o755), |mode| chmod::octal(&mode));
        let mode = mode.ok_or_else(|| malformed("mode"))?;
        // Each command has a copy of its own, which is safe for all three.
        if options.value(&["sharing"])?.is_some_and(|it| !["shared", "private", "locked"].contains(&&*it)) {
            return Err(Error::invalid("a mount's `sharing` is shared, private or locked"));
        }
        cache = Some(format!("{owner:?} {mode} {}", options.value(&["id"])?.unwrap_or_else(|| target.clone())));
        Source::EmptyDirectory { owner, mode }
    } else {
        Source::EmptyDirectory { owner: (0, 0), mode: 0o1777 }
    };
    let selection = Selection { keeps_top: true, ..Selection::of(source) };
    options.finish().map(|()| Mount { target, input: Input { tree, selection }, cache })
}

/// The value of `from` as it is written, and the other options with their variables expanded.
fn split_off_from(list: &str, variables: &Variables<'_>) -> Result<(Option<String>, Flags)> {
    let unquoted =
        list.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).filter(|it| !it.contains(['"', '\'']));
    let is_from = |entry: &&str| entry.get(.."from=".len()).is_some_and(|start| start.eq_ignore_ascii_case("from="));
    let (from, others): (Vec<_>, Vec<_>) = unquoted.unwrap_or(list).split(',').partition(is_from);
    let mut options = Flags::in_list(&variables.expand_list(&others.join(","))?);
    if !options.all(&["from"])?.is_empty() {
        return Err(Error::invalid("a mount's `from=` cannot come from a variable or be in quotes; write it out"));
    }
    Ok((Flags::in_list(&from.join(",")).value(&["from"])?, options))
}

fn malformed(option: &str) -> Error {
    Error::invalid(format!("a mount's `{option}` is not a number that it can have; write it like uid=1000,mode=0755"))
}
