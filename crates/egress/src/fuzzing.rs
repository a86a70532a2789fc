//! What must hold of the parsers for any bytes. The fuzz targets call these, which panic if it does not.

use sandboxd_protocol::text;

use crate::dns;
use crate::dns_message::Query;
use crate::host::Host;
use crate::inspect::{Inspector, Step};

pub fn dns(query: &[u8]) {
    let Some(parsed) = Query::parse(query) else { return };
    let reply = parsed.reply(parsed.question.as_ref().map(|_| Some([0; 16].into())).map_err(|refusal| *refusal));
    assert!(reply[..2] == query[..2] && reply.len() <= 512, "the reply is not one to this query");
    parsed.question.iter().filter_map(dns::host_asked).for_each(|host| check_host(&host));
}

/// However a client cuts its stream into packets, it cannot pass a host unseen.
pub fn stream(bytes: &[u8], piece: usize) {
    let (whole, cut) = (follow(bytes, bytes.len()), follow(bytes, piece));
    if let (Some(whole), Some(cut)) = (whole, cut) {
        assert_eq!(whole, cut);
        whole.iter().for_each(check_host);
    }
}

/// The hosts that the stream names, or `None` if it is refused.
fn follow(bytes: &[u8], piece: usize) -> Option<Vec<Host>> {
    let (mut inspector, mut hosts, mut passed, mut arrived) = (Inspector::default(), Vec::new(), 0, 0);
    loop {
        match inspector.step(&bytes[passed..arrived]).ok()? {
            Step::Hold | Step::Undecided if arrived == bytes.len() => return Some(hosts),
            Step::Hold | Step::Undecided => arrived = bytes.len().min(arrived + piece),
            Step::Pass { length, named } => {
                assert!(length > 0, "it would never get on");
                hosts.extend(named);
                passed = bytes.len().min(passed.saturating_add(length as usize));
                arrived = arrived.max(passed);
            }
            Step::PassAll { named } => return Some(hosts.into_iter().chain(named).collect()),
        }
    }
}

/// A host is shown in denials, and typed back as a rule.
fn check_host(host: &Host) {
    let shown = host.to_string();
    assert_eq!(text::escape(&shown), shown);
    assert_eq!(Host::parse(&shown).ok().as_ref(), Some(host));
}
