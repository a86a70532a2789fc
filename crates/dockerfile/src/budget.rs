//! The one limit on the memory and time that planning takes.
//!
//! Reading a line once costs nothing, since the file's size bounds that. Whatever a line copies, generates or compiles
//! is charged before it is made.

use std::cell::Cell;

use sandboxd_protocol::{Error, Result};

use crate::limits;

/// What a string in a collection takes beside its text.
const TEXT_OVERHEAD: usize = 48;
/// Compiling a character of a pattern takes about as long as matching it against this many bytes.
const COMPILING: usize = 256;
/// Compiling any pattern takes about as long as this many characters more.
const PATTERN_OVERHEAD: usize = 16;

/// What is left of [`limits::PLAN_BYTES`]. Once a charge has failed, so does every later one.
pub struct Budget(Cell<Option<usize>>);

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self(Cell::new(Some(bytes)))
    }

    pub fn charge(&self, bytes: usize) -> Result<()> {
        self.0.set(self.0.get().and_then(|left| left.checked_sub(bytes)));
        self.0.get().map(drop).ok_or_else(|| {
            Error::limit(format!(
                "the file's variables, settings and patterns expand to more than the limit of {} MiB",
                limits::PLAN_BYTES >> 20
            ))
        })
    }

    /// For a copy of each.
    pub fn charge_texts(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        texts.into_iter().try_for_each(|text| self.charge(text.as_ref().len() + TEXT_OVERHEAD))
    }

    /// For compiling `pattern`, and matching it against `subject`.
    pub fn charge_pattern(&self, pattern: &str, subject: &str) -> Result<()> {
        self.charge((pattern.len() + PATTERN_OVERHEAD).saturating_mul(subject.len() + COMPILING))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use sandboxd_protocol::{ErrorKind, Result};

    use super::Budget;
    use crate::stages::plan_within;
    use crate::{Dockerfile, Options, Plan, limits};

    /// With a budget that is quick to use up.
    fn plan(text: &str) -> Result<Plan> {
        let build_args = BTreeMap::from(["GIVEN", "http_proxy"].map(|name| (name.to_owned(), "a".repeat(4000))));
        let build_args = build_args.into_iter().filter(|(name, _)| text.contains(name)).collect();
        let options = Options { build_args, target: None, architecture: "amd64" };
        plan_within(&Dockerfile::parse("file", text.as_bytes())?, &options, &BTreeMap::new(), &Budget::new(512 << 10))
    }

    #[test]
    fn whatever_a_file_multiplies_is_charged() {
        let large = "a".repeat(4000);
        let after = |line: &str| format!("FROM scratch AS a\n{}\n", line.replace("LARGE", &large));
        // The start of a file, and what follows it once without harm, and this many times.
        let cases = [
            (String::new(), "FROM scratch\nEXPOSE 0-999\n", 20),
            (after("") + "EXPOSE", " 0-999", 20),
            (format!("ARG A={large}\n"), "FROM scratch\nARG A\n", 200),
            (after(""), "ARG GIVEN\n", 200),
            (after("ARG http_proxy_"), "RUN a\n", 200),
            (after("SHELL [\"LARGE\"]"), "RUN a\n", 200),
            (after("SHELL [\"LARGE\"]"), "CMD a\n", 200),
            (after("USER LARGE"), "RUN a\n", 200),
            (after("USER LARGE"), "WORKDIR /a\n", 200),
            (after("WORKDIR LARGE"), "RUN a\n", 200),
            (after("WORKDIR LARGE"), "COPY a b\n", 200),
            (after("ARG A=LARGE"), "RUN a\n", 200),
            (after("ARG A=LARGE"), "LABEL a=${A:+}\n", 200),
            (after("ARG A=LARGE"), "LABEL a=${A#a}\n", 20),
            (after("ARG A=LARGE"), "FROM a\n", 200),
            (after("LABEL a=LARGE"), "FROM a\n", 200),
            (after(&format!("ARG A={}", "*/".repeat(10))), "COPY $A /\n", 20),
        ];
        for (start, repeated, count) in cases {
            plan(&format!("{start}{repeated}")).unwrap();
            let error = plan(&format!("{start}{}", repeated.repeat(count))).map(drop).expect_err(repeated);
            assert!(error.kind == ErrorKind::LimitExceeded && error.message.starts_with("file:"), "{error:?}");
        }
    }

    #[test]
    fn a_stage_that_is_not_needed_is_charged_for_its_error() {
        let file =
            |count| format!("FROM scratch AS a\nEXPOSE {}\n{}FROM scratch", "x".repeat(4000), "FROM a\n".repeat(count));
        plan(&file(1)).unwrap();
        assert_eq!(plan(&file(200)).map(drop).unwrap_err().kind, ErrorKind::LimitExceeded);
    }

    #[test]
    fn the_images_of_a_build_are_counted() {
        let copies = |count| String::from_iter((0..count).map(|tag| format!("COPY --from=a:{tag} a /\n")));
        let file = |count| format!("FROM scratch\n{}", copies(count));
        assert_eq!(plan(&file(limits::IMAGES)).unwrap().images.len(), limits::IMAGES);
        assert_eq!(plan(&file(limits::IMAGES + 1)).map(drop).unwrap_err().kind, ErrorKind::LimitExceeded);
    }
}
