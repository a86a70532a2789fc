//! Compares what we read and write with what hickory, a whole DNS library, makes of the same bytes.

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, Record, RecordType};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{IpAddr, Query, Refusal, TTL_SECONDS};
use crate::host::Host;

/// The record by which a resolver offers EDNS, with a cookie.
const OPTIONS: &[u8] = b"\0\0\x29\x04\xd0\0\0\0\0\0\x0c\0\x0a\0\x0812345678";

fn question() -> impl Strategy<Value = Vec<u8>> {
    let label = prop_oneof![
        8 => "[a-zA-Z0-9_-]{1,8}".prop_map(String::into_bytes),
        4 => "[a-z]{61,64}".prop_map(String::into_bytes),
        1 => "[a*.\\\\ é]{1,3}".prop_map(String::into_bytes),
        1 => vec(any::<u8>(), 1..4),
    ];
    let number = |usual: &'static [u16]| prop_oneof![4 => select(usual), 1 => any::<u16>()];
    (vec(label, 0..7), number(&[1, 28, 12, 65, 255]), number(&[1])).prop_map(|(labels, kind, class)| {
        let name = labels.into_iter().flat_map(|label| [vec![label.len() as u8], label].concat());
        name.chain([0]).chain(kind.to_be_bytes()).chain(class.to_be_bytes()).collect()
    })
}

fn message() -> impl Strategy<Value = Vec<u8>> {
    let flags = prop_oneof![4 => select(&[0u16, 0x100, 0x120][..]), 1 => any::<u16>()];
    let questions = prop_oneof![4 => vec(question(), 1), 1 => vec(question(), 0..3)];
    (any::<u16>(), flags, questions, 0..2u16).prop_map(|(id, flags, questions, options)| {
        let header = [id, flags, questions.len() as u16, 0, 0, options].map(u16::to_be_bytes).concat();
        [header, questions.concat(), OPTIONS.repeat(options.into())].concat()
    })
}

fn theirs(bytes: &[u8]) -> Option<Message> {
    Message::from_vec(bytes).ok().filter(|message| message.metadata.message_type == MessageType::Query)
}

fn compare(ours: &Query, theirs: &Message, answer: Result<Option<IpAddr>, Refusal>) {
    let mut reply = Message::response(theirs.metadata.id, theirs.metadata.op_code);
    reply.metadata.recursion_desired = theirs.metadata.recursion_desired;
    (reply.metadata.recursion_available, reply.metadata.authoritative) = (true, true);
    match (theirs.metadata.op_code, theirs.queries.as_slice()) {
        (OpCode::Query, [asked]) => {
            let question = ours.question.as_ref().unwrap();
            let host = question.name().and_then(|name| Host::parse(&name).ok());
            assert_eq!(host, Host::parse(&asked.name.to_ascii()).ok());
            assert_eq!(question.wants_ipv4(), asked.query_type == RecordType::A);
            assert_eq!(question.wants_ipv6(), asked.query_type == RecordType::AAAA);
            assert_eq!(question.is_about_internet(), asked.query_class == DNSClass::IN);
            let record = |address: IpAddr| Record::from_rdata(asked.name.clone(), TTL_SECONDS, address.into());
            reply.add_query(asked.clone()).add_answers(answer.ok().flatten().map(record));
            reply.metadata.response_code = answer.map_or(ResponseCode::NXDomain, |_| ResponseCode::NoError);
        }
        (OpCode::Query, _) => reply.metadata.response_code = ResponseCode::FormErr,
        _ => reply.metadata.response_code = ResponseCode::NotImp,
    }
    let written = ours.reply(ours.question.as_ref().map_err(|refusal| *refusal).and(answer));
    assert_eq!(Message::from_vec(&written).unwrap().to_vec().unwrap(), reply.to_vec().unwrap());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn queries_are_read_and_answered_as_by_hickory(bytes in message(), answer: Option<Option<IpAddr>>) {
        let (ours, theirs) = (Query::parse(&bytes), theirs(&bytes));
        prop_assert_eq!(ours.is_some(), theirs.is_some());
        if let Some((ours, theirs)) = ours.zip(theirs) {
            compare(&ours, &theirs, answer.ok_or(Refusal::NoSuchName));
        }
    }

    #[test]
    fn a_message_that_is_cut_short_gets_no_reply(bytes in message(), end: Index) {
        let is_whole = theirs(&bytes).is_some();
        prop_assert!(!is_whole || Query::parse(&bytes[..end.index(bytes.len())]).is_none());
    }

    #[test]
    fn a_damaged_query_means_nothing_else_than_to_hickory(mut bytes in message(), place: Index, byte: u8) {
        *place.get_mut(&mut bytes) = byte;
        crate::fuzzing::dns(&bytes);
        if let Some((ours, theirs)) = Query::parse(&bytes).zip(theirs(&bytes)) {
            compare(&ours, &theirs, Ok(None));
        }
    }
}

#[test]
fn a_name_has_at_most_255_bytes_and_no_pointer() {
    let is_read = |name: &[u8]| Query::parse(&[b"id\0\0\0\x01\0\0\0\0\0\0", name, b"\0\x01\0\x01"].concat()).is_some();
    let labels = b"\x01a".repeat(126);
    assert!(is_read(&[&labels[..], b"\x01a\0"].concat()));
    assert!(!is_read(&[&labels[..], b"\x02ab\0"].concat()));
    assert!(!is_read(b"\xc0\x0c") && !is_read(b"\x01a\xc0\x02"));
}
