//! Checks a Dockerfile's directives and the grammar of its instructions, and groups those into stages.

use std::collections::BTreeMap;

use parse_dockerfile::Instruction;
use sandboxd_protocol::images::Reference;
use sandboxd_protocol::{Error, Result, text};

use crate::lines::{self, Line, at};

/// The parser takes no instruction before a `FROM`. Its spans count these bytes too.
pub const PREAMBLE: &str = "FROM scratch\n";

/// What the parser sees in place of each byte of a here-document's marker.
pub const MARKER: &str = "\0";

const KEYWORDS: [&str; 18] = [
    "ADD",
    "ARG",
    "CMD",
    "COPY",
    "ENTRYPOINT",
    "ENV",
    "EXPOSE",
    "FROM",
    "HEALTHCHECK",
    "LABEL",
    "MAINTAINER",
    "ONBUILD",
    "RUN",
    "SHELL",
    "STOPSIGNAL",
    "USER",
    "VOLUME",
    "WORKDIR",
];

#[derive(Debug, Clone)]
pub struct Dockerfile {
    pub(crate) escape: char,
    /// The `ARG`s before the first stage.
    pub(crate) globals: Vec<Line>,
    /// There is at least one.
    pub(crate) stages: Vec<WrittenStage>,
    /// The number of each stage that has a name.
    numbers: BTreeMap<String, usize>,
}

#[derive(Debug, Clone)]
pub struct WrittenStage {
    /// In lower case.
    pub name: Option<String>,
    pub from: Line,
    pub lines: Vec<Line>,
}

impl Dockerfile {
    /// `name` is the file's, for messages.
    pub fn parse(name: &str, content: &[u8]) -> Result<Self> {
        let (text, is_unicode) = (lines::decode(name, content)?, str::from_utf8(content).is_ok());
        let mut file = Self {
            escape: directives(name, &text)?,
            globals: Vec::new(),
            stages: Vec::new(),
            numbers: BTreeMap::new(),
        };
        for line in lines::split(name, &text, file.escape)? {
            let mut texts = line.heredocs.iter().map(|heredoc| &heredoc.content).chain([&line.text]);
            if !is_unicode && texts.any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
                return Err(at(&line.place, Error::invalid("it is not UTF-8; save the file in that encoding")));
            }
            with_instruction(&line, |instruction| file.add(&line, instruction))?;
        }
        if file.stages.is_empty() {
            return Err(at(name, Error::invalid("it has no FROM; start it with one, such as `FROM debian:12`")));
        }
        Ok(file)
    }

    fn add(&mut self, line: &Line, instruction: Option<&Instruction<'_>>) -> Result<()> {
        match (instruction, self.stages.last_mut()) {
            (Some(Instruction::From(from)), _) => {
                let name = from.as_.as_ref().map(|(_, name)| name.value.to_lowercase());
                name.iter().try_for_each(|name| self.check_stage_name(name))?;
                self.numbers.extend(name.clone().map(|name| (name, self.stages.len())));
                self.stages.push(WrittenStage { name, from: line.clone(), lines: Vec::new() });
            }
            (_, Some(stage)) => stage.lines.push(line.clone()),
            (Some(Instruction::Arg(_)), None) => self.globals.push(line.clone()),
            (_, None) => return Err(Error::invalid("only ARG may come before the first FROM")),
        }
        Ok(())
    }

    fn check_stage_name(&self, name: &str) -> Result<()> {
        let fits = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
        if !name.starts_with(|first: char| first.is_ascii_alphabetic()) || !name.chars().all(fits) {
            return Err(Error::invalid(format!(
                "`{name}` cannot name a stage; use a letter, then also digits or `-_.`"
            )));
        }
        match self.stage_named(name) {
            Some(_) => Err(Error::invalid(format!("an earlier stage is named `{name}` too; rename one"))),
            None => Ok(()),
        }
    }

    pub(crate) fn stage_named(&self, name: &str) -> Option<usize> {
        self.numbers.get(&name.to_ascii_lowercase()).copied()
    }
}

/// Parses a line for `then`, and puts its place before any error. `None` stands for `ENTRYPOINT []`, which is valid
/// and which the parser refuses.
pub fn with_instruction<T>(line: &Line, then: impl FnOnce(Option<&Instruction<'_>>) -> Result<T>) -> Result<T> {
    let mut text = line.text.clone();
    line.heredocs.iter().for_each(|it| text.replace_range(it.marker.clone(), &MARKER.repeat(it.marker.len())));
    text.insert_str(0, PREAMBLE);
    let result = match parse_dockerfile::parse_iter(&text).ok().and_then(|mut parsed| parsed.nth(1)) {
        Some(Ok(instruction)) => then(Some(&instruction)),
        _ if String::from_iter(line.text.split_whitespace()).eq_ignore_ascii_case("ENTRYPOINT[]") => then(None),
        failed => Err(explain(&line.text, failed.and_then(Result::err))),
    };
    result.map_err(|error| at(&line.place, error))
}

fn explain(line: &str, cause: Option<parse_dockerfile::Error>) -> Error {
    let written = text::shorten(line.split([' ', '\t']).next().unwrap_or_default(), 40);
    let keyword = written.to_uppercase();
    match cause {
        Some(cause) if KEYWORDS.contains(&&*keyword) => Error::invalid(format!("{keyword}: {}", without_place(&cause))),
        _ => Error::invalid(format!("`{written}` is not an instruction")).advise(
            match text::nearest(&keyword, KEYWORDS) {
                Some(near) => format!("did you mean {near}?"),
                None => "to continue the line before, end that with a backslash".to_owned(),
            },
        ),
    }
}

fn without_place(cause: &parse_dockerfile::Error) -> String {
    let message = cause.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message).to_owned()
}

/// Returns the escape character.
fn directives(name: &str, text: &str) -> Result<char> {
    let comments = text.split_inclusive('\n').take_while(|line| line.starts_with('#'));
    let header = String::from_iter(comments.chain(["\n", PREAMBLE]));
    let malformed =
        |cause: parse_dockerfile::Error| at(&format!("{name}:{}", cause.line()), Error::invalid(without_place(&cause)));
    let directives = parse_dockerfile::parse(&header).map_err(malformed)?.parser_directives;
    let is_dockers = |image: Reference| {
        let image = image.to_string();
        matches!(
            image.split([':', '@']).next(),
            Some("docker.io/docker/dockerfile" | "docker.io/docker/dockerfile-upstream")
        )
    };
    if let Some(syntax) = directives.syntax.map(|it| it.value).filter(|it| !it.value.parse().is_ok_and(is_dockers)) {
        let message = format!("the syntax `{}` is not supported; only that of docker/dockerfile is", syntax.value);
        return Err(at(
            &format!("{name}:{}", header[..syntax.span.start].lines().count()),
            Error::unsupported(message),
        ));
    }
    Ok(directives.escape.map_or('\\', |escape| escape.value.value))
}
