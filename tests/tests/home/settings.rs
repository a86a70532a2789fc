//! The user's settings for git and other tools are inside, and their secrets are not.
