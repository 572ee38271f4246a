//! A rank's handle on the thread that runs its [`Control`].

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::driver::{Driver, OTHER};
use super::{
    Activity, Address, Cause, Command, Control, Departure, Event, Failure, Identity, Interfaces,
};
use crate::error::During;
use crate::{Lane, Result, Stream};

/// What rank 0 needs to tell the others of a failure: two listeners and a few connections.
const SPARE_DESCRIPTORS: usize = 8;

/// What the thread tells its rank.
#[derive(Debug)]
pub enum Notice {
    /// An event of the control plane.
    Event(Event),
    /// A connection for the TCP link, to this peer on this lane.
    Stream(u32, Lane, Stream),
}

/// The rank's handle on its control thread. Dropping it says goodbye and ends the thread.
pub struct Service {
    commands: mpsc::Sender<Command>,
    waker: mio::Waker,
    notices: mpsc::Receiver<Notice>,
    bell: Doorbell,
    activity: Activity,
    thread: Option<JoinHandle<()>>,
}

/// Makes a rank look for notices.
#[derive(Clone)]
pub struct Doorbell(Arc<Bell>);

/// A flag for a rank that spins, and a descriptor for one that sleeps.
struct Bell {
    rung: AtomicBool,
    fd: EventFd,
}

impl Doorbell {
    /// What the caller has written before is visible after [`Service::take_notices`].
    pub fn ring(&self) {
        // Several threads ring. A plain store would hide an earlier one's release from the rank.
        self.0.rung.swap(true, Ordering::Release);
        let _ = self.0.fd.write(1);
    }
}

impl Service {
    /// Starts the rendezvous. Rank 0 uses `listener` if there is one, and else listens at `root`.
    ///
    /// # Errors
    ///
    /// If rank 0 cannot listen, or the system has no room for a thread or a descriptor.
    pub fn start(
        identity: Identity,
        root: Address,
        listener: Option<TcpListener>,
        interfaces: Interfaces,
    ) -> Result<Service> {
        let action = "start the control plane";
        let mut entropy = [0; 32];
        getrandom::fill(&mut entropy).during(action)?;
        let poll = mio::Poll::new().during(action)?;
        let waker = mio::Waker::new(poll.registry(), OTHER).during(action)?;
        let fd =
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).during(action)?;
        let bell = Doorbell(Arc::new(Bell { rung: AtomicBool::new(false), fd }));
        // Under a limit that all ranks share, all then fail at once, and none waits for another.
        let spares = SPARE_DESCRIPTORS - usize::from(listener.is_some());
        let spares = (0..spares).map(|_| bell.0.fd.as_fd().try_clone_to_owned());
        spares.collect::<io::Result<Vec<_>>>().during(action)?;
        let ((commands, inbox), (outbox, notices)) = (mpsc::channel(), mpsc::channel());
        let is_root = identity.rank == 0;
        let control = Control::new(identity, entropy);
        let activity = control.activity();
        let mut driver = Driver::new(control, poll, root, interfaces, inbox, outbox, bell.clone());
        if is_root {
            driver.hold_meeting(listener)?;
        }
        let thread = std::thread::Builder::new().name("ringspan-control".into());
        let thread = Some(thread.spawn(move || driver.run()).during(action)?);
        Ok(Service { commands, waker, notices, bell, activity, thread })
    }

    /// The counter that the rank must keep up to date.
    pub fn activity(&self) -> Activity {
        self.activity.clone()
    }

    /// The bell behind [`Service::has_notices`] and [`Service::arm`].
    pub fn doorbell(&self) -> Doorbell {
        self.bell.clone()
    }

    /// Passes a command to the thread.
    pub fn command(&self, command: Command) {
        // If the thread is gone, the rank's own deadline ends its call.
        let _ = self.commands.send(command);
        let _ = self.waker.wake();
    }

    /// Whether [`Service::take_notices`] has anything. This costs one load.
    #[inline]
    pub fn has_notices(&self) -> bool {
        self.bell.0.rung.load(Ordering::Relaxed)
    }

    /// The notices that have come. The caller must take them all.
    pub fn take_notices(&self) -> impl Iterator<Item = Notice> {
        self.bell.0.rung.swap(false, Ordering::AcqRel);
        self.notices.try_iter()
    }

    /// A descriptor that becomes readable with the next notice. The caller must look at
    /// [`Service::has_notices`] once more before it sleeps.
    pub fn arm(&self) -> BorrowedFd<'_> {
        let _ = self.bell.0.fd.read();
        self.bell.0.fd.as_fd()
    }

    /// Blocks for the next notice, and gives `None` after this long.
    ///
    /// # Errors
    ///
    /// If the control thread has ended.
    pub fn wait(&self, most: Duration) -> std::result::Result<Option<Notice>, Cause> {
        match self.notices.recv_timeout(most) {
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                Err(Cause::Startup("the control thread has ended".into()))
            }
            notice => Ok(notice.ok()),
        }
    }

    /// Blocks for the outcome of the rendezvous, which has its own deadline.
    ///
    /// # Errors
    ///
    /// If the group could not be formed.
    pub fn wait_started(&self) -> std::result::Result<Arc<crate::Roster>, Failure> {
        loop {
            match self.wait(Duration::MAX).map_err(Failure::at_startup)? {
                Some(Notice::Event(Event::Started(roster))) => return Ok(roster),
                Some(Notice::Event(Event::Failed(failure))) => return Err(failure),
                _ => {}
            }
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.command(Command::Leave(Departure::Left(None)));
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
