//! One control connection: the handshake, and then frames.
//!
//! ```text
//! dialler    greeting: "RINGSPAN", wire version (u32), nonce (16)
//! acceptor   greeting
//! dialler    proof (32), then the intro frame
//! acceptor   proof (32), or 32 zeros if the dialler's was wrong
//! ```
//!
//! A proof is the HMAC-SHA256, under the job's secret, of a byte for the role (1 for the dialler)
//! and both greetings. The dialler proves first, so a stranger gets nothing to guess against. This
//! much is the same in every wire version, which lets ranks that differ say so to each other.

use hmac::{Hmac, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;

use super::message::frame;
use crate::limits::control::INTRO_BYTES;

const MAGIC: &[u8; 8] = b"RINGSPAN";
const GREETING_BYTES: usize = 28;
const PROOF_BYTES: usize = 32;

pub(crate) type Key = Hmac<Sha256>;

pub(crate) fn key(secret: &[u8]) -> Key {
    Key::new_from_slice(secret).expect("HMAC takes a key of any length")
}

pub(crate) enum Received<Intro, Message> {
    /// The dialler must now `introduce` itself.
    Greeting,
    /// The acceptor may now `admit` the dialler.
    Intro(Intro),
    /// The acceptor has proved itself.
    Admitted,
    Message(Message),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("it does not speak Ringspan's protocol")]
    Stranger,
    #[error("it has another secret (RINGSPAN_SECRET), so it may belong to another job")]
    Secret,
    #[error("it speaks wire version {0}")]
    Version(u32),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Greeting,
    Proof,
    Intro,
    Open,
}

pub(crate) struct Session {
    dialler: bool,
    stage: Stage,
    ours: [u8; GREETING_BYTES],
    theirs: [u8; GREETING_BYTES],
    input: Vec<u8>,
    /// Bytes for the driver to write.
    pub(crate) output: Vec<u8>,
}

impl Session {
    pub(crate) fn new(dialler: bool, version: u32, nonce: [u8; 16]) -> Session {
        let mut ours = [0; GREETING_BYTES];
        ours.copy_from_slice(&[MAGIC, &version.to_le_bytes()[..], &nonce].concat());
        let output = if dialler { ours.to_vec() } else { Vec::new() };
        Session { dialler, stage: Stage::Greeting, ours, theirs: ours, input: Vec::new(), output }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.stage == Stage::Open
    }

    pub(crate) fn is_greeted(&self) -> bool {
        self.stage != Stage::Greeting
    }

    /// The most that may be read. A dialler reads no further than the handshake, since what follows
    /// may belong to the TCP link.
    pub(crate) fn read_limit(&self) -> usize {
        match self.stage {
            Stage::Greeting if self.dialler => GREETING_BYTES - self.input.len(),
            Stage::Proof if self.dialler => PROOF_BYTES - self.input.len(),
            _ => usize::MAX,
        }
    }

