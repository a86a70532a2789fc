//! Prints the protocol's reference, as `markdown` or as a JSON `schema`. `cargo xtask docs` runs it.

mod markdown;
mod schema;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let schema = schema::build()?;
    match std::env::args().nth(1).as_deref() {
        Some("markdown") => println!("{}", markdown::render(&schema)),
        Some("schema") => println!("{schema:#}"),
        _ => bail!("name a format: markdown or schema"),
    }
    Ok(())
}
