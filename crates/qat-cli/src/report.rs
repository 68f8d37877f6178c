//! Results as text for people.

use qat::{
    Evaluation, Finding, Metric, QuantizerSummary, Scorecard, Summary, Target, TensorSummary,
    Verdict,
};
use qat_base::numbers::{counted, milliseconds, percent};

use crate::output::escaped;

/// Returns the scores on one line.
pub fn scores(evaluation: &Evaluation, loss_name: &str) -> String {
    let named = |(metric, value): (Metric, f64)| match metric {
        Metric::Loss => format!("{loss_name} {}", metric.show(value)),
        Metric::Agreement => format!("agreement with float {}", metric.show(value)),
        Metric::KlDivergence => format!("KL divergence {}", metric.show(value)),
        _ => format!("{metric} {}", metric.show(value)),
    };
    let error = evaluation
        .error
        .map(|error| format!("error {}", percent(error)));
    let values: Vec<String> = evaluation.values().map(named).chain(error).collect();
    let latency = evaluation
        .latency_ms
        .map(|time| format!("; {} for one sample", milliseconds(time)));
    format!(
        "{} on {}{}",
        values.join(", "),
        counted(evaluation.samples, "sample"),
        latency.unwrap_or_default()
    )
}

/// Returns a line for each output that was compared with the float model's.
pub fn outputs(evaluation: &Evaluation) -> Vec<String> {
    table(evaluation.outputs.iter().map(|own| {
        vec![
            format!("{}:", own.output),
            format!("cosine {:.4}", own.cosine),
            own.sqnr_db.map_or("equal to float".into(), |decibels| {
                format!("SQNR {decibels:.1} dB")
            }),
            own.agreement
                .map(|share| format!("agreement {}", percent(share)))
                .unwrap_or_default(),
        ]
    }))
}

/// Returns the summary that `qat quantize` and `qat finetune` end with.
pub fn scorecard(card: Scorecard) -> String {
    let mut lines = Vec::new();
    for own in card.tables {
        lines.push(format!("{}:", own.title));
        let head = Some(own.headings).filter(|headings| !headings.is_empty());
        lines.extend(table(head.into_iter().chain(own.rows)));
    }
    lines.extend(card.remarks);
    lines.join("\n")
}

/// Returns the section that `qat inspect --target` adds.
pub fn findings(target: Target, findings: &[Finding]) -> String {
    let verdict = |finding: &Finding| match finding.verdict {
        Verdict::Refused => "refused",
        Verdict::Inexact => "inexact",
        _ => "unfused",
    };
    let lines = table(findings.iter().map(|finding| {
        vec![
            verdict(finding).into(),
            format!("{}: {}", finding.node, finding.reason),
        ]
    }));
    format!(
        "Target {target}\n{}",
        if lines.is_empty() {
            "  no findings".into()
        } else {
            lines.join("\n")
        }
    )
}

/// Returns a type and shape, such as "float32 [?, 784]".
fn typed(tensor: &TensorSummary) -> String {
    let sizes: Vec<String> = tensor
        .shape
        .iter()
        .map(|size| size.map_or("?".into(), |size| size.to_string()))
        .collect();
    format!("{} [{}]", tensor.dtype, sizes.join(", "))
}

/// Returns the number of these tensors and of their values.
fn sized(tensors: &[TensorSummary]) -> String {
    let values = tensors
        .iter()
        .map(|tensor| tensor.shape.iter().flatten().product::<usize>())
        .sum();
    if tensors.is_empty() {
        "0".into()
    } else {
        format!("{} ({})", tensors.len(), counted(values, "value"))
    }
}

/// Aligns the columns of indented rows.
fn table(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows
        .into_iter()
        .map(|row| row.iter().map(|cell| escaped(cell)).collect())
        .collect();
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| Some(row.get(column)?.chars().count()))
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    // A width in a format string cannot pass 65,535.
    let padded = |(cell, width): (&String, &usize)| {
        format!("  {cell}{}", " ".repeat(width - cell.chars().count()))
    };
    let line = |row: &Vec<String>| row.iter().zip(&widths).map(padded).collect();
    rows.iter()
        .map(line)
        .map(|line: String| line.trim_end().to_owned())
        .collect()
}

