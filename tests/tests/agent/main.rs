//! `sbx agent` in real sandboxes, against a scripted server on loopback. No real model is asked.

mod conversations;
mod failures;
mod people;
#[path = "../approval/person.rs"]
mod person;
mod responses;
mod responses_form;
mod script;
mod server;
mod servers;

/// Turns each `fn name(api: Api)` into the tests `name::anthropic`, `name::openai` and `name::responses`.
macro_rules! in_every_api {
    ($($name:ident),* $(,)?) => {
        $(mod $name {
            #[test]
            fn anthropic() {
                super::$name($crate::script::Api::Anthropic);
            }

            #[test]
            fn openai() {
                super::$name($crate::script::Api::Openai);
            }

            #[test]
            fn responses() {
                super::$name($crate::script::Api::Responses);
            }
        })*
    };
}
pub(crate) use in_every_api;
