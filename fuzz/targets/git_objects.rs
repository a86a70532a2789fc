#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| sandboxd_fuzz::git_objects(input));
