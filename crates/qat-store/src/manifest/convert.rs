//! Conversions between the manifest's stored types and those of the passes, in both directions.

use qat_base::options::with_flags;
use qat_graph::{DType, QuantSpec};
use qat_passes::graph_analysis::{OutputKind, OutputSpec};
use qat_passes::loss::{Head, LossKind};
use qat_passes::normalize::Scope;
use qat_passes::optimizer::OptimizerKind;
use qat_passes::pipeline::Description;
use qat_passes::quantizers::{BiasTie, FreeZeroPoint, Origin, Quantizer, Ties};

use super::Manifest;
use super::format::{
    StoredBiasTie, StoredDType, StoredHead, StoredLoss, StoredManifest, StoredMeaning,
    StoredOptimizer, StoredOrigin, StoredProfile, StoredQuantizer, StoredScope, StoredSpec,
    StoredTies, StoredZeroPoint,
};

/// Implements `From` both ways between two enums. The stored name is on the left of each `=`.
macro_rules! map_variants {
    ($stored:ident = $live:ident: $($left:ident $(($x:ident))? = $right:ident $(($y:ident))?,)+) => {
        impl From<$live> for $stored {
            fn from(live: $live) -> Self {
                match live {
                    $($live::$right $(($y))? => Self::$left $(($x))?,)+
                }
            }
        }

        impl From<$stored> for $live {
            fn from(stored: $stored) -> Self {
                match stored {
                    $($stored::$left $(($x))? => Self::$right $(($y))?,)+
                }
            }
        }
    };
}

fn convert_all<A, B: From<A>>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(B::from).collect()
}

impl From<Manifest> for StoredManifest {
    fn from(manifest: Manifest) -> Self {
        let description = manifest.description;
        Self {
            source_has_external_data: manifest.source_has_external_data,
            revision: description.revision,
            loss: description.loss.into(),
            heads: convert_all(description.heads),
            optimizer: description.optimizer.into(),
            data_inputs: description.data_inputs,
            extra_outputs: description.extra_outputs,
            parameters: description.parameters,
            quantizers: convert_all(description.quantizers),
            ties: description.ties.into(),
            reduced_range: description.reduced_range,
            ort_frozen: description.ort_frozen,
            scope: description.scope.into(),
            class_weights: description.class_weights,
            balances_classes: description.balances_classes,
            // The format spells options as flags.
            notices: description
                .notices
                .iter()
                .map(|text| with_flags(text, |_| Some(' ')))
                .collect(),
        }
    }
}

impl From<StoredManifest> for Manifest {
    fn from(stored: StoredManifest) -> Self {
        let description = Description {
            revision: stored.revision,
            loss: stored.loss.into(),
            heads: convert_all(stored.heads),
            optimizer: stored.optimizer.into(),
            data_inputs: stored.data_inputs,
            extra_outputs: stored.extra_outputs,
            parameters: stored.parameters,
            quantizers: convert_all(stored.quantizers),
            ties: stored.ties.into(),
            reduced_range: stored.reduced_range,
            ort_frozen: stored.ort_frozen,
            scope: stored.scope.into(),
            class_weights: stored.class_weights,
            balances_classes: stored.balances_classes,
            notices: stored.notices,
        };
        Self {
            source_has_external_data: stored.source_has_external_data,
            description,
        }
    }
}

impl From<Head> for StoredHead {
    fn from(head: Head) -> Self {
        Self {
            output: head.output,
            expected: head.expected,
            own_loss: head.own_loss.map(Into::into),
            class_axis: head.class_axis,
            logits_of: head.logits_of,
            float_output: head.float_output,
            profile: head.profile.map(Into::into),
            class_count: head.class_count,
            predicts_next_token: head.predicts_next_token,
            term_weights: head.term_weights,
        }
    }
}

impl From<StoredHead> for Head {
    fn from(stored: StoredHead) -> Self {
        Self {
            output: stored.output,
            expected: stored.expected,
            own_loss: stored.own_loss.map(Into::into),
            class_axis: stored.class_axis,
            logits_of: stored.logits_of,
            float_output: stored.float_output,
            profile: stored.profile.map(Into::into),
            class_count: stored.class_count,
            predicts_next_token: stored.predicts_next_token,
            term_weights: stored.term_weights,
        }
    }
}

impl From<OutputSpec> for StoredProfile {
    fn from(profile: OutputSpec) -> Self {
        Self {
            meaning: profile.meaning.into(),
            axis: profile.axis,
            score_channels: profile.score_channels,
            mask: profile.mask,
        }
    }
}

impl From<StoredProfile> for OutputSpec {
    fn from(stored: StoredProfile) -> Self {
        Self {
            meaning: stored.meaning.into(),
            axis: stored.axis,
            score_channels: stored.score_channels,
            mask: stored.mask,
        }
    }
}

