//! A command inherits from `sbx` what it would from its shell, or `sbx` says what it does not.
