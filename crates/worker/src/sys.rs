//! The calls that the worker needs and no safe library offers, one wrapper each.

/// Keeps this thread from preempting another when it wakes, so that more has gathered in its pipe by the time it runs.
/// A scheduling policy that somebody chose is left alone.
pub fn schedule_as_batch() {
    // SAFETY: it touches no memory.
    if unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER {
        // SAFETY: all zeros is a valid `sched_param`, with the only priority that this policy has.
        let parameters: libc::sched_param = unsafe { std::mem::zeroed() };
        // SAFETY: it only reads `parameters`, which outlives the call.
        unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &parameters) };
    }
}
