//! A seccomp profile, and its meaning as the comments in `profiles/seccomp.toml` define it. No BPF is involved.

use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS};
use libseccomp::ScmpSyscall;
use serde::Deserialize;

use crate::bpf::Call;

/// The kernel's `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
pub const NATIVE_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xC000_003E } else { 0xC000_00B7 };

/// On x86-64, a call with this bit in its number belongs to the x32 ABI.
pub const X32_BIT: u32 = 0x4000_0000;

pub struct Profile {
    /// `None` allows every call that no rule refuses.
    pub allow: Option<Vec<u32>>,
    pub refuse: Vec<Rule>,
}

pub struct Rule {
    pub errno: i32,
    pub calls: Vec<u32>,
    pub when: Vec<Condition>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    pub arg: usize,
    pub mask: Option<u64>,
    #[serde(default)]
    pub any_of: Vec<u64>,
    #[serde(default)]
    pub none_of: Vec<u64>,
    #[serde(default)]
    pub any_bit: Vec<u64>,
    pub any_bit_but: Option<u64>,
}

impl Profile {
    pub fn read(name: &str) -> Self {
        let text = std::fs::read_to_string(format!("../profiles/{name}.toml")).unwrap();
        let file: toml::Table = toml::from_str(&text).unwrap();
        let recent = file["recent"].as_array().unwrap();
        // A call that this architecture lacks has a negative number.
        let number = |name: &toml::Value| match ScmpSyscall::from_name(name.as_str().unwrap()) {
            Err(_) if recent.contains(name) => None,
            call => u32::try_from(i32::from(call.unwrap())).ok(),
        };
        let numbers = |names: &toml::Value| names.as_array().unwrap().iter().filter_map(number).collect();
        let rule = |rule: &toml::Value| Rule {
            errno: errno(rule["errno"].as_str().unwrap()),
            calls: numbers(&rule["calls"]),
            when: rule.get("when").map_or_else(Vec::new, |when| when.clone().try_into().unwrap()),
        };
        let own = Self {
            allow: file.get("allow").map(numbers),
            refuse: file["refuse"].as_array().unwrap().iter().map(rule).collect(),
        };
        let Some(base) = file.get("extends").map(|base| Self::read(base.as_str().unwrap())) else { return own };
        let lifted: Vec<u32> = numbers(&file["lift"]);
        let kept =
            |rule: Rule| Rule { calls: rule.calls.into_iter().filter(|it| !lifted.contains(it)).collect(), ..rule };
        Self {
            allow: Some([base.allow.unwrap(), own.allow.unwrap()].concat()),
            refuse: base.refuse.into_iter().map(kept).chain(own.refuse).collect(),
        }
    }

    pub fn verdict(&self, call: &Call) -> u32 {
        // The number -1 is not x32's: a tracer sets it to skip a call.
        let is_x32 = cfg!(target_arch = "x86_64") && (X32_BIT..u32::MAX).contains(&call.number);
        if call.arch != NATIVE_ARCH || is_x32 {
            return SECCOMP_RET_KILL_PROCESS;
        }
        let refusal = self.rules_for(call.number).find(|rule| rule.when.iter().all(|condition| condition.holds(call)));
        match (refusal, &self.allow) {
            (Some(rule), _) => SECCOMP_RET_ERRNO | rule.errno as u32,
            (None, Some(allowed)) if !allowed.contains(&call.number) => SECCOMP_RET_ERRNO | libc::ENOSYS as u32,
            (None, _) => SECCOMP_RET_ALLOW,
        }
    }

    pub fn rules_for(&self, number: u32) -> impl Iterator<Item = &Rule> {
        self.refuse.iter().filter(move |rule| rule.calls.contains(&number))
    }
}

impl Condition {
    /// The bits of the argument that `any_of` compares.
    pub fn compared_bits(&self) -> u64 {
        self.mask.unwrap_or(u64::MAX) & u64::from(u32::MAX)
    }

    fn holds(&self, call: &Call) -> bool {
        let value = call.args[self.arg];
        self.any_of.contains(&(value & self.compared_bits()))
            || self.any_bit.iter().any(|bit| value & bit != 0)
            || self.any_bit_but.is_some_and(|but| value & !but != 0)
            || !(self.none_of.is_empty() || self.none_of.contains(&value))
    }
}

fn errno(name: &str) -> i32 {
    match name {
        "EACCES" => libc::EACCES,
        "EAFNOSUPPORT" => libc::EAFNOSUPPORT,
        "EBUSY" => libc::EBUSY,
        "ENOSYS" => libc::ENOSYS,
        "NONE" => 0,
        "EPERM" => libc::EPERM,
        "EROFS" => libc::EROFS,
        _ => panic!("unknown errno {name}; add it here"),
    }
}
