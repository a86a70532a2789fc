//! Joins a sandbox to its network engine, and the engine's news to results, subscribers and the audit log.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sandbox_core::plan::Handle;
use sandboxd_egress::{Connection, Engine, Inside, Options, Rules};
use sandboxd_policy::{CallerEnv, Policy};
use sandboxd_protocol::Result;
use sandboxd_protocol::approval::{AuditEntry, AuditEvent, Decision};
use sandboxd_protocol::connection::Event;
use sandboxd_protocol::processes::Denial;
use sandboxd_protocol::spec::NetworkMode;
use tokio::time::Instant;

use super::init::Init;
use crate::{Worker, limits, patience};

pub struct Network {
    pub engine: Engine,
    pub rules: Rules,
    is_learning: bool,
    news: Arc<News>,
}

struct News {
    worker: Weak<Worker>,
    sandbox_id: String,
    state: Mutex<State>,
}

struct State {
    refusals: u64,
    /// The latest denials that differ, each with the count of refusals at its last time.
    recent: VecDeque<(u64, Denial)>,
    /// How many entries may still go to the audit log, and as of when.
    allowance: (f64, Instant),
    has_skipped: bool,
}

pub fn rules(policy: &Policy) -> Result<Rules> {
    let rules = &policy.network_rules;
    match policy.plan.network {
        NetworkMode::Host => Ok(Rules::unrestricted()),
        _ => Rules::parse(&rules.allow, &rules.deny, &rules.hosts, rules.learn == Some(true)),
    }
}

impl Network {
    /// Sends on what a sandbox that has ended wrote, but does not wait long for a server that takes nothing.
    pub async fn drain(&self) {
        patience::within(limits::DRAIN_DEADLINE, self.engine.drain()).await;
    }

    /// `take` gives the launcher's descriptors.
    pub(super) async fn start(
        worker: &Arc<Worker>,
        sandbox_id: &str,
        (rules, is_learning): (Rules, bool),
        init: &Init,
        mut take: impl FnMut(Handle) -> Option<OwnedFd>,
        caller: &CallerEnv,
    ) -> Result<Self> {
        let state = State {
            refusals: 0,
            recent: VecDeque::new(),
            allowance: (limits::NETWORK_LOG_BURST as f64, Instant::now()),
            has_skipped: false,
        };
        let news =
            Arc::new(News { worker: Arc::downgrade(worker), sandbox_id: sandbox_id.to_owned(), state: state.into() });
        let (link, for_denials, for_connections) = (init.link.clone(), news.clone(), news.clone());
        let inside = take(Handle::DnsDatagrams).zip(take(Handle::DnsStreams)).map(|(dns_udp, dns_tcp)| Inside {
            dns_udp,
            dns_tcp,
            syn_v4: take(Handle::AttemptsV4),
            syn_v6: take(Handle::AttemptsV6),
            new_socket: Box::new(move |family| {
                let link = link.clone();
                Box::pin(async move { link.socket(family).await })
            }),
        });
        let options = Options {
            rules: rules.clone(),
            inside,
            caller_env: &caller.variables,
            on_denial: Box::new(move |denial| for_denials.refused(denial)),
            on_connection: Box::new(move |connection| for_connections.connected(connection)),
        };
        Ok(Self { engine: Engine::start(options).await?, rules, is_learning, news })
    }

    /// How often it has refused something so far.
    pub fn refusals(&self) -> u64 {
        self.engine.settle();
        self.news.state.lock().refusals
    }

    /// What it has refused since `refusals` gave `count`, to any of the sandbox's commands.
    pub fn refused_since(&self, count: u64) -> Vec<Denial> {
        let state = self.news.state.lock();
        state.recent.iter().filter(|(at, _)| *at > count).map(|(_, denial)| denial.clone()).collect()
    }

    /// With `learn`: the profile lines for what has been reached.
    pub fn learned(&self) -> Option<String> {
        self.is_learning.then(|| self.engine.learned().profile)
    }

    /// Each as `HOSTPORT:PORT`.
    pub fn ports(&self) -> Vec<String> {
        self.engine.published().iter().map(|published| format!("{}:{}", published.host_port, published.port)).collect()
    }

    pub(super) fn unpublish_all(&self) {
        self.engine.published().iter().for_each(|published| _ = self.engine.unpublish(published.host_port));
    }
}

impl News {
    fn refused(&self, denial: Denial) {
        {
            let state = &mut *self.state.lock();
            state.refusals += 1;
            state.recent.retain(|(_, earlier)| *earlier != denial);
            state.recent.drain(..state.recent.len().saturating_sub(limits::DENIALS - 1));
            state.recent.push_back((state.refusals, denial.clone()));
        }
        let Some(worker) = self.worker.upgrade() else { return };
        self.log(
            &worker,
            AuditEntry { target: Some(denial.target.clone()), decision: Some(Decision::Deny), ..AuditEntry::default() },
        );
        worker.publish(|| Event::Denial { sandbox_id: self.sandbox_id.clone(), pid: None, denial });
    }

    fn connected(&self, Connection { target, sent, received, duration }: Connection) {
        let Some(worker) = self.worker.upgrade() else { return };
        let entry = AuditEntry {
            target: Some(target),
            decision: Some(Decision::Allow),
            input_bytes: Some(sent),
            output_bytes: Some(received),
            duration_ms: Some(duration.as_millis() as u64),
            ..AuditEntry::default()
        };
        self.log(&worker, entry);
    }

    /// The first entry after some were skipped is marked `truncated`.
    fn log(&self, worker: &Worker, entry: AuditEntry) {
        let mut state = self.state.lock();
        let (left, since) = state.allowance;
        let left = (left + since.elapsed().as_secs_f64() * limits::NETWORK_LOG_RATE as f64)
            .min(limits::NETWORK_LOG_BURST as f64);
        let truncated = std::mem::replace(&mut state.has_skipped, left < 1.0);
        if left >= 1.0 {
            state.allowance = (left - 1.0, Instant::now());
            worker.log(AuditEntry {
                event: AuditEvent::Egress,
                sandbox_id: Some(self.sandbox_id.clone()),
                truncated,
                ..entry
            });
        }
    }
}
