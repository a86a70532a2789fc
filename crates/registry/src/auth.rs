//! Answers a registry's `WWW-Authenticate`: with the login itself, or with a token from the server that it names.

use base64::prelude::{BASE64_STANDARD, Engine};
use http_auth::ChallengeParser;
use hyper::header::{self, HeaderMap, HeaderValue};
use parking_lot::Mutex;
use sandboxd_protocol::Error;
use serde::Deserialize;
use url::{Url, form_urlencoded};

use crate::failure::Failure;
use crate::http::{self, Client, Response};
use crate::limits;
use crate::settings::Login;

#[derive(Debug, PartialEq, Eq)]
pub enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

/// What one repository is asked with.
pub struct Authorizer {
    pub login: Option<Login>,
    scope: String,
    /// The value of `Authorization`. The lock is held during a renewal, so that parallel downloads share one.
    current: tokio::sync::Mutex<Option<HeaderValue>>,
    /// What a server has been sent, and so could repeat in an error.
    sent: Mutex<Vec<String>>,
}

pub enum Renewal {
    /// There is a new value to try.
    Done,
    /// The login does not fit the challenge, or there is none.
    Impossible,
    /// The token server gave this answer in place of a token.
    Refused(Box<Response>),
}

impl Challenge {
    /// A token is preferred, since it keeps the login from most requests.
    pub fn find(headers: &HeaderMap) -> Option<Self> {
        let values = headers.get_all(header::WWW_AUTHENTICATE).into_iter().filter_map(|value| value.to_str().ok());
        let known = values.flat_map(|value| ChallengeParser::new(value).map_while(Result::ok)).filter_map(|found| {
            let param = |name: &str| {
                found.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, it)| it.to_unescaped())
            };
            match found.scheme.to_ascii_lowercase().as_str() {
                "basic" => Some(Self::Basic),
                "bearer" => Some(Self::Bearer { realm: param("realm")?, service: param("service") }),
                _ => None,
            }
        });
        known.min_by_key(|challenge| *challenge == Self::Basic)
    }
}

impl Authorizer {
    pub fn new(login: Option<Login>, repository: &str) -> Self {
        let sent = match &login {
            Some(Login::Password { username, password }) => vec![encode(username, &password.0), password.0.clone()],
            Some(Login::IdentityToken(token)) => {
                vec![form_urlencoded::byte_serialize(token.0.as_bytes()).collect(), token.0.clone()]
            }
            None => Vec::new(),
        };
        Self { login, scope: format!("repository:{repository}:pull"), current: None.into(), sent: sent.into() }
    }

    pub async fn current(&self) -> Option<HeaderValue> {
        self.current.lock().await.clone()
    }

    /// Replaces `stale`, which the registry at `url` has answered with `challenge`.
    pub async fn renew(
        &self,
        client: &Client,
        url: &Url,
        challenge: Challenge,
        stale: Option<&HeaderValue>,
    ) -> Result<Renewal, Failure> {
        let mut current = self.current.lock().await;
        if current.as_ref() != stale {
            return Ok(Renewal::Done);
        }
        let Challenge::Bearer { realm, service } = challenge else {
            *current = self.basic();
            return Ok(if current.as_ref() == stale { Renewal::Impossible } else { Renewal::Done });
        };
        let mut response = self.ask_for_token(client, client.follow(url, &realm)?, service).await?;
        if !response.status.is_success() {
            return Ok(Renewal::Refused(Box::new(response)));
        }
        let token = parse_token(&response.read("the token", limits::ANSWER_BYTES).await?);
        let value = token.as_ref().and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok());
        let no_token = || Error::invalid(format!("the token server {} gave no token", http::server(&response.url)));
        *current = Some(value.ok_or_else(no_token)?);
        self.sent.lock().extend(token);
        Ok(Renewal::Done)
    }

    /// A server's text without the login and the tokens.
    pub fn mask(&self, text: String) -> String {
        self.sent.lock().iter().filter(|sent| !sent.is_empty()).fold(text, |text, sent| text.replace(sent, "***"))
    }

    async fn ask_for_token(
        &self,
        client: &Client,
        mut realm: Url,
        service: Option<String>,
    ) -> Result<Response, Failure> {
        if self.login.is_some() && realm.scheme() == "http" && !http::is_loopback(&realm) {
            let message = format!("the token server {} speaks plain HTTP, so it gets no login", http::server(&realm));
            return Err(Error::denied(message).advise("have it serve HTTPS, or pull with no login").into());
        }
        let params = service.iter().map(|service| ("service", service.as_str())).chain([("scope", &*self.scope)]);
        if let Some(Login::IdentityToken(token)) = &self.login {
            let grant = [("grant_type", "refresh_token"), ("refresh_token", &token.0), ("client_id", "sandboxd")];
            let form =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(grant).extend_pairs(params).finish();
            return client.post_form(&realm, form).await;
        }
        realm.query_pairs_mut().extend_pairs(params);
        client.get(realm, self.basic().map(|value| (header::AUTHORIZATION, value)).into_iter().collect()).await
    }

    fn basic(&self) -> Option<HeaderValue> {
        let Some(Login::Password { username, password }) = &self.login else { return None };
        HeaderValue::try_from(format!("Basic {}", encode(username, &password.0))).ok()
    }
}

fn encode(username: &str, password: &str) -> String {
    BASE64_STANDARD.encode(format!("{username}:{password}"))
}

fn parse_token(answer: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Answer {
        token: Option<String>,
        access_token: Option<String>,
    }
    let Answer { token, access_token } = serde_json::from_slice(answer).ok()?;
    [token, access_token].into_iter().flatten().find(|token| !token.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_are_read_as_registries_write_them() {
        let bearer = |service: Option<&str>| {
            Some(Challenge::Bearer { realm: "https://a.example/t".into(), service: service.map(Into::into) })
        };
        for (value, challenge) in [
            (r#"Bearer realm="https://a.example/t",service="reg",scope="repository:a:pull,push""#, bearer(Some("reg"))),
            (r#"Basic realm="x", bearer Realm="https://a.example/t""#, bearer(None)),
            (r#"Basic realm="Registry Realm""#, Some(Challenge::Basic)),
            (r#"Bearer service="reg""#, None),
            ("Negotiate", None),
        ] {
            let headers = HeaderMap::from_iter([(header::WWW_AUTHENTICATE, value.parse().unwrap())]);
            assert_eq!(Challenge::find(&headers), challenge, "{value}");
        }
    }
}
