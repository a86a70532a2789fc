//! A user's images: the store, and the confined helper that unpacks layers into it.

/// Runs as a store helper.
pub fn run(helper: sandbox_core::helper::Unconfined<'_>) -> std::io::Result<()> {
    helper.confine().map(drop)
}
