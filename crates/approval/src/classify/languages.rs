//! Scans the small languages that commands carry: awk, sed and SQL. Each scan is one pass, and in doubt says "writes".

use std::iter::Peekable;
use std::str::Chars;

use crate::knowledge::KNOWLEDGE;
use crate::shell::is_name_character;

type Cursor<'a> = Peekable<Chars<'a>>;

/// Whether an awk program has no `system`, pipe, output redirect or extension.
pub fn awk_only_reads(program: &str) -> bool {
    // Whatever the strings and patterns turn out to be, these are never let through.
    let hidden = ["system", "/inet", "ARGV", "\\\n"].iter().any(|word| program.contains(word));
    !hidden && scan_awk(&mut program.chars().peekable()).is_some()
}

fn scan_awk(text: &mut Cursor) -> Option<()> {
    // `printing` is the depth of parentheses at which a print statement began.
    let (mut printing, mut previous, mut word) = (None, ';', String::new());
    // For each open parenthesis, whether a statement follows it.
    let mut open = Vec::new();
    while let Some(character) = text.next() {
        match character {
            ' ' | '\t' | '\r' => continue,
            '"' => while text.next().filter(|c| *c != '\\' || text.next().is_some())? != '"' {},
            '#' => {
                while text.next_if(|c| *c != '\n').is_some() {}
                continue;
            }
            '/' if "(,;{}~!&|=\n?:<>*%^".contains(previous) => skip_pattern(text, '/', "/\\")?,
            // A division if it follows a value. Otherwise it is safe only if it cannot be a pattern.
            '/' if !(is_name_character(previous) || previous == ']' || previous == ')') || is_awk_keyword(&word) => {
                let rest: String = text.clone().take_while(|c| *c != '\n').take(256).collect();
                (rest.len() < 256 && !rest.contains('/')).then_some(())?;
            }
            '|' => drop(text.next_if_eq(&'|')?),
            '>' if printing.is_some_and(|start| open.len() <= start) => return None,
            '@' => return None,
            '(' => open.push(matches!(word.as_str(), "if" | "while" | "for")),
            ')' if open.pop()? => {
                (previous, word) = (';', String::new());
                continue;
            }
            ';' | '}' => printing = None,
            _ => {}
        }
        word.clear();
        if is_name_character(character) {
            word.push(character);
            word.extend(std::iter::from_fn(|| text.next_if(|c| is_name_character(*c))));
            if word.ends_with("print") || word.ends_with("printf") {
                printing = printing.or((word != "sprintf").then_some(open.len()));
            }
        }
        previous = character;
    }
    Some(())
}

fn is_awk_keyword(word: &str) -> bool {
    matches!(word, "print" | "printf" | "return" | "else" | "do" | "case" | "in" | "exit" | "getline" | "length")
}

