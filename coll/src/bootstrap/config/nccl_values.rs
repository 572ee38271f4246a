//! Reads the values of NCCL's variables as NCCL does. It refuses none, so a site may have had an odd
//! one for years, and that must not stop a job here.

use ringspan_proto::Distance;

/// The integer at the start of `text`, as C's `strtoll` finds it: in hexadecimal after `0x`, and in
/// octal after `0`.
pub(super) fn integer(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (radix, digits) = match unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X")) {
        Some(digits) => (16, digits),
        None if unsigned.starts_with('0') => (8, unsigned),
        None => (10, unsigned),
    };
    let digits = digits.split(|it: char| !it.is_digit(radix)).next()?;
    let value = i64::from_str_radix(digits, radix).ok()?;
    Some(if text.starts_with('-') { -value } else { value })
}

/// An integer from 0 to `most`.
pub(super) fn at_most<T: TryFrom<i64> + Into<i64> + Copy>(most: T) -> impl Fn(&str) -> Option<T> {
    move |text| integer(text).filter(|value| *value <= most.into())?.try_into().ok()
}

/// An integer that is not negative. A greater one than `most` counts as that.
pub(super) fn clamped(most: u8) -> impl Fn(&str) -> Option<u8> {
    move |text| integer(text)?.min(most.into()).try_into().ok()
}

pub(super) fn is_on(text: &str) -> Option<bool> {
    integer(text).map(|value| value != 0)
}

/// `NCCL_IB_TIMEOUT`. 0 and more than 31 mean for ever, and 31 is over two hours a try.
pub(super) fn ack_timeout(text: &str) -> Option<u8> {
    clamped(31)(text).map(|power| if power == 0 { 31 } else { power })
}

/// `NCCL_NET_GDR_LEVEL`: how far a NIC may be from a GPU whose memory it uses. The inner `None` lets no
/// NIC do so.
pub(super) fn gpu_direct_level(text: &str) -> Option<Option<Distance>> {
    Some(match (&*text.to_ascii_uppercase(), integer(text)) {
        ("LOC" | "NVL" | "NVB" | "C2C", _) | (_, Some(0)) => None,
        ("PIX", _) | (_, Some(1)) => Some(Distance::Switch),
        ("PXB" | "P2C" | "PXN", _) | (_, Some(2)) => Some(Distance::Switches),
        ("PHB", _) | (_, Some(3)) => Some(Distance::HostBridge),
        ("SYS", _) | (_, Some(4..)) => Some(Distance::NumaNodes),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_read_as_in_c() {
        for text in ["22", "+22", "0x16", "026", "22s", "22.5", "22 # for the new switches"] {
            assert_eq!(integer(text), Some(22), "{text}");
        }
        assert_eq!(["0", "-2"].map(integer), [Some(0), Some(-2)]);
        assert_eq!(["on", "-", "é", "--1", "99999999999999999999"].map(integer), [None; 5]);
    }

    #[test]
    fn a_level_is_a_name_or_an_old_number() {
        let level = |text| gpu_direct_level(text).map(|it| it.map(|it| it.to_string()));
        for (number, name) in [("1", "PIX"), ("2", "PXB"), ("3", "PHB"), ("4", "SYS"), ("9", "SYS")]
        {
            assert_eq!(level(number), Some(Some(name.to_owned())));
            assert_eq!(level(name), level(number));
        }
        assert_eq!(["0", "loc", "far"].map(level), [Some(None), Some(None), None]);
    }
}
