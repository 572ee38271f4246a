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
//! and both greetings. The dialler proves first, so that a client without the secret gets nothing
//! to test guesses against. This
//! much is the same in every wire version, which lets ranks that differ say so to each other.
//!
//! A frame is its length as a little-endian `u32`, then a value in the `postcard` encoding: the
//! variant's index and the fields in order, with integers as varints.

use hmac::{Hmac, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;

use crate::limits::control::INTRO_BYTES;

const MAGIC: &[u8; 8] = b"RINGSPAN";
const GREETING_BYTES: usize = 28;
const PROOF_BYTES: usize = 32;

pub(crate) type Key = Hmac<Sha256>;

pub(crate) fn key(secret: &[u8]) -> Key {
    Key::new_from_slice(secret).expect("HMAC takes a key of any length")
}

pub(crate) fn frame(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(value, vec![0; 4]).expect("a vector takes any message");
    let length = u32::try_from(bytes.len() - 4).expect("the largest peer table is far below 4 GiB");
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

pub(crate) enum Received<Intro, Message> {
    /// The dialler must now `introduce` itself.
    Greeting,
    /// The acceptor may now `admit` the dialler.
    Intro(Intro),
    /// The dialler has failed its proof, and has been told so. This is what it claimed to be.
    Unproven(Intro),
    /// The acceptor has proved itself.
    Admitted,
    Message(Message),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("it does not speak Ringspan's protocol")]
    Protocol,
    #[error(
        "it has another secret; unless it belongs to another job, give both one RINGSPAN_SECRET"
    )]
    Secret,
    #[error("it speaks wire version {theirs}, and this end version {ours}; run one release on all")]
    Version {
        ours: u32,
        theirs: u32,
        /// It has also proved that it knows the secret.
        is_member: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Greeting,
    Proof,
    Intro {
        is_proven: bool,
    },
    /// The acceptor has yet to `admit` the dialler.
    Introduced,
    Open,
}

pub(crate) struct Session {
    dialler: bool,
    stage: Stage,
    ours: [u8; GREETING_BYTES],
    theirs: [u8; GREETING_BYTES],
    input: Vec<u8>,
    /// Bytes for the driver to write.
    output: Vec<u8>,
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

    /// Takes the bytes of the handshake that the caller must write.
    pub(crate) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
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
                    return Err(Refusal::Protocol);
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
                let is_proven = self.proof(key, !self.dialler).verify_slice(&proof).is_ok();
                let [ours, theirs] = [self.ours, self.theirs].map(version_in);
                if ours != theirs {
                    // A release whose default is the empty secret reports our version only if our
                    // proof is valid under that secret, so use it for a peer that is unproven.
                    self.prove(&if is_proven { key.clone() } else { self::key(b"") });
                    return Err(Refusal::Version { ours, theirs, is_member: is_proven });
                }
                match (self.dialler, is_proven) {
                    (true, false) => return Err(Refusal::Secret),
                    (true, true) => {
                        self.stage = Stage::Open;
                        return Ok(Some(Received::Admitted));
                    }
                    (false, false) => self.output.extend([0; PROOF_BYTES]),
                    (false, true) => {}
                }
                self.stage = Stage::Intro { is_proven };
                self.poll(key, max_bytes)
            }
            Stage::Intro { is_proven } => {
                let Some(intro) = self.take_frame(INTRO_BYTES)? else { return Ok(None) };
                self.stage = Stage::Introduced;
                Ok(Some(if is_proven { Received::Intro(intro) } else { Received::Unproven(intro) }))
            }
            Stage::Introduced if self.input.is_empty() => Ok(None),
            Stage::Introduced => Err(Refusal::Protocol),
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
            return Err(Refusal::Protocol);
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let value = postcard::from_bytes(body).map_err(|_| Refusal::Protocol)?;
        self.input = self.input.split_off(4 + length);
        Ok(Some(value))
    }
}

fn version_in(greeting: [u8; GREETING_BYTES]) -> u32 {
    bytemuck::pod_read_unaligned(&greeting[MAGIC.len()..][..4])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::message::{Intro, Message, Purpose};

    const INTRO: Intro = Intro::Member { job: [0; 16], rank: 1, to: 0, purpose: Purpose::Tree };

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
                outcomes[turn] = end.poll::<Intro, Message>(&key, 64).and_then(|received| {
                    match received {
                        Some(Received::Greeting) => end.introduce(&key, &INTRO),
                        Some(Received::Intro(intro)) if intro == INTRO => end.admit(&key),
                        Some(Received::Unproven(_)) => return Err(Refusal::Secret),
                        _ => {}
                    }
                    Ok(end.is_open())
                });
            }
        }
        outcomes
    }

    #[test]
    fn only_the_same_secret_and_version_connect() {
        assert_eq!(shake(["a", "a"], [1, 1]), [Ok(true), Ok(true)]);
        assert_eq!(shake(["a", "b"], [1, 1]), [Err(Refusal::Secret), Err(Refusal::Secret)]);
        let version = |ours, theirs, is_member| Err(Refusal::Version { ours, theirs, is_member });
        assert_eq!(shake(["a", "a"], [1, 2]), [version(1, 2, true), version(2, 1, true)]);
        assert_eq!(shake(["a", "b"], [1, 2]), [version(1, 2, false), version(2, 1, false)]);
        assert_eq!(shake(["", "b"], [1, 2]), [version(1, 2, true), version(2, 1, false)]);
    }

    #[test]
    fn a_stranger_is_refused_at_its_first_byte_and_told_nothing() {
        let mut session = Session::new(false, 1, [0; 16]);
        session.handle_bytes(b"G");
        assert_eq!(session.poll::<Intro, Message>(&key(b""), 64).err(), Some(Refusal::Protocol));
        assert!(session.output.is_empty());
    }

    #[test]
    fn an_oversized_frame_is_refused_at_its_header() {
        let mut session = Session::new(false, 1, [0; 16]);
        session.admit(&key(b""));
        session.handle_bytes(&65u32.to_le_bytes());
        assert_eq!(session.poll::<Intro, Message>(&key(b""), 64).err(), Some(Refusal::Protocol));
    }
}