/// Skips a regular expression. Inside brackets it refuses the `disputed` characters, on which versions disagree.
fn skip_pattern(text: &mut Cursor, delimiter: char, disputed: &str) -> Option<()> {
    loop {
        match text.next()? {
            character if character == delimiter => return Some(()),
            '\\' => drop(text.next()?),
            '\n' => return None,
            '[' => {
                text.next_if_eq(&'^');
                text.next_if_eq(&']');
                let mut open = 1;
                while open > 0 {
                    match text.next()? {
                        '\\' if text.next_if(|c| c.is_ascii_alphabetic() || *c == '.').is_some() => {}
                        character if disputed.contains(character) => return None,
                        '[' if text.next_if(|c| ":.=".contains(*c)).is_some() => open += 1,
                        ']' => open -= 1,
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
}

/// Whether a sed script has only commands that print or edit the stream.
pub fn sed_only_reads(script: &str) -> bool {
    scan_sed(&mut script.chars().peekable()).is_some()
}

fn scan_sed(text: &mut Cursor) -> Option<()> {
    let skip_plain = |text: &mut Cursor, delimiter: char| {
        while text.next().filter(|c| *c != '\\' || text.next().is_some())? != delimiter {}
        Some(())
    };
    while let Some(character) = text.next() {
        match character {
            '/' => skip_pattern(text, '/', "\n")?,
            '\\' => text.next().and_then(|delimiter| skip_pattern(text, delimiter, "\n"))?,
            's' => {
                let delimiter = text.next().filter(|c| !"\\\n[".contains(*c))?;
                skip_pattern(text, delimiter, "\n")?;
                skip_plain(text, delimiter)?;
                while text.next_if(|c| "gpiImM \t".contains(*c) || c.is_ascii_digit()).is_some() {}
                text.peek().is_none_or(|c| ";}\n".contains(*c)).then_some(())?;
            }
            'y' => {
                let delimiter = text.next()?;
                skip_plain(text, delimiter).and_then(|()| skip_plain(text, delimiter))?;
            }
            // Text, a file to read or a comment. A line that continues the text is checked as if it were a command.
            'a' | 'i' | 'c' | 'r' | 'R' | '#' => {
                while let Some(character) = text.next_if(|c| *c != '\n') {
                    (character != '\\' || text.peek().is_some_and(|c| *c != '\n')).then_some(())?;
                }
            }
            ':' | 'b' | 't' | 'T' => {
                while text.next_if_eq(&' ').is_some() {}
                while text.next_if(|c| is_name_character(*c)).is_some() {}
                text.peek().is_none_or(|c| ";}\n".contains(*c)).then_some(())?;
            }
            _ if character.is_ascii_digit() || " \t\n;,$!~+{}=IMpPdDnNgGhHxlqQzF".contains(character) => {}
            _ => return None,
        }
    }
    Some(())
}

/// Whether every statement is a query that calls only functions known to be pure.
pub fn sql_only_reads(text: &str) -> bool {
    let (sql, text) = (&KNOWLEDGE.sql, text.trim().to_ascii_lowercase());
    if text.starts_with(['\\', '.']) {
        let plain = text.chars().skip(1).all(|c| is_name_character(c) || " +.*".contains(c));
        return plain && text.split(' ').next().is_some_and(|command| sql.commands.has(command));
    }
    // Strings are scanned like the rest, so that no dialect's quoting can hide a word.
    let called = |before: &str| {
        let before = before.trim_end();
        let name = before.rsplit(|c| !is_name_character(c)).next().unwrap_or_default();
        sql.functions.has(name) || (name.is_empty() && before.ends_with(|c| "(,=<>+-".contains(c)))
    };
    !["\\", "/*", "--", "#"].iter().any(|mark| text.contains(mark))
        && !sql_words(&text).any(|word| sql.writes.has(word))
        && text.rsplit('(').skip(1).all(|before| before.is_empty() || called(before))
        && text.split(';').all(|statement| sql_words(statement).next().is_none_or(|verb| sql.queries.has(verb)))
}

/// Whether a statement drops or empties a database or table.
pub fn destroys_data(text: &str) -> bool {
    text.to_ascii_lowercase().split(';').any(|statement| {
        let words: Vec<&str> = sql_words(statement).collect();
        let listed = |phrase: &str| KNOWLEDGE.dangerous.statements.has(phrase);
        let unbounded = !words.contains(&"where") && words.windows(2).any(|pair| pair == ["delete", "from"]);
        let is_query = words.first().is_some_and(|verb| *verb == "select") || words.contains(&"like");
        let pair_listed = |pair: &[&str]| listed(&pair.join("+"));
        !is_query && (unbounded || words.iter().any(|word| listed(word)) || words.windows(2).any(pair_listed))
    })
}

fn sql_words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c| !is_name_character(c)).filter(|word| !word.is_empty())
}

/// The shell lines that code seems to run: the string after each call such as `system(` or `rmtree(`.
pub fn embedded_lines(code: &str) -> Vec<String> {
    const CALLS: [(&str, &str); 9] = [
        ("system", ""),
        ("exec", ""),
        ("execSync", ""),
        ("popen", ""),
        ("run", ""),
        ("call", ""),
        ("rmtree", "rm -r "),
        ("rmSync", "rm -r "),
        ("rm_rf", "rm -r "),
    ];
    let pieces: Vec<&str> = code.split(['"', '\'']).collect();
    let line = |pair: &[&str]| {
        let [before, string] = pair else { return None };
        let before = before.trim_end_matches(['(', ' ']);
        CALLS.iter().find(|(call, _)| before.ends_with(call)).map(|(_, start)| format!("{start}{string}"))
    };
    pieces.windows(2).filter_map(line).collect()
}
