//! Wire types: files.
