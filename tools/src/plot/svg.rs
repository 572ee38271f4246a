//! Draws curves as SVG: latency on the left, bus bandwidth on the right, and a legend below.

use super::axis::Axis;
use super::series::{Curve, Point};

/// They stay apart for readers who confuse red and green.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#444444"];
/// A disc, a square, a triangle, a diamond and a triangle on its tip, about the origin.
const MARKS: [&str; 5] = [
    "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
    "M-2.7-2.7h5.4v5.4h-5.4z",
    "M0-4l3.7 6.5h-7.4z",
    "M0-4l4 4-4 4-4-4z",
    "M0 4l3.7-6.5h-7.4z",
];
pub(super) const MAX_CURVES: usize = 24;
/// The marks of a longer curve would hide its line.
const MOST_MARKS: usize = 48;

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 16.0;
const PANEL_LEFTS: [f64; 2] = [68.0, 512.0];
const PANEL_WIDTH: f64 = 360.0;
const PANEL_TOP: f64 = 66.0;
const PANEL_HEIGHT: f64 = 250.0;
const LEGEND_TOP: f64 = PANEL_TOP + PANEL_HEIGHT + 66.0;
const LINE_HEIGHT: f64 = 20.0;
/// A generous width for a character of the legend, since the viewer chooses the font.
const CHARACTER: f64 = 7.6;
const MOST_LABEL_CHARACTERS: usize = 80;
const MOST_TITLE_CHARACTERS: usize = 90;

/// There must be a curve, and each must have a point.
pub(super) fn draw(title: &str, curves: &[Curve]) -> String {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let range = |value: fn(&Point) -> f64| {
        let values = || points().map(value);
        (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max))
    };
    let sizes = || points().map(|point| point.bytes);
    let sizes = Axis::bytes(sizes().min().unwrap_or(1), sizes().max().unwrap_or(1));
    let (fastest, slowest) = range(|point| point.micros);
    let (times, rates) =
        (Axis::time(fastest, slowest), Axis::rate(range(|point| point.bus_bandwidth).1));
    let (legend, bottom) = legend(curves);
    let title = escape(&shorten(title, MOST_TITLE_CHARACTERS));
    let height = bottom + MARGIN;
    [
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
             viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='13' fill='#222'>\n\
             <title>{title}</title>\n<rect width='100%' height='100%' fill='#fff'/>\n\
             <text x='{MARGIN}' y='26' font-size='16' font-weight='bold'>{title}</text>\n"
        ),
        String::from_iter((0..curves.len()).map(marker)),
        panel(PANEL_LEFTS[0], "Latency", (&sizes, &times), curves, |it| it.micros),
        panel(PANEL_LEFTS[1], "Bus bandwidth (GB/s)", (&sizes, &rates), curves, |it| {
            it.bus_bandwidth
        }),
        legend,
        "</svg>\n".to_owned(),
    ]
    .concat()
}

fn colour(index: usize) -> &'static str {
    COLOURS[index % COLOURS.len()]
}

fn marker(index: usize) -> String {
    format!(
        "<marker id='m{index}' markerUnits='userSpaceOnUse' overflow='visible'>\
         <path d='{}' fill='{}'/></marker>\n",
        MARKS[index % MARKS.len()],
        colour(index)
    )
}

/// A line in the style of a curve, with its marks at the named places.
fn line(index: usize, curve: &Curve, points: &str, marks: &[&str]) -> String {
    let dashes = if curve.is_modelled { " stroke-dasharray='5 3'" } else { "" };
    let marks = String::from_iter(marks.iter().map(|at| format!(" marker-{at}='url(#m{index})'")));
    format!(
        "<polyline points='{points}' fill='none' stroke='{}' stroke-width='1.8'{dashes}{marks}/>\n",
        colour(index)
    )
}

