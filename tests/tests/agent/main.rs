//! `sbx agent` in real sandboxes, against a scripted server on loopback. No real model is asked.

mod conversations;
mod failures;
mod people;
#[path = "../approval/person.rs"]
mod person;
mod script;
mod server;

/// Turns each `fn name(api: Api)` into the tests `name::anthropic` and `name::openai`.
macro_rules! in_both_formats {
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
        })*
    };
}
pub(crate) use in_both_formats;
