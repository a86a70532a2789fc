//! Terminals, through a real daemon.

/// These need only bash, dash and coreutils.
mod basic {
    mod cli;
    mod expect;
    mod harness;
    mod life;
    mod manual;
    mod people;
    mod screen;
    mod shell;
}
mod lab;
mod person;
mod programs;
