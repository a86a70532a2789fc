//! `COPY` and `ADD`: what is taken, and where it goes.

use parse_dockerfile::Source as Written;
use sandboxd_protocol::{Error, Result};

use crate::budget::Budget;
use crate::flags::Flags;
use crate::lines::{Heredoc, Line};
use crate::paths;
use crate::patterns::{Patterns, Wildcard};
use crate::plan::{Placement, Selection, Source};
use crate::syntax::MARKER;
use crate::variables::Variables;

pub struct Arguments<'a> {
    pub line: &'a Line,
    pub sources: &'a [Written<'a>],
    pub destination: &'a str,
    pub unpacks: bool,
    /// `--parents`.
    pub keeps_parents: bool,
}

/// `flags` no longer has those that only one of the two instructions takes.
pub fn parse(
    Arguments { line, sources, destination, unpacks, keeps_parents }: Arguments<'_>,
    mut flags: Flags,
    variables: &Variables<'_>,
    cwd: &str,
) -> Result<(Selection, Placement)> {
    let mut heredocs = line.heredocs.iter();
    let source = |written: &Written<'_>| match written {
        Written::Path(word) if !word.value.starts_with(MARKER) => {
            path(&variables.expand(&word.value)?, keeps_parents, variables.budget)
        }
        _ => inline(heredocs.next().ok_or_else(|| Error::invalid("a here-document is malformed"))?, variables),
    };
    let sources = sources.iter().map(source).collect::<Result<_>>()?;
    if destination.starts_with(MARKER) {
        return Err(Error::invalid("a here-document cannot be the destination; put a path after it"));
    }
    let (destination, exclude) = (variables.expand(destination)?, flags.all(&["exclude"])?);
    exclude.iter().try_for_each(|pattern| variables.budget.charge_pattern(pattern, ""))?;
    Patterns::new(exclude.iter().map(String::as_str))?;
    let placement = Placement {
        is_directory: matches!(destination.rsplit('/').next(), Some("" | "." | "..")),
        destination: paths::absolute(cwd, &destination),
        chown: flags.value(&["chown"])?,
        chmod: flags.value(&["chmod"])?.map(|mode| mode.parse()).transpose()?,
    };
    // It lets BuildKit keep a layer when those below it change. Here it is made again.
    flags.switch(&["link"])?;
    flags.finish().map(|()| (Selection { sources, exclude, unpacks, keeps_top: false }, placement))
}

fn path(written: &str, keeps_parents: bool, budget: &Budget) -> Result<Source> {
    if ["http://", "https://", "git://", "ssh://", "git@"].iter().any(|start| written.starts_with(start)) {
        let error = Error::unsupported(format!("the URL {written} is not supported as a source"));
        return Err(error.advise("fetch it in a RUN, and let that reach its host with --allow"));
    }
    if keeps_parents {
        let (from, pattern) = written.split_once("/./").unwrap_or(("", written));
        budget.charge_pattern(pattern, "")?;
        Patterns::new([pattern])?;
        return Ok(Source::WithParents { from: paths::clean(from), pattern: paths::clean(pattern) });
    }
    let path = paths::clean(written);
    let wildcards = || path.split('/').filter(|name| Wildcard::is_in(name));
    wildcards().try_for_each(|name| budget.charge_pattern(name, ""))?;
    wildcards().try_for_each(|name| Wildcard::new(name).map(drop))?;
    Ok(Source::Path(path))
}

fn inline(Heredoc { name, is_quoted, content, .. }: &Heredoc, variables: &Variables<'_>) -> Result<Source> {
    if name.contains('/') || paths::clean(name).is_empty() {
        return Err(Error::invalid(format!("`{name}` cannot name a file; end the here-document with another word")));
    }
    let content = if *is_quoted { content.clone() } else { variables.expand_heredoc(content)? };
    Ok(Source::File { name: name.clone(), content })
}
