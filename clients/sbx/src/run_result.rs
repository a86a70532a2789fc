//! Reports how an attached command ended: as notes on standard error, or with `--json` as the result of `run_command`.

use anyhow::Result;
use sandboxd_protocol::Encoding;
use sandboxd_protocol::connection::Attached;
use sandboxd_protocol::processes::{Outcome, Ran};

use crate::context::Context;
use crate::relay::Sink;
use crate::{files, output};

pub fn report(context: &Context, attached: Attached, outcome: Outcome, sink: Sink) -> Result<()> {
    match sink {
        Sink::Streams => {
            output::explain(&outcome);
            if outcome.unapplied_changes {
                files::summarise(context, &attached.sandbox_id)?;
            }
        }
        Sink::Buffers(buffers) => {
            let [(stdout, lost_out), (stderr, lost_err)] = buffers.map(|buffer| {
                let (bytes, dropped) = buffer.with_gap_marked();
                (Encoding::Utf8.encode(&bytes), dropped)
            });
            let dropped_bytes = lost_out + lost_err;
            let (pid, sandbox_id, enforced) = (attached.pid, attached.sandbox_id, attached.enforced);
            output::json(&Ran {
                pid,
                sandbox_id,
                outcome,
                stdout,
                stderr,
                truncated: dropped_bytes > 0,
                dropped_bytes,
                enforced,
            })?;
        }
    }
    Ok(())
}
