//! The commands about the machine: `devices` and `selftest`.

use clap::Args;
use qat::SelfTestCheck;
use qat_base::numbers::counted;

use crate::flags::DeviceFlags;
use crate::frontend::Shared;
use crate::output::{self, Outcome};

/// List the devices, and say what the missing ones need
#[derive(Args)]
pub struct Devices {
    /// Print JSON: a list with id, available, default and description
    #[arg(long)]
    json: bool,
}

impl Devices {
    pub fn run(self) -> Outcome {
        let devices = qat::devices();
        if self.json {
            return output::result(serde_json::to_string(&devices)?);
        }
        devices.iter().try_for_each(|device| {
            let state = match (device.available, device.default) {
                (true, true) => "default",
                (true, false) => "available",
                (false, _) => "missing",
            };
            output::result(format_args!(
                "{:<8}{state:<11}{}",
                device.id, device.description
            ))
        })
    }
}

/// Compare a device's kernels with their references, and a few training steps with the CPU's
#[derive(Args)]
#[command(after_help = "Example:\n  qat selftest --device cuda --precision bf16")]
pub struct Selftest {
    /// Print JSON, with passed and checks
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Selftest {
    pub fn run(self, frontend: &Shared) -> Outcome {
        let device = self.device.open(frontend)?;
        let show = |line: String| {
            if self.json {
                Ok(())
            } else {
                output::result(line)
            }
        };
        let mut shown = show(format!(
            "{:<52}{:>11}{:>9}  result",
            "check", "difference", "limit"
        ));
        let test = qat::selftest(&device, |check| {
            if shown.is_ok() {
                shown = show(row(check));
            }
        })?;
        shown?;
        if self.json {
            output::result(serde_json::to_string(&test)?)?;
        }
        if let Some(rate) = test.fake_quant_gb_per_s {
            show(format!("FakeQuant moves {rate:.1} GB/s"))?;
        }
        let count = counted(test.checks.len(), "check");
        match test.checks.iter().filter(|check| !check.passed).count() {
            0 => show(format!("All {count} passed on {device}")),
            failed => {
                Err(format!("{failed} of {count} failed on {device}; do not train there").into())
            }
        }
    }
}

/// Returns a check's line of the table.
fn row(check: &SelfTestCheck) -> String {
    let number = |value: f64| {
        if value == 0.0 {
            "0".into()
        } else {
            format!("{value:.1e}")
        }
    };
    let result = match &check.error {
        Some(error) => format!("FAILED: {error}"),
        None => if check.passed { "ok" } else { "FAILED" }.into(),
    };
    format!(
        "{:<52}{:>11}{:>9}  {result}",
        check.name,
        check.difference.map_or("-".into(), number),
        number(check.limit)
    )
}
