//! A line chart over the steps of a run, as SVG.

const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 240.0;
/// Left, right, top and bottom.
const MARGINS: [f64; 4] = [52.0, 16.0, 12.0, 38.0];
/// Up to so many points get a dot each.
const MOST_DOTS: usize = 24;

/// Empty without points.
pub fn chart(title: &str, points: &[(u64, f64)]) -> String {
    let Some(&(last_step, _)) = points.last() else { return String::new() };
    let (least, most) =
        points.iter().fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), &(_, y)| (low.min(y), high.max(y)));
    let (rises, runs) = (ticks(least, most), ticks(0.0, last_step.max(5) as f64));
    let [left, right, top, bottom] = MARGINS;
    let share = |value: f64, ticks: &[(f64, String)]| (value - ticks[0].0) / (ticks[ticks.len() - 1].0 - ticks[0].0);
    let x = |step: f64| left + share(step, &runs) * (WIDTH - left - right);
    let y = |value: f64| HEIGHT - bottom - share(value, &rises) * (HEIGHT - top - bottom);

    let mut svg = format!(
        r#"<figure><figcaption>{title}</figcaption><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">"#
    );
    for (value, label) in &rises {
        let (y, end, before) = (y(*value), WIDTH - right, left - 6.0);
        svg += &format!(
            r#"<path class="grid" d="M{left} {y:.1}H{end}"/><text x="{before}" y="{y:.1}" dy="4" text-anchor="end">{label}</text>"#
        );
    }
    for (step, label) in &runs {
        svg +=
            &format!(r#"<text x="{:.1}" y="{}" text-anchor="middle">{label}</text>"#, x(*step), HEIGHT - bottom + 16.0);
    }
    svg +=
        &format!(r#"<text x="{}" y="{}" text-anchor="middle">step</text>"#, (left + WIDTH - right) / 2.0, HEIGHT - 4.0);
    let places: Vec<String> =
        points.iter().map(|&(step, value)| format!("{:.1},{:.1}", x(step as f64), y(value))).collect();
    svg += &format!(r#"<polyline points="{}"/>"#, places.join(" "));
    for &(step, value) in points.iter().filter(|_| points.len() <= MOST_DOTS) {
        svg += &format!(
            r#"<circle cx="{:.1}" cy="{:.1}" r="3.5"><title>step {step}: {value:.4}</title></circle>"#,
            x(step as f64),
            y(value)
        );
    }
    svg + "</svg></figure>"
}

/// At least two round values that enclose these, with their labels.
fn ticks(least: f64, most: f64) -> Vec<(f64, String)> {
    let span = (most - least).max(most.abs() * 1e-3).max(1e-9);
    let power = 10f64.powf((span / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| span / step <= 5.0)
        .unwrap_or(10.0 * power);
    let (first, digits) = ((least / step).floor() as i64, (-step.log10().floor()).max(0.0) as usize);
    let values = (first..=((most / step).ceil() as i64).max(first + 1)).map(|count| count as f64 * step);
    values.map(|value| (value, if step < 1e5 { format!("{value:.digits$}") } else { format!("{value:.1e}") })).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_enclose_even_one_value() {
        let labels = |least, most| ticks(least, most).into_iter().map(|(_, label)| label).collect::<Vec<_>>();
        assert_eq!(labels(0.13, 0.94), ["0.0", "0.2", "0.4", "0.6", "0.8", "1.0"]);
        assert_eq!(labels(100.0, 100.0), ["100.00", "100.02"]);
    }
}
