//! Scores the classifier on JSON Lines of `command` and `class` from stdin, and times its decisions. Nothing is run.

use std::collections::BTreeMap;
use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use sandboxd_approval::{Action, Call, Gate, Policy};
use sandboxd_protocol::approval::{Approval, Class, Mode};

#[derive(serde::Deserialize)]
struct Labelled {
    command: String,
    class: Class,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let gate = Gate::new(directory.path(), 0, drop);
    let ask = Policy::new(&Approval { mode: Some(Mode::Ask), ..Approval::default() })?;
    let (mut counts, mut decisions, mut admissions) = (BTreeMap::new(), Vec::new(), Vec::new());
    for line in std::io::stdin().lines() {
        let Labelled { command, class } = serde_json::from_str(&line?)?;
        let call = Call::new(None, "/workspace", Action::Line(&command));
        let start = Instant::now();
        let checked = gate.check(&ask, &call)?;
        decisions.push(start.elapsed());
        let start = Instant::now();
        drop(black_box(gate.admit(&Policy::default(), &call, None).await?));
        admissions.push(start.elapsed());
        *counts.entry((class, checked.class)).or_insert(0) += 1;
        if checked.class != class {
            println!("{class:?} as {:?}: {command:.200?}: {}", checked.class, checked.detail);
        }
    }
    counts.iter().for_each(|((label, class), count)| println!("labelled {label:?}, classified {class:?}: {count}"));
    for (name, mut times) in
        [("decision in mode ask", decisions), ("admission in mode off, with its log entry", admissions)]
    {
        let first = *times.first().ok_or("no lines were given")?;
        times.sort();
        let at = |percent: usize| times[(times.len() - 1) * percent / 100];
        println!("{name}: first {first:?}, median {:?}, 99th percentile {:?}, slowest {:?}", at(50), at(99), at(100));
    }
    Ok(())
}
