//! Cuts a Dockerfile into instructions: joins continued lines, drops comments, and collects here-documents.
//!
//! `parse-dockerfile` knows only a here-document at the very start of a `RUN`, and leaves a command's lines unjoined.

use std::ops::Range;

use sandboxd_protocol::{Error, Result, text};

use crate::{limits, words};

/// One instruction.
#[derive(Debug, Clone)]
pub struct Line {
    /// Such as `Dockerfile:7`.
    pub place: String,
    pub text: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Debug, Clone)]
pub struct Heredoc {
    /// Where its `<<NAME` is in the instruction.
    pub marker: Range<usize>,
    pub name: String,
    pub is_quoted: bool,
    /// With its leading tabs removed, after `<<-`.
    pub content: String,
}

/// Without a byte order mark, and with `\n` at the ends of lines.
pub fn decode(name: &str, content: &[u8]) -> Result<String> {
    if content.contains(&0) {
        return Err(at(name, Error::invalid("it has null bytes, as UTF-16 does; save it as UTF-8")));
    }
    let text = String::from_utf8_lossy(content);
    let text = text.trim_start_matches('\u{feff}');
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

/// Puts a file's name, or a place in it, before an error.
pub fn at(place: &str, error: Error) -> Error {
    Error {
        message: text::escape(format!("{place}: {}", text::shorten(&error.message, limits::MESSAGE_CHARACTERS))),
        ..error
    }
}

pub fn split(name: &str, text: &str, escape: char) -> Result<Vec<Line>> {
    let is_code = |(line, _): &(&str, usize)| line.trim_start().chars().next().is_some_and(|first| first != '#');
    let (mut lines, mut rest) = (Vec::new(), text.lines().zip(1..));
    while let Some((first, number)) = rest.find(is_code) {
        let (place, mut text, mut next) = (format!("{name}:{number}"), String::new(), Some(first.trim_start()));
        while let Some(part) = next {
            let continued = part.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|it| !it.ends_with(escape));
            text += continued.unwrap_or(part);
            next = continued.and_then(|_| rest.find(is_code)).map(|(line, _)| line);
        }
        text.truncate(text.trim_end().len());
        let heredocs = markers(&text).into_iter().map(|marker| read_heredoc(&text, marker, &mut rest));
        let heredocs = heredocs.collect::<Result<_>>().map_err(|error| at(&place, error))?;
        lines.push(Line { place, text, heredocs });
    }
    Ok(lines)
}

/// The words `[N]<<[-]NAME`, in which a space may come before the name.
fn markers(line: &str) -> Vec<Range<usize>> {
    let keyword = line.split_whitespace().find(|word| !word.eq_ignore_ascii_case("ONBUILD")).unwrap_or_default();
    if !["RUN", "COPY", "ADD"].iter().any(|known| keyword.eq_ignore_ascii_case(known)) {
        return Vec::new();
    }
    let (mut words, mut markers, mut open_sums) = (words::split(line, '\\').into_iter(), Vec::new(), 0);
    while let Some(mut word) = words.next() {
        let text = &line[word.clone()];
        // In `$((1 << 20))` it is a shift.
        open_sums = (open_sums + text.matches("$((").count()).saturating_sub(text.matches("))").count());
        let after = text.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<");
        let Some(after) = after.filter(|_| open_sums == 0 && !text.ends_with("))")) else { continue };
        let start = word.end - after.len();
        if matches!(after, "" | "-") {
            let Some(name) = words.next() else { break };
            word.end = name.end;
        }
        markers.extend((!line[start..word.end].contains('<')).then_some(word));
    }
    markers
}

fn read_heredoc<'a>(
    line: &str,
    marker: Range<usize>,
    rest: &mut impl Iterator<Item = (&'a str, usize)>,
) -> Result<Heredoc> {
    let after = line[marker.clone()].split_once("<<").unwrap_or_default().1;
    let (written, tabs) = after.strip_prefix('-').map_or((after, &[][..]), |name| (name, &['\t']));
    let (name, mut content) = (written.trim_start().replace(['"', '\'', '\\'], ""), String::new());
    for (line, _) in rest {
        match line.trim_start_matches(tabs) {
            line if line == name => {
                return Ok(Heredoc { marker, name, is_quoted: written.contains(['"', '\'']), content });
            }
            line => content.extend([line, "\n"]),
        }
    }
    Err(Error::invalid(format!("a here-document does not end; close it with a line that has only `{name}`")))
}
