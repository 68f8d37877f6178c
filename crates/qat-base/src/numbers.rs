//! Numbers and their names as people read them, the same in the commands and in the report.

/// Returns a count with its noun, such as "1,000 steps".
pub fn counted(count: usize, noun: &str) -> String {
    let mut digits = count.to_string();
    for position in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(position, ',');
    }
    format!("{digits} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns a share as a percentage, such as "12.50%".
pub fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

/// Returns a size in decimal units, such as "11.70 MB".
pub fn bytes(count: u64) -> String {
    let units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.iter().find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{:.2} {unit}", count as f64 / size),
        None => format!("{count} B"),
    }
}

/// Returns a time with three digits or more, such as "0.0123 ms".
pub fn milliseconds(time: f64) -> String {
    let decimals = (2.0 - time.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{time:.decimals$} ms")
}

/// Returns a loss with four decimals, or with more if it takes those to show three digits.
pub fn loss(value: f64) -> String {
    let decimals = if value.is_normal() {
        (2.0 - value.abs().log10().floor()).clamp(4.0, 9.0) as usize
    } else {
        4
    };
    format!("{value:.decimals$}")
}

/// Returns what a loss is called. One that includes distillation is not the loss that the model's
/// file is scored by, and so has another name.
pub fn loss_name(includes_distillation: bool) -> &'static str {
    if includes_distillation {
        "loss with distillation"
    } else {
        "loss"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_the_form_that_suits_their_size() {
        let steps = [1, 999, 1000, 1_234_567].map(|count| counted(count, "step"));
        assert_eq!(
            steps,
            ["1 step", "999 steps", "1,000 steps", "1,234,567 steps"]
        );
        assert_eq!([999, 11_704_000].map(bytes), ["999 B", "11.70 MB"]);
        assert_eq!(
            [0.0, 2.5, 0.000_713_4].map(loss),
            ["0.0000", "2.5000", "0.000713"]
        );
        let times = [0.01234, 1.234, 1234.0].map(milliseconds);
        assert_eq!(times, ["0.0123 ms", "1.23 ms", "1234 ms"]);
    }
}
