//! The paths that a running sandbox has, which grow when it is widened.

use std::sync::Arc;

use parking_lot::Mutex;
use sandboxd_policy::widen::Paths;
use sandboxd_policy::{Policy, View};

pub struct CurrentPaths(Mutex<Arc<Paths>>);

impl CurrentPaths {
    pub fn new(policy: &Policy) -> Self {
        Self(Mutex::new(policy.paths.clone()))
    }

    pub fn get(&self) -> Arc<Paths> {
        self.0.lock().clone()
    }

    pub fn set(&self, paths: Arc<Paths>) {
        *self.0.lock() = paths;
    }

    pub fn view(&self) -> Arc<View> {
        self.0.lock().view.clone()
    }
}
