//! Copies the plain statements of a file that is a program, such as `.vimrc`.
//!
//! A block comes in whole or not at all, so what is left has the structure that it had. If the blocks cannot be made
//! out, nothing comes in.

use super::lines::{before_comment, unquoted};
use crate::filter::Filter;

pub struct Statement {
    line: usize,
    /// Without its comment.
    text: String,
    /// Where each command in it ends.
    ends: Vec<usize>,
    /// How many more blocks it opens than it closes.
    opens: isize,
    /// Whether it can be judged by its text alone.
    is_simple: bool,
}

pub fn copy(statements: Vec<Statement>, filter: &mut Filter<'_>) -> String {
    let (mut copy, mut block, mut depth) = (String::new(), Vec::new(), 0);
    for statement in statements {
        depth += statement.opens;
        block.push(statement);
        if depth < 0 {
            break;
        } else if depth > 0 {
            continue;
        }
        if block.iter().all(|statement| statement.is_allowed(filter)) {
            copy.extend(block.iter().flat_map(|statement| [statement.text.as_str(), "\n"]));
        } else if let [first, .., last] = &block[..] {
            filter.leave_out(format!("lines {} to {}", first.line, last.line));
        } else {
            filter.leave_out(format!("line {}", block[0].line));
        }
        block.clear();
    }
    if depth != 0 {
        filter.left_out = vec!["the whole file (its blocks cannot be made out)".to_owned()];
        copy.clear();
    }
    copy
}

pub fn vim(text: &str) -> Vec<Statement> {
    const BLOCKS: [&str; 6] = ["if", "for", "while", "try", "function", "def"];
    let mut statements = Vec::new();
    let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim_start().starts_with('"')).peekable();
    while let Some((number, first)) = lines.next() {
        let mut text = before_vim_comment(first).to_owned();
        while let Some((_, more)) = lines.next_if(|(_, next)| next.trim_start().starts_with('\\')) {
            text.push_str(before_vim_comment(&more.trim_start()[1..]));
        }
        let mut statement = Statement::new(number, text);
        let text = &statement.text;
        let is_bar = |at: &usize| !text[..*at].ends_with(['|', '\\']) && !text[at + 1..].starts_with('|');
        statement.ends.splice(..0, text.match_indices('|').map(|(at, _)| at).filter(is_bar));
        let opens = |command: &str| {
            let word = command.trim_start_matches([' ', '\t', ':']).split(|c: char| !c.is_alphabetic()).next();
            // Vim takes a command's first letters for it.
            let is_block = |word: &str| !word.is_empty() && BLOCKS.iter().any(|block| block.starts_with(word));
            match word.unwrap_or_default() {
                "en" | "end" => -1,
                word if word.strip_prefix("end").is_some_and(is_block) => -1,
                word => isize::from(word.len() > 1 && word != "tr" && word != "de" && is_block(word)),
            }
        };
        statement.opens = statement.commands().map(opens).sum();
        // A here-document, as in `lua << EOF`.
        if let Some((command, marker)) = text.split_once("<<").filter(|(command, _)| !command.contains("map")) {
            let marker = marker.split_whitespace().rfind(|word| !["trim", "eval"].contains(word)).unwrap_or(".");
            let is_here_document = command.ends_with('=') || command.split_whitespace().count() == 1;
            if is_here_document {
                lines.find(|(_, line)| line.trim() == marker);
                statement.is_simple = false;
            }
        }
        statements.extend(Some(statement).filter(|statement| !statement.text.is_empty()));
    }
    statements
}

