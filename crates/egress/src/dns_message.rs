//! The format of DNS messages (RFC 1035, section 4.1), as far as a query with one question and its reply need it.
//! It never follows a compression pointer, nor looks into a record.

use std::net::IpAddr;

/// Short, because a lookup is also what keeps a name's listeners from making room for others.
const TTL_SECONDS: u32 = 30;
/// With the length of each label, and the zero at the end.
const MAX_NAME_BYTES: usize = 255;

/// In the header's flags.
const IS_RESPONSE: u16 = 0x8000;
const OPERATION: u16 = 0x7800;
const AUTHORITATIVE: u16 = 0x0400;
const RECURSION_DESIRED: u16 = 0x0100;
const RECURSION_AVAILABLE: u16 = 0x0080;

const TYPE_A: u16 = 1;
const TYPE_AAAA: u16 = 28;
const CLASS_INTERNET: u16 = 1;
/// A compression pointer to what follows the header.
const NAME_OF_QUESTION: u16 = 0xc00c;

pub struct Query<'a> {
    id: u16,
    flags: u16,
    /// The one question, or why there is none to answer.
    pub question: Result<Question<'a>, Refusal>,
}

pub struct Question<'a> {
    /// As it was sent, since some resolvers check the case of its letters in the reply.
    bytes: &'a [u8],
    name: Name<'a>,
    kind: u16,
    class: u16,
}

/// A reply's error code.
#[derive(Debug, Clone, Copy)]
pub enum Refusal {
    Malformed = 1,
    NoSuchName = 3,
    NotImplemented = 4,
}

struct Name<'a> {
    labels: Vec<&'a [u8]>,
    ends_in_pointer: bool,
}

/// What is left of a message.
struct Reader<'a>(&'a [u8]);

impl<'a> Query<'a> {
    /// `None` for a response, and for a message that holds less than its header says.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(message);
        let (id, flags) = (reader.number()?, reader.number().filter(|flags| flags & IS_RESPONSE == 0)?);
        let (questions, records) = (reader.number()?, [reader.number()?, reader.number()?, reader.number()?]);
        let mut last = None;
        for _ in 0..questions {
            last = Some(reader.question()?);
        }
        for _ in records.into_iter().flat_map(|count| 0..count) {
            reader.skip_record()?;
        }
        let question = match last {
            _ if flags & OPERATION != 0 => Err(Refusal::NotImplemented),
            // No name comes before the first, so it has nothing to point to.
            Some(question) if questions == 1 && question.name.ends_in_pointer => return None,
            Some(question) if questions == 1 => Ok(question),
            _ => Err(Refusal::Malformed),
        };
        Some(Self { id, flags, question })
    }

    /// `Ok(None)` says that the name exists, and has no record of the type that was asked for.
    pub fn reply(&self, answer: Result<Option<IpAddr>, Refusal>) -> Vec<u8> {
        let (question, address) = (self.question.as_ref().ok(), answer.ok().flatten());
        let flags = self.flags & (OPERATION | RECURSION_DESIRED) | IS_RESPONSE | AUTHORITATIVE | RECURSION_AVAILABLE;
        let code = answer.err().map_or(0, |refusal| refusal as u16);
        let header = [self.id, flags | code, question.is_some().into(), address.is_some().into(), 0, 0];
        let mut reply = header.map(u16::to_be_bytes).concat();
        reply.extend(question.map_or(&[][..], |question| question.bytes));
        let (kind, data) = match address {
            Some(IpAddr::V4(address)) => (TYPE_A, address.octets().to_vec()),
            Some(IpAddr::V6(address)) => (TYPE_AAAA, address.octets().to_vec()),
            None => return reply,
        };
        reply.extend([NAME_OF_QUESTION, kind, CLASS_INTERNET].map(u16::to_be_bytes).concat());
        reply.extend(TTL_SECONDS.to_be_bytes());
        reply.extend((data.len() as u16).to_be_bytes());
        reply.extend(data);
        reply
    }
}

impl Question<'_> {
    /// With a final dot. `None` unless it is a host's name: a label may hold any byte, even a dot.
    pub fn name(&self) -> Option<String> {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        let with_dot = |label: &&[u8]| {
            let is_plain = label.iter().all(is_plain) && !label.starts_with(b"-");
            is_plain.then(|| format!("{}.", label.escape_ascii()))
        };
        self.name.labels.iter().map(with_dot).collect()
    }

    pub fn wants_ipv4(&self) -> bool {
        self.kind == TYPE_A
    }

    pub fn wants_ipv6(&self) -> bool {
        self.kind == TYPE_AAAA
    }

    pub fn is_about_internet(&self) -> bool {
        self.class == CLASS_INTERNET
    }
}

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self) -> Option<u16> {
        self.bytes(2)?.try_into().ok().map(u16::from_be_bytes)
    }

    fn name(&mut self) -> Option<Name<'a>> {
        let (mut labels, at_start) = (Vec::new(), self.0.len());
        while at_start - self.0.len() < MAX_NAME_BYTES {
            match *self.0.split_off_first()? {
                0 => return Some(Name { labels, ends_in_pointer: false }),
                length @ 1..64 => labels.push(self.bytes(length.into())?),
                0xc0.. => return self.bytes(1).map(|_| Name { labels, ends_in_pointer: true }),
                _ => break,
            }
        }
        None
    }

    fn question(&mut self) -> Option<Question<'a>> {
        let (start, name, kind, class) = (self.0, self.name()?, self.number()?, self.number()?);
        Some(Question { bytes: start.get(..start.len() - self.0.len())?, name, kind, class })
    }

    /// A record begins as a question does. Its time to live and its data follow.
    fn skip_record(&mut self) -> Option<()> {
        let (_, _, length) = (self.question()?, self.bytes(4)?, self.number()?);
        self.bytes(length.into()).map(drop)
    }
}

#[cfg(test)]
mod tests;
