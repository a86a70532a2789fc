//! Which server, API, model and key to use, from the flags and the providers' usual variables.

use anyhow::{Result, bail, ensure};
use sandboxd_protocol::secrets::SecretValue;
use sandboxd_protocol::spec::Spec;
use serde_json::{Map, Value};

use super::base_url::BaseUrl;
use crate::agent::api::Api;

/// A shorter key is a placeholder for a local server, and may well be part of other text.
const SHORTEST_SECRET: usize = 8;
/// Sent as a bearer token, where Anthropic's own key has a header of its own.
const ANTHROPIC_TOKEN: &str = "ANTHROPIC_AUTH_TOKEN";
/// The fields of Chat Completions that Responses lacks, or has in another form.
const CHAT_FIELDS: &str = "audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens \
    max_tokens messages modalities n prediction presence_penalty reasoning_effort response_format seed stop \
    stream_options tool_choice tools verbosity web_search_options";

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct EndpointArgs {
    /// anthropic, deepseek, or openai for any compatible server [default: the one whose variables are set]
    #[arg(long, value_name = "NAME", value_parser = PROVIDERS.map(|provider| provider.name), hide_possible_values = true)]
    provider: Option<String>,
    /// messages, chat (Chat Completions) or responses [default: responses at OpenAI itself, chat at compatible servers]
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    api: Option<Api>,
    /// The model [default: $ANTHROPIC_MODEL, $OPENAI_MODEL or $DEEPSEEK_MODEL, else the provider's usual one]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The server, such as http://localhost:11434/v1 [default: $ANTHROPIC_BASE_URL or the like, else the provider's]
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The key. Other users can see a flag, so prefer $ANTHROPIC_API_KEY, $OPENAI_API_KEY or $DEEPSEEK_API_KEY
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Fields to set in each request, such as '{"max_tokens": 32000}'. Null removes one
    #[arg(long, value_name = "JSON", value_parser = object)]
    extra_body: Option<Map<String, Value>>,
    /// How often to repeat a request that failed for a passing reason
    #[arg(long, value_name = "N", default_value_t = 5)]
    max_retries: u32,
}

#[derive(Clone)]
pub struct Endpoint {
    pub api: Api,
    /// Those that a resumed conversation may be in.
    possible_apis: Vec<Api>,
    pub base_url: BaseUrl,
    pub is_providers_own: bool,
    pub model: String,
    pub extra_body: Map<String, Value>,
    pub max_retries: u32,
    key: Option<Key>,
}

#[derive(Clone)]
enum Key {
    Anthropic(String),
    Bearer(String),
}

#[derive(Clone, Copy, PartialEq)]
struct Provider {
    /// In upper case, also the start of its variables' names.
    name: &'static str,
    apis: &'static [Api],
    base_url: &'static str,
    model: &'static str,
}

const ANTHROPIC: Provider = Provider {
    name: "anthropic",
    apis: &[Api::Messages],
    base_url: "https://api.anthropic.com",
    model: "claude-sonnet-5-6",
};
const OPENAI: Provider = Provider {
    name: "openai",
    apis: &[Api::Chat, Api::Responses],
    base_url: "https://api.openai.com/v1",
    model: "gpt-5.5",
};
const DEEPSEEK: Provider =
    Provider { name: "deepseek", base_url: "https://api.deepseek.com", model: "deepseek-flash", ..OPENAI };
const PROVIDERS: [Provider; 3] = [ANTHROPIC, OPENAI, DEEPSEEK];

impl Provider {
    /// Whether that is the provider's own server, or a regional one such as `eu.api.openai.com`.
    fn serves(&self, base_url: &BaseUrl) -> bool {
        let own = BaseUrl::parse(self.base_url);
        own.is_ok_and(|own| format!(".{}", base_url.host().to_lowercase()).ends_with(&format!(".{}", own.host())))
    }

    fn variable(&self, ending: &str) -> String {
        format!("{}_{ending}", self.name.to_uppercase())
    }
}