impl From<Quantizer> for StoredQuantizer {
    fn from(quantizer: Quantizer) -> Self {
        Self {
            tensor: quantizer.tensor,
            origin: quantizer.origin.into(),
            output: quantizer.output,
            spec: quantizer.spec.into(),
            scale: quantizer.scale,
            scale_copies: quantizer.scale_copies,
            zero_point: quantizer.zero_point,
            zero_point_created: quantizer.zero_point_created,
        }
    }
}

impl From<StoredQuantizer> for Quantizer {
    fn from(stored: StoredQuantizer) -> Self {
        Self {
            tensor: stored.tensor,
            origin: stored.origin.into(),
            output: stored.output,
            spec: stored.spec.into(),
            scale: stored.scale,
            scale_copies: stored.scale_copies,
            zero_point: stored.zero_point,
            zero_point_created: stored.zero_point_created,
        }
    }
}

impl From<QuantSpec> for StoredSpec {
    fn from(spec: QuantSpec) -> Self {
        Self {
            dtype: spec.dtype.into(),
            min: spec.min,
            max: spec.max,
            axis: spec.axis,
            block_size: spec.block_size,
        }
    }
}

impl From<StoredSpec> for QuantSpec {
    fn from(stored: StoredSpec) -> Self {
        Self {
            dtype: stored.dtype.into(),
            min: stored.min,
            max: stored.max,
            axis: stored.axis,
            block_size: stored.block_size,
        }
    }
}

impl From<Ties> for StoredTies {
    fn from(ties: Ties) -> Self {
        Self {
            scale_copies: ties.scale_copies,
            biases: convert_all(ties.biases),
            zero_points: convert_all(ties.zero_points),
        }
    }
}

impl From<StoredTies> for Ties {
    fn from(stored: StoredTies) -> Self {
        Self {
            scale_copies: stored.scale_copies,
            biases: convert_all(stored.biases),
            zero_points: convert_all(stored.zero_points),
        }
    }
}

impl From<BiasTie> for StoredBiasTie {
    fn from(tie: BiasTie) -> Self {
        Self {
            dequantized: tie.dequantized,
            reader: tie.reader,
            input_scale: tie.input_scale,
            weight_scale: tie.weight_scale,
            factor: tie.factor,
        }
    }
}

impl From<StoredBiasTie> for BiasTie {
    fn from(stored: StoredBiasTie) -> Self {
        Self {
            dequantized: stored.dequantized,
            reader: stored.reader,
            input_scale: stored.input_scale,
            weight_scale: stored.weight_scale,
            factor: stored.factor,
        }
    }
}

impl From<FreeZeroPoint> for StoredZeroPoint {
    fn from(zero_point: FreeZeroPoint) -> Self {
        Self {
            scale: zero_point.scale,
            copies: zero_point.copies,
        }
    }
}

impl From<StoredZeroPoint> for FreeZeroPoint {
    fn from(stored: StoredZeroPoint) -> Self {
        Self {
            scale: stored.scale,
            copies: stored.copies,
        }
    }
}

impl From<Scope> for StoredScope {
    fn from(scope: Scope) -> Self {
        Self {
            fixed_inputs: scope.fixed_inputs,
            ends: scope.ends,
        }
    }
}

impl From<StoredScope> for Scope {
    fn from(stored: StoredScope) -> Self {
        Self {
            fixed_inputs: stored.fixed_inputs,
            ends: stored.ends,
            is_whole: false,
        }
    }
}

map_variants! {
    StoredLoss = LossKind:
    CrossEntropy = CrossEntropy,
    Mse = Mse,
    L1 = L1,
    BceWithLogits = BceWithLogits,
    Ctc = Ctc,
    Distill = Distill,
    Own = Own,
    External = External,
}

map_variants! {
    StoredMeaning = OutputKind:
    Classes = Classes,
    Chances = Chances,
    Embedding = Embedding,
    Numbers = Numbers,
    ClassesOrNumbers = ClassesOrNumbers,
    Detections = Detections,
}

map_variants! {
    StoredOptimizer = OptimizerKind:
    AdamW = AdamW,
    Sgd = Sgd,
}

map_variants! {
    StoredOrigin = Origin:
    Activation = Activation,
    FloatWeight = FloatWeight,
    IntegerWeight = IntegerWeight,
}

map_variants! {
    StoredDType = DType:
    Float32 = Float32,
    Float16 = Float16,
    BFloat16 = BFloat16,
    Float64 = Float64,
    Int2 = Int2,
    UInt2 = UInt2,
    Int4 = Int4,
    UInt4 = UInt4,
    Int8 = Int8,
    UInt8 = UInt8,
    Int16 = Int16,
    UInt16 = UInt16,
    Int32 = Int32,
    UInt32 = UInt32,
    Int64 = Int64,
    UInt64 = UInt64,
    Bool = Bool,
    Float8E4M3FN = Float8E4M3FN,
    Float8E4M3FNUZ = Float8E4M3FNUZ,
    Float8E5M2 = Float8E5M2,
    Float8E5M2FNUZ = Float8E5M2FNUZ,
    Other(number) = Other(number),
}
