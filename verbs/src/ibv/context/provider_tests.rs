//! The public API over C functions that have the habits of real providers. Each test starts from a
//! RoCE device that accepts everything, and replaces the functions that it is about.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::*;
use crate::ffi::*;
use crate::{
    Device, Ece, Opcode, PortOptions, PreparedQueuePair, QpOptions, QueuePair, RecvRequest, Remote,
    SendFlags, SendRequest,
};

const NVIDIA: u32 = 0x15b3;

thread_local! {
    /// The ECE options that were last set.
    static ECE_OPTIONS: Cell<u32> = const { Cell::new(0) };
    /// The traffic class and the ECE options of each attempt to move to RTR.
    static ATTEMPTS: RefCell<Vec<(u8, u32)>> = const { RefCell::new(Vec::new()) };
}

fn leak<T: Default>() -> *mut T {
    Box::into_raw(Box::default())
}

fn set_errno(errno: c_int) {
    // SAFETY: the address is that of this thread's errno.
    unsafe { *libc::__errno_location() = errno };
}

/// Puts a C function in a slot. It may take references where libibverbs requires valid pointers.
macro_rules! replace {
    ($slot:expr, |$($name:tt: $kind:ty),*| -> $output:ty $body:block) => {{
        extern "C" fn function($($name: $kind),*) -> $output $body
        // SAFETY: the signatures differ only in that some pointers are references.
        #[allow(clippy::missing_transmute_annotations)]
        let function = unsafe { std::mem::transmute(function as *const ()) };
        $slot = function;
    }};
}

type Opaque = *mut c_void;

struct Provider {
    library: Library,
    context: Context,
}

impl Provider {
    fn new() -> Provider {
        let mut library = Library::failing_silently();
        replace!(library.ibv_query_device, |_: Opaque, attr: &mut ibv_device_attr| -> c_int {
            (attr.phys_port_cnt, attr.max_cqe) = (1, 1024);
            0
        });
        replace!(library.ibv_query_port, |_: Opaque, _: u8, attr: &mut ibv_port_attr| -> c_int {
            (attr.state, attr.active_mtu) = (IBV_PORT_ACTIVE, IBV_MTU_1024);
            (attr.gid_tbl_len, attr.pkey_tbl_len) = (1, 1);
            attr.link_layer = IBV_LINK_LAYER_ETHERNET.try_into().unwrap();
            0
        });
        replace!(library._ibv_query_gid_ex, |_: Opaque,
                                             _: u32,
                                             _: u32,
                                             entry: &mut ibv_gid_entry,
                                             _: u32,
                                             _: usize|
         -> c_int {
            (entry.gid, entry.gid_type) = (ibv_gid { raw: [1; 16] }, IBV_GID_TYPE_ROCE_V2);
            0
        });
        replace!(library.ibv_query_pkey, |_: Opaque, _: u8, _: c_int, pkey: &mut u16| -> c_int {
            *pkey = 0xffff;
            0
        });
        replace!(library.ibv_alloc_pd, |_: Opaque| -> *mut ibv_pd { leak() });
        replace!(library.ibv_create_cq, |_: Opaque,
                                         _: c_int,
                                         _: Opaque,
                                         _: Opaque,
                                         _: c_int|
         -> *mut ibv_cq { leak() });
        replace!(library.ibv_create_qp, |_: Opaque, _: Opaque| -> *mut ibv_qp { leak() });
        replace!(library.ibv_modify_qp, |_: Opaque, attr: &ibv_qp_attr, _: c_int| -> c_int {
            note_attempt(attr);
            0
        });
        Provider { library, context: super::tests::failing_silently() }
    }

    /// Adds mlx5's ECE, which offers these options.
    fn with_ece<const OPTIONS: u32>(mut self) -> Provider {
        unsafe extern "C" fn query<const OPTIONS: u32>(_: *mut ibv_qp, ece: *mut ibv_ece) -> c_int {
            // SAFETY: the caller passes a place for the answer.
            unsafe { *ece = ibv_ece { vendor_id: NVIDIA, options: OPTIONS, comp_mask: 0 } };
            0
        }
        self.library.query_ece = Some(query::<OPTIONS>);
        replace!(self.library.set_ece, |_: Opaque, ece: &ibv_ece| -> c_int {
            ECE_OPTIONS.set(ece.options);
            0
        });
        self
    }

