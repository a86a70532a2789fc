//! Pulling, importing, listing and removing images.