pub fn lua(text: &str) -> Vec<Statement> {
    let mut statements = Vec::new();
    let mut lines = (1..).zip(text.lines());
    while let Some((number, line)) = lines.next() {
        let comment = unquoted(line).find(|(at, _)| line[*at..].starts_with("--")).map_or(line.len(), |(at, _)| at);
        let mut statement = Statement::new(number, line[..comment].trim_end().to_owned());
        let code: String = unquoted(&statement.text).map(|(_, c)| c).collect();
        let words = code.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '.').filter(|it| !it.is_empty());
        let count = |wanted: &[&str]| words.clone().filter(|word| wanted.contains(word)).count() as isize;
        let brackets = code.matches(['(', '{']).count() as isize - code.matches([')', '}']).count() as isize;
        statement.opens = count(&["function", "do", "if", "repeat"]) - count(&["end", "until"]) + brackets;
        // It must not need a local variable, which is left out, nor go on in the next line.
        let is_constant = |word: &str| {
            word.starts_with("vim.")
                || ["true", "false", "desc", "silent"].contains(&word)
                || word.parse::<f64>().is_ok()
        };
        statement.is_simple = words.clone().all(is_constant)
            && !statement.text.ends_with(['=', '.', ',', '+', '\\'])
            && !code.contains('[');

        // A long string or comment, `[[` or `[==[`, that does not end on this line.
        let after_bracket = |at: usize| line[at + 1..].trim_start_matches('=');
        let mut brackets = unquoted(line).filter(|(at, c)| *c == '[' && *at <= comment + 2).map(|(at, _)| at);
        if let Some(at) = brackets.find(|at| after_bracket(*at).starts_with('[')) {
            let end = format!("]{}]", &line[at + 1..line.len() - after_bracket(at).len()]);
            if !line[at..].contains(&end) {
                let rest = lines.find_map(|(_, line)| line.split_once(&end)).map_or("", |(_, rest)| rest);
                statement.opens -= before_comment(rest, &["--"]).matches([')', '}']).count() as isize;
            }
        }
        statements.extend(Some(statement).filter(|statement| !statement.text.is_empty()));
    }
    statements
}

/// The files of tmux, readline, nano and less.
pub fn lines(text: &str) -> Vec<Statement> {
    let mut statements = Vec::new();
    let mut lines = (1..).zip(text.lines());
    while let Some((number, first)) = lines.next() {
        let mut line = first.to_owned();
        while line.ends_with('\\') && !line.ends_with("\\\\") {
            line.pop();
            line.push_str(lines.next().map_or("", |(_, more)| more));
        }
        // less has headings that look like comments.
        let is_heading = ["#command", "#line-edit", "#stop"].contains(&line.trim());
        let text = if is_heading { line.trim() } else { before_comment(&line, &["#"]) };
        let mut statement = Statement::new(number, text.to_owned());
        let (first, last) = (text.split_whitespace().next().unwrap_or(""), text.split_whitespace().last());
        statement.opens = isize::from(["$if", "%if"].contains(&first)) + isize::from(last == Some("{"))
            - isize::from(["$endif", "%endif", "}"].contains(&first));
        statements.extend(Some(statement).filter(|statement| !statement.text.is_empty()));
    }
    statements
}

impl Statement {
    fn new(line: usize, text: String) -> Self {
        Self { line, ends: vec![text.len()], text, opens: 0, is_simple: true }
    }

    fn commands(&self) -> impl Iterator<Item = &str> {
        self.ends.iter().scan(0, |start, &end| Some(&self.text[std::mem::replace(start, end + 1)..end]))
    }

    fn is_allowed(&self, filter: &Filter<'_>) -> bool {
        self.is_simple && self.commands().all(|command| filter.allows_statement(command))
    }
}

/// In Vim, `"` also starts a string where a value is due, and names a register in a mapping.
fn before_vim_comment(line: &str) -> &str {
    let is_mapping = line.split_whitespace().next().is_some_and(|command| command.ends_with("map"));
    let mut is_in_string = false;
    let starts_comment = |at: &usize| {
        let before = &line[..*at];
        if is_mapping {
            return before.ends_with(char::is_whitespace) && line[at + 1..].starts_with(' ');
        }
        let is_value_due = before.trim_end().ends_with(['=', '(', '[', ',', '.', '~', '\\', '\'']);
        let is_string = is_in_string || (is_value_due && line[at + 1..].contains('"'));
        is_in_string = is_string && !is_in_string;
        !is_string
    };
    line[..line.match_indices('"').map(|(at, _)| at).find(starts_comment).unwrap_or(line.len())].trim_end()
}
