//! What hints are made from. A thread that hangs keeps this, and not the sandbox.

use std::path::PathBuf;
use std::sync::Arc;

use sandboxd_policy::View;
use sandboxd_protocol::sandboxes::Enforced;

pub struct Rules {
    pub view: Arc<View>,
    pub enforced: Enforced,
    /// The caller's `PATH`.
    pub search_path: Option<String>,
    pub state_dir: PathBuf,
}
