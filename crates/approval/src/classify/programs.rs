//! Judges one command by its program's entry, and follows it into whatever it runs.

use sandboxd_protocol::approval::Class;

use super::arg::{Arg, joined};
use super::flags::{Arguments, has_subcommands};
use super::state::{Classifier, PipeData};
use super::{danger, languages};
use crate::knowledge::{KNOWLEDGE, Language, Phrase, Program, Runs};
use crate::pattern::{base_name, is_flag};

const RUNS_TAINTED_CODE: &str = "runs downloaded or decoded code";

impl Classifier {
    pub(super) fn run(&mut self, words: &[Arg]) -> PipeData {
        let Some((first, args)) = words.split_first() else { return PipeData::default() };
        let general = &KNOWLEDGE.general;
        let name = base_name(&first.text);
        let in_system = first.text.rsplit_once('/').is_none_or(|(directory, _)| general.directories.has(directory));
        let mut output = self.nested(|this| {
            if first.tainted || (!in_system && this.downloads.contains(name)) {
                this.note(words, Class::Dangerous, RUNS_TAINTED_CODE);
                PipeData::default()
            } else if in_system && !first.guessed {
                this.named(name, words, args)
            } else {
                // It is not the system's program, but may well do the same harm.
                this.changes(words, "is not a known program");
                this.shadow(|this| this.named(name, words, args))
            }
        });
        if general.downloaders.has(name) {
            self.downloads.extend(args.iter().map(|arg| base_name(&arg.text).into()));
        }
        output.found_paths = in_system && if name == "find" { output.found_paths } else { lists_files(words) };
        let decodes = |phrase| danger::matches(phrase, words, "");
        output.tainted |= self.input.tainted
            || args.iter().any(|arg| arg.tainted)
            || general.downloaders.has(name)
            || general.decoders.iter().any(decodes);
        output
    }

    fn named(&mut self, name: &str, words: &[Arg], args: &[Arg]) -> PipeData {
        let general = &KNOWLEDGE.general;
        let unversioned = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let interpreter = || KNOWLEDGE.programs.get(unversioned).filter(|p| p.language == Some(Language::Interpreter));
        let program = KNOWLEDGE.programs.get(name).or_else(interpreter);
        let asks_version =
            matches!(args, [only] if !only.guessed && matches!(only.text.as_str(), "--version" | "--help"));
        if self.builtin(name, words, args) {
            let text = matches!(name, "echo" | "printf").then(|| printed(name, args).into());
            return PipeData { text, ..PipeData::default() };
        }
        let is_query = |phrase: &Phrase| phrase.is(words.iter().map(|word| word.text.as_str()));
        let is_query = general.queries.iter().any(is_query) && !args.iter().any(|arg| arg.guessed);
        if general.readers.has(name) || is_query || (asks_version && general.versioned.has(name)) {
            self.reads(words);
        } else if let Some(program) = program {
            return self.listed(program, words, args);
        } else {
            self.changes(words, "is not known to be read-only");
        }
        match name {
            "ls" if args.iter().any(|arg| arg.text == "-d") => PipeData::of(printed(name, args)),
            "which" => PipeData::of(printed(name, args)),
            _ => self.input.clone(),
        }
    }

    fn reads(&mut self, words: &[Arg]) {
        self.note(words, Class::ReadOnly, "only reads");
    }

    pub(super) fn conclude(&mut self, words: &[Arg], objection: Option<String>) {
        match objection {
            Some(why) => self.changes(words, why),
            None => self.reads(words),
        }
    }

