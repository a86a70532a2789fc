//! What every reader of a program's output needs: a bounded buffer, and a scanner for escape sequences. No I/O.

mod head_tail;
pub mod limits;
mod scanner;

pub use self::head_tail::HeadTail;
pub use self::scanner::{Scanner, Token};
