//! One of our queue pairs talks to one made by the `ibverbs` crate. Needs an RDMA device.

use std::time::{Duration, Instant};

use ringspan_verbs::*;

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "no completion came");
        std::thread::yield_now();
    }
}

#[test]
fn data_crosses_in_both_directions() -> std::result::Result<(), Box<dyn std::error::Error>> {
    // Several packets, so that the MTU and the sequence numbers must agree.
    const BYTES: usize = 10_000;
    let list = ibverbs::devices()?;
    let their_device = list.get(0).ok_or("no RDMA device")?;
    let device = Device::open(their_device.name().ok_or("a nameless device")?.to_str()?)?;
    let port = device.port(&PortOptions { number: Some(1), ..Default::default() })?;
    let (pd, cq) = (device.alloc_pd()?, device.create_cq(512, None)?);
    let region = pd.alloc(BYTES, Access::LOCAL_WRITE)?;
    let prepared = pd.create_qp(&port, &QpOptions::new(&cq))?;
    let address = prepared.address();

    let context = their_device.open()?;
    let (their_pd, their_cq) = (context.alloc_pd()?, context.create_cq(16, 0)?);
    let mut memory = their_pd.allocate::<u8>(3 * BYTES)?;
    let theirs = their_pd
        .create_qp(&their_cq, &their_cq, ibverbs::ibv_qp_type::IBV_QPT_RC)
        .allow_remote_rw()
        .set_gid_index(port.gid_index().into())
        .set_path_mtu(port.mtu_bytes().ilog2() - 7)
        .set_rq_psn(address.psn)
        .build()?;
    // Both ends are on one port, so they differ only in number, and `ibverbs` sends from PSN 0.
    let endpoint = theirs.endpoint();
    let mut ours =
        prepared.connect(&QpAddress { number: endpoint.num, psn: 0, max_reads: 1, ..address })?;
    let mut theirs =
        theirs.handshake(ibverbs::QueuePairEndpoint { num: address.number, ..endpoint })?;

    let data: Vec<u8> = (1..=251).cycle().take(BYTES).collect();
    memory[..BYTES].copy_from_slice(&data);
    let local = &[Sge { addr: region.addr(), bytes: BYTES.try_into()?, lkey: region.lkey() }];
    // SAFETY: both regions outlive the queue pairs, and are read only after the completions.
    unsafe {
        ours.post_recv(&[RecvRequest { id: 1, local }])?;
        theirs.post_receive(&mut memory, 2 * BYTES..3 * BYTES, 2)?;
        theirs.post_send(&mut memory, 0..BYTES, 3)?;
    }
    let received = eventually(|| cq.poll(&mut [Completion::default()]).unwrap().first().copied());
    received.result()?;
    assert_eq!((received.id(), received.bytes() as usize), (1, BYTES));

    // What arrived goes back twice: by a write, and by a send whose completion covers the write.
    let middle = Remote { addr: memory[BYTES..].as_ptr() as u64, rkey: memory.rkey().key };
    let request = |opcode| SendRequest { id: 4, opcode, local, flags: SendFlags::empty() };
    // SAFETY: as above.
    unsafe { ours.post_send(&[request(Opcode::Write(middle)), request(Opcode::Send)]) }?;
    let echoed = eventually(|| {
        let mut completions = [ibverbs::ibv_wc::default()];
        their_cq.poll(&mut completions).unwrap().first().copied().filter(|wc| wc.wr_id() == 2)
    });
    assert_eq!(echoed.error(), None);
    assert!(memory[..] == data.repeat(3));
    Ok(())
}
