//! Wire types: terminals.
