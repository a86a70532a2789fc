//! From what was observed and what a command complained of to the denials in its result, and their events.

use std::path::PathBuf;

use sandboxd_protocol::Pid;
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::{Denial, DenialKind};

use super::hints::{self, Ending};
use crate::events::Events;
use crate::instance::Instance;
use crate::limits;

/// How a command ended.
pub struct Ended {
    pub ending: Ending,
    pub cwd: PathBuf,
    /// The end of its error output.
    pub complaints: Vec<u8>,
    /// It ran without approval, and so with no right to write or connect.
    pub only_as_reader: bool,
}

/// Adds the inferred denials to the `observed`.
pub async fn add_inferred(observed: &mut Vec<Denial>, instance: &Instance, ended: Ended) {
    let Ended { ending, cwd, complaints, only_as_reader } = ended;
    if !ending.has_complaint(&complaints) {
        return;
    }
    let as_reader = (only_as_reader && ending == Ending::Failure).then(|| hints::as_reader(&complaints));
    let mut inferred = hints::for_command(instance, cwd, complaints, ending).await;
    let saw_network = observed.iter().any(|denial| denial.kind == DenialKind::Network);
    inferred.retain(|it| !((saw_network && it.kind == DenialKind::Network) || observed.contains(it)));
    observed.extend(as_reader.flatten().filter(|_| inferred.is_empty()).into_iter().chain(inferred));
}

/// Makes them ready for a result. `lasting` is the name of a sandbox that lives on, and so can be widened.
pub fn complete(denials: &mut Vec<Denial>, instance: &Instance, lasting: Option<&str>) {
    denials.truncate(limits::DENIALS);
    if let Some(name) = lasting.filter(|_| !denials.is_empty()) {
        hints::offer_widening(denials, &instance.view(), name);
    }
}

pub fn publish<'a>(denials: impl IntoIterator<Item = &'a Denial>, events: &Events, sandbox_id: &str, pid: Pid) {
    // Those of the network were published as they happened.
    for denial in denials.into_iter().filter(|denial| denial.kind != DenialKind::Network) {
        events.publish(|| Event::Denial { sandbox_id: sandbox_id.to_owned(), pid: Some(pid), denial: denial.clone() });
    }
}
