//! Lists this host's ports and their GIDs, and marks the one that a connection would use.

use ringspan_verbs::{Device, PortOptions};

fn main() -> ringspan_verbs::Result<()> {
    for name in Device::names()? {
        let device = Device::open(&name)?;
        for number in 1..=device.limits().ports {
            let status = device.port_status(number)?;
            let (state, gbps, mtu) = (status.state, status.gbps, status.mtu_bytes);
            println!("{name}:{number} is {state:?}, at {gbps} Gb/s with an MTU of {mtu}");
            let port = device.port(&PortOptions { number: Some(number), ..Default::default() });
            let chosen = port.ok().map(|port| port.gid_index());
            for gid in status.gids {
                let mark = if chosen == Some(gid.index) { '*' } else { ' ' };
                println!("  {mark} {} {} ({:?})", gid.index, gid.address, gid.kind);
            }
        }
    }
    Ok(())
}
