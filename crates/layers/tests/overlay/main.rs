//! The engine on real overlay mounts, privileged and rootless.

mod both_sides;
mod cases;
mod checks;
mod commits;
mod full_disk;
mod ignoring;
mod interrupted;
mod pages;
mod random;
mod support;