    /// Judges the shell's own commands that touch its state. Returns whether this is one.
    fn builtin(&mut self, name: &str, words: &[Arg], args: &[Arg]) -> bool {
        let mut operands = args.iter().filter(|arg| !is_flag(&arg.text));
        match name {
            "echo" => self.reads(words),
            "printf" => {
                let assigns = args.first().is_some_and(|first| first.may_be_flag || first.text.starts_with("-v"))
                    || args.iter().any(|arg| arg.text.contains("%n"));
                self.conclude(words, assigns.then(|| "may set a variable".into()));
            }
            "test" | "[" => {
                self.evaluates_text = true;
                self.reads(words);
            }
            "cd" | "pushd" => {
                let target = operands.next().map_or("~", |target| &target.text);
                self.spend(self.directory.len());
                self.directory = danger::resolve(target, &self.directory);
                self.reads(words);
            }
            "export" => {
                for operand in operands {
                    let (name, value) = operand.text.split_once('=').unwrap_or((&operand.text, "\0"));
                    self.export(
                        name,
                        &Arg { text: value.into(), guessed: operand.guessed || value == "\0", ..*operand },
                    );
                }
                self.conclude(
                    words,
                    args.iter().any(|arg| arg.may_be_flag && arg.may_split).then(|| "may set any variable".into()),
                );
            }
            "read" => {
                let value = Arg { tainted: self.input.tainted, ..Arg::unknown() };
                operands
                    .filter(|name| crate::shell::is_name(&name.text))
                    .for_each(|name| self.assign(&name.text, &value));
                let odd =
                    |arg: &Arg| arg.guessed || arg.text.contains('[') || (is_flag(&arg.text) && arg.text.contains('a'));
                self.conclude(words, args.iter().any(odd).then(|| "may set any variable".into()));
            }
            "eval" | "trap" => self.opaque_line(words, &joined(args)),
            "source" | "." => self.script_file(words, args.first(), Language::Bash),
            "command" if args.first().is_some_and(|flag| matches!(flag.text.as_str(), "-v" | "-V")) => {
                self.reads(words)
            }
            _ => return false,
        }
        true
    }

    fn listed(&mut self, program: &Program, words: &[Arg], args: &[Arg]) -> PipeData {
        match program.language {
            Some(Language::Find) => return self.find(program, words, args),
            Some(Language::Fd) => return self.fd(program, words, args),
            _ => {}
        }
        let arguments = Arguments::read(program, args);
        let objection = arguments.objection(program);
        let only_reads = |name: &Arg| program.read.as_ref().is_some_and(|read| read.has(&name.text));
        let is_statement =
            program.language == Some(Language::Database) && !arguments.rest.first().is_some_and(only_reads);
        if has_subcommands(program) && !is_statement {
            return self.subcommand(program, words, &arguments, objection);
        }
        if let Some(runs) = program.runs {
            return self.wrapper(runs, program, words, &arguments, objection);
        }
        let mut scripts: Vec<&Arg> = arguments.values(&program.script).collect();
        match program.language {
            Some(shell @ (Language::Bash | Language::Sh | Language::OtherShell)) => {
                return self.shell(shell, words, &arguments, objection);
            }
            Some(Language::Xargs) => return self.xargs(program, words, &arguments, objection),
            Some(Language::Interpreter) if scripts.is_empty() => {
                self.script_file(words, arguments.rest.first(), Language::Interpreter);
            }
            Some(Language::Interpreter) => {
                self.changes(words, "runs code");
                scripts.into_iter().for_each(|script| self.embedded(words, script));
            }
            Some(language @ (Language::Awk | Language::Sed)) => {
                if scripts.is_empty() {
                    scripts.extend(arguments.operands.first());
                }
                let reads =
                    if language == Language::Awk { languages::awk_only_reads } else { languages::sed_only_reads };
                scripts.retain(|script| script.guessed || !reads(&script.text));
                let acts = || (!scripts.is_empty()).then(|| "has a script that may write or run something".into());
                self.conclude(words, objection.or_else(acts));
                scripts.into_iter().for_each(|script| self.embedded(words, script));
            }
            Some(Language::Sql | Language::Database) => self.database(program, words, &arguments, objection),
            Some(Language::Find | Language::Fd) | None => self.conclude(words, objection),
        }
        self.input.clone()
    }