impl EndpointArgs {
    /// `lookup` gives a variable's value.
    pub fn resolve(self, lookup: impl Fn(&str) -> Option<String>) -> Result<Endpoint> {
        let lookup = |name: &str| lookup(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let own = |provider: &Provider, ending| lookup(&provider.variable(ending));
        let token = |provider: &Provider| lookup(ANTHROPIC_TOKEN).filter(|_| *provider == ANTHROPIC);
        let given_url = self.base_url.as_deref().map(BaseUrl::parse).transpose()?;
        let api = self.api.or(given_url.as_ref().and_then(|url| url.api));
        let speaks = |provider: &Provider| api.is_none_or(|api| provider.apis.contains(&api));
        let first = |test: &dyn Fn(&Provider) -> bool| PROVIDERS.into_iter().filter(speaks).find(test);
        let provider = (PROVIDERS.into_iter().find(|provider| Some(provider.name) == self.provider.as_deref()))
            .or_else(|| first(&|it| *it == OPENAI && given_url.as_ref().is_some_and(BaseUrl::looks_compatible)))
            .or_else(|| first(&|provider| own(provider, "BASE_URL").is_some()))
            .or_else(|| first(&|provider| own(provider, "API_KEY").or(token(provider)).is_some()))
            .or_else(|| first(&|provider| given_url.is_some() && (api.is_some() || *provider == OPENAI)))
            .or_else(|| first(&|_| api.is_some() && self.api_key.is_none()));
        let Some(provider) = provider else {
            ensure!(
                self.api_key.is_none(),
                "say whose key that is, with `--provider anthropic`, `openai` or `deepseek`"
            );
            bail!(
                "no API key is set; set ANTHROPIC_API_KEY, OPENAI_API_KEY or DEEPSEEK_API_KEY, or name a local server \
                 with `--base-url` and `--model`"
            );
        };

        let key = self.api_key.or_else(|| own(&provider, "API_KEY"));
        let key = key.map(if provider == ANTHROPIC { Key::Anthropic } else { Key::Bearer });
        let key = key.or_else(|| token(&provider).map(Key::Bearer));
        let base_url = self.base_url.or_else(|| own(&provider, "BASE_URL"));
        ensure!(key.is_some() || base_url.is_some(), "no API key is set; set {}", provider.variable("API_KEY"));
        ensure!(
            key.iter().flat_map(|key| key.secret().bytes()).all(|byte| byte.is_ascii_graphic()),
            "the API key holds a space or a character that is not ASCII; copy it again"
        );
        let base_url = BaseUrl::parse(base_url.as_deref().unwrap_or(provider.base_url))?;
        let (is_providers_own, extra_body) = (provider.serves(&base_url), self.extra_body.unwrap_or_default());
        let named_api = api.or(base_url.api);
        if let Some(api) = named_api.filter(|api| !provider.apis.contains(api)) {
            bail!("the provider {} has no API `{}`; {}", provider.name, api.name(), flags_for(api));
        }
        // OpenAI's newer models take tools only in Responses, which many compatible servers lack.
        let is_for_chat = CHAT_FIELDS.split(' ').any(|field| extra_body.contains_key(field));
        let prefers_responses = provider == OPENAI && is_providers_own && !is_for_chat;
        Ok(Endpoint {
            api: named_api.unwrap_or(if prefers_responses { Api::Responses } else { provider.apis[0] }),
            possible_apis: named_api.map_or_else(|| provider.apis.to_vec(), |api| vec![api]),
            base_url,
            is_providers_own,
            model: self.model.or_else(|| own(&provider, "MODEL")).unwrap_or_else(|| provider.model.to_owned()),
            extra_body,
            max_retries: self.max_retries,
            key,
        })
    }
}

impl Endpoint {
    /// Takes on the API of a saved conversation, unless the user has chosen another.
    pub fn go_on_in(&mut self, api: Api) -> Result<()> {
        ensure!(self.possible_apis.contains(&api), "that conversation is in another API's form; {}", flags_for(api));
        self.api = api;
        Ok(())
    }

    pub fn headers(&self) -> impl Iterator<Item = (&'static str, String)> {
        let key = self.key.as_ref().map(|key| match key {
            Key::Anthropic(secret) => ("x-api-key", secret.clone()),
            Key::Bearer(secret) => ("authorization", format!("Bearer {secret}")),
        });
        key.into_iter().chain((self.api == Api::Messages).then(|| ("anthropic-version", "2023-06-01".to_owned())))
    }

    /// Takes the key out of the environment that a profile may inherit from, and refuses a spec that sets it.
    pub fn keep_key_out_of(&self, spec: &mut Spec) -> Result<()> {
        let holds_key = |value: &str| self.secrets().any(|secret| value.contains(secret));
        if let Some((name, _)) = spec.env.set.iter().find(|(_, value)| holds_key(value)) {
            bail!(
                "`-e {name}` would put the model's key in the sandbox; leave it out, or give the sandbox another key"
            );
        }
        let is_key =
            |name: &str| name == ANTHROPIC_TOKEN || PROVIDERS.iter().any(|known| known.variable("API_KEY") == name);
        // With `--secret` it is the user's choice that commands can use it.
        let named = spec.secrets.keys().filter_map(|name| Some((name.clone(), SecretValue(std::env::var(name).ok()?))));
        spec.secret_values.extend(Vec::from_iter(named));
        spec.caller_env.iter_mut().for_each(|all| all.retain(|name, value| !is_key(name) && !holds_key(value)));
        Ok(())
    }

    /// A server may quote the key, or the request's address, in an error.
    pub fn without_key(&self, text: &str) -> String {
        self.secrets().fold(text.to_owned(), |text, secret| text.replace(secret, "[key]"))
    }

