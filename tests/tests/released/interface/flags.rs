//! The released subcommands and flags of a program. `sbx` and `sandboxd` include this file in their unit tests, since
//! only their parsers know the hidden ones. Each must have its parser at `crate::Cli`.

#[path = "../frozen.rs"]
mod frozen;

use clap::{Arg, ArgAction, Command, CommandFactory};

use self::frozen::Names;

#[test]
fn every_released_flag_is_kept() {
    frozen::check_names(&list_name(), &today());
}

#[test]
#[ignore = "`cargo xtask freeze` runs it"]
fn freeze_flags() {
    frozen::write_names(&list_name(), &today());
}

fn list_name() -> String {
    format!("flags-{}.txt", crate::Cli::command().get_name())
}

fn today() -> Names {
    let (mut program, mut names) = (crate::Cli::command(), Names::new());
    program.build();
    add_command(&mut names, program.get_name(), &program);
    names
}

fn add_command(names: &mut Names, words: &str, command: &Command) {
    names.insert(words.to_owned());
    names.extend(command.is_subcommand_required_set().then(|| format!("{words}: requires a subcommand")));
    for argument in command.get_arguments() {
        let spellings = spellings(argument);
        names.extend(argument.is_required_set().then(|| format!("{words}: requires {}", spellings[0])));
        for spelling in &spellings {
            names.extend(facts(argument).iter().map(|fact| format!("{words} {spelling}: {fact}")));
        }
        // A short flag must not come to stand for another long one.
        if let (Some(short), Some(_)) = (argument.get_short(), argument.get_long()) {
            let longs = spellings.iter().filter(|spelling| spelling.starts_with("--"));
            names.extend(longs.map(|long| format!("{words} -{short}: is {long}")));
        }
    }
    for subcommand in command.get_subcommands().filter(|subcommand| subcommand.get_name() != "help") {
        for name in subcommand.get_all_aliases().chain([subcommand.get_name()]) {
            add_command(names, &format!("{words} {name}"), subcommand);
        }
    }
}

/// A positional argument is spelt as its place, such as `<1>`.
fn spellings(argument: &Arg) -> Vec<String> {
    let longs = argument.get_long().into_iter().chain(argument.get_all_aliases().unwrap_or_default());
    let shorts = argument.get_short().into_iter().chain(argument.get_all_short_aliases().unwrap_or_default());
    let flags = longs.map(|long| format!("--{long}")).chain(shorts.map(|short| format!("-{short}")));
    flags.chain(argument.get_index().map(|place| format!("<{place}>"))).collect()
}

fn facts(argument: &Arg) -> Vec<String> {
    let count = argument.get_num_args().unwrap();
    let value = match (count.min_values(), count.max_values()) {
        (_, 0) => "takes no value",
        (0, _) if !argument.is_positional() => "may take a value",
        _ => "takes a value",
    };
    let mut facts = vec![value.to_owned()];
    facts.extend(matches!(argument.get_action(), ArgAction::Append | ArgAction::Count).then(|| "repeats".to_owned()));
    facts.extend(argument.get_value_delimiter().map(|delimiter| format!("splits at `{delimiter}`")));
    facts.extend(argument.get_env().map(|variable| format!("reads ${}", variable.display())));
    for choice in argument.get_possible_values() {
        facts.extend(choice.get_name_and_aliases().map(|name| format!("accepts {name}")));
    }
    facts
}
