//! The order in which a call is decided, and what `always` may remember of it. Nothing here does I/O.

use sandboxd_protocol::approval::{Approval, Checked, Class, Decision, Mode, Reason};
use sandboxd_protocol::{Error, Result, text};

use crate::action::Action;
use crate::call::Call;
use crate::classify::{Arg, Part, Role};
use crate::knowledge::{KNOWLEDGE, Language};
use crate::limits::{MAX_COMMAND_BYTES, MAX_RULE_BYTES, MAX_RULES, MAX_RULES_PER_ANSWER, MAX_SEARCHED_BYTES};
use crate::pattern::{base_name, gives_flag, glob, is_flag};
use crate::rules::Prefix;
use crate::shell::{self, Form, Piece};

/// A sandbox's `[approval]` section, checked.
#[derive(Debug, Clone, Default)]
pub struct Policy {
    mode: Mode,
    allow: Vec<Pattern>,
    deny: Vec<Pattern>,
}

pub(crate) struct Verdict {
    pub checked: Checked,
    /// What `always` would remember.
    pub prefixes: Vec<Prefix>,
}

impl Policy {
    pub fn new(section: &Approval) -> Result<Self> {
        let patterns = |key: &str, rules: &[String]| {
            if rules.len() > MAX_RULES {
                return Err(Error::limit(format!(
                    "approval.{key} has more than {MAX_RULES} rules; join some with `*`"
                )));
            }
            rules.iter().map(|rule| Pattern::new(key, rule)).collect()
        };
        let (allow, deny) = (patterns("allow", &section.allow)?, patterns("deny", &section.deny)?);
        Ok(Self { mode: section.mode.unwrap_or_default(), allow, deny })
    }

    pub fn without_rules(mode: Mode) -> Self {
        Self { mode, ..Self::default() }
    }

    /// Whether every call is allowed without being classified.
    pub fn is_off(&self) -> bool {
        self.mode == Mode::Off && self.deny.is_empty()
    }

    /// `remembered` is asked for the workspace's answers only if they could matter.
    pub(crate) fn decide(&self, call: &Call, remembered: impl FnOnce() -> Result<Vec<Prefix>>) -> Result<Verdict> {
        let analysis = call.analyse();
        let class = analysis.class();
        let verdict = |decision, reason, detail: String, rule: Option<String>| Verdict {
            checked: Checked { class, decision, reason, detail, rule, mode: self.mode },
            prefixes: Vec::new(),
        };
        let worst = analysis.parts.iter().find(|part| part.class == class && class != Class::ReadOnly);
        let summary = || match worst {
            Some(part) if analysis.parsed || class == Class::Dangerous => part.describe(),
            _ if analysis.parsed => "every part only reads".into(),
            _ => format!("the command is over {} KiB, too deeply nested, or not understood", MAX_COMMAND_BYTES >> 10),
        };

        let mut unparsed = if analysis.parsed || self.deny.is_empty() { String::new() } else { call.command_text() };
        unparsed.truncate(unparsed.floor_char_boundary(MAX_SEARCHED_BYTES));
        let denies = |rule: &&Pattern| analysis.parts.iter().any(|part| rule.denies(part)) || rule.is_in(&unparsed);
        if let Some(rule) = self.deny.iter().find(denies) {
            let detail = format!("the rule `{}` in approval.deny matches", rule.shown);
            return Ok(verdict(Decision::Deny, Reason::DenyRule, detail, Some(rule.shown.clone())));
        }
        if self.mode == Mode::Off {
            return Ok(verdict(Decision::Allow, Reason::ModeOff, summary(), None));
        }
        if class == Class::Dangerous {
            return Ok(verdict(Decision::Ask, Reason::Dangerous, summary(), None));
        }
        if !analysis.parsed {
            return Ok(verdict(Decision::Ask, Reason::Unparsed, summary(), None));
        }

        let (mut open, mut rule, mut reason) = (Vec::new(), None, Reason::AllowRule);
        for part in analysis.parts.iter().filter(|part| part.role == Role::Own) {
            match self.allow.iter().find(|rule| rule.allows(part)) {
                Some(allowing) => rule = rule.or_else(|| Some(allowing.shown.clone())),
                None if part.class == Class::ReadOnly => {}
                None => open.push(part),
            }
        }
        if !open.is_empty() && self.mode == Mode::Ask {
            let remembered = remembered()?;
            open.retain(|part| {
                let covering = remembered.iter().find(|prefix| !prefix.is_host && covers(prefix, part, call.workspace));
                covering.map(|prefix| (rule, reason) = (Some(prefix.shown()), Reason::Remembered)).is_none()
            });
        }
        Ok(match open.first() {
            None if rule.is_some() => verdict(Decision::Allow, reason, summary(), rule),
            _ if self.mode == Mode::Auto => verdict(Decision::Allow, Reason::ModeAuto, summary(), None),
            None if class == Class::ReadOnly => verdict(Decision::Allow, Reason::ReadOnly, summary(), None),
            None => verdict(Decision::Ask, Reason::Mutating, summary(), None),
            Some(part) => {
                let (reason, prefixes) = match call.action {
                    _ if analysis.runs_keys => (Reason::Terminal, Vec::new()),
                    Action::Apply { .. } => (Reason::Mutating, Vec::new()),
                    _ => (Reason::Mutating, prefixes(&open, call.workspace)),
                };
                Verdict { prefixes, ..verdict(Decision::Ask, reason, part.describe(), None) }
            }
        })
    }
}

