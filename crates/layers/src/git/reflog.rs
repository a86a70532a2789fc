//! An entry of a reflog, and its form as a line of text. No I/O.

use super::objects::Id;

#[derive(Clone)]
pub struct LogEntry {
    pub old: Option<Id>,
    pub new: Option<Id>,
    pub name: Vec<u8>,
    pub email: Vec<u8>,
    /// Seconds since 1970.
    pub time: u64,
    /// As it is written: -130 for `-0130`.
    pub zone: i16,
    pub message: Vec<u8>,
}

impl LogEntry {
    /// From `OLD NEW Name <address> SECONDS +ZONE\tmessage\n`. `None` for a line that git would pass over.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut rest = line.strip_suffix(b"\n").filter(|line| !line.contains(&0))?;
        let mut until = |end: u8| {
            let length = rest.iter().position(|byte| *byte == end)?;
            Some(&rest.split_off(..=length)?[..length])
        };
        let (old, new, name, email) = (until(b' ')?, until(b' ')?, until(b'<')?, until(b'>')?);
        let (gap, time) = (until(b' ')?, until(b' ')?);
        let (zone, message) = rest.split_at_checked(5)?;
        let is_valid = old.len() == new.len()
            && [old, new].into_iter().all(Id::is_full_hex)
            // Git takes the first `>` for the end of the address.
            && !name.contains(&b'>')
            && gap.is_empty()
            && matches!(time, [b'1'..=b'9', ..])
            && matches!(zone, [b'+' | b'-', ..]);
        is_valid.then_some(Self {
            old: Id::parse(old),
            new: Id::parse(new),
            name: name.trim_ascii_end().into(),
            email: email.into(),
            time: str::from_utf8(time).ok()?.parse().ok()?,
            zone: str::from_utf8(zone).ok()?.parse().ok()?,
            message: message.trim_ascii().into(),
        })
    }

    pub fn line(&self) -> Vec<u8> {
        let zeros = || "0".repeat(self.ids().next().map_or(0, Id::digits));
        let [old, new] = [&self.old, &self.new].map(|id| id.as_ref().map_or_else(zeros, Id::to_string));
        let (ids, when) = (format!("{old} {new} "), format!("> {} {:+05}\t", self.time, self.zone));
        [ids.as_bytes(), &self.name, b" <", &self.email, when.as_bytes(), &self.message, b"\n"].concat()
    }

    /// Git keeps both reachable until the entry expires.
    pub fn ids(&self) -> impl Iterator<Item = &Id> {
        self.old.iter().chain(&self.new)
    }
}
