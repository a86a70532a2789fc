//! What the formats have in common in reading a line.

pub fn invalid(line: usize) -> String {
    format!("not valid on line {line}")
}

/// `line` up to a `marker` that is outside quotes, and at the start or after a space.
pub fn before_comment<'a>(line: &'a str, markers: &[&str]) -> &'a str {
    let starts_comment = |at: &usize| {
        (*at == 0 || line[..*at].ends_with(char::is_whitespace)) && markers.iter().any(|it| line[*at..].starts_with(it))
    };
    line[..unquoted(line).map(|(at, _)| at).find(starts_comment).unwrap_or(line.len())].trim_end()
}

/// The characters of `line` that are outside quotes, with their offsets. A quote that is never closed quotes nothing.
pub fn unquoted(line: &str) -> impl Iterator<Item = (usize, char)> {
    let last = [line.rfind('"'), line.rfind('\'')];
    let (mut quote, mut is_escaped) = (None, false);
    line.char_indices().filter(move |&(at, c)| {
        match quote {
            _ if std::mem::take(&mut is_escaped) => {}
            _ if c == '\\' => is_escaped = true,
            Some(open) => quote = Some(open).filter(|_| c != open),
            None if matches!(c, '"' | '\'') && !last.contains(&Some(at)) => quote = Some(c),
            None => return true,
        }
        false
    })
}
