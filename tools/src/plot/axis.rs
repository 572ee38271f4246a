//! The ranges of the axes, and their labels. Each range is for at least one value.

use std::ops::Range;

const MOST_SIZE_TICKS: usize = 7;
pub(super) const MOST_RATE_TICKS: usize = 8;

/// From one power of two to a higher one, around sizes that are above 0.
pub(super) fn sizes(bytes: impl Iterator<Item = u64>) -> Range<f64> {
    let (least, most) = extremes(bytes.map(|bytes| bytes as f64));
    let first = least.log2().floor();
    first.exp2()..most.log2().ceil().max(first + 1.0).exp2()
}

/// Evenly spaced powers of two, among them each of 1 KiB, 1 MiB and 1 GiB that is in the range.
pub(super) fn size_ticks(sizes: &Range<f64>) -> Vec<f64> {
    let ticks = |step| {
        let powers = (0..=64).step_by(step).map(|power| 2f64.powi(power));
        Vec::from_iter(powers.filter(|bytes| (sizes.start..=sizes.end).contains(bytes)))
    };
    let few_enough = [1, 2, 5].into_iter().map(ticks).find(|it| it.len() <= MOST_SIZE_TICKS);
    few_enough.unwrap_or_else(|| ticks(10))
}

/// Round times, from one at or below the least to one at or above the most. All are above 0.
pub(super) fn time_ticks(micros: impl Iterator<Item = f64>) -> Vec<f64> {
    let (least, most) = extremes(micros);
    let steps: &[f64] = if most / least < 100.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
    // These cover more than the range of any point.
    let decade = |power| steps.iter().map(move |step| step * 10f64.powi(power));
    let round = Vec::from_iter((-7..=13).flat_map(decade));
    let first = round.iter().rposition(|value| *value <= least).unwrap_or(0);
    let last = round.iter().position(|value| *value >= most).unwrap_or(0).max(first + 1);
    round[first..=last].to_vec()
}

/// From 0 to a little above the highest rate.
pub(super) fn rates(rates: impl Iterator<Item = f64>) -> Range<f64> {
    let (_, most) = extremes(rates);
    0.0..if most >= 1e-6 { most * 1.05 } else { 1.0 }
}

fn extremes(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::MAX, 0.0), |(least, most), value| (least.min(value), most.max(value)))
}

pub(super) fn size_label(bytes: &f64) -> String {
    with_unit(*bytes, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"])
}

pub(super) fn time_label(micros: &f64) -> String {
    with_unit(micros * 1e3, 1e3, &["ns", "µs", "ms", "s"])
}

/// `value` is in the first of the `units`, and each is `factor` times the one before.
fn with_unit(mut value: f64, factor: f64, units: &[&str]) -> String {
    let mut unit = 0;
    // A tick's value may be a rounding error short of the next unit.
    while value.round() >= factor && unit + 1 < units.len() {
        value /= factor;
        unit += 1;
    }
    format!("{} {}", number(&value), units[unit])
}

pub(super) fn number(value: &f64) -> String {
    format!("{value:.7}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use plotters::coord::types::RangedCoordf64;
    use plotters::prelude::Ranged;

    use super::*;

    fn labels(ticks: Vec<f64>, label: fn(&f64) -> String) -> String {
        Vec::from_iter(ticks.iter().map(label)).join(",")
    }

    #[test]
    fn ticks_are_round_and_cover_the_data() {
        let of_sizes = |bytes: [u64; 2]| labels(size_ticks(&sizes(bytes.into_iter())), size_label);
        assert_eq!(of_sizes([8, 32 << 20]), "32 B,1 KiB,32 KiB,1 MiB,32 MiB");
        assert_eq!(of_sizes([1000, 1000]), "512 B,1 KiB");
        assert_eq!(of_sizes([8, 8]), "8 B,16 B");
        assert!(of_sizes([1, u64::MAX]).ends_with("1 EiB"));

        let of_times = |micros: [f64; 2]| labels(time_ticks(micros.into_iter()), time_label);
        assert_eq!(of_times([0.3, 1500.0]), "100 ns,1 µs,10 µs,100 µs,1 ms,10 ms");
        assert_eq!(of_times([20.0, 20.0]), "20 µs,50 µs");

        // The chart chooses these ticks itself.
        let of_rates = |most: f64| {
            let range = RangedCoordf64::from(rates([most].into_iter()));
            labels(range.key_points(MOST_RATE_TICKS), number)
        };
        assert_eq!(of_rates(0.27), "0,0.05,0.1,0.15,0.2,0.25");
        assert_eq!(of_rates(470.0), "0,100,200,300,400");
        assert!(of_rates(0.0).ends_with(",1"));
    }
}
