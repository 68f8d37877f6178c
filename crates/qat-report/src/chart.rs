//! A line chart over the steps of a run, as SVG.

const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 240.0;
// The edges of the plot, inside the room for the axes' labels.
const LEFT: f64 = 52.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = HEIGHT - 38.0;
/// Up to so many points get a dot each.
const MAX_DOTS: usize = 24;

/// A round value on an axis, and its label.
type Tick = (f64, String);

/// Returns a figure of these pairs of a step and a value, or nothing if there are none.
pub fn chart(title: &str, points: &[(u64, f64)]) -> String {
    let Some(&(last_step, _)) = points.last() else {
        return String::new();
    };
    let values = points.iter().map(|&(_, value)| value);
    let y_ticks = ticks(
        values.clone().fold(f64::INFINITY, f64::min),
        values.fold(f64::NEG_INFINITY, f64::max),
    );
    let x_ticks = ticks(0.0, last_step.max(5) as f64);
    let x_of = |step: f64| LEFT + share_of_axis(step, &x_ticks) * (RIGHT - LEFT);
    let y_of = |value: f64| BOTTOM - share_of_axis(value, &y_ticks) * (BOTTOM - TOP);

    let mut svg = format!("<figure><figcaption>{title}</figcaption>");
    svg += &format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">"#);
    for (value, label) in &y_ticks {
        let x = LEFT - 6.0;
        let y = y_of(*value);
        svg += &format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
        svg += &format!(r#"<text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#);
    }
    for (step, label) in &x_ticks {
        let x = x_of(*step);
        let y = BOTTOM + 16.0;
        svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{label}</text>"#);
    }
    svg += &format!(
        r#"<text x="{}" y="{}" text-anchor="middle">step</text>"#,
        (LEFT + RIGHT) / 2.0,
        HEIGHT - 4.0
    );
    let corner =
        |&(step, value): &(u64, f64)| format!("{:.1},{:.1}", x_of(step as f64), y_of(value));
    svg += &format!(
        r#"<polyline points="{}"/>"#,
        points.iter().map(corner).collect::<Vec<_>>().join(" ")
    );
    if points.len() <= MAX_DOTS {
        for &(step, value) in points {
            svg += &format!(
                r#"<circle cx="{:.1}" cy="{:.1}" r="3.5">"#,
                x_of(step as f64),
                y_of(value)
            );
            svg += &format!("<title>step {step}: {value:.4}</title></circle>");
        }
    }
    svg + "</svg></figure>"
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
