//! The flags of quantizing. [`QuantizeOptions`] defines them.

use clap::{Args, Command};
use qat::{QuantizeOptions, Target};

use super::given::Given;

/// The values of `--target`.
pub const TARGETS: [Target; 3] = Target::ALL;

/// The options that describe the engine, and so also apply to a model that is quantized already.
const ENGINE_OPTIONS: [&str; 4] = ["target", "reduce_range", "full_range", "accuracy_level"];

// The flags of `QuantizeOptions`, under their heading. A doc comment would become a command's help.
#[derive(Args)]
#[command(next_help_heading = "Quantization")]
pub struct QuantizeFlags {
    #[command(flatten)]
    given: Given<QuantizeOptions>,
}

impl QuantizeFlags {
    /// Whether a flag is given that only applies to a float model.
    pub fn needs_float_model(&self) -> bool {
        let all = QuantizeOptions::augment_args(Command::default());
        let mut names = all.get_arguments().map(|flag| flag.get_id().as_str());
        names.any(|name| !ENGINE_OPTIONS.contains(&name) && self.given.has(name))
    }

    /// Returns the library's defaults with the given flags, or why those contradict each other.
    pub fn options(&self) -> Result<QuantizeOptions, &'static str> {
        let options = self.given.options();
        options.calibration_method()?;
        Ok(options)
    }
}
