//! One repository at a registry or a mirror: authorized requests to it, and what its refusals mean.

use std::io;

use hyper::StatusCode;
use hyper::header::{self, HeaderMap};
use sandboxd_protocol::Error;
use serde::Deserialize;
use tokio::sync::OnceCell;
use url::Url;

use crate::auth::{Authorizer, Challenge, Renewal};
use crate::failure::{Failure, shown};
use crate::http::{self, Client, Response};
use crate::settings::{Location, MIRRORS_VARIABLE};
use crate::{limits, retry};

pub struct Source {
    pub location: Location,
    authorizer: Authorizer,
    /// The URL of the repository, once it is known whether that has TLS.
    base: OnceCell<Url>,
}

impl Source {
    pub fn new(mut location: Location) -> Self {
        let authorizer = Authorizer::new(location.login.take(), &location.repository);
        Self { location, authorizer, base: OnceCell::new() }
    }

    /// One try to get `KIND/WORD`, such as `blobs/sha256:…`. An answer that is not a success is a failure.
    pub async fn get(
        &self,
        client: &Client,
        (kind, word): (&str, &str),
        headers: HeaderMap,
    ) -> Result<Response, Failure> {
        let mut url = self.base.get_or_try_init(|| self.find_base(client)).await?.clone();
        url.set_path(&format!("/v2/{}/{kind}/{word}", self.location.repository));
        // The second renewal is for a token that another download fetched, and that has expired already.
        let mut renewals = 0..2;
        loop {
            let (authorization, mut headers) = (self.authorizer.current().await, headers.clone());
            headers.extend(authorization.clone().map(|value| (header::AUTHORIZATION, value)));
            let mut response = client.get(url.clone(), headers).await?;
            if response.status.is_success() {
                return Ok(response);
            }
            // A server that the registry redirects to may not ask for the login.
            let asks = response.status == StatusCode::UNAUTHORIZED && response.url.origin() == url.origin();
            let challenge = Challenge::find(&response.headers).filter(|_| asks && renewals.next().is_some());
            let failure = self.explain(&mut response, word).await;
            let Some(challenge) = challenge else { return Err(failure) };
            match self.authorizer.renew(client, &url, challenge, authorization.as_ref()).await? {
                Renewal::Done => {}
                Renewal::Impossible => return Err(failure),
                Renewal::Refused(mut response) => return Err(self.explain(&mut response, "token service").await),
            }
        }
    }

    /// A registry on loopback may speak plain HTTP without being listed.
    async fn find_base(&self, client: &Client) -> Result<Url, Error> {
        let Location { server, is_plain, mirror_of, .. } = &self.location;
        let with_scheme = |scheme| {
            Url::parse(&format!("{scheme}://{server}"))
                .map_err(|cause| Error::invalid(format!("`{server}` is not a registry's address: {cause}")))
        };
        let secure = with_scheme("https")?;
        let is_plain = *is_plain || (http::is_loopback(&secure) && !client.speaks_tls(&secure).await);
        let mut base = if is_plain { with_scheme("http")? } else { secure };
        if let Some(registry) = mirror_of {
            base.query_pairs_mut().append_pair("ns", registry);
        }
        Ok(base)
    }

    /// What an answer that is not a success means, to a request for `wanted`.
    async fn explain(&self, response: &mut Response, wanted: &str) -> Failure {
        let body = response.read("an error", limits::ANSWER_BYTES).await.unwrap_or_default();
        let reason = reason(&body).map(|reason| format!(": {}", shown(&self.authorizer.mask(reason))));
        let said = format!("{}{}", response.status.as_u16(), reason.unwrap_or_default());
        let (server, repository) = (http::server(&response.url), &self.location.repository);
        let transient = |error| Failure::Transient(error, retry::asked_wait(&response.headers));
        let failed = || Error::io(format!("ask {server}"), io::Error::other(format!("it answered {said}")));
        let log_in = match self.location.mirror_of {
            Some(_) => format!("put the mirror's USER:PASSWORD@ in its URL in {MIRRORS_VARIABLE}"),
            None => "log in with `docker login` or `podman login`, or use `sbx image pull --username`".to_owned(),
        };
        match response.status.as_u16() {
            401 | 403 if self.authorizer.login.is_some() => {
                Error::denied(format!("{server} refused the login for {repository} ({said})"))
                    .advise(format!("check the name and the account's rights, or {log_in}"))
                    .into()
            }
            401 | 403 => {
                Error::denied(format!("{server} wants a login for {repository}, or does not have it ({said})"))
                    .advise(format!("check the name, or {log_in}"))
                    .into()
            }
            404 => Error::not_found(format!("{server} has no {wanted} for {repository} ({said})"))
                .advise("check the image's name and tag")
                .into(),
            429 => transient(Error::limit(format!(
                "{server} has a rate limit, and it is reached ({said}); \
                try again later, log in for a higher one, or name a mirror in {MIRRORS_VARIABLE}"
            ))),
            408 | 500 | 502.. => transient(failed()),
            _ => failed().into(),
        }
    }
}

/// The first message in the body of an error.
fn reason(body: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Body {
        errors: Vec<Reason>,
    }
    #[derive(Deserialize)]
    struct Reason {
        code: Option<String>,
        message: Option<String>,
    }
    let Reason { code, message } = serde_json::from_slice::<Body>(body).ok()?.errors.into_iter().next()?;
    message.or(code)
}
