//! The tables of `qat bench --profile`.

use qat::{Profile, ProfileRow};

/// How many layers the table lists, the costliest first. `--json` has them all.
const LAYERS_SHOWN: usize = 25;

/// Formats the time per kind of kernel, the time per layer, and the machine's peak rates.
///
/// The column `share` is a row's part of the time of all kernels. `of peak` is its compute rate or
/// its memory rate over the machine's peak, whichever gives more.
pub fn show(profile: &Profile) -> String {
    let total: f64 = profile.kernels.iter().map(|row| row.ms).sum();
    let heading = |last: &str| {
        format!(
            "{:<26}{:>6}{:>10}{:>7}{:>9}{:>7}{:>9}  {last}",
            "kernel", "calls", "ms", "share", "GFLOP/s", "GB/s", "of peak"
        )
    };
    let line = |row: &ProfileRow| {
        let ProfileRow {
            kernel,
            calls,
            ms,
            gb_per_s,
            ..
        } = row;
        let share = 100.0 * ms / total;
        let of_peak = 100.0 * row.share_of_peak;
        let layer = row.layer.as_deref().unwrap_or_default();
        let gflops = row
            .gflops
            .map_or(String::new(), |rate| format!("{rate:.0}"));
        format!(
            "{kernel:<26}{calls:>6}{ms:>10.3}{share:>6.1}%{gflops:>9}{gb_per_s:>7.1}{of_peak:>8.0}%  \
             {layer}"
        )
    };
    let mut lines = vec![heading("")];
    lines.extend(profile.kernels.iter().map(line));
    lines.extend([String::new(), heading("layer")]);
    lines.extend(profile.layers.iter().take(LAYERS_SHOWN).map(line));

    let mut peaks = format!(
        "\nThis machine's peaks: {:.0} GFLOP/s in float32",
        profile.peak_gflops
    );
    peaks.extend(
        profile
            .peak_bf16_gflops
            .map(|rate| format!(", {rate:.0} in bf16")),
    );
    peaks.extend(
        profile
            .peak_integer_gops
            .map(|rate| format!(", {rate:.0} in integers")),
    );
    lines.push(format!("{peaks}; {:.1} GB/s", profile.peak_gb_per_s));
    lines.extend(
        profile
            .peak_memory_mib
            .map(|mib| format!("Peak memory: {mib:.0} MiB")),
    );
    lines
        .iter()
        .map(|line| line.trim_end())
        .collect::<Vec<_>>()
        .join("\n")
}
