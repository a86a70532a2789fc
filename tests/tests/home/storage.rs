//! Caches and named homes last, within their bounds.