    fn subcommand(
        &mut self,
        program: &Program,
        words: &[Arg],
        arguments: &Arguments,
        objection: Option<String>,
    ) -> PipeData {
        let Some((name, args)) = arguments.rest.split_first() else {
            self.conclude(words, objection.or_else(|| (!program.bare).then(|| "may change something".into())));
            return PipeData::default();
        };
        // The program's own writing flags count after the subcommand too.
        let late = |arg: &Arg| arg.may_be_flag || (is_flag(&arg.text) && program.writes.has_flag(flag_name(&arg.text)));
        let late = program.writes.iter().next().is_some() && args.iter().any(late);
        let objection = objection.or_else(|| (late || name.guessed).then(|| "may change something".into()));
        match (program.sub.get(&name.text), objection) {
            (Some(sub), None) => return self.nested(|this| this.listed(sub, words, args)),
            (Some(sub), Some(why)) => {
                self.changes(words, why);
                self.shadow(|this| this.nested(|this| this.listed(sub, words, args)));
            }
            (None, None) if program.read.as_ref().is_some_and(|read| read.has(&name.text)) => self.reads(words),
            (None, why) => self.changes(words, why.unwrap_or_else(|| "is not known to be read-only".into())),
        }
        PipeData::default()
    }

    /// Notes a wrapper and walks what it runs. Without an `objection`, the inner command alone decides the class.
    pub(super) fn wraps(
        &mut self,
        words: &[Arg],
        objection: Option<String>,
        inner: impl FnOnce(&mut Self) -> PipeData,
    ) -> PipeData {
        match objection {
            Some(why) => {
                self.changes(words, why);
                self.shadow(inner)
            }
            None => {
                self.shadow(|this| {
                    this.reads(words);
                    PipeData::default()
                });
                inner(self)
            }
        }
    }

    fn wrapper(
        &mut self,
        runs: Runs,
        program: &Program,
        words: &[Arg],
        arguments: &Arguments,
        objection: Option<String>,
    ) -> PipeData {
        let mut inner = arguments.rest;
        let name = words.first().map_or("", |first| base_name(&first.text));
        while let (Some((first, rest)), "env" | "sudo") = (inner.split_first(), name) {
            let Some((name, value)) = first.text.split_once('=').filter(|_| !first.may_split) else { break };
            self.export(name, &Arg { text: value.into(), ..*first });
            inner = rest;
        }
        let mut lines: Vec<Arg> = arguments.values(&program.script).cloned().collect();
        if matches!(runs, Runs::Line | Runs::RemoteLine) && !inner.is_empty() {
            lines.push(joined(std::mem::take(&mut inner)));
        }
        let idle = inner.is_empty() && lines.is_empty();
        let has_effects = matches!(runs, Runs::WithEffects | Runs::RemoteLine)
            || lines.iter().any(|line| line.guessed)
            || (runs != Runs::Line && !lines.is_empty())
            || (idle && !program.bare);
        let objection = objection.or_else(|| has_effects.then(|| "runs a command, with effects of its own".into()));
        let outer = self.elevated_by.clone();
        let output = self.wraps(words, objection, |this| {
            if runs == Runs::Elevated {
                this.elevated_by = Some(name.into());
            }
            if idle && !program.bare {
                this.script_file(words, None, Language::Bash);
            }
            for line in &lines {
                this.refuse_tainted(words, line);
                this.run_posix_line(&line.text);
            }
            this.run(inner)
        });
        self.elevated_by = outer;
        output
    }

    fn shell(&mut self, shell: Language, words: &[Arg], arguments: &Arguments, objection: Option<String>) -> PipeData {
        let given = |wanted: &str| arguments.flags.iter().any(|(flag, _)| flag == wanted);
        let Some(line) = arguments.rest.first().filter(|_| given("-c")) else {
            let checks_syntax =
                given("-n") && !arguments.rest.iter().any(|arg| arg.guessed || arg.text.starts_with('+'));
            if checks_syntax && objection.is_none() && shell != Language::OtherShell {
                self.reads(words);
            } else {
                self.script_file(words, arguments.rest.first().filter(|_| !given("-s")), shell);
            }
            return PipeData::default();
        };
        self.refuse_tainted(words, line);
        let unseen = line.guessed || shell == Language::OtherShell;
        let objection = objection.or_else(|| unseen.then(|| "runs a line that cannot be checked".into()));
        for (index, arg) in arguments.rest.iter().skip(1).take(10).enumerate() {
            self.variables.insert(index.to_string(), Arg { may_be_flag: true, ..arg.clone() });
        }
        self.wraps(words, objection, |this| match shell {
            Language::Sh => this.run_posix_line(&line.text),
            _ => this.run_line(&line.text),
        })
    }

