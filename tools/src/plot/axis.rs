//! Axes: their ends, and round values to mark on them.

pub(super) struct Axis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
    pub(super) ticks: Vec<(f64, String)>,
}

const MOST_SIZE_TICKS: u32 = 7;

impl Axis {
    /// Where a value lies, from 0 to 1.
    pub(super) fn fraction(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
    }

    /// For sizes from `least` to `most`, which are above 0.
    pub(super) fn bytes(least: u64, most: u64) -> Self {
        let first = least.ilog2();
        let last = (most.ilog2() + u32::from(!most.is_power_of_two())).max(first + 1);
        // Each of these steps meets 1 KiB, 1 MiB and 1 GiB.
        let is_wide_enough = |step: &u32| last / step - first.div_ceil(*step) < MOST_SIZE_TICKS;
        let step = [1, 2, 5].into_iter().find(is_wide_enough).unwrap_or(10);
        let value = |power: u32| f64::from(power).exp2();
        let tick = |power: u32| {
            let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize / 10];
            (value(power), format!("{} {unit}", 1 << (power % 10)))
        };
        let ticks = (first..=last).filter(|power| power % step == 0).map(tick).collect();
        Self { low: value(first), high: value(last), is_logarithmic: true, ticks }
    }

    /// For microseconds from `least` to `most`, which are above 0.
    pub(super) fn time(least: f64, most: f64) -> Self {
        let steps: &[f64] = if most / least < 100.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let round = round_numbers(steps);
        let first = round.iter().rposition(|value| *value <= least).unwrap_or(0);
        let last = round.iter().position(|value| *value >= most).unwrap_or(0).max(first + 1);
        let tick = |&micros: &f64| {
            let units = [(1e6, "s"), (1e3, "ms"), (1.0, "µs")];
            let (scale, unit) = units.into_iter().find(|it| micros >= it.0).unwrap_or((1e-3, "ns"));
            (micros, format!("{} {unit}", short(micros / scale)))
        };
        let ticks = round[first..=last].iter().map(tick).collect();
        Self { low: round[first], high: round[last], is_logarithmic: true, ticks }
    }

    /// For rates from 0 to `most`.
    pub(super) fn rate(most: f64) -> Self {
        let most = if most > 0.0 { most } else { 1.0 };
        let step = round_numbers(&[1.0, 2.0, 5.0]).into_iter().find(|step| step * 6.0 >= most);
        let step = step.unwrap_or(most);
        let values = (0..=6).map(|index| f64::from(index) * step);
        let ticks = values.take_while(|value| value - step < most).map(|it| (it, short(it)));
        let ticks = Vec::from_iter(ticks);
        Self { low: 0.0, high: ticks[ticks.len() - 1].0, is_logarithmic: false, ticks }
    }
}

/// Each of the `steps` times each power of ten, over more than the range of any point.
fn round_numbers(steps: &[f64]) -> Vec<f64> {
    (-7..=13).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect()
}

fn short(value: f64) -> String {
    format!("{value:.7}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> String {
        assert!(axis.ticks.iter().all(|(value, _)| (0.0..=1.0).contains(&axis.fraction(*value))));
        Vec::from_iter(axis.ticks.into_iter().map(|(_, label)| label)).join(",")
    }

    #[test]
    fn ticks_are_round_and_cover_the_data() {
        assert_eq!(labels(Axis::bytes(8, 32 << 20)), "32 B,1 KiB,32 KiB,1 MiB,32 MiB");
        assert_eq!(labels(Axis::bytes(1000, 1000)), "512 B,1 KiB");
        assert_eq!(labels(Axis::bytes(8, 8)), "8 B,16 B");
        assert!(labels(Axis::bytes(1, u64::MAX)).ends_with("1 EiB"));
        assert_eq!(labels(Axis::time(0.3, 1500.0)), "100 ns,1 µs,10 µs,100 µs,1 ms,10 ms");
        assert_eq!(labels(Axis::time(20.0, 20.0)), "20 µs,50 µs");
        assert_eq!(labels(Axis::rate(0.27)), "0,0.05,0.1,0.15,0.2,0.25,0.3");
        assert_eq!(labels(Axis::rate(470.0)), "0,100,200,300,400,500");
        assert!(labels(Axis::rate(0.0)).ends_with(",1"));
    }
}
