//! Results as text for people.

use indicatif::{DecimalBytes, HumanCount};
use qat::{
    Evaluation, Finding, Finetuned, Metric, QuantizerSummary, Scored, Summary, Target,
    TensorSummary, Verdict,
};

use crate::output::escaped;

/// Returns the scores on one line.
pub fn scores(evaluation: &Evaluation) -> String {
    let values: Vec<String> = values(evaluation)
        .map(|(name, value)| format!("{name} {value}"))
        .collect();
    format!(
        "{} on {}",
        values.join(", "),
        counted(evaluation.samples, "sample")
    )
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

/// Returns each metric's name and value, as they are shown.
fn values(evaluation: &Evaluation) -> impl Iterator<Item = (String, String)> {
    evaluation.values().map(|(metric, value)| match metric {
        Metric::Agreement => ("agreement with float".into(), percent(value)),
        Metric::Accuracy | Metric::BalancedAccuracy => (metric.to_string(), percent(value)),
        Metric::Perplexity => (metric.to_string(), format!("{value:.2}")),
        _ => (metric.to_string(), format!("{value:.4}")),
    })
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

/// Returns the table of the three models that `qat finetune` ends with.
pub fn comparison(outcome: &Finetuned) -> String {
    let start = &outcome.quantized.evaluation;
    let models = [
        outcome.float.as_ref(),
        Some(&outcome.quantized),
        Some(&outcome.trained),
    ];
    let head = [String::new()]
        .into_iter()
        .chain(values(start).map(|(name, _)| name))
        .chain(["size".into()])
        .collect();
    let row = |(name, scored): (&str, Option<&Scored>)| {
        let Scored {
            evaluation, bytes, ..
        } = scored?;
        let cells = values(evaluation)
            .map(|(_, value)| value)
            .chain([DecimalBytes(*bytes).to_string()]);
        Some([name.to_owned()].into_iter().chain(cells).collect())
    };
    let rows = ["float", "quantized", "trained"]
        .into_iter()
        .zip(models)
        .filter_map(row);
    let mut lines = vec![format!("On {}:", counted(start.samples, "sample"))];
    lines.extend(table([head].into_iter().chain(rows)));
    if start.outputs.len() > 1 {
        lines.push("Each output of the result, beside the float model's:".into());
        lines.extend(outputs(&outcome.trained.evaluation));
    }
    lines.extend(outcome.missing_kernels.iter().map(|reason| {
        format!("Smaller, but no faster: {reason}, so it computes such layers in float.")
    }));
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

/// Returns a count with its noun, such as "1,000 steps".
pub fn counted(count: usize, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        HumanCount(count as u64),
        if count == 1 { "" } else { "s" }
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
