//! Compiles the seccomp profiles to BPF, so that the daemon needs no libseccomp and starts no slower.

use std::error::Error;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use serde::Deserialize;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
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
    Eperm = 1,
    Eacces = 13,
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
}

fn main() -> Result<()> {
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    let arch = match std::env::var("CARGO_CFG_TARGET_ARCH")?.as_str() {
        "x86_64" => ScmpArch::X8664,
        "aarch64" => ScmpArch::Aarch64,
        other => return Err(format!("the seccomp profile is written for x86_64 and aarch64, not {other}").into()),
    };
    ["seccomp", "seccomp-reader"].iter().try_for_each(|name| build(name, arch, &out))
}

fn build(name: &str, arch: ScmpArch, out: &Path) -> Result<()> {
    let source = format!("../profiles/{name}.toml");
    println!("cargo::rerun-if-changed={source}");
    let profile = toml::from_str(&fs::read_to_string(&source)?)?;
    let output = out.join(format!("{name}.bpf"));
    let program = compile(&profile, arch, &output)?;
    Ok(fs::write(output, program)?)
}

/// One libseccomp filter cannot allow a call except for some arguments, and loading two would cost twice.
/// So the refusals are one program and the allow-list another, joined here.
fn compile(profile: &Profile, arch: ScmpArch, scratch: &Path) -> Result<Vec<u8>> {
    let mut refusals = filter(ScmpAction::Allow, arch)?;
    for rule in &profile.refuse {
        for call in calls(&rule.calls, profile)? {
            for tests in combinations(&rule.when) {
                refusals.add_rule_conditional(ScmpAction::Errno(rule.errno as i32), call, &tests)?;
            }
        }
    }
    let mut program = export(&refusals, scratch)?;
    if let Some(allow) = &profile.allow {
        let mut allowed = filter(ScmpAction::Errno(Errno::Enosys as i32), arch)?;
        for call in calls(allow, profile)? {
            allowed.add_rule(ScmpAction::Allow, call)?;
        }
        jump_to_end_instead_of_allowing(&mut program);
        program.extend(export(&allowed, scratch)?);
    }
    Ok(program)
}

fn filter(default: ScmpAction, arch: ScmpArch) -> Result<ScmpFilterContext> {
    let mut filter = ScmpFilterContext::new(default)?;
    if arch != ScmpArch::native() {
        filter.add_arch(arch)?.remove_arch(ScmpArch::Native)?;
    }
    // Level 2 is a binary search in place of a list.
    filter.set_act_badarch(ScmpAction::KillProcess)?.set_ctl_optimize(2)?;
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
    ways.extend(test.any_bit.iter().map(|&bit| compare(ScmpCompareOp::MaskedEqual(bit), bit)));
    if let Some(&largest) = test.none_of.iter().max() {
        let gaps = (0..largest).filter(|value| !test.none_of.contains(value));
        ways.extend(gaps.map(|value| compare(ScmpCompareOp::Equal, value)));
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
    // An instruction is a 16-bit opcode, two jump offsets and a 32-bit operand, little-endian.
    const RETURN_ALLOW: [u8; 8] = [0x06, 0, 0, 0, 0, 0, 0xff, 0x7f];
    const JUMP: [u8; 4] = [0x05, 0, 0, 0];
    for (after, instruction) in program.chunks_exact_mut(8).rev().enumerate() {
        if instruction == RETURN_ALLOW {
            instruction[..4].copy_from_slice(&JUMP);
            instruction[4..].copy_from_slice(&(after as u32).to_le_bytes());
        }
    }
}
