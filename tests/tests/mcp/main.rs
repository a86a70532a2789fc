//! `sbx mcp`, driven by the official clients and by plain JSON-RPC.

mod approvals;
mod calls;
mod messages;
mod official;
mod session;
