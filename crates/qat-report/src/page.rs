//! The report's HTML. Every text that comes from a model or a path goes through [`escaped`].

use std::ops::Range;

use qat_base::numbers::percent;
use qat_calibration::QuantizerError;
use qat_passes::quantizers::Origin;
use qat_store::History;

use crate::chart::chart;
use crate::contents::{Contents, Outcome, QuantizerRow};
use crate::scorecard::ScoreTable;

const COSTS_SHOWN: usize = 10;
/// Stands in a cell that has no value.
const NO_VALUE: &str = "–";

/// Returns the whole page.
pub fn render(contents: &Contents) -> String {
    let sections = [
        contents.outcome.map(scores).unwrap_or_default(),
        contents.history.as_ref().map_or(
            "<p>These artifacts have not been trained.</p>".into(),
            curves,
        ),
        costs(contents),
        quantizers(contents),
    ];
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" \
         content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>qat report: {title}</title>\n<style>\n{style}</style>\n</head>\n\
         <body>\n<h1>qat report: {title}</h1>\n{body}\n</body>\n</html>\n",
        title = escaped(contents.title),
        style = include_str!("style.css"),
        body = sections.join("\n"),
    )
}

/// Returns text that HTML shows as it is.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

fn code(text: &str) -> String {
    format!("<code>{}</code>", escaped(text))
}

fn decibels(error: &QuantizerError) -> String {
    error
        .decibels()
        .map_or("exact".into(), |decibels| format!("{decibels:.1}"))
}

/// Returns a table of cells that are HTML already. The columns in `numbers` align right.
fn table(
    headings: &[&str],
    numbers: Range<usize>,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let line = |tag: &str, cells: Vec<String>| {
        let mut html = String::from("<tr>");
        for (column, cell) in cells.iter().enumerate() {
            let class = if numbers.contains(&column) {
                " class=\"number\""
            } else {
                ""
            };
            html += &format!("<{tag}{class}>{cell}</{tag}>");
        }
        html + "</tr>\n"
    };
    let head = line("th", headings.iter().map(|text| escaped(text)).collect());
    let body: String = rows.map(|cells| line("td", cells)).collect();
    format!("<div class=\"table\"><table>\n{head}{body}</table></div>")
}

/// Returns the section with the scores that a `finetune` has ended with.
fn scores(outcome: &Outcome) -> String {
    let mut html = String::from("<h2>Scores</h2>\n");
    for (position, own) in outcome.scorecard.tables.iter().enumerate() {
        html += &format!("<h3>{}</h3>\n", escaped(&own.title));
        html += &if position == 0 {
            tiles(own)
        } else {
            let headings: Vec<&str> = own.headings.iter().map(String::as_str).collect();
            let escaped_row = |row: &Vec<String>| row.iter().map(|cell| escaped(cell)).collect();
            table(
                &headings,
                1..headings.len(),
                own.rows.iter().map(escaped_row),
            )
        };
    }
    if !outcome.improved {
        html += "<p>Training found nothing better, so the result is the quantized model.</p>\n";
    }
    for remark in &outcome.scorecard.remarks {
        html += &format!("<p>{}</p>\n", escaped(remark));
    }
    html
}

/// Shows each row of a table as a tile: its name, its value in large type, and the rest below.
fn tiles(scores: &ScoreTable) -> String {
    let tile = |row: &Vec<String>| {
        let lines = row
            .iter()
            .map(|cell| format!("<div>{}</div>", escaped(cell)));
        format!("<div class=\"tile\">{}</div>", String::from_iter(lines))
    };
    let tiles = String::from_iter(scores.rows.iter().map(tile));
    format!("<div class=\"tiles\">{tiles}</div>\n")
}

/// Turns a metric's name, such as `balanced-accuracy`, into a heading.
fn metric_title(name: &str) -> String {
    let mut title = escaped(
        &name
            .replace('-', " ")
            .replace("auc", "AUC")
            .replace("agreement", "agreement with float"),
    );
    if let Some(initial) = title.get_mut(..1) {
        initial.make_ascii_uppercase();
    }
    title
}