    fn secrets(&self) -> impl Iterator<Item = &str> {
        self.key.iter().map(Key::secret).chain(self.base_url.secrets()).filter(|secret| secret.len() >= SHORTEST_SECRET)
    }
}

impl Key {
    fn secret(&self) -> &str {
        let (Self::Anthropic(secret) | Self::Bearer(secret)) = self;
        secret
    }
}

fn flags_for(api: Api) -> String {
    let provider = if ANTHROPIC.apis.contains(&api) { ANTHROPIC } else { OPENAI };
    format!("it needs `--provider {}` and `--api {}`", provider.name, api.name())
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|cause| format!("it must be a JSON object: {cause}"))
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    /// The URL and the key's header that these flags and `NAME=value` words give.
    fn chosen(flags: &str, variables: &str) -> String {
        let command = EndpointArgs::augment_args(clap::Command::new("agent").no_binary_name(true));
        let args = EndpointArgs::from_arg_matches(&command.get_matches_from(flags.split_whitespace())).unwrap();
        let value = |name: &str, word: &str| Some(word.strip_prefix(name)?.strip_prefix('=')?.to_owned());
        match args.resolve(|name| variables.split(' ').find_map(|word| value(name, word))) {
            Ok(endpoint) => format!("{} {:?}", endpoint.base_url.of(endpoint.api), endpoint.headers().next()),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn each_key_goes_to_its_own_provider() {
        let both = "ANTHROPIC_API_KEY=a OPENAI_API_KEY=o";
        for (flags, variables, expected) in [
            ("", both, r#"https://api.anthropic.com/v1/messages Some(("x-api-key", "a"))"#),
            ("--provider openai", both, r#"https://api.openai.com/v1/responses Some(("authorization", "Bearer o"))"#),
            (
                "",
                "DEEPSEEK_API_KEY=d",
                r#"https://api.deepseek.com/chat/completions Some(("authorization", "Bearer d"))"#,
            ),
            ("--base-url http://a.test/v1/", "ANTHROPIC_API_KEY=a", "http://a.test/v1/chat/completions None"),
            ("", "ANTHROPIC_API_KEY=a OPENAI_BASE_URL=http://a.test", "http://a.test/chat/completions None"),
            (
                "",
                "ANTHROPIC_AUTH_TOKEN=t ANTHROPIC_BASE_URL=http://a.test/v1",
                r#"http://a.test/v1/messages Some(("authorization", "Bearer t"))"#,
            ),
            ("--provider deepseek", both, "no API key is set; set DEEPSEEK_API_KEY"),
        ] {
            assert_eq!(chosen(flags, variables), expected);
        }
        assert!(chosen("--base-url localhost:11434", "").contains("is not a base URL"));
        assert!(chosen("", "ANTHROPIC_API_KEY=").starts_with("no API key is set"));
    }

    #[test]
    fn the_api_is_the_named_one_or_the_servers_best() {
        let (openai, both) = ("OPENAI_API_KEY=o", "ANTHROPIC_API_KEY=a OPENAI_API_KEY=o");
        for (flags, variables, expected) in [
            ("", openai, "https://api.openai.com/v1/responses "),
            ("--base-url https://eu.api.openai.com/v1", both, "https://eu.api.openai.com/v1/responses "),
            ("--base-url http://api.openai.com.test/v1", both, "http://api.openai.com.test/v1/chat/completions "),
            ("--api chat", both, "https://api.openai.com/v1/chat/completions "),
            (r#"--extra-body {"reasoning_effort":"none"}"#, openai, "https://api.openai.com/v1/chat/completions "),
            (r#"--extra-body {"reasoning":{"effort":"low"}}"#, openai, "https://api.openai.com/v1/responses "),
            ("--api responses --base-url http://a.test", "ANTHROPIC_API_KEY=a", "http://a.test/responses None"),
            (
                "--api messages --base-url http://a.test/v1",
                openai,
                r#"http://a.test/v1/messages Some(("anthropic-version""#,
            ),
            ("--base-url http://a.test/v1?v=1", "ANTHROPIC_API_KEY=a", "http://a.test/v1/chat/completions?v=1 None"),
            ("--base-url http://a.test/d/responses?v=1", "ANTHROPIC_API_KEY=a", "http://a.test/d/responses?v=1 None"),
            ("", "OPENAI_BASE_URL=http://a.test/v1/responses", "http://a.test/v1/responses None"),
            ("--api responses", "ANTHROPIC_API_KEY=a", "no API key is set; set OPENAI_API_KEY"),
            ("--api chat --api-key k", "", "say whose key that is"),
            ("--api responses --provider anthropic", both, "the provider anthropic has no API `responses`"),
        ] {
            assert!(chosen(flags, variables).starts_with(expected), "{flags}: {}", chosen(flags, variables));
        }
    }
}
