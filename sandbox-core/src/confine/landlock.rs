//! Landlock: the file rules once more, as a wall that does not depend on the mounts.

use std::os::fd::AsFd;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope, make_bitflags,
};
use sandboxd_protocol::spec::Need;
use sandboxd_protocol::{Error, Result};

/// What is allowed beneath a path. Rights add up on the way down, so a rule cannot narrow one above it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rights {
    /// Directory listings only.
    List,
    Read,
    /// Everything but making devices.
    Write,
    /// As `Write`, but from ABI 9 no socket there can be connected to that was bound outside the sandbox. A read-only
    /// grant beneath a private directory would otherwise inherit that right.
    Private,
    /// As `Private`, but nothing there can be executed.
    Data,
    /// As `Data`, and making an overlay's whiteouts, which are character devices. A real one takes a capability.
    Layers,
    /// Reading and writing what exists.
    Use,
}

impl Rights {
    /// Whether a rule with `other` would add nothing beneath a rule with these.
    pub fn includes(self, other: Self) -> bool {
        let abi = ABI::from(NEWEST as i32);
        accesses(self, abi).contains(accesses(other, abi))
    }
}

/// Without `REFER`, from ABI 2, no file could move between directories.
const OLDEST: u32 = 2;
/// The newest whose rights are sorted into [`Rights`] here.
const NEWEST: u32 = 9;

/// The ABI to use, or `None` if Landlock is missing and optional.
pub fn usable_abi(need: Need) -> Result<Option<u32>> {
    let cause = match crate::sys::landlock_abi() {
        Ok(abi) if abi >= OLDEST => return Ok(Some(abi.min(NEWEST))),
        Ok(_) => "is too old in this kernel; use Linux 5.19 or later",
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            "is turned off; add `landlock` to the lsm= list on the kernel's command line"
        }
        Err(_) => "is not in this kernel, or a container's filter blocks it; use Linux 5.19 or later with Landlock",
    };
    match need {
        Need::Optional => Ok(None),
        Need::Required => Err(Error::unsupported(format!(
            "Landlock {cause}, or go without it with `[layers] landlock = \"optional\"` in a profile"
        ))),
    }
}

/// Allows this process and its children `rules` and nothing else. From ABI 6 it also keeps their signals
/// and abstract sockets among themselves.
pub fn restrict(abi: u32, rules: impl IntoIterator<Item = (impl AsFd, Rights)>) -> Result<()> {
    check(enforce(ABI::from(abi as i32), rules))
}

/// As [`restrict`], but leaves files alone: a process that has any file rule cannot mount. Before ABI 6 it does nothing.
pub fn restrict_scopes(abi: u32) -> Result<()> {
    let scopes = Scope::from_all(ABI::from(abi as i32));
    let enforce = || Ok(strict_ruleset().scope(scopes)?.create()?.restrict_self()?.ruleset);
    if scopes.is_empty() { Ok(()) } else { check(enforce()) }
}

/// The crate's default is to go on silently without what the kernel lacks.
fn strict_ruleset() -> Ruleset {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement)
}

fn check(result: Result<RulesetStatus, RulesetError>) -> Result<()> {
    match result {
        Ok(RulesetStatus::FullyEnforced) => Ok(()),
        Ok(status) => Err(Error::unsupported(format!("apply Landlock: {status:?}"))),
        Err(cause) => Err(Error::unsupported(format!("apply Landlock: {cause}"))),
    }
}

fn enforce(abi: ABI, rules: impl IntoIterator<Item = (impl AsFd, Rights)>) -> Result<RulesetStatus, RulesetError> {
    let mut ruleset = strict_ruleset().handle_access(AccessFs::from_all(abi))?;
    if !Scope::from_all(abi).is_empty() {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    // The caller has set `no_new_privs` where it is wanted. Without that or `CAP_SYS_ADMIN`, the kernel refuses.
    let mut ruleset = ruleset.create()?.no_new_privs(false);
    for (path, rights) in rules {
        let is_file = rustix::fs::fstat(&path).is_ok_and(|stat| stat.st_mode & libc::S_IFMT != libc::S_IFDIR);
        let possible = if is_file { AccessFs::from_file(abi) } else { AccessFs::from_all(abi) };
        ruleset = ruleset.add_rule(PathBeneath::new(path, accesses(rights, abi) & possible))?;
    }
    Ok(ruleset.restrict_self()?.ruleset)
}

fn accesses(rights: Rights, abi: ABI) -> BitFlags<AccessFs> {
    let write = AccessFs::from_all(abi) & !make_bitflags!(AccessFs::{MakeChar | MakeBlock | IoctlDev});
    match rights {
        Rights::List => AccessFs::ReadDir.into(),
        Rights::Read => AccessFs::from_read(abi),
        Rights::Write => write,
        Rights::Private => write & !AccessFs::ResolveUnix,
        Rights::Data => write & !make_bitflags!(AccessFs::{ResolveUnix | Execute}),
        Rights::Layers => accesses(Rights::Data, abi) | AccessFs::MakeChar,
        Rights::Use => make_bitflags!(AccessFs::{ReadFile | ReadDir | WriteFile | Truncate | IoctlDev}),
    }
}
