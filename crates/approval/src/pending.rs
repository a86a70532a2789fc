//! Approvals that wait to be answered or used. They live in memory, and end with the worker.

use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use sandboxd_audit::timestamp;
use sandboxd_protocol::approval::{Answer, PendingApproval, Reason};
use sandboxd_protocol::{Error, Result, text};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::call::Call;
use crate::limits::{MAX_COMMAND_BYTES, MAX_PENDING, MAX_PENDING_PER_SANDBOX};
use crate::policy::Verdict;
use crate::rules::Prefix;

#[derive(Default)]
pub struct Pending(Mutex<Vec<Entry>>);

struct Entry {
    question: Question,
    fingerprint: [u8; 32],
    deadline: Instant,
    answer: watch::Sender<Option<Answer>>,
}

#[derive(Clone)]
pub struct Question {
    pub shown: PendingApproval,
    pub prefixes: Vec<Prefix>,
    /// The workspace's exact path. The one in `shown` is escaped and may be cut.
    pub workspace: String,
}

pub enum Asked {
    New(Box<PendingApproval>),
    /// The id of the same question, still open.
    Already(String),
}

impl Pending {
    /// `lifetime` is from the question to the use of its answer.
    pub fn ask(&self, call: &Call, verdict: Verdict, lifetime: Duration) -> Result<Asked> {
        let fingerprint = call.fingerprint();
        let mut entries = self.live();
        if let Some(entry) = entries.iter().find(|entry| entry.fingerprint == fingerprint && entry.is_open()) {
            return Ok(Asked::Already(entry.question.shown.approval_id.clone()));
        }
        let own = |entry: &Entry| entry.question.shown.sandbox_id.as_deref() == call.sandbox_id;
        let full = |entries: &[Entry]| {
            entries.len() >= MAX_PENDING || entries.iter().filter(|entry| own(entry)).count() >= MAX_PENDING_PER_SANDBOX
        };
        if full(&entries) {
            // Make room by dropping the denied approvals that no call is waiting on.
            entries.retain(|entry| *entry.answer.borrow() != Some(Answer::Deny) || entry.answer.receiver_count() > 0);
        }
        if full(&entries) {
            return Err(Error::limit(format!(
                "too many approvals are pending ({MAX_PENDING_PER_SANDBOX} a sandbox, {MAX_PENDING} in all); \
                 answer some with `sbx approvals`, or wait for them to expire"
            )));
        }
        let shown = show(call, &verdict, lifetime);
        entries.push(Entry {
            question: Question { shown: shown.clone(), prefixes: verdict.prefixes, workspace: call.workspace.into() },
            fingerprint,
            deadline: Instant::now() + lifetime,
            answer: watch::Sender::new(None),
        });
        Ok(Asked::New(Box::new(shown)))
    }

    pub fn list(&self, sandbox_id: Option<&str>) -> Vec<PendingApproval> {
        let entries = self.live();
        let open = entries.iter().filter(|entry| entry.is_open()).map(|entry| &entry.question.shown);
        open.filter(|shown| sandbox_id.is_none() || shown.sandbox_id.as_deref() == sandbox_id).cloned().collect()
    }

    pub fn question(&self, id: &str) -> Result<Question> {
        open_entry(&self.live(), id).map(|entry| entry.question.clone())
    }

    pub fn answer(&self, id: &str, answer: Answer) -> Result<()> {
        open_entry(&self.live(), id)?.answer.send_replace(Some(answer));
        Ok(())
    }

    pub fn withdraw(&self, unwanted: impl Fn(&PendingApproval) -> bool) {
        self.live().retain(|entry| !unwanted(&entry.question.shown));
    }

