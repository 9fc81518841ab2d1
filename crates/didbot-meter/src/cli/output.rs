//! Standard output.

use std::io::{self, Write};

/// Unlike `print!`, it does not mind a reader that has had enough, such as `head`.
pub(crate) fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
