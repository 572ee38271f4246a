use super::*;

/// A context on which every call fails, and sets no errno.
pub(super) fn failing_silently() -> Context {
    extern "C" fn post<Q, R>(_: *mut Q, _: *mut R, _: *mut *mut R) -> i32 {
        -1
    }
    extern "C" fn poll_cq(_: *mut ffi::ibv_cq, _: i32, _: *mut ffi::ibv_wc) -> i32 {
        -1
    }
    extern "C" fn req_notify_cq(_: *mut ffi::ibv_cq, _: i32) -> i32 {
        -1
    }
    static LIBRARY: std::sync::OnceLock<Library> = std::sync::OnceLock::new();
    Context {
        library: LIBRARY.get_or_init(Library::failing_silently),
        raw: ptr::null_mut(),
        is_borrowed: false,
        ops: DataPath {
            post_send: post,
            post_recv: post,
            post_srq_recv: post,
            poll_cq,
            req_notify_cq,
        },
        sysfs: PathBuf::new(),
        owner: process::id(),
    }
}

#[test]
fn no_call_reports_the_errno_of_an_earlier_one() {
    let context = failing_silently();
    let plain = MrInit { addr: 0, bytes: 1, access: crate::Access::empty(), dma_buf: None };
    let dma_buf = MrInit { dma_buf: Some(DmaBuf { fd: -1, offset: 0 }), ..plain };
    #[track_caller]
    fn check<T>(expected: i32, call: impl FnOnce() -> Sys<T>) {
        // SAFETY: the address is that of this thread's errno.
        unsafe { *libc::__errno_location() = libc::EAGAIN };
        assert_eq!(call().err(), Some(expected));
    }
    // SAFETY: none of this library's functions looks at its arguments.
    unsafe {
        check(libc::EINVAL, || context.create_qp(&mut QpInit::default()));
        check(libc::EINVAL, || context.alloc_pd());
        check(libc::EINVAL, || context.create_channel());
        check(libc::EINVAL, || context.register(0, plain));
        check(libc::EINVAL, || context.register(0, dma_buf));
        check(libc::EINVAL, || context.create_cq(1, None));
        check(libc::EINVAL, || context.create_srq(0, Default::default()));
        check(libc::EIO, || context.query_device());
        check(libc::EIO, || context.query_port(1));
        check(libc::EIO, || context.query_gid(1, 0));
        check(libc::EIO, || context.query_pkey(1, 0));
        check(libc::EIO, || context.take_async_event());
        check(libc::EIO, || context.modify_qp(0, Default::default(), 0));
        check(libc::EIO, || context.arm_cq(0));
        check(libc::EIO, || context.take_cq_event(0));
    }
}

#[test]
fn only_infiniband_and_roce_devices_open() {
    assert_eq!(check_transport("mlx5_0", ffi::IBV_TRANSPORT_IB), Ok(()));
    for (transport, word) in
        [(ffi::IBV_TRANSPORT_IWARP, "iWARP"), (ffi::IBV_TRANSPORT_UNSPECIFIED, "EFA")]
    {
        assert!(check_transport("nic", transport).unwrap_err().to_string().contains(word));
    }
}
