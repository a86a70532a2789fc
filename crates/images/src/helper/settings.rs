//! Reads the settings in an image's configuration.
//!
//! Those that a sandbox uses must be right. Any other is dropped if it is malformed or too large, since the image runs
//! without it.

use std::collections::{BTreeMap, BTreeSet};

use sandboxd_protocol::images::{Healthcheck, ImageConfig};
use sandboxd_protocol::{Error, Result};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::from_str;
use serde_json::value::RawValue;

use crate::messages;

/// The `config` of a configuration.
pub type Fields = BTreeMap<String, Option<Box<RawValue>>>;

/// Sets one field from its JSON.
type Setter = fn(&mut ImageConfig, &str) -> serde_json::Result<()>;

const NEEDED: [(&str, Setter); 3] = [
    ("Env", |config, json| from_str(json).map(|env| config.env = env)),
    ("User", |config, json| text(json).map(|user| config.user = user)),
    ("WorkingDir", |config, json| text(json).map(|path| config.working_dir = path)),
];

const AUTHOR: &str = "author";

/// An earlier one gets its room first.
const OPTIONAL: [(&str, Setter); 10] = [
    ("Entrypoint", |config, json| words(json).map(|words| config.entrypoint = words)),
    ("Cmd", |config, json| words(json).map(|words| config.cmd = words)),
    ("Shell", |config, json| words(json).map(|words| config.shell = words)),
    ("OnBuild", |config, json| from_str(json).map(|triggers| config.on_build = triggers)),
    ("StopSignal", |config, json| text(json).map(|signal| config.stop_signal = signal)),
    ("Healthcheck", |config, json| healthcheck(json).map(|check| config.healthcheck = Some(check))),
    ("Volumes", |config, json| keys(json).map(|paths| config.volumes = paths)),
    ("ExposedPorts", |config, json| keys(json).map(|ports| config.exposed_ports = ports)),
    (AUTHOR, |config, json| text(json).map(|author| config.author = author)),
    ("Labels", |config, json| labels(json).map(|labels| config.labels = labels)),
];

/// Its times are in nanoseconds, and a number below 1 is none.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RawHealthcheck {
    test: Option<Vec<String>>,
    interval: Option<i64>,
    timeout: Option<i64>,
    start_period: Option<i64>,
    start_interval: Option<i64>,
    retries: Option<i64>,
}

/// Also returns the names of the fields that it has dropped.
pub fn read(mut fields: Fields, author: Option<Box<RawValue>>) -> Result<(ImageConfig, Vec<String>)> {
    fields.insert(AUTHOR.to_owned(), author);
    let given = |(name, set): (&'static str, Setter)| Some((name, set, fields.get(name)?.as_ref()?.get()));
    let (mut config, mut dropped) = (ImageConfig::default(), Vec::new());
    for (name, set, json) in NEEDED.into_iter().filter_map(given) {
        let malformed = |cause| Error::invalid(format!("the image's configuration is malformed: `{name}`: {cause}"));
        set(&mut config, json).map_err(malformed)?;
    }
    for (name, set, json) in OPTIONAL.into_iter().filter_map(given) {
        let mut with_it = config.clone();
        match set(&mut with_it, json) {
            Ok(()) if !messages::is_too_large(&with_it) => config = with_it,
            _ => dropped.push(name.to_owned()),
        }
    }
    Ok((config, dropped))
}

fn text(json: &str) -> serde_json::Result<Option<String>> {
    from_str(json).map(|text: String| Some(text).filter(|text| !text.is_empty()))
}

/// Docker also takes one word without its brackets.
fn words(json: &str) -> serde_json::Result<Vec<String>> {
    from_str(json).or_else(|_| from_str(json).map(|word| vec![word]))
}

fn keys(json: &str) -> serde_json::Result<BTreeSet<String>> {
    from_str(json).map(|map: BTreeMap<String, IgnoredAny>| map.into_keys().collect())
}

fn labels(json: &str) -> serde_json::Result<BTreeMap<String, String>> {
    let labels: BTreeMap<String, Option<String>> = from_str(json)?;
    Ok(labels.into_iter().map(|(name, value)| (name, value.unwrap_or_default())).collect())
}

fn healthcheck(json: &str) -> serde_json::Result<Healthcheck> {
    let raw: RawHealthcheck = from_str(json)?;
    let milliseconds = |time: Option<i64>| time.filter(|time| *time > 0).map(|time| time.unsigned_abs() / 1_000_000);
    Ok(Healthcheck {
        test: raw.test.unwrap_or_default(),
        interval_ms: milliseconds(raw.interval),
        timeout_ms: milliseconds(raw.timeout),
        start_period_ms: milliseconds(raw.start_period),
        start_interval_ms: milliseconds(raw.start_interval),
        retries: raw.retries.and_then(|count| count.try_into().ok()).filter(|count| *count > 0),
    })
}