    fn prepare(mut self, port: &PortOptions, inline_bytes: u32) -> Result<PreparedQueuePair> {
        self.context.library = Box::leak(Box::new(self.library));
        let device = Device::new("nic".into(), Arc::new(self.context))?;
        let cq = device.create_cq(16, None)?;
        let options = QpOptions { inline_bytes, ..QpOptions::new(&cq) };
        device.alloc_pd()?.create_qp(&device.port(port)?, &options)
    }

    /// Connects a queue pair to itself, as if the peer had offered `ece`.
    fn connect(self, ece: Option<Ece>) -> Result<QueuePair> {
        let qp = self.prepare(&PortOptions::default(), 220)?;
        let address = qp.address();
        qp.connect_with_ece(&address, ece)
    }
}

fn note_attempt(attr: &ibv_qp_attr) {
    if attr.qp_state == IBV_QPS_RTR {
        ATTEMPTS
            .with_borrow_mut(|all| all.push((attr.ah_attr.grh.traffic_class, ECE_OPTIONS.get())));
    }
}

fn post_empty(qp: &mut QueuePair, opcode: Opcode) -> Result<()> {
    // SAFETY: the request names no memory.
    unsafe { qp.post_send(&[SendRequest { id: 0, opcode, local: &[], flags: SendFlags::empty() }]) }
}

#[test]
fn bnxt_re_refuses_inline_data_without_an_errno() {
    let mut bnxt_re = Provider::new();
    replace!(bnxt_re.library.ibv_create_qp, |_: Opaque, attr: &ibv_qp_init_attr| -> *mut ibv_qp {
        if attr.cap.max_inline_data > 96 { ptr::null_mut() } else { leak() }
    });
    assert_eq!(bnxt_re.connect(None).unwrap().inline_bytes(), 96);
}

#[test]
fn hns_grants_less_inline_data_without_failing() {
    let mut hns = Provider::new();
    replace!(hns.library.ibv_create_qp, |_: Opaque, attr: &mut ibv_qp_init_attr| -> *mut ibv_qp {
        attr.cap.max_inline_data = 32;
        leak()
    });
    assert_eq!(hns.connect(None).unwrap().inline_bytes(), 32);
}

#[test]
fn ionic_sets_a_negative_errno() {
    let mut ionic = Provider::new();
    replace!(ionic.library.ibv_create_qp, |_: Opaque, _: Opaque| -> *mut ibv_qp {
        set_errno(-libc::EINVAL);
        ptr::null_mut()
    });
    assert_eq!(ionic.connect(None).unwrap_err().errno(), Some(libc::EINVAL));
}

#[test]
fn irdma_and_erdma_look_at_the_first_entry_of_an_empty_list() {
    let mut both = Provider::new();
    replace!(both.context.ops.post_send, |_: Opaque, wr: &ibv_send_wr, _: Opaque| -> c_int {
        let is_sound = match wr.opcode {
            // SAFETY: a list that is not null has an entry, or else the test has failed.
            IBV_WR_RDMA_READ => unsafe { wr.sg_list.as_ref() }.is_some_and(|it| it.length == 0),
            _ => wr.sg_list.is_null(),
        };
        if is_sound && wr.num_sge == 0 { 0 } else { libc::EFAULT }
    });
    replace!(both.context.ops.post_recv, |_: Opaque, wr: &ibv_recv_wr, _: Opaque| -> c_int {
        if wr.sg_list.is_null() { 0 } else { libc::EFAULT }
    });
    let (mut qp, remote) = (both.connect(None).unwrap(), Remote::default());
    for opcode in [Opcode::Read(remote), Opcode::Write(remote), Opcode::WriteWithImm(remote, 1)] {
        post_empty(&mut qp, opcode).unwrap();
    }
    // SAFETY: the request names no memory.
    unsafe { qp.post_recv(&[RecvRequest { id: 0, local: &[] }]) }.unwrap();
}

#[test]
fn erdma_refuses_a_post_with_a_negative_errno() {
    let mut erdma = Provider::new();
    replace!(erdma.context.ops.post_send, |_: Opaque, wr: Opaque, bad: &mut Opaque| -> c_int {
        *bad = wr;
        -libc::EIO
    });
    let error = post_empty(&mut erdma.connect(None).unwrap(), Opcode::Send).unwrap_err();
    assert_eq!(error, Error::Post { call: "ibv_post_send", errno: libc::EIO, accepted: 0 });
}

