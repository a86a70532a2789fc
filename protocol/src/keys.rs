//! Declares the structs whose keys are all optional: the sections of a profile, and many methods' parameters.

/// Declares a struct of optional keys: unknown ones are refused, and absent ones are not written.
macro_rules! keys {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$field_meta])* #[serde(default, skip_serializing_if = "crate::keys::is_default")] pub $field: $type,)*
        }
    };
}
pub(crate) use keys;

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