/// Returns the section with the curves of the run.
fn curves(
    History {
        losses,
        scores,
        metric,
    }: &History,
) -> String {
    let eval_losses: Vec<_> = scores.iter().map(|&(step, loss, _)| (step, loss)).collect();
    let is_share = metric != "perplexity";
    let factor = if is_share { 100.0 } else { 1.0 };
    let values: Vec<_> = scores
        .iter()
        .filter_map(|&(step, _, value)| Some((step, factor * value?)))
        .collect();
    let caption = format!(
        "{} on the eval data{}",
        metric_title(metric),
        if is_share { ", in %" } else { "" }
    );
    let charts = [
        chart("Training loss", losses),
        chart("Loss on the eval data", &eval_losses),
        chart(&caption, &values),
    ];
    let note = if scores.is_empty() {
        "The run had no eval data; <code>--eval-data</code> adds its loss and accuracy."
    } else {
        "Losses include any distillation."
    };
    format!(
        "<h2>Training</h2>\n<p>{note}</p>\n<div class=\"charts\">{}</div>",
        charts.concat()
    )
}

/// Returns the section on the layers whose rounding changes the output most.
fn costs(contents: &Contents) -> String {
    let noise = |error: &QuantizerError| {
        error
            .decibels()
            .map_or(0.0, |decibels| 10f64.powf(-decibels / 10.0))
    };
    let total: f64 = contents
        .costs
        .iter()
        .map(|(cost, _)| noise(&cost.output))
        .sum();
    let rows = contents.costs.iter().take(COSTS_SHOWN).map(|(cost, flag)| {
        let share = if total > 0.0 && total.is_finite() {
            noise(&cost.output) / total
        } else {
            0.0
        };
        let bar = format!(
            "<span class=\"bar\" style=\"width: {:.1}rem\"></span>{:.0}%",
            8.0 * share,
            100.0 * share
        );
        let changed = cost.changed_answers.map_or(NO_VALUE.into(), percent);
        vec![
            code(&cost.layer),
            bar,
            decibels(&cost.output),
            changed,
            code(flag),
        ]
    });
    let headings = [
        "Layer",
        "Share of the noise",
        "Output SNR, dB",
        "Answers changed",
        "Flag that widens it",
    ];
    format!(
        "<h2>Layers that cost most</h2>\n<p>What happens to the model's output, on {} samples, \
         when only this layer rounds its input and weight. Give the flag to \
         <code>qat quantize</code> or <code>qat finetune</code>, with the float model.</p>\n{}",
        contents.samples,
        table(&headings, 1..4, rows)
    )
}

/// Returns the section on each quantizer's own error.
fn quantizers(contents: &Contents) -> String {
    let clipped = |error: &QuantizerError| percent(error.clipped_share());
    let cells = |QuantizerRow {
                     layer,
                     quantizer,
                     before,
                     after,
                 }: &QuantizerRow| {
        let kind = if quantizer.origin == Origin::Activation {
            "activation"
        } else {
            "weight"
        };
        vec![
            layer.as_deref().map_or(NO_VALUE.into(), code),
            code(&quantizer.tensor),
            format!("{}&nbsp;{kind}", quantizer.spec.dtype),
            decibels(before),
            after.as_ref().map_or(NO_VALUE.into(), decibels),
            clipped(before),
            after.as_ref().map_or(NO_VALUE.into(), clipped),
        ]
    };
    let headings = [
        "Layer",
        "Tensor",
        "Type",
        "SNR before, dB",
        "SNR after, dB",
        "Clipped before",
        "Clipped after",
    ];
    format!(
        "<h2>Quantizers</h2>\n<p>The signal-to-noise ratio of each quantizer on its own values, \
         and the share of them that it clips, before and after training. A weight starts exact if \
         it was read from its integers, without the float model.</p>\n{}",
        table(&headings, 3..7, contents.quantizers.iter().map(cells))
    )
}
