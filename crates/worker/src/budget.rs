//! An amount of memory that a sandbox's commands share, for what we keep on their behalf.

use std::sync::Arc;

use parking_lot::Mutex;

pub struct Budget {
    total: usize,
    used: Mutex<usize>,
}

/// A part of a budget. Dropping it gives that back.
pub struct Reservation {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    /// One `share`th of the sandbox's memory limit, and at most `most`.
    pub fn new(memory_limit: Option<u64>, share: usize, most: usize) -> Arc<Self> {
        let total =
            memory_limit.and_then(|limit| usize::try_from(limit).ok()).map_or(most, |limit| most.min(limit / share));
        Arc::new(Self { total, used: Mutex::new(0) })
    }

    /// An empty reservation.
    pub fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The size of the whole budget.
    pub fn total(&self) -> usize {
        self.budget.total
    }

    /// Makes it this large, if the budget has room, and says whether it had.
    pub fn resize(&mut self, bytes: usize) -> bool {
        let mut used = self.budget.used.lock();
        let wanted = *used - self.bytes + bytes;
        if wanted <= self.budget.total {
            (*used, self.bytes) = (wanted, bytes);
        }
        self.bytes == bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn reservations_share_it_and_give_it_back() {
        let budget = super::Budget::new(Some(400), 4, 1000);
        let (mut first, mut second) = (budget.reserve(), budget.reserve());
        assert!(first.resize(60) && !second.resize(41) && second.resize(40) && !first.resize(61));
        drop(first);
        assert!(second.resize(100) && !second.resize(101));
        assert_eq!([None, Some(u64::MAX)].map(|limit| super::Budget::new(limit, 4, 1000).total), [1000; 2]);
    }
}
