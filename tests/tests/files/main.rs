//! The file methods, `sbx cp` and copy-on-write, through a real daemon.

mod copy;
mod keeping;
mod methods;
mod random;
mod review;
mod stored;
mod support;
