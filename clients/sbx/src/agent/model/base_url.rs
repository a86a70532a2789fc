//! The address of a model's server, and from it that of each API.

use anyhow::{Context, Result};
use clap::ValueEnum;
use ureq::http::Uri;

use crate::agent::api::Api;

#[derive(Clone)]
pub struct BaseUrl {
    uri: Uri,
    /// Without a closing slash, and without an API's own path.
    path: String,
    /// The API whose path it ended in. Azure's portal, for one, shows such an address.
    pub api: Option<Api>,
}

impl BaseUrl {
    pub fn parse(text: &str) -> Result<Self> {
        let uri = text.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        // In what cannot be parsed, there is no telling where a login or a query ends.
        let shown = if text.contains(['@', '?']) { "the server's address".to_owned() } else { format!("`{text}`") };
        let uri = uri.with_context(|| format!("{shown} is not a base URL; write it like http://localhost:11434/v1"))?;
        let path = uri.path().trim_end_matches('/');
        let api = Api::value_variants().iter().copied().find(|api| path.ends_with(path_of(*api)));
        let path = path[..path.len() - api.map_or(0, |api| path_of(api).len())].to_owned();
        Ok(Self { uri, path, api })
    }

    /// Compatible servers' addresses end in /v1, and Anthropic's do not.
    pub fn looks_compatible(&self) -> bool {
        self.api.is_none() && self.path.ends_with("/v1")
    }

    pub fn host(&self) -> &str {
        self.uri.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn is_https(&self) -> bool {
        self.uri.scheme_str() == Some("https")
    }

    /// Where requests go.
    pub fn of(&self, api: Api) -> String {
        let query = self.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        self.join(self.authority(), api) + &query
    }

    /// For a message: without the login and the query, either of which may hold a key.
    pub fn shown(&self, api: Api) -> String {
        self.join(self.authority().rsplit('@').next().unwrap_or_default(), api)
    }

    /// What may be a key: the login, and each value in the query but for Azure's version.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        let login = self.authority().rsplit_once('@').map(|(login, _)| login);
        let fields = self.uri.query().unwrap_or_default().split('&').filter(|field| !field.starts_with("api-version="));
        fields.map(|field| field.split_once('=').map_or(field, |(_, value)| value)).chain(login)
    }

    fn authority(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }

    fn join(&self, authority: &str, api: Api) -> String {
        let path = self.path.strip_suffix("/v1").filter(|_| api == Api::Messages).unwrap_or(&self.path);
        format!("{}://{authority}{path}{}", self.uri.scheme_str().unwrap_or_default(), path_of(api))
    }
}

fn path_of(api: Api) -> &'static str {
    match api {
        Api::Messages => "/v1/messages",
        Api::Chat => "/chat/completions",
        Api::Responses => "/responses",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_goes_before_the_query() {
        for (base, api, expected) in [
            ("http://a.test", Api::Chat, "http://a.test/chat/completions"),
            ("http://a.test?v=1", Api::Responses, "http://a.test/responses?v=1"),
            (
                "http://a.test/d/?api-version=1&b=%2F/",
                Api::Chat,
                "http://a.test/d/chat/completions?api-version=1&b=%2F/",
            ),
            ("http://a.test/v1/?v=/v1#part", Api::Messages, "http://a.test/v1/messages?v=/v1"),
            ("http://[::1]:8/v1#part", Api::Chat, "http://[::1]:8/v1/chat/completions"),
            ("https://a.test/d/chat/completions?v=1", Api::Chat, "https://a.test/d/chat/completions?v=1"),
            ("https://a.test/v1/responses/", Api::Chat, "https://a.test/v1/chat/completions"),
        ] {
            assert_eq!(BaseUrl::parse(base).unwrap().of(api), expected);
        }
    }

    #[test]
    fn what_may_hold_a_key_is_sent_and_not_shown() {
        let base = BaseUrl::parse("http://ann:word@a.test:8/v1?key=word").unwrap();
        assert_eq!(base.of(Api::Responses), "http://ann:word@a.test:8/v1/responses?key=word");
        assert_eq!(base.shown(Api::Responses), "http://a.test:8/v1/responses");
        assert_eq!(Vec::from_iter(base.secrets()), ["word", "ann:word"]);
    }
}
