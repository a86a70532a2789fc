//! The calls that init needs and no safe library offers, one wrapper each.

use std::io;

use nix::sys::signal::SigSet;
use rustix::process::Pid;

/// Sends any signal, real-time ones too, to a process group.
pub fn signal_group(group: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: it touches no memory.
    Ok(nix::Error::result(unsafe { libc::killpg(group.as_raw_nonzero().get(), signal) }).map(drop)?)
}

/// Every signal, with the two that glibc leaves out of `sigfillset` and would leave ignored in a command.
pub fn every_signal() -> SigSet {
    // SAFETY: a `sigset_t` is an array of integers, in which every bit pattern is a valid set.
    let set = unsafe { std::mem::transmute::<[u8; size_of::<libc::sigset_t>()], libc::sigset_t>([0xff; _]) };
    // SAFETY: the set is initialised.
    unsafe { SigSet::from_sigset_t_unchecked(set) }
}

/// Takes the read-only parts of this program and its libraries out of its resident set. They come back on use.
pub fn unmap_code_pages() {
    extern "C" fn unmap(object: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> libc::c_int {
        // SAFETY: `dl_iterate_phdr` passes a description that is valid until this returns.
        let object = unsafe { &*object };
        // SAFETY: that description counts the program headers, which stay mapped as long as the object does.
        let segments = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        let page = rustix::param::page_size();
        for segment in segments.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
            let start = (object.dlpi_addr + segment.p_vaddr) as usize;
            let (first, end) = (start.next_multiple_of(page), (start + segment.p_filesz as usize) / page * page);
            // SAFETY: these whole pages of a read-only segment were never written to, so the file has the same bytes.
            unsafe { libc::madvise(first as *mut _, end.saturating_sub(first), libc::MADV_DONTNEED) };
        }
        0
    }
    // SAFETY: the callback does not unwind, and ignores its data pointer.
    unsafe { libc::dl_iterate_phdr(Some(unmap), std::ptr::null_mut()) };
}