    fn refuse_tainted(&mut self, words: &[Arg], code: &Arg) {
        if code.tainted {
            self.note(words, Class::Dangerous, RUNS_TAINTED_CODE);
        }
    }

    /// A command that runs a line, and is not read-only whatever the line is.
    fn opaque_line(&mut self, words: &[Arg], line: &Arg) {
        self.refuse_tainted(words, line);
        self.wraps(words, Some("runs text as a command".into()), |this| this.run_line(&line.text));
    }

    /// A shell or interpreter that runs a file, or else its input.
    fn script_file(&mut self, words: &[Arg], file: Option<&Arg>, language: Language) {
        let file = file.filter(|file| !matches!(file.text.as_str(), "-" | "/dev/stdin" | "/dev/fd/0"));
        if let Some(file) = file {
            let tainted = file.tainted || self.downloads.contains(base_name(&file.text));
            self.refuse_tainted(words, &Arg { tainted, ..Arg::default() });
            return self.changes(words, "runs a script");
        }
        let input = self.input.clone();
        self.input.text = None;
        let text = input.text.filter(|text| self.spend(text.len()));
        let code = Arg { tainted: input.tainted, ..Arg::exact(text.as_deref().unwrap_or_default()) };
        // No words: no rule may cover a script that is not in them.
        if !code.text.is_empty() {
            self.note(&[], Class::Mutating, "input is run as a script");
        }
        self.running_input(|this| {
            if language == Language::Interpreter {
                this.changes(words, "runs its input");
                this.embedded(words, &code);
            } else {
                this.opaque_line(words, &code);
            }
        });
    }

    /// Looks for harm in code of another language, by reading its strings as shell lines.
    fn embedded(&mut self, words: &[Arg], code: &Arg) {
        self.refuse_tainted(words, code);
        let unparsed = self.unparsed;
        for line in languages::embedded_lines(&code.text) {
            self.shadow(|this| this.run_line(&line));
        }
        self.unparsed = unparsed;
        self.spend(0);
    }

    fn database(&mut self, program: &Program, words: &[Arg], arguments: &Arguments, objection: Option<String>) {
        let input = self.input.text.clone().filter(|text| self.spend(text.len()));
        let mut statements: Vec<&Arg> = arguments.values(&program.script).collect();
        if program.skip > 0 {
            statements.extend(arguments.operands.iter().skip(program.skip));
        }
        let all = joined(words);
        let texts = statements.iter().map(|statement| statement.text.as_str());
        if texts.chain(input.as_deref()).chain([all.text.as_str()]).any(languages::destroys_data) {
            return self.note(words, Class::Dangerous, "destroys a database or all of a table");
        }
        let queries = program.language == Some(Language::Sql)
            && (!statements.is_empty() || arguments.has(&program.lists))
            && statements.iter().all(|statement| !statement.guessed && languages::sql_only_reads(&statement.text));
        let objection = objection.or_else(|| (!queries).then(|| "may change a database".into()));
        if statements.is_empty() {
            self.running_input(|this| this.conclude(words, objection));
        } else {
            self.conclude(words, objection);
        }
    }
}

/// Whether the command prints nothing but the names of files.
fn lists_files(words: &[Arg]) -> bool {
    KNOWLEDGE.general.listers.iter().any(|(start, flags)| {
        let is_known = |arg: &Arg| !arg.may_be_flag && (!is_flag(&arg.text) || flags.has(&arg.text));
        start.begins(words.iter().map(|word| word.text.as_str())) && words.iter().skip(start.0.len()).all(is_known)
    })
}

fn flag_name(word: &str) -> &str {
    word.split('=').next().unwrap_or(word)
}

/// Roughly what a command prints that prints its operands.
fn printed(name: &str, args: &[Arg]) -> String {
    let own = |arg: &&Arg| is_flag(&arg.text) || (name == "printf" && arg.text.starts_with('%'));
    joined(args.get(args.iter().take_while(own).count()..).unwrap_or_default()).text.replace("\\n", "\n")
}
