//! The options of an instruction, or of one `--mount`. Each is taken as it is used, and any that is left is refused.

use parse_dockerfile::Flag;
use sandboxd_protocol::{Error, Result, text};

use crate::variables::Variables;

/// These can name an image, which a stage's variables have no part in. Their values are left as they are written.
const UNEXPANDED: [&str; 2] = ["from", "mount"];

pub struct Flags {
    /// What is written before a name.
    prefix: &'static str,
    given: Vec<(String, Option<String>)>,
    known: Vec<&'static str>,
}

impl Flags {
    pub fn new(flags: &[Flag<'_>], variables: &Variables<'_>) -> Result<Self> {
        let expand = |flag: &Flag<'_>| {
            let value = match &flag.value {
                Some(value) if UNEXPANDED.contains(&&*flag.name.value) => Some(value.value.to_string()),
                value => value.as_ref().map(|value| variables.expand_list(&value.value)).transpose()?,
            };
            Ok((flag.name.value.to_string(), value))
        };
        Ok(Self { prefix: "--", given: flags.iter().map(expand).collect::<Result<_>>()?, known: Vec::new() })
    }

    /// From `name=value,name…`.
    pub fn in_list(list: &str) -> Self {
        let entry = |entry: &str| match entry.split_once('=') {
            Some((name, value)) => (name.to_lowercase(), Some(value.to_owned())),
            None => (entry.to_lowercase(), None),
        };
        Self { prefix: "", given: list.split(',').map(entry).collect(), known: Vec::new() }
    }

    /// The values of one that may be repeated. `names` are its spellings.
    pub fn all(&mut self, names: &[&'static str]) -> Result<Vec<String>> {
        let missing = Error::invalid(format!("`{}{}` needs `=` and a value", self.prefix, names[0]));
        self.take(names).into_iter().collect::<Option<_>>().ok_or(missing)
    }

    /// An empty value counts as none.
    pub fn value(&mut self, names: &[&'static str]) -> Result<Option<String>> {
        match &mut self.all(names)?[..] {
            [_, _, ..] => Err(Error::invalid(format!("`{}{}` is given twice; keep one", self.prefix, names[0]))),
            values => Ok(values.first_mut().map(std::mem::take).filter(|value| !value.is_empty())),
        }
    }

    pub fn switch(&mut self, names: &[&'static str]) -> Result<Option<bool>> {
        let malformed = Error::invalid(format!("`{}{}` takes true or false", self.prefix, names[0]));
        let parse = |value: Option<String>| value.map_or(Ok(true), |value| value.to_lowercase().parse());
        self.take(names).pop().map(parse).transpose().map_err(|_| malformed)
    }

    pub fn finish(self) -> Result<()> {
        let (Some((name, _)), prefix) = (self.given.first(), self.prefix) else { return Ok(()) };
        let advice = match text::nearest(name, self.known) {
            Some(near) => format!("did you mean `{prefix}{near}`?"),
            None => "leave it out".to_owned(),
        };
        Err(Error::unsupported(format!("the option `{prefix}{name}` is not supported here")).advise(advice))
    }

    fn take(&mut self, names: &[&'static str]) -> Vec<Option<String>> {
        self.known.extend(names);
        self.given.extract_if(.., |(name, _)| names.contains(&name.as_str())).map(|(_, value)| value).collect()
    }
}
