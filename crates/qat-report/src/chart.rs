//! A line chart, as SVG. Its texts are our own, and need no escaping.

const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 240.0;
// The edges of the plot, inside the room for the axes' labels.
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 38.0;
/// Up to so many points get a dot each.
const MAX_DOTS: usize = 24;
/// The distance between two lines of the legend.
const LINE_HEIGHT: f64 = 14.0;

/// A round value on an axis, and its label.
type Tick = (f64, String);
/// An x and a y.
pub type Point = (f64, f64);

/// A figure with one line.
pub struct Chart<'a> {
    pub title: &'a str,
    /// What the x axis counts.
    pub x_label: &'a str,
    pub line: Vec<Point>,
    /// Up to three points that stand out, each with its label.
    pub marks: Vec<(Point, &'a str)>,
    /// Values that the x axis must include, though no point has them.
    pub x_includes: &'a [f64],
    /// The same for the y axis.
    pub y_includes: &'a [f64],
}

impl<'a> Chart<'a> {
    /// Makes the chart of these pairs of a step and a value.
    pub fn over_steps(title: &'a str, values: &[(u64, f64)]) -> Self {
        Self {
            title,
            x_label: "step",
            line: values
                .iter()
                .map(|&(step, value)| (step as f64, value))
                .collect(),
            marks: Vec::new(),
            // Fewer steps would give ticks between them.
            x_includes: &[0.0, 5.0],
            y_includes: &[],
        }
    }

    /// Returns the figure, or nothing if its line has no points.
    pub fn render(&self) -> String {
        let Self {
            title,
            x_label,
            line,
            ..
        } = self;
        if line.is_empty() {
            return String::new();
        }
        let points = line.iter().chain(self.marks.iter().map(|(point, _)| point));
        let x_ticks = ticks_around(points.clone().map(|&(x, _)| x), self.x_includes);
        let y_ticks = ticks_around(points.map(|&(_, y)| y), self.y_includes);
        let x_of = |x: f64| LEFT + share_of_axis(x, &x_ticks) * (RIGHT - LEFT);
        let y_of = |y: f64| BOTTOM - share_of_axis(y, &y_ticks) * (BOTTOM - TOP);

        let mut svg = format!("<figure><figcaption>{title}</figcaption>");
        svg += &format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">"#);
        for (value, label) in &y_ticks {
            let x = LEFT - 6.0;
            let y = y_of(*value);
            svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
            svg += &format!(r#"<text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#);
        }
        for (value, label) in &x_ticks {
            let x = x_of(*value);
            let y = BOTTOM + 16.0;
            svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#);
        }
        svg += &format!(
            r#"<text x="{}" y="{}" text-anchor="middle">{x_label}</text>"#,
            (LEFT + RIGHT) / 2.0,
            HEIGHT - 4.0
        );
        let corner = |&(x, y): &Point| format!("{:.1},{:.1}", x_of(x), y_of(y));
        svg += &format!(
            r#"<polyline points="{}"/>"#,
            line.iter().map(corner).collect::<Vec<_>>().join(" ")
        );
        if line.len() <= MAX_DOTS {
            for &(x, y) in line {
                svg += &format!(r#"<circle cx="{:.1}" cy="{:.1}" r="3">"#, x_of(x), y_of(y));
                svg += &format!("<title>{x_label} {x}: {y:.4}</title></circle>");
            }
        }
        for (number, &((x, y), label)) in self.marks.iter().enumerate() {
            svg += &mark(number, (x_of(x), y_of(y)), label);
        }
        svg + "</svg></figure>"
    }
}

/// Draws a mark at this place of the figure, and its line of the legend. That lies at the top
/// right, where a falling line leaves room.
fn mark(number: usize, (x, y): Point, label: &str) -> String {
    // Each is smaller than the one before, so that all show where they coincide.
    let radius = 6.0 - 1.25 * number as f64;
    let dot = |x: f64, y: f64| {
        format!(r#"<circle class="mark{number}" cx="{x:.1}" cy="{y:.1}" r="{radius}"/>"#)
    };
    let legend_y = TOP + LINE_HEIGHT * (number + 1) as f64;
    let text_x = RIGHT - 16.0;
    format!(
        r#"{}{}<text x="{text_x}" y="{legend_y}" dy="3.5" text-anchor="end">{label}</text>"#,
        dot(x, y),
        dot(RIGHT - 6.0, legend_y)
    )
}

fn ticks_around(values: impl Iterator<Item = f64> + Clone, further: &[f64]) -> Vec<Tick> {
    let all = values.chain(further.iter().copied());
    ticks(
        all.clone().fold(f64::INFINITY, f64::min),
        all.fold(f64::NEG_INFINITY, f64::max),
    )
}

/// Returns where a value lies between an axis's first and last tick, from 0 to 1.
fn share_of_axis(value: f64, ticks: &[Tick]) -> f64 {
    let (first, _) = ticks[0];
    let (last, _) = ticks[ticks.len() - 1];
    (value - first) / (last - first)
}

/// Returns at least two ticks that enclose this range, 1, 2 or 5 times a power of ten apart.
fn ticks(min: f64, max: f64) -> Vec<Tick> {
    let span = (max - min).max(max.abs() * 1e-3).max(1e-9);
    let power = 10f64.powf((span / 5.0).log10().floor());
    let mut spacings = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
    let spacing = spacings
        .find(|spacing| span / spacing <= 5.0)
        .unwrap_or(10.0 * power);
    let first = (min / spacing).floor() as i64;
    let last = ((max / spacing).ceil() as i64).max(first + 1);
    let digits = (-spacing.log10().floor()).max(0.0) as usize;
    let tick = |count: i64| {
        let value = count as f64 * spacing;
        (
            value,
            if spacing < 1e5 {
                format!("{value:.digits$}")
            } else {
                format!("{value:.1e}")
            },
        )
    };
    (first..=last).map(tick).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_enclose_even_one_value() {
        let labels = |min, max| {
            ticks(min, max)
                .into_iter()
                .map(|(_, label)| label)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            labels(0.13, 0.94),
            ["0.0", "0.2", "0.4", "0.6", "0.8", "1.0"]
        );
        assert_eq!(labels(100.0, 100.0), ["100.00", "100.02"]);
    }
}
