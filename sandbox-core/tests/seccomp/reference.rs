//! A profile as libseccomp alone compiles it: one filter for the refusals, and one for the allow-list.

use std::io::Read;

use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};

use crate::bpf::{self, Call, Instruction};
use crate::profile::{Condition, Profile};

pub struct Reference {
    refusals: Vec<Instruction>,
    allow_list: Option<Vec<Instruction>>,
}

impl Reference {
    pub fn compile(profile: &Profile) -> Self {
        let mut refusals = filter(ScmpAction::Allow);
        for rule in &profile.refuse {
            for comparisons in conjunctions(&rule.when) {
                for call in rule.calls.iter().map(syscall) {
                    refusals.add_rule_conditional(ScmpAction::Errno(rule.errno), call, &comparisons).unwrap();
                }
            }
        }
        let allow_list = profile.allow.as_ref().map(|calls| {
            let mut allow_list = filter(ScmpAction::Errno(libc::ENOSYS));
            for call in calls.iter().map(syscall) {
                allow_list.add_rule(ScmpAction::Allow, call).unwrap();
            }
            export(&allow_list)
        });
        Self { refusals: export(&refusals), allow_list }
    }

    /// A call must pass the refusals, and then be in the allow-list.
    pub fn verdict(&self, call: &Call) -> u32 {
        match (bpf::run(&self.refusals, call), &self.allow_list) {
            (libc::SECCOMP_RET_ALLOW, Some(allow_list)) => bpf::run(allow_list, call),
            (verdict, _) => verdict,
        }
    }
}

fn syscall(number: &u32) -> ScmpSyscall {
    ScmpSyscall::from(*number as i32)
}

fn filter(default: ScmpAction) -> ScmpFilterContext {
    let mut filter = ScmpFilterContext::new(default).unwrap();
    filter.set_act_badarch(ScmpAction::KillProcess).unwrap();
    filter
}

/// A program has at most 32 KiB, which fits in a pipe.
fn export(filter: &ScmpFilterContext) -> Vec<Instruction> {
    let (mut reader, writer) = std::io::pipe().unwrap();
    filter.export_bpf(writer).unwrap();
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bpf::decode(&bytes)
}

/// A libseccomp rule has one comparison for each argument, so each choice of comparisons becomes a rule.
fn conjunctions(conditions: &[Condition]) -> Vec<Vec<ScmpArgCompare>> {
    let Some((first, rest)) = conditions.split_first() else { return vec![Vec::new()] };
    let mut all = Vec::new();
    for comparison in comparisons(first) {
        all.extend(conjunctions(rest).into_iter().map(|others| [vec![comparison], others].concat()));
    }
    all
}

/// The condition holds if any of these does.
fn comparisons(condition: &Condition) -> Vec<ScmpArgCompare> {
    let mut masked: Vec<_> = condition.any_of.iter().map(|value| (condition.compared_bits(), *value)).collect();
    masked.extend(condition.any_bit.iter().map(|bit| (*bit, *bit)));
    if let Some(but) = condition.any_bit_but {
        masked.extend((0..u64::BITS).filter(|bit| but >> bit & 1 == 0).map(|bit| (1 << bit, 1 << bit)));
    }
    if !condition.none_of.is_empty() {
        masked.extend(blocks_without(&condition.none_of, 0, 0));
    }
    let compare = |(mask, value)| ScmpArgCompare::new(condition.arg as u32, ScmpCompareOp::MaskedEqual(mask), value);
    masked.into_iter().map(compare).collect()
}

/// Halves the block of values with `value & mask == prefix` until each part has none of `listed`. Returns those parts.
fn blocks_without(listed: &[u64], mask: u64, prefix: u64) -> Vec<(u64, u64)> {
    if listed.iter().all(|value| value & mask != prefix) {
        return vec![(mask, prefix)];
    }
    let Some(bit) = (1_u64 << 63).checked_shr(mask.leading_ones()) else { return Vec::new() };
    [prefix, prefix | bit].into_iter().flat_map(|half| blocks_without(listed, mask | bit, half)).collect()
}
