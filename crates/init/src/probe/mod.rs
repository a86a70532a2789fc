//! Tells from `/proc` what the processes on a terminal are waiting for.
//!
//! The processes are hostile. A probe only reads `/proc`: it never stops or traces a process, opens none of their
//! files, and says that it cannot tell when it would take too long.

mod inspect;
mod job;
mod leader;
mod need;

pub use self::job::InputWait;
pub(crate) use self::job::input_wait;
pub(crate) use self::leader::leader;
pub use self::leader::{Leader, Reading};
pub(crate) use self::need::input_need;
pub use self::need::{Doubt, InputNeed};
