//! What ties a method's name to its parameters and result, and how parameters are parsed.

use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, text};

/// Implemented by each method's parameters. The type's doc comment describes the method.
pub trait Method: Serialize + DeserializeOwned + JsonSchema {
    const NAME: &'static str;
    /// Who may call it. The daemon checks this before it runs the method. Without a choice, it is closed.
    const CALLERS: Callers = Callers::Unrestricted("call this method");
    type Output: Serialize + DeserializeOwned + JsonSchema;

    /// Who may make this call, since some parameters of an open method choose policy or reach the host.
    fn callers(&self) -> Callers {
        Self::CALLERS
    }
}

/// Who may call a method. `use_sandbox` with `restrict` makes a connection a restricted one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Callers {
    /// Every connection. A restricted one sees only its own sandbox.
    All,
    /// No restricted connection. The text completes "cannot …" in the refusal.
    Unrestricted(&'static str),
    /// As `Unrestricted`, and also a restricted connection that `use_sandbox` has given `snapshots`.
    WithSnapshots(&'static str),
}

impl Callers {
    /// For a method that is open unless it is given a spec.
    pub(crate) fn unless_given<T>(spec: &Option<T>) -> Self {
        if spec.is_some() { Self::Unrestricted("give a spec") } else { Self::All }
    }
}

/// A result with no fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Empty {}

/// A method's name and schemas, for the reference and for tool lists.
#[derive(Debug, Clone, Copy)]
pub struct Description {
    pub name: &'static str,
    pub params: fn() -> Schema,
    pub result: fn() -> Schema,
}

/// Something to do with the type of every method. See [`crate::visit`].
pub trait Visitor {
    fn visit<M: Method>(&mut self);
}

/// Declares a family's methods as `"name": Params => Output, for CALLERS;`, and lists them in `METHODS`.
///
/// `CALLERS` is a variant of [`Callers`]. `All, or |call| …` decides from the parameters.
macro_rules! methods {
    ($($name:literal: $params:ty => $output:ty, for $callers:ident $(($why:literal))? $(, or |$call:ident| $by_call:expr)?;)*) => {
        $(impl $crate::Method for $params {
            const NAME: &'static str = $name;
            const CALLERS: $crate::method::Callers = $crate::method::Callers::$callers $(($why))?;
            type Output = $output;

            $(fn callers(&self) -> $crate::method::Callers {
                let $call = self;
                $by_call
            })?
        })*

        /// The methods of this family.
        pub const METHODS: &[$crate::method::Description] = &[$($crate::method::Description {
            name: $name,
            params: || schemars::schema_for!($params),
            result: || schemars::schema_for!($output),
        }),*];

        /// Shows `visitor` the type of each method of this family.
        pub fn visit(visitor: &mut impl $crate::method::Visitor) {
            $(visitor.visit::<$params>();)*
        }
    };
}
pub(crate) use methods;

/// Parses a JSON object of parameters. An error names the key, and for an unknown one the nearest known.
pub fn parse_params<T: DeserializeOwned>(json: &str) -> Result<T> {
    if !json.trim_start().starts_with('{') {
        return Err(Error::invalid("params must be an object with named parameters"));
    }
    let parse = |json: &str| serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json));
    let parsed = parse(json).or_else(|error| {
        let is_null = json.len() <= RETRIED_BYTES && error.inner().to_string().starts_with("invalid type: null");
        let Some(mut params) = is_null.then(|| serde_json::from_str(json).ok()).flatten() else { return Err(error) };
        drop_nulls(&mut params);
        parse(&params.to_string())
    });
    parsed.map_err(|error| {
        let full = error.inner().to_string();
        let cause = full.rsplit_once(" at line ").map_or(full.as_str(), |(cause, _)| cause);
        let cause = text::suggest_known(cause);
        let path = error.path().to_string();
        if path == "." || cause.contains(&format!("`{path}`")) {
            Error::invalid(cause)
        } else {
            Error::invalid(format!("{}: {cause}", text::shorten(&path, 200)))
        }
    })
}

/// As a tree, a request takes many times its size.
const RETRIED_BYTES: usize = 1 << 20;

/// A parameter that is null is absent, as is such a key of a step or a case. In `env`, null stays an error.
fn drop_nulls(params: &mut Value) {
    let Value::Object(keys) = params else { return };
    keys.retain(|_, value| !value.is_null());
    keys.values_mut().filter_map(Value::as_array_mut).flatten().for_each(drop_nulls);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_that_does_not_say_who_may_call_it_is_closed() {
        #[derive(Serialize, Deserialize, JsonSchema)]
        struct New;
        impl Method for New {
            const NAME: &'static str = "new";
            type Output = Empty;
        }
        assert!(matches!(New.callers(), Callers::Unrestricted(_)));
    }
}
