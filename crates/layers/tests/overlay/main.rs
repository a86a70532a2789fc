//! The engine on real overlay mounts, privileged and rootless.

mod both_sides;
mod cases;
mod commits;
mod full_disk;
mod ignoring;
mod interrupted;
mod random;
mod support;
