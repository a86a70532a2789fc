//! Caches and named homes on real directories.

mod caches;
mod homes;
mod support;
