//! Lets the `tree` target in `fuzz/` put any frame on a line that has passed the handshake.

use super::line::Line;
use super::{Hub, Uplink};

impl Line {
    fn inject(&mut self, body: &[u8]) {
        if let (true, Ok(length)) = (self.is_open(), u32::try_from(body.len())) {
            self.session.output.extend(length.to_le_bytes().iter().chain(body));
        }
    }
}

impl Uplink {
    /// Sends the parent a frame with this body.
    pub fn inject(&mut self, body: &[u8]) {
        self.line.inject(body);
    }
}

impl Hub {
    /// Sends each child a frame with this body.
    pub fn inject(&mut self, body: &[u8]) {
        let members = self.job.iter_mut().flat_map(|job| &mut job.members);
        members.filter_map(|member| member.line.as_mut()).for_each(|line| line.inject(body));
    }
}
