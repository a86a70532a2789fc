//! Compiles the seccomp profiles to BPF, so that the daemon needs no libseccomp and starts no slower.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use serde::Deserialize;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Classic BPF's opcodes. The word that `LOAD` takes at offset 0 is the call's number.
const LOAD: u8 = 0x20;
const JUMP: u8 = 0x05;
const JUMP_IF_ABOVE: u8 = 0x25;
const RETURN: u8 = 0x06;

/// Seccomp's verdicts.
const ALLOW: u32 = 0x7fff_0000;
const ERRNO: u32 = 0x0005_0000;
const NOTIFY: u32 = 0x7fc0_0000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    extends: Option<String>,
    /// The calls that the extended profile's rules no longer refuse.
    #[serde(default)]
    lift: Vec<String>,
    allow: Option<Vec<String>>,
    recent: Vec<String>,
    refuse: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    errno: Errno,
    calls: Vec<String>,
    #[serde(default)]
    when: Vec<Test>,
}

/// These numbers are the same on every supported architecture.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Errno {
    /// The call succeeds, and does nothing.
    None = 0,
    Eperm = 1,
    Eacces = 13,
    Ebusy = 16,
    Erofs = 30,
    Enosys = 38,
    Eafnosupport = 97,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Test {
    arg: u32,
    mask: Option<u64>,
    #[serde(default)]
    any_of: Vec<u64>,
    #[serde(default)]
    none_of: Vec<u64>,
    #[serde(default)]
    any_bit: Vec<u64>,
    any_bit_but: Option<u64>,
}

fn main() -> Result<()> {
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    let target = std::env::var("CARGO_CFG_TARGET_ARCH")?;
    let mut known = [("x86_64", ScmpArch::X8664), ("aarch64", ScmpArch::Aarch64)];
    if known.iter().all(|(name, _)| *name != target) {
        return Err(format!("the seccomp profile is written for x86_64 and aarch64, not {target}").into());
    }
    // Each build shows that the profiles compile for both. The target's is written last, and so is the one that stays.
    known.sort_by_key(|(name, _)| *name == target);
    let names = [
        "seccomp",
        "seccomp-nested",
        "seccomp-reaper",
        "seccomp-reader",
        "seccomp-terminal",
        "seccomp-proxy",
        "seccomp-registry",
        "seccomp-store",
        "seccomp-system",
        "seccomp-one-id",
    ];
    known.iter().try_for_each(|(_, arch)| names.iter().try_for_each(|name| build(name, *arch, &out)))?;
    let notifying = notify_instead_of_refusing(&fs::read(out.join("seccomp-reaper.bpf"))?);
    Ok(fs::write(out.join("seccomp-reaper-notified.bpf"), notifying)?)
}

fn build(name: &str, arch: ScmpArch, out: &Path) -> Result<()> {
    let output = out.join(format!("{name}.bpf"));
    let program = compile(&read(name)?, arch, &output)?;
    Ok(fs::write(output, program)?)
}

/// A profile, with all that it takes from the one that it extends.
fn read(name: &str) -> Result<Profile> {
    let source = format!("../profiles/{name}.toml");
    println!("cargo::rerun-if-changed={source}");
    let mut profile: Profile = toml::from_str(&fs::read_to_string(&source)?)?;
    if let Some(mut base) = profile.extends.as_deref().map(read).transpose()? {
        base.refuse.iter_mut().for_each(|rule| rule.calls.retain(|call| !profile.lift.contains(call)));
        profile.allow.get_or_insert_default().extend(base.allow.ok_or("only an allow-list can be extended")?);
        profile.recent.extend(base.recent);
        profile.refuse.extend(base.refuse);
    }
    Ok(profile)
}

