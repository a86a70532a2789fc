//! Sends each method to its family's module.

mod approval;
mod changes;
mod files;
mod network;
mod processes;
mod sandboxes;
mod terminals;

use sandboxd_protocol::connection::{Greeting, Hello};
use sandboxd_protocol::method::parse_params;
use sandboxd_protocol::tools::{self, ListTools, Tools};
use sandboxd_protocol::{Error, Method, Result};
use serde_json::value::RawValue;

pub use self::sandboxes::use_sandbox;
pub use self::terminals::session;
use super::client::Client;
use crate::limits;

/// Runs the method named `method`. Dropping the future cancels it.
pub async fn call(client: &Client, method: &str, params: String) -> Result<Box<RawValue>> {
    macro_rules! serve {
        ($($handler:path,)*) => {
            $(if method == name_of($handler) {
                return Box::pin(run(client, params, $handler)).await;
            })*
        };
    }
    serve! {
        processes::run_command,
        processes::list_processes,
        processes::process_stats,
        processes::wait_for_process,
        processes::read_process_output,
        processes::write_process_input,
        processes::kill_process,
        sandboxes::create_sandbox,
        sandboxes::list_sandboxes,
        sandboxes::destroy_sandbox,
        sandboxes::explain,
        sandboxes::list_profiles,
        sandboxes::show_profile,
        terminals::open_shell,
        terminals::shell_exec,
        terminals::shell_write,
        terminals::shell_keys,
        terminals::shell_read,
        terminals::shell_expect,
        terminals::shell_expect_cases,
        terminals::shell_wait,
        terminals::shell_batch,
        terminals::shell_signal,
        terminals::shell_screen,
        terminals::shell_resize,
        terminals::shell_close,
        terminals::list_shells,
        files::read_file,
        files::write_file,
        files::list_dir,
        files::stat_path,
        files::make_dir,
        files::remove_path,
        files::move_path,
        files::make_link,
        files::set_mode,
        changes::list_changes,
        changes::diff_changes,
        changes::apply_changes,
        changes::discard_changes,
        approval::check_command,
        approval::list_approvals,
        approval::resolve_approval,
        approval::list_rules,
        approval::remove_rule,
        approval::read_audit,
        network::fetch_url,
        network::publish_port,
        network::unpublish_port,
        network::list_learned_hosts,
        list_tools,
        hello,
    }
    Err(Error::unsupported(format!("`{method}` is not served by this daemon")))
}

/// A handler's method follows from the type of its parameters.
fn name_of<'a, M: Method, F>(_: impl FnOnce(&'a Client, M) -> F) -> &'static str {
    M::NAME
}

async fn run<'a, M: Method, F: Future<Output = Result<M::Output>>>(
    client: &'a Client,
    params: String,
    handler: impl FnOnce(&'a Client, M) -> F,
) -> Result<Box<RawValue>> {
    let request = parse_params(&params)?;
    drop(params);
    serde_json::value::to_raw_value(&handler(client, request).await?)
        .map_err(|cause| Error::io("write the result", cause))
}

async fn list_tools(_: &Client, request: ListTools) -> Result<Tools> {
    Ok(tools::list(&request))
}

async fn hello(client: &Client, _: Hello) -> Result<Greeting> {
    let settings = &client.worker.settings;
    let limits = limits::ALL.iter().copied().chain([("SANDBOXES", settings.sandboxes)]);
    Ok(Greeting {
        name: "sandboxd".to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        protocol: sandboxd_protocol::PROTOCOL_VERSION,
        features: sandboxd_protocol::method_names().map(str::to_owned).collect(),
        limits: limits.map(|(name, value)| (name.to_lowercase(), value as u64)).collect(),
        rootless: settings.privilege == sandbox_core::plan::Privilege::Rootless,
    })
}
