//! Parses pax headers, whose records stand in for fields of the next tar entry.

use rustix::fs::Timespec;
use sandboxd_protocol::{Error, Result};

use super::errors::damaged;

#[derive(Default)]
pub struct Extensions {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub modified: Option<Timespec>,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    pub sparse: Sparse,
}

/// GNU tar's formats 0.0, 0.1 and 1.0.
#[derive(Default)]
pub struct Sparse {
    pub name: Option<Vec<u8>>,
    /// With its holes. Only a sparse file has it.
    pub size: Option<u64>,
    /// The offset and the length of each part.
    pub map: Vec<u64>,
    pub is_map_in_content: bool,
}

impl Extensions {
    /// Each record is `LENGTH KEY=VALUE\n`, and a value may have any byte.
    pub fn parse(&mut self, mut records: &[u8]) -> Result<()> {
        while !records.is_empty() {
            let digits = split(records, b' ').ok_or_else(malformed)?.0;
            let length = usize::try_from(decimal(digits)?).map_err(|_| malformed())?;
            let record = records.get(digits.len() + 1..length).and_then(|record| record.strip_suffix(b"\n"));
            let (key, value) = record.and_then(|record| split(record, b'=')).ok_or_else(malformed)?;
            self.set(key, value)?;
            records = &records[length..];
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            self.xattrs.push((name.to_vec(), value.to_vec()));
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.link = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"mtime" => self.modified = Some(time(value)?),
            b"GNU.sparse.name" => self.sparse.name = Some(value.to_vec()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse.size = Some(decimal(value)?),
            b"GNU.sparse.major" => self.sparse.is_map_in_content = value == b"1",
            b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => {
                for number in value.split(|byte| *byte == b',') {
                    self.sparse.map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// It is below 2⁶³, so two can be added.
pub fn decimal(digits: &[u8]) -> Result<u64> {
    let number = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<i64>().ok());
    number.and_then(|number| number.try_into().ok()).ok_or_else(malformed)
}

/// Seconds, perhaps with a sign and a fraction.
fn time(value: &[u8]) -> Result<Timespec> {
    let magnitude = value.strip_prefix(b"-").unwrap_or(value);
    let (seconds, fraction) = split(magnitude, b'.').unwrap_or((magnitude, b""));
    let nanoseconds = decimal(&[fraction, b"000000000"].concat()[..9])?;
    let time = Timespec { tv_sec: decimal(seconds)?.cast_signed(), tv_nsec: nanoseconds.cast_signed() };
    if magnitude == value { Ok(time) } else { Timespec::default().checked_sub(time).ok_or_else(malformed) }
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    bytes.iter().position(|byte| *byte == separator).map(|index| (&bytes[..index], &bytes[index + 1..]))
}

fn malformed() -> Error {
    damaged("a pax header is malformed")
}
