//! The engine on real overlay mounts, privileged and rootless.

mod cases;
mod interrupted;
mod random;
mod support;