/// One libseccomp filter cannot allow a call except for some arguments, and loading two would cost twice. So the rules
/// on arguments are one program, and what it lets through goes on to a table of verdicts by number.
fn compile(profile: &Profile, arch: ScmpArch, scratch: &Path) -> Result<Vec<u8>> {
    let (mut refusals, mut verdicts) = (filter(ScmpAction::Allow, arch)?, BTreeMap::new());
    for call in calls(profile.allow.as_deref().unwrap_or_default(), profile)? {
        verdicts.extend(number(call, arch)?.map(|number| (number, ALLOW)));
    }
    for rule in &profile.refuse {
        for call in calls(&rule.calls, profile)? {
            if rule.when.is_empty() && profile.allow.is_some() {
                verdicts.extend(number(call, arch)?.map(|number| (number, ERRNO | rule.errno as u32)));
                continue;
            }
            for tests in combinations(&rule.when) {
                refusals.add_rule_conditional(ScmpAction::Errno(rule.errno as i32), call, &tests)?;
            }
        }
    }
    let mut program = export(&refusals, scratch)?;
    if profile.allow.is_some() {
        jump_to_end_instead_of_allowing(&mut program);
        program.extend(table(&verdicts)?.concat());
    }
    Ok(program)
}

/// `None` for a call that this architecture does not have.
fn number(call: ScmpSyscall, arch: ScmpArch) -> Result<Option<u32>> {
    Ok(u32::try_from(i32::from(ScmpSyscall::from_name_by_arch(&call.get_name()?, arch)?)).ok())
}

/// A program that returns each number's verdict, and `ENOSYS` for any other.
///
/// The kernel takes over a microsecond to load an instruction, so it has one for each run of numbers, where libseccomp
/// would have one for each number. The kernel also runs it for every number as it loads it, so it is a binary search.
fn table(verdicts: &BTreeMap<u32, u32>) -> Result<Vec<[u8; 8]>> {
    let verdict = |number| verdicts.get(&number).copied().unwrap_or(ERRNO | Errno::Enosys as u32);
    let last = *verdicts.keys().max().ok_or("no call is allowed")?;
    let ends = (0..=last).filter(|number| verdict(*number) != verdict(number + 1)).chain([u32::MAX]);
    let runs = Vec::from_iter(ends.map(|end| (end, verdict(end))));
    let returns = Vec::from_iter(BTreeSet::from_iter(runs.iter().map(|(_, verdict)| *verdict)));
    let mut program = vec![instruction(LOAD, [0, 0], 0)];
    search(&runs, 0, &returns, &mut program)?;
    program.extend(returns.into_iter().map(|verdict| instruction(RETURN, [0, 0], verdict)));
    Ok(program)
}

/// Adds one comparison for each of `runs` but the last. A run is its last number and its verdict. After these
/// instructions come `later` others, and then one for each of `returns`.
fn search(runs: &[(u32, u32)], later: usize, returns: &[u32], program: &mut Vec<[u8; 8]>) -> Result<()> {
    let (low, high) = runs.split_at(runs.len() / 2);
    let Some((end, _)) = low.last() else { return Ok(()) };
    let distance = |half: &[(u32, u32)], to_its_search: usize| {
        let to_return = |verdict| runs.len() - 2 + later + returns.partition_point(|known| known < verdict);
        u8::try_from(if let [(_, verdict)] = half { to_return(verdict) } else { to_its_search })
    };
    program.push(instruction(JUMP_IF_ABOVE, [distance(high, low.len() - 1)?, distance(low, 0)?], *end));
    search(low, high.len() - 1 + later, returns, program)?;
    search(high, later, returns, program)
}

/// A 16-bit opcode, how far to jump if true and if false, and a 32-bit operand, little-endian.
fn instruction(opcode: u8, [if_true, if_false]: [u8; 2], operand: u32) -> [u8; 8] {
    let [a, b, c, d] = operand.to_le_bytes();
    [opcode, 0, if_true, if_false, a, b, c, d]
}

fn filter(default: ScmpAction, arch: ScmpArch) -> Result<ScmpFilterContext> {
    let mut filter = ScmpFilterContext::new(default)?;
    if arch != ScmpArch::native() {
        filter.add_arch(arch)?.remove_arch(ScmpArch::Native)?;
    }
    filter.set_act_badarch(ScmpAction::KillProcess)?;
    Ok(filter)
}