    /// Waits for the answer and uses it up. Until then, dropping the future leaves the approval as it was.
    pub async fn redeem(&self, id: &str, call: &Call<'_>) -> Result<(), (Reason, Error)> {
        let invalid = |error| (Reason::InvalidApproval, error);
        let fingerprint = call.fingerprint();
        let (mut answer, deadline) = match self.live().iter().find(|entry| entry.has_id(id)) {
            Some(entry) if entry.fingerprint == fingerprint => (entry.answer.subscribe(), entry.deadline),
            Some(_) => {
                let message = "this approval is for another call; repeat that call exactly, or leave out `approval_id`";
                return Err(invalid(Error::denied(message)));
            }
            None => return Err(invalid(unknown(id))),
        };
        if timeout_at(deadline, answer.wait_for(Option::is_some)).await.is_err() {
            let message = "nobody answered the approval in time; call again without `approval_id` to ask anew";
            return Err((Reason::Expired, Error::denied(message)));
        }
        let mut entries = self.live();
        let index = entries.iter().position(|entry| entry.has_id(id)).ok_or_else(|| invalid(unknown(id)))?;
        let answer = *entries.remove(index).answer.borrow();
        match answer {
            Some(Answer::Allow | Answer::Always) => Ok(()),
            _ => Err((Reason::Rejected, Error::denied("the user refused this call; ask them what to do instead"))),
        }
    }

    /// Waits for an answer that serves all who wait for it now, and nobody later. `None` if there was none in time.
    pub async fn share(&self, id: &str) -> Option<Answer> {
        let (mut answer, deadline) = self
            .live()
            .iter()
            .find(|entry| entry.has_id(id))
            .map(|entry| (entry.answer.subscribe(), entry.deadline))?;
        let answer = timeout_at(deadline, answer.wait_for(Option::is_some)).await.ok().and_then(|it| *it.ok()?);
        self.live().retain(|entry| !entry.has_id(id));
        answer
    }

    fn live(&self) -> MutexGuard<'_, Vec<Entry>> {
        let (mut entries, now) = (self.0.lock(), Instant::now());
        entries.retain(|entry| entry.deadline > now);
        entries
    }
}

impl Entry {
    fn has_id(&self, id: &str) -> bool {
        self.question.shown.approval_id == id
    }

    fn is_open(&self) -> bool {
        self.answer.borrow().is_none()
    }
}

fn open_entry<'a>(entries: &'a [Entry], id: &str) -> Result<&'a Entry> {
    match entries.iter().find(|entry| entry.has_id(id)) {
        Some(entry) if entry.is_open() => Ok(entry),
        Some(_) => Err(Error::conflict("this approval has been answered already")),
        None => Err(unknown(id)),
    }
}

fn unknown(id: &str) -> Error {
    let id = text::escape(&*text::shorten(id, 64));
    Error::not_found(format!(
        "no approval `{id}`: it was used, withdrawn or has expired; make the call again to ask anew"
    ))
}

fn show(call: &Call, verdict: &Verdict, lifetime: Duration) -> PendingApproval {
    let mut truncated = false;
    let mut cut = |bytes: &[u8], room: &mut usize| {
        let head = bytes.get(..*room).unwrap_or(bytes);
        truncated |= head.len() < bytes.len();
        *room -= head.len();
        text::escape(head)
    };
    let mut room = MAX_COMMAND_BYTES;
    let env = call.variables().map(|(name, value)| cut(format!("{name}={value}").as_bytes(), &mut room));
    let env = env.take_while(|variable| !variable.is_empty()).collect();
    let mut whole = |bytes: &[u8]| cut(bytes, &mut { MAX_COMMAND_BYTES });
    PendingApproval {
        approval_id: format!("{:012x}", uuid::Uuid::new_v4().as_u128() >> 80),
        sandbox_id: call.sandbox_id.map(Into::into),
        workspace: whole(call.workspace.as_bytes()),
        method: call.method().into(),
        command: whole(call.command_text().as_bytes()),
        as_user: call.user.map(|user| whole(user.as_bytes())),
        cwd: call.cwd.map(|cwd| whole(cwd.as_bytes())),
        env,
        input: call.input.map(whole),
        truncated,
        class: verdict.checked.class,
        reason: verdict.checked.reason,
        detail: verdict.checked.detail.clone(),
        remembers: verdict.prefixes.iter().map(Prefix::shown).collect(),
        expires_at: timestamp(SystemTime::now() + lifetime),
    }
}
