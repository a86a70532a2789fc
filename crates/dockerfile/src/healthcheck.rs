//! `HEALTHCHECK`, which is stored and never run.

use sandboxd_protocol::images::Healthcheck;
use sandboxd_protocol::{Error, Result};

use crate::flags::Flags;

pub fn parse(test: Vec<String>, mut flags: Flags) -> Result<Healthcheck> {
    let mut milliseconds = |name| {
        let parse = |text: String| match humantime::parse_duration(&text) {
            Ok(duration) => Ok(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)),
            Err(_) => Err(Error::invalid(format!("`--{name}={text}` is not a duration; write it like 30s or 1m30s"))),
        };
        flags.value(&[name])?.map(parse).transpose()
    };
    let (interval_ms, timeout_ms) = (milliseconds("interval")?, milliseconds("timeout")?);
    let (start_period_ms, start_interval_ms) = (milliseconds("start-period")?, milliseconds("start-interval")?);
    let retries = flags.value(&["retries"])?.map(|count| count.parse()).transpose();
    let retries = retries.map_err(|_| Error::invalid("`--retries` takes a whole number"))?;
    flags.finish().map(|()| Healthcheck { test, interval_ms, timeout_ms, start_period_ms, start_interval_ms, retries })
}
