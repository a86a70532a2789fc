//! A terminal's rows and columns.

use sandboxd_protocol::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::limits::{COLS, ROWS};

/// Within the limits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    rows: u16,
    cols: u16,
}

impl Size {
    pub fn new(rows: u16, cols: u16) -> Result<Self> {
        if (1..=ROWS).contains(&rows) && (1..=COLS).contains(&cols) {
            return Ok(Self { rows, cols });
        }
        Err(Error::invalid(format!("a terminal cannot have {rows} rows and {cols} cols"))
            .advise(format!("use 1 to {ROWS} rows and 1 to {COLS} cols")))
    }

    pub fn rows(self) -> u16 {
        self.rows
    }

    pub fn cols(self) -> u16 {
        self.cols
    }
}
