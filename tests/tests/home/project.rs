//! The profile that `sbx` takes when none is named, and trust in a project's `sbx.toml`.
