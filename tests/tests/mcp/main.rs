//! `sbx mcp`, driven by the official clients and by plain JSON-RPC.

mod approvals;
mod calls;
mod files;
mod installed;
mod messages;
mod official;
mod session;
mod sets;
mod snapshots;
mod terminals;
