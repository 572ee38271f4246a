//! Draws curves as SVG: latency on the left, bus bandwidth on the right, and a legend below.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::axis;
use super::series::{Curve, Point};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Pixel = (i32, i32);

/// They stay apart for readers who confuse red and green.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x44, 0x44, 0x44),
];
/// The corners of an octagon, a square, a triangle, a diamond and a triangle on its tip.
const MARKS: [&[Pixel]; 5] = [
    &[(-1, -3), (1, -3), (3, -1), (3, 1), (1, 3), (-1, 3), (-3, 1), (-3, -1)],
    &[(-3, -3), (3, -3), (3, 3), (-3, 3)],
    &[(0, -4), (4, 3), (-4, 3)],
    &[(0, -4), (4, 0), (0, 4), (-4, 0)],
    &[(0, 4), (4, -3), (-4, -3)],
];
pub(super) const MAX_CURVES: usize = 24;
/// The marks of a longer curve would hide its line, so only its ends get one.
const MOST_MARKS: usize = 48;

const WIDTH: u32 = 900;
const HEADING_HEIGHT: u32 = 36;
const PANEL_HEIGHT: u32 = 330;
const LEGEND_ROW_HEIGHT: u32 = 20;
const FONT: (&str, u32) = ("sans-serif", 16);
const MOST_LABEL_CHARACTERS: usize = 80;
const MOST_TITLE_CHARACTERS: usize = 90;

/// There must be a curve, and each must have a point.
pub(super) fn draw(title: &str, curves: &[Curve]) -> Result<String> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let ticks = axis::time_ticks(points().map(|point| point.micros));
    let times = (ticks[0]..ticks[ticks.len() - 1]).log_scale().with_key_points(ticks);
    let rates = axis::rates(points().map(|point| point.bus_bandwidth));
    let latency = Panel { title: "Latency", value: |it| it.micros, label: axis::time_label };
    let bandwidth =
        Panel { title: "Bus bandwidth (GB/s)", value: |it| it.bus_bandwidth, label: axis::number };

    let mut svg = String::new();
    // The legend has one row more than there are curves, as the bottom margin.
    let legend_rows = curves.len() + 1;
    let height = HEADING_HEIGHT + PANEL_HEIGHT + LEGEND_ROW_HEIGHT * u32::try_from(legend_rows)?;
    {
        let page = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        page.fill(&WHITE)?;
        let (heading, rest) = page.split_vertically(HEADING_HEIGHT);
        let (panels, legend) = rest.split_vertically(PANEL_HEIGHT);
        let (left, right) = panels.split_horizontally(WIDTH / 2);

        let bold = (FONT.0, 20, FontStyle::Bold).into_text_style(&heading);
        heading.draw_text(&printable(title, MOST_TITLE_CHARACTERS), &bold, (16, 14))?;
        latency.draw(&left, times, curves)?;
        bandwidth.draw(&right, rates, curves)?;
        let rows = legend.split_evenly((legend_rows, 1));
        for (index, (curve, row)) in curves.iter().zip(rows).enumerate() {
            draw_legend_row(&row, index, curve)?;
        }
        page.present()?;
    }
    Ok(svg)
}

/// One figure of each point, against its size.
struct Panel {
    title: &'static str,
    value: fn(&Point) -> f64,
    label: fn(&f64) -> String,
}

impl Panel {
    fn draw<Y>(&self, area: &Area, values: Y, curves: &[Curve]) -> Result<()>
    where
        Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    {
        let sizes = axis::sizes(curves.iter().flat_map(|curve| &curve.points).map(|it| it.bytes));
        let ticks = axis::size_ticks(&sizes);
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, FONT)
            .margin(8)
            .margin_right(28)
            .x_label_area_size(42)
            .y_label_area_size(60)
            .build_cartesian_2d(sizes.log_scale().with_key_points(ticks), values)?;
        chart
            .configure_mesh()
            .x_desc("Size")
            .x_label_formatter(&axis::size_label)
            .y_labels(axis::MOST_RATE_TICKS)
            .y_label_formatter(&self.label)
            .label_style(FONT)
            .axis_style(BLACK.mix(0.5))
            .bold_line_style(BLACK.mix(0.12))
            .max_light_lines(0)
            .draw()?;

        // In pixels, so that a mark on the chart's edge is drawn whole.
        let (left, top) = area.get_base_pixel();
        for (index, curve) in curves.iter().enumerate() {
            let place = |it: &Point| chart.backend_coord(&(it.bytes as f64, (self.value)(it)));
            let line =
                Vec::from_iter(curve.points.iter().map(place).map(|(x, y)| (x - left, y - top)));
            let ends = [line[0], line[line.len() - 1]];
            let marks = if line.len() <= MOST_MARKS { &line[..] } else { &ends };
            draw_line(area, index, curve, &line, marks)?;
        }
        Ok(())
    }
}

/// Draws a line and marks in the style of the curve with this index.
fn draw_line(
    area: &Area,
    index: usize,
    curve: &Curve,
    line: &[Pixel],
    marks: &[Pixel],
) -> Result<()> {
    let colour = COLOURS[index % COLOURS.len()];
    if curve.is_modelled {
        area.draw(&DashedPathElement::new(line.to_vec(), 7, 4, colour.stroke_width(2)))?;
    } else {
        area.draw(&PathElement::new(line, colour.stroke_width(2)))?;
    }
    for &centre in marks {
        area.draw(&(EmptyElement::at(centre) + Polygon::new(MARKS[index % MARKS.len()], colour)))?;
    }
    Ok(())
}

fn draw_legend_row(row: &Area, index: usize, curve: &Curve) -> Result<()> {
    let modelled = if curve.is_modelled { " (modelled)" } else { "" };
    let wrong = if curve.is_wrong { " (WRONG VALUES)" } else { "" };
    let label = format!("{}{modelled}{wrong}", printable(&curve.label, MOST_LABEL_CHARACTERS));
    draw_line(row, index, curve, &[(68, 10), (98, 10)], &[(83, 10)])?;
    let style = FONT.into_text_style(row).pos(Pos::new(HPos::Left, VPos::Center));
    Ok(row.draw_text(&label, &style, (106, 10))?)
}

/// Blanks the characters that XML forbids, and cuts the middle out of a long text, since paths and
/// lists of facts often differ only at their ends.
fn printable(text: &str, most: usize) -> String {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let mut all = Vec::from_iter(text.replace(is_forbidden, " ").chars());
    if all.len() > most {
        all.splice(most / 2..all.len() - most / 2, ['…']);
    }
    String::from_iter(all)
}
