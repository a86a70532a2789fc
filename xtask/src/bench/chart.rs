//! One SVG chart: a bar for each ratio that has a target, a tick at the target, and a ring at the goal.

use super::report::{Row, Target};

const WIDTH: usize = 900;
const LINE: usize = 20;
/// Where the bars start.
const LEFT: f64 = 560.0;
/// The length of a ratio of one.
const UNIT: f64 = 100.0;
/// A longer bar is cut here. Its label still has the figure.
const LONGEST: f64 = 3.0;

pub fn draw(rows: &[Row]) -> String {
    let bars: Vec<_> = rows.iter().filter_map(bar).collect();
    let height = (bars.len() + 2) * LINE;
    let place = |(index, bar)| format!("<g transform='translate(0 {})'>{bar}</g>\n", (index + 2) * LINE);
    let bars: String = bars.iter().enumerate().map(place).collect();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' \
        font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n\
        <text x='10' y='16' font-weight='bold'>Our median over theirs. Blue meets the target (tick), orange \
        does not. A ring is the goal. Shorter is better, except at ↑.</text>\n\
        <path d='M{} {LINE}V{height}' stroke='#bbb' stroke-dasharray='2'/>\n{bars}</svg>\n",
        LEFT + UNIT
    )
}

fn bar(row: &Row) -> Option<String> {
    let (bound, arrow) = match row.target? {
        Target::AtMost(bound) => (bound, ""),
        Target::AtLeast(bound) => (bound, " ↑"),
        Target::Under(_) | Target::Within(_) => return None,
    };
    let ratio = row.ratio()?;
    let label = format!("{} / {}{arrow}", row.work, row.beside.as_ref()?.0);
    let label = label.replace('`', "").replace('&', "&amp;").replace('<', "&lt;");
    let (length, tick) = (ratio.min(LONGEST) * UNIT, bound * UNIT);
    let goal = row.goal.map(|goal| goal * UNIT);
    let ring = goal.map(|goal| format!("<circle cx='{:.0}' cy='-4' r='3' fill='white' stroke='black'/>", LEFT + goal));
    Some(format!(
        "<text x='{}' text-anchor='end'>{label}</text>\
        <rect x='{LEFT}' y='-11' width='{length:.0}' height='14' fill='{}'/>\
        <path d='M{:.0} -13v18' stroke='black' stroke-width='2'/>{}<text x='{:.0}'>{ratio:.2}</text>",
        LEFT - 8.0,
        if row.is_met()? { "#4c8dc9" } else { "#e8933a" },
        LEFT + tick,
        ring.unwrap_or_default(),
        LEFT + length.max(tick).max(goal.unwrap_or_default()) + 6.0,
    ))
}
