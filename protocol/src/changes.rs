//! Wire types: changes.