fn calls(names: &[String], profile: &Profile) -> Result<Vec<ScmpSyscall>> {
    let mut calls = Vec::new();
    for name in names {
        match ScmpSyscall::from_name(name) {
            Ok(call) => calls.push(call),
            Err(_) if profile.recent.contains(name) => {}
            Err(_) => return Err(format!("libseccomp knows no system call `{name}`; it must be 2.5.4 or later").into()),
        }
    }
    Ok(calls)
}

/// Every way to satisfy all of `tests`, each as comparisons that libseccomp can make in one rule.
fn combinations(tests: &[Test]) -> Vec<Vec<ScmpArgCompare>> {
    tests.iter().fold(vec![Vec::new()], |so_far, test| {
        let ways = alternatives(test);
        so_far.iter().flat_map(|start| ways.iter().map(|way| [start.as_slice(), &[*way]].concat())).collect()
    })
}

fn alternatives(test: &Test) -> Vec<ScmpArgCompare> {
    let compare = |op, value| ScmpArgCompare::new(test.arg, op, value);
    // The kernel ignores the high half of an `int`, so a refusal must too.
    let masked = ScmpCompareOp::MaskedEqual(test.mask.unwrap_or(u32::MAX.into()));
    let mut ways: Vec<_> = test.any_of.iter().map(|&value| compare(masked, value)).collect();
    let others = (0..u64::BITS).map(|bit| 1 << bit).filter(|bit| test.any_bit_but.is_some_and(|but| but & bit == 0));
    ways.extend(test.any_bit.iter().copied().chain(others).map(|bit| compare(ScmpCompareOp::MaskedEqual(bit), bit)));
    if let Some(&largest) = test.none_of.iter().max() {
        // libseccomp takes one comparison for each argument, so each way out of the list is a rule of its own: a value
        // that is too large, or one that has the high bits of a listed value and then a bit that none of those has.
        let bits = u64::BITS - largest.leading_zeros();
        let prefixes = test.none_of.iter().flat_map(|value| (0..bits).map(move |bit| (bit, (value >> bit) ^ 1)));
        let unlisted = prefixes.filter(|(bit, prefix)| test.none_of.iter().all(|value| value >> bit != *prefix));
        let unlisted = BTreeSet::from_iter(unlisted.filter(|(bit, prefix)| prefix << bit < largest));
        ways.extend(
            unlisted.iter().map(|(bit, prefix)| compare(ScmpCompareOp::MaskedEqual(u64::MAX << bit), prefix << bit)),
        );
        ways.push(compare(ScmpCompareOp::Greater, largest));
    }
    assert!(!ways.is_empty(), "a test of argument {} can never hold", test.arg);
    ways
}

/// libseccomp 2.5 exports to a descriptor only.
fn export(filter: &ScmpFilterContext, scratch: &Path) -> Result<Vec<u8>> {
    filter.export_bpf(File::create(scratch)?)?;
    Ok(fs::read(scratch)?)
}

fn jump_to_end_instead_of_allowing(program: &mut [u8]) {
    for (after, step) in program.chunks_exact_mut(8).rev().enumerate() {
        if step == instruction(RETURN, [0, 0], ALLOW) {
            step.copy_from_slice(&instruction(JUMP, [0, 0], after as u32));
        }
    }
}

/// libseccomp would take this verdict only if the kernel of the machine that builds has it.
fn notify_instead_of_refusing(program: &[u8]) -> Vec<u8> {
    let refusals = [Errno::Eperm, Errno::Enosys].map(|errno| instruction(RETURN, [0, 0], ERRNO | errno as u32));
    let (steps, notify) = (program.as_chunks().0.iter(), instruction(RETURN, [0, 0], NOTIFY));
    steps.flat_map(|step| if refusals.contains(step) { notify } else { *step }).collect()
}
