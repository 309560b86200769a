//! The row of `rabbitkit_relay`, which elects the active relay.

#[derive(Default)]
pub(super) struct Lease {
    holder: String,
    term: i64,
    expires_at: i64,
}

impl Lease {
    /// Returns the term, unless another holder has the lease.
    pub fn acquire(&mut self, holder: &str, expires_at: i64, now: i64) -> Option<i64> {
        if self.holder != holder {
            if now < self.expires_at {
                return None;
            }
            self.holder = holder.into();
            self.increment_term();
        }
        self.expires_at = expires_at;
        Some(self.term)
    }

    pub fn release(&mut self, holder: &str) {
        if self.holder == holder {
            self.expires_at = 0;
        }
    }

    pub fn increment_term(&mut self) {
        self.term += 1;
    }

    pub fn is_held(&self, holder: &str, term: i64) -> bool {
        self.holder == holder && self.term == term
    }
}