fn panel(
    left: f64,
    title: &str,
    (across, up): (&Axis, &Axis),
    curves: &[Curve],
    value: fn(&Point) -> f64,
) -> String {
    let (bottom, middle) = (PANEL_TOP + PANEL_HEIGHT, left + PANEL_WIDTH / 2.0);
    let x = |bytes| left + across.fraction(bytes) * PANEL_WIDTH;
    let y = |value| bottom - up.fraction(value) * PANEL_HEIGHT;
    let text = |x: f64, y: f64, anchor, text: &str| {
        format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{text}</text>\n")
    };
    let mut labels = text(middle, PANEL_TOP - 12.0, "middle", title);
    labels += &text(middle, bottom + 38.0, "middle", "Size");
    let mut grid = String::new();
    for (bytes, label) in &across.ticks {
        grid += &format!("M{:.1} {PANEL_TOP}V{bottom}", x(*bytes));
        labels += &text(x(*bytes), bottom + 19.0, "middle", label);
    }
    for (value, label) in &up.ticks {
        grid += &format!("M{left} {:.1}h{PANEL_WIDTH}", y(*value));
        labels += &text(left - 8.0, y(*value) + 4.0, "end", label);
    }
    let lines = curves.iter().enumerate().map(|(index, curve)| {
        let place = |point: &Point| format!("{:.1},{:.1}", x(point.bytes as f64), y(value(point)));
        let mut places = Vec::from_iter(curve.points.iter().map(place));
        if let [only] = &places[..] {
            // Viewers draw no mark on a line of one point.
            places.push(only.clone());
        }
        let marks = ["start", "end", "mid"];
        line(index, curve, &places.join(" "), &marks[..2 + usize::from(places.len() <= MOST_MARKS)])
    });
    format!(
        "<path d='{grid}' stroke='#e2e2e2'/>\n\
         <path d='M{left} {PANEL_TOP}V{bottom}h{PANEL_WIDTH}' fill='none' stroke='#777'/>\n\
         {labels}{}",
        String::from_iter(lines)
    )
}

/// The legend, in as many columns as fit, and where its last line is.
fn legend(curves: &[Curve]) -> (String, f64) {
    let label = |curve: &Curve| {
        let modelled = if curve.is_modelled { " (modelled)" } else { "" };
        let wrong = if curve.is_wrong { " (WRONG VALUES)" } else { "" };
        format!("{}{modelled}{wrong}", shorten(&curve.label, MOST_LABEL_CHARACTERS))
    };
    let labels = Vec::from_iter(curves.iter().map(label));
    // Beyond the Latin, Greek and Cyrillic letters, many are twice as wide.
    let cells = |label: &String| label.chars().map(|c| 1 + u32::from(c > '\u{10ff}')).sum();
    let column = 56.0 + CHARACTER * f64::from(labels.iter().map(cells).max().unwrap_or(0u32));
    let (mut svg, mut x, mut y) = (String::new(), PANEL_LEFTS[0], LEGEND_TOP);
    for (index, (curve, label)) in curves.iter().zip(labels).enumerate() {
        if index > 0 && x + column > WIDTH {
            (x, y) = (PANEL_LEFTS[0], y + LINE_HEIGHT);
        }
        let sample = [0.0, 14.0, 28.0].map(|step| format!("{:.1},{}", x + step, y - 4.0));
        svg += &line(index, curve, &sample.join(" "), &["mid"]);
        svg += &format!("<text x='{:.1}' y='{y}'>{}</text>\n", x + 36.0, escape(&label));
        x += column;
    }
    (svg, y)
}

/// Cuts out the middle, since paths and lists of facts often differ only at their ends.
fn shorten(text: &str, most: usize) -> String {
    let all = Vec::from_iter(text.chars());
    if all.len() <= most {
        return text.to_owned();
    }
    all[..most / 2].iter().chain(&['…']).chain(&all[all.len() - most / 2..]).collect()
}

fn escape(text: &str) -> String {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(is_forbidden, " ")
}
