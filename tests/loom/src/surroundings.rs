//! The least that the ring needs of the rest of its crate. None of it synchronises.

use std::cell::UnsafeCell;
use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

pub(crate) type Result<T> = std::result::Result<T, String>;

pub(crate) fn violation(what: &str) -> String {
    what.to_owned()
}

pub(crate) trait During<T> {
    fn during(self, action: &str) -> Result<T>;
}

impl<T, E: Debug> During<T> for std::result::Result<T, E> {
    fn during(self, action: &str) -> Result<T> {
        self.map_err(|error| format!("{action}: {error:?}"))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Tag(pub(crate) [u64; 3]);

impl Tag {
    pub(crate) fn expect(&self, theirs: Tag) -> Result<()> {
        if *self == theirs { Ok(()) } else { Err(violation("another tag")) }
    }
}

/// Zeroed memory, which both ends of a model use at one address.
pub(crate) struct Mapping(UnsafeCell<Vec<u64>>);

impl Mapping {
    pub(crate) fn shared(bytes: usize) -> io::Result<(Mapping, OwnedFd)> {
        Ok((Mapping(vec![0; bytes / 8].into()), File::open("/dev/null")?.into()))
    }

    pub(crate) fn attach(_: OwnedFd, _: bool) -> io::Result<Mapping> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn start(&self) -> *mut u8 {
        // SAFETY: loom runs all its threads on one, and the reference ends here.
        unsafe { (*self.0.get()).as_mut_ptr().cast() }
    }

    pub(crate) fn len(&self) -> usize {
        // SAFETY: as above.
        unsafe { &*self.0.get() }.len() * 8
    }
}
