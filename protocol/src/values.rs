//! Small values that are checked once, as they are parsed: durations, sizes, signals and encodings.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, Result, text};

/// A number in the process registry. It is never reused and is not a host PID.
pub type Pid = u64;

/// Longer waits are cut to this, so that no deadline overflows the clock.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

macro_rules! duration {
    ($(#[$doc:meta])* $name:ident, $per_second:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        pub struct $name(pub Duration);

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_f64(self.0.as_secs_f64() * $per_second)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let seconds = f64::deserialize(deserializer)? / $per_second;
                if seconds.is_nan() || seconds < 0.0 {
                    return Err(de::Error::custom("a duration cannot be negative"));
                }
                Ok(Self(Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64()))))
            }
        }

        inline_schema!($name, { "type": "number", "minimum": 0 });
    };
}

macro_rules! inline_schema {
    ($name:ident, $schema:tt) => {
        impl JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

duration!(
    /// A duration in seconds, fractions allowed.
    Seconds, 1.0
);
duration!(
    /// A duration in milliseconds, fractions allowed.
    Millis, 1000.0
);

/// How bytes are written in a JSON string.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    /// Text, with U+FFFD for bytes that are not UTF-8.
    #[default]
    #[serde(alias = "utf-8", alias = "text")]
    Utf8,
    /// Exact bytes.
    Base64,
}

impl Encoding {
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Utf8 => String::from_utf8_lossy(bytes).into_owned(),
            Self::Base64 => BASE64_STANDARD.encode(bytes),
        }
    }

    /// The bytes that `text` stands for. `key` names the parameter in an error.
    pub fn decode(self, key: &str, text: String) -> Result<Vec<u8>> {
        match self {
            Self::Utf8 => Ok(text.into_bytes()),
            Self::Base64 => BASE64_STANDARD
                .decode(text)
                .map_err(|cause| Error::invalid(format!("{key} is not base64 with padding: {cause}"))),
        }
    }
}

/// A signal, written `SIGTERM`, `term` or `15`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Signal(i32);

impl Signal {
    pub const CONT: Self = Self(nix::libc::SIGCONT);
    pub const HUP: Self = Self(nix::libc::SIGHUP);
    pub const INT: Self = Self(nix::libc::SIGINT);
    pub const KILL: Self = Self(nix::libc::SIGKILL);
    pub const TERM: Self = Self(nix::libc::SIGTERM);

    pub fn from_number(number: i32) -> Option<Self> {
        (1..=64).contains(&number).then_some(Self(number))
    }

    pub fn number(self) -> i32 {
        self.0
    }
}

impl FromStr for Signal {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let upper = word.trim().to_ascii_uppercase();
        let name = format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper));
        let named = || name.parse::<nix::sys::signal::Signal>().ok().map(|signal| signal as i32);
        upper.parse().ok().or_else(named).and_then(Self::from_number).ok_or_else(|| {
            let word = text::shorten(word, 32);
            Error::invalid(format!("unknown signal `{word}`; use a name such as SIGTERM or a number from 1 to 64"))
        })
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match nix::sys::signal::Signal::try_from(self.0) {
            Ok(signal) => formatter.write_str(signal.as_str()),
            Err(_) => self.0.fmt(formatter),
        }
    }
}

/// An amount of memory: bytes, `512M`, `1.5 GiB`, or a share of the machine's such as `50%`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Bytes(u64),
    Percent(u8),
}

/// Every unit is a power of 1024, however it is spelt, as in Docker and systemd.
const UNITS: [(char, u32); 4] = [('T', 40), ('G', 30), ('M', 20), ('K', 10)];

impl Size {
    /// In bytes, on a machine with `total` bytes of memory.
    pub fn bytes(self, total: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (total / 100 * u64::from(percent)) >> 20 << 20,
        }
    }
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        let upper = word.trim().to_ascii_uppercase();
        let digits = upper.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(upper.len());
        let (number, unit) = upper.split_at(digits);
        let size = number.parse::<f64>().ok().and_then(|number| {
            let shift = match unit.trim() {
                "%" => return (number.fract() == 0.0 && number <= 100.0).then_some(Self::Percent(number as u8)),
                "" | "B" => 0,
                unit => {
                    let mut letters = unit.chars();
                    let prefix = letters.next()?;
                    let (_, shift) = UNITS.into_iter().find(|(letter, _)| *letter == prefix)?;
                    matches!(letters.as_str(), "" | "B" | "I" | "IB").then_some(shift)?
                }
            };
            let bytes = number * (1u64 << shift) as f64;
            (bytes < i64::MAX as f64).then_some(Self::Bytes(bytes as u64))
        });
        size.ok_or_else(|| {
            let word = text::shorten(word, 32);
            Error::invalid(format!("`{word}` is not a size; write it like 512M, 1.5 GiB or 50%"))
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Percent(percent) => write!(formatter, "{percent}%"),
            Self::Bytes(bytes) => match UNITS.into_iter().find(|(_, shift)| bytes > 0 && bytes % (1 << shift) == 0) {
                Some((letter, shift)) => write!(formatter, "{}{letter}", bytes >> shift),
                None => bytes.fmt(formatter),
            },
        }
    }
}

/// Writes a value as its `Display` text, and reads it from that text or from a whole number.
macro_rules! word_or_number {
    ($name:ident, $expecting:literal) => {
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(Deserialize)]
                #[serde(untagged, expecting = $expecting)]
                enum Written {
                    Word(String),
                    Number(u64),
                }
                match Written::deserialize(deserializer)? {
                    Written::Word(word) => word.parse(),
                    Written::Number(number) => number.to_string().parse(),
                }
                .map_err(de::Error::custom)
            }
        }

        inline_schema!($name, { "type": ["string", "integer"] });
    };
}

word_or_number!(Signal, "expected a signal such as \"SIGTERM\" or 15");
word_or_number!(Size, "expected a size such as \"512M\"");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for word in ["512m", "512M", "512MB", "512 mb", "512MiB", "512Mi", "0.5G", " 536870912 "] {
            assert_eq!(word.parse(), Ok(Size::Bytes(512 << 20)), "{word}");
        }
        assert_eq!("1.5 GiB".parse(), Ok(Size::Bytes(1536 << 20)));
        assert_eq!("50 %".parse(), Ok(Size::Percent(50)));
        for word in ["", "G", "-1G", "1,5G", "1.2.3M", "5 parsecs", "101%", "99999999T", "1é"] {
            assert!(word.parse::<Size>().is_err(), "{word}");
        }
        assert_eq!(Size::Bytes(1536 << 20).to_string(), "1536M");
    }

    #[test]
    fn signals_have_names_and_numbers() {
        for json in [r#""SIGTERM""#, r#""term""#, r#""15""#, "15"] {
            assert_eq!(serde_json::from_str::<Signal>(json).unwrap(), Signal::TERM);
        }
        for json in [r#""SIGNOPE""#, "0", "65", "-9"] {
            assert!(serde_json::from_str::<Signal>(json).is_err(), "{json}");
        }
    }

    #[test]
    fn durations_take_fractions_and_never_overflow() {
        let parse = serde_json::from_str::<Seconds>;
        assert_eq!(parse("0.25").unwrap().0, Duration::from_millis(250));
        assert_eq!(parse("1e300").unwrap().0, LONGEST_WAIT);
        assert!(parse("-1").is_err());
    }
}
