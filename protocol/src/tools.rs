//! The tools for a model.

pub const METHODS: &[crate::method::Description] = &[];
