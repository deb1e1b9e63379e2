//! The end of a stream of text that may be of any length, such as a program's standard error.

use crate::Error;

/// What an error quotes.
const QUOTED_BYTES: usize = 2048;
const QUOTED_LINES: usize = 15;
const INTRODUCTION: &str = "; its standard error ends with:\n    ";

pub struct Tail {
    kept: Vec<u8>,
    capacity: usize,
    /// Of the whole stream.
    length: u64,
}

impl Tail {
    pub fn new(capacity: usize) -> Self {
        Self { kept: Vec::new(), capacity, length: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        self.kept.extend_from_slice(&bytes[bytes.len().saturating_sub(self.capacity)..]);
        if self.kept.len() > 2 * self.capacity {
            self.kept.drain(..self.kept.len() - self.capacity);
        }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// What is kept of the stream from `position` on.
    pub fn since(&self, position: u64) -> &[u8] {
        let wanted = self.length.saturating_sub(position).min(self.capacity as u64) as usize;
        &self.kept[self.kept.len() - wanted..]
    }

    /// Ends `error` with the last lines from `position` on, unless it quotes some already. They cannot drive a terminal.
    pub fn quote(&self, position: u64, mut error: Error) -> Error {
        let text = String::from_utf8_lossy(self.since(position.max(self.length.saturating_sub(QUOTED_BYTES as u64))));
        let lines: Vec<_> =
            text.lines().filter(|line| !line.trim().is_empty()).map(|it| it.replace(char::is_control, " ")).collect();
        if !lines.is_empty() && !error.message.contains(INTRODUCTION) {
            let lines = lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n    ");
            error.message = format!("{error}{INTRODUCTION}{lines}");
        }
        error
    }
}
