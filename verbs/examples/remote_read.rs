//! One process offers some memory, and another reads it without the first's CPU.
//!
//! ```text
//! node-a$ remote_read serve node-a:7471 mlx5_0
//! node-b$ remote_read fetch node-a:7471 mlx5_0
//! ```

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use ringspan_verbs::{
    Access, Completion, Device, Opcode, PortOptions, QpAddress, QpOptions, Remote, SendFlags,
    SendRequest, Sge,
};

const TEXT: &str = "read over RDMA";
const PATIENCE: Duration = Duration::from_secs(30);

/// Sends our bytes, and returns the peer's.
fn swap<const N: usize>(socket: &mut TcpStream, mut bytes: [u8; N]) -> std::io::Result<[u8; N]> {
    socket.write_all(&bytes)?;
    socket.read_exact(&mut bytes).map(|()| bytes)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().collect();
    let (serves, mut socket, name) = match &args[..] {
        [_, role, at, name] if role == "serve" => (true, TcpListener::bind(at)?.accept()?.0, name),
        [_, role, at, name] if role == "fetch" => (false, TcpStream::connect(at)?, name),
        _ => return Err("usage: remote_read serve|fetch HOST:PORT DEVICE".into()),
    };
    socket.set_read_timeout(Some(PATIENCE))?;

    let device = Device::open(name)?;
    let (pd, cq) = (device.alloc_pd()?, device.create_cq(256, None)?);
    let region = pd.alloc(TEXT.len(), Access::LOCAL_WRITE | Access::REMOTE_READ)?;
    if serves {
        // SAFETY: the region is as long as the text, and no peer knows of it yet.
        unsafe { region.as_ptr().copy_from(TEXT.as_ptr(), TEXT.len()) };
    }
    let qp = pd.create_qp(&device.port(&PortOptions::default())?, &QpOptions::new(&cq))?;
    let peer = QpAddress::from_bytes(&swap(&mut socket, qp.address().to_bytes())?)?;
    let mut qp = qp.connect(&peer)?;
    // Hearing of the peer's region also shows that it has connected.
    let remote = Remote {
        addr: u64::from_le_bytes(swap(&mut socket, region.addr().to_le_bytes())?),
        rkey: u32::from_le_bytes(swap(&mut socket, region.rkey().to_le_bytes())?),
    };

    if !serves {
        let local =
            &[Sge { addr: region.addr(), bytes: TEXT.len().try_into()?, lkey: region.lkey() }];
        let (opcode, flags) = (Opcode::Read(remote), SendFlags::SIGNALED);
        // SAFETY: the region outlives the queue pair, and is left alone until the completion.
        unsafe { qp.post_send(&[SendRequest { id: 1, opcode, local, flags }]) }?;
        let (start, mut completions) = (Instant::now(), [Completion::default()]);
        while cq.poll(&mut completions)?.is_empty() {
            if start.elapsed() > PATIENCE {
                return Err("the read did not finish".into());
            }
        }
        completions[0].result()?;
        // SAFETY: the completion says that the read has landed.
        let text = unsafe { std::slice::from_raw_parts(region.as_ptr(), region.len()) };
        println!("fetched {:?}", std::str::from_utf8(text)?);
    }
    // The server keeps its queue pair and its memory until the reader is done.
    swap(&mut socket, [0])?;
    Ok(())
}
