//! Overwrites secrets in what a server sends, also where one is split between two pieces. Lengths do not change.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use memchr::memmem::Finder;

const MASK: u8 = b'*';
/// A shorter encoded form would turn up by chance.
const LEAST_ENCODED: usize = 6;
/// The most bytes at the start of a pattern that decide whether a tail is held back.
const MAX_LEAD: usize = 4;

/// Each secret, as it is and as servers commonly encode it.
#[derive(Default)]
pub struct Patterns {
    all: Vec<Finder<'static>>,
    longest: usize,
}

/// The state of one stream.
pub struct Scrubber {
    patterns: Arc<Patterns>,
    /// The end of the stream so far, unmasked: some that has been let through, and then what is held back.
    window: Vec<u8>,
    released: usize,
}

impl Patterns {
    pub fn new<'a>(values: impl Iterator<Item = &'a str>) -> Self {
        let forms = BTreeSet::from_iter(values.filter(|value| !value.is_empty()).flat_map(forms));
        let longest = forms.iter().map(String::len).max().unwrap_or(0);
        Self { all: forms.iter().map(|form| Finder::new(form).into_owned()).collect(), longest }
    }

    /// `None` if `bytes` has no secret.
    pub fn masked(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut masked = None;
        self.find(bytes).for_each(|found| masked.get_or_insert_with(|| bytes.to_vec())[found].fill(MASK));
        masked
    }

    pub fn longest(&self) -> usize {
        self.longest
    }

    /// For the name of a header, which is in lower case by now.
    pub fn are_in_any_case(&self, bytes: &[u8]) -> bool {
        let mut needles = self.all.iter().map(Finder::needle);
        needles.any(|needle| bytes.windows(needle.len()).any(|part| part.eq_ignore_ascii_case(needle)))
    }

    /// Matches may overlap.
    fn find(&self, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
        self.all.iter().flat_map(move |finder| {
            let next = move |last: &usize| Some(last + 1 + finder.find(&bytes[last + 1..])?);
            std::iter::successors(finder.find(bytes), next).map(|start| start..start + finder.needle().len())
        })
    }

    /// Where the first tail of `bytes` starts that may be the beginning of a secret.
    ///
    /// Only a pattern's first bytes are compared. A client can see what is held back, so with an exact comparison and a
    /// server that echoes, it could guess a secret byte by byte.
    fn undecided_from(&self, bytes: &[u8]) -> usize {
        let start = |finder: &Finder| {
            let needle = finder.needle();
            let lead = &needle[..(needle.len() / 8).clamp(1, MAX_LEAD)];
            let can_be_in =
                |byte: &&u8| byte.is_ascii_alphanumeric() || b"-_.+/=%".contains(byte) || needle.contains(byte);
            let run = bytes.iter().rev().take(needle.len() - 1).take_while(can_be_in).count();
            (bytes.len() - run..bytes.len()).find(|start| bytes[*start..].iter().zip(lead).all(|(a, b)| a == b))
        };
        self.all.iter().filter_map(start).min().unwrap_or(bytes.len())
    }
}

impl Scrubber {
    pub fn new(patterns: Arc<Patterns>) -> Self {
        Self { patterns, window: Vec::new(), released: 0 }
    }

    /// Takes the next piece, and appends to `output` what can be let through.
    pub fn push(&mut self, piece: &[u8], output: &mut Vec<u8>) {
        self.window.extend_from_slice(piece);
        self.release(self.patterns.undecided_from(&self.window).max(self.released), output);
    }

    /// Lets the rest through, at the end of a message. If the next one completes a secret, its own part is masked.
    pub fn flush(&mut self, output: &mut Vec<u8>) {
        self.release(self.window.len(), output);
    }

    pub fn held(&self) -> usize {
        self.window.len() - self.released
    }

