//! What the options mean for each layer, once their defaults are filled in.

use anyhow::{Context, Result, bail, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_calibration::range::Calibration;
use qat_graph::{DType, Node};
use qat_passes::parameters::Pattern;
use qat_targets::{Target, Types, min_opset};

use crate::meter::Input;
use crate::options::{Granularity, LayerTypes, QuantType, QuantizeOptions};

/// The blocks of a model for onnxruntime-genai, unless the options name others.
const DEFAULT_BLOCK_SIZE: usize = 32;

/// The options with their defaults filled in, known to suit the target.
pub struct Rules<'a> {
    pub options: &'a QuantizeOptions,
    pub target: Target,
    /// The types of the layers that no exception matches.
    pub types: Types,
    /// The most bytes that the result may take.
    pub max_bytes: Option<u64>,
    /// Whether an output layer that is tied to a table keeps 8 bits among narrower weights. It then
    /// shares the table's levels, which takes no more room than two tensors of 4 bits.
    pub keeps_ties: bool,
    /// The calibration method, if the user has chosen one.
    calibration: Option<Calibration>,
    /// The last one that matches a node applies to it.
    exceptions: Vec<Exception>,
}

/// Other types for the nodes that match a pattern.
struct Exception {
    /// The name of the option that it came from, for messages.
    option: &'static str,
    pattern: Pattern,
    types: Types,
}

impl Exception {
    /// Whether the pattern matches the node's name, operator or first output, or its weight's name.
    fn matches(&self, node: &Node, weight: Option<&str>) -> bool {
        let names = [node.name.as_str(), &node.op_type]
            .into_iter()
            .chain(node.output(0))
            .chain(weight);
        names
            .filter(|name| !name.is_empty())
            .any(|name| self.pattern.matches(name))
    }
}

impl<'a> Rules<'a> {
    /// Checks the options, and fills in their defaults for this float model.
    pub fn new(options: &'a QuantizeOptions, input: Input) -> Result<Self> {
        Self::resolve(options, input).with_kind(ErrorKind::InvalidOption)
    }

    fn resolve(options: &'a QuantizeOptions, input: Input) -> Result<Self> {
        ensure!(
            options.calibration_samples > 0,
            "cannot calibrate on 0 samples"
        );
        ensure!(
            options.granularity != Granularity::PerBlock(0),
            "the block size is 0, but must be at least 1"
        );
        let calibration = options.calibration_method().map_err(anyhow::Error::msg)?;
        if let Some(Calibration::Percentile(percent)) = calibration {
            ensure!(
                percent > 50.0 && percent <= 100.0,
                "the percentile is {percent}, but must be above 50 and at most 100"
            );
        }
        if let Some(limit) = options.max_size {
            ensure!(
                limit.is_positive(),
                "`max_size` is {limit:?}, but must be above 0"
            );
        }
        if let Some(points) = options.max_drop {
            ensure!(
                points >= 0.0,
                "`max_drop` is {points}, but must be 0 or more"
            );
        }
        let max_bytes = options.max_size.map(|limit| limit.bytes(input.bytes));
        let target = options.target;
        let block_size = if let Granularity::PerBlock(size) = options.granularity {
            size
        } else {
            0
        };
        let weights = options.weights.map(QuantType::dtype);
        let activations = options.activations.map(QuantType::dtype);
        let mut types = target.with_defaults(weights, activations, block_size);
        let in_blocks = Types {
            activations: activations.flatten(),
            block_size: DEFAULT_BLOCK_SIZE,
            ..types
        };
        if input.is_for_genai
            && target == Target::Ort
            && options.granularity == Granularity::PerChannel
            && is_packed(in_blocks)
        {
            types = in_blocks;
        }
        target.check(types)?;
        // Equalizing suits the type that the weights start with. Where any will keep 4 bits, their
        // error is what counts. 8 bits take a quarter of the float model's size.
        let expects_narrow =
            options.max_drop.is_some() || max_bytes.is_some_and(|bytes| bytes < input.bytes / 4);
        if expects_narrow && weights.is_none() && target.can_narrow(types) {
            types.weights = Some(DType::Int4);
        }

        let mut exceptions = Vec::new();
        for LayerTypes {
            glob,
            weights,
            activations,
        } in &options.layers
        {
            let weights = weights.dtype();
            let activations = activations.map_or(types.activations, QuantType::dtype);
            let block_size = if weights == types.weights {
                types.block_size
            } else {
                0
            };
            let own_types = target.with_defaults(Some(weights), Some(activations), block_size);
            target
                .check(own_types)
                .with_context(|| format!("`layer` '{glob}'"))?;
            exceptions.push(Exception {
                option: "layer",
                pattern: Pattern::new(glob),
                types: own_types,
            });
        }
        for glob in &options.exclude {
            exceptions.push(Exception {
                option: "exclude",
                pattern: Pattern::new(glob),
                types: Types::FLOAT,
            });
        }
        Ok(Self {
            options,
            target,
            types,
            max_bytes,
            keeps_ties: input.is_encoder_decoder && target == Target::Ort,
            calibration,
            exceptions,
        })
    }

