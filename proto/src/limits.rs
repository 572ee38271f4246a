//! Queue depths and size limits. Those that both ends of a link rely on are part of the wire
//! format, so changing one means a new [`WIRE_VERSION`].

/// Ranks with different versions refuse each other.
pub const WIRE_VERSION: u32 = 4;
/// The largest group.
pub const MAX_RANKS: u32 = 1 << 20;
/// A message up to this size is copied and sent at once, on every link.
pub const EAGER_BYTES: u64 = 4096;
/// This many such messages can be sent to a peer that receives none of them, and makes no call.
pub const UNRECEIVED_SENDS: u8 = 8;
/// The longest range that is copied once and lent to many readers, and how many readers that takes.
/// With fewer, a copy for each is as fast.
pub const SHARED_COPY_BYTES: u64 = 256 << 10;
/// See [`SHARED_COPY_BYTES`].
pub const SHARED_COPY_READERS: usize = 3;
/// The most NICs that a rank uses.
pub const MAX_NICS: usize = 8;
/// The most queue pairs in one connection.
pub const MAX_QUEUE_PAIRS: usize = 16;

/// Links cut messages only at multiples of this, so a chunk holds whole elements of every numeric
/// type.
pub(crate) const CUT_BYTES: u64 = 64;
/// Counters start here, so that every job crosses their wrap early and a fault there cannot hide.
pub(crate) const FIRST_COUNT: u32 = u32::MAX - 99;

/// Limits of the control plane. A longer frame is refused at its header.
pub(crate) mod control {
    /// The most that a rank's peer info may take of a frame.
    pub(crate) const PEER_INFO_BYTES: usize = 1024;
    /// The first frame of a connection, which has a peer info and the settings.
    pub(crate) const INTRO_BYTES: usize = 16 << 10;
    /// Any other may be this long, plus a peer info for each rank.
    pub(crate) const FRAME_BYTES: usize = 64 << 10;
}

/// Limits of aggregation trees.
pub mod tree {
    /// The most trees that share a job's messages.
    pub const MAX_TREES: usize = 8;
    /// The most children of one node.
    pub const MAX_CHILDREN: u32 = 256;
    /// The longest message between a node and its child.
    pub const PIECE_BYTES: u64 = super::verbs::CHUNK_BYTES;
}

/// Limits for GPU memory, whose chunks are long because each costs a launch of several microseconds.
pub mod gpu {
    /// What a slot holds. Links cut a message at every multiple of this, unless they lend more.
    pub const SLOT_BYTES: u64 = 1 << 20;
    /// Slots into which a NIC writes chunks for the GPU.
    pub(crate) const LANDING_SLOTS: u8 = 16;
    /// Those slots together.
    pub const LANDING_BYTES: u64 = LANDING_SLOTS as u64 * SLOT_BYTES;
    /// The longest chunk that a receiver is given in host memory.
    pub const HOST_CHUNK_BYTES: u64 = super::shm::LEND_BYTES;
    /// The most that one cell lends to a neighbour.
    pub const LEND_BYTES: u64 = 8 << 20;

    const _: () = assert!(SLOT_BYTES.is_multiple_of(super::verbs::CHUNK_BYTES));
    const _: () = assert!(SLOT_BYTES.is_multiple_of(super::shm::SLOT_BYTES));
}

/// Limits of the shared-memory link.
pub mod shm {
    /// Cells in each direction of a connection.
    pub(crate) const CELLS: u32 = 16;
    /// Payload of a cell.
    pub const SLOT_BYTES: u64 = 32 << 10;
    /// How many slots a long message has on their way at once. A sender that ran further ahead
    /// would use up the slots that are in its cache, and have none left to exchange with its peer.
    pub(crate) const WINDOW: u32 = 4;
    /// The most that one cell lends.
    pub(crate) const LEND_BYTES: u64 = 512 << 10;
    /// How many of a peer's regions stay mapped.
    pub(crate) const MAPPED_REGIONS: usize = 32;
    /// A smaller region is not worth a file descriptor.
    pub(crate) const SHARE_BYTES: usize = 4096;

    // The region that is unmapped must be older than every cell still in the ring.
    const _: () = assert!(MAPPED_REGIONS > CELLS as usize);
    const _: () = assert!(CELLS >= super::UNRECEIVED_SENDS as u32);
    const _: () = assert!(CELLS.is_power_of_two() && super::FIRST_COUNT < u32::MAX - CELLS);
    const _: () =
        assert!(SLOT_BYTES >= super::EAGER_BYTES && SLOT_BYTES.is_multiple_of(super::CUT_BYTES));
}

/// Limits of the verbs link.
pub(crate) mod verbs {
    /// Slots for eager messages in each direction of a connection.
    pub(crate) const EAGER_SLOTS: u8 = 8;
    /// The same for send and receive. A receiver returns credits for half of the slots at a time, so
    /// only the other half is sure to be free once it has received everything.
    pub(crate) const PAIR_EAGER_SLOTS: u8 = 2 * super::UNRECEIVED_SENDS;
    /// Grants that a connection may have outstanding.
    pub(crate) const GRANTS: u32 = 32;
    /// What one grant covers.
    pub(crate) const CHUNK_BYTES: u64 = 128 << 10;
    /// The pool's slots do not shrink below this to fit the locked-memory limit.
    pub(crate) const MIN_SLOT_BYTES: u64 = 4096;
    /// Pooled slots for arriving chunks.
    pub(crate) const INBOUND_SLOTS: u8 = 16;
    /// Pooled slots for chunks that leave from unregistered memory.
    pub(crate) const OUTBOUND_SLOTS: u8 = 8;
    pub(crate) const SEND_DEPTH: u32 = 64;
    /// At least one request in this many is signalled.
    pub(crate) const SIGNAL_EVERY: u32 = 32;
    /// Work requests that are posted with one doorbell.
    pub(crate) const SEND_BATCH: usize = 8;
    /// A shorter write is not worth the second request that adaptive routing takes.
    pub(crate) const ADAPTIVE_ROUTING_BYTES: u64 = 8192;
    pub(crate) const RECV_DEPTH: u32 = 128;
    /// Receives are replaced this many at a time.
    pub(crate) const RECV_BATCH: usize = 32;
    pub(crate) const INLINE_BYTES: u32 = 220;
    /// Queue pairs that share a completion queue, if the device allows one that deep.
    pub(crate) const PAIRS_PER_CQ: u32 = 16;

    // A receive must be waiting for every eager message, grant, granted chunk and credit that a
    // peer can have in flight, while a batch is still to be replaced.
    const _: () = assert!(
        RECV_DEPTH as usize >= PAIR_EAGER_SLOTS as usize + 2 * GRANTS as usize + 2 + RECV_BATCH
    );
    const _: () = assert!(SIGNAL_EVERY as usize + SEND_BATCH <= SEND_DEPTH as usize);
    const _: () = assert!(PAIR_EAGER_SLOTS.is_power_of_two() && PAIR_EAGER_SLOTS >= EAGER_SLOTS);
    const _: () = assert!(EAGER_SLOTS.is_power_of_two() && GRANTS.is_power_of_two());
}

/// Narrows a length that is known to describe memory. Only 64-bit targets are supported.
#[allow(clippy::cast_possible_truncation)]
pub const fn to_usize(bytes: u64) -> usize {
    const _: () = assert!(usize::BITS == 64);
    bytes as usize
}