    fn release(&mut self, end: usize, output: &mut Vec<u8>) {
        if end > self.released {
            let masked = self.patterns.masked(&self.window);
            output.extend_from_slice(&masked.as_ref().unwrap_or(&self.window)[self.released..end]);
            let forgotten = end.saturating_sub(self.patterns.longest);
            (self.window, self.released) = (self.window.split_off(forgotten), end - forgotten);
        }
    }
}

fn forms(value: &str) -> Vec<String> {
    let escaped = |kept: &'static [u8], escape: fn(u8) -> String| -> String {
        let is_kept = |byte: u8| byte.is_ascii_alphanumeric() || kept.contains(&byte);
        value.bytes().map(|byte| if is_kept(byte) { char::from(byte).into() } else { escape(byte) }).collect()
    };
    let in_json = value.replace('\\', "\\\\").replace('"', "\\\"");
    let hex: String = value.bytes().map(|byte| format!("{byte:02x}")).collect();
    let mut encoded = vec![in_json.replace('/', "\\/"), in_json, hex.to_uppercase(), hex];
    for kept in [&b"-._~"[..], b"-._~/", b"-._~!*'()"] {
        encoded.extend([escaped(kept, |byte| format!("%{byte:02X}")), escaped(kept, |byte| format!("%{byte:02x}"))]);
    }
    // In base64 the text depends on how many bytes come before. These are the characters that the value alone decides.
    for before in 0..3 {
        let whole = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..before], value.as_bytes()].concat());
        let own = whole.get((before * 8).div_ceil(6)..(before + value.len()) * 8 / 6).unwrap_or_default();
        encoded.extend([own.replace('+', "-").replace('/', "_"), own.replace('/', "\\/"), own.to_owned()]);
    }
    encoded.retain(|form| form.len() >= LEAST_ENCODED);
    encoded.push(value.to_owned());
    encoded
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const KEY: &str = "sk-dummy/0123456789+abcdef\"ghij>>>???=";

    fn scrubber(value: &str) -> Scrubber {
        Scrubber::new(Arc::new(Patterns::new([value].into_iter())))
    }

    #[test]
    fn encoded_forms_are_masked() {
        let mut echoes = vec![
            KEY.to_owned(),
            "sk-dummy%2F0123456789%2Babcdef%22ghij%3E%3E%3E%3F%3F%3F%3D".to_owned(),
            r#"sk-dummy\/0123456789+abcdef\"ghij>>>???="#.to_owned(),
        ];
        for user in ["", "a", "ab:"] {
            echoes.extend([
                BASE64_STANDARD.encode(format!("{user}{KEY}")),
                BASE64_URL_SAFE.encode(format!("{user}{KEY}")),
            ]);
        }
        for echo in echoes {
            let masked = Patterns::new([KEY].into_iter()).masked(echo.as_bytes()).unwrap();
            assert!(masked.iter().filter(|byte| **byte == MASK).count() >= KEY.len(), "{echo}");
        }
    }

    #[test]
    fn only_the_first_bytes_decide_what_is_held_back() {
        let held = |text: &str| {
            let mut scrubber = scrubber(KEY);
            scrubber.push(text.as_bytes(), &mut Vec::new());
            scrubber.held()
        };
        assert_eq!((held("x sk-dummy/01"), held("x sk-dzzzzzzz")), (11, 11));
        assert_eq!((held("data: sk-dummy\n\n"), held("data: first"), held("x sk-x")), (0, 0, 0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn pieces_give_what_the_whole_gives(value in "[ab]{1,20}", parts in prop::collection::vec("[ab ]{0,9}", 1..6), size in 1..30_usize) {
            let (text, mut scrubber, mut output) = (parts.join(&value).into_bytes(), scrubber(&value), Vec::new());
            text.chunks(size).for_each(|piece| scrubber.push(piece, &mut output));
            scrubber.flush(&mut output);
            prop_assert!(!output.windows(value.len()).any(|part| part == value.as_bytes()));
            prop_assert_eq!(output, scrubber.patterns.masked(&text).unwrap_or(text));
        }
    }
}