/// One `allow` or `deny` rule.
#[derive(Debug, Clone)]
struct Pattern {
    words: Vec<String>,
    shown: String,
}

impl Pattern {
    fn new(key: &str, rule: &str) -> Result<Self> {
        let shown = text::escape(&*text::shorten(rule, MAX_RULE_BYTES));
        let words = (rule.len() <= MAX_RULE_BYTES).then(|| literal_words(rule)).flatten().ok_or_else(|| {
            Error::invalid(format!(
                "approval.{key}: `{shown}` is not a rule; write the first words of one command, such as `cargo test`, \
                 in at most {MAX_RULE_BYTES} bytes and with no operator, redirect or variable"
            ))
        })?;
        Ok(Self { words, shown })
    }

    /// Strict: the very first words, with `sudo` if the part has it. A final `*` also matches no word at all.
    fn allows(&self, part: &Part) -> bool {
        let wanted = match self.words.as_slice() {
            [first @ .., last] if last == "*" => first,
            all => all,
        };
        let mut words = words_of(part);
        let fits = |pattern: &String, word: &Arg| {
            glob(pattern, &word.text) && (!word.guessed || (pattern.contains('*') && !word.may_be_flag))
        };
        !part.words.is_empty() && wanted.iter().all(|pattern| words.next().is_some_and(|word| fits(pattern, &word)))
    }

    /// Loose: the program under any path, the rule's flags anywhere, and its other words in order, with only flags
    /// and what may be their values between them.
    fn denies(&self, part: &Part) -> bool {
        let (Some((name, wanted)), Some((program, args))) = (self.words.split_first(), part.words.split_first()) else {
            return false;
        };
        if !glob(name, &program.text) && !glob(base_name(name), base_name(&program.text)) {
            return false;
        }
        let mut operands = wanted.iter().filter(|word| !is_flag(word) && *word != "*").peekable();
        let mut after_flag = false;
        for arg in args {
            let matched = !is_flag(&arg.text) && operands.next_if(|wanted| glob(wanted, &arg.text)).is_some();
            if !(matched || after_flag || is_flag(&arg.text)) {
                break;
            }
            after_flag = is_flag(&arg.text);
        }
        let given = |flag: &str| args.iter().any(|arg| gives_flag(&arg.text, flag));
        let bundled = |flag: &str| !flag.starts_with("--") && flag.chars().skip(1).all(|c| given(&format!("-{c}")));
        operands.peek().is_none() && wanted.iter().filter(|word| is_flag(word)).all(|flag| given(flag) || bundled(flag))
    }

