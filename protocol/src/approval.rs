//! Wire types: approval.
