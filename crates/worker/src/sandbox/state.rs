//! The states of a sandbox, and every move between them. `I` is a running instance. Nothing here does I/O.

/// A sandbox has *ended* when its owner has let go of it. From then on only unapplied changes keep it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum State<I> {
    /// Its first launch is under way.
    Starting,
    Running(I),
    /// It has files and no processes, as during an apply. The next use starts it, with the ports that it had
    /// published.
    Stopped {
        ports: Vec<String>,
    },
    /// It has ended, and has no processes. The next use revives it.
    Kept,
    /// It has ended, and runs until it is idle.
    Revived(I),
    /// It is out of the table, and never runs again.
    Removed,
}

impl<I: Clone> State<I> {
    pub fn instance(&self) -> Option<&I> {
        match self {
            Self::Running(instance) | Self::Revived(instance) => Some(instance),
            Self::Starting | Self::Stopped { .. } | Self::Kept | Self::Removed => None,
        }
    }

    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Kept | Self::Revived(_) | Self::Removed)
    }

    /// A launch has succeeded. Returns false if the instance is not wanted any more, and must be stopped.
    pub fn started(&mut self, instance: I) -> bool {
        *self = match self {
            Self::Starting | Self::Stopped { .. } => Self::Running(instance),
            Self::Kept => Self::Revived(instance),
            Self::Running(_) | Self::Revived(_) | Self::Removed => return false,
        };
        true
    }

    /// Returns the instance that must be stopped. `ports` says what that has published.
    pub fn stop(&mut self, ports: impl FnOnce(&I) -> Vec<String>) -> Option<I> {
        let instance = self.instance()?.clone();
        *self = if self.has_ended() { Self::Kept } else { Self::Stopped { ports: ports(&instance) } };
        Some(instance)
    }

    pub fn ports_to_restore(&self) -> Option<Vec<String>> {
        if let Self::Stopped { ports } = self { Some(ports.clone()) } else { None }
    }

    /// Its owner lets go of it.
    pub fn end(&mut self) {
        *self = match self {
            Self::Starting | Self::Stopped { .. } => Self::Kept,
            Self::Running(instance) => Self::Revived(instance.clone()),
            Self::Kept | Self::Revived(_) | Self::Removed => return,
        };
    }

    /// Returns the state that it had, whose instance must be stopped.
    pub fn remove(&mut self) -> Self {
        std::mem::replace(self, Self::Removed)
    }
}

#[cfg(test)]
mod tests {
    use super::State::{self, *};

    #[test]
    fn a_sandbox_that_has_ended_never_lasts_again() {
        let moves: [fn(&mut State<u8>); 4] = [
            |state| _ = state.started(1),
            |state| _ = state.stop(|_| Vec::new()),
            State::end,
            |state| _ = state.remove(),
        ];
        for (before, step) in
            [Kept, Revived(1), Removed].into_iter().flat_map(|state| moves.map(|step| (state.clone(), step)))
        {
            let mut after = before.clone();
            step(&mut after);
            assert!(after.has_ended() && (before != Removed || after == Removed), "{before:?} became {after:?}");
        }
    }

    #[test]
    fn a_stop_keeps_the_ports_only_of_a_sandbox_that_lasts() {
        for (mut state, stopped) in [(Running(7), Stopped { ports: vec!["7".into()] }), (Revived(7), Kept)] {
            assert_eq!((state.stop(|port| vec![port.to_string()]), state), (Some(7), stopped));
        }
    }

    #[test]
    fn a_launch_that_is_overtaken_by_an_end_is_not_running() {
        let (mut ended, mut removed) = (Starting, Starting);
        ended.end();
        removed.remove();
        assert_eq!((ended.started(1), ended, removed.started(1), removed), (true, Revived(1), false, Removed));
    }
}