    /// For text that did not parse: whether the rule's words stand in it, one after another.
    fn is_in(&self, text: &str) -> bool {
        !text.is_empty() && (text.contains(&self.words.join(" ")) || self.words == ["*"])
    }
}

fn literal_words(rule: &str) -> Option<Vec<String>> {
    let parsed = shell::parse(rule);
    let [pipeline] = parsed.script.as_slice() else { return None };
    let [command] = pipeline.commands.as_slice() else { return None };
    let Form::Simple { assignments, words } = &command.form else { return None };
    (parsed.complete && !pipeline.background && assignments.is_empty() && command.redirects.is_empty()).then_some(())?;
    fn literal(piece: &Piece) -> Option<&str> {
        let (Piece::Bare(text) | Piece::Quoted(text)) = piece else { return None };
        Some(text)
    }
    words.iter().map(|word| word.iter().map(literal).collect()).collect()
}

fn words_of(part: &Part) -> impl Iterator<Item = std::borrow::Cow<'_, Arg>> {
    use std::borrow::Cow;
    part.elevated_by.iter().map(|name| Cow::Owned(Arg::exact(name))).chain(part.words.iter().map(Cow::Borrowed))
}

fn covers(prefix: &Prefix, part: &Part, workspace: &str) -> bool {
    let mut words = words_of(part);
    prefix.words.iter().all(|wanted| words.next().is_some_and(|word| !word.guessed && word.text == *wanted))
        && (!prefix.exact || (words.next().is_none() && part.place(workspace).as_ref() == Some(&prefix.directory)))
}

fn prefixes(parts: &[&Part], workspace: &str) -> Vec<Prefix> {
    let mut prefixes = Vec::new();
    for prefix in parts.iter().filter_map(|part| prefix_to_remember(part, workspace)) {
        if !prefixes.contains(&prefix) && prefixes.len() < MAX_RULES_PER_ANSWER {
            prefixes.push(prefix);
        }
    }
    prefixes
}

/// A listed prefix, or else the whole command in its directory.
///
/// Never one that ends in a program that runs whatever it is given.
fn prefix_to_remember(part: &Part, workspace: &str) -> Option<Prefix> {
    let texts = || part.words.iter().map(|word| word.text.as_str());
    let listed = KNOWLEDGE.general.prefixes.iter().filter(|phrase| phrase.begins(texts())).map(|phrase| phrase.0.len());
    let is_narrow = |last| !is_flag(last) && !runs_anything(last);
    let listed = listed.max().filter(|length| texts().nth(length - 1).is_some_and(is_narrow));
    let kept = part.words.get(..listed.unwrap_or(part.words.len()))?;
    let last = kept.iter().rfind(|word| !is_flag(&word.text) && word.text != "-")?;
    let words: Vec<String> = part.elevated_by.iter().chain(kept.iter().map(|word| &word.text)).cloned().collect();
    let directory = if listed.is_some() { String::new() } else { part.place(workspace)? };
    let fits = words.iter().chain([&directory]).map(|word| word.len() + 1).sum::<usize>() <= MAX_RULE_BYTES;
    let narrow = !runs_anything(&last.text) && !kept.iter().any(|word| word.guessed || word.text.starts_with("/dev/"));
    (fits && narrow && !part.runs_input).then_some(Prefix { words, exact: listed.is_none(), directory, is_host: false })
}

fn runs_anything(word: &str) -> bool {
    let name = base_name(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    matches!(word, "eval" | "source" | ".")
        || KNOWLEDGE.programs.get(name).is_some_and(|program| {
            use Language::{Bash, Interpreter, OtherShell, Sh, Xargs};
            program.runs.is_some() || matches!(program.language, Some(Bash | Sh | OtherShell | Interpreter | Xargs))
        })
}
