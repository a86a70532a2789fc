//! `sbx mcp`, driven by the official clients and by plain JSON-RPC.

mod approvals;
mod calls;
mod official;
mod session;
