//! The caller's images, and the store helpers that unpack them and that work on files of a system's users.
//!
//! The worker parses nothing of an image. It hashes documents, passes on descriptors, and checks the helpers' answers.

mod add;
mod build_layers;
mod downloads;
mod import;
mod layout;
mod pull;
mod registry_helper;
mod staging;
mod store;
mod store_helper;
mod trees;
mod usage;

pub use self::add::advise_on_room;
pub use self::build_layers::BuildLayers;
pub use self::import::import;
pub use self::pull::Puller;
pub use self::staging::Staging;
pub use self::store::ImageStore;
pub use self::store_helper::ask_about_trees;
pub use self::trees::{measure_tree, remove_tree};
