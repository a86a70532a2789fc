//! The result of any method, before it is spelt out as JSON.

use std::io;

use sandboxd_protocol::rpc;
use serde::Serialize;
use serde_json::Value;

type WriteLine = dyn Fn(&Value, &mut dyn io::Write) -> io::Result<()> + Send;

pub struct Answer(Box<WriteLine>);

impl Answer {
    pub fn new(result: impl Serialize + Send + 'static) -> Self {
        Self(Box::new(move |id, writer| rpc::write_result_line(writer, id, &result)))
    }

    /// Writes the response to the request `id`.
    pub fn write_line(&self, id: &Value, writer: &mut dyn io::Write) -> io::Result<()> {
        self.0(id, writer)
    }
}
