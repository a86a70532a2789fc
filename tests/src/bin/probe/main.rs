//! Tries one action inside a sandbox, and prints `ok` or the name of the error.

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let result = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["read", path] => std::fs::read(path).map(drop),
        ["write", path] => std::fs::write(path, "probe"),
        _ => panic!("unknown action {args:?}"),
    };
    match result {
        Ok(()) => println!("ok"),
        Err(error) => println!("{:?}", nix::Error::from_raw(error.raw_os_error().unwrap_or(0))),
    }
}
