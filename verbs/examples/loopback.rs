//! Writes a greeting from one queue pair to another on the first device, or the one named.

use std::time::{Duration, Instant};

use ringspan_verbs::{
    Access, Completion, Device, Opcode, PortOptions, QpOptions, RecvRequest, Remote, SendFlags,
    SendRequest, Sge,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).or(Device::names()?.into_iter().next());
    let device = Device::open(&name.ok_or("this host has no RDMA device")?)?;
    let port = device.port(&PortOptions::default())?;
    let pd = device.alloc_pd()?;
    let cq = device.create_cq(512, None)?;
    let inbox = pd.alloc(4096, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;

    // Two programs would swap their addresses over a socket, with `to_bytes` and `from_bytes`.
    let sender = pd.create_qp(&port, &QpOptions::new(&cq))?;
    let receiver = pd.create_qp(&port, &QpOptions::new(&cq))?;
    let (from, to) = (sender.address(), receiver.address());
    let (mut sender, mut receiver) = (sender.connect(&to)?, receiver.connect(&from)?);

    let greeting = "hello over RDMA";
    let local =
        [Sge { addr: greeting.as_ptr() as u64, bytes: greeting.len().try_into()?, lkey: 0 }];
    let opcode = Opcode::WriteWithImm(Remote { addr: inbox.addr(), rkey: inbox.rkey() }, 7);
    // SAFETY: the receive names no memory, and inline data is copied before the post returns.
    unsafe {
        receiver.post_recv(&[RecvRequest { id: 1, local: &[] }])?;
        sender.post_send(&[SendRequest {
            id: 2,
            opcode,
            local: &local,
            flags: SendFlags::INLINE,
        }])?;
    }

    let deadline = Instant::now() + Duration::from_secs(10);
    let mut completions = [Completion::default()];
    while cq.poll(&mut completions)?.is_empty() {
        if Instant::now() > deadline {
            return Err("the write did not arrive".into());
        }
    }
    completions[0].result()?;
    // SAFETY: the completion says that the write has landed, and no other will be posted.
    let text = unsafe { std::slice::from_raw_parts(inbox.as_ptr(), greeting.len()) };
    println!("{port} received {:?}", std::str::from_utf8(text)?);
    Ok(())
}
