//! Results as text for people.

use indicatif::HumanCount;
use qat::{Evaluation, QuantizerSummary, Summary, TensorSummary};

pub fn scores(evaluation: &Evaluation) -> String {
    let accuracy = evaluation.accuracy.map(|accuracy| format!(", accuracy {:.2}%", 100.0 * accuracy));
    format!("loss {:.4}{} on {}", evaluation.loss, accuracy.unwrap_or_default(), counted(evaluation.samples, "sample"))
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count as u64), if count == 1 { "" } else { "s" })
}

fn typed(tensor: &TensorSummary) -> String {
    let sizes: Vec<String> = tensor.shape.iter().map(|size| size.map_or("?".into(), |size| size.to_string())).collect();
    format!("{} [{}]", tensor.dtype, sizes.join(", "))
}

fn sized(tensors: &[TensorSummary]) -> String {
    let values = tensors.iter().map(|tensor| tensor.shape.iter().flatten().product::<usize>()).sum();
    if tensors.is_empty() { "0".into() } else { format!("{} ({})", tensors.len(), counted(values, "value")) }
}

/// Aligns the columns of indented rows.
fn table(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows.into_iter().collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
    rows.iter().map(line).map(|line: String| line.trim_end().to_owned()).collect()
}

/// What `qat-gen` did.
pub fn overview(summary: &Summary) -> String {
    let weights = summary.quantizers.iter().filter(|quantizer| quantizer.is_weight).count();
    let created: Vec<&str> =
        summary.quantizers.iter().filter(|q| q.zero_point_created).map(|q| q.tensor.as_str()).collect();
    let created = match created.len() {
        0 => "0".into(),
        count @ 1..=3 => format!("{count} (for {})", created.join(", ")),
        count => format!("{count} (for {} and others)", created[..2].join(", ")),
    };
    let (all, data) =
        (summary.quantizers.len(), summary.inputs.iter().map(|input| format!("{} {}", input.name, typed(input))));
    let mut rows = vec![
        ("quantizers fused", format!("{all} ({weights} on weights, {} on activations)", all - weights)),
        ("zero points created", created),
        ("parameters trained", sized(&summary.trained)),
        ("parameters frozen", sized(&summary.frozen)),
        ("scales learned", sized(&summary.learned_scales)),
    ];
    rows.extend(summary.loss.clone().map(|loss| ("loss", loss)));
    rows.extend(summary.optimizer.clone().map(|optimizer| ("optimizer", optimizer)));
    rows.extend(summary.trained_steps.map(|steps| ("steps trained", steps.to_string())));
    rows.push(("data needed", data.collect::<Vec<_>>().join("; ")));
    table(rows.into_iter().map(|(label, value)| vec![format!("{label}:"), value])).join("\n")
}

fn quantizer_row(quantizer: &QuantizerSummary) -> Vec<String> {
    let granularity = match (quantizer.axis, quantizer.block_size) {
        (None, _) => "per tensor".into(),
        (Some(axis), None) => format!("per axis {axis}"),
        (Some(axis), Some(size)) => format!("blocks of {size} on axis {axis}"),
    };
    vec![
        quantizer.tensor.clone(),
        if quantizer.is_weight { "weight" } else { "activation" }.into(),
        quantizer.dtype.clone(),
        granularity,
        format!("{} to {}", quantizer.min, quantizer.max),
        if quantizer.zero_point_created { "zero point created" } else { "" }.into(),
    ]
}

/// All that `qat inspect` knows.
pub fn details(summary: &Summary) -> String {
    let tensors =
        |tensors: &[TensorSummary]| table(tensors.iter().map(|tensor| vec![tensor.name.clone(), typed(tensor)]));
    let sections = [
        ("Inputs", tensors(&summary.inputs)),
        ("Outputs", tensors(&summary.outputs)),
        ("Quantizers", table(summary.quantizers.iter().map(quantizer_row))),
        ("Trained", tensors(&summary.trained)),
        ("Learned scales", tensors(&summary.learned_scales)),
        ("Frozen", tensors(&summary.frozen)),
        ("Unsupported", table(summary.unsupported.iter().map(|line| vec![line.clone()]))),
        ("Summary", summary.unsupported.is_empty().then(|| overview(summary)).into_iter().collect()),
    ];
    let filled = sections.into_iter().filter(|(_, lines)| !lines.is_empty());
    filled.map(|(title, lines)| format!("{title}\n{}", lines.join("\n"))).collect::<Vec<_>>().join("\n\n")
}