    pub(crate) fn handle_bytes(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    pub(crate) fn introduce(&mut self, key: &Key, intro: &impl Serialize) {
        self.prove(key);
        self.output.extend(frame(intro));
    }

    pub(crate) fn admit(&mut self, key: &Key) {
        self.prove(key);
        self.stage = Stage::Open;
    }

    fn prove(&mut self, key: &Key) {
        self.output.extend(self.proof(key, self.dialler).finalize().into_bytes());
    }

    fn proof(&self, key: &Key, of_dialler: bool) -> Key {
        let (first, second) =
            if self.dialler { (&self.ours, &self.theirs) } else { (&self.theirs, &self.ours) };
        key.clone().chain_update([u8::from(of_dialler)]).chain_update(first).chain_update(second)
    }

    /// The next thing that has arrived whole. A frame over `max_bytes` is refused at its header.
    pub(crate) fn poll<Intro: DeserializeOwned, Message: DeserializeOwned>(
        &mut self,
        key: &Key,
        max_bytes: usize,
    ) -> Result<Option<Received<Intro, Message>>, Refusal> {
        match self.stage {
            Stage::Greeting => {
                if !self.input.iter().zip(MAGIC).all(|(theirs, ours)| theirs == ours) {
                    return Err(Refusal::Stranger);
                }
                let Some(greeting) = self.take() else { return Ok(None) };
                (self.theirs, self.stage) = (greeting, Stage::Proof);
                if self.dialler {
                    return Ok(Some(Received::Greeting));
                }
                self.output.extend(self.ours);
                self.poll(key, max_bytes)
            }
            Stage::Proof => {
                let Some(proof) = self.take::<PROOF_BYTES>() else { return Ok(None) };
                if self.proof(key, !self.dialler).verify_slice(&proof).is_err() {
                    self.output.extend([0; PROOF_BYTES]);
                    return Err(Refusal::Secret);
                }
                if self.ours[8..12] != self.theirs[8..12] {
                    self.prove(key);
                    return Err(Refusal::Version(bytemuck::pod_read_unaligned(
                        &self.theirs[8..12],
                    )));
                }
                if self.dialler {
                    self.stage = Stage::Open;
                    return Ok(Some(Received::Admitted));
                }
                self.stage = Stage::Intro;
                self.poll(key, max_bytes)
            }
            Stage::Intro => Ok(self.take_frame(INTRO_BYTES)?.map(Received::Intro)),
            Stage::Open => Ok(self.take_frame(max_bytes)?.map(Received::Message)),
        }
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.input.first_chunk()?;
        self.input.drain(..N);
        Some(bytes)
    }

    fn take_frame<T: DeserializeOwned>(&mut self, max_bytes: usize) -> Result<Option<T>, Refusal> {
        let Some((length, rest)) = self.input.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length > max_bytes {
            return Err(Refusal::Stranger);
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let value = postcard::from_bytes(body).map_err(|_| Refusal::Stranger)?;
        self.input = self.input.split_off(4 + length);
        Ok(Some(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::message::{Intro, Message, Purpose};

    const INTRO: Intro = Intro::Member { job: [0; 16], rank: 1, purpose: Purpose::Tree };

    /// Runs a handshake a byte at a time, and gives each end's outcome.
    fn shake(secrets: [&str; 2], versions: [u32; 2]) -> [Result<bool, Refusal>; 2] {
        let mut ends =
            [Session::new(true, versions[0], [1; 16]), Session::new(false, versions[1], [2; 16])];
        let mut outcomes = [Ok(false), Ok(false)];
        for turn in [1, 0, 1, 0] {
            let key = key(secrets[turn].as_bytes());
            for byte in std::mem::take(&mut ends[1 - turn].output) {
                if outcomes[turn].is_err() {
                    break;
                }
                let end = &mut ends[turn];
                end.handle_bytes(&[byte]);
                outcomes[turn] = end.poll::<Intro, Message>(&key, 64).map(|received| {
                    match received {
                        Some(Received::Greeting) => end.introduce(&key, &INTRO),
                        Some(Received::Intro(intro)) if intro == INTRO => end.admit(&key),
                        _ => {}
                    }
                    end.is_open()
                });
            }
        }
        outcomes
    }

    #[test]
    fn only_the_same_secret_and_version_connect() {
        assert_eq!(shake(["a", "a"], [1, 1]), [Ok(true), Ok(true)]);
        assert_eq!(shake(["a", "b"], [1, 1]), [Err(Refusal::Secret), Err(Refusal::Secret)]);
        assert_eq!(shake(["a", "a"], [1, 2]), [Err(Refusal::Version(2)), Err(Refusal::Version(1))]);
    }

    #[test]
    fn a_stranger_is_refused_at_its_first_byte_and_told_nothing() {
        let mut session = Session::new(false, 1, [0; 16]);
        session.handle_bytes(b"G");
        assert_eq!(session.poll::<Intro, Message>(&key(b""), 64).err(), Some(Refusal::Stranger));
        assert!(session.output.is_empty());
    }

    #[test]
    fn an_oversized_frame_is_refused_at_its_header() {
        let mut session = Session::new(false, 1, [0; 16]);
        session.admit(&key(b""));
        session.handle_bytes(&65u32.to_le_bytes());
        assert_eq!(session.poll::<Intro, Message>(&key(b""), 64).err(), Some(Refusal::Stranger));
    }
}
