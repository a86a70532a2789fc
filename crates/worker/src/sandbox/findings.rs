//! What is known of whether a copy has changes. Checks overlap, so only the one that began last is believed.

pub struct Findings {
    /// `None` while a check is put off.
    pub has_changes: Option<bool>,
    /// Counts the checks that were asked for.
    turn: u64,
    /// Whether a task is checking in the background, or resting after that.
    pub has_task: bool,
    /// Whether that task has a check to make.
    pub is_due: bool,
}

#[derive(Clone, Copy)]
pub struct Turn(u64);

impl Default for Findings {
    fn default() -> Self {
        Self { has_changes: Some(false), turn: 0, has_task: false, is_due: false }
    }
}

impl Findings {
    /// Outdates the checks that are under way.
    pub fn next_turn(&mut self) -> Turn {
        self.turn += 1;
        self.turn()
    }

    pub fn turn(&self) -> Turn {
        Turn(self.turn)
    }

    pub fn conclude(&mut self, turn: Turn, has_changes: bool) {
        if turn.0 == self.turn {
            self.has_changes = Some(has_changes);
        }
    }

    pub fn presume(&mut self, has_changes: bool) {
        let turn = self.next_turn();
        self.conclude(turn, has_changes);
    }
}
