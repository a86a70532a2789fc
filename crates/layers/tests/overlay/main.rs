//! The engine on real overlay mounts, privileged and rootless.

mod both_sides;
mod branches;
mod cases;
mod checks;
mod commits;
mod full_disk;
mod ignoring;
mod interrupted;
mod merging;
mod new_commits;
mod pages;
mod random;
mod repositories;
mod support;