#[test]
fn erdma_is_given_no_read_with_entries_that_it_would_ignore() {
    let mut erdma = Provider::new();
    replace!(erdma.context.ops.post_send, |_: Opaque, _: Opaque, _: Opaque| -> c_int { 0 });
    let (mut qp, opcode) =
        (erdma.connect(None).unwrap(), Opcode::Read(Remote { addr: 0, rkey: 0 }));
    let entries = [crate::Sge { addr: 0, bytes: 0, lkey: 0 }; 2];
    let mut read = |local| {
        // SAFETY: the entries are empty.
        unsafe { qp.post_send(&[SendRequest { id: 0, opcode, local, flags: SendFlags::empty() }]) }
    };
    read(&entries[..1]).unwrap();
    assert_eq!(read(&entries).unwrap_err().errno(), Some(libc::EINVAL));
}

#[test]
fn a_refusal_to_destroy_counts_only_while_the_device_is_there() {
    thread_local!(static IS_REMOVED: Cell<bool> = const { Cell::new(false) });
    for is_removed in [false, true] {
        let mut provider = Provider::new();
        replace!(provider.library.ibv_query_device, |_: Opaque,
                                                     attr: &mut ibv_device_attr|
         -> c_int {
            (attr.phys_port_cnt, attr.max_cqe) = (1, 1024);
            if IS_REMOVED.get() { libc::EIO } else { 0 }
        });
        replace!(provider.library.ibv_destroy_qp, |_: Opaque| -> c_int { libc::EIO });
        let qp = provider.connect(None).unwrap();
        IS_REMOVED.set(is_removed);
        assert_eq!(qp.destroy().is_ok(), is_removed);
    }
}

#[test]
fn a_port_lends_its_traffic_class_unless_one_is_given() {
    let sysfs = std::env::temp_dir().join(format!("ringspan-traffic-class-{}", process::id()));
    fs::create_dir_all(sysfs.join("tc/1")).unwrap();
    for (rules, traffic_class, expected) in [
        ("Global tclass=106\ndst_ip=10.0.0.1,tclass=16\n", None, 106),
        ("Global tclass=106\n", Some(0), 0),
        ("dst_ip=10.0.0.1,tclass=16\n", None, 0),
        ("Global tclass=256\n", None, 0),
    ] {
        fs::write(sysfs.join("tc/1/traffic_class"), rules).unwrap();
        let mut mlx5 = Provider::new();
        mlx5.context.sysfs = sysfs.clone();
        let qp = mlx5.prepare(&PortOptions { traffic_class, ..Default::default() }, 0).unwrap();
        let address = qp.address();
        qp.connect(&address).unwrap();
        assert_eq!(ATTEMPTS.take(), [(expected, 0)], "{rules}");
    }
    fs::remove_dir_all(sysfs).unwrap();
}

#[test]
fn ece_is_set_before_the_step_to_rtr_and_only_where_both_ends_have_it() {
    let offer = Ece { vendor: NVIDIA, options: 5 };
    let mut refusing = Provider::new().with_ece::<7>();
    replace!(refusing.library.set_ece, |_: Opaque, _: Opaque| -> c_int { libc::EOPNOTSUPP });
    for (provider, offer, expected) in [
        (Provider::new(), offer, 0),
        (Provider::new().with_ece::<0>(), offer, 0),
        (refusing, offer, 0),
        (Provider::new().with_ece::<7>(), Ece { vendor: 1, ..offer }, 0),
        (Provider::new().with_ece::<7>(), offer, 5),
    ] {
        provider.connect(Some(offer)).unwrap();
        assert_eq!(ATTEMPTS.take(), [(0, expected)]);
    }
}

#[test]
fn options_that_the_firmware_refuses_are_withdrawn() {
    let mut mlx5 = Provider::new().with_ece::<7>();
    replace!(mlx5.library.ibv_modify_qp, |_: Opaque, attr: &ibv_qp_attr, _: c_int| -> c_int {
        note_attempt(attr);
        if ECE_OPTIONS.get() == 0 { 0 } else { libc::EINVAL }
    });
    mlx5.connect(Some(Ece { vendor: NVIDIA, options: 5 })).unwrap();
    assert_eq!(ATTEMPTS.take(), [(0, 5), (0, 0)]);
}