/// Returns the counts that `qat-gen` ends with.
pub fn overview(summary: &Summary) -> String {
    let weights = summary
        .quantizers
        .iter()
        .filter(|quantizer| quantizer.is_weight)
        .count();
    let created: Vec<&str> = summary
        .quantizers
        .iter()
        .filter(|q| q.zero_point_created)
        .map(|q| q.tensor.as_str())
        .collect();
    let created = match created.len() {
        0 => "0".into(),
        count @ 1..=3 => format!("{count} (for {})", created.join(", ")),
        count => format!("{count} (for {} and others)", created[..2].join(", ")),
    };
    let all = summary.quantizers.len();
    let data = summary
        .inputs
        .iter()
        .map(|input| format!("{} {}", input.name, typed(input)));
    let mut rows = vec![
        (
            "quantizers fused",
            format!(
                "{all} ({weights} on weights, {} on activations)",
                all - weights
            ),
        ),
        ("zero points created", created),
        ("parameters trained", sized(&summary.trained)),
        ("parameters frozen", sized(&summary.frozen)),
        ("scales learned", sized(&summary.learned_scales)),
    ];
    rows.extend(summary.loss.clone().map(|loss| ("loss", loss)));
    rows.extend(
        summary
            .optimizer
            .clone()
            .map(|optimizer| ("optimizer", optimizer)),
    );
    rows.extend(
        summary
            .trained_steps
            .map(|steps| ("steps trained", steps.to_string())),
    );
    rows.push(("data needed", data.collect::<Vec<_>>().join("; ")));
    table(
        rows.into_iter()
            .map(|(label, value)| vec![format!("{label}:"), value]),
    )
    .join("\n")
}

fn quantizer_row(quantizer: &QuantizerSummary) -> Vec<String> {
    let granularity = match (quantizer.axis, quantizer.block_size) {
        (None, _) => "per tensor".into(),
        (Some(axis), None) => format!("per axis {axis}"),
        (Some(axis), Some(size)) => format!("blocks of {size} on axis {axis}"),
    };
    vec![
        quantizer.tensor.clone(),
        if quantizer.is_weight {
            "weight"
        } else {
            "activation"
        }
        .into(),
        quantizer.dtype.clone(),
        granularity,
        format!("{} to {}", quantizer.min, quantizer.max),
        if quantizer.zero_point_created {
            "zero point created"
        } else if quantizer.scale.is_empty() {
            "dynamic"
        } else {
            ""
        }
        .into(),
    ]
}

/// Returns all that `qat inspect` shows.
pub fn details(summary: &Summary) -> String {
    let tensors = |tensors: &[TensorSummary]| {
        table(
            tensors
                .iter()
                .map(|tensor| vec![tensor.name.clone(), typed(tensor)]),
        )
    };
    let sections = [
        ("Inputs", tensors(&summary.inputs)),
        ("Outputs", tensors(&summary.outputs)),
        (
            "Quantizers",
            table(summary.quantizers.iter().map(quantizer_row)),
        ),
        ("Trained", tensors(&summary.trained)),
        ("Learned scales", tensors(&summary.learned_scales)),
        ("Frozen", tensors(&summary.frozen)),
        (
            "Unsupported",
            table(summary.unsupported.iter().map(|line| vec![line.clone()])),
        ),
        (
            "Summary",
            summary
                .unsupported
                .is_empty()
                .then(|| overview(summary))
                .into_iter()
                .collect(),
        ),
    ];
    let filled = sections.into_iter().filter(|(_, lines)| !lines.is_empty());
    filled
        .map(|(title, lines)| format!("{title}\n{}", lines.join("\n")))
        .collect::<Vec<_>>()
        .join("\n\n")
}
