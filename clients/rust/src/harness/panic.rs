//! Turns a client's error into the panic that fails a test.

#[track_caller]
pub fn or_panic<T>(step: &str, result: crate::Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{step}: {error}"),
    }
}
