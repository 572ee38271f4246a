//! The `ringspan` command.
fn main() {}
