//! `sbx call`: any method of the protocol, with JSON in and out.

use anyhow::{Context as _, Result, ensure};
use sandboxd_client::Error;
use sandboxd_protocol::Method;
use sandboxd_protocol::connection::{Attach, Subscribe};
use serde_json::Value;

use crate::context::Context;
use crate::output;

#[derive(clap::Args)]
pub struct Call {
    /// Such as run_command. `subscribe` goes on to print notifications
    method: String,
    /// The parameters as a JSON object, or - to read them from standard input
    #[arg(value_name = "JSON", default_value = "{}")]
    params: String,
}

impl Call {
    pub fn run(self, context: &Context) -> Result<u8> {
        ensure!(self.method != Attach::NAME, "`attach` answers in binary frames; use `sbx logs -f` or `sbx attach`");
        let text = if self.params == "-" { std::io::read_to_string(std::io::stdin())? } else { self.params };
        let params: Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).context("the parameters are not JSON")?;
        let mut client = context.daemon.connect()?;
        let id = client.send(&self.method, &params)?;
        let result = client.answer(id);
        if let (Err(Error::Refused(error)), true) = (&result, context.json) {
            output::json(&serde_json::json!({ "error": error }))?;
        }
        output::json(&result?)?;
        if self.method != Subscribe::NAME {
            return Ok(0);
        }
        loop {
            output::json(&client.next_event()?)?;
        }
    }
}