    /// Returns the types that an exception gives this node, if one does. `weight` is the name of
    /// the node's weight.
    pub fn exception_for(&self, node: &Node, weight: Option<&str>) -> Option<Types> {
        let last_match = self
            .exceptions
            .iter()
            .rev()
            .find(|exception| exception.matches(node, weight));
        last_match.map(|exception| exception.types)
    }

    /// Fails if an exception matches none of these nodes, so that a misspelt name cannot go
    /// unnoticed. Each node comes with the name of its weight.
    pub fn check_all_match(&self, nodes: &[(&Node, Option<&str>)]) -> Result<()> {
        for exception in &self.exceptions {
            if nodes
                .iter()
                .any(|(node, weight)| exception.matches(node, *weight))
            {
                continue;
            }
            let layers = nodes.iter().filter(|(_, weight)| weight.is_some());
            let examples: Vec<&str> = layers.take(3).map(|(node, _)| node.name.as_str()).collect();
            bail!(ErrorKind::InvalidOption.error(format!(
                "`{}` '{}' matches no node; the layers have names like {}",
                exception.option,
                exception.pattern.text,
                examples.join(", ")
            )));
        }
        Ok(())
    }

    /// Returns the types of each exception, and then those of the other layers.
    fn all_types(&self) -> impl Iterator<Item = Types> {
        self.exceptions
            .iter()
            .map(|exception| exception.types)
            .chain([self.types])
    }

    /// Returns the lowest opset that has all of the quantizers that were asked for.
    pub fn min_opset(&self) -> i64 {
        let is_per_axis = self.options.granularity != Granularity::PerTensor;
        let mut opset = 0;
        if self.options.has_budget()
            && self.options.weights.is_none()
            && self.target.can_narrow(self.types)
        {
            opset = min_opset(DType::Int4, is_per_axis, false);
        }
        for types in self.all_types() {
            if let Some(dtype) = types.weights {
                opset = opset.max(min_opset(dtype, is_per_axis, types.block_size > 0));
            }
            if let Some(dtype) = types.activations {
                opset = opset.max(min_opset(dtype, false, false));
            }
        }
        opset
    }

    /// Returns why the target has no integer kernels for some of the types, if it lacks any.
    pub fn missing_kernels(&self) -> Option<String> {
        self.all_types()
            .find_map(|types| self.target.runs_in_float(types))
    }

    /// Whether every layer either stays float or has its weight packed for MatMulNBits. A layer of
    /// another type may then have the blocks of the rest.
    pub fn packs_weights(&self) -> bool {
        let block_size = self.types.block_size;
        let suits = |own: Types| own == Types::FLOAT || is_packed(Types { block_size, ..own });
        self.target == Target::Ort && is_packed(self.types) && self.all_types().all(suits)
    }

    /// Whether ranges are fitted to the model's results, as they are unless a method is named.
    pub fn fits_ranges(&self) -> bool {
        self.calibration.is_none()
    }

    /// Returns the calibration method for a quantizer of this type.
    pub fn method_for(&self, dtype: DType) -> Calibration {
        let default = if dtype.bits() < 8 {
            Calibration::Mse
        } else {
            Calibration::MinMax
        };
        self.calibration.unwrap_or(default)
    }
}

/// Whether MatMulNBits takes a layer of these types.
fn is_packed(types: Types) -> bool {
    let is_narrow = |dtype: DType| dtype.is_integer() && dtype.bits() <= 8;
    types.weights.is_some_and(is_narrow)
        && types.activations.is_none()
        && types.block_size.is_power_of_two()
        && (16..=256).contains(&types.block_size)
}
