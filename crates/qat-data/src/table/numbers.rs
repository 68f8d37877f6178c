//! Numbers as spreadsheets write them: with a decimal point or a decimal comma, and with their
//! thousands set apart.

use csv::StringRecord;

use crate::options::DecimalMark;

/// These set thousands apart, and are never a decimal mark.
const GROUP_MARKS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];

/// What a cell is worth with either decimal mark. `1.234` has two values, `1.5` and `1,5` have one,
/// and a word has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CellValues {
    with_point: Option<f64>,
    with_comma: Option<f64>,
}

impl CellValues {
    /// Reads a cell with each decimal mark. `true` and `false` are 1 and 0.
    pub fn of(cell: &str) -> Self {
        let truth = || {
            ["false", "true"]
                .iter()
                .position(|word| cell.eq_ignore_ascii_case(word))
                .map(|at| at as f64)
        };
        let plain = cell
            .parse::<f64>()
            .ok()
            .filter(|number| number.is_finite())
            .or_else(truth);
        match plain {
            Some(_) if !cell.contains('.') => Self {
                with_point: plain,
                with_comma: plain,
            },
            // Only three digits after the point can be thousands.
            Some(_) if cell.len() < 5 || cell.as_bytes()[cell.len() - 4] != b'.' => Self {
                with_point: plain,
                with_comma: None,
            },
            Some(_) => Self {
                with_point: plain,
                with_comma: parse(cell, ',', '.'),
            },
            None => Self {
                with_point: parse(cell, '.', ','),
                with_comma: parse(cell, ',', '.'),
            },
        }
    }

    /// Returns one of its values, for where it matters only that it is a number.
    pub fn any(self) -> Option<f64> {
        self.with_point.or(self.with_comma)
    }

    /// Returns its value. One that is ambiguous has none without a mark.
    pub fn value(self, mark: Option<DecimalMark>) -> Option<f64> {
        match mark {
            _ if !self.is_ambiguous() => self.any(),
            Some(DecimalMark::Point) => self.with_point,
            Some(DecimalMark::Comma) => self.with_comma,
            None => None,
        }
    }

    /// Whether its value depends on the decimal mark.
    pub fn is_ambiguous(self) -> bool {
        self.with_point
            .zip(self.with_comma)
            .is_some_and(|(one, other)| one != other)
    }
}

/// Reads a number with this decimal mark. The other mark may set its thousands apart.
fn parse(cell: &str, decimal_mark: char, other_mark: char) -> Option<f64> {
    let (sign, unsigned) = match cell.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => (-1.0, rest),
        None => (1.0, cell.strip_prefix('+').unwrap_or(cell)),
    };
    if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == decimal_mark) {
        return None;
    }
    let (whole, fraction) = unsigned.split_once(decimal_mark).unwrap_or((unsigned, ""));
    let mut groups = whole.split(|mark: char| mark == other_mark || GROUP_MARKS.contains(&mark));
    let first = groups.next()?;
    let are_thousands = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && groups
            .clone()
            .all(|group| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit()));
    if first.len() < whole.len() && !are_thousands {
        return None;
    }
    let point = if unsigned.contains(decimal_mark) {
        "."
    } else {
        ""
    };
    let plain: String = [first]
        .into_iter()
        .chain(groups)
        .chain([point, fraction])
        .collect();
    let number: f64 = plain.parse().ok()?;
    number.is_finite().then_some(sign * number)
}

/// What some cells show about their decimal mark.
#[derive(Clone, Copy, Default)]
struct Evidence {
    for_point: bool,
    for_comma: bool,
    /// Whether a cell is like `1.234`.
    has_ambiguous_point: bool,
    /// Whether a cell is like `1,234`.
    has_ambiguous_comma: bool,
    /// Whether a cell is a number below 1000 with no mark, as those beside grouped thousands are.
    has_small_integer: bool,
}

impl Evidence {
    fn of<'a>(cells: impl Iterator<Item = &'a str>) -> Self {
        let mut evidence = Self::default();
        for cell in cells {
            let values = CellValues::of(cell);
            match (values.with_point, values.with_comma) {
                (Some(_), None) => evidence.for_point = true,
                (None, Some(_)) => evidence.for_comma = true,
                _ if values.is_ambiguous() && cell.contains('.') => {
                    evidence.has_ambiguous_point = true
                }
                _ if values.is_ambiguous() => evidence.has_ambiguous_comma = true,
                (Some(number), _) => {
                    evidence.has_small_integer |= (10.0..1000.0).contains(&number.abs())
                }
                (None, None) => {}
            }
        }
        evidence
    }
}

/// Returns the decimal mark of each of these columns, or `None` where the table leaves it in doubt.
///
/// A column's own unambiguous numbers decide first, then those of the other columns, and last the
/// separator.
pub fn decimal_marks(
    rows: &[StringRecord],
    columns: &[usize],
    separator: u8,
) -> Vec<Option<DecimalMark>> {
    let evidence: Vec<Evidence> = columns
        .iter()
        .map(|&column| Evidence::of(rows.iter().map(|row| &row[column])))
        .collect();
    let anywhere = |shows: fn(&Evidence) -> bool| evidence.iter().any(shows);
    // Whether anything speaks for a point, and whether anything speaks for a comma.
    let in_table = (anywhere(|own| own.for_point), anywhere(|own| own.for_comma));
    let has_ambiguous_comma = anywhere(|own| own.has_ambiguous_comma);
    let has_ambiguous_point = anywhere(|own| own.has_ambiguous_point);
    let mark = |own: &Evidence| {
        let shown = if own.for_point || own.for_comma {
            (own.for_point, own.for_comma)
        } else {
            in_table
        };
        match shown {
            (true, false) => Some(DecimalMark::Point),
            (false, true) => Some(DecimalMark::Comma),
            (true, true) => None,
            // Semicolons are what spreadsheets write where the comma is the decimal mark.
            _ if separator == b';'
                && (own.has_small_integer || has_ambiguous_comma && has_ambiguous_point) =>
            {
                None
            }
            _ if separator == b';' && has_ambiguous_comma => Some(DecimalMark::Comma),
            _ if has_ambiguous_comma => None,
            _ => Some(DecimalMark::Point),
        }
    };
    evidence.iter().map(mark).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_has_a_value_for_each_mark_that_it_can_have() {
        for (cell, with_point, with_comma) in [
            ("12", Some(12.0), Some(12.0)),
            ("1.234", Some(1.234), Some(1234.0)),
            ("-1,234", Some(-1234.0), Some(-1.234)),
            ("0.125", Some(0.125), None),
            ("1234.567", Some(1234.567), None),
            ("1.5e3", Some(1500.0), None),
            ("1,5E-1", None, Some(0.15)),
            ("1.234.567,5", None, Some(1_234_567.5)),
            ("\u{2212}1 234.5", Some(-1234.5), None),
            ("01.02.2024", None, None),
            ("1 0 0", None, None),
            ("inf", None, None),
            ("", None, None),
        ] {
            assert_eq!(
                CellValues::of(cell),
                CellValues {
                    with_point,
                    with_comma
                },
                "{cell}"
            );
        }
    }
}
