//! The processes beneath a process, read from `/proc`.

use std::collections::HashMap;

use anyhow::{Context, Result};

#[derive(Debug, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub parent: u32,
}

/// The children of `ancestor`, their children and so on, without zombies. A parent comes before its children.
pub fn descendants(ancestor: u32) -> Result<Vec<Process>> {
    let mut children: HashMap<u32, Vec<Process>> = HashMap::new();
    for entry in std::fs::read_dir("/proc").context("list /proc")?.flatten() {
        let stat = std::fs::read(entry.path().join("stat")).unwrap_or_default();
        if let Some(process) = parse(&String::from_utf8_lossy(&stat)) {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let (mut found, mut parents) = (Vec::new(), vec![ancestor]);
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            parents.push(child.pid);
            found.push(child);
        }
    }
    Ok(found)
}

fn parse(stat: &str) -> Option<Process> {
    let (pid, rest) = stat.split_once(" (")?;
    let (name, rest) = rest.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    Some(Process { pid: pid.parse().ok()?, name: name.to_owned(), parent: fields.next()?.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_can_look_like_other_fields() {
        assert_eq!(parse("7 (a) S 9 (b) R 3 7 7"), Some(Process { pid: 7, name: "a) S 9 (b".into(), parent: 3 }));
        assert_eq!(parse("7 (sh) Z 3 7 7"), None);
    }
}
